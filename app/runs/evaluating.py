"""Decoding and scoring, from flags to a finished run. Results are returned, never printed."""

import json
from contextlib import suppress
from pathlib import Path

import torch

from ..console import UserError, explained, note, progress
from ..core import Summarizer
from ..files import corpus
from ..files.readers import Row
from ..machine import hardware, sizing
from ..scoring import scores
from ..settings import Flags, in_force, options_of, search_of
from . import models
from .folder import Run, is_finished
from .identity import folder_for


def evaluate(typed: Flags, rows: list[Row] | None = None) -> Run:
    """A caller that has read the rows already may pass them."""
    options = options_of(typed)
    device = hardware.choose_device(options.device)
    models.configuration(options.model)  # a wrong name is found before the data is downloaded
    rows = rows or corpus.load(options, [options.split])[options.split][: options.limit]
    scores.check_lengths(row.references for row in rows)
    summarizer, settings = for_search("evaluate", typed, device)
    models.check_unseen(options, rows)
    inputs = {"data": corpus.fingerprint(rows), "model": models.fingerprint(summarizer)}
    run = Run(folder_for("evaluate", settings), "evaluate", settings, inputs, rows)
    with run.claimed():
        if not is_finished(run.folder):
            predict(run, summarizer)
    return run


def for_search(command: str, typed: Flags, device: torch.device) -> tuple[Summarizer, Flags]:
    """The model with the search that the flags ask for, and the settings in force."""
    options = options_of(typed)
    summarizer = models.load(options.model)
    summarizer.search = search_of(typed, summarizer.search, summarizer.model.config)
    machine = sizing.fit(options, device, summarizer.model.config, summarizer.search)
    return summarizer, in_force(command, options, summarizer.search, machine)


def summarize(summarizer: Summarizer, documents: list[str], settings: Flags) -> list[str]:
    machine, found = {name: settings[name] for name in ("device", "precision", "decode_batch")}, []
    with explained(), progress("decoding", len(documents), "document") as bar:
        for summary in summarizer.stream(documents, **machine):
            found.append(summary)
            bar.update()
    if any(cut := [summary.source.truncated for summary in found if summary.ids]):
        share = f"{sum(cut)} of {len(cut)} documents ({sum(cut) / len(cut):.1%})"
        note(f"{share} are truncated to {settings['max_source_len']} tokens (--max-source-len).")
    return [summary.text for summary in sorted(found)]


def predict(run: Run, summarizer: Summarizer) -> None:
    """Summarize and score the run's rows, which finishes it."""
    documents = [row.document.decode() for row in run.rows]
    summaries = summarize(summarizer, documents, run.settings)
    predictions: list[Flags] = []
    for row, summary in zip(run.rows, summaries, strict=True):
        predictions.append({"id": row.id, "prediction": summary, "reference": row.references[0]})
        if len(row.references) > 1:
            predictions[-1]["references"] = row.references
    run.finish(predictions, scores.rouge(summaries, [row.references for row in run.rows]))


def documents_of(path: Path) -> dict[str, str]:
    """By id, those that a run has decoded. There are none if its data has since gone or changed."""
    with suppress(UserError, OSError, ValueError, KeyError):
        record = json.loads(((path if path.is_dir() else path.parent) / "run.json").read_bytes())
        options = options_of({name: x for name, x in record["settings"].items() if x})
        wanted = corpus.SPLITS if record["command"] == "train" else [options.split]
        rows = corpus.load(options, wanted)[options.split]
        known = {corpus.fingerprint(rows), corpus.fingerprint(rows[: options.limit])}
        if known & set(record["fingerprints"].values()):
            return {row.id: row.document[:4000].decode(errors="ignore") for row in rows}
    return {}
