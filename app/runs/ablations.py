"""The paper's ablations, as a method like any user's.

    --augment                  what stands where a token was (Table 2)
    --first-rate, --rate       the share of summaries that each view augments (Figure 2)
    --first-beta, --beta       the share of tokens that it replaces in those (Figure 6)
    --encoder-passes 2         each view gets its own encoder dropout, as in R-Drop

Shapes: B documents, T summary tokens, V words in the vocabulary.
"""

from dataclasses import dataclass, replace
from functools import partial
from inspect import signature

import torch
from torch import Tensor

from ..core import Summarizer, Transformer, data, rteafor


@dataclass(frozen=True)
class Variant:
    augment: str = "mask"
    rate: float = 1.0
    first_rate: float = 0.0
    first_beta: float | None = None  # None: the second view's
    encoder_passes: int = 1


def at_rate(augmented: Tensor, true: Tensor, rate: float) -> Tensor:
    """Each row of `augmented` (B, T) with probability `rate`, and else the true row."""
    if rate in (0, 1):  # nothing is drawn, so the dropout that follows is the plain method's
        return augmented if rate else true
    return torch.where(torch.rand(len(true), 1, device=true.device) < rate, augmented, true)


def masked_views(true: Tensor, v: Variant, mask_id: int, keep: list[int], beta: float) -> Tensor:
    first, second = true, rteafor.mask_tokens(true, mask_id, beta, keep)
    if v.first_rate:
        first_beta = beta if v.first_beta is None else v.first_beta
        first = rteafor.mask_tokens(true, mask_id, first_beta, keep)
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
    views = masked_views(batch.prefix, variant, mask_id, keep, beta)  # (B, 2, T)
    if variant.augment == "random":
        views = torch.where(views == mask_id, torch.randint_like(views, *words), views)
    sources = model.encode(batch.source, batch.source_mask)
    if variant.augment != "model" and variant.encoder_passes == 1:
        p, q = model.decode(sources, views).unbind(1)
    else:
        first, second = views.split(1, dim=1)  # (B, 1, T) each
        p = model.decode(sources, first).squeeze(1)  # (B, T, V)
        if variant.augment == "model":  # the input at position i is what was predicted at i - 1
            second = torch.where(second == mask_id, p.argmax(-1).roll(1, -1)[:, None], second)
        if variant.encoder_passes == 2:
            sources = model.encode(batch.source, batch.source_mask)
        q = model.decode(sources, second).squeeze(1)
    return rteafor.rteafor_loss(p, q, batch.labels, alpha, label_smoothing, check=False)


def unused(name: str) -> list[str]:
    """The flags that make no difference to a method. Only paired_forward has variants."""
    method = rteafor.METHODS[name]
    used = [key for key, p in signature(method).parameters.items() if p.default is p.empty]
    if getattr(method, "func", method) is rteafor.paired_forward:
        used += vars(Variant()) if "beta" in used else ["encoder_passes"]
    return [key for key in ("alpha", "beta", *vars(Variant())) if key not in used]


def method_for(name: str, variant: Variant, summarizer: Summarizer) -> rteafor.Method:
    method = rteafor.METHODS[name]
    variant = replace(variant, **{k: x for k, x in vars(Variant()).items() if k in unused(name)})
    if variant == Variant():
        return method
    # Control tokens come first in both vocabularies, except for BART's <mask>, which is last.
    first, mask_id = summarizer.tokenizer.unk_id + 1, summarizer.mask_id
    words = first, mask_id if mask_id >= first else summarizer.model.config.vocab_size
    return partial(ablation, variant=variant, words=words, **getattr(method, "keywords", {}))
