"""How far a search's log-probabilities are from float32's, in bfloat16 and in float16.

    python -m bench.precision [--model facebook/bart-base]

Each model reads some XSum articles and is fed their references. Rounding is much the same on any
device, so a CPU shows it, however slowly it computes in these types.
"""

import torch
from torch import Tensor

import rteafor
from rteafor.data import Batch, Batcher
from rteafor.support.devices import Machine
from rteafor.support.flags import Parser
from rteafor.support.messages import as_command
from rteafor.support.search_copy import for_search

from .workload import test_pairs

ROWS = 8
TOP = 10  # only a position's likeliest tokens can enter a beam


@torch.inference_mode()
def log_probs(summarizer: rteafor.Summarizer, batches: list[Batch], precision: str) -> Tensor:
    """(positions, V)"""
    model = for_search(summarizer.model, Machine("cpu", search_precision=precision))
    rows = []
    for batch in batches:
        logits = model(batch.source, batch.source_mask, batch.prefix[:, None])[:, 0]
        rows.append(logits[batch.labels != -100].float().log_softmax(-1))
    return torch.cat(rows)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--model", default="facebook/bart-large-cnn")
    summarizer = rteafor.load(parser.typed(None)["model"])
    batcher = Batcher(summarizer.tokenizer, summarizer.model.config.start_id, 256, 64, 0)
    batches = [batcher.collate([batcher.example(*pair)]) for pair in test_pairs("xsum")[:ROWS]]
    exact, tokens = log_probs(summarizer, batches, "fp32").topk(TOP)
    print("| Precision | Mean error | Largest error |\n|---|---|---|")
    for precision in "bf16", "fp16":
        errors = (log_probs(summarizer, batches, precision).gather(1, tokens) - exact).abs()
        print(f"| {precision} | {errors.mean():.4f} | {errors.max():.3f} |", flush=True)


if __name__ == "__main__":
    with as_command():
        main()
