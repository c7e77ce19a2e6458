"""How a setting is declared, chosen and checked, whether it comes from a keyword or a flag."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, make_dataclass, replace
from difflib import get_close_matches
from functools import partial
from inspect import Parameter, get_annotations, signature
from math import inf
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from rteafor.data import Batch
from rteafor.model import Config, Transformer
from rteafor.support.messages import UserError, named, notice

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


def setting(default: Any, about: str, low: float | None = None, high: float = inf) -> Any:
    """A dataclass's field that users may choose: its default, its help and its limits."""
    return field(default=default, metadata={"about": about, "low": low, "high": high})


@dataclass(frozen=True, match_args=False)
class AnyRecipe(Protocol):
    """What the files of support/ read of the Recipe in rteafor.py."""

    steps: int
    hours: float
    batch_size: int
    dropout: float
    seed: int
    max_source_len: int
    max_target_len: int
    save_every: int

    def for_rows(self, rows: int) -> Self: ...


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
        raise UserError(f"{named(name)} is {value!r}, which is not {wanted} {span}. Change it.")
    return kind(value)


def choose(defaults: Group, chosen: Settings, config: Config | None = None) -> Group:
    """The defaults, with what was chosen in their place, and every number within its limits."""
    values = vars(defaults) | pick(vars(defaults), chosen)
    for declared in fields(defaults):
        name = declared.name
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


# ---- A method's arguments are settings too, and are filled in by their names. --------------------

AnyMethod = Callable[..., Any]
# A method that has all its settings, and takes the model, a batch and the step.
BoundMethod = Callable[[Transformer, Any, int], dict[str, Tensor]]


def arguments(method: AnyMethod) -> dict[str, object]:
    """What a method asks for after its model and its batch, each with its default.

    An argument that `partial` has fixed is not asked for.
    """
    fixed = method.keywords if isinstance(method, partial) else {}
    asked = {}
    for argument in list(signature(method).parameters.values())[2:]:
        is_starred = argument.kind in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        if argument.name not in fixed and not is_starred:
            asked[argument.name] = argument.default
    return asked


def method_settings(recipe: type) -> list[str]:
    """The fields that are added to LoopSettings, the last class before `object`, for methods."""
    return [name for group in recipe.__mro__[:-2] for name in get_annotations(group)]


def own_defaults(method: AnyMethod, recipe: type) -> dict[str, object]:
    """The defaults that a method gives to settings, such as `beta=0.2`."""
    asked = pick(method_settings(recipe), arguments(method))
    return {name: value for name, value in asked.items() if value not in (None, Parameter.empty)}


def unused_settings(method: AnyMethod, others: Iterable[AnyMethod], recipe: type) -> list[str]:
    """The settings that other methods ask for, and that make no difference to this one."""
    asked_by_others = {name for other in others for name in arguments(other)}
    unused = asked_by_others - arguments(method).keys()
    return [name for name in method_settings(recipe) if name in unused]


def with_own_arguments(
    recipe: type[Group], method: AnyMethod, taken: Collection[str]
) -> type[Group]:
    """The recipe's class, with a field for each of the method's own arguments, such as `span=3`."""
    own = []
    for name, default in omit([*taken, "step", "mask_id"], arguments(method)).items():
        annotation = signature(method).parameters[name].annotation
        kind = type(default) if annotation is Parameter.empty else annotation
        if isinstance(default, int | float | str) or (default is None and kind is annotation):
            own.append((name, kind, setting(default, "an argument of the method")))
    return make_dataclass("Recipe", own, bases=(recipe,), frozen=True) if own else recipe


def choose_recipe(
    recipe: type[Group],
    methods: Mapping[str, AnyMethod],
    method: AnyMethod,
    defaults: Settings,
    chosen: Settings,
    config: Config,
) -> Group:
    """A setting is what was chosen, else the method's own default, else that in `defaults`."""
    unused = [name for name in unused_settings(method, methods.values(), recipe) if name in chosen]
    if unused:
        notice(f"This method makes no use of {' or '.join(map(named, unused))}.")

    if "epochs" in chosen:
        if chosen.get("steps"):
            problem = f"{named('steps')} and {named('epochs')} both set the length"
            raise UserError(f"{problem}. Drop one.")
        defaults = omit(["steps"], defaults)  # the epochs replace a preset's steps
    defaults = {**defaults, **own_defaults(method, recipe)}
    return choose(recipe(**pick(names(recipe), defaults)), {**chosen, "method": method}, config)


def bind(method: AnyMethod, known: Settings, compile: bool) -> BoundMethod:
    """The method, given all that it asks for. It then returns its loss and metrics by name."""
    asked = arguments(method)
    for name, default in asked.items():
        if default is Parameter.empty and name not in [*known, "step"]:
            remedy = "Give it a default, or add it to Recipe."
            raise UserError(f"The method asks for `{name}`, which is no setting. {remedy}")

    method = partial(method, **pick(asked, known))
    if compile:
        method = torch.compile(method, dynamic=True)

    def bound(model: Transformer, batch: Batch, step: int) -> dict[str, Tensor]:
        result = method(model, batch, step=step) if "step" in asked else method(model, batch)
        if isinstance(result, Tensor):
            return {"loss": result}
        return result if isinstance(result, dict) else result._asdict()

    return bound
