"""Training and search against Hugging Face and CTranslate2, as a Markdown table.

python -m bench.speed training
python -m bench.speed tricks      HF, lent our shared encoder pass or our dropout
python -m bench.speed search --preset cnndm
python -m bench.speed training --device cuda --model random-pegasus-large
"""

import argparse
import os
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import data
from app import cli
from app.files import corpus
from app.machine import hardware
from app.settings import SEARCH, Options
from convert_weights import config_from_hf, read_json, search_from_hf
from model import DTYPES
from rteafor import PRESETS, Recipe

from . import contestants, workload
from .contest import Entry, race
from .workload import Workload, needed_flops


def training(work: Workload, flags: argparse.Namespace, scratch: Path) -> None:
    """Every contestant keeps its memory between turns, so only three race at once."""
    ours, hf = (partial(x, work) for x in (contestants.our_training, contestants.hf_training))
    sizes, entries = flags.peer_sizes, [Entry("R-TeaFor, ours", partial(ours, paired=True))]
    if flags.work == "training":
        entries.append(Entry("Teacher forcing, ours", partial(ours, paired=False)))
        entries.append(Entry("R-TeaFor on HF, two passes", partial(hf, shared=False), sizes))
    else:
        entries.append(Entry("R-TeaFor on HF, encoder shared", partial(hf, shared=True), sizes))
        lent = partial(hf, shared=False, our_dropout=True)
        entries.append(Entry("R-TeaFor on HF, two passes, with our dropout", lent, sizes))
    race(entries, work.device, flags.rounds)
    lengths = [len(example.target.ids) for example in work.examples]
    views = [1 if "Teacher forcing" in entry.name else 2 for entry in entries]
    report(work, entries, [3 * needed_flops(work, lengths, rows) for rows in views])
    update, steps = entries[0].median / len(work.updates), PRESETS[flags.preset]["steps"]
    hours = entries[0].median / len(work.examples) * Recipe.batch_size * steps / 3600
    print(f"Ours takes {1000 * update:,.0f} ms an update of {len(work.updates[0])} examples.")
    print(f"At that rate, the paper's {steps:,} updates of 16 take {hours:,.1f} hours.")


def search(work: Workload, flags: argparse.Namespace, scratch: Path) -> None:
    documents = len(work.examples)
    sizes = flags.peer_sizes
    entries = [
        Entry("Ours", partial(contestants.our_search, work)),
        Entry("HF `generate`", partial(contestants.hf_search, work), sizes),
    ]
    # CTranslate2's converter needs this old key, which the released BART checkpoints have.
    convertible = "normalize_before" in read_json(work.folder / "config.json")
    if convertible and isinstance(work.tokenizer, data.BartTokenizer) and work.device == "cpu":
        contestants.convert_to_ctranslate2(work.folder, scratch / "int8")
        load = partial(contestants.ctranslate2_search, work, scratch / "int8")
        entries.append(Entry("CTranslate2, int8", load, sizes))
    race(entries, work.device, flags.rounds)
    report(work, entries, [search_flops(work, entry) for entry in entries])
    for entry in entries[1:]:
        same = sum(a == b for a, b in zip(entries[0].result, entry.result, strict=True))
        print(f"{entry.name} gives our summary for {same} of {documents} documents.")


def growth(work: Workload, flags: argparse.Namespace, scratch: Path) -> None:
    """Our search alone: with other beams, and with the same documents ten times over."""
    K, documents = work.search.beam_size, len(work.examples)
    cases = [(K, 1), (1, 1), (2 * K, 1), (K, 10)]
    works = [
        replace(work, updates=work.updates * times, search=replace(work.search, beam_size=beams))
        for beams, times in cases
    ]
    entries = [
        Entry(f"Beam {beams}, {documents * times} documents", partial(contestants.our_search, w))
        for w, (beams, times) in zip(works, cases, strict=True)
    ]
    race(entries, work.device, flags.rounds)
    report(work, entries, list(map(search_flops, works, entries)))


def search_flops(work: Workload, entry: Entry) -> float:
    return needed_flops(work, list(map(len, entry.result)), work.search.beam_size)


