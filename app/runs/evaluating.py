"""Decoding and scoring. Results are returned, never printed."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import Summarizer, rouge
from ...support.atomic import as_json, write_files
from ...support.devices import Machine
from ...support.leakage import digest, is_learned, mark
from ...support.messages import UserError, notice, suppress_notices
from ...support.scores import check_lengths
from ...support.settings import SEARCH, choose, pick
from ..console import note
from ..files import corpus, predictions
from ..files.columns import Columns
from ..files.predictions import Prediction
from ..files.readers import Row
from ..machine import sizing
from ..options import NAMES, READING, Flags, announce, options_of, spelled
from . import models
from .code import our_code
from .folder import Run, folder_for, read_record

Results = tuple[list[Prediction], dict[str, float]]


def scored_rows(rows: list[Row], learned: set[str], split: str) -> list[Row]:
    """Those that have a reference, less those that the model learned, unless they are asked for."""
    check_lengths(row.references for row in rows)
    if not (rows := [row for row in rows if row.references]):
        notice("No row to be decoded has a summary, so there will be no ROUGE.")
    new = [row for row in rows if not is_learned(row.document, learned)]
    if rows and not new and split != "train":
        remedy = "Score it on others, or type --split train to score it on these all the same."
        raise UserError(f"The model has learned all {len(rows)} of these rows. {remedy}")
    if len(new) < len(rows):
        fate = "are scored all the same" if split == "train" else "are not scored"
        notice(f"The model has learned {len(rows) - len(new)} of {len(rows)} rows, which {fate}.")
    return rows if split == "train" else new


class Evaluation:
    """A model, some rows, and the run in whose folder their measurements live."""

    def __init__(self, run: Run, summarizer: Summarizer, machine: Machine, rows: list[Row]) -> None:
        self.run, self.summarizer, self.machine, self.rows = run, summarizer, machine, rows
        self.scored = scored_rows(rows, summarizer.learned, split := run.settings["split"])
        self.key = [models.fingerprint(summarizer), corpus.fingerprint(rows), our_code()]
        self.key += [split, machine.precision]

    def decode(self, changes: Flags) -> dict[str, Any]:
        documents, firsts = [row.document for row in self.rows], dict[str, str]()
        summaries = summarize(self.summarizer, documents, self.machine, **changes)
        lines, scored = [], set(self.scored)
        for row, summary in zip(self.rows, summaries, strict=True):
            first = firsts.setdefault(mark(row.document), row.id)
            is_left_out = bool(row.references) and row not in scored
            lines.append(predictions.as_line(row, summary, first, is_left_out))
        found = [x for x in map(predictions.from_line, lines) if x.is_scored]
        metrics = rouge([x.text for x in found], [x.references for x in found], sys.stderr.isatty())
        learned = [x for x in self.rows if is_learned(x.document, self.summarizer.learned)]
        if count := sum(bool(row.references) for row in learned):
            fate = "scored" if self.run.settings["split"] == "train" else "left_out"
            metrics |= {"rows": len(found), f"learned_rows_{fate}": count}
        return {"lines": lines, "metrics": metrics}

    def decoded(self, **changes: Any) -> dict[str, Any]:
        search = replace(self.summarizer.search, **changes)
        key = [*self.key, search, corpus.fingerprint(self.scored)]
        return self.run.measured("summaries", key, lambda: self.decode(changes))

    def publish(self) -> Results:
        """The results, which become the run's predictions.jsonl and metrics.json."""
        run, key = self.run, digest([repr([*self.key, self.summarizer.search])])
        found = self.decoded()
        if run.record.get("published") == key and run.metrics.exists():
            note(f"{run.folder} is finished. These are its results.")
        else:
            lines = "".join(json.dumps(line) + "\n" for line in found["lines"]).encode()
            files = {"predictions.jsonl": lines, "metrics.json": as_json(found["metrics"])}
            with run.claimed():
                if "published" not in run.record and run.metrics.exists():  # it is of format 1
                    earlier = {name: (run.folder / name).read_bytes() for name in files}
                    write_files(run.folder / "measures", earlier)
                run.update_record(published=None)
                write_files(run.folder, files)
                run.update_record(published=key, decoded=corpus.fingerprint(self.rows))
        return list(map(predictions.from_line, found["lines"])), found["metrics"]


def of_model(typed: Flags, as_in_training: bool = False) -> Evaluation:
    """One file is decoded whole, unless it is to be cut `as_in_training`."""
    options, _ = options_of(typed)
    models.configuration(options.model)  # a wrong name is found before the data is downloaded
    wanted = (
        corpus.SPLITS if as_in_training and Path(options.dataset).is_file() else [options.split]
    )
    rows = corpus.load(options.dataset, choose(Columns(), typed), wanted)[options.split]
    summarizer, machine, settings = for_search("evaluate", typed)
    run = Run(Path(options.out or "runs/-").expanduser(), "evaluate", settings, our_code())
    evaluation = Evaluation(run, summarizer, machine, rows[: options.limit])
    if not options.out:
        folder = folder_for(options.dataset, "evaluate", [*evaluation.key, summarizer.search])
        evaluation.run = Run(folder, "evaluate", settings, our_code())
    announce(settings)
    return evaluation


def for_search(command: str, typed: Flags) -> tuple[Summarizer, Machine, Flags]:
    """A search setting is what was typed, else the preset's, else the model's."""
    options, preset = options_of(typed)
    models.configuration(options.model)
    summarizer = models.load(options.model)
    own, preset = vars(summarizer.search), pick(SEARCH, preset)
    if lost := {x: own[x] for x in preset if x not in typed and preset[x] != own[x]}:
        notice(f"The preset replaces the model's own {' '.join(spelled(lost))}.")
    summarizer.search = replace(summarizer.search, **preset)
    summarizer.search = summarizer.chosen_search(typed, options.plain_search)
    machine = sizing.fit(typed, summarizer.model.config, summarizer.search)
    settings = vars(options) | vars(summarizer.search) | pick(READING, typed) | vars(machine)
    return summarizer, machine, pick(NAMES[command], settings)


def summarize(
    model: Summarizer, documents: list[str], machine: Machine, **search: Any
) -> list[str]:
    where = pick(["device", "precision", "decode_batch"], vars(machine))
    return model.summarize(documents, plain_search=True, **where, **search)  # for_search has asked


def documents_of(path: Path) -> dict[str, str]:
    """By id, those that a run has decoded. There are none if its data has since gone or changed."""
    with suppress(UserError, OSError, KeyError), suppress_notices():
        record = read_record(path if path.is_dir() else path.parent) or {}
        settings = record["settings"]
        wanted = corpus.SPLITS if record["command"] == "train" else [settings["split"]]
        splits = corpus.load(settings["dataset"], choose(Columns(), settings), wanted)
        rows = splits[settings["split"]][: settings["limit"]]
        if corpus.fingerprint(rows) == record["decoded"]:
            return {row.id: row.document for row in rows}
    return {}
