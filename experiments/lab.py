"""Makes a recipe's runs. Each is an ordinary command, so one that is finished is only measured.

A run's measurements live with the run. A copy, with no text, is kept in the recipe's folder: it can
be committed, and a study that takes days goes on from it on any machine. Several processes may be
given the same command, and each takes a run that no other is making.
"""

import gc
import json
import shlex
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
import torch

from rteafor import Recipe, evaluation, read_data, read_settings, search_and_score, train
from rteafor.convert_weights import load
from rteafor.data import Row
from rteafor.extras import comparison, departures
from rteafor.extras.old_formats import used_fingerprints
from rteafor.support.files import as_json, contents, digest, read_versioned, write_files
from rteafor.support.flags import RUNTIME_SETTINGS, Flags, spelled
from rteafor.support.messages import UserError, note, notice, reading
from rteafor.support.results import Result, has_result
from rteafor.support.run import LOCK, SOFT_LOCK, InUse, TrainingRun
from rteafor.support.scores import ROUGES
from rteafor.support.settings import omit, pick

from . import measures
from .results import FORMAT_VERSION, Comparison, Results, RunNumbers

ANOTHER_OUT = "Name another --out."


@dataclass
class Measured:
    """One run. It has texts only if the run itself is here, and not merely its kept numbers."""

    numbers: RunNumbers
    predictions: comparison.Rows = field(default_factory=list)
    documents: list[str] = field(default_factory=list)  # those of the predictions
    folder: Path | None = None


def command_line(flags: Flags, command: str = "train") -> str:
    return f"python rteafor.py {command} {shlex.join(spelled(flags))}"


def run_name(flags: Flags, command: str = "train") -> str:
    """Its command, without the flags that change no result."""
    return command_line(omit(RUNTIME_SETTINGS, flags), command)


def flags_in(name: str) -> frozenset[str]:
    """So that their order does not matter. Release 0.1 did not name the default method."""
    return frozenset(name.split(" --")) - {"method rteafor"}


def read_kept(path: Path) -> RunNumbers:
    with reading(path, "Delete it, and its run will be made again"):
        return cast(RunNumbers, read_versioned(path, FORMAT_VERSION))


def check_rows(rows: list[Row]) -> None:
    if sum(bool(row.references) for row in rows) < 2:
        remedy = "Add them, or change --split or --limit."
        raise UserError(f"An experiment needs two unseen rows or more with a summary. {remedy}")


def open_run(flags: Flags) -> tuple[TrainingRun, Recipe]:
    options, recipe, search, machine = read_settings(flags)
    splits = read_data(options)
    summarizer = None if options.scratch else load(options.model)
    return TrainingRun(options, recipe, search, machine, splits, summarizer), recipe


def updates_that_fit(flags: Flags) -> int:
    gc.collect()
    torch.cuda.empty_cache()
    run, recipe = open_run(flags)
    with run.locked():
        _, recipe = departures.prepare(run, run.data(), recipe)
    if not contents(run.folder) - {LOCK, SOFT_LOCK}:
        shutil.rmtree(run.folder)
    return recipe.steps


def shared_updates(rows: list[Flags], common: Flags, folder: Path) -> int:
    """For --hours: as many as the slowest row can make. With more, another would only seem better.

    The count is kept in the experiment's folder, so that the same command finds the same runs.
    """
    key = sorted(omit(RUNTIME_SETTINGS, common).items())
    path = folder / "updates" / f"{digest([repr(key)])}.json"
    while not path.exists():
        try:
            updates = min(map(updates_that_fit, rows))
        except InUse:  # another process is timing them
            time.sleep(10)
            continue
        if not path.exists():  # or has been quicker
            stored = {"format_version": FORMAT_VERSION, "updates": updates}
            write_files(path.parent, {path.name: as_json(stored)})
    with reading(path, "Delete it, and the rows will be timed again"):
        return int(read_versioned(path, FORMAT_VERSION)["updates"])


