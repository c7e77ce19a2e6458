"""Checks, without a GPU, that the default token budget fits a 16 GB card.

    python -m bench.memory

It runs a micro-batch of the whole budget on fake tensors, which have sizes but no values, and
follows the bytes that are alive. Kernels' workspaces are not seen.
"""

import weakref
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import rteafor
from rteafor import data, model
from rteafor.support import sizing
from rteafor.support.devices import Machine, autocast

from .workload import BART, PEGASUS

FREE = 15 * 10**9  # bytes: a little less than a 16 GB T4 offers to a process
SETTINGS: Any = {"mask_id": 3, "keep": [], "alpha": 0.04, "beta": 0.4, "label_smoothing": 0.1}


class LiveBytes(TorchDispatchMode):
    """Follows the storage of every tensor that is made while it is on."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            storage = x.untyped_storage() if isinstance(x, Tensor) else None
            if storage is not None and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


# Keep what a GPU keeps: a byte for each element of a dropout mask, and no attention weights.
@patch.object(model, "dropout", lambda x, p: torch.native_dropout(x, p, True)[0])
@patch.object(model, "attend", lambda *x: F.scaled_dot_product_attention(*x[:4]))
def peak_at_budget(config: model.Config, precision: str, S: int, T: int) -> int:
    """The most bytes alive while gradients and Adam's moments are in place."""
    B = max(1, sizing.token_budget(config, precision, FREE) // data.cost(S, T))
    with FakeTensorMode(), LiveBytes() as live:
        network = model.Transformer(config)
        source, prefix, labels = (torch.randint(4, config.vocab_size, (B, n)) for n in (S, T, T))
        batch = data.Batch(source, source != config.pad_id, prefix, labels, 1.0)
        for _ in range(2):
            with autocast(Machine("cpu", precision)):
                loss = rteafor.paired_forward(network, batch, **SETTINGS).loss
            loss.backward()
    return live.peak + sum(2 * 4 * p.numel() for p in network.parameters() if p.requires_grad)


if __name__ == "__main__":  # float16 takes the room of bf16. A T4 runs PEGASUS in float32
    for config, precision in (BART, "bf16"), (PEGASUS, "bf16"), (PEGASUS, "fp32"):
        for S, T in (512, 64), (1024, 128), (16, 128), (1024, 4):
            peak = peak_at_budget(config, precision, S, T)
            print(f"{config.family}, {precision}, lengths {S} / {T}: {peak / 1e9:.1f} GB of 15")
