"""Makes a recipe's runs. Each is an ordinary command, so one that is finished is only read."""

import gc
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import app

Flags = dict[str, Any]  # as the command line's parser gives them
Numbers = dict[str, Any]  # what goes into results.json
Pair = tuple[str, str]  # the labels of a row, and of a baseline that it is compared with
Run = app.runs.folder.Run


def spelled_out(flags: Flags) -> str:
    words = []
    for name, value in flags.items():
        flag = app.console.spelled(f"no_{name}" if value is False else name)
        words += [flag] if isinstance(value, bool) else [flag, str(value)]
    return shlex.join(words)


def command_line(flags: Flags) -> str:
    return f"python rteafor.py train {spelled_out(flags)}"


@dataclass
class Lab:
    """A recipe's trained models, for its measures to look at."""

    flags: Flags  # those common to all runs
    pairs: list[Pair]
    folder: Path  # of the results
    # Each row has one for each seed:
    runs: dict[str, list[Run]] = field(default_factory=dict)
    models: dict[str, list[str]] = field(default_factory=dict)  # the runs', or those of --trained
    kept: dict[str, list[Numbers]] = field(default_factory=dict)  # in a study, in place of both
    commands: list[str] = field(default_factory=list)  # of the training runs
    caveats: list[str] = field(default_factory=list)  # of runs that other code made

    def make(self, job: Callable[..., Run | None], *arguments: Any) -> Run:
        gc.collect()
        torch.cuda.empty_cache()  # a run's budgets come from the memory that is free
        try:
            run = job(*arguments)
        except app.runs.folder.OtherRun as error:  # a recipe's --out does not move its runs
            remedy = "Undo the change, or give the changed data or model a new name."
            raise app.console.UserError(f"{error.cause} {remedy}") from error
        assert run is not None  # there is one process
        if run.caveat():
            self.caveats.append(str(run.folder))
        return run

    def train_one(self, flags: Flags) -> Run:
        self.commands.append(command_line(flags))
        app.console.note(f"\nRun {len(self.commands)}: {self.commands[-1]}")
        return self.make(app.runs.training.train, flags)

    def train(self, plan: dict[str, list[Flags]]) -> Numbers:
        for label, seeds in plan.items():
            self.runs[label] = list(map(self.train_one, seeds))
            self.models[label] = [str(run.folder) for run in self.runs[label]]
        return {}

    def for_search(self, model: str, **changes: Any) -> Flags:
        names = app.settings.NAMES["evaluate"]
        return {k: v for k, v in self.flags.items() if k in names} | changes | {"model": model}

    def rows(self, **changes: Any) -> list[app.files.readers.Row]:
        """One file is cut as `train` cuts it, so no model is measured on what it has learned."""
        s = app.settings.options_of(self.flags | changes)
        path = Path(s.dataset).expanduser()
        is_one_file = path.exists() and not app.files.corpus.is_folder_of_splits(path)
        wanted = app.files.corpus.SPLITS if is_one_file else [s.split]
        rows = app.files.corpus.load(s, wanted)[s.split][: s.limit]
        if sum(map(app.files.corpus.is_complete, rows)) < 2:
            raise app.console.UserError(
                f"An experiment needs two {s.split} rows or more with a document and a summary. "
                "Add them, or change --split or --limit."
            )
        return rows

    def evaluate(self, model: str, rows: list[app.files.readers.Row], **changes: Any) -> Run:
        app.console.note(f"\nDecoding {model} {spelled_out(changes)}")
        return self.make(app.runs.evaluating.evaluate, self.for_search(model, **changes), rows)
