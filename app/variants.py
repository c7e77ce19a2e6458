"""The paper's ablations. Each is rteafor.paired_forward, with its views or its α changed.

    --method augmentation      α = 0: both views, and no KL term
    --method pairwise          rates (0, 0): two true views, which differ only in their dropout
    --augment                  what stands where a token was (Table 2)
    --first-rate, --rate       the share of summaries that each view augments (Figure 2)
    --first-beta, --beta       the share of tokens that it replaces in those (Figure 6)
    --encoder-passes 2         each view gets its own encoder dropout, as in R-Drop

Shapes: B documents, T summary tokens, V words in the vocabulary.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from .core import data, rteafor
from .models import Summarizer
from .settings import VARIANT, Settings

Method = Callable[[nn.Module, data.Batch], rteafor.Loss]


def choose_method(settings: Settings, summarizer: Summarizer) -> tuple[nn.Module, Method]:
    """The model and the method to hand to rteafor.train."""
    model, smoothing = summarizer.model, settings.label_smoothing
    if settings.method == "teacher-forcing":
        return model, partial(rteafor.teacher_forcing, label_smoothing=smoothing)
    if settings.method == "augmentation":
        settings = replace(settings, alpha=0)
    if settings.method == "pairwise":
        settings = replace(settings, first_rate=0, rate=0, augment="mask")
    method = partial(
        rteafor.paired_forward,
        mask_id=summarizer.mask_id,
        keep=summarizer.unmasked,
        alpha=settings.alpha,
        beta=settings.beta,
        label_smoothing=smoothing,
    )
    return model if is_plain(settings) else Variant(summarizer, settings), method


def is_plain(settings: Settings) -> bool:
    return all(getattr(settings, name) == getattr(Settings, name) for name in VARIANT)


def at_rate(augmented: Tensor, true: Tensor, rate: float) -> Tensor:
    """Each row of `augmented` (B, T) with probability `rate`, and else the true row."""
    if rate in (0, 1):  # nothing is drawn, so the dropout that follows is the plain method's
        return augmented if rate else true
    return torch.where(torch.rand(len(true), 1, device=true.device) < rate, augmented, true)


class Variant(nn.Module):
    """Stands in for the model, so that paired_forward need know nothing of the variants.

    paired_forward passes it the true and the masked view. `views` turns those into the variant's
    two inputs, and `forward` runs them through the real model.

    It is a module so that, with several processes, all its passes are one synchronized forward.
    """

    def __init__(self, summarizer: Summarizer, settings: Settings) -> None:
        super().__init__()
        self.model, self.settings = summarizer.model, settings
        self.mask_id, self.keep = summarizer.mask_id, summarizer.unmasked
        # Control tokens come first in both vocabularies, except for BART's <mask>, which is last.
        first_word = summarizer.tokenizer.unk_id + 1
        end = self.mask_id if self.mask_id >= first_word else self.model.config.vocab_size
        self.words = (first_word, end)

    def views(self, true: Tensor, masked: Tensor) -> Tensor:
        """The two inputs (B, 2, T). The model's own tokens come later, so they stay masked."""
        s, first = self.settings, true
        if s.first_rate:
            beta = s.beta if s.first_beta is None else s.first_beta
            first = rteafor.mask_tokens(true, self.mask_id, beta, self.keep)
        views = torch.stack([at_rate(first, true, s.first_rate), at_rate(masked, true, s.rate)], 1)
        if s.augment == "random":
            return torch.where(views == self.mask_id, torch.randint_like(views, *self.words), views)
        return views

    def forward(self, source: Tensor, source_mask: Tensor, plain_views: Tensor) -> Tensor:
        s, views = self.settings, self.views(*plain_views.unbind(1))
        sources = self.model.encode(source, source_mask)
        if s.augment != "model" and s.encoder_passes == 1:
            return self.model.decode(sources, views)

        first, second = views.split(1, dim=1)  # (B, 1, T) each
        first_logits = self.model.decode(sources, first)  # (B, 1, T, V)
        if s.augment == "model":  # the input at position i is what was predicted at i - 1
            predicted = first_logits.argmax(-1).roll(1, dims=-1)
            second = torch.where(second == self.mask_id, predicted, second)
        if s.encoder_passes == 2:
            sources = self.model.encode(source, source_mask)
        return torch.cat([first_logits, self.model.decode(sources, second)], dim=1)
