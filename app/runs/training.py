"""Training, from flags to a finished run, in four steps: plan, read, fit and decode."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from .. import settings
from ..console import note, one_line, spelled
from ..core import Config, Summarizer, beam, convert_weights, rteafor
from ..files import corpus, demo
from ..files.corpus import Pairs
from ..files.readers import Row
from ..machine import hardware, processes, sizing
from ..scoring import scores
from ..settings import Flags, Options, Variant, in_force, is_ours, options_of, pick, variant_of
from ..storage import reading
from . import ablations, evaluating, models
from .between_updates import Training
from .folder import Run, is_finished
from .identity import folder_for


@dataclass
class Plan:
    options: Options
    recipe: rteafor.Recipe
    variant: Variant
    config: Config
    machine: sizing.Machine
    folder: Path


@dataclass
class Inputs:
    pairs: Pairs
    validation: Pairs
    rows: list[Row]  # those to decode
    summarizer: Summarizer
    fingerprints: dict[str, str]
    settings: Flags  # in force, now that the rows are counted


def train(typed: Flags) -> Run | None:
    """Returns the finished run, except in the processes that only help to train it."""
    planned = plan(typed)
    inputs, run = read(planned), None
    if processes.RANK == 0:
        run = Run(planned.folder, "train", inputs.settings, inputs.fingerprints, inputs.rows)
    with run.claimed() if run else nullcontext():
        fit(planned, inputs, run)
        del inputs  # the search needs the memory
        if run and not is_finished(run.folder):
            decode(run)
    return run


def plan(typed: Flags) -> Plan:
    """All that can be decided or refused before a large download."""
    options, variant = options_of(typed), variant_of(typed)
    device = hardware.choose_device(options.device)
    if options.model == options.dataset == "demo":
        config = demo.CONFIG
    elif is_ours(options.model, "tiny"):
        config = convert_weights.TINY
    else:
        config = models.configuration(options.model)
    recipe = as_begun(typed, settings.recipe_of(typed, config), config)
    if ignored := [name for name in settings.unused(str(recipe.method)) if name in typed]:
        note(f"Warning: this --method makes no use of {' or '.join(map(spelled, ignored))}.")
    folder = folder_for("train", in_force("train", options, recipe, variant))

    machine = sizing.fit(options, device, config, beam.Search(**pick(beam.Search, vars(recipe))))
    if not options.max_tokens:
        machine = replace(machine, max_tokens=max(1, machine.max_tokens // variant.encoder_passes))
    if not is_finished(folder):
        sizing.check_room(options.model, config, recipe, machine)
    return Plan(options, recipe, variant, config, machine, folder)


def as_begun(typed: Flags, recipe: rteafor.Recipe, config: Config) -> rteafor.Recipe:
    """A run from before --max-len followed --max-target-len is still found, and keeps its own."""
    if "max_target_len" not in typed or "max_len" in typed:
        return recipe
    options = options_of(typed)
    usual = settings.preset_values(options).get("max_len", 128)
    earlier = replace(recipe, max_len=min(usual, config.max_positions))
    path = folder_for("train", in_force("train", options, earlier, variant_of(typed))) / "run.json"
    with reading(path):
        record = convert_weights.read_json(path)
        is_old = record and "max_len_follows" not in record
        return earlier if is_old and record["settings"]["max_len"] == earlier.max_len else recipe


def read(planned: Plan) -> Inputs:
    """The data, checked in full, and then the model to start from."""
    options, recipe, machine = planned.options, planned.recipe, planned.machine
    splits = corpus.load(options, corpus.SPLITS)
    splits["train"] = splits["train"][: options.train_limit]
    pairs, validation = (corpus.trainable(splits[name], name) for name in ("train", "validation"))
    rows = splits[options.split][: options.limit]
    check_columns(pairs, rows)
    scores.check_lengths(row.references for row in rows)

    steps, warmup = recipe.for_rows(len(pairs))
    values = in_force("train", options, recipe, planned.variant, machine)
    values |= {"steps": steps, "warmup": warmup}
    values["save_every"] = options.save_every or rteafor.validation_interval(recipe, len(pairs))
    if machine.device == "cpu" and not is_finished(planned.folder):
        flops = steps * update_flops(planned.config, recipe, pairs)
        hardware.check_cpu_time(flops, machine.precision, is_chosen=options.device == "cpu")

    fingerprints = {f"{name} data": corpus.fingerprint(splits[name]) for name in splits}
    # A model from nothing has no fingerprint: its weights are the seed's, but vary by machine.
    if planned.config is demo.CONFIG:
        summarizer = demo.untrained(pairs.rows, recipe.seed)
    elif planned.config is convert_weights.TINY:
        summarizer = convert_weights.untrained(pairs, seed=recipe.seed)
    else:
        summarizer = models.load(options.model)
        fingerprints["starting model"] = models.fingerprint(summarizer)
    return Inputs(pairs, validation, rows, summarizer, fingerprints, values)


def fit(planned: Plan, inputs: Inputs, run: Run | None) -> None:
    """Make the updates that are left, if any are."""
    machine, summarizer = planned.machine, inputs.summarizer
    with processes.joined(torch.device(machine.device)):
        if processes.from_rank_0(run is not None and "best" not in run.record):
            method = ablations.method_for(inputs.settings["method"], planned.variant, summarizer)
            recipe = replace(planned.recipe, method=method)
            where = machine.device, machine.precision, machine.max_tokens
            trainer = rteafor.Trainer(summarizer, recipe, *where)
            processes.spread(trainer, planned.options.compile)
            by_time = planned.options.save_every is None
            Training(summarizer, trainer, inputs.validation, by_time).fit(inputs.pairs, run)


def decode(run: Run) -> None:
    """With the weights that validated best."""
    trained, best = models.load(str(run.model)), run.best()
    run.checkpoint.unlink(missing_ok=True)
    note(f"Using update {best['step']}: validation loss {best['validation_loss']:.4f}.")
    evaluating.predict(run, trained)


def check_columns(pairs: Pairs, decoded: list[Row]) -> None:
    if 2 * sum(len(row.document) < len(row.summary) for row in pairs.rows) > len(pairs):
        most = f"most documents, such as {one_line(pairs[0][0], 60)!r},"
        note(f"Warning: {most} are shorter than their summaries. Check --source-column.")
    if not any(row.summary.strip() for row in decoded):
        note("Warning: no row to be decoded has a summary, so this run will end without ROUGE.")


def update_flops(config: Config, recipe: rteafor.Recipe, pairs: Pairs) -> float:
    """A token is about four bytes, and the backward pass takes twice the forward one."""
    S = fmean(min(len(row.document) / 4, recipe.max_source_len) for row in pairs.rows)
    T = fmean(min(len(row.summary) / 4, recipe.max_target_len) for row in pairs.rows)
    return 3 * min(recipe.batch_size, len(pairs)) * sizing.forward_flops(config, S, T, rows=2)
