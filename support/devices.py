"""Running a model on a device: mixed precision, random numbers, and a copy for the search."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..data import Update
from ..model import Config, Transformer
from .fields import setting

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Every attention kernel but cuDNN's, which plans anew for each shape. Our shapes vary.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Machine:
    """The settings that may change while a run stays the same run. sizing.py chooses them."""

    device: str = setting(None, "such as cpu or cuda:1 (default: CUDA, else MPS, else CPU)")
    precision: str = setting("auto", f"{', '.join(DTYPES)}; auto suits the device and the model")
    max_tokens: int = setting(None, "tokens per micro-batch (default: what fits)", low=1)
    decode_batch: int = setting(None, "documents searched at once (default: what fits)", low=1)
    compile: bool = setting(False, "train through torch.compile")
    search_precision: str = "fp32"  # `precision` too, unless "auto" found a better one
    rank: int = 0  # where several processes share each update, which of them this is
    world_size: int = 1  # and how many there are


@contextmanager
def autocast(machine: Machine) -> Iterator[None]:
    """Mixed precision: the weights stay in float32, and matrix products run in the machine's."""
    device_type = torch.device(machine.device).type
    is_mixed = machine.precision != "fp32"
    with torch.autocast(device_type, DTYPES[machine.precision], is_mixed), sdpa_kernel(KERNELS):
        yield


def grad_scaler(machine: Machine) -> torch.amp.GradScaler:
    """It keeps float16 gradients from underflowing. In another precision it does nothing."""
    device_type = torch.device(machine.device).type
    return torch.amp.GradScaler(device_type, enabled=machine.precision == "fp16")


def own_random_numbers() -> AbstractContextManager[None]:
    """Afterwards the caller's random numbers go on as if nothing had been seeded or drawn."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.random.fork_rng([], device_type="cpu")
    devices = range(torch.accelerator.device_count())
    return torch.random.fork_rng(devices, device_type=accelerator.type)


def prefetched(updates: Iterator[Update]) -> Iterator[Update]:
    """The same updates. The next is tokenized on a thread while the device works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, updates, None)
        while (update := coming.result()) is not None:
            coming = pool.submit(next, updates, None)
            yield update


class Totals(dict[str, Tensor]):
    """An update's metrics, by name. They stay on the device, since reading one makes it wait."""

    def __init__(self, device: str) -> None:
        self.device = device

    @torch.no_grad()
    def add(self, metrics: dict[str, Tensor], weight: float) -> None:
        for name, value in metrics.items():
            self.setdefault(name, torch.zeros((), device=self.device))
            self[name] += value * weight

    def as_floats(self) -> dict[str, float]:
        numbers = torch.stack(list(self.values())).tolist()  # one wait for all of them
        return dict(zip(self, numbers, strict=True))


def sum_over_processes(model: nn.Module, totals: Totals) -> None:
    """Each process has the gradient and the metrics of its own rows. Give each those of all."""
    gradients = []
    for parameter in model.parameters():
        if parameter.requires_grad:
            if parameter.grad is None:  # another process may have one
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    tensors = [*gradients, *totals.values()]
    exchanges = [torch.distributed.all_reduce(x, async_op=True) for x in tensors]
    for exchange in exchanges:
        exchange.wait()


def for_search(model: Transformer, machine: Machine) -> Transformer:
    """A copy without dropout, in the search's precision. The original can still be trained."""
    dtype = DTYPES[machine.search_precision]
    cast = {}
    for weight in model.parameters():
        moved = weight.detach().to(machine.device, dtype)
        cast[id(weight)] = nn.Parameter(moved, requires_grad=False)
    model = deepcopy(model, memo=cast).eval()  # deepcopy takes these in place of the weights

    if machine.device == "cpu" and can_pack(machine.search_precision, model.config):
        for name, module in list(model.named_modules()):
            if type(module) is nn.Linear:
                model.set_submodule(name, PackedLinear(module))
    return model


class PackedLinear(nn.Module):
    """A linear layer whose matrix is laid out once in the order that the CPU multiplies in.

    Otherwise that is done for every product, and takes longer than a product with a few beams.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight  # the head's is read as the embedding too
        self.bias = linear.bias
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def can_pack(precision: str, config: Config) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if precision == "bf16":
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return precision == "fp32" and config.width >= 512  # in a small model, the call costs more
