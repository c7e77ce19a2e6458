"""From the typed flags to the settings in force. The method's defaults are rteafor.Recipe's."""

from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from math import inf
from typing import Any

from .console import UserError, explained, note, spelled
from .core import Config, beam, rteafor
from .files import demo
from .runs.ablations import Variant, unused

Flags = dict[str, Any]  # values by their flags' names


@dataclass(frozen=True)
class Options:
    """The settings of the chores."""

    dataset: str = "demo"
    model: str = "facebook/bart-large"
    out: str | None = None
    preset: str | None = None
    split: str = "test"
    limit: int | None = None
    source_column: str | None = None
    target_column: str | None = None
    summary_list: str | None = None
    encoding: str = "utf-8-sig"
    device: str | None = None
    precision: str = "auto"
    max_tokens: int | None = None
    decode_batch: int | None = None
    save_every: int | None = None
    compile: bool = False
    tensorboard: bool = False
    keep_last: bool = False


DEFAULTS: Flags = vars(Options()) | vars(rteafor.Recipe()) | vars(Variant())
LIMITS: dict[str, tuple[float, float]] = {
    **rteafor.Recipe.LIMITS,
    **dict.fromkeys(["rate", "first_rate", "first_beta"], (0.0, 1.0)),
    **dict.fromkeys(["limit", "max_tokens", "decode_batch", "save_every"], (1, inf)),
    "encoder_passes": (1, 2),
}
SEARCH = list(beam.Search.LIMITS)
ALWAYS = ["model", "preset", *SEARCH, "source_column", "encoding"]
ALWAYS += ["device", "precision", "decode_batch"]
ON_DATA = ["dataset", "out", "split", "limit", "target_column", "summary_list"]
NAMES = {"train": list(DEFAULTS), "evaluate": ON_DATA + ALWAYS, "summarize": ALWAYS}
# These may change while a run stays the same run, so that it can move to another machine.
MACHINE = {"out", "device", "precision", "max_tokens", "decode_batch", "save_every"}
MACHINE |= {"compile", "tensorboard"}


def pick(kind: Any, flags: Flags) -> Flags:
    return {field.name: flags[field.name] for field in fields(kind) if field.name in flags}


def options_of(typed: Flags) -> Options:
    """A data set's name may bring a preset, and the demo brings its own model."""
    dataset = typed.get("dataset")
    if typed.get("tensorboard") and not find_spec("tensorboard"):
        raise UserError("--tensorboard needs that package. Run: pip install tensorboard")
    brought: Flags = {"preset": dataset} if dataset in (*rteafor.PRESETS, "demo") else {}
    if dataset == "demo":
        brought["model"] = "demo"
    return Options(**brought | pick(Options, typed))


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
    if ignored := [name for name in unused((DEFAULTS | typed)["method"]) if name in typed]:
        note(f"Warning: this --method makes no use of {' or '.join(map(spelled, ignored))}.")
    if options.model == options.dataset == "demo":
        chosen.setdefault("lr", demo.LR)
    if options.preset == "demo":
        chosen = {name: min(n, config.max_positions) for name, n in demo.LENGTHS.items()} | chosen
        chosen.setdefault("steps", None if "epochs" in chosen else demo.STEPS)
        options = replace(options, preset=None)
    with explained():
        return rteafor.make_recipe(config, options.preset, **chosen)


def search_of(typed: Flags, own: beam.Search, config: Config) -> beam.Search:
    """A value comes from a typed flag, else from the preset, else from the model."""
    preset = (rteafor.PRESETS | {"demo": demo.LENGTHS}).get(options_of(typed).preset or "", {})
    with explained():
        defaults = replace(own, **pick(beam.Search, preset))
        return beam.settle(defaults, pick(beam.Search, typed), config)


def in_force(command: str, *parts: Any) -> Flags:
    """The command's settings, from the dataclasses that hold them. The last one counts."""
    merged = {name: value for part in parts for name, value in vars(part).items()}
    return {name: merged[name] for name in NAMES[command] if name in merged}


def describe(settings: Flags) -> str:
    """As the flags that would set them. By now the epochs have become --steps."""
    hidden = ["epochs", *unused(settings["method"])] if "method" in settings else []
    usual = {"preset": "demo", **vars(Variant())}
    return " ".join(
        spelled(name) if value is True else f"{spelled(name)}={value}"
        for name, value in settings.items()
        if name not in hidden and value is not False and value not in (None, usual.get(name))
    )
