"""Exposure bias, measured: what a model predicts after the true prefix, and after its own.

The paper's Figures 3 and 4 leave their definitions open. Ours are in docs/experiments.md.

Shapes: B documents, T summary tokens, V words in the vocabulary, D the model's width.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import data, model
from .tokenwise import by_example

ACCURACIES = ["true", "own"]  # whether the next token is right, after either prefix
SIMILARITIES = ["distributions", "outputs"]  # cosines between what follows the two prefixes


@torch.inference_mode()
def follow(model: model.Transformer, batch: data.Batch, given: int) -> Tensor:
    """Those four (B, T, 4) at each step. The first `given` tokens are forced on both rows.

    Row 0 of each document is fed the reference, and row 1 its own likeliest token.
    """
    outputs: list[Tensor] = []  # the decoder's, before they become logits
    cache = model.start(batch.source, batch.source_mask, 2, batch.labels.size(1))
    own, metrics = batch.prefix[:, 0], []
    with model.head.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0])):
        for step, label in enumerate(batch.labels.T):
            tokens = torch.stack([batch.prefix[:, step], own], dim=1)  # (B, 2)
            logits = model.step(tokens, cache).float()  # (B, 2, V)
            right = logits.argmax(-1) == label[:, None]
            vectors = logits.softmax(-1), outputs.pop().float()  # (B, 2, V) and (B, 2, D)
            alike = [F.cosine_similarity(x[:, 0], x[:, 1]) for x in vectors]
            metrics.append(torch.stack([*right.T, *alike], dim=-1))

            logits[..., model.config.eos_id] = -torch.inf  # it must go on as long as the reference
            own = batch.prefix[:, step + 1] if step < given else logits[:, 1].argmax(-1)
    return torch.stack(metrics, dim=1)


def measure(
    model: model.Transformer, batcher: data.Batcher, examples: list[data.Example], size: int = 8
) -> list[np.ndarray]:
    """For each example, the four (T, 4) at every token of its summary, without BART's <s>."""
    given, device = len(batcher.tokenizer.bos), model.head.weight.device
    return by_example(lambda batch, _: follow(model, batch, given), batcher, examples, size, device)