def report(work: Workload, entries: list[Entry], flops: list[float]) -> None:
    device, first = torch.device(work.device), entries[0]
    peak = hardware.product_rate(device, work.dtype, 2048 if work.device == "cpu" else 8192, 20)
    S, T = (
        sum(len(x.ids) for x in texts) / len(texts) for texts in zip(*work.examples, strict=True)
    )
    print(f"{hardware.describe(device)}, torch {torch.__version__}")
    print(f"{work.precision}, whose matrix products peak at {peak / 1e9:,.0f} GFLOP/s here")
    print(f"{len(work.examples)} rows, with a mean of {S:.0f} source and {T:.0f} target tokens\n")
    print("| | Batch | Seconds (range) | Time ratio | Peak GB | Share of peak | Start-up, s |")
    print("|---|---|---|---|---|---|---|")
    for e, needed in zip(entries, flops, strict=True):
        seconds = f"{e.median:.2f} ({min(e.seconds):.2f} to {max(e.seconds):.2f})"
        print(
            f"| {e.name} | {e.size or 'default'} | {seconds} | {e.median / first.median:.2f} "
            f"| {e.memory / 1e9:.2f} | {needed / e.median / peak:.0%} | {e.start_up:.0f} |"
        )
    print()


def fill_in(flags: argparse.Namespace, on_gpu: bool) -> None:
    """The defaults, which keep a round to minutes on a small CPU and to seconds on a GPU."""
    is_training, real = flags.work in ("training", "tricks"), os.environ.get("RTEAFOR_DATA")
    defaults = {
        "model": "facebook/bart-base" if is_training else "facebook/bart-large-cnn",
        "dataset": str(Path(real, flags.preset)) if real else flags.preset,
        "rows": {"search": 16, "growth": 3}.get(flags.work, 8) * (16 if on_gpu else 1),
        "batch_size": 16 if on_gpu else 8,
        "peer_sizes": [(1 if is_training else 4) * n * (4 if on_gpu else 1) for n in (1, 2, 4)],
    }
    vars(flags).update({name: getattr(flags, name) or value for name, value in defaults.items()})


def run(flags: argparse.Namespace) -> None:
    device, preset = hardware.choose_device(flags.device), PRESETS[flags.preset]
    fill_in(flags, device.type == "cuda")
    rows = corpus.load(Options(dataset=flags.dataset), ["test"])["test"]
    pairs = corpus.trainable(rows[: flags.rows], "test")
    with TemporaryDirectory() as scratch:
        folder, tokenizer = workload.prepare(flags.model, Path(scratch))
        config = config_from_hf(folder)
        rules = replace(
            search_from_hf(folder, config), **{k: preset[k] for k in preset if k in SEARCH}
        )
        S, T = preset["max_source_len"], preset["max_target_len"]
        batcher = data.Batcher(tokenizer, config.start_id, S, T, max_tokens=1)
        steps = range(1, ceil(len(pairs) / flags.batch_size) + 1)
        updates = [update.examples for update in batcher.updates(pairs, flags.batch_size, 0, steps)]
        precision = hardware.choose_precision(flags.precision, device, config.family)
        work = Workload(folder, tokenizer, str(device), precision, updates, rules, flags.compile)
        print(f"\n## {flags.work}: {flags.model}, lengths {S} / {T}")
        WORKS[flags.work](work, flags, Path(scratch))


WORKS = {"training": training, "tricks": training, "search": search, "growth": growth}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--preset", choices=["xsum", "cnndm"], default="xsum")
    parser.add_argument("--dataset", help="default: the preset's, under RTEAFOR_DATA or on the Hub")
    parser.add_argument("--model", help=f"an HF model, or {' or '.join(workload.RANDOM)}")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=["auto", *DTYPES], default="auto")
    parser.add_argument("--rows", type=int, help="how many test rows a round works through")
    parser.add_argument("--batch-size", type=int, help="examples per update")
    parser.add_argument("--peer-sizes", type=int, nargs="+", help="batch sizes to try for peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="train ours through torch.compile")
    cli.execute(lambda typed: run(argparse.Namespace(**typed)), vars(parser.parse_args()))
