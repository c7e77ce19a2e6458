"""Makes a recipe's runs. Each is an ordinary command, so one that is finished is only read."""

import gc
import io
import shlex
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from app import commands, corpus
from app.console import UserError, note
from app.readers import Row
from app.run import OtherRun, Run
from app.settings import Settings, applicable, spelled

Flags = dict[str, Any]  # as the command line's parser gives them
Numbers = dict[str, Any]  # what goes into results.json


def spelled_out(flags: Flags) -> str:
    words = []
    for name, value in flags.items():
        words += [spelled(name)] if value is True else [spelled(name), str(value)]
    return shlex.join(words)


def command_line(flags: Flags) -> str:
    return f"python rteafor.py train {spelled_out(flags)}"


def quietly(command: Callable[..., Run | None], *arguments: Any) -> Run:
    """A command, with its progress but without its printed results."""
    gc.collect()
    torch.cuda.empty_cache()  # a run's budgets come from the memory that is free
    try:
        with redirect_stdout(io.StringIO()):
            run = command(*arguments)
    except OtherRun as error:  # a recipe's --out does not move its runs
        remedy = "Undo the change, or give the changed data or model a new name."
        raise UserError(f"{error.cause} {remedy}") from error
    assert run is not None  # there is one process
    return run


@dataclass
class Lab:
    """A recipe's trained models, for its measures to look at."""

    flags: Flags  # those common to all runs
    baselines: dict[str, str]
    runs: dict[str, list[Run]] = field(default_factory=dict)  # for each row, a run for each seed
    models: dict[str, str] = field(default_factory=dict)  # each row's first, or those of --trained

    def train(self, plan: dict[str, list[Flags]]) -> None:
        todo = [(label, flags) for label, seeds in plan.items() for flags in seeds]
        if todo:
            self.rows(**todo[0][1])  # a split that cannot be scored is found before any training
        for number, (label, flags) in enumerate(todo, 1):
            note(f"\nRun {number} of {len(todo)}: {command_line(flags)}")
            run = quietly(commands.train, dict(flags))
            self.runs.setdefault(label, []).append(run)
            self.models.setdefault(label, str(run.folder))

    def for_search(self, model: str, **changes: Any) -> Flags:
        names = applicable(Settings(), "evaluate")
        return {k: v for k, v in self.flags.items() if k in names} | changes | {"model": model}

    def rows(self, **changes: Any) -> list[Row]:
        """One file is cut as `train` cuts it, so no model is measured on what it has learned."""
        s = Settings(**self.flags | changes)
        wanted = corpus.SPLITS if Path(s.dataset).expanduser().is_file() else [s.split]
        rows = corpus.load(s, wanted)[s.split][: s.limit or None]
        if sum(map(corpus.is_complete, rows)) < 2:
            raise UserError(
                f"An experiment needs two {s.split} rows or more with a document and a summary. "
                "Add them, or change --split or --limit."
            )
        return rows

    def evaluate(self, model: str, rows: list[Row], **changes: Any) -> Run:
        note(f"\nDecoding {model} with {spelled_out(changes)}")
        return quietly(commands.evaluate, self.for_search(model, **changes), rows)
