"""A model's tensors, whichever it has: an edit of model.py may add some, or tie two together."""

import gc
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from .messages import UserError


def is_finite(model: nn.Module) -> bool:
    """Only its weights are asked, since a buffer may well be a mask of -inf."""
    return all(x.detach().sum().isfinite() for x in model.parameters())


def loose_tensors(model: nn.Module) -> list[Tensor]:
    """Those that are plain attributes of a layer, and so are neither parameters nor buffers."""
    attributes = [x for layer in model.modules() for x in vars(layer).values()]
    return [x for x in attributes if isinstance(x, Tensor)]


def put_into(model: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    """Load without copying. Returns the names of the model's tensors that got no value.

    Each of those tensors stays the object that it is, so two names for one stay tied.
    """
    tensors = model.state_dict(keep_vars=True)
    loaded = set()
    for name, x in tensors.items():
        if name in weights and x not in loaded:
            value = weights[name].detach()
            if isinstance(x, nn.Parameter):
                value = nn.Parameter(value, x.requires_grad)
            torch.utils.swap_tensors(x, value)
            loaded.add(x)
    return [name for name, x in tensors.items() if x not in loaded]


def untied(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A file cannot tie tensors, so it gets a copy under each name. model.py ties them again."""
    separate = {}
    addresses = set()
    for name, x in weights.items():
        is_tied = x.data_ptr() in addresses
        separate[name] = (x.clone() if is_tied else x).contiguous()
        addresses.add(x.data_ptr())
    return separate


# ---- A weight that a method keeps for itself would never be trained or saved. --------------------


def leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that get a gradient from this loss."""
    waiting = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf


class WeightCheck:
    """Stops a run whose method has weights of its own, or has added some to the model.

    Walking a loss's graph takes milliseconds, so it is done at the first update, and then only at
    those that are due.
    """

    def __init__(self, model: nn.Module, is_due: Callable[[int], bool]) -> None:
        self.model = model
        self.names = set(model.state_dict())
        self.is_due = is_due
        self.first_step = 0
        self.has_watched = False
        self.has_own_parameter = False
        self.others: list[weakref.ref[Tensor]] = []

    def watch(self, loss: Tensor, optimizer: torch.optim.Optimizer, step: int) -> None:
        self.first_step = self.first_step or step
        if step != self.first_step and not self.is_due(step):
            return
        trained = {x for group in optimizer.param_groups for x in group["params"]}
        untrained = [x for x in leaves(loss) if x not in trained]
        self.has_own_parameter |= any(isinstance(x, nn.Parameter) for x in untrained)
        self.others += map(weakref.ref, untrained)
        self.has_watched = True

    def after_update(self) -> None:
        """A plain tensor is a weight only if it outlives the update. Adversarial noise does not."""
        if not self.has_watched:
            return
        if self.others:
            gc.collect()
        has_own_tensor = any(other() is not None for other in self.others)
        has_added_some = set(self.model.state_dict()) != self.names
        if self.has_own_parameter or has_own_tensor or has_added_some:
            raise UserError(
                "The method has a weight of its own, which would not be trained or loaded again. "
                "Weights go in model.py: make it in Transformer.__init__. If it is not meant to be "
                "learned, keep it outside the model and use it under torch.no_grad()."
            )
        self.others = []
        self.has_watched = False
