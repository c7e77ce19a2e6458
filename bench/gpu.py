"""Updates and a search at the real sizes, with random weights, as a table to paste into a report.

    python -m bench.gpu

It needs no download. Documents are as long as the preset allows, and summaries half as long. Random
weights never end a summary, so the search is the longest possible. Without a GPU the models are
tiny, which shows only that this check works.
"""

import gc
import random
import time
from collections import Counter
from dataclasses import replace
from itertools import pairwise, product
from statistics import median
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rteafor
from rteafor.app.console import as_command
from rteafor.app.flags import Parser
from rteafor.app.machine import hardware, sizing
from rteafor.app.runs.evaluating import summarize
from rteafor.model import Config
from rteafor.support.messages import suppress_notices

from .workload import RANDOM, random_model

TINY: dict[str, Any] = {"vocab_size": 500, "width": 16, "heads": 1, "ff_width": 32}
TINY |= {"encoder_layers": 1, "decoder_layers": 1}
COLUMNS = ["Size", "Preset", "Precision", "Tokens", "ms an update", "Hours for Table 3"]
COLUMNS += ["Operators (casts)", "GB (estimate)", "ms a summary", "Search GB (estimate)"]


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


def measure(config: Config, preset: dict[str, Any], device: str) -> list[str]:
    recipe, search = rteafor.make_recipe(config, preset, {"steps": 3 if device == "cpu" else 8})
    machine, summarizer = sizing.fit({"device": device}, config, search), random_model(config)
    sizing.check_room("it", config, recipe, machine)
    S, T, rows = recipe.max_source_len, recipe.max_target_len // 2, recipe.batch_size
    pairs = [(text(S), text(T)) for _ in range(rows)]

    loop = rteafor.Trainer(summarizer, pairs, [], recipe, search, machine).fit()
    next(loop)  # the first makes Adam's moments
    with Operators() as operators:
        next(loop)
    times = [time.perf_counter(), *(time.perf_counter() for _ in loop)]
    seconds = median(end - start for start, end in pairwise(times))
    tokens = min(machine.max_tokens, rows * (S + 4 * (T + 2)))
    training = peak(device, sizing.training_bytes(config, machine.precision, tokens))
    summarizer.model.cpu()  # as the command has it, after training
    peak(device, 0)

    documents, start = [text(S) for _ in range(machine.decode_batch)], time.perf_counter()
    summarize(summarizer, documents, machine)
    each = (time.perf_counter() - start) / len(documents)
    searching = peak(device, sizing.search_bytes(config, machine.precision, search, len(documents)))
    speed = [f"{1000 * seconds:,.0f}", f"{seconds * preset['steps'] / 3600:.1f}", str(operators)]
    sizes = [machine.precision, f"{machine.max_tokens:,}"]
    return [*sizes, *speed, training, f"{1000 * each:,.0f}", searching]


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_settings(["device"])
    with as_command(), suppress_notices():
        device = hardware.choose_device(parser.typed(argv).get("device"))
        print(f"{hardware.describe(device)}, torch {torch.__version__}\n")
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for (name, config), preset in product(RANDOM.items(), rteafor.PRESETS):
            if not device.startswith("cuda"):
                name, config = f"tiny {config.family}", replace(config, **TINY)
            try:
                cells = measure(config, rteafor.PRESETS[preset], device)
            except (rteafor.UserError, torch.OutOfMemoryError) as error:
                cells = [str(error).partition(". ")[0]]
            print(f"| {' | '.join([name, preset, *cells])} |", flush=True)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
