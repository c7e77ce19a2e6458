"""Training on several processes, under torchrun. With one process, nothing here does anything."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..core import data, rteafor

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if WORLD_SIZE > 1:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))  # rank 0 validates alone
    yield
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


class Whole(nn.Module):
    """A method as one forward pass, however often it calls the model or its parts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, method: rteafor.Method, batch: data.Batch, settings: dict[str, Any]) -> Any:
        return method(self.model, batch, **settings)


def spread(trainer: rteafor.Trainer, compile: bool) -> None:
    """Give this process its share of each update, and put the whole method inside the wrappers."""
    if WORLD_SIZE == 1 and not compile:
        return
    trainer.batcher.rank, trainer.batcher.world_size = RANK, WORLD_SIZE
    method, whole = trainer.method, Whole(trainer.model)
    if compile:
        whole.compile(dynamic=True)

    @wraps(method)  # so that it is given the settings that the method asks for
    def through(wrapper: nn.Module, batch: data.Batch, **settings: Any) -> Any:
        return wrapper(method, batch, settings)

    trainer.model = nn.parallel.DistributedDataParallel(whole) if WORLD_SIZE > 1 else whole
    trainer.method = through


def from_rank_0(value: Any) -> Any:
    """So only rank 0 reads the run's folder, and the machines need share no disk.

    A dict is sent an item at a time, because sending makes two more copies of what is sent.
    """
    if (keys := broadcast(list(value) if isinstance(value, dict) else None)) is None:
        return broadcast(value)
    return {key: from_rank_0(value[key] if RANK == 0 else None) for key in keys}


def broadcast(value: Any) -> Any:
    box = [value]
    if WORLD_SIZE > 1:
        dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def averaged(figures: dict[str, float]) -> dict[str, float]:
    if WORLD_SIZE == 1:
        return figures
    totals = torch.tensor(list(figures.values()), dtype=torch.float64)
    dist.all_reduce(totals)
    return dict(zip(figures, (totals / WORLD_SIZE).tolist(), strict=True))
