"""The page's second part: the two views of a summary, and the loss at each position.

Shapes: T summary tokens, V words in the vocabulary.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rteafor import Loss

from ...data import Batcher
from ...support.messages import UserError
from .contents import Bar, Token
from .reader import MOST_TOKENS, Reader


class Equations(NamedTuple):
    """Those of rteafor.py, so that an edit there shows on the page."""

    mask_tokens: Callable[..., Tensor]
    loss: Callable[..., Loss]
    alpha: float
    seed: int


class TwoViews:
    def __init__(self, reader: Reader, summary: str, equations: Equations) -> None:
        self.reader = reader
        self.equations = equations
        summarizer, model = reader.summarizer, reader.model
        room = min(MOST_TOKENS, model.config.max_positions)
        batcher = Batcher(reader.tokenizer, model.config.start_id, 3, room + 1, max_tokens=0)
        batch = batcher.collate([batcher.example("", summary)])  # the reader has the document
        if batch.labels.size(1) > room:
            raise UserError(f"The summary is over the limit of {room} tokens. Shorten it.")

        torch.manual_seed(equations.seed)
        masked = equations.mask_tokens(batch.prefix, summarizer.mask_id, keep=summarizer.keep)
        views = torch.stack([batch.prefix, masked], dim=1).to(reader.source.device)
        self.logits = model(reader.source, reader.source_mask, views)[0].float().cpu()  # (2, T, V)
        self.labels = batch.labels  # (1, T)
        self.true: list[int] = batch.prefix[0].tolist()
        self.masked: list[int] = masked[0].tolist()

    def loss(self) -> dict[str, float]:
        p_logits, q_logits = self.logits.split(1)
        alpha = self.equations.alpha
        loss = self.equations.loss(p_logits, q_logits, self.labels, alpha, label_smoothing=0)
        return {name: float(value) for name, value in loss._asdict().items()}

    def tokens(self) -> list[Token]:
        first = len(self.reader.tokenizer.bos)  # BART's <s> is no label
        return [self.token(position) for position in range(first, len(self.true))]

    def token(self, position: int) -> Token:
        word = self.reader.word
        before = self.true[: position + 1]
        label = int(self.labels[0, position])
        true_input = word(before[:-1], before[-1]) if position > 0 else "<start>"
        is_masked = self.masked[position] != self.true[position]

        log_p, log_q = self.logits[:, position].log_softmax(-1)  # (V,) each
        p = log_p.exp()
        q = log_q.exp()
        top_p = p.topk(5).indices.tolist()
        top_q = q.topk(5).indices.tolist()
        names = self.names(before, [*top_p, *top_q, label])
        p_logits, q_logits = self.logits[:, [position]].split(1)  # (1, 1, V) each
        return Token(
            label=word(before, label),
            id=label,
            true=true_input,
            masked="<mask>" if is_masked else true_input,
            p=float(p[label]),
            q=float(q[label]),
            nll_p=-float(log_p[label]),
            nll_q=-float(log_q[label]),
            kl=float(self.equations.loss(p_logits, q_logits, self.labels[:, [position]]).kl),
            top_p=[(word(before, token), float(p[token])) for token in top_p],
            top_q=[(word(before, token), float(q[token])) for token in top_q],
            bars=[Bar(id=x, name=name, p=float(p[x]), q=float(q[x])) for x, name in names.items()],
        )

    def names(self, before: list[int], tokens: list[int]) -> dict[int, str]:
        """Of two tokens that differ only by a leading space, one shows that space."""
        words = {token: self.reader.word(before, token) for token in tokens}
        names = {}
        for token, word in words.items():
            has_twin = list(words.values()).count(word) > 1
            spelled = self.reader.spelled(before, token).replace(" ", "␣")
            names[token] = spelled if has_twin and spelled else word
        return names
