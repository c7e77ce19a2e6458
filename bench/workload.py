"""What every contestant is given: a model, rows and lengths. And how much arithmetic that needs."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import convert_weights
import data
from app.machine.sizing import forward_flops
from app.runs import models
from beam import Search
from model import DTYPES, Config, Transformer

LARGE: dict[str, Any] = {"max_positions": 1024, "width": 1024, "heads": 16, "ff_width": 4096}
LARGE |= {"dropout": 0.1, "attention_dropout": 0.1, "activation_dropout": 0.1}
# The sizes of facebook/bart-large and google/pegasus-large, for machines that cannot download them.
RANDOM = {
    "random-bart-large": Config(
        "bart",
        vocab_size=50265,
        encoder_layers=12,
        decoder_layers=12,
        activation="gelu",
        scale_embedding=False,
        pad_id=1,
        eos_id=2,
        start_id=2,
        **LARGE,
    ),
    "random-pegasus-large": Config(
        "pegasus",
        vocab_size=96103,
        encoder_layers=16,
        decoder_layers=16,
        activation="relu",
        scale_embedding=True,
        pad_id=0,
        eos_id=1,
        start_id=0,
        **LARGE,
    ),
}


class HashedWords:
    """Stands in for the tokenizer of random weights, and gives about as many tokens as one."""

    newline, mask_id = "\n", 3

    def __init__(self, config: Config) -> None:
        self.bos = [0] if config.family == "bart" else []
        self.pad_id, self.eos_id, self.vocab_size = config.pad_id, config.eos_id, config.vocab_size

    def encode(self, text: str) -> list[int]:
        words = re.findall(r"\w{1,10}|\S", text)
        return [4 + zlib.crc32(word.encode()) % (self.vocab_size - 4) for word in words]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def save(self, folder: Path) -> None:
        """It has no files."""


def prepare(name: str, scratch: Path) -> tuple[Path, Any]:
    """An HF folder that every contestant loads, and its tokenizer."""
    if name not in RANDOM:
        return models.locate(name, weights=True), models.load(name).tokenizer
    torch.manual_seed(0)
    tokenizer: Any = HashedWords(RANDOM[name])
    convert_weights.to_hf(Transformer(RANDOM[name]), tokenizer, Search(), scratch)
    return scratch, tokenizer


@dataclass(frozen=True)
class Workload:
    folder: Path
    tokenizer: Any
    device: str
    precision: str
    updates: list[list[data.Example]]  # the search reads their sources
    search: Search
    compile: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def examples(self) -> list[data.Example]:
        return [example for update in self.updates for example in update]


def needed_flops(work: Workload, lengths: Sequence[int], rows: int) -> float:
    config = convert_weights.config_from_hf(work.folder)
    pairs = zip(work.examples, lengths, strict=True)
    return sum(forward_flops(config, len(example.source.ids), T, rows) for example, T in pairs)
