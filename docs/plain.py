"""R-TeaFor from text to score, with nothing made fast. Run it: python docs/plain.py

A summarizer learns from true words but must go on from its own mistakes. That gap is *exposure
bias*, and R-TeaFor narrows it by also training on masked words. The model here, which is borrowed,
reads a document and the start of a summary, a *prefix*. It returns *logits*: at each position, a
score for every token that could come next. Softmax turns those into probabilities. Equations have
the numbers that they have in the paper (Lin and Cheng, 2022), and method.md explains them.

Shapes: B pairs in a batch, S document tokens, T summary tokens, V tokens in the vocabulary.
"""

import random
import re
import sys
from collections import Counter
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from rteafor import demo
from rteafor.model import Transformer
from rteafor.support.tokenizer import Tokenizer

ALPHA = 0.04  # the weight of the loss that asks two predictions to agree
BETA = 0.4  # the chance that a token is masked
SMOOTHING = 0.1  # the share of each label that is spread evenly over the vocabulary
NO_LABEL = -100  # marks the padding among the labels

Pair = tuple[str, str]  # a document and its summary
Batch = tuple[Tensor, Tensor, Tensor]  # source (B, S), prefix (B, T), labels (B, T)

# ---- Training. -----------------------------------------------------------------------------------


def ids_of(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text) + [tokenizer.eos_id]  # EOS, written </s>, ends every text


def pad(rows: list[list[int]], filler: int) -> Tensor:
    longest = max(len(row) for row in rows)
    return torch.tensor([row + [filler] * (longest - len(row)) for row in rows])


def make_batch(model: Transformer, tokenizer: Tokenizer, pairs: list[Pair]) -> Batch:
    """The prefix is the summary moved one place right, so each position predicts the next token.

    This is teacher forcing:    prefix    <start>  Rain    closed  it
                                labels    Rain     closed  it      </s>
    """
    sources = [ids_of(tokenizer, document) for document, _ in pairs]
    labels = [ids_of(tokenizer, summary) for _, summary in pairs]
    prefixes = [[model.config.start_id] + row[:-1] for row in labels]
    return pad(sources, tokenizer.pad_id), pad(prefixes, tokenizer.pad_id), pad(labels, NO_LABEL)


def mask(prefix: Tensor, mask_id: int) -> Tensor:
    """Eq. 2: each token becomes <mask> with probability β. The labels are left as they are."""
    hide = torch.rand(prefix.shape) < BETA
    hide[:, 0] = False  # the start token is never a mistake, so it is never masked
    return torch.where(hide, mask_id, prefix)


def forward(model: Transformer, source: Tensor, prefix: Tensor) -> Tensor:
    """Logits (B, T, V). The model has an axis for several prefixes a document, and we use one."""
    is_text = source != model.config.pad_id
    return model(source, is_text, prefix.unsqueeze(1)).squeeze(1)


def equations(true_logits: Tensor, masked_logits: Tensor, labels: Tensor) -> Tensor:
    """Eqs. 3 to 5 at each of the N positions that have a label, and then their mean."""
    real = labels != NO_LABEL
    log_p = true_logits[real].log_softmax(-1)  # (N, V), the prediction after the true prefix
    log_q = masked_logits[real].log_softmax(-1)  # (N, V), and after the masked one
    p = log_p.exp()
    q = log_q.exp()
    V = log_p.size(-1)

    # Eq. 3: both should predict the label. With no smoothing, nll_p is -log p(label), which is
    # called the negative log-likelihood.
    wanted = (1 - SMOOTHING) * F.one_hot(labels[real], V) + SMOOTHING / V
    nll_p = -(wanted * log_p).sum(-1)
    nll_q = -(wanted * log_q).sum(-1)
    L_nll = (nll_p + nll_q) / 2

    # Eq. 4: they should also agree with each other, about every token of the vocabulary. The
    # Kullback-Leibler divergence is 0 if they do, and it is taken in both directions.
    kl_pq = (p * (log_p - log_q)).sum(-1)
    kl_qp = (q * (log_q - log_p)).sum(-1)
    L_kld = (kl_pq + kl_qp) / 2

    return (L_nll + ALPHA * L_kld).mean()  # Eq. 5


