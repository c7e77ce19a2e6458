"""The checks of the tour's exercises. Each tries a student's function, and names its mistake.

They work by computing what the usual mistakes would give, so reading this file spoils the fun.

Shapes: B summaries, T tokens, V words in the vocabulary.
"""

from collections.abc import Callable
from functools import wraps

import torch
import torch.nn.functional as F
from torch import Tensor

import rteafor
from rteafor.data import Batch

PAD, MASK, V = 0, 3, 9
ALPHA = 0.3  # not the paper's, so that a method which ignores its argument is found
TOLERANCE = 1e-5
Exercise = Callable[..., Tensor]
HINTS = {  # by some words of an error's message
    "-100": "Labels are padded with -100, which is no index.",
    "not implemented for 'Long'": "`prefix` holds integers, so draw torch.rand(prefix.shape).",
    "Expected target size": "F.cross_entropy wants V on axis 1. Flatten or transpose the logits.",
    "ellipsis": "Finish the earlier exercises first.",
}


class Mistake(Exception):
    pass


def check(find_mistake: Callable[[Exercise], None]) -> Callable[[Exercise], bool]:
    """Turns a search for mistakes into a check, which prints its verdict and returns it."""

    @wraps(find_mistake)
    def run(exercise: Exercise) -> bool:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            try:
                find_mistake(exercise)
            except Mistake as mistake:
                print(f"Not yet: {mistake}")
                return False
            except (IndexError, RuntimeError, TypeError) as error:
                hints = [hint for sign, hint in HINTS.items() if sign in str(error)]
                print(f"Not yet: your code raised an error: {error}", *hints, sep="\n")
                return False
        print("Right.")
        return True

    return run


def as_tensor(result: object, shape: tuple[int, ...]) -> Tensor:
    if result is ... or result is None:
        raise Mistake("replace the ... with your code, and return its result.")
    if not isinstance(result, Tensor):
        raise Mistake(f"it returns a {type(result).__name__}. Return a tensor.")
    if result.shape != shape:
        wanted = f"the shape {shape}" if shape else "one number, a mean"
        raise Mistake(f"it returns the shape {tuple(result.shape)}. It should return {wanted}.")
    return result


@check
def check_mask(mask_tokens: Exercise) -> None:
    prefix = torch.randint(4, V, (400, 12))
    prefix[:, 9:] = PAD
    given = prefix.clone()
    masked = as_tensor(mask_tokens(given, MASK, PAD, 0.3), tuple(prefix.shape))
    is_masked = masked != prefix
    share = float(is_masked[:, 1:9].float().mean())

    if not torch.equal(given, prefix):
        raise Mistake("it changes `prefix` in place, so the true view would be masked too.")
    if (masked[is_masked] != MASK).any():
        raise Mistake("some tokens become something other than `mask_id`.")
    if is_masked[:, 0].any():
        raise Mistake("it masks the start token. Leave column 0 alone.")
    if is_masked[:, 9:].any():
        raise Mistake("it masks padding. Leave the tokens that equal `pad_id` as they are.")
    if (is_masked == is_masked[0]).all() and is_masked.any():
        raise Mistake("every summary is masked at the same places. Draw a number for each token.")
    if is_masked.any() and torch.equal(masked, mask_tokens(prefix, MASK, PAD, 0.3)):
        raise Mistake("it draws the same masks in every call. Do not seed anything in it.")
    if abs(share - 0.7) < 0.04:
        raise Mistake("it keeps a token with chance `beta`. It should mask it with that chance.")
    if abs(share - 0.3) > 0.04:
        raise Mistake(f"with a `beta` of 0.3, it masks {share:.0%} of the words.")


# ---- The two terms of the loss. ------------------------------------------------------------------


def example() -> tuple[Tensor, Tensor, Tensor]:
    """The logits of two views, and labels with padding."""
    p_logits, q_logits = (2 * torch.randn(3, 6, V) for _ in range(2))
    labels = torch.randint(4, V, (3, 6))
    labels[0, 2:] = -100
    labels[1, 4:] = -100
    return p_logits.requires_grad_(), q_logits.requires_grad_(), labels


