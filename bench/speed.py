"""Training and search against Hugging Face and CTranslate2, as a Markdown table.

python -m bench.speed training
python -m bench.speed search --preset cnndm
python -m bench.speed training --device cuda --model random-pegasus-large
"""

from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import torch

import rteafor
from rteafor.convert_weights import config_of
from rteafor.data import Batcher
from rteafor.support import sizing
from rteafor.support.files import locate
from rteafor.support.flags import Flags, Parser
from rteafor.support.messages import as_command
from rteafor.support.settings import one_of, pick
from rteafor.support.summarizer import SEARCH

from . import contestants
from .contest import Entry, race
from .workload import RANDOM, Workload, test_pairs


def training(work: Workload, sizes: list[int], _: str) -> list[Entry]:
    ours = partial(contestants.our_training, work)
    return [
        Entry("R-TeaFor, ours", partial(ours, rteafor.paired_forward)),
        Entry("Teacher forcing, ours", partial(ours, rteafor.teacher_forcing)),
        Entry("R-TeaFor on HF, two passes", partial(contestants.hf_training, work), sizes),
    ]


def search(work: Workload, sizes: list[int], scratch: str) -> list[Entry]:
    entries = [Entry("Ours", partial(contestants.our_search, work))]
    entries.append(Entry("HF `generate`", partial(contestants.hf_search, work), sizes))
    if work.model.startswith("facebook/bart") and work.machine.device == "cpu":
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(locate(work.model))).convert(scratch, force=True)
        kind = "float32" if work.machine.precision == "fp32" else "int8"  # it has no bf16 on a CPU
        load = partial(contestants.ctranslate2_search, work, scratch, kind)
        entries.append(Entry(f"CTranslate2, {kind}", load, sizes))
    return entries


def share_of_products(work: Workload, ours: Entry, peak: float) -> float:
    """Of our time, what its matrix products would take at the device's peak rate."""
    recipe = work.recipe
    batcher = Batcher(work.load().tokenizer, 0, recipe.max_source_len, recipe.max_target_len, 0)
    examples = [batcher.example(*pair) for pair in work.pairs]
    examples.sort(key=lambda example: -len(example.source))  # as the summaries are
    flops = 0.0
    for row, (source, target) in enumerate(examples):
        if ours.result:
            T = len(ours.result[row])
            flops += sizing.forward_flops(work.config, len(source), T, work.search.beam_size)
        else:  # two views, and a backward pass that takes twice the forward one
            flops += 3 * sizing.forward_flops(work.config, len(source), len(target), rows=2)
    return flops / peak / ours.median


def report(work: Workload, entries: list[Entry]) -> None:
    ours = entries[0]
    device = work.machine.device
    precision = work.machine.search_precision if ours.result else work.machine.precision
    print(f"\n{work.model}, {len(work.pairs)} rows, {precision}")
    print(f"{sizing.describe(device)}, torch {torch.__version__}\n")
    print("| | Batch | Seconds (range) | Ratio | Peak GB | Summaries equal to ours |")
    print("|---|---|---|---|---|---|")
    for entry in entries:
        same = ""
        if ours.result and entry.result:
            same = str(sum(a == b for a, b in zip(ours.result, entry.result, strict=True)))
        cells = [
            entry.name,
            str(entry.size or "default"),
            f"{entry.median:.2f} ({min(entry.seconds):.2f} to {max(entry.seconds):.2f})",
            f"{entry.median / ours.median:.2f}",
            f"{entry.memory / 1e9:.1f}",
            same,
        ]
        print(f"| {' | '.join(cells)} |")

    size = 2048 if device == "cpu" else 8192
    peak = sizing.product_rate(replace(work.machine, precision=precision), size, tries=20)
    share = share_of_products(work, ours, peak)
    print(f"\nAt their best, {peak / 1e9:,.0f} GFLOP/s, our products take {share:.0%} of our time.")


def run(typed: Flags) -> None:
    """The defaults keep a round to minutes on a small CPU and to seconds on a GPU."""
    is_training = typed["work"] == "training"
    preset = one_of("preset", typed.get("preset", "xsum"), rteafor.PRESETS)
    model = typed.get("model", "facebook/bart-base" if is_training else "facebook/bart-large-cnn")
    config = RANDOM.get(model) or config_of(model)
    scale = 4 if sizing.choose_device(typed.get("device")).startswith("cuda") else 1
    chosen = {"batch_size": 8 if scale == 1 else 16, "lr": 1e-6} | pick(["batch_size"], typed)
    recipe, rules = rteafor.make_recipe(config, rteafor.PRESETS[preset], chosen)
    rows = typed["rows"] or (8 if is_training else 16) * scale**2
    pairs = test_pairs(typed.get("dataset", preset))[:rows]
    machine = sizing.choose_machine(config, rules, typed)
    work = Workload(model, config, pairs, recipe, rules, machine)
    work = replace(work, search=replace(work.load().search, **pick(SEARCH, vars(rules))))
    sizes = typed["peer_sizes"] or [(1 if is_training else 4) * n * scale for n in (1, 2, 4)]
    with TemporaryDirectory() as scratch:
        entries = (training if is_training else search)(work, sizes, scratch)
        race(entries, machine.device, typed["rounds"])
    report(work, entries)


if __name__ == "__main__":
    parser = Parser(description=f"{__doc__}\n--model may also be {' or '.join(RANDOM)}.")
    parser.add_argument("work", choices=["training", "search"])
    parser.add_settings(
        pick(
            ["preset", "dataset", "model", "device", "precision", "batch_size", "compile"],
            rteafor.FLAGS,
        )
    )
    parser.add_argument("--rows", type=int, help="how many test rows a round works through")
    parser.add_argument("--peer-sizes", type=int, nargs="+", help="batch sizes to try for peers")
    parser.add_argument("--rounds", type=int, default=3)
    with as_command():
        run(parser.typed(None))
