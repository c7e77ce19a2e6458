"""A method's arguments are settings too, and are filled in by their names."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import make_dataclass
from functools import partial
from inspect import Parameter, signature
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..data import Batch
from ..model import Config, Transformer
from .messages import UserError, named, notice
from .settings import AnyRecipe, Settings, choose, names, omit, pick, setting

FROM_THE_MODEL = ["tokenizer", "mask_id", "keep"]  # the Trainer fills these in
Recipe = TypeVar("Recipe", bound=AnyRecipe)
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


def own_defaults(method: AnyMethod, recipe: type[AnyRecipe]) -> dict[str, object]:
    """The defaults that a method gives to settings, such as `beta=0.2`."""
    asked = pick(recipe.method_settings(), arguments(method))
    return {name: value for name, value in asked.items() if value not in (None, Parameter.empty)}


def unused_settings(
    method: AnyMethod, others: Iterable[AnyMethod], recipe: type[AnyRecipe]
) -> list[str]:
    """The settings that other methods ask for, and that make no difference to this one."""
    asked_by_others = {name for other in others for name in arguments(other)}
    unused = asked_by_others - arguments(method).keys()
    return [name for name in recipe.method_settings() if name in unused]


def with_own_arguments(
    recipe: type[Recipe], method: AnyMethod, taken: Collection[str]
) -> type[Recipe]:
    """The recipe's class, with a field for each of the method's own arguments, such as `span=3`."""
    own = []
    for name, default in omit([*taken, "step", *FROM_THE_MODEL], arguments(method)).items():
        annotation = signature(method).parameters[name].annotation
        kind = type(default) if annotation is Parameter.empty else annotation
        if isinstance(default, int | float | str) or (default is None and kind is annotation):
            own.append((name, kind, setting(default, "an argument of the method")))
    return make_dataclass("Recipe", own, bases=(recipe,), frozen=True) if own else recipe


def choose_recipe(
    recipe: type[Recipe],
    methods: Mapping[str, AnyMethod],
    method: AnyMethod,
    defaults: Settings,
    chosen: Settings,
    config: Config,
) -> Recipe:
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
            raise UserError(
                f"The method asks for `{name}`, which is no setting. Give it a default, or ask for "
                f"step, {', '.join(FROM_THE_MODEL)} or a field of Recipe."
            )

    method = partial(method, **pick(asked, known))
    if compile:
        method = torch.compile(method, dynamic=True)

    def bound(model: Transformer, batch: Batch, step: int) -> dict[str, Tensor]:
        result = method(model, batch, step=step) if "step" in asked else method(model, batch)
        if isinstance(result, Tensor):
            return {"loss": result}
        return result if isinstance(result, dict) else result._asdict()

    return bound
