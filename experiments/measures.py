"""Each run is measured alone, and then the seeds of each row are joined."""

import json
from collections.abc import Callable
from functools import partial
from itertools import product
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rteafor.app.files import corpus
from rteafor.app.files.predictions import from_line
from rteafor.app.runs.code import fingerprint
from rteafor.app.runs.evaluating import Evaluation
from rteafor.app.scoring import comparison
from rteafor.support.leakage import mark
from rteafor.support.messages import UserError, reading

from . import prefixes, webnlg
from .prefixes import ACCURACIES, SIMILARITIES

VERSION = 1  # raise it when a measure comes to mean something else, or kept runs will not notice
CODE = fingerprint([Path(__file__), Path(prefixes.__file__), Path(webnlg.__file__)])
MOST_FACTS = 5  # rows with more are few, and count as having this many
EDGES = np.linspace(-1, 1, 41)  # of the similarities' histograms
CURVES = {"nll": "NLL in training", "kl": "KL in training", "validation_loss": "Validation loss"}
Numbers = dict[str, Any]  # what goes into results.json
Pair = tuple[str, str]  # the labels of a row, and of a baseline that it is compared with

# ---- One run. Its rows are in the order of their ids, as `score --against` has them. -------------


def predictions(of: Evaluation) -> comparison.Rows:
    found = map(from_line, of.decoded()["lines"])
    return comparison.in_order([row for row in found if row.is_scored])


def scores(of: Evaluation) -> Numbers:
    rows, metrics, run = predictions(of), of.decoded()["metrics"], of.run
    facts = {name: run.settings[name] for name in ("seed", "precision")} | run.record["best"]
    facts |= {name: run.record[name] for name in ("seconds", "hardware", "fingerprints")}
    facts |= metrics | {"words": fmean(len(row.text.split()) for row in rows)}
    return {"metrics": metrics, "facts": facts, "by_row": comparison.by_row(rows).round(4).tolist()}


def probe(of: Evaluation) -> prefixes.Probe:
    pairs = [(row.document, row.summary) for row in comparison.in_order(of.scored)]
    max_len = of.run.settings.get("max_target_len", of.summarizer.search.max_len)
    return prefixes.Probe(of.summarizer, pairs, max_len, of.machine)


def exposure(of: Evaluation) -> Numbers:
    """Figure 3's histograms, and Figure 4's accuracy at each step that a tenth of rows reach."""
    rows = probe(of).exposure()
    steps = [np.array([x[i] for x in rows if len(x) > i]) for i in range(max(map(len, rows)))]
    right = np.array([100 * step.mean(0)[:2] for step in steps if 10 * len(step) >= len(rows)])
    counts = [np.histogram(x, EDGES)[0].tolist() for x in np.vstack(rows)[:, 2:].clip(-1, 1).T]
    found = dict(zip(ACCURACIES + SIMILARITIES, right.round(2).T.tolist() + counts, strict=True))
    return found | {"by_row": (100 * np.array([x.mean(0) for x in rows], float)).round(1).tolist()}


def curves(folder: Path) -> Numbers:
    """For each figure, its steps and its values: at most 100, each the mean of its stretch."""
    path = folder if folder.is_file() else folder / "log.jsonl"
    if not path.exists() or b"\n" not in (log := path.read_bytes()):
        raise UserError(f"{folder} has no log.jsonl with an update in it. Name a training run.")
    with reading(path):
        lines, found = list(map(json.loads, log.split(b"\n")[:-1])), {}  # the last may be halved
        for name in CURVES:
            points = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
            size = ceil(len(points) / 100) or 1
            stretches = [points[start : start + size] for start in range(0, len(points), size)]
            found[name] = [[round(fmean(x[i] for x in s), 4) for s in stretches] for i in (0, 1)]
    return found