class Lab:
    """Makes and measures runs for the results in one folder.

    The `earlier` results there may only grow: new ones must have all their runs, on the same data
    and from the same model.
    """

    def __init__(self, folder: Path, kinds: list[str], earlier: Results | None) -> None:
        self.folder = folder
        self.kept = folder / "kept"
        self.kinds = kinds  # of measures
        self.earlier = earlier
        self.inputs: dict[str, dict[str, str]] = {}  # the fingerprints of each run, by its name
        self.texts: dict[str, str] = {}  # one copy of each document serves all the runs

    def check_names(self, names: Iterable[str]) -> None:
        if self.earlier is None:
            return
        planned = set(map(flags_in, names))
        stored = self.earlier.get("inputs") or self.earlier.get("commands") or ["unknown models"]
        for name in stored:
            if flags_in(name) not in planned:
                raise UserError(f"{self.folder} holds other results, of: {name}. {ANOTHER_OUT}")

    def check_inputs(self, name: str, fingerprints: dict[str, str]) -> None:
        self.inputs[name] = fingerprints
        stored = self.earlier.get("inputs", {}) if self.earlier else {}
        before = {flags_in(other): x for other, x in stored.items()}.get(flags_in(name), {})
        if changed := [what for what in before if before[what] != fingerprints.get(what)]:
            problem = f"{self.folder} holds other results: the {changed[0]} differed"
            raise UserError(f"{problem}. {ANOTHER_OUT}")

    def train(self, plan: dict[str, list[Flags]]) -> dict[str, list[Measured]]:
        """Seed by seed, so that the runs which are done can be paired."""
        self.check_names(run_name(flags) for row in plan.values() for flags in row)
        seeds = range(len(next(iter(plan.values()))))
        todo = [(label, seed) for seed in seeds for label in plan]
        done = {}
        while todo:
            label, seed = todo.pop(0)
            try:
                done[label, seed] = self.make(plan[label][seed])
            except InUse as error:
                notice(f"{error} Until then, other runs go first.")
                todo.append((label, seed))
                time.sleep(30 / len(todo))
        return {label: [done[label, seed] for seed in seeds] for label in plan}

    def make(self, flags: Flags) -> Measured:
        gc.collect()
        torch.cuda.empty_cache()  # a run's sizes come from the memory that is free
        note(f"\n{command_line(flags)}")
        run, recipe = open_run(flags)
        name = run_name(flags)
        check_rows(run.to_summarize)
        model = pick(["starting model"], run.fingerprints)
        self.check_inputs(name, used_fingerprints(run.rows) | model)

        path = self.kept_path(run)
        if path.exists() and not has_result(run.folder):
            return Measured(read_kept(path))
        kept_names = [] if path.exists() else self.kept_names()
        if name in kept_names:
            notice(f"Runs in {self.kept} were made by other code or data, so they are made again.")

        if not run.has_finished_training():
            train(run, recipe)
        result = Result(run, run.best_model())
        if has_result(run.folder):
            note(f"{run.folder} is finished, so it is only measured.")
        else:
            search_and_score(result)
            result.publish()
        numbers = measures.measured(result, self.kinds)
        numbers["format_version"] = FORMAT_VERSION
        numbers["command"] = name
        numbers["code"] = run.record["code"]
        numbers["measures"] = measures.VERSION
        compact = json.dumps(numbers, separators=(",", ":")) + "\n"
        write_files(self.kept, {path.name: compact.encode()})
        if "scores" not in numbers:
            return Measured(numbers)
        documents = [row.document for row in comparison.in_order(result.scored)]
        documents = [self.texts.setdefault(document, document) for document in documents]
        return Measured(numbers, measures.predictions(result), documents, run.folder)

    def kept_path(self, run: TrainingRun) -> Path:
        options = run.options
        decoding = [run.search, options.split, options.limit, self.kinds, measures.VERSION]
        return self.kept / f"{run.default_folder().name}-{digest([repr(decoding)])[:8]}.json"

    def kept_names(self) -> list[str]:
        return [read_kept(path)["command"] for path in self.kept.glob("*.json")]

    def measure_given(self, models: list[str], flags: Flags) -> dict[str, list[Measured]]:
        """Models that were trained elsewhere, on the rows that none of them has learned."""
        typed = {model: flags | {"model": model} for model in models}
        names = {model: run_name(typed[model], "evaluate") for model in models}
        self.check_names(names.values())
        results = {}
        for model in models:
            result = evaluation({"split": "test"} | typed[model])
            self.check_inputs(names[model], result.run.fingerprints)
            label = model
            if unfinished := result.run.unfinished:
                label += f" (update {unfinished.weights_of_update} of {unfinished.planned_updates})"
            results[label] = result

        unseen = set.intersection(*(set(one.scored) for one in results.values()))
        for result in results.values():
            result.scored = [row for row in result.scored if row in unseen]
            check_rows(result.scored)
        measured = {label: measures.measured(x, self.kinds) for label, x in results.items()}
        return {label: [Measured(numbers)] for label, numbers in measured.items()}


def have_texts(runs: dict[str, list[Measured]]) -> bool:
    return all(run.predictions for row in runs.values() for run in row)


def examples(runs: dict[str, list[Measured]]) -> Iterator[dict[str, object]]:
    """The lines of examples.jsonl: one for each row of the table, each seed and each test row."""
    for label, row in runs.items():
        for run in row:
            scores = run.numbers["scores"]
            texts = zip(run.predictions, run.documents, scores["by_row"], strict=True)
            for prediction, document, rouges in texts:
                yield {
                    "method": label,
                    "seed": scores["facts"]["seed"],
                    "run": str(run.folder),
                    "id": prediction.id,
                    "document": document,
                    "references": prediction.references,
                    "prediction": prediction.text,
                    **dict(zip(ROUGES, rouges, strict=True)),
                }


def write_examples(runs: dict[str, list[Measured]], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for line in examples(runs):
            file.write(json.dumps(line) + "\n")


def samples(runs: dict[str, list[Measured]], labels: Comparison) -> list[dict[str, str]]:
    """What every method wrote in the rows, under any seed, where these two differ most."""
    systems = {}
    documents = {}
    for label, row in runs.items():
        predictions = []
        for run in row:
            seed = run.numbers["scores"]["facts"]["seed"]
            for prediction, document in zip(run.predictions, run.documents, strict=True):
                id = f"{prediction.id}, with seed {seed}"
                predictions.append(prediction._replace(id=id))
                documents[id] = document[:4000]
        scores = np.concatenate([run.numbers["scores"]["by_row"] for run in row])
        systems[label] = comparison.System(label, predictions, scores)
    ours, theirs = (systems[label] for label in labels)
    places = comparison.farthest_apart(ours, theirs)
    return [comparison.example(place, list(systems.values()), documents) for place in places]
