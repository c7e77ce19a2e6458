"""The answers to the tour's exercises. The tour runs without this file, so a teacher may remove it.

Shapes: B summaries, T tokens, V words in the vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import rteafor
from rteafor.data import Batch
from rteafor.model import Transformer

PAD_ID = 0


def mask_tokens(prefix: Tensor, mask_id: int, pad_id: int, beta: float) -> Tensor:
    hide = torch.rand(prefix.shape) < beta
    hide[:, 0] = False
    hide &= prefix != pad_id
    return prefix.masked_fill(hide, mask_id)


def nll_loss(p_logits: Tensor, q_logits: Tensor, labels: Tensor) -> Tensor:
    real = labels != -100
    nll_p = F.cross_entropy(p_logits[real], labels[real])
    nll_q = F.cross_entropy(q_logits[real], labels[real])
    return (nll_p + nll_q) / 2


def kl_loss(p_logits: Tensor, q_logits: Tensor, labels: Tensor) -> Tensor:
    real = labels != -100
    log_p = p_logits[real].log_softmax(-1)
    log_q = q_logits[real].log_softmax(-1)
    kl_pq = (log_p.exp() * (log_p - log_q)).sum(-1)
    kl_qp = (log_q.exp() * (log_q - log_p)).sum(-1)
    return ((kl_pq + kl_qp) / 2).mean()


def my_method(
    model: Transformer, batch: Batch, *, mask_id: int, alpha: float, beta: float
) -> Tensor:
    masked = mask_tokens(batch.prefix, mask_id, PAD_ID, beta)
    p_logits, q_logits = rteafor.predict_views(model, batch, masked)
    nll = nll_loss(p_logits, q_logits, batch.labels)
    kl = kl_loss(p_logits, q_logits, batch.labels)
    return nll + alpha * kl
