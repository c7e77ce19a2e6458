"""A trained model under measurement. A measurement is kept under runs/ until its code changes."""

import json
import sys
from collections.abc import Callable

import numpy as np
import torch

from . import app, beam, data, model, tokenwise
from .runner import Lab

FORMAT_VERSION = 1  # of the saved measurements
# From a model, a batcher, examples and a batch size to figures (T, any) for each summary's tokens.
Measure = Callable[[model.Transformer, data.Batcher, list[data.Example], int], list[np.ndarray]]


class Subject:
    def __init__(self, lab: Lab, name: str) -> None:
        self.lab, self.name = lab, name
        device = app.machine.hardware.choose_device(lab.flags.get("device"))
        self.summarizer, self.settings = app.runs.evaluating.for_search(
            "evaluate", lab.for_search(name), device
        )

    def measured(self, kind: str, measure: Measure, limit: int | None = None) -> list[np.ndarray]:
        summarizer, s = self.summarizer, self.settings
        pairs = app.files.corpus.trainable(self.lab.rows()[:limit], s["split"])
        config = summarizer.model.config
        flags = {k: x for k, x in self.lab.flags.items() if k not in app.settings.SEARCH}
        lengths = s["max_source_len"], app.settings.recipe_of(flags, config).max_target_len
        key = [
            app.runs.models.fingerprint(summarizer),
            app.files.corpus.fingerprint(pairs.rows),
            app.runs.identity.code(sys.modules[measure.__module__], tokenwise),
        ]
        path = app.storage.hashed_folder(kind, [*key, lengths, s["precision"]]) / "steps.json"
        if not path.exists():
            app.console.note(f"Measuring {kind} in {self.name}, on {len(pairs)} rows.")
            where = torch.device(s["device"]), model.DTYPES[s["precision"]]
            batcher = data.Batcher(summarizer.tokenizer, config.start_id, *lengths, max_tokens=0)
            examples = [batcher.example(*pair) for pair in pairs]
            ready = beam.for_search(summarizer.model, *where)
            rows = measure(ready, batcher, examples, s["decode_batch"])
            steps = [row.astype(float).round(4).tolist() for row in rows]
            with app.storage.staged(path.parent) as stage:
                record = {"format_version": FORMAT_VERSION, "rows": steps}
                (stage / path.name).write_text(json.dumps(record))
        with app.storage.reading(path, remedy="Delete it, and it will be measured again"):
            return [np.array(steps) for steps in json.loads(path.read_bytes())["rows"]]
