"""The measurements of one run. Test rows are sorted by id, so that those of all runs line up."""

import json
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import cast

import numpy as np

import rteafor
from rteafor.extras import comparison, corpus
from rteafor.extras.tables.predictions import from_line
from rteafor.support.fingerprint import code_fingerprint
from rteafor.support.leakage import document_hash
from rteafor.support.messages import UserError, reading
from rteafor.support.results import Result, summarize_and_score

from . import prefixes, webnlg, wrong_word
from .results import (
    Curves,
    LengthTrial,
    RunExposure,
    RunFacts,
    RunNumbers,
    RunOmissions,
    RunScores,
    RunWrongWord,
    Scores,
    Table,
)

VERSION = 2  # raise it when a measure's meaning changes, so that lab.py drops its saved numbers
EDGES = np.linspace(-1, 1, 41)  # of the similarities' histograms
CURVES = {
    "nll": "NLL in training\n(the loss, if a method logs no NLL)",
    "kl": "KL in training",
    "validation_loss": "Validation loss",
}
MOST_POINTS = 100  # of a curve


def searched(result: Result, **changes: object) -> Result:
    """The finished result of the same model and rows, with some settings of the search changed."""
    search = result.summarizer.chosen_search(changes, plain_search=True)
    other = copy(result)
    other.summarizer = replace(result.summarizer, search=search)
    summarize_and_score(other)
    return other


def predictions(result: Result, **search: object) -> comparison.Rows:
    rows = map(from_line, searched(result, **search).read()[0])
    return comparison.in_order([row for row in rows if row.is_scored])


def scores(result: Result) -> RunScores:
    run = result.run
    rows = predictions(result)
    _, metrics = searched(result).read()
    float_formats = sorted({machine["precision"] for machine in run.record["trained_with"]})
    run_info = {
        "seed": run.settings["seed"],
        "precision": " and ".join(float_formats),
        **run.record["best"],
        "updates": run.record.get("updates") or run.settings["steps"],
        "seconds": run.record["seconds"],
        "hardware": run.record["hardware"],
        "fingerprints": run.record["fingerprints"],
        **metrics,
        "words": fmean(len(row.text.split()) for row in rows),
    }
    by_row = comparison.by_row(rows).round(4).tolist()
    return RunScores(metrics=metrics, facts=cast(RunFacts, run_info), by_row=by_row)


def greedy(result: Result) -> Table:
    """ROUGE with one beam: (test rows, scores)."""
    return comparison.by_row(predictions(result, beam_size=1)).round(4).tolist()


def probe(result: Result) -> prefixes.Probe:
    summarizer = result.summarizer
    pairs = [(row.document, row.summary) for row in comparison.in_order(result.scored)]
    max_len = result.run.settings["max_target_len"]
    return prefixes.Probe(summarizer, pairs, max_len, result.run.machine)


def damage(result: Result) -> Table:
    """The accuracy after damaged prefixes: (test rows, prefixes.CONDITIONS)."""
    return probe(result).damage().round(1).tolist()


def after_wrong_word(result: Result) -> RunWrongWord:
    pairs = [(row.document, row.summary) for row in comparison.in_order(result.scored)]
    mistakes = wrong_word.mistakes(pairs)
    by_row = wrong_word.scores(result.summarizer, pairs, mistakes, result.run.machine)
    return RunWrongWord(rows=[one.row for one in mistakes], by_row=by_row.round(2).tolist())


def exposure(result: Result) -> RunExposure:
    """Compare what the model predicts after the true prefix and after its own (Figures 3 and 4)."""
    # Each test row gives a (T, 4) array. For each position, its columns are:
    #   0  whether the token is right after the true prefix    2  the cosine of the distributions
    #   1  whether it is right after the model's own prefix    3  that of the decoder's outputs
    rows = probe(result).exposure()
    counts: list[float] = []
    after_true = []
    after_own = []
    for position in range(max(map(len, rows))):
        reaching = np.array([row[position] for row in rows if len(row) > position])
        if len(reaching) >= len(rows) / 10:  # fewer rows would give a noisy mean
            percent = (100 * reaching.mean(0)).round(2).tolist()
            counts.append(len(reaching))
            after_true.append(percent[0])
            after_own.append(percent[1])

    tokens = np.vstack(rows).clip(-1, 1)  # (all positions of all rows, 4)
    distribution_counts, _ = np.histogram(tokens[:, 2], EDGES)
    output_counts, _ = np.histogram(tokens[:, 3], EDGES)
    by_row = prefixes.weighted_percent(rows)
    return RunExposure(
        reaching=counts,
        true=after_true,
        own=after_own,
        distributions=distribution_counts.tolist(),
        outputs=output_counts.tolist(),
        by_row=by_row.round(1).tolist(),
    )


