"""The command's own settings. The others are fields of Recipe, Search, Machine and Columns."""

import textwrap
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from .. import PRESETS, Recipe
from ..beam import Search, setting
from ..support.devices import Machine
from ..support.messages import UserError, flag
from ..support.settings import SEARCH, choose, one_of
from .console import note
from .files.columns import Columns
from .runs.ablations import Variant

Flags = dict[str, Any]  # what was typed, by the flags' names


@dataclass(frozen=True)
class Options:
    dataset: str = setting("", "xsum, cnndm, headlines, demo, a path, or a Hub name[:config]")
    model: str = setting("facebook/bart-large", "a Hub name, a model's or run's folder, or tiny")
    out: str | None = setting(None, "the run's folder (default: one under runs/)")
    preset: str | None = setting(None, "xsum or cnndm: the paper's settings, on any data")
    split: Literal["train", "validation", "test"] = setting("test", "the split to decode")
    limit: int | None = setting(None, "decode only the first LIMIT rows", low=1)
    plain_search: bool = setting(False, "search without those of the model's settings that we lack")
    train_limit: int | None = setting(None, "train on only so many rows, the first", low=1)
    resume: bool | None = setting(None, "go on with a run that other code began, or start afresh")
    save_every: int | None = setting(None, "updates between validations, each with a save", low=1)
    tensorboard: bool = setting(False, "write the log's figures for TensorBoard too")


# Every flag. A field that is added to one of these classes needs no other line.
KINDS = Options, Recipe, Variant, Search, Columns, Machine
FIELDS = {x.name: x for kind in KINDS for x in fields(kind) if x.metadata or kind is Recipe}
# These may change while a run stays the same run, so that it can move to another machine.
RUNTIME_SETTINGS = {"out", "resume", "save_every", "tensorboard", *vars(Machine())}
DOCUMENTS = ["source_column", "encoding"]
READING = [*DOCUMENTS, "target_column", "summary_list"]
SEARCHING = ["model", "preset", *SEARCH, "plain_search", "device", "precision", "decode_batch"]
NAMES = {
    "train": [name for name in FIELDS if name != "plain_search"],
    "evaluate": ["dataset", "out", "split", "limit", *SEARCHING, *READING],
    "summarize": [*SEARCHING, *DOCUMENTS],
    "explain": [*SEARCH, "plain_search", "alpha", "beta", "seed", "device", *DOCUMENTS],
    "score": READING,
}
# What our own two data sets bring: short lengths, and a model that starts from nothing.
LENGTHS = {"max_source_len": 64, "max_target_len": 32, "max_len": 32}
OWN_PRESETS = {"demo": LENGTHS | {"steps": 500}, "headlines": LENGTHS | {"max_source_len": 48}}
OWN_MODELS = {"demo": "demo", "headlines": "tiny"}
DEMO_LR = 3e-3


def is_ours(name: str, ours: str) -> bool:
    """Whether a name means our tiny model or our headlines. A user's own folder comes first."""
    return name == ours and not Path(name).exists()


def options_of(typed: Flags) -> tuple[Options, Flags]:
    """The options, and the values of the preset. A data set's name may bring one, and a model."""
    if typed.get("tensorboard") and not find_spec("tensorboard"):
        raise UserError("--tensorboard needs that package. Run: pip install tensorboard")
    options = choose(Options(), typed)
    preset: Flags = PRESETS.get(dataset := options.dataset, {})
    if dataset == "demo" or is_ours(dataset, "headlines"):
        options, preset = choose(Options(model=OWN_MODELS[dataset]), typed), OWN_PRESETS[dataset]
    if options.preset:
        preset = PRESETS[one_of("preset", options.preset, PRESETS)]
    return options, preset | ({"lr": DEMO_LR} if options.model == dataset == "demo" else {})


def spelled(settings: Flags) -> list[str]:
    """As the words that would set them."""
    words = []
    for name, value in settings.items():
        switch = flag(name if value else f"no_{name}")
        words += [switch] if isinstance(value, bool) else [flag(name), str(value)]
    return words


def announce(settings: Flags) -> None:
    """Those in force, but for switches and ablations that nobody has touched."""
    usual = {name: x.default for name, x in FIELDS.items() if x.default is False} | vars(Variant())
    shown = {name: x for name, x in settings.items() if x is not None and x != usual.get(name)}
    words = "Settings: " + " ".join("=".join(spelled({name: shown[name]})) for name in shown)
    note(textwrap.fill(words, 100, subsequent_indent="  ", break_on_hyphens=False))
