"""Every setting, once. Each field of Settings is also a flag.

A value comes from a typed flag, else from the preset, else from its default. Search
settings have one more source, before the default: the model, unless it is about to be trained.
"""

from dataclasses import asdict, dataclass, field, fields, replace
from math import ceil, inf
from typing import Any

from .console import UserError, note
from .core import Config, beam

TRAIN = ("train",)
ON_DATA = ("train", "evaluate")
ALWAYS = ("train", "evaluate", "summarize")


def flag(
    default: Any,
    commands: tuple[str, ...],
    help: str,
    within: tuple[float, float] = (0, inf),
    choices: tuple[str, ...] | None = None,
) -> Any:
    metadata = {"commands": commands, "help": help, "within": within, "choices": choices}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """Where a default is empty, None or out of its flag's range, the value is worked out."""

    dataset: str = flag(
        "", ON_DATA, "xsum, cnndm, demo, a folder of splits, one file, or a Hub name[:config]"
    )
    model: str = flag(
        "",
        ALWAYS,
        "a Hub name, or a Hugging Face, converted or run folder (train: facebook/bart-large)",
    )
    out: str = flag("", ON_DATA, "the run's folder (default: one under runs/)")
    preset: str = flag("", ALWAYS, "the paper's settings, on any data", choices=("xsum", "cnndm"))

    method: str = flag(
        "rteafor",
        TRAIN,
        "pairwise has two true views; augmentation has no KL term",
        choices=("rteafor", "teacher-forcing", "pairwise", "augmentation"),
    )
    alpha: float = flag(0.04, TRAIN, "the weight of the KL term, Eq. 5")
    beta: float = flag(0.4, TRAIN, "the chance that a token is masked, Eq. 2", (0, 1))
    augment: str = flag(
        "mask", TRAIN, "what replaces a token, Table 2", choices=("mask", "random", "model")
    )
    rate: float = flag(1.0, TRAIN, "the share of summaries that the second view augments", (0, 1))
    first_rate: float = flag(0.0, TRAIN, "and the first view; 1 if --first-beta is typed", (0, 1))
    first_beta: float | None = flag(None, TRAIN, "the first view's beta (default: --beta)", (0, 1))
    encoder_passes: int = flag(1, TRAIN, "2 gives each view a pass of its own", (1, 2))

    steps: int = flag(0, TRAIN, "how many updates to make", (1, inf))
    epochs: int = flag(3, TRAIN, "or how many passes over the data", (1, inf))
    batch_size: int = flag(16, TRAIN, "examples per update", (1, inf))
    lr: float = flag(3e-5, TRAIN, "the peak learning rate; 1e-4 for PEGASUS")
    warmup: int = flag(-1, TRAIN, "updates of warm-up (default: 500, at most a tenth of the run)")
    weight_decay: float = flag(0.01, TRAIN, "AdamW's weight decay")
    label_smoothing: float = flag(
        0.1, TRAIN, "the share of each label spread over all words", (0, 1)
    )
    dropout: float | None = flag(
        None, TRAIN, "every dropout rate (default: the model's)", (0, 0.99)
    )
    max_source_len: int = flag(512, ALWAYS, "tokens read of a document", (3, inf))
    max_target_len: int = flag(128, TRAIN, "tokens learned of a summary", (3, inf))
    seed: int = flag(0, TRAIN, "seeds the order of rows, the masks and dropout", (0, 2**32 - 1))

    beam_size: int = flag(4, ALWAYS, "1 is greedy search", (1, 100))
    min_len: int = flag(0, ALWAYS, "the shortest summary, in tokens")
    max_len: int = flag(
        128, ALWAYS, "the longest summary, in tokens with the start token", (2, inf)
    )
    length_penalty: float = flag(1.0, ALWAYS, "higher favours longer summaries", (-10, 10))
    no_repeat_ngram: int = flag(3, ALWAYS, "never repeat a run of this many tokens; 0 is off")
    split: str = flag(
        "test", ON_DATA, "the split to decode", choices=("train", "validation", "test")
    )
    limit: int = flag(0, ON_DATA, "decode only the first LIMIT rows", (1, inf))

    source_column: str = flag("", ON_DATA, "the documents' column (default: found by name)")
    target_column: str = flag("", ON_DATA, "the summaries' column (default: found by name)")
    encoding: str = flag("utf-8-sig", ALWAYS, "the encoding of text files")

    device: str = flag("", ALWAYS, "such as cpu or cuda:1 (default: CUDA, else MPS, else CPU)")
    precision: str = flag(
        "auto", ALWAYS, "auto suits the device", choices=("auto", "fp32", "bf16", "fp16")
    )
    max_tokens: int = flag(0, TRAIN, "tokens per micro-batch (default: what fits)", (1, inf))
    decode_batch: int = flag(0, ALWAYS, "documents searched at once (default: what fits)", (1, inf))
    save_every: int = flag(
        0, TRAIN, "updates between validations and saves (default: at most 1000)", (1, inf)
    )
    compile: bool = flag(False, TRAIN, "train through torch.compile")


