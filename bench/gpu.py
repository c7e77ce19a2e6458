"""Updates and a search at the real sizes, with random weights, as a table to paste into a report.

    python -m bench.gpu

It needs no download. Documents are as long as the preset allows, and summaries half as long. Random
weights never end a summary, so the search is the longest possible. Without a GPU the models are
tiny, which shows only that this check works.
"""

import argparse
import gc
import random
import time
from collections import Counter
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rteafor
from app import cli
from app.console import UserError
from app.machine import hardware, sizing
from app.settings import Flags, Options, pick
from beam import Search, Summarizer
from model import Config, Transformer

from .workload import RANDOM, HashedWords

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


def peak(device: torch.device, estimate: float) -> str:
    """The most memory in use since the last call."""
    if device.type != "cuda":
        return f"- ({estimate / 1e9:.1f})"
    found = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return f"{found / 1e9:.1f} ({estimate / 1e9:.1f})"


def text(tokens: int) -> str:
    return " ".join(map(str, random.choices(range(10**6), k=tokens)))


def measure(config: Config, preset: str, device: torch.device) -> list[str]:
    updates = 8 if device.type == "cuda" else 3
    recipe = rteafor.make_recipe(config, preset, steps=updates)
    search = Search(**pick(Search, vars(recipe)))
    machine = sizing.fit(Options(), device, config, search)
    if device.type == "cuda":
        sizing.check_room("it", config, recipe, machine)
    S, T, rows = recipe.max_source_len, recipe.max_target_len // 2, recipe.batch_size
    tokenizer: Any = HashedWords(config)
    summarizer = Summarizer(Transformer(config), tokenizer, search)

    trainer = rteafor.Trainer(summarizer, recipe, device, machine.precision, machine.max_tokens)
    loop = trainer.updates([(text(S), text(T)) for _ in range(rows)])
    next(loop)  # the first makes Adam's moments
    with Operators() as operators:
        next(loop)
    times = [time.perf_counter(), *(time.perf_counter() for _ in loop)]
    seconds = median(end - start for start, end in zip(times, times[1:], strict=False))
    tokens = min(machine.max_tokens, rows * (S + 4 * (T + 2)))
    training = peak(device, sizing.training_bytes(config, machine.precision, tokens))
    del trainer, loop
    summarizer.model.cpu()  # as the command has it, after training
    peak(device, 0)

    documents = [text(S) for _ in range(machine.decode_batch)]
    where: Flags = {"device": device, "precision": machine.precision}
    start = time.perf_counter()
    summarizer.summarize(documents, decode_batch=len(documents), **where)
    each = (time.perf_counter() - start) / len(documents)
    searching = peak(device, sizing.search_bytes(config, machine.precision, search, len(documents)))
    hours = seconds * rteafor.PRESETS[preset]["steps"] / 3600
    speed = [f"{1000 * seconds:,.0f}", f"{hours:.1f}", str(operators), training]
    return [machine.precision, f"{machine.max_tokens:,}", *speed, f"{1000 * each:,.0f}", searching]


def report(typed: Flags) -> None:
    device = hardware.choose_device(typed["device"])
    random.seed(0)
    torch.manual_seed(0)
    print(f"{hardware.describe(device)}, torch {torch.__version__}\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name, config in RANDOM.items():
        if device.type != "cuda":
            name, config = f"tiny {config.family}", replace(config, **TINY)
        for preset in rteafor.PRESETS:
            try:
                cells = measure(config, preset, device)
            except (UserError, torch.OutOfMemoryError) as error:
                cells = [str(error).partition(". ")[0]]
            print(f"| {' | '.join([name, preset, *cells])} |", flush=True)
            gc.collect()
            torch.cuda.empty_cache()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device")
    cli.execute(report, vars(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
