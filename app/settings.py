"""From the typed flags to the settings in force. Each is a field of Options, Recipe or Variant."""

import textwrap
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any, Literal

from .console import UserError, explained, note, spelled
from .core import Config, beam, rteafor

Flags = dict[str, Any]  # values by their flags' names
setting = beam.setting


@dataclass(frozen=True)
class Options:
    """The settings of the chores."""

    dataset: str = setting("demo", "xsum, cnndm, headlines, demo, a path, or a Hub name[:config]")
    model: str = setting("facebook/bart-large", "a Hub name, a model's or run's folder, or tiny")
    out: str | None = setting(None, "the run's folder (default: one under runs/)")
    preset: str | None = setting(None, "the paper's settings, on any data")
    split: Literal["train", "validation", "test"] = setting("test", "the split to decode")
    limit: int | None = setting(None, "decode only the first LIMIT rows", low=1)
    train_limit: int | None = setting(None, "train on only so many rows, the first", low=1)
    source_column: str | None = setting(None, "the documents' column (default: found by name)")
    target_column: str | None = setting(None, "the summaries' column; repeat it for several")
    summary_list: Literal["sentences", "alternatives"] | None = setting(None, "what a list holds")
    encoding: str = setting("utf-8-sig", "the encoding of text files")
    device: str | None = setting(None, "such as cpu or cuda:1 (default: CUDA, else MPS, else CPU)")
    precision: str = setting("auto", "auto suits the device and the model")
    max_tokens: int | None = setting(None, "tokens per micro-batch (default: what fits)", low=1)
    decode_batch: int | None = setting(None, "documents searched at once (else what fits)", low=1)
    save_every: int | None = setting(None, "updates between validations, each with a save", low=1)
    compile: bool = setting(False, "train through torch.compile")
    tensorboard: bool = setting(False, "write the log's figures for TensorBoard too")
    keep_last: bool = setting(False, "save the last weights in last/, beside the best in model/")


@dataclass(frozen=True)
class Variant:
    """The settings of the paper's ablations."""

    augment: Literal["mask", "random", "model"] = setting("mask", "what replaces a token, Table 2")
    rate: float = setting(1.0, "the share of summaries that the second view augments", 0, 1)
    first_rate: float = setting(0.0, "and the first view; 1 if --first-beta is typed", 0, 1)
    first_beta: float | None = setting(None, "the first view's beta (default: --beta)", 0, 1)
    encoder_passes: int = setting(1, "2 gives each view a pass of its own", 1, 2)


KINDS = Options, rteafor.Recipe, Variant
DEFAULTS: Flags = vars(Options()) | vars(rteafor.Recipe()) | vars(Variant())
SEARCH = list(beam.Search.LIMITS)
ALWAYS = ["model", "preset", *SEARCH, "source_column", "encoding"]
ALWAYS += ["device", "precision", "decode_batch"]
ON_DATA = ["dataset", "out", "split", "limit", "target_column", "summary_list"]
NAMES = {"train": list(DEFAULTS), "evaluate": ON_DATA + ALWAYS, "summarize": ALWAYS}
# These may change while a run stays the same run, so that it can move to another machine.
MACHINE = {"out", "device", "precision", "max_tokens", "decode_batch", "save_every"}
MACHINE |= {"compile", "tensorboard"}
# What our own two data sets bring: short lengths, and a model that starts from nothing.
LENGTHS = {"max_source_len": 64, "max_target_len": 32, "max_len": 32}
OWN_LENGTHS = {"demo": LENGTHS, "headlines": LENGTHS | {"max_source_len": 48}}
OWN_MODELS = {"demo": "demo", "headlines": "tiny"}
DEMO = {"steps": 500, "lr": 3e-3}


def pick(kind: Any, flags: Flags) -> Flags:
    return {field.name: flags[field.name] for field in fields(kind) if field.name in flags}


def is_ours(name: str, ours: str) -> bool:
    """Whether a name means our tiny model or our headlines. A user's own folder comes first."""
    return name == ours and not Path(name).exists()