# These may change while a run stays the same run, so that it can move to another machine.
MACHINE = {"out", "device", "precision", "max_tokens", "decode_batch", "save_every", "compile"}
VARIANT = ["augment", "rate", "first_rate", "first_beta", "encoder_passes"]
IGNORED = {
    "rteafor": [],
    "teacher-forcing": ["alpha", "beta", *VARIANT],
    "pairwise": ["beta", "augment", "rate", "first_rate", "first_beta"],
    "augmentation": ["alpha"],
}
SEARCH = [f.name for f in fields(beam.Search) if hasattr(Settings, f.name)]

# The paper's Table 3, and the demo's own recipe. A search setting that equals its default is here
# to override the checkpoint's.
PRESETS: dict[str, dict[str, Any]] = {
    "xsum": {"steps": 70_000, "max_source_len": 512, "max_target_len": 64}
    | {"beam_size": 5, "min_len": 0, "max_len": 64, "length_penalty": 1.0},
    "cnndm": {"steps": 50_000, "max_source_len": 1024, "max_target_len": 128}
    | {"beam_size": 3, "min_len": 0, "max_len": 128, "length_penalty": 1.0},
    "demo": {"steps": 500, "max_source_len": 64, "max_target_len": 32, "max_len": 32},
}
PEGASUS_LR = 1e-4
DEMO_LR = 3e-3  # for the demo's model, which starts from nothing


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def applicable(settings: Settings, command: str) -> dict[str, Any]:
    names = [f.name for f in fields(Settings) if command in f.metadata["commands"]]
    return {name: getattr(settings, name) for name in names}


def first_rate(typed: dict[str, Any]) -> float:
    return typed.get("first_rate", 1.0 if "first_beta" in typed else 0.0)


def check_views(typed: dict[str, Any]) -> None:
    if "augment" in IGNORED[typed.get("method", Settings.method)]:
        return
    if typed.get("augment") == "model" and first_rate(typed) > 0:
        raise UserError(
            "--augment model takes its tokens from the first view, which must then be the true "
            "one. Leave out --first-rate and --first-beta, or choose another --augment."
        )


def settle(command: str, typed: dict[str, Any], config: Config, search: beam.Search) -> Settings:
    """The settings in force, given the typed flags and the model."""
    check_views(typed)
    preset = typed.get("preset") or (typed["dataset"] if typed.get("dataset") in PRESETS else "")
    values: dict[str, Any] = {"preset": preset, "first_rate": first_rate(typed)}
    if command != "train":  # a model that we train starts afresh, with its run's search settings
        values |= {name: getattr(search, name) for name in SEARCH}
    elif typed["model"] == typed["dataset"] == "demo":
        values["lr"] = DEMO_LR
    elif config.family == "pegasus":
        values["lr"] = PEGASUS_LR
    values |= PRESETS.get(preset, {})
    if "epochs" in typed:
        values["steps"] = 0
    values = asdict(Settings(**values | typed))

    if ignored := [spelled(name) for name in IGNORED[values["method"]] if name in typed]:
        note(f"Warning: --method {values['method']} makes no use of {' or '.join(ignored)}.")
    for name in "max_source_len", "max_target_len", "max_len":
        if values[name] > config.max_positions:
            limit = f"this model has only {config.max_positions} positions"
            if name in typed:
                raise UserError(f"{spelled(name)} is {values[name]}, but {limit}. Lower it.")
            if name in applicable(Settings(), command):
                note(f"Lowering {spelled(name)} from {values[name]}: {limit}.")
            values[name] = config.max_positions
    if values["min_len"] > values["max_len"]:
        clash = f"--min-len {values['min_len']} is above --max-len {values['max_len']}"
        if "min_len" in typed:
            raise UserError(f"{clash}. Lower the one or raise the other.")
        note(f"The model's {clash}, so it is set to 0.")
        values["min_len"] = 0
    return Settings(**values)


def schedule(settings: Settings, rows: int) -> Settings:
    """Fill in what depends on the number of training rows."""
    epoch = ceil(rows / settings.batch_size)
    steps = settings.steps or settings.epochs * epoch
    warmup = settings.warmup if settings.warmup >= 0 else min(500, steps // 10)
    save_every = settings.save_every or min(1000, max(epoch, ceil(steps / 10)))
    return replace(settings, steps=steps, warmup=warmup, save_every=save_every)


def search_of(settings: Settings, base: beam.Search) -> beam.Search:
    return replace(base, **{name: getattr(settings, name) for name in SEARCH})


def describe(settings: Settings, command: str) -> str:
    """The settings in force, as the flags that would set them."""
    values = applicable(settings, command)
    for name in "epochs", *IGNORED[settings.method]:  # by now the epochs have become --steps
        values.pop(name, None)
    unset = {name: getattr(Settings, name) for name in ("limit", "compile", *VARIANT)}
    unset["preset"] = "demo"
    return " ".join(
        spelled(name) if value is True else f"{spelled(name)}={value}"
        for name, value in values.items()
        if value not in ("", None, unset.get(name))
    )
