"""Makes a recipe's runs. Each is an ordinary command, so one that is finished is only read.

A run's measurements live with the run. A copy, with no text, is kept in the recipe's folder: it can
be committed, and a study that takes days goes on from it on any machine. Several processes may be
given the same command, and each takes a run that no other is making.
"""

import gc
import json
import shlex
import time
from pathlib import Path

import torch

from rteafor.app.console import note
from rteafor.app.files.readers import Row
from rteafor.app.options import RUNTIME_SETTINGS, Flags, spelled
from rteafor.app.runs import evaluating
from rteafor.app.runs.folder import InUse
from rteafor.app.runs.training import Job
from rteafor.app.scoring import comparison
from rteafor.support.atomic import write_files
from rteafor.support.leakage import digest
from rteafor.support.messages import UserError, notice, read_versioned, reading

from . import measures
from .measures import Numbers, Pair

FORMAT_VERSION = 1  # of a kept run, and of results.json


def command_line(flags: Flags) -> str:
    return f"python rteafor.py train {shlex.join(spelled(flags))}"


def read(path: Path, remedy: str = "Delete it, and its run will be made again") -> Numbers:
    with reading(path, remedy):
        return read_versioned(path, FORMAT_VERSION)


def check_rows(rows: list[Row]) -> None:
    if sum(bool(row.references) for row in rows) < 2:
        remedy = "Add them, or change --split or --limit."
        raise UserError(f"An experiment needs two unseen rows or more with a summary. {remedy}")


def make(flags: Flags, kinds: list[str], kept: Path) -> Numbers:
    """One run's measurements, and its "predictions" if the run itself is here."""
    gc.collect()
    torch.cuda.empty_cache()  # a run's budgets come from the memory that is free
    note(f"\n{command_line(flags)}")
    job = Job(flags)
    check_rows(job.rows)
    command = command_line({name: x for name, x in flags.items() if name not in RUNTIME_SETTINGS})
    decoding = [job.search, job.options.split, job.options.limit, kinds, measures.VERSION]
    name = job.identity.own_folder(job.options.dataset).name
    path = kept / f"{name}-{digest([repr(decoding)])[:8]}.json"
    if path.exists() and not (job.identity.folder(flags) / "metrics.json").exists():
        return read(path)
    if not path.exists() and any(read(x)["command"] == command for x in kept.glob("*.json")):
        notice(f"Runs in {kept} were made by other code or data, so they are made again.")

    of = job.finish()
    assert of  # there is one process
    of.publish()
    record = {"format_version": FORMAT_VERSION, "command": command, "code": of.run.record["code"]}
    record |= {"measures": measures.VERSION, **measures.measured(of, kinds)}
    write_files(kept, {path.name: json.dumps(record, separators=(",", ":")).encode() + b"\n"})
    texts = {row.id: row.document[:4000] for row in of.scored}
    return record | {"predictions": measures.predictions(of), "texts": texts}


def trained(plan: dict[str, list[Flags]], kinds: list[str], kept: Path) -> dict[str, list[Numbers]]:
    """Seed by seed, so that the runs which are done can be paired."""
    todo = [(label, seed) for seed in range(len(next(iter(plan.values())))) for label in plan]
    found = {}
    while todo:
        label, seed = run = todo.pop(0)
        try:
            found[run] = make(plan[label][seed], kinds, kept)
        except InUse as error:
            notice(f"{error} Until then, other runs go first.")
            todo.append(run)
            time.sleep(30 / len(todo))
    return {label: [found[label, seed] for seed in range(len(plan[label]))] for label in plan}


def given(models: list[str], flags: Flags, kinds: list[str]) -> dict[str, list[Numbers]]:
    """Models that were trained elsewhere, on the rows that none of them has learned."""
    found = {name: evaluating.of_model(flags | {"model": name}, True) for name in models}
    unseen = set.intersection(*(set(of.scored) for of in found.values()))
    for of in found.values():
        of.scored = [row for row in of.scored if row in unseen]
        check_rows(of.scored)
    return {name: [measures.measured(of, kinds)] for name, of in found.items()}


def samples(runs: dict[str, list[Numbers]], pair: Pair) -> list[dict[str, str]]:
    """The rows, under any seed, where two systems differ most."""
    if not all("predictions" in run for label in pair for run in runs[label]):
        return []
    rows, texts = [comparison.Rows(), []], {}
    for side, label in enumerate(pair):
        for run in runs[label]:
            for row in run["predictions"]:
                id = f"{row.id}, with seed {run['scores']['facts']['seed']}"
                rows[side].append(row._replace(id=id))
                texts[id] = run["texts"][row.id]
    return list(comparison.farthest_apart(pair, rows, list(map(comparison.by_row, rows)), texts))