def options_of(typed: Flags) -> Options:
    """A data set's name may bring a preset and a model."""
    dataset = typed.get("dataset", "")
    if typed.get("tensorboard") and not find_spec("tensorboard"):
        raise UserError("--tensorboard needs that package. Run: pip install tensorboard")
    brought: Flags = {"preset": dataset} if dataset in rteafor.PRESETS else {}
    if dataset == "demo" or is_ours(dataset, "headlines"):
        brought = {"preset": dataset, "model": OWN_MODELS[dataset]}
    return Options(**brought | pick(Options, typed))


def preset_values(options: Options) -> Flags:
    return (OWN_LENGTHS | rteafor.PRESETS).get(options.preset or "", {})


def unused(name: str) -> list[str]:
    """The flags that make no difference to a method. Only paired_forward has variants."""
    method = rteafor.METHODS[name]
    used = [key for key, p in signature(method).parameters.items() if p.default is p.empty]
    if getattr(method, "func", method) is rteafor.paired_forward:
        used += vars(Variant()) if "beta" in used else ["encoder_passes"]
    return [key for key in ("alpha", "beta", *vars(Variant())) if key not in used]


def variant_of(typed: Flags) -> Variant:
    implied: Flags = {"first_rate": 1.0} if "first_beta" in typed else {}
    variant = Variant(**implied | pick(Variant, typed))
    is_used = "augment" not in unused((DEFAULTS | typed)["method"])
    if is_used and variant.augment == "model" and variant.first_rate > 0:
        raise UserError(
            "--augment model takes its tokens from the first view, which must then be the true "
            "one. Leave out --first-rate and --first-beta, or choose another --augment."
        )
    return variant


def recipe_of(typed: Flags, config: Config) -> rteafor.Recipe:
    options, chosen = options_of(typed), pick(rteafor.Recipe, typed)
    if options.model == options.dataset == "demo":
        chosen.setdefault("lr", DEMO["lr"])
    if options.preset == "demo" and "epochs" not in chosen:
        chosen.setdefault("steps", DEMO["steps"])
    if options.preset in OWN_MODELS:
        for name in "max_source_len", "max_target_len":
            chosen.setdefault(name, min(preset_values(options)[name], config.max_positions))
        options = replace(options, preset=None)
    with explained():
        return rteafor.make_recipe(config, options.preset, **chosen)


def search_of(typed: Flags, own: beam.Search, config: Config) -> beam.Search:
    """A value comes from a typed flag, else from the preset, else from the model."""
    name, preset = options_of(typed).preset, pick(beam.Search, preset_values(options_of(typed)))
    replaced = [key for key in preset if key not in typed and preset[key] != vars(own)[key]]
    if lost := {key: vars(own)[key] for key in replaced}:
        note(f"The {name} preset replaces the model's own {describe(lost)}.")
    with explained():
        return beam.settle(replace(own, **preset), pick(beam.Search, typed), config)


def in_force(command: str, *parts: Any) -> Flags:
    """The command's settings, from the dataclasses that hold them. The last one counts."""
    merged = {name: value for part in parts for name, value in vars(part).items()}
    return {name: merged[name] for name in NAMES[command] if name in merged}


def describe(settings: Flags) -> str:
    """As the flags that would set them. By now the epochs have become --steps."""
    hidden = ["epochs", *unused(settings["method"])] if "method" in settings else []
    hidden += ["preset"] if settings.get("preset") in OWN_MODELS else []
    usual = {name: x for name, x in DEFAULTS.items() if x is False} | vars(Variant())
    return " ".join(
        spelled(name) if value is True else f"{spelled(name)}={value}"
        for name, value in settings.items()
        if name not in hidden and value not in (None, usual.get(name))
    )


def announce(settings: Flags) -> None:
    words = f"Settings: {describe(settings)}"
    note(textwrap.fill(words, 100, subsequent_indent="  ", break_on_hyphens=False))
