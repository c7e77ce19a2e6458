"""Before a run begins: whether the GPU's memory, the disk and the CPU's speed will do."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from ... import Recipe
from ...data import Pair, cost
from ...model import Config
from ...support import hardware, sizing
from ...support.devices import DTYPES, Machine
from ...support.messages import UserError, notice

WORKSPACE = 0.5e9  # bytes of a GPU that go to its kernels
SHARE_OF_PEAK = 0.4  # of a CPU's best matrix product, that training reaches
CHARACTERS_PER_TOKEN = 4


def as_bart_base(config: Config) -> Config:
    config = replace(config, vocab_size=50265, width=768, heads=12, ff_width=3072)
    return replace(config, encoder_layers=6, decoder_layers=6)


def check_gpu_memory(name: str, config: Config, recipe: Recipe, machine: Machine) -> None:
    """Refuse a GPU that cannot hold the model's training with one example at a time."""
    free = hardware.free_memory(machine.device)
    if free is None:
        return

    def needed(config: Config, tokens: int) -> float:
        return sizing.training_bytes(config, machine.precision, tokens) + WORKSPACE

    longest = cost(recipe.max_source_len, recipe.max_target_len)
    # Real examples may be shorter than the limits, so one that nearly fits is let through.
    if needed(config, longest * 3 // 4) > free:
        base = needed(as_bart_base(config), longest)
        remedy = "--device cpu"
        if base <= free:
            remedy = f"--model facebook/bart-base, which needs {base / 1e9:.1f} GB"
        raise UserError(
            f"Training {name} needs about {needed(config, longest) / 1e9:.1f} GB of GPU memory, "
            f"and {free / 1e9:.1f} GB are free. Free the card or use a larger one, or try {remedy}."
        )
    if needed(config, longest) > free:
        notice("The longest examples may not fit this GPU. If not, lower --max-source-len.")


def check_disk(folder: Path, config: Config) -> None:
    """A run holds its model and a checkpoint of thrice that size, and two while it writes one."""
    model_bytes = 4 * sizing.weights(config)
    needed = (1 + 2 * 3) * model_bytes
    held = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    room = shutil.disk_usage(folder).free + held
    if needed > room:
        raise UserError(
            f"This run needs {needed / 1e9:.3g} GB in {folder}, and the disk has "
            f"{room / 1e9:.3g} GB for it. Make room, or name another disk with --out."
        )


def check_cpu_time(
    config: Config, recipe: Recipe, machine: Machine, pairs: Sequence[Pair], is_chosen: bool
) -> None:
    """Say how long a long run will take. Stop one that is on the CPU only because a GPU failed."""
    if machine.device != "cpu" or recipe.hours is not None:
        return
    flops = training_flops(config, recipe.for_rows(len(pairs)), pairs)
    if flops < 1e14:  # minutes, on any CPU
        return
    rate = hardware.product_rate("cpu", DTYPES[machine.precision], size=1024, tries=5)
    hours = flops / (SHARE_OF_PEAK * rate) / 3600
    duration = f"{hours / 24:.0f} days" if hours >= 48 else f"{hours:.1f} hours"
    outlook = f"On this CPU, training will take roughly {duration}."
    if hours >= 24 and not is_chosen and hardware.idle_card():
        raise UserError(f"{outlook} Mend the GPU as above, or type --device cpu to go on.")
    if hours >= 1:
        quicker = "--hours, --dataset demo or headlines, or --model facebook/bart-base"
        notice(f"{outlook} For a quicker run, try {quicker}.")


def training_flops(config: Config, recipe: Recipe, pairs: Sequence[Pair]) -> float:
    def mean_tokens(texts: Sequence[str], limit: int) -> float:
        return fmean(min(len(text) / CHARACTERS_PER_TOKEN, limit) for text in texts)

    S = mean_tokens([document for document, _ in pairs], recipe.max_source_len)
    T = mean_tokens([summary for _, summary in pairs], recipe.max_target_len)
    rows = recipe.steps * min(recipe.batch_size, len(pairs))
    forward = rows * sizing.forward_flops(config, S, T, rows=2)
    return 3 * forward  # the backward pass takes twice as much as the forward one
