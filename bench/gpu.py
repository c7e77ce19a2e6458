"""Updates and a search at the real sizes, with random weights, as a table to paste into a report.

    python -m bench.gpu

It needs no download. Documents are as long as the preset allows, and summaries half as long. Random
weights never end a summary, so the search is the longest possible. Without a GPU the models are
tiny, which shows only that this check works. It fails if no row fits the card, or if one that
should fit runs out of memory.

Until a card has run this, the hours in docs/paper.md are estimates. They take an update to be 16
rows of 434 / 28 or 800 / 70 tokens, at a quarter of 65, 165, 312 or 989 TFLOP/s. PEGASUS on a T4 is
at half of 8.1, in float32. Each operator takes at least 15 µs, and bart-large issues about 2,500 a
micro-batch. Memory is 18 bytes a weight, one longest example and 0.5 GB for kernels.
"""

import gc
import random
import time
from collections import Counter
from itertools import pairwise, product
from statistics import median
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rteafor
from rteafor.beam import Search
from rteafor.data import cost, encode_all
from rteafor.model import Config
from rteafor.support import sizing
from rteafor.support.devices import Machine
from rteafor.support.flags import Parser
from rteafor.support.leakage import TrainingData
from rteafor.support.messages import as_command, suppress_notices
from rteafor.support.settings import Settings, pick

from .workload import RANDOM, random_model, shrunk

COLUMNS = ["Size", "Preset", "Precision to train / search", "Tokens a micro-batch"]
COLUMNS += ["ms an update", "Hours for the paper's run"]
COLUMNS += ["Operators an update (casts)", "GB (estimate)", "ms a summary", "Search GB (estimate)"]

Outcome = Literal["measured", "refused", "out of memory"]


class Operators(TorchDispatchMode):
    """Counts those that launch a kernel, which a view does not."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Any] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.counts[func] += 1
        return func(*args, **kwargs or {})

    def __str__(self) -> str:
        return f"{self.counts.total():,} ({self.counts[torch.ops.aten._to_copy.default]:,})"


def peak(device: str, estimate: float) -> str:
    """The most memory in use since the last call."""
    if not device.startswith("cuda"):
        return f"- ({estimate / 1e9:.1f})"
    found = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return f"{found / 1e9:.1f} ({estimate / 1e9:.1f})"


def text(tokens: int) -> str:
    return " ".join(map(str, random.choices(range(10**6), k=tokens)))


def measure_training(
    summarizer: rteafor.Summarizer, recipe: rteafor.Recipe, search: Search, machine: Machine
) -> tuple[float, Operators, str]:
    """The seconds of an update, its operators, and its memory."""
    S = recipe.max_source_len
    T = recipe.max_target_len // 2
    pairs = [(text(S), text(T)) for _ in range(recipe.batch_size)]
    data = TrainingData(pairs, [], set())
    trainer = rteafor.Trainer(summarizer, data, recipe, search, machine)
    # The stand-in tokenizer holds the GIL, as a real one does not. So it works before the timing.
    steps = range(1, recipe.steps + 1)
    first, second, *updates = trainer.batcher.updates(pairs, recipe.batch_size, recipe.seed, steps)
    trainer.train_step(first)  # this makes Adam's moments
    with Operators() as operators:
        trainer.train_step(second)
    times = [time.perf_counter()]
    for update in updates:
        trainer.train_step(update)
        times.append(time.perf_counter())
    seconds = median(end - start for start, end in pairwise(times))

    tokens = min(machine.max_tokens, recipe.batch_size * cost(S, T + 2))
    estimate = sizing.training_bytes(summarizer.model.config, machine.precision, tokens)
    return seconds, operators, peak(machine.device, estimate)


def measure_search(summarizer: rteafor.Summarizer, machine: Machine) -> tuple[float, str]:
    """The seconds of a summary in a full batch, and its memory."""
    config, search = summarizer.model.config, summarizer.search
    summarizer.model.cpu()  # as the command has it, after training
    gc.collect()
    peak(machine.device, 0)  # this forgets training's peak

    documents = [text(search.max_source_len) for _ in range(machine.decode_batch)]
    sources = dict(enumerate(encode_all(summarizer.tokenizer, documents, search.max_source_len)))
    start = time.perf_counter()
    list(summarizer.search_batches(sources, search, machine))
    seconds = (time.perf_counter() - start) / len(documents)
    estimate = sizing.search_bytes(config, machine.search_precision, search, len(documents))
    return seconds, peak(machine.device, estimate)


def measure(config: Config, preset: Settings, device: str) -> tuple[Outcome, list[str]]:
    """How a row went, and its cells."""
    recipe, search = rteafor.make_recipe(config, preset, {"steps": 3 if device == "cpu" else 8})
    machine = sizing.choose_machine(config, search, {"device": device})
    try:
        sizing.check_gpu_memory("it", config, recipe, machine)
    except rteafor.UserError as error:
        return "refused", [str(error).partition(". ")[0]]

    summarizer = random_model(config)
    try:
        seconds, operators, training_memory = measure_training(summarizer, recipe, search, machine)
        summary_seconds, search_memory = measure_search(summarizer, machine)
    except torch.OutOfMemoryError:
        return "out of memory", ["Out of memory"]
    return "measured", [
        f"{machine.precision} / {machine.search_precision}",
        f"{machine.max_tokens:,}",
        f"{1000 * seconds:,.0f}",
        f"{seconds * preset['steps'] / 3600:.1f}",
        str(operators),
        training_memory,
        f"{1000 * summary_seconds:,.0f}",
        search_memory,
    ]


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_settings(pick(["device"], rteafor.FLAGS))
    with as_command(), suppress_notices():
        device = sizing.choose_device(parser.typed(argv).get("device"))
        print(f"{sizing.describe(device)}, torch {torch.__version__}\n")
        print(f"| {' | '.join(COLUMNS)} |")
        print("|---" * len(COLUMNS) + "|")
        outcomes = set()
        for (name, config), preset in product(RANDOM.items(), rteafor.PRESETS):
            if not device.startswith("cuda"):
                name = f"tiny {config.family}"
                config = shrunk(config)
            outcome, cells = measure(config, rteafor.PRESETS[preset], device)
            outcomes.add(outcome)
            print(f"| {' | '.join([name, preset, *cells])} |", flush=True)
            gc.collect()
            torch.cuda.empty_cache()

        if "out of memory" in outcomes:
            raise rteafor.UserError(
                "A row ran out of memory. Unless another program took some meanwhile, our estimate "
                "is too low for this card, so give a run a lower --max-tokens and --decode-batch."
            )
        if "measured" not in outcomes:
            raise rteafor.UserError(
                "This card has too little free memory for any row. Free it, or use a larger one."
            )


if __name__ == "__main__":
    main()
