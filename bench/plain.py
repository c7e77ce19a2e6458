"""Each piece of docs/plain.py against its fast twin, with bart-base on XSum, on the CPU.

    python -m bench.plain

Batcher puts documents of like length together, paired_forward reads a document once for both views,
and rteafor_loss gets both sums of Eq. 4 from one product. beam_search remembers earlier tokens, and
it and block_repeats take all beams at once.
"""

import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

import rteafor
from docs import plain
from rteafor import beam, data
from rteafor.model import Transformer
from rteafor.support.cpu import keep_freed_memory
from rteafor.support.messages import as_command

from .workload import test_pairs

XSUM = rteafor.PRESETS["xsum"]
S = XSUM["max_source_len"]
T = XSUM["max_target_len"]
K = XSUM["beam_size"]
ROUNDS = 3
Job = Callable[[], object]


def race(piece: str, slow: Job, fast: Job, times: int = 1) -> None:
    """The two take turns, and the first round is a warm-up."""

    def seconds(job: Job) -> float:
        start = time.perf_counter()
        for _ in range(times):
            job()
        return (time.perf_counter() - start) / times

    rounds = [(seconds(slow), seconds(fast)) for _ in range(1 + ROUNDS)][1:]
    before, after = map(median, zip(*rounds, strict=True))
    print(f"| {piece} | {before:.3g} s | {after:.3g} s | {before / after:.2f} |", flush=True)


def padding(batcher: data.Batcher, pairs: list[plain.Pair]) -> None:
    size = rteafor.Recipe.batch_size
    updates = list(batcher.updates(pairs, size, 0, range(1, len(pairs) // size + 1)))
    rows = [batcher.example(*pair) for pair in random.Random(0).sample(pairs, len(pairs))]
    drawn = [batcher.collate(rows[i : i + size]) for i in range(0, len(rows), size)]
    before, after = (
        1 - torch.cat([batch.source_mask.flatten() for batch in batches]).float().mean().item()
        for batches in (drawn, [batch for update in updates for batch in update.batches])
    )
    print(f"| padding in the documents | {before:.1%} | {after:.1%} | |")


def loss(model: Transformer, batch: data.Batch, mask_id: int) -> None:
    def twice() -> None:
        plain.loss_of(model, (batch.source, batch.prefix, batch.labels), mask_id).backward()

    def once() -> None:
        settings = {"alpha": plain.ALPHA, "beta": plain.BETA, "label_smoothing": plain.SMOOTHING}
        rteafor.paired_forward(model, batch, mask_id=mask_id, keep=[], **settings).loss.backward()

    model.train()
    race("the loss and its gradient", twice, once)

    p, q = (torch.randn(*batch.labels.shape, model.config.vocab_size) for _ in range(2))
    inputs = p.requires_grad_(), q.requires_grad_(), batch.labels
    race(
        "Eqs. 3 to 5 alone",
        lambda: plain.equations(*inputs).backward(),
        lambda: rteafor.rteafor_loss(*inputs, check=False).loss.backward(),
        times=5,
    )


def search(model: Transformer, batch: data.Batch) -> None:
    """The plain search reads the document anew for every token, so both write only 15 tokens."""
    source = batch.source[:1]
    rules = beam.Search(beam_size=K, max_len=16, early_stopping=True)
    fast = partial(beam.beam_search, model.eval(), source, batch.source_mask[:1], rules)
    slow = partial(plain.beam_search, model, source[0].tolist(), K, rules.max_len)
    race("the search", slow, fast)

    tokens = torch.randint(100, (32, K, T))
    log_probs = torch.zeros(32, K, 100)
    beams = tokens.flatten(0, 1).tolist()
    race(
        "trigram blocking, 32 documents",
        lambda: [plain.repeats(row) for row in beams],
        lambda: beam.block_repeats(log_probs, tokens, 3),
        times=200,
    )


if __name__ == "__main__":
    with as_command():
        keep_freed_memory()
        pairs = test_pairs("xsum")
        summarizer = rteafor.load("facebook/bart-base")
        batcher = data.Batcher(summarizer.tokenizer, summarizer.model.config.start_id, S, T, 2048)
        examples = [batcher.example(*pair) for pair in pairs[:4]]
        print("| In float32 | Plain | Fast | Ratio |\n|---|---|---|---|")
        padding(batcher, pairs)
        loss(summarizer.model, batcher.collate(examples), summarizer.mask_id)
        search(summarizer.model, batcher.collate(examples[:1]))
