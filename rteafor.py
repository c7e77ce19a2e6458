"""R-TeaFor: Regularized Teacher-Forcing (Lin and Cheng, EMNLP 2022).

A summarizer is trained on true prefixes but must generate from its own, mistakes included: that
is exposure bias. R-TeaFor shows the decoder each summary twice, once true and once partly masked,
and asks for the same prediction from both. Everything else is ordinary fine-tuning.

    python rteafor.py --dataset demo                             a minute on a CPU, no download
    python rteafor.py --dataset xsum                             the paper's recipe, on one GPU
    python rteafor.py --dataset xsum --method teacher-forcing    its baseline
    torchrun --nproc-per-node 4 rteafor.py --dataset cnndm       on four GPUs

Shapes: B documents, T summary tokens, V words in the vocabulary.
Symbols, as in the paper: s is the document, t its summary and t' the masked summary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from data import Batch, Update

# ---- The method. It is tensors in, tensors out, so it works with any model. ----------------------


def mask_tokens(
    tokens: Tensor, mask_id: int, beta: float = 0.4, keep: Iterable[int] = ()
) -> Tensor:
    """The masked view t' of the decoder's input t, both (B, T). The labels are never masked.

    The start token is spared, as are the ids in `keep` (BOS and padding), because the decoder is
    given those at inference too.

        </s> <s> Rain closes the old bridge   ->   </s> <s> Rain <mask> the <mask> bridge
    """
    # Eq. 2    t'_i = t_i with probability 1 - β, <mask> with probability β
    masked = torch.rand(tokens.shape, device=tokens.device) < beta
    masked[..., 0] = False
    for token in keep:
        masked &= tokens != token
    return tokens.masked_fill(masked, mask_id)


class Loss(NamedTuple):
    """Means per target token. `loss` is the one to differentiate."""

    loss: Tensor
    nll: Tensor
    kl: Tensor


def rteafor_loss(
    clean_logits: Tensor,
    masked_logits: Tensor,
    labels: Tensor,
    alpha: float = 0.04,
    label_smoothing: float = 0.1,
) -> Loss:
    """The loss, from the logits (B, T, V) of the two views and labels (B, T) padded with -100."""
    log_p = clean_logits.float().log_softmax(-1)  # p = p(t_i | t_<i, s)
    log_q = masked_logits.float().log_softmax(-1)  # q = p(t_i | t'_<i, s)

    # Eq. 3    L_nll = ½ (-log p(t_i | t_<i, s) - log p(t_i | t'_<i, s))
    nll = (mean_nll(log_p, labels, label_smoothing) + mean_nll(log_q, labels, label_smoothing)) / 2

    # Eq. 4    L_kld = ½ (KL(p ‖ q) + KL(q ‖ p)), which is ½ Σ (p - q)(log p - log q)
    kl = token_mean(((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1), labels) / 2

    # Eq. 5    L = L_nll + α L_kld
    return Loss(nll + alpha * kl, nll, kl)


def mean_nll(log_p: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """-log p(t_i), with a share `smoothing` of each label spread over the whole vocabulary."""
    gold = log_p.gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)  # (B, T)
    uniform = log_p.sum(-1) / log_p.size(-1)  # (B, T); mean() has a slower gradient
    return token_mean(-(1 - smoothing) * gold - smoothing * uniform, labels)


def token_mean(values: Tensor, labels: Tensor) -> Tensor:
    """The mean of values (B, T) over the positions that are not padding."""
    real = labels != -100
    return torch.where(real, values, 0).sum() / real.sum().clamp(min=1)


# ---- From a batch to its loss. Only these two functions tell R-TeaFor from its baseline. ---------


def paired_forward(
    model: nn.Module,
    batch: Batch,
    *,
    mask_id: int,
    keep: Iterable[int],
    alpha: float,
    beta: float,
    label_smoothing: float,
) -> Loss:
    """R-TeaFor. Both views are conditioned on the same s, so one encoder pass serves the two."""
    masked = mask_tokens(batch.prefix, mask_id, beta, keep)
    views = torch.stack([batch.prefix, masked], dim=1)  # (B, 2, T)
    logits = model(batch.source, batch.source_mask, views)  # (B, 2, T, V)
    clean_logits, masked_logits = logits.unbind(1)
    return rteafor_loss(clean_logits, masked_logits, batch.labels, alpha, label_smoothing)


def teacher_forcing(model: nn.Module, batch: Batch, *, label_smoothing: float) -> Loss:
    """The baseline: the true view alone."""
    logits = model(batch.source, batch.source_mask, batch.prefix[:, None])  # (B, 1, T, V)
    nll = mean_nll(logits.squeeze(1).float().log_softmax(-1), batch.labels, label_smoothing)
    return Loss(nll, nll, torch.zeros_like(nll))


# ---- Training. Nothing below knows which method it is running. -----------------------------------


def make_optimizer(model: nn.Module, weight_decay: float) -> torch.optim.AdamW:
    """AdamW that decays matrices and embeddings, but not biases and norms."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, fused=True)


def learning_rate(step: int, *, peak: float, warmup: int, steps: int) -> float:
    """The paper's polynomial schedule, of power 1: a line up to `peak`, then a line down."""
    done = step - 1  # steps count from 1. As in Transformers, it starts at 0 and ends at 1e-7
    if done < warmup:
        return peak * done / warmup
    end = min(peak, 1e-7)
    return end + (peak - end) * (steps - done) / (steps - warmup)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision: the weights stay in float32, and matrix products run in `dtype`."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def train(
    model: nn.Module,
    method: Callable[[nn.Module, Batch], Loss],
    updates: Iterable[Update],
    optimizer: torch.optim.Optimizer,
    schedule: Callable[[int], float],
    scaler: torch.amp.GradScaler,
    dtype: torch.dtype,
) -> Iterator[tuple[Update, dict[str, float]]]:
    """Apply each update and yield its figures, so that the caller can log, validate and save.

    `scaler` keeps float16 gradients from underflowing. In any other precision it does nothing,
    and a gradient that is not finite gets applied: check `grad_norm` before saving.
    """
    device = next(model.parameters()).device
    for update in updates:
        model.train()
        torch.manual_seed(update.seed)  # a resumed run draws the same masks and the same dropout
        lr = schedule(update.step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        totals = torch.zeros(3, device=device)
        for batch in update.batches:
            # DDP's no_sync() sets this: exchange gradients only after the last micro-batch.
            model.require_backward_grad_sync = batch is update.batches[-1]  # type: ignore[assignment]
            with autocast(device, dtype):
                out = method(model, batch.to(device))
            scaler.scale(out.loss * batch.weight).backward()  # its share of the update's tokens
            totals += torch.stack(out).detach() * batch.weight

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

        loss, nll, kl, norm = torch.cat([totals, grad_norm[None]]).tolist()  # the one wait on a GPU
        yield update, {"loss": loss, "nll": nll, "kl": kl, "lr": lr, "grad_norm": norm}


@torch.no_grad()
def validation_loss(model: nn.Module, batches: Iterable[Batch], dtype: torch.dtype) -> float:
    """The true view's NLL without smoothing, whatever the method, so that runs can be compared."""
    model.eval()
    device = next(model.parameters()).device
    total = torch.zeros((), device=device)
    for batch in batches:
        with autocast(device, dtype):
            total += teacher_forcing(model, batch.to(device), label_smoothing=0).nll * batch.weight
    return total.item()


if __name__ == "__main__":
    from app.cli import main

    main()
