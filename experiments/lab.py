"""Makes a recipe's runs. Each is made by its own printed command, in a process of its own.

So a run shares nothing with the one before it, and one that is finished is only measured. Its
numbers go to kept/ in the recipe's folder. They have no text, so they can be committed, and a study
that takes days goes on from them on any machine. Several processes may be given the same recipe,
and each takes a run that no other is making. For several GPUs, give torchrun the commands that
--list prints, and then run the recipe to collect them.
"""

import gc
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np
import torch

from rteafor import THIS_FILE, Recipe, read_data, read_settings
from rteafor.convert_weights import load
from rteafor.data import Row
from rteafor.extras import comparison, departures
from rteafor.support.checkpoints import on_signals_to_stop
from rteafor.support.files import as_json, digest, read_versioned, recover_and_list, write_files
from rteafor.support.fingerprint import fingerprint_now
from rteafor.support.flags import RUNTIME_SETTINGS, Flags, spelled
from rteafor.support.messages import UserError, notice, print_status, reading, suppress_notices
from rteafor.support.results import Result, has_result
from rteafor.support.run import LOCK, SOFT_LOCK, InUse, TrainingRun, used_fingerprints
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


def command_line(flags: Flags) -> str:
    return f"python rteafor.py train {shlex.join(spelled(flags))}"


def run_name(flags: Flags) -> str:
    """Its command, without the flags that change no result."""
    return command_line(omit(RUNTIME_SETTINGS, flags))


def flags_in(name: str) -> frozenset[str]:
    """So that neither their order matters, nor whether the default method is named."""
    return frozenset(name.split(" --")) - {"method rteafor"}


def run_command(flags: Flags) -> int:
    """Returns its exit code. Standard output is for the recipe's report, so it gets none."""
    words = [sys.executable, str(THIS_FILE), "train", *spelled(flags)]
    signals = []
    with subprocess.Popen(words, stdout=sys.stderr) as process:

        def pass_on(number: int, frame: object) -> None:
            signals.append(number)
            if os.name != "nt":  # there this would kill it unsaved, and Ctrl-C reaches it anyway
                process.terminate()

        with on_signals_to_stop(pass_on):
            exit_code = process.wait()
    if signals:
        return 128 + signals[0]
    if exit_code < 0:  # it had no chance to say so itself
        raise UserError(f"Signal {-exit_code} killed the run. Type the same command to go on.")
    return exit_code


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


def free_memory() -> None:
    """A run's sizes come from the memory that is free."""
    gc.collect()
    torch.cuda.empty_cache()


