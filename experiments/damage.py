"""How often is the next word right when some of the prefix is wrong?

That is what R-TeaFor is meant to improve. It needs no decoding, and every token of every summary
counts, so it resolves differences that ROUGE cannot. No wrong word is ever <mask>.

Shapes: B documents, T summary tokens, V words in the vocabulary.
"""

import numpy as np
import torch
from torch import Tensor

from . import data, model
from .tokenwise import by_example

# Where a wrong word comes from, and the share of the prefix that is wrong.
CONDITIONS = [("random", 0.0), ("random", 0.1), ("random", 0.3), ("own", 0.1), ("own", 0.3)]
LABELS = [f"{share:.0%} {kind}" if share else "true prefix" for kind, share in CONDITIONS]


def draw_wrong(words: Tensor, weights: Tensor, true: Tensor, uniform: Tensor) -> Tensor:
    """For each position (B, T), one of the words by its weight, but never the true one."""
    running = torch.where(words == true[..., None], 0, weights).cumsum(-1)  # (B, T, words)
    drawn = torch.searchsorted(running, (1 - uniform[..., None]) * running[..., -1:])
    return words[drawn.squeeze(-1)]


@torch.inference_mode()
def measure(
    model: model.Transformer, batcher: data.Batcher, examples: list[data.Example], size: int = 8
) -> list[np.ndarray]:
    """For each example, whether each token of its summary is predicted: (T, CONDITIONS).

    A random word is drawn from these summaries, as often as it occurs in them. The model's own is
    drawn from its prediction for that place. Every model meets the same places and random words.
    """
    tokenizer, device, V = batcher.tokenizer, model.head.weight.device, model.config.vocab_size
    given = len(tokenizer.bos)
    control = [*tokenizer.bos, tokenizer.pad_id, tokenizer.eos_id, tokenizer.unk_id]
    vocabulary = torch.arange(V, device=device)
    is_word = ~torch.isin(vocabulary, vocabulary.new_tensor([*control, tokenizer.mask_id]))
    written = vocabulary.new_tensor([token for example in examples for token in example.target.ids])
    used, counts = written.unique(return_counts=True)

    def right(batch: data.Batch, rows: list[int]) -> Tensor:
        true, sources = batch.prefix, model.encode(batch.source, batch.source_mask)
        dice = [np.random.default_rng(row).random((true.size(1), 2), np.float32) for row in rows]
        place, word = torch.from_numpy(np.stack(dice)).to(device).unbind(-1)  # (B, T) each
        place[:, : 1 + given] = 1  # the start token and <s> are never wrong

        logits = model.decode(sources, true[:, None])[:, 0]  # (B, T, V)
        predicted = logits.float().softmax(-1).roll(1, dims=1)  # for the place of each input
        wrong = {"random": draw_wrong(used, counts.float() * is_word[used], true, word)}
        wrong["own"] = draw_wrong(vocabulary, predicted * is_word, true, word)
        guesses = [logits.argmax(-1)]
        for kind, share in CONDITIONS[1:]:
            damaged = torch.where(place < share, wrong[kind], true)
            guesses.append(model.decode(sources, damaged[:, None])[:, 0].argmax(-1))
        return torch.stack(guesses, dim=-1) == batch.labels[..., None]

    return by_example(right, batcher, examples, min(size, 8), device)


def percentages(measured: list[np.ndarray]) -> np.ndarray:
    """(documents, CONDITIONS), weighted so that their mean is the percentage of all tokens."""
    mean_length = np.mean([len(steps) for steps in measured])
    return 100 * np.stack([steps.sum(0) for steps in measured]) / mean_length