def curves(run_or_log: Path) -> Curves:
    path = run_or_log if run_or_log.is_file() else run_or_log / "log.jsonl"
    log = path.read_bytes() if path.exists() else b""
    if b"\n" not in log:
        raise UserError(f"{run_or_log} has no log.jsonl with an update. Name a training run.")
    found = {}
    with reading(path):
        *whole_lines, _ = log.split(b"\n")  # a run that is going may have written half a line
        lines = list(map(json.loads, whole_lines))
        for line in lines:
            line.setdefault("nll", line["loss"])
        for name in CURVES:
            logged = [line for line in lines if line.get(name) is not None]
            steps = [line["step"] for line in logged]
            values = [line[name] for line in logged]
            found[name] = [smoothed(steps), smoothed(values)]
    return found


def smoothed(values: list[float]) -> list[float]:
    """At most MOST_POINTS values, each the mean of its stretch."""
    size = ceil(len(values) / MOST_POINTS) or 1
    return [round(fmean(values[start : start + size]), 4) for start in range(0, len(values), size)]


def lengths(result: Result) -> list[LengthTrial]:
    """Try length settings near the current ones. The best by ROUGE-1, -2 and -Lsum come first."""
    search = result.summarizer.search
    longest = search.max_len
    positions = result.summarizer.model.config.max_positions
    # The current ones come first, so that they win a tie.
    minima = [search.min_len, 0, longest // 4, longest // 2]
    maxima = [longest, max(2, 3 * longest // 4), min(5 * longest // 4, positions)]
    penalties = [search.length_penalty, 0.6, 1.0, 2.0]

    trials = []
    for min_len, max_len, penalty in dict.fromkeys(product(minima, maxima, penalties)):
        if min_len <= max_len:
            flags = {"min_len": min_len, "max_len": max_len, "length_penalty": penalty}
            _, metrics = searched(result, **flags).read()
            mean = fmean(metrics[score] for score in ("rouge1", "rouge2", "rougeLsum"))
            trials.append(LengthTrial(flags=flags, scores=metrics, mean=mean))
    return sorted(trials, key=lambda trial: -trial["mean"])


def beams(result: Result, sizes: list[int]) -> dict[str, Scores]:
    return {str(size): searched(result, beam_size=size).read()[1] for size in sizes}


def facts(result: Result) -> RunOmissions:
    """In the data set WebNLG, a document is a list of facts, such as "york | country | england".

    For each row we count its facts, and the % of the entities in them that the summary omits.
    """
    rows = comparison.in_order(result.scored)
    by_row = []
    of_references = []
    for row, prediction in zip(rows, predictions(result), strict=True):
        by_row.append([round(webnlg.left_out(row.document, prediction.text), 1)])
        of_references.append(fmean(webnlg.left_out(row.document, x) for x in row.references))
    counts = [len(webnlg.facts(row.document)) for row in rows]
    return RunOmissions(counts=counts, by_row=by_row, references=fmean(of_references))


# A new measure is a function here, a way to join its seeds in seeds.py, and a table in report.py.
MEASURES: dict[str, Callable[[Result], object]] = {
    "scores": scores,
    "greedy": greedy,
    "damage": damage,
    "wrong_word": after_wrong_word,
    "exposure": exposure,
    "curves": lambda result: curves(result.run.folder),
    "beams": partial(beams, sizes=[1, 2, 3, 5, 7, 10]),  # for the paper's Figure 5
    "widths": partial(beams, sizes=[1, 4, 20]),  # for the study on WebNLG
    "facts": facts,
    "lengths": lengths,
}


def code() -> str:
    """The fingerprint of the code that takes the measures, so that an edited one is taken again."""
    return code_fingerprint(rteafor.THIS_FILE, Path(__file__).resolve())


def measured(result: Result, kinds: list[str]) -> RunNumbers:
    numbers = {kind: MEASURES[kind](result) for kind in kinds}
    rows = comparison.in_order(result.scored)
    # Rows that share an id or a document are not independent, so intervals take them as one group.
    identifiers = [[("id", row.id), ("text", document_hash(row.document))] for row in rows]
    return cast(RunNumbers, numbers | {"documents": corpus.groups(identifiers)})