def updates_that_fit(flags: Flags) -> int:
    free_memory()
    run, recipe = open_run(flags)
    with run.locked():
        _, recipe = departures.prepare(run, run.data(), recipe)
    if not recover_and_list(run.folder) - {LOCK, SOFT_LOCK}:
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
        for name in self.earlier["inputs"]:
            if flags_in(name) not in planned:
                raise UserError(f"{self.folder} holds other results, of: {name}. {ANOTHER_OUT}")

    def check_inputs(self, name: str, fingerprints: dict[str, str]) -> None:
        self.inputs[name] = fingerprints
        stored = self.earlier["inputs"] if self.earlier else {}
        before = {flags_in(other): x for other, x in stored.items()}.get(flags_in(name), {})
        if changed := [what for what in before if before[what] != fingerprints.get(what)]:
            problem = f"{self.folder} holds other results: the {changed[0]} differed"
            raise UserError(f"{problem}. {ANOTHER_OUT}")

    def train(self, plan: dict[str, list[Flags]]) -> dict[str, list[Measured]]:
        """Seed by seed, so that the runs which are done can be paired."""
        self.check_names(run_name(flags) for row in plan.values() for flags in row)
        seeds = range(len(next(iter(plan.values()))))
        todo = [(label, seed) for seed in seeds for label in plan]
        places = {run: place for place, run in enumerate(todo, 1)}
        done = {}
        while todo:
            label, seed = todo.pop(0)
            flags = plan[label][seed]
            print_status(
                f"\nThis is run {places[label, seed]} of {len(places)}.\n{command_line(flags)}"
            )
            try:
                done[label, seed] = self.make(flags)
            except InUse as error:
                notice(f"{error} Until then, other runs go first.")
                todo.append((label, seed))
                time.sleep(30 / len(todo))
        return {label: [done[label, seed] for seed in seeds] for label in plan}

    def make(self, flags: Flags) -> Measured:
        name = run_name(flags)
        run = self.open(flags)
        kept = self.find_kept(run)
        if has_result(run.folder):
            print_status(f"{run.folder} is finished, so it is only measured.")
        elif kept:
            return Measured(self.keep(run, kept))
        else:
            if name in self.kept_names():
                notice(
                    f"Runs in {self.kept} were made by other code or data, so they are made again. "
                    "After an edit that changes no result, --resume keeps them."
                )
            check_can_start(run)
            folder = run.folder
            del run  # with its data and its model
            free_memory()
            exit_code = run_command(flags)
            if exit_code == InUse.exit_code:
                raise InUse(f"Another process has just taken {folder}.")
            if exit_code:
                raise SystemExit(exit_code)  # the command has said why
            run = self.open(flags)
            check_is_unedited(run)
        return self.measure(run, name, kept)

    def open(self, flags: Flags) -> TrainingRun:
        free_memory()
        with suppress_notices():  # the run's own command gives them
            run, _ = open_run(flags)
        check_rows(run.to_summarize)
        model = pick(["starting model"], run.fingerprints)
        self.check_inputs(run_name(flags), used_fingerprints(run.rows) | model)
        return run

    def measure(self, run: TrainingRun, name: str, kept: RunNumbers | None) -> Measured:
        run.record_code()
        result = Result(run, run.load_best_model())
        is_of_result = kept is not None and kept.get("result") == result.name
        if kept and is_of_result and (run.options.resume or kept["measured_by"] == measures.code()):
            numbers = kept
        else:
            numbers = measures.measured(result, self.kinds)
        numbers["format_version"] = FORMAT_VERSION
        numbers["command"] = name
        numbers["code"] = run.record["code"]
        numbers["measures"] = measures.VERSION
        numbers["result"] = result.name
        numbers["measured_by"] = measures.code()
        numbers = self.keep(run, numbers)
        if "scores" not in numbers:
            return Measured(numbers)
        documents = [row.document for row in comparison.in_order(result.scored)]
        documents = [self.texts.setdefault(document, document) for document in documents]
        return Measured(numbers, measures.predictions(result), documents, run.folder)

    # ---- The kept numbers. A file is named by all that its numbers rest on. ----------------------

    def kept_path(self, run: TrainingRun, code: str) -> Path:
        options = run.options
        decoding = [run.search, options.split, options.limit, self.kinds, measures.VERSION]
        return self.kept / f"{run.default_folder(code).name}-{digest([repr(decoding)])[:8]}.json"

    def find_kept(self, run: TrainingRun) -> RunNumbers | None:
        """Those of this code. With --resume, else the newest that differ only in their code."""
        path = self.kept_path(run, run.options.code)
        if path.exists():
            return read_kept(path)
        if run.options.resume:
            for path in sorted(self.kept.glob("*.json"), key=lambda path: -path.stat().st_mtime):
                numbers = read_kept(path)
                if any(path == self.kept_path(run, code) for code in numbers.get("code", [])):
                    return numbers
        return None

    def keep(self, run: TrainingRun, numbers: RunNumbers) -> RunNumbers:
        """Store them under this code, so that --resume need be typed only once."""
        code = run.options.code
        if numbers["code"][-1] != code:
            numbers["code"] = [*numbers["code"], code]
        path = self.kept_path(run, code)
        compact = json.dumps(numbers, separators=(",", ":")) + "\n"
        write_files(self.kept, {path.name: compact.encode()})
        return read_kept(path)

    def kept_names(self) -> list[str]:
        return [read_kept(path)["command"] for path in self.kept.glob("*.json")]


def check_can_start(run: TrainingRun) -> None:
    """It is quicker to find out here than by starting the command."""
    check_is_unedited(run)
    with run.locked():
        pass


def check_is_unedited(run: TrainingRun) -> None:
    """Each command reads the files anew, and runs of different code would not compare."""
    options = run.options
    if not options.resume and fingerprint_now(THIS_FILE, options.method_file) != options.code:
        raise UserError(
            "The code has been edited since this experiment began. Undo the edit and type the "
            "command again, or add --resume if the edit changes no result."
        )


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
