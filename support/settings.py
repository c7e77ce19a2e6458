"""How a setting is declared, chosen and checked, whether it comes from a keyword or a flag."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, field, fields, replace
from difflib import get_close_matches
from math import inf
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

from ..model import Config
from .messages import UserError, named, notice

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Settings = Mapping[str, Any]  # values by the names of their settings, as a user gave them
Group = TypeVar("Group", bound="DataclassInstance")  # its fields were made by `setting`
Value = TypeVar("Value")
Number = TypeVar("Number", int, float)

LENGTHS = "max_source_len", "max_target_len", "max_len"
# What Transformers calls some of our settings.
OUR_NAMES = {
    "num_beams": "beam_size",
    "min_new_tokens": "min_len",
    "max_new_tokens": "max_len",
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "eval_dataset": "validation",
}


class OutOfLimits(UserError):
    @property
    def problem(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return f"{self.problem}. Change it."


def setting(default: Any, about: str, low: float | None = None, high: float = inf) -> Any:
    """A dataclass's field that users may choose: its default, its help and its limits."""
    return field(default=default, metadata={"about": about, "low": low, "high": high})


class AnyRecipe(Protocol):
    """What the files of support/ read of the Recipe in rteafor.py."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def steps(self) -> int: ...
    @property
    def hours(self) -> float: ...
    @property
    def batch_size(self) -> int: ...
    @property
    def dropout(self) -> float: ...
    @property
    def seed(self) -> int: ...
    @property
    def max_source_len(self) -> int: ...
    @property
    def max_target_len(self) -> int: ...
    @property
    def save_every(self) -> int: ...

    def for_rows(self, rows: int) -> Self: ...

    @classmethod
    def method_settings(cls) -> list[str]: ...


def names(group: "type[DataclassInstance] | DataclassInstance") -> list[str]:
    return [declared.name for declared in fields(group)]


def pick(wanted: Collection[str], values: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in values.items() if name in wanted}


def omit(unwanted: Collection[str], values: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in values.items() if name not in unwanted}


def check_keywords(given: Iterable[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(OUR_NAMES.get(name, name), known, n=1, cutoff=0.7)
            remedy = f"Try `{close[0]}`." if close else f"Choose from {', '.join(known)}."
            raise UserError(f"`{name}` is not a keyword here. {remedy}")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """The choice that was meant, in whatever case it was typed."""
    if value in choices:
        return str(value)
    for choice in choices:
        if str(value).lower() == choice.lower():
            return choice
    raise UserError(f"{named(name)} is {value!r}. Choose from {', '.join(choices)}.")


def number(name: str, value: Any, kind: type[Number], low: float, high: float = inf) -> Number:
    """The value as Python's own int or float, if it is such a number within the limits."""
    is_number: bool = isinstance(value, Integral if kind is int else Real)
    if not (is_number and low <= value <= high and value < inf):
        wanted = "a whole number" if kind is int else "a number"
        span = f"of at least {low:g}" if high == inf else f"from {low:.10g} to {high:.10g}"
        raise OutOfLimits(f"{named(name)} is {value!r}, which is not {wanted} {span}")
    return kind(value)


def choose(defaults: Group, chosen: Settings, config: Config | None = None) -> Group:
    """The defaults, with what was chosen in their place, and every number within its limits."""
    values = vars(defaults) | pick(vars(defaults), chosen)
    for declared in fields(defaults):
        name = declared.name
        if declared.type is bool and values[name] not in (True, False):
            raise UserError(f"{named(name)} is {values[name]!r}. Choose True or False.")
        low = declared.metadata.get("low")
        is_left_open = values[name] is None and getattr(defaults, name) is None
        if low is None or is_left_open:
            continue
        high = declared.metadata["high"]
        if "float" in str(declared.type):
            values[name] = number(name, values[name], float, low, high)
        else:
            values[name] = number(name, values[name], int, low, high)
        if name in LENGTHS:
            values[name] = within_positions(name, values[name], name in chosen, config)
    return replace(defaults, **values)


def within_positions(name: str, length: int, is_chosen: bool, config: Config | None) -> int:
    """A length beyond the model's positions is lowered if it is a default, and else refused."""
    # The positions of a model from scratch are sinusoids, of which there can be any number.
    positions = config.max_positions if config and not config.from_scratch else 2**16
    if length <= positions:
        return length
    problem = f"{named(name)} is {length}, but this model has only {positions} positions"
    if is_chosen:
        raise UserError(f"{problem}. Lower it.")
    notice(f"{problem}, so it is lowered.")
    return positions
