"""A method's arguments are filled in by their names. This finds the names, and fills them in."""

from collections.abc import Callable, Iterable
from functools import partial
from inspect import Parameter, get_annotations, signature
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..data import Batch
from ..model import Transformer
from .devices import Machine
from .messages import UserError
from .settings import pick
from .summarizer import Summarizer

if TYPE_CHECKING:
    from ..rteafor import Method, Recipe

# A method that has all its settings, and takes the model, a batch and the step.
BoundMethod = Callable[[Transformer, Batch, int], dict[str, Tensor]]


def arguments(method: "Method") -> dict[str, object]:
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


def method_settings(recipe: "type[Recipe]") -> list[str]:
    """The fields that Recipe adds to LoopSettings. Only methods read them."""
    return list(get_annotations(recipe))


def own_defaults(method: "Method", recipe: "type[Recipe]") -> dict[str, object]:
    """The defaults that a method gives to settings, such as `beta=0.2`."""
    asked = pick(method_settings(recipe), arguments(method))
    return {name: value for name, value in asked.items() if value not in (None, Parameter.empty)}


def unused_settings(
    method: "Method", others: "Iterable[Method]", recipe: "type[Recipe]"
) -> list[str]:
    """The settings that other methods ask for, and that make no difference to this one."""
    asked_by_others = {name for other in others for name in arguments(other)}
    unused = asked_by_others - arguments(method).keys()
    return [name for name in method_settings(recipe) if name in unused]


def bind(recipe: "Recipe", summarizer: Summarizer, machine: Machine) -> BoundMethod:
    """The recipe's method, given all that it asks for. It returns its loss and metrics by name."""
    asked = arguments(recipe.method)
    known = vars(recipe) | {"mask_id": summarizer.mask_id, "keep": summarizer.keep}
    for name, default in asked.items():
        if default is Parameter.empty and name not in [*known, "step"]:
            remedy = "Give it a default, or add it to Recipe."
            raise UserError(f"The method asks for `{name}`, which is no setting. {remedy}")

    method: Method = partial(recipe.method, **pick(asked, known))
    if machine.compile:
        method = torch.compile(method, dynamic=True)

    def bound(model: Transformer, batch: Batch, step: int) -> dict[str, Tensor]:
        result = method(model, batch, step=step) if "step" in asked else method(model, batch)
        if isinstance(result, Tensor):
            return {"loss": result}
        return result if isinstance(result, dict) else result._asdict()

    return bound
