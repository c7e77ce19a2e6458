"""A model's copy for the search: without dropout, in the search's precision, and packed for a CPU.

Its layers are copied anew for every search, so it is whatever the model is by then. Only the
converted weights are kept between searches, since making them takes longer than a short one does.
"""

from copy import deepcopy
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..model import Transformer
from . import cpu
from .devices import DTYPES, Machine
from .weights import loose_tensors


class SearchWeights(NamedTuple):
    made_for: list[object]  # the search's device and precision, and each weight's shape and device
    checksums: Tensor  # of the weights that they were made from
    weights: list[nn.Parameter]
    packed: dict[Tensor, cpu.PackedMatrix]  # for each of those, if this is a CPU that gains by it


KEPT: WeakKeyDictionary[Transformer, SearchWeights] = WeakKeyDictionary()


def for_search(model: Transformer, machine: Machine) -> Transformer:
    """The original can still be trained."""
    kept = search_weights(model, machine)
    in_their_place: dict[int, Tensor] = {}
    for original, weight in zip(model.parameters(), kept.weights, strict=True):
        in_their_place[id(original)] = weight
    for x in *model.buffers(), *loose_tensors(model):
        in_their_place[id(x)] = converted(x, machine)
    copy = deepcopy(model, memo=in_their_place).eval()

    for layer in copy.modules():
        # A subclass, or a layer whose matrix is pruned, computes something else.
        is_plain = "forward" not in vars(layer)
        if type(layer) is nn.Linear and is_plain and layer.weight in kept.packed:
            vars(layer)["forward"] = partial(kept.packed[layer.weight].linear, bias=layer.bias)
    return copy


def converted(x: Tensor, machine: Machine) -> Tensor:
    dtype = DTYPES[machine.search_precision] if x.is_floating_point() else x.dtype
    return x.detach().to(machine.device, dtype)


@torch.no_grad()
def search_weights(model: Transformer, machine: Machine) -> SearchWeights:
    made_for: list[object] = [machine.device, machine.search_precision]
    made_for += [(x.shape, x.device) for x in model.parameters()]
    sums = checksums(model)
    if model in KEPT and KEPT[model].made_for == made_for and KEPT[model].checksums.equal(sums):
        return KEPT[model]
    KEPT.pop(model, None)  # to free their memory first

    weights = [nn.Parameter(converted(x, machine), requires_grad=False) for x in model.parameters()]
    packed: dict[Tensor, cpu.PackedMatrix] = {}
    if machine.device == "cpu" and cpu.suits_onednn(machine.search_precision, model.config):
        packed = {x: cpu.PackedMatrix(x) for x in weights}  # each is packed at its first use
    KEPT[model] = SearchWeights(made_for, sums, weights, packed)
    return KEPT[model]


def checksums(model: Transformer) -> Tensor:
    """They change with any weight. torch's own count of changes misses those made through .data.

    Each row of a matrix is summed with unequal factors, so that moving its entries counts too.
    """
    sums = []
    for x in model.parameters():
        if x.ndim == 2 and x.is_floating_point():
            factors = torch.linspace(1, 2, x.size(1), device=x.device, dtype=x.dtype)
            sums.append(cpu.matrix_times_vector(x, factors))
        else:
            sums.append(x.flatten())
    return torch.cat(sums)


def drop_search_copies() -> None:
    KEPT.clear()