def loss_of(model: Transformer, batch: Batch, mask_id: int) -> Tensor:
    source, prefix, labels = batch
    true_logits = forward(model, source, prefix)
    masked_logits = forward(model, source, mask(prefix, mask_id))
    return equations(true_logits, masked_logits, labels)


def train(model: Transformer, tokenizer: Tokenizer, pairs: list[Pair], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)  # the rate falls to 0
    model.train()  # dropout on
    for step in range(1, steps + 1):
        batch = make_batch(model, tokenizer, random.sample(pairs, 16))
        loss = loss_of(model, batch, tokenizer.mask_id)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"update {step}: loss {loss.item():.2f}")
    model.eval()  # dropout off


# ---- Writing a summary. Now the model reads its own tokens, and nothing is masked. ---------------


def repeats(tokens: list[int]) -> set[int]:
    """Trigram blocking: the tokens that would make some run of three occur for a second time."""
    trigrams = {tuple(tokens[i : i + 3]) for i in range(len(tokens) - 2)}
    return {third for first, second, third in trigrams if [first, second] == tokens[-2:]}


@torch.no_grad()
def beam_search(
    model: Transformer, source: list[int], K: int = 4, max_len: int = 32, length_penalty: float = 1
) -> list[int]:
    """A beam is an unfinished summary. Its score is the sum of its tokens' log-probabilities."""
    beams = [(0.0, [model.config.start_id])]
    pool: list[tuple[float, list[int]]] = []  # the finished summaries
    while beams and len(pool) < K:  # this is early stopping, as in the paper's BART
        candidates = []  # every beam, extended by every token
        for score, tokens in beams:
            logits = forward(model, torch.tensor([source]), torch.tensor([tokens]))
            banned = repeats(tokens)
            for token, log_p in enumerate(logits[0, -1].log_softmax(-1).tolist()):
                if token not in banned:
                    candidates.append((score + log_p, tokens + [token]))

        beams = []
        for rank, (score, tokens) in enumerate(sorted(candidates, reverse=True)):
            has_ended = tokens[-1] == model.config.eos_id or len(tokens) == max_len
            if has_ended and rank < K:
                # Every token lowers a score. So we divide by the length, or the shortest would win.
                summary = tokens[1:]
                pool.append((score / len(summary) ** length_penalty, summary))
            elif not has_ended and len(beams) < K:
                beams.append((score, tokens))
    _, best = max(pool)
    return best


# ---- Scoring it. ---------------------------------------------------------------------------------


def rouge_1(summary: str, reference: str) -> float:
    """The words in common, from 0 to 100. The full ROUGE also counts "close" as "closed"."""
    written = Counter(re.findall("[a-z0-9]+", summary.lower()))
    wanted = Counter(re.findall("[a-z0-9]+", reference.lower()))
    shared = (written & wanted).total()  # a word counts as often as it occurs in both
    if shared == 0:
        return 0.0
    precision = shared / written.total()
    recall = shared / wanted.total()
    return 100 * 2 * precision * recall / (precision + recall)


def main(steps: int = 800, tests: int = 50) -> None:
    random.seed(0)
    torch.manual_seed(0)
    pairs = demo.pairs("train")
    unseen = demo.pairs("test")[:tests]
    untrained = demo.untrained(pairs)  # a small PEGASUS with random weights
    model, tokenizer = untrained.model, untrained.tokenizer

    train(model, tokenizer, pairs, steps)

    scores = []
    for document, reference in unseen:
        summary = tokenizer.decode(beam_search(model, ids_of(tokenizer, document)))
        scores.append(rouge_1(summary, reference))
        if len(scores) <= 3:
            print(f"\ndocument:  {document}\nreference: {reference}\nmodel:     {summary}")
    print(f"\nROUGE-1 on {len(scores)} unseen documents: {mean(scores):.1f}")


if __name__ == "__main__":
    main()
