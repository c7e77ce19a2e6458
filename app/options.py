"""The command's own settings. The others are fields of Recipe, Search, Machine and Columns."""

import textwrap
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from .. import PRESETS, Recipe
from ..beam import Search
from ..support.devices import Machine
from ..support.fields import setting
from ..support.messages import UserError, flag
from ..support.settings import SEARCH, Settings, choose, one_of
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
    tensorboard: bool = setting(False, "write the log's figures for TensorBoard too")


# Every flag. A field that is added to one of these classes needs no other line.
KINDS = Options, Recipe, Variant, Search, Columns, Machine
FIELDS = {
    field.name: field
    for kind in KINDS
    for field in fields(kind)
    if field.metadata or kind is Recipe  # a learner's plain field of Recipe is a flag too
}
# These may change while a run stays the same run, so that it can move to another machine.
RUNTIME_SETTINGS = {"out", "resume", "tensorboard", *vars(Machine())}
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
# What our own two data sets bring: short lengths, and a model that is trained from scratch.
LENGTHS = {"max_source_len": 64, "max_target_len": 32, "max_len": 32}
OWN_PRESETS = {"demo": LENGTHS | {"steps": 500}, "headlines": LENGTHS | {"max_source_len": 48}}
OWN_MODELS = {"demo": "demo", "headlines": "tiny"}
DEMO_LR = 1.5e-3  # at twice this, one seed in five did not learn to read in time


def is_ours(name: str, ours: str) -> bool:
    """Whether a name means our tiny model or our headlines. A user's own folder comes first."""
    return name == ours and not Path(name).exists()


def options_of(typed: Flags) -> tuple[Options, Flags]:
    """The options, and the values of the preset. A data set's name may bring one, and a model."""
    if typed.get("tensorboard") and not find_spec("tensorboard"):
        raise UserError("--tensorboard needs that package. Run: pip install tensorboard")
    options = choose(Options(), typed)
    dataset = options.dataset
    preset = dict(PRESETS.get(dataset, {}))
    if dataset == "demo" or is_ours(dataset, "headlines"):
        options = choose(Options(model=OWN_MODELS[dataset]), typed)
        preset = dict(OWN_PRESETS[dataset])
    if options.preset:
        preset = dict(PRESETS[one_of("preset", options.preset, PRESETS)])
    if options.model == dataset == "demo":
        preset["lr"] = DEMO_LR
    return options, preset


def spelled(settings: Settings) -> list[str]:
    """As the words that would set them."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), str(value)]
    return words


def announce(settings: Flags) -> None:
    """Print those in force, but for switches and ablations that nobody has touched."""
    switches_off = {name: False for name, field in FIELDS.items() if field.default is False}
    untouched = switches_off | vars(Variant())
    words = ["Settings:"]
    for name, value in settings.items():
        if value is not None and value != untouched.get(name):
            words.append("=".join(spelled({name: value})))
    note(textwrap.fill(" ".join(words), 100, subsequent_indent="  ", break_on_hyphens=False))
