"""Exposure bias, measured: what a model predicts after the true prefix, and after its own.

The paper's Figures 3 and 4 leave their definitions open. Ours are in docs/experiments.md.

Shapes: B documents, T summary tokens, V words in the vocabulary, D the model's width.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from app import corpus, hardware
from app.console import progress
from app.core import Transformer, data
from app.corpus import Pairs
from app.models import Summarizer
from app.run import reading
from app.settings import Settings
from app.storage import staged

FORMAT_VERSION = 1  # of the saved measurements
ACCURACIES = ["true", "own"]  # whether the next token is right, after either prefix
SIMILARITIES = ["distributions", "outputs"]  # cosines between what follows the two prefixes
METRICS = ACCURACIES + SIMILARITIES


@torch.inference_mode()
def follow(model: Transformer, batch: data.Batch, given: int) -> Tensor:
    """The METRICS (B, T, 4) at each step. The first `given` tokens are forced on both rows.

    Row 0 of each document is fed the reference, and row 1 its own likeliest token.
    """
    outputs: list[Tensor] = []  # the decoder's, before they become logits
    cache = model.start(batch.source, batch.source_mask, 2, batch.labels.size(1))
    own, metrics = batch.prefix[:, 0], []
    with model.head.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0])):
        for step, label in enumerate(batch.labels.T):
            tokens = torch.stack([batch.prefix[:, step], own], dim=1)  # (B, 2)
            logits = model.step(tokens, cache).float()  # (B, 2, V)
            right = logits.argmax(-1) == label[:, None]
            vectors = logits.softmax(-1), outputs.pop().float()  # (B, 2, V) and (B, 2, D)
            alike = [F.cosine_similarity(x[:, 0], x[:, 1]) for x in vectors]
            metrics.append(torch.stack([*right.T, *alike], dim=-1))

            logits[..., model.config.eos_id] = -torch.inf  # it must go on as long as the reference
            own = batch.prefix[:, step + 1] if step < given else logits[:, 1].argmax(-1)
    return torch.stack(metrics, dim=1)


def measure(summarizer: Summarizer, pairs: Pairs, settings: Settings) -> list[np.ndarray]:
    """For each pair, the METRICS (T, 4) at every token of its summary, without BART's <s>."""
    model, tokenizer, _ = summarizer
    hardware.ready_for_search(model, settings)
    lengths = settings.max_source_len, settings.max_target_len
    batcher = data.Batcher(tokenizer, model.config.start_id, *lengths, max_tokens=0)
    examples = [batcher.example(*pair) for pair in pairs]
    order = sorted(range(len(examples)), key=lambda row: -len(examples[row].target.ids))

    found, given = {}, len(tokenizer.bos)
    with progress("following", len(order), "document") as bar:
        for start in range(0, len(order), settings.decode_batch):
            rows = order[start : start + settings.decode_batch]
            batch = batcher.collate([examples[row] for row in rows], 0)
            metrics = follow(model, batch.to(torch.device(settings.device)), given).cpu().numpy()
            for row, steps in zip(rows, metrics, strict=True):
                found[row] = steps[given : len(examples[row].target.ids)]
            bar.update(len(rows))
    return [found[row] for row in range(len(examples))]


def remembered(summarizer: Summarizer, pairs: Pairs, settings: Settings) -> list[np.ndarray]:
    """`measure`, made once for each model, data and setting."""
    key = [FORMAT_VERSION, summarizer.fingerprint(), corpus.fingerprint(pairs.rows)]
    key += [settings.max_source_len, settings.max_target_len, settings.precision]
    folder = Path("runs", f"exposure-{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}")
    path = folder / "steps.json"
    if not path.exists():
        steps = [x.astype(float).round(4).tolist() for x in measure(summarizer, pairs, settings)]
        with staged(folder) as stage:
            record = {"format_version": FORMAT_VERSION, "metrics": METRICS, "rows": steps}
            (stage / path.name).write_text(json.dumps(record))
    with reading(path, remedy="Delete it, and it will be measured again"):
        return [np.array(steps) for steps in json.loads(path.read_bytes())["rows"]]
