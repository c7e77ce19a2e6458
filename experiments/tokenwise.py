"""From figures for a batch's positions to figures for each example's tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from . import data


def by_example(
    figures: Callable[[data.Batch, list[int]], Tensor],  # of a batch and its rows: (B, T, any)
    batcher: data.Batcher,
    examples: list[data.Example],
    size: int,
    device: torch.device,
) -> list[np.ndarray]:
    """In the examples' order, without padding or BART's <s>. A batch has similar lengths."""
    order = sorted(range(len(examples)), key=lambda row: -len(examples[row].target.ids))
    found, given = {}, len(batcher.tokenizer.bos)
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        batch = batcher.collate([examples[row] for row in rows], 0).to(device)
        for row, steps in zip(rows, figures(batch, rows).cpu().numpy(), strict=True):
            found[row] = steps[given : len(examples[row].target.ids)]
    return [found[row] for row in range(len(examples))]
