"""Decoding and scoring. The results are kept in the run's measures/, and are never printed here."""

import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypedDict

from ... import Summarizer
from ...beam import Search
from ...support.devices import Machine
from ...support.hub import locate
from ...support.leakage import document_hash, is_learned
from ...support.messages import UserError, notice
from ...support.scores import check_references, mean_rouge
from ...support.settings import SEARCH, choose, omit, pick
from ...support.sizing import choose_machine
from ...support.stored import Json
from ...support.unfinished import Unfinished, unfinished_run
from ..files import corpus, predictions
from ..files.columns import Columns
from ..files.rows import Row
from ..options import NAMES, READING, Flags, announce, options_of, spelled
from . import models
from .code import our_code
from .folder import FORMAT_VERSION, Run, first_format, folder_for
from .journal import Journal


class Decoded(TypedDict):
    lines: list[Json]  # those of predictions.jsonl
    metrics: dict[str, float]


def scored_rows(rows: list[Row], learned: set[str], split: str) -> list[Row]:
    """Those that have a reference, less those that the model learned, unless they are asked for."""
    check_references([row.references for row in rows])
    rows = [row for row in rows if row.references]
    if not rows:
        notice("No row to be decoded has a summary, so there will be no ROUGE.")
        return []
    new = [row for row in rows if not is_learned(row.document, row.references, learned)]
    if not new and split != "train":
        remedy = "Score it on others, or type --split train to score it on these all the same."
        raise UserError(f"The model has learned all {len(rows)} of these rows. {remedy}")
    if count := len(rows) - len(new):
        fate = "are scored all the same" if split == "train" else "are not scored"
        notice(f"The model has learned {count} of {len(rows)} rows, which {fate}.")
    return rows if split == "train" else new


class Evaluation:
    """A model, some rows, and the run in whose folder their measurements live."""

    def __init__(
        self,
        run: Run,
        summarizer: Summarizer,
        machine: Machine,
        rows: list[Row],
        unfinished: Unfinished | None = None,  # if the model is that of an unfinished run
        model_fingerprint: str | None = None,  # if it has been taken already
    ) -> None:
        self.run = run
        self.summarizer = summarizer
        self.machine = machine
        self.rows = rows
        self.unfinished = unfinished
        self.split = run.settings["split"]
        self.scored = scored_rows(rows, summarizer.learned, self.split)
        self.model_fingerprint = model_fingerprint or models.fingerprint(summarizer)

    def key(self, search: Search) -> list[object]:
        """All that a result rests on."""
        rows = [self.split, corpus.fingerprint(self.rows), corpus.fingerprint(self.scored)]
        return [self.model_fingerprint, *rows, search, self.machine.search_precision, our_code()]

    def decoded(self, **changes: object) -> Decoded:
        """With the model's search, or with some of its settings changed."""
        search = self.summarizer.chosen_search(changes, plain_search=True)
        key = self.key(search)
        journal = Journal(self.run.measure_path("summaries", key).with_suffix(".unfinished"))
        decoded = self.run.cached("summaries", key, partial(self.decode, search, journal))
        if journal.path.exists():
            journal.path.unlink(missing_ok=True)
        return decoded

    def decode(self, search: Search, journal: Journal) -> Decoded:
        documents = [row.document for row in self.rows]
        pools = self.summarizer.search_texts(documents, search, self.machine, journal=journal)
        summaries = [self.summarizer.text(pool[0]) for pool in pools]
        lines = self.lines_of(summaries)
        return {"lines": lines, "metrics": self.metrics_of(lines)}

    def lines_of(self, summaries: list[str]) -> list[Json]:
        scored = set(self.scored)
        first_ids: dict[str, str] = {}  # of each document, by its hash
        lines = []
        for row, summary in zip(self.rows, summaries, strict=True):
            first_id = first_ids.setdefault(document_hash(row.document), row.id)
            is_left_out = bool(row.references) and row not in scored
            lines.append(predictions.as_line(row, summary, first_id, is_left_out))
        return lines

    def metrics_of(self, lines: list[Json]) -> dict[str, float]:
        scored = [row for row in map(predictions.from_line, lines) if row.is_scored]
        summaries = [row.text for row in scored]
        references = [row.references for row in scored]
        metrics = mean_rouge(summaries, references, progress=sys.stderr.isatty())

        hashes = self.summarizer.learned
        with_references = [row for row in self.rows if row.references]
        learned = sum(is_learned(row.document, row.references, hashes) for row in with_references)
        if learned:
            fate = "scored" if self.split == "train" else "left_out"
            metrics["rows"] = len(scored)
            metrics[f"learned_rows_{fate}"] = learned
        return metrics