def lengths(of: Evaluation) -> list[Numbers]:
    """Settings around those in force, which win a tie, by the mean of ROUGE-1, -2 and -Lsum."""
    search, room, tried = of.summarizer.search, of.summarizer.model.config.max_positions, []
    minima = search.min_len, 0, search.max_len // 4, search.max_len // 2
    maxima = search.max_len, max(2, 3 * search.max_len // 4), min(5 * search.max_len // 4, room)
    penalties = search.length_penalty, 0.6, 1.0, 2.0
    for low, high, penalty in dict.fromkeys(product(minima, maxima, penalties)):
        if low <= high:
            flags = {"min_len": low, "max_len": high, "length_penalty": penalty}
            metrics = of.decoded(**flags)["metrics"]
            mean = fmean(metrics[score] for score in ("rouge1", "rouge2", "rougeLsum"))
            tried.append({"flags": flags, "scores": metrics, "mean": mean})
    return sorted(tried, key=lambda trial: -trial["mean"])


def beams(of: Evaluation, sizes: list[int]) -> Numbers:
    return {str(size): of.decoded(beam_size=size)["metrics"] for size in sizes}


def facts(of: Evaluation) -> Numbers:
    """For each row of WebNLG, how many facts it has, and the % of their names that are left out."""
    rows = comparison.in_order(of.scored)
    texts = zip(rows, predictions(of), strict=True)
    left_out = [[round(webnlg.left_out(row.document, x.text), 1)] for row, x in texts]
    usual = fmean(fmean(webnlg.left_out(row.document, x) for x in row.references) for row in rows)
    counts = [len(webnlg.facts(row.document)) for row in rows]
    return {"counts": counts, "by_row": left_out, "references": usual}


# A new measure is a function of an Evaluation here, and a table in report.py.
MEASURES: dict[str, Callable[[Evaluation], Any]] = {
    "scores": scores,
    "damage": lambda of: probe(of).damage().round(1).tolist(),
    "exposure": exposure,
    "curves": lambda of: curves(of.run.folder),
    "beams": partial(beams, sizes=[1, 2, 3, 5, 7, 10]),
    "widths": partial(beams, sizes=[1, 4, 20]),
    "facts": facts,
    "lengths": lengths,
}


def measured(of: Evaluation, kinds: list[str]) -> Numbers:
    key = [*of.key, of.summarizer.search, corpus.fingerprint(of.scored), CODE]
    found = {x: of.run.measured(x, key, partial(MEASURES[x], of)) for x in kinds}
    rows = comparison.in_order(of.scored)
    documents = corpus.groups([row.id for row in rows], [mark(row.document) for row in rows])
    return found | {"documents": documents}


# ---- All the seeds of all the rows. --------------------------------------------------------------


def averaged(seeds: list[Any]) -> Any:
    """Of numbers, of dicts of them, or of curves as far as all of them reach."""
    if isinstance(seeds[0], dict):
        return {name: averaged([one[name] for one in seeds]) for name in seeds[0]}
    if isinstance(seeds[0], list):
        return [averaged(list(values)) for values in zip(*seeds, strict=False)]
    return fmean(seeds)


def joined(runs: dict[str, list[Numbers]], kinds: list[str], pairs: list[Pair]) -> Numbers:
    def gaps(kind: str, pair: Pair) -> tuple[np.ndarray, list[int]]:
        found = [[run[kind] for run in runs[label]] for label in pair]
        ours, theirs = ([x if kind == "damage" else x["by_row"] for x in row] for row in found)
        return np.subtract(ours, theirs), runs[pair[0]][0]["documents"]

    def row_of(kind: str, label: str) -> Any:
        seeds = [run[kind] for run in runs[label]]
        if kind == "scores":
            mean = averaged([one["metrics"] for one in seeds])
            return {"mean": mean, "runs": [one["facts"] for one in seeds]}
        if kind not in ("damage", "exposure", "facts"):
            return seeds[0] if kind == "lengths" else averaged(seeds)
        against = {x[1]: comparison.bounds(*gaps(kind, x)) for x in pairs if x[0] == label}
        if kind == "damage":
            return {"seeds": np.mean(seeds, 1).round(3).tolist(), "against": against}
        row = averaged(seeds)
        row.pop("counts", None)
        return {"means": np.mean(row.pop("by_row"), 0).tolist(), "against": against, **row}

    def by_facts(pair: Pair) -> Numbers:
        found, documents = gaps("scores", pair)
        counts = np.minimum(runs[pair[0]][0]["facts"]["counts"], MOST_FACTS)
        groups = {str(n): np.flatnonzero(counts == n) for n in np.unique(counts)}
        return {
            n: comparison.intervals(found[:, rows], [documents[row] for row in rows])
            for n, rows in groups.items()
        }

    numbers: Numbers = {"differences": {}}
    for kind in kinds:
        numbers["rows" if kind == "scores" else kind] = {x: row_of(kind, x) for x in runs}
    for label, baseline in pairs if "scores" in kinds else ():
        entry = {"row": label, "baseline": baseline, "seeds": len(runs[label])}
        entry["intervals"] = comparison.intervals(*gaps("scores", (label, baseline)))
        entry |= {"by_facts": by_facts((label, baseline))} if "facts" in kinds else {}
        key = f"{label} minus {baseline}" if label in numbers["differences"] else label
        numbers["differences"][key] = entry
    return numbers
