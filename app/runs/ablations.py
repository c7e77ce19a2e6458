"""The paper's ablations, as a method like any user's.

    --augment                  what stands where a token was (Table 2)
    --first-rate, --rate       the share of summaries that each view augments (Figure 2)
    --first-beta, --beta       the share of tokens that it replaces in those (Figure 6)
    --encoder-passes 2         each view gets its own encoder dropout, as in R-Drop

Shapes: B documents, T summary tokens, V words in the vocabulary.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import Summarizer, Transformer, data, rteafor
from ..settings import Variant, unused


def at_rate(augmented: Tensor, true: Tensor, rate: float) -> Tensor:
    """Each row of `augmented` (B, T) with probability `rate`, and else the true row."""
    if rate in (0, 1):  # nothing is drawn, so the dropout that follows is the plain method's
        return augmented if rate else true
    return torch.where(torch.rand(len(true), 1, device=true.device) < rate, augmented, true)


def varied(views: Tensor, v: Variant, mask_id: int, keep: list[int], beta: float) -> Tensor:
    """The plain method's true and masked views (B, 2, T), at the variant's rates."""
    true, second = views.unbind(1)
    first_beta = beta if v.first_beta is None else v.first_beta
    first = rteafor.mask_tokens(true, mask_id, first_beta, keep) if v.first_rate else true
    return torch.stack([at_rate(first, true, v.first_rate), at_rate(second, true, v.rate)], dim=1)


def ablation(
    model: Transformer,
    batch: data.Batch,
    *,
    variant: Variant,
    words: tuple[int, int],  # the ids that a random token is drawn between
    mask_id: int,
    keep: list[int],
    alpha: float,
    beta: float,
    label_smoothing: float,
) -> rteafor.Loss:
    """paired_forward, given a stand-in for the model that varies the views before it reads them."""

    def stand_in(source: Tensor, source_mask: Tensor, views: Tensor) -> Tensor:
        views = varied(views, variant, mask_id, keep, beta)
        if variant.augment == "random":
            views = torch.where(views == mask_id, torch.randint_like(views, *words), views)
        sources = model.encode(source, source_mask)
        if variant.augment != "model" and variant.encoder_passes == 1:
            return model.decode(sources, views)
        first, second = views.split(1, dim=1)  # (B, 1, T) each
        p = model.decode(sources, first)  # (B, 1, T, V)
        if variant.augment == "model":  # the input at position i is what was predicted at i - 1
            second = torch.where(second == mask_id, p.argmax(-1).roll(1, -1), second)
        if variant.encoder_passes == 2:
            sources = model.encode(source, source_mask)
        return torch.cat([p, model.decode(sources, second)], dim=1)

    settings: Any = {"alpha": alpha, "beta": beta, "label_smoothing": label_smoothing}
    return rteafor.paired_forward(stand_in, batch, mask_id=mask_id, keep=keep, **settings)  # type: ignore[arg-type]


def method_for(name: str, variant: Variant, summarizer: Summarizer) -> rteafor.Method:
    method = rteafor.METHODS[name]
    variant = replace(variant, **{k: x for k, x in vars(Variant()).items() if k in unused(name)})
    if variant == Variant():
        return method
    # Control tokens come first in both vocabularies, except for BART's <mask>, which is last.
    first, mask_id = summarizer.tokenizer.unk_id + 1, summarizer.mask_id
    words = first, mask_id if mask_id >= first else summarizer.model.config.vocab_size
    return partial(ablation, variant=variant, words=words, **getattr(method, "keywords", {}))
