"""The paper's ablations. Each changes only the two views that `paired_forward` predicts from.

    --augment                  what stands where a token was (Table 2)
    --first-rate, --rate       the share of summaries that each view augments (Figure 2)
    --first-beta, --beta       the share of tokens that it replaces in those (Figure 6)
    --encoder-passes 2         each view gets its own encoder dropout, as in R-Drop

Table 2 has three replacements:

    the true view      Rain closes the old    bridge
    mask               Rain <mask> the <mask> bridge     R-TeaFor itself
    random             Rain lemon  the Paris  bridge     `with_random_tokens`
    model              Rain shuts  the main   bridge     `with_model_tokens`

Shapes: B documents, T summary tokens, V words in the vocabulary.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rteafor import Method, Recipe, mask_tokens, paired_forward

from ..data import Batch
from ..model import Transformer
from ..support.flags import Variant
from ..support.messages import UserError, flag, notice
from ..support.methods import arguments
from ..support.settings import Settings, choose, names, omit
from ..support.summarizer import Summarizer


def with_random_tokens(masked: Tensor, mask_id: int, words: range) -> Tensor:
    """Each mask becomes any word of the vocabulary, with equal chance."""
    random_words = torch.randint_like(masked, words.start, words.stop)
    return torch.where(masked == mask_id, random_words, masked)


def with_model_tokens(masked: Tensor, mask_id: int, true_logits: Tensor) -> Tensor:
    """Each mask becomes the token that the model found likeliest there, after the true prefix."""
    predicted = true_logits.argmax(-1)
    guesses = predicted.roll(1, -1)  # the input at position i is what was predicted at i - 1
    return torch.where(masked == mask_id, guesses, masked)


def at_rate(augmented: Tensor, true: Tensor, rate: float) -> Tensor:
    """Each row of `augmented` (B, T) with probability `rate`, and else the true row."""
    # At 0 and 1 nothing is drawn, so that the dropout which follows is the plain method's.
    if rate == 0:
        return true
    if rate == 1:
        return augmented
    is_augmented = torch.rand(len(true), 1, device=true.device) < rate
    return torch.where(is_augmented, augmented, true)


@dataclass(frozen=True)
class VariedViews:
    """What `predict_views` in rteafor.py does, under a variant."""

    variant: Variant
    first_beta: float
    mask_id: int
    keep: list[int]
    words: range  # the ids that are no control tokens

    def __call__(self, model: Transformer, batch: Batch, masked: Tensor) -> tuple[Tensor, Tensor]:
        variant = self.variant
        views = self.views(batch.prefix, masked)  # (B, 2, T)
        if variant.augment == "random":
            views = with_random_tokens(views, self.mask_id, self.words)
        if variant.augment != "model" and variant.encoder_passes == 1:
            p_logits, q_logits = model(batch.source, batch.source_mask, views).unbind(1)
            return p_logits, q_logits

        # The second view needs the first one's logits, or its own pass, so they go in turn.
        sources = model.encode(batch.source, batch.source_mask)
        first, second = views.split(1, dim=1)  # (B, 1, T) each
        p_logits = model.decode(sources, first)  # (B, 1, T, V)
        if variant.augment == "model":
            second = with_model_tokens(second, self.mask_id, p_logits)
        if variant.encoder_passes == 2:
            sources = model.encode(batch.source, batch.source_mask)
        q_logits = model.decode(sources, second)
        return p_logits.squeeze(1), q_logits.squeeze(1)

    def views(self, true: Tensor, masked: Tensor) -> Tensor:
        first = true
        if self.variant.first_rate > 0:
            first_masked = mask_tokens(true, self.mask_id, self.first_beta, self.keep)
            first = at_rate(first_masked, true, self.variant.first_rate)
        second = at_rate(masked, true, self.variant.rate)
        return torch.stack([first, second], dim=1)


# ---- From the flags to a method. -----------------------------------------------------------------


def method_for(recipe: Recipe, variant: Variant, summarizer: Summarizer) -> Method:
    """The recipe's method with other views. It asks for the same settings as before."""
    if variant == Variant():
        return recipe.method
    # Control tokens come first in both vocabularies, except for BART's <mask>, which is last.
    mask_id = summarizer.mask_id
    first_word = summarizer.tokenizer.unk_id + 1
    end = mask_id if mask_id >= first_word else summarizer.model.config.vocab_size
    first_beta = recipe.beta if variant.first_beta is None else variant.first_beta
    predict = VariedViews(variant, first_beta, mask_id, summarizer.keep, range(first_word, end))
    return partial(recipe.method, predict=predict)


def unused_settings(method: Method) -> list[str]:
    """Only paired_forward has variants, and without masks it has only that of the encoder."""
    function = method.func if isinstance(method, partial) else method
    if function is not paired_forward:
        return names(Variant)
    if "beta" not in arguments(method):
        return ["augment", "rate", "first_rate", "first_beta"]
    return []


def variant_of(typed: Settings, method: Method) -> Variant:
    unused = [name for name in unused_settings(method) if name in typed]
    if unused:
        notice(f"This method makes no use of {' or '.join(map(flag, unused))}.")
    typed = omit(unused, typed)
    defaults = Variant(first_rate=1.0 if "first_beta" in typed else 0.0)
    variant = choose(defaults, typed)
    if variant.augment == "model" and variant.first_rate > 0:
        raise UserError(
            "--augment model takes its tokens from the first view, which must then be the true "
            "one. Leave out --first-rate and --first-beta, or choose another --augment."
        )
    return variant
