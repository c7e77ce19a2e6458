"""The commands, each from its typed flags to its printed results."""

import json
import textwrap
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from . import (
    comparison,
    corpus,
    decoding,
    demo,
    hardware,
    models,
    paper,
    processes,
    readers,
    scores,
    text,
)
from .console import UserError, note, one_line
from .core import beam, convert_weights, data
from .corpus import Pairs
from .models import Summarizer
from .readers import Prediction, Row
from .run import Run, folder_for
from .settings import Settings, describe, schedule, search_of, settle
from .storage import STAGE, staged
from .training import Training


def train(typed: dict[str, Any]) -> Run | None:
    """Returns the finished run, except in the processes that only help to train it."""
    typed.setdefault("model", "demo" if typed["dataset"] == "demo" else paper.BART)
    early = Settings(**typed)
    device = hardware.choose_device(early.device)
    from_scratch = early.model == early.dataset == "demo"
    if not from_scratch:
        models.locate(early.model)  # a wrong name is found before any large download
    splits = corpus.load(early, corpus.SPLITS)
    pairs, validation = (corpus.trainable(splits[name], name) for name in ("train", "validation"))
    if 2 * sum(len(row.document) < len(row.summary) for row in pairs.rows) > len(pairs):
        note(
            f"Warning: most documents, such as {one_line(pairs[0][0], 60)!r}, are shorter than "
            "their summaries. If that is the wrong column, name the right one with --source-column."
        )
    base = demo.untrained(pairs.rows, early.seed) if from_scratch else models.load(early.model)

    settings = settle("train", typed, base.model.config, base.search)
    folder = folder_for("train", settings)
    settings = hardware.fit(schedule(settings, len(pairs)), base.model, device)
    rows = splits[settings.split][: settings.limit or None]
    if not any(row.summary.strip() for row in rows):
        note(f"Warning: no {settings.split} row has a summary, so this run will end without ROUGE.")
    one_example = data.cost(settings.max_source_len, settings.max_target_len)
    if device.type == "cuda" and settings.max_tokens < one_example and not early.max_tokens:
        note(
            "Warning: this GPU's free memory may not hold even one example. If it runs out, free "
            "the GPU, lower --max-source-len, or choose a smaller --model."
        )
    fingerprints = {f"{name} data": corpus.fingerprint(splits[name]) for name in splits}
    if not from_scratch:  # random weights are the seed's, but their bits vary with the machine
        fingerprints["starting model"] = base.fingerprint()

    with ExitStack() as stack:
        run = Run(folder, "train", settings, fingerprints) if processes.RANK == 0 else None
        if run:
            claim(run, stack)
        with processes.joined(device):
            if processes.from_rank_0(run is not None and "best" not in run.record):
                Training(settings, for_training(base, settings), run).fit(pairs, validation)
        del base  # the search needs the memory
        if run is None:
            return None
        if not run.metrics.exists():
            trained, best = models.load(str(run.folder.absolute())), run.best()
            run.checkpoint.unlink(missing_ok=True)
            note(
                f"Using update {best['step']}, with validation loss {best['validation_loss']:.4f}."
            )
            decode(run, trained, rows)
    show(run, rows)
    return run


def for_training(base: Summarizer, settings: Settings) -> Summarizer:
    """The model with its run's dropout, to be searched with the control tokens it is trained on."""
    model, tokenizer, _ = base
    if settings.dropout is not None:
        config = model.config
        config.dropout = config.attention_dropout = config.activation_dropout = settings.dropout
    forced = beam.Search(forced_bos=next(iter(tokenizer.bos), None), forced_eos=tokenizer.eos_id)
    return Summarizer(model, tokenizer, search_of(settings, forced))


def evaluate(typed: dict[str, Any], rows: list[Row] | None = None) -> Run:
    """Returns the finished run. A caller that has read the rows already may pass them."""
    early = Settings(**typed)
    device = hardware.choose_device(early.device)
    models.locate(early.model)
    rows = rows or corpus.load(early, [early.split])[early.split][: early.limit or None]
    summarizer, settings = for_search("evaluate", typed, device)
    fingerprints = {"data": corpus.fingerprint(rows), "model": summarizer.fingerprint()}
    run = Run(folder_for("evaluate", settings), "evaluate", settings, fingerprints)
    with ExitStack() as stack:
        claim(run, stack)
        if not run.metrics.exists():
            decode(run, summarizer, rows)
    show(run, rows)
    return run