# ---- A model that was trained before. ------------------------------------------------------------


@dataclass
class Searcher:
    """A model that is ready to search as a command asks."""

    summarizer: Summarizer
    machine: Machine
    settings: Flags  # all those of the command, as they are in force


def load_searcher(command: str, typed: Flags) -> Searcher:
    """A search setting is what was typed, else the preset's, else the model's."""
    options, preset = options_of(typed)
    models.configuration(options.model)
    summarizer = models.load(options.model)
    own = vars(summarizer.search)
    preset = pick(SEARCH, preset)
    untyped = omit(typed, preset)
    if replaced := {name: own[name] for name, value in untyped.items() if value != own[name]}:
        notice(f"The preset replaces the model's own {' '.join(spelled(replaced))}.")
    summarizer.search = replace(summarizer.search, **preset)
    summarizer.search = summarizer.chosen_search(typed, options.plain_search)

    machine = choose_machine(summarizer.model.config, summarizer.search, typed)
    settings = vars(options) | vars(summarizer.search) | pick(READING, typed) | vars(machine)
    settings["precision"] = machine.search_precision
    return Searcher(summarizer, machine, pick(NAMES[command], settings))


def of_model(typed: Flags, as_in_training: bool = False) -> Evaluation:
    """One file is decoded whole, unless it is to be cut into splits `as_in_training`."""
    options, _ = options_of(typed)
    models.configuration(options.model)  # a wrong name is found before the data is downloaded
    is_cut = as_in_training and Path(options.dataset).is_file()
    wanted = corpus.SPLITS if is_cut else [options.split]
    columns = choose(Columns(shows_guess=True), typed)
    split = corpus.load_splits(options.dataset, columns, wanted)[options.split]

    searcher = load_searcher("evaluate", typed)
    summarizer, machine = searcher.summarizer, searcher.machine
    unfinished = unfinished_run(locate(options.model, weights=False))
    model = models.fingerprint(summarizer)
    fingerprints = {"model": model, "data": corpus.fingerprint(split)}
    if options.out:
        folder = Path(options.out).expanduser()
    else:
        how = [options.split, options.limit, summarizer.search, machine.search_precision]
        key = [fingerprints, unfinished, how, our_code()]
        folder = folder_for(options.dataset, "evaluate", key)

    run = Run(folder, "evaluate", searcher.settings, our_code(), fingerprints)
    check_same_inputs(run)
    evaluation = Evaluation(run, summarizer, machine, split[: options.limit], unfinished, model)
    announce(searcher.settings)
    return evaluation


def check_same_inputs(run: Run) -> None:
    """Refuse a folder that holds the results of another model or of other data."""
    before = run.record["fingerprints"]
    now = run.fingerprints
    if first_format(run.record) < FORMAT_VERSION:  # it has only their names
        before = run.record["settings"]
        now = pick(["model", "dataset"], run.settings)
    if changed := [name for name in now if before.get(name) != now[name]]:
        problem = f"{run.folder} holds other results: the {' and the '.join(changed)} differed"
        raise UserError(f"{problem}. Name a new folder with --out.")
