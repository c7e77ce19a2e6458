"""What every contestant is given: a model, its settings and some rows."""

import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import rteafor
from rteafor.beam import Search
from rteafor.data import Pair
from rteafor.extras import corpus
from rteafor.extras.tables.columns import Columns
from rteafor.model import Config, Transformer
from rteafor.support.devices import Machine
from rteafor.support.text_checks import with_both_sides
from rteafor.support.tokenizer import Tokenizer

# The sizes of facebook/bart-large and google/pegasus-large, for machines that cannot download them.
BART = Config(
    family="bart",
    vocab_size=50265,
    max_positions=1024,
    width=1024,
    heads=16,
    ff_width=4096,
    encoder_layers=12,
    decoder_layers=12,
    activation="gelu",
    scale_embedding=False,
    dropout=0.1,
    attention_dropout=0.1,
    activation_dropout=0.1,
    pad_id=1,
    eos_id=2,
    start_id=2,
)
PEGASUS = replace(BART, family="pegasus", vocab_size=96103, encoder_layers=16, decoder_layers=16)
PEGASUS = replace(PEGASUS, activation="relu", scale_embedding=True, pad_id=0, eos_id=1, start_id=0)
RANDOM = {"random-bart-large": BART, "random-pegasus-large": PEGASUS}


def shrunk(config: Config) -> Config:
    """Small enough to show on a CPU that a check for GPUs works."""
    config = replace(config, vocab_size=500, width=16, heads=1, ff_width=32)
    return replace(config, encoder_layers=1, decoder_layers=1)


class HashedWords(Tokenizer):
    """Stands in for the tokenizer of random weights, and gives about as many tokens as one."""

    def __init__(self, config: Config) -> None:
        self.bos = [0] if config.family == "bart" else []
        self.pad_id = config.pad_id
        self.eos_id = config.eos_id
        self.size = config.vocab_size

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        split = [re.findall(r"\w{1,10}|\S", text) for text in texts]
        return [[4 + zlib.crc32(x.encode()) % (self.size - 4) for x in words] for words in split]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))


def random_model(config: Config) -> rteafor.Summarizer:
    return rteafor.Summarizer(Transformer(replace(config)), HashedWords(config), Search())


def test_pairs(dataset: str) -> list[Pair]:
    """The copy under RTEAFOR_DATA comes before the Hub's."""
    copy = Path(os.environ.get("RTEAFOR_DATA", ""), dataset)
    rows = corpus.load_splits(str(copy) if copy.is_dir() else dataset, Columns(), ["test"])["test"]
    return [row.pair for row in with_both_sides(rows, "test")]


@dataclass(frozen=True)
class Workload:
    model: str
    config: Config
    pairs: list[Pair]
    recipe: rteafor.Recipe
    search: Search
    machine: Machine

    def load(self) -> rteafor.Summarizer:
        return random_model(self.config) if self.model in RANDOM else rteafor.load(self.model)
