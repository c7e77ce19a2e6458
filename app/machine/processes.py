"""Training on several processes, under torchrun. With one process, nothing here does anything."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))

Value = TypeVar("Value")


def end_with(parent: int) -> None:
    """torchrun cannot stop its workers if it is killed, so they watch for that."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)


if "TORCHELASTIC_RUN_ID" in os.environ:
    threading.Thread(target=end_with, args=[os.getppid()], daemon=True).start()


@contextmanager
def joined(device: str) -> Iterator[None]:
    if WORLD_SIZE > 1:
        backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # rank 0 validates alone
    yield
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


def from_rank_0(value: Any) -> Any:
    """Rank 0's value, in every process. So the machines need share no disk for the run's folder.

    A dict is sent an item at a time, because sending makes two more copies of what is sent.
    """
    if WORLD_SIZE == 1:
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
