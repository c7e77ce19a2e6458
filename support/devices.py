"""Running a model on a device: mixed precision, its memory, and several processes."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import cpu
from .settings import Value, setting

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Every attention kernel but cuDNN's. It plans anew for each shape, and our shapes vary. With a
# mask, it also gives gradients of NaN on an H100 (pytorch/pytorch#196678).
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
    is_device_named: bool = False  # and not only the best that was found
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


def prefetched(updates: Iterator[Value]) -> Iterator[Value]:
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


released_at = 0.0


def release_memory(device: str) -> None:
    """Hand back what has piled up, or the memory in use would grow by gigabytes."""
    global released_at
    if time.monotonic() - released_at < 5:
        return
    cpu.release_memory()
    if device == "mps":  # its buffers, and the graph that it keeps for each shape
        torch.mps.empty_cache()
        if hasattr(torch.mps, "clear_graph_cache"):
            torch.mps.clear_graph_cache()
    released_at = time.monotonic()


# ---- Several processes, under torchrun. With one process, nothing here does anything. ------------

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


def stop_if_torchrun_dies() -> None:
    """torchrun cannot stop its workers if it is killed, so they watch for that."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()


@contextmanager
def joined(device: str) -> Iterator[None]:
    if WORLD_SIZE > 1:
        # An optimizer imports this module, which holds on to any group that exists by then. That
        # group's threads would outlive Python and could abort the process, so the import is first.
        import torch.distributed.nn  # noqa: F401

        backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # rank 0 validates alone
    yield
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


def from_rank_0(value: Any) -> Any:
    """Rank 0's value, in every process. So the machines need share no disk for the run's folder.

    A dict is sent an item at a time, because sending makes two more copies of what is sent.
    """
    if not dist.is_available() or not dist.is_initialized():
        return value
    keys = broadcast(list(value) if isinstance(value, dict) else None)
    if keys is None:
        return broadcast(value)
    return {key: from_rank_0(value[key] if RANK == 0 else None) for key in keys}


def broadcast(value: Value) -> Value:
    box = [value]
    dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def take_weights_from_rank_0(model: torch.nn.Module) -> None:
    """Random weights from the same seed can differ between machines."""
    if WORLD_SIZE > 1:
        for weights in model.state_dict().values():
            dist.broadcast(weights, 0)


def highest(number: int) -> int:
    """Of all the processes'. They also wait here for each other."""
    box = torch.tensor(number)
    if WORLD_SIZE > 1:
        dist.all_reduce(box, dist.ReduceOp.MAX)
    return int(box)


def sum_over_processes(model: nn.Module, totals: Totals) -> None:
    """Each process has the gradient and the metrics of its own rows. Give each those of all."""
    gradients = []
    for parameter in model.parameters():
        if parameter.requires_grad:
            if parameter.grad is None:  # another process may have one
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    tensors = [*gradients, *totals.values()]
    exchanges = [dist.all_reduce(x, async_op=True) for x in tensors]
    for exchange in exchanges:
        exchange.wait()
