"""Training and evaluating, from flags to a finished run. Results are returned, never printed."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from math import ceil
from statistics import fmean

import torch

from ..console import note, one_line
from ..core import Config, Summarizer, beam, rteafor
from ..files import corpus, demo
from ..files.corpus import Pairs
from ..files.readers import Row
from ..machine import hardware, processes, sizing
from ..scoring import scores
from ..settings import Flags, describe, in_force, options_of, pick, recipe_of, search_of, variant_of
from . import ablations, decoding, models
from .between_updates import Training
from .folder import Run, is_finished
from .identity import folder_for


def train(typed: Flags) -> Run | None:
    """Returns the finished run, except in the processes that only help to train it."""
    # First, all that can be decided or refused before a large download.
    options, variant = options_of(typed), variant_of(typed)
    device = hardware.choose_device(options.device)
    from_scratch = options.model == options.dataset == "demo"
    config = demo.CONFIG if from_scratch else models.configuration(options.model)
    recipe = recipe_of(typed, config)
    folder = folder_for("train", in_force("train", options, recipe, variant))
    machine = sizing.fit(options, device, config, beam.Search(**pick(beam.Search, vars(recipe))))
    if not options.max_tokens:
        machine = replace(machine, max_tokens=max(1, machine.max_tokens // variant.encoder_passes))
    if device.type == "cuda" and not is_finished(folder):
        sizing.check_room(options.model, config, recipe, machine)

    splits = corpus.load(options, corpus.SPLITS)
    pairs, validation = (corpus.trainable(splits[name], name) for name in ("train", "validation"))
    rows = splits[options.split][: options.limit]
    check_columns(pairs, rows)
    scores.check_lengths(row.references for row in rows)
    steps, warmup = recipe.for_rows(len(pairs))
    recipe = replace(recipe, steps=steps, warmup=warmup)
    usual = min(1000, max(ceil(len(pairs) / recipe.batch_size), ceil(steps / 10)))
    options = replace(options, save_every=options.save_every or usual)
    if device.type == "cpu" and not is_finished(folder):
        flops = steps * update_flops(config, recipe, pairs)
        hardware.check_cpu_time(flops, machine.precision, is_chosen=options.device == "cpu")

    inputs = {f"{name} data": corpus.fingerprint(splits[name]) for name in splits}
    if from_scratch:  # no fingerprint: the weights are the seed's, but their bits vary by machine
        summarizer = demo.untrained(pairs.rows, recipe.seed)
    else:
        summarizer = models.load(options.model)
        inputs["starting model"] = models.fingerprint(summarizer)
    settings = in_force("train", options, recipe, variant, machine)
    run = Run(folder, "train", settings, inputs, rows) if processes.RANK == 0 else None

    with claimed(run) if run else nullcontext():
        with processes.joined(device):
            if processes.from_rank_0(run is not None and "best" not in run.record):
                method = ablations.method_for(settings["method"], variant, summarizer)
                where = device, machine.precision, machine.max_tokens
                trainer = rteafor.Trainer(summarizer, replace(recipe, method=method), *where)
                processes.spread(trainer, options.compile)
                Training(summarizer, trainer, validation).fit(pairs, run)
                del trainer
        del summarizer  # the search needs the memory
        if run and not is_finished(folder):
            trained, best = models.load(str(run.model)), run.best()
            run.checkpoint.unlink(missing_ok=True)
            note(f"Using update {best['step']}: validation loss {best['validation_loss']:.4f}.")
            decode(run, trained)
    return run


def check_columns(pairs: Pairs, decoded: list[Row]) -> None:
    if 2 * sum(len(row.document) < len(row.summary) for row in pairs.rows) > len(pairs):
        note(
            f"Warning: most documents, such as {one_line(pairs[0][0], 60)!r}, are shorter than "
            "their summaries. If that is the wrong column, name the right one with --source-column."
        )
    if not any(row.summary.strip() for row in decoded):
        note("Warning: no row to be decoded has a summary, so this run will end without ROUGE.")


def update_flops(config: Config, recipe: rteafor.Recipe, pairs: Pairs) -> float:
    """A token is about four bytes, and the backward pass takes twice the forward one."""
    S = fmean(min(len(row.document) / 4, recipe.max_source_len) for row in pairs.rows)
    T = fmean(min(len(row.summary) / 4, recipe.max_target_len) for row in pairs.rows)
    return 3 * min(recipe.batch_size, len(pairs)) * sizing.forward_flops(config, S, T, rows=2)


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
    with claimed(run):
        if not is_finished(run.folder):
            decode(run, summarizer)
    return run


def for_search(command: str, typed: Flags, device: torch.device) -> tuple[Summarizer, Flags]:
    """The model with the search that the flags ask for, and the settings in force."""
    options = options_of(typed)
    summarizer = models.load(options.model)
    summarizer.search = search_of(typed, summarizer.search, summarizer.model.config)
    machine = sizing.fit(options, device, summarizer.model.config, summarizer.search)
    return summarizer, in_force(command, options, summarizer.search, machine)


def announce(settings: Flags) -> None:
    words = f"Settings: {describe(settings)}"
    note(textwrap.fill(words, 100, subsequent_indent="  ", break_on_hyphens=False))


@contextmanager
def claimed(run: Run) -> Iterator[None]:
    """Hold the run's folder. A finished run is only read."""
    if is_finished(run.folder):
        note(f"{run.folder} is finished. These are its results.")
        yield
    else:
        with run.locked():
            announce(run.settings | {"out": str(run.folder)})
            yield


def decode(run: Run, summarizer: Summarizer) -> None:
    summaries = decoding.summarize(
        summarizer, [x.document.decode() for x in run.rows], run.settings
    )
    predictions: list[Flags] = []
    for row, summary in zip(run.rows, summaries, strict=True):
        predictions.append({"id": row.id, "prediction": summary, "reference": row.references[0]})
        if len(row.references) > 1:
            predictions[-1]["references"] = row.references
    run.finish(predictions, scores.rouge(summaries, [row.references for row in run.rows]))
