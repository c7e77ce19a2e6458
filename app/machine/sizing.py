"""How much memory and arithmetic the work needs, from a model's configuration alone."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import Recipe
from ...beam import Search
from ...data import cost
from ...model import Config
from ...support.devices import DTYPES, Machine, best_precision, choose_machine
from ...support.messages import UserError, notice
from ..options import Flags
from . import hardware

WORKSPACE = 0.5e9  # bytes of a GPU that go to its kernels
BART_BASE: dict[str, Any] = {"vocab_size": 50265, "width": 768, "heads": 12, "ff_width": 3072}
BART_BASE |= {"encoder_layers": 6, "decoder_layers": 6}


def weights(config: Config) -> int:
    """Near enough: the embedding, the positions and the layers' matrices."""
    D, F = config.width, config.ff_width
    layers = config.encoder_layers * (4 * D + 2 * F) + config.decoder_layers * (8 * D + 2 * F)
    return D * (config.vocab_size + 2 * config.max_positions + layers)


def forward_flops(config: Config, S: float, T: float, rows: int) -> float:
    """The products that `rows` summaries of T tokens of one document need, without padding."""
    D, F = config.width, config.ff_width
    encoder = config.encoder_layers * (4 * D * D + 2 * D * F + 2 * S * D)
    memory = config.decoder_layers * 2 * D * D
    decoder = config.decoder_layers * (6 * D * D + 2 * D * F + (2 * S + T) * D)
    return 2 * (S * (encoder + memory) + rows * T * (decoder + D * config.vocab_size))


def training_bytes(config: Config, precision: str, tokens: int) -> int:
    """An upper estimate of a GPU's memory in use, with micro-batches of so many tokens."""
    size = DTYPES[precision].itemsize
    per_weight = 16 + (2 if size == 2 else 0)  # weight, gradient, two moments; a cast
    layer = (16 * size + 16) * config.width + (2 * size + 1) * config.ff_width
    source = max(config.encoder_layers, config.decoder_layers) * layer
    view = config.decoder_layers * layer + 24 * config.vocab_size  # the loss keeps float32 copies
    per_token = max(source, view // 2)  # a target token has two views and counts as four
    return per_weight * weights(config) + per_token * tokens


def token_budget(config: Config, precision: str, free: float) -> int:
    fixed = training_bytes(config, precision, 0)
    return max(1, int((0.9 * free - fixed) / (training_bytes(config, precision, 1) - fixed)))


def search_bytes(config: Config, precision: str, search: Search, documents: int) -> int:
    """The weights, the cache and the logits, and what the encoder holds while it reads."""
    size, S, K = DTYPES[precision].itemsize, search.max_source_len, search.beam_size
    entry = config.decoder_layers * 2 * config.width  # one position's keys and values
    each = size * entry * (S + K * search.max_len) + 16 * K * config.vocab_size
    encoder = size * S * (entry + 8 * config.width + 2 * config.ff_width)
    return size * weights(config) + documents * each + min(documents, 32) * encoder


def fit(typed: Flags, config: Config, search: Search, encoder_passes: int = 1) -> Machine:
    """The machine that was typed, with sizes that fill the device where they were left open."""
    chosen = typed | {"device": hardware.choose_device(typed.get("device"))}
    machine = choose_machine(config, **chosen)
    precision, on_cuda = machine.precision, machine.device.startswith("cuda")
    best = best_precision(machine.device, config.family)
    is_safe = on_cuda and best == "bf16" and config.family == "bart"  # in fp16 too
    if precision not in ("fp32", best) and not is_safe:
        notice(f"{precision} may be very slow or overflow here. {best} suits this better.")

    tokens, room = machine.max_tokens, 8e9
    if (free := hardware.free_memory(machine.device)) is not None:
        fitting, room = token_budget(config, precision, free), 0.8 * free
        # A Mac shares this memory with everything else, so there it can only lower the sizes.
        tokens = fitting if on_cuda else min(tokens, fitting)
    sizes = range(129 if on_cuda else 33)
    documents = max([1, *(n for n in sizes if search_bytes(config, precision, search, n) <= room)])
    fitted = {"max_tokens": max(1, tokens // encoder_passes), "decode_batch": documents}
    return replace(machine, **{name: typed.get(name, size) for name, size in fitted.items()})


def check_room(name: str, config: Config, recipe: Recipe, machine: Machine) -> None:
    """Refuse a GPU that cannot hold the model's training with one example at a time."""
    one_example = cost(recipe.max_source_len, recipe.max_target_len)
    if (free := hardware.free_memory(machine.device)) is None:
        return

    def needed(config: Config, tokens: int) -> float:
        return training_bytes(config, machine.precision, tokens) + WORKSPACE

    # Real examples may be shorter than the limits, so one that nearly fits is let through.
    if needed(config, one_example * 3 // 4) > free:
        base = needed(replace(config, **BART_BASE), one_example)
        other = f"--model facebook/bart-base, which needs {base / 1e9:.1f} GB"
        raise UserError(
            f"Training {name} needs about {needed(config, one_example) / 1e9:.1f} GB of GPU "
            f"memory, and {free / 1e9:.1f} GB are free. Free the card or use a larger one, or try "
            f"{other if base <= free else '--device cpu'}."
        )
    if needed(config, one_example) > free:
        notice("The longest examples may not fit this GPU. If not, lower --max-source-len.")


def check_disk(folder: Path, config: Config) -> None:
    """A run holds its model and a checkpoint of thrice that size, and two while it writes one."""
    needed, free = 7 * 4 * weights(config), shutil.disk_usage(folder).free
    held = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    if needed > free + held:
        raise UserError(
            f"This run needs {needed / 1e9:.3g} GB in {folder}, and the disk has "
            f"{(free + held) / 1e9:.3g} GB for it. Make room, or name another disk with --out."
        )