def summarize(typed: dict[str, Any]) -> None:
    files = typed.pop("files")
    early = Settings(**typed)
    device = hardware.choose_device(early.device)
    documents = [text.read_document(name, early.encoding) for name in files]
    summarizer, settings = for_search("summarize", typed, device)
    announce(settings, "summarize")
    for summary in decoding.summarize(summarizer, documents, settings):
        print(one_line(summary))


def for_search(
    command: str, typed: dict[str, Any], device: torch.device
) -> tuple[Summarizer, Settings]:
    model, tokenizer, search = models.load(typed["model"])
    settings = hardware.fit(settle(command, typed, model.config, search), model, device)
    return Summarizer(model, tokenizer, search_of(settings, search)), settings


def score(typed: dict[str, Any]) -> None:
    def read(name: str) -> list[Prediction]:
        references = Path(typed["references"]) if typed["references"] else None
        rows = readers.read_predictions(Path(name), references, typed["encoding"])
        if not any(row.reference.strip() for row in rows):
            raise UserError(f"{name} has no references, so there is nothing to score. Add them.")
        return rows

    ours = read(typed["predictions"])
    if typed["against"] is None:
        metrics = scores.rouge([row.prediction for row in ours], [row.reference for row in ours])
        table = scores.table({f"{len(ours)} rows": metrics})
        print(json.dumps(metrics) if typed["json"] else table)
        return

    names, theirs = (typed["predictions"], typed["against"]), read(typed["against"])
    if not typed["references"]:  # text files are paired by the references that they share
        comparison.check_paired(ours, theirs, names)
    differences = comparison.paired_scores(ours) - comparison.paired_scores(theirs)
    found = comparison.intervals(differences[None])  # of one seed
    if typed["json"]:
        print(json.dumps(found))
    else:
        print(f"{names[0]} minus {names[1]}, on {len(differences)} rows:")
        print(f"{comparison.table(found)}\n{comparison.verdict(found, *names)}")


def convert(typed: dict[str, Any]) -> None:
    folder = Path(typed["dest"]).expanduser()
    if any(file.name != STAGE for file in folder.glob("*")):
        raise UserError(f"{folder} is not empty, and is never overwritten. Name a new folder.")
    summarizer = models.load(typed["source"])
    if typed["to_hf"]:
        with staged(folder) as stage:
            convert_weights.to_hf(*summarizer, stage)
    else:
        summarizer.save(folder)
    print(folder)


def announce(settings: Settings, command: str) -> None:
    words = describe(settings, command)
    note(textwrap.fill(f"Settings: {words}", 100, subsequent_indent="  ", break_on_hyphens=False))


def claim(run: Run, stack: ExitStack) -> None:
    """Hold the run's folder until the stack closes. A finished run is only read."""
    if run.metrics.exists():
        note(f"{run.folder} is finished. These are its results.")
    else:
        stack.enter_context(run.locked())
        announce(replace(run.settings, out=str(run.folder)), run.command)


def decode(run: Run, summarizer: Summarizer, rows: list[Row]) -> None:
    documents, references = zip(*Pairs(rows), strict=True)
    summaries = decoding.summarize(summarizer, documents, run.settings)
    predictions = [
        {"id": row.id, "prediction": summary, "reference": reference}
        for row, summary, reference in zip(rows, summaries, references, strict=True)
    ]
    run.finish(predictions, scores.rouge(summaries, references))


def show(run: Run, rows: list[Row]) -> None:
    predictions, metrics = run.results()
    for row, prediction in zip(rows[:3], predictions, strict=False):
        print(f"document:  {one_line(row.document[:4000].decode(errors='ignore'), 300)}")
        print(f"reference: {one_line(prediction['reference'], 400)}")
        print(f"summary:   {one_line(prediction['prediction'], 400)}\n")
    if metrics:
        table = {f"this run ({len(predictions)} rows)": metrics}
        if run.command == "train" and (published := paper.published_scores(run.settings)):
            table["the paper (Table 1)"] = published
        if run.settings.dataset == "demo":  # what knowing the templates, but not reading, is worth
            references = [prediction["reference"] for prediction in predictions]
            others = references[1:] + references[:1]
            table["other documents' summaries"] = scores.rouge(others, references)
        print(scores.table(table))
    print(f"\nSaved in {run.folder}")