def wrong_means(values: Tensor, is_real: Tensor) -> dict[str, list[Tensor]]:
    """What the usual mistakes make of each position's values (B, T), by their messages."""
    total = values[is_real].sum()
    by_summary = (values * is_real).sum(1) / is_real.sum(1)
    return {
        "padding is counted. Average over only the positions whose label is not -100.": [
            values.mean(),
            total / values.numel(),
            values.sum() / is_real.sum(),
        ],
        "it is a sum, and should be a mean over the positions that have a label.": [
            total,
            total / len(values),
            values.sum(),
            values.sum() / len(values),
        ],
        "it is a mean of each summary's mean. Every token should count the same.": [
            by_summary.mean()
        ],
        "the ½ is missing.": [2 * values[is_real].mean()],
    }


def judge(found: Tensor, right: Tensor, mistakes: dict[str, list[Tensor]], *logits: Tensor) -> None:
    if torch.isclose(found, right, rtol=TOLERANCE):
        ours = gradients(right, *logits)
        theirs = gradients(found, *logits)
        if not all(torch.allclose(a, b, atol=1e-5) for a, b in zip(ours, theirs, strict=True)):
            raise Mistake("its value is right, but not its gradient. Detach neither view.")
        return
    for message, wrong_values in mistakes.items():
        if any(torch.isclose(found, wrong, rtol=TOLERANCE) for wrong in wrong_values):
            raise Mistake(message)
    if torch.isclose(found, -right, rtol=TOLERANCE):
        raise Mistake("its sign is wrong. A loss is never below 0.")
    raise Mistake(
        f"it gives {found:.4f}, and the answer is {right:.4f}. Compare it with the equation, term "
        "by term. Check its brackets, and which functions want logits and which log-probabilities."
    )


def gradients(loss: Tensor, *logits: Tensor) -> tuple[Tensor, ...]:
    mistake = Mistake("no gradient reaches one of the views. Use both, and detach neither.")
    if not loss.requires_grad:
        raise mistake
    found = torch.autograd.grad(loss, logits, retain_graph=True, allow_unused=True)
    if any(gradient is None or not gradient.any() for gradient in found):
        raise mistake
    return found


@check
def check_nll(nll_loss: Exercise) -> None:
    p_logits, q_logits, labels = example()
    found = as_tensor(nll_loss(p_logits, q_logits, labels), ())
    is_real = labels != -100
    nll_p = F.cross_entropy(p_logits.mT, labels.clamp(min=0), reduction="none")  # (B, T)
    nll_q = F.cross_entropy(q_logits.mT, labels.clamp(min=0), reduction="none")
    mistakes = wrong_means((nll_p + nll_q) / 2, is_real)
    one_view = [nll[is_real].mean() / half for nll in (nll_p, nll_q) for half in (1, 2)]
    mistakes["it uses only one view. Both must predict the label."] = one_view
    right = rteafor.rteafor_loss(p_logits, q_logits, labels, label_smoothing=0).nll
    judge(found, right, mistakes, p_logits, q_logits)


@check
def check_kl(kl_loss: Exercise) -> None:
    p_logits, q_logits, labels = example()
    found = as_tensor(kl_loss(p_logits, q_logits, labels), ())
    is_real = labels != -100
    log_p = p_logits.log_softmax(-1)
    log_q = q_logits.log_softmax(-1)
    p_to_q = (log_p.exp() * (log_p - log_q)).sum(-1)  # (B, T)
    q_to_p = (log_q.exp() * (log_q - log_p)).sum(-1)
    both = (p_to_q + q_to_p) / 2
    mistakes = wrong_means(both, is_real)
    one_way = [kl[is_real].mean() / half for kl in (p_to_q, q_to_p) for half in (1, 2)]
    mistakes["it is a one-way KL. Eq. 4 is the mean of KL(p ‖ q) and KL(q ‖ p)."] = one_way
    over_words = [both[is_real].mean() / V, both.mean() / V]
    mistakes["it averages over the vocabulary, where a KL is a sum over it."] = over_words
    judge(found, rteafor.rteafor_loss(p_logits, q_logits, labels).kl, mistakes, p_logits, q_logits)


