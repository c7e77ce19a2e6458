"""Checks, without a GPU, that the default token budget fits a 16 GB card.

    python -m bench.memory

It takes real CPU updates at the sizes of BART-large and PEGASUS-large, and counts the bytes saved
for the backward pass. Then it runs a micro-batch of the whole budget on fake tensors, which have
sizes but no values, and follows the bytes that are alive. Kernels' workspaces are not seen.
"""

import time
import weakref
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import data
import model as model_file
import rteafor
from app.machine import hardware, sizing
from model import DTYPES, Config, Transformer

from .workload import RANDOM

FREE = 15 * 10**9  # bytes: a little less than a 16 GB T4 offers to a process
CPU = torch.device("cpu")
FUSED = patch.object(model_file, "_fused_is_slow", lambda *_: False)  # attention, as on a GPU
METHOD = partial(
    rteafor.paired_forward, mask_id=3, keep=[], alpha=0.04, beta=0.4, label_smoothing=0.1
)
CASES = [
    ("random-bart-large", "bf16"),  # float16 takes the same room
    ("random-pegasus-large", "bf16"),
    ("random-pegasus-large", "fp32"),  # what a T4 or a V100 runs
]


class LiveBytes(TorchDispatchMode):
    """Follows the storage of every tensor that is made while it is on."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor) and id(storage := x.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def random_batch(config: Config, B: int, S: int, T: int) -> data.Batch:
    source, prefix, labels = (torch.randint(4, config.vocab_size, (B, n)) for n in (S, T, T))
    return data.Batch(source, source != config.pad_id, prefix, labels, 1.0)


def saved_per_token(config: Config, dtype: torch.dtype) -> tuple[float, float]:
    """Real updates of one and of two rows at 1024 / 128. Also returns the seconds of each row."""
    model = Transformer(config)
    optimizer, scaler = rteafor.make_optimizer(model, 0.01), torch.amp.GradScaler(enabled=False)
    saved: dict[int, int] = {}

    def count(x: Tensor) -> Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    totals, start = [], time.perf_counter()
    updates = [data.Update(B, B, [], [random_batch(config, B, 1024, 128)]) for B in (1, 2)]
    with FUSED, torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        for _ in rteafor.train(model, METHOD, updates, optimizer, lambda _: 1e-6, scaler, dtype):
            totals.append(sum(saved.values()))
            saved.clear()
    return (totals[1] - totals[0]) / (1024 + 4 * 128), (time.perf_counter() - start) / 3


def peak_at_budget(config: Config, precision: str, S: int, T: int) -> tuple[int, int]:
    """The budget, and the most bytes alive while gradients and Adam's moments are in place."""
    budget, dtype = sizing.token_budget(config, precision, FREE), DTYPES[precision]
    with FUSED, FakeTensorMode(), LiveBytes() as live:
        model = Transformer(config)
        batch = random_batch(config, max(1, budget // (S + 4 * T)), S, T)
        for _ in range(2):
            with rteafor.autocast(CPU, dtype):
                loss = METHOD(model, batch).loss
            loss.backward()
        moments = sum(2 * 4 * p.numel() for p in model.parameters() if p.requires_grad)
    return budget, live.peak + moments


def main() -> None:
    hardware.choose_device("cpu")
    # Keep what a GPU keeps: a byte for each element of a dropout mask, and no attention weights.
    model_file.dropout = lambda x, p: torch.native_dropout(x, p, True)[0]
    lengths = [(512, 64), (1024, 128), (16, 128), (1024, 4)]
    shapes = " | ".join(f"GB at {S} / {T}" for S, T in lengths)
    print(f"| Model | Precision | Seconds a row | Saved per token, kB | Budget | {shapes} |")
    print("|---" * (5 + len(lengths)) + "|")
    for name, precision in CASES:
        config, dtype = replace(RANDOM[name], attention_dropout=0), DTYPES[precision]
        results = [peak_at_budget(config, precision, S, T) for S, T in lengths]
        peaks = " | ".join(f"{peak / 1e9:.1f}" for _, peak in results)
        saved, seconds = saved_per_token(config, dtype)
        cells = f"{seconds:.0f} | {saved / 1e3:.0f} | {results[0][0]:,} | {peaks}"
        print(f"| {name} | {precision} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