# ---- The whole method. ---------------------------------------------------------------------------


class Recorder:
    """In place of a model. It notes the views that it is given, and returns random logits."""

    def __init__(self) -> None:
        self.views: list[Tensor] = []  # (B, T) each
        self.logits: list[Tensor] = []  # (B, T, V) each

    def __call__(self, source: Tensor, source_mask: Tensor, views: Tensor) -> Tensor:
        logits = [(0.2 * torch.randn(*view.shape, V)).requires_grad_() for view in views.unbind(1)]
        self.views += views.unbind(1)
        self.logits += logits
        return torch.stack(logits, dim=1)


@check
def check_method(method: Exercise) -> None:
    labels = torch.randint(4, V, (20, 8))
    prefix = labels.roll(1, dims=1)
    prefix[:, 0] = 2  # the start token
    prefix[:12, 3:] = PAD
    labels[:12, 3:] = -100
    source = torch.ones(20, 5, dtype=torch.long)
    batch = Batch(source, source > 0, prefix, labels, weight=1.0)

    model = Recorder()
    loss = as_tensor(method(model, batch, mask_id=MASK, alpha=ALPHA, beta=0.8), ())
    check_views(model.views, batch)
    p_logits, q_logits = model.logits
    _, nll, kl = rteafor.rteafor_loss(p_logits, q_logits, labels, label_smoothing=0)
    check_labels(loss, model.logits, labels)
    padded_kl = rteafor.rteafor_loss(p_logits, q_logits, prefix).kl
    mistakes = {
        "the KL term is missing.": [nll],
        "the KL term should be weighted by `alpha`.": [nll + kl],
        "use the argument `alpha`, and not the number 0.04.": [nll + rteafor.ALPHA * kl],
        "padding is counted in the KL term. Give it `batch.labels`.": [nll + ALPHA * padded_kl],
        "`alpha` should weight the KL term alone.": [ALPHA * (nll + kl), ALPHA * nll + kl],
    }
    judge(loss, nll + ALPHA * kl, mistakes, p_logits, q_logits)


def check_labels(loss: Tensor, logits: list[Tensor], labels: Tensor) -> None:
    """At each position, the word that is taught has the most negative gradient.

    That holds here because the logits are nearly equal, so that the KL term's gradient is small.
    """
    for gradient in gradients(loss, *logits):
        is_taught = gradient.argmin(-1) == labels
        if not is_taught[labels != -100].all():
            raise Mistake("the labels are masked. Mask the prefix, and predict the true labels.")


def check_views(views: list[Tensor], batch: Batch) -> None:
    if len(views) != 2:
        raise Mistake(f"the model is given {len(views)} views. Call `predict_views` once.")
    others = [view for view in views if not torch.equal(view, batch.prefix)]
    if not others:
        raise Mistake("both views are the true one. Mask the prefix for the second.")
    if len(others) == 2:
        raise Mistake("neither view is the true prefix. Mask only the second.")
    [masked] = others
    is_masked = masked == MASK
    is_word = batch.prefix != PAD
    if not is_masked[:, 1:].any():
        raise Mistake("the masked view has no `mask_id` in it. Check the order of the arguments.")
    if not torch.equal(masked[~is_masked], batch.prefix[~is_masked]):
        raise Mistake("the labels are masked, and are shown to the model. Mask `batch.prefix`.")
    if is_masked[:, 0].any():
        raise Mistake("it masks the start token. Mend your `mask_tokens` first.")
    if is_masked[~is_word].any():
        raise Mistake("it masks padding. Give `PAD_ID` to your `mask_tokens`.")
    if abs(float(is_masked[:, 1:][is_word[:, 1:]].float().mean()) - 0.8) > 0.12:
        raise Mistake("the share of masks is not `beta`. Pass it on to your `mask_tokens`.")
