"""From a recipe's runs to its numbers. Each run is measured alone, then the seeds are joined."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from . import app, beam
from . import damage as damage_of
from .curves import read as read_curves
from .exposure import ACCURACIES, SIMILARITIES, measure
from .runner import Flags, Lab, Numbers, Pair, Run
from .subject import Subject

BEAMS = [1, 2, 3, 5, 7, 10]
ALIKE = 0.75  # the similarity above which the paper counts two predictions as consistent
EDGES = np.linspace(-1, 1, 41)  # of the similarities' histograms
comparison = app.scoring.comparison
Found = dict[str, list[Any]]  # for each row, what was measured of each seed's run


def predictions(run: Run) -> list[app.files.readers.Prediction]:
    return run.results()[0]


def mean_scores(runs: list[Run]) -> dict[str, float]:
    metrics = [run.results()[1] for run in runs]
    return {name: fmean(run[name] for run in metrics) for name in metrics[0]}


# ---- One run. ------------------------------------------------------------------------------------


def scores_of(training: Run, decoding: Run, digits: int | None = None) -> Numbers:
    """Of the weights that `training` made, as `decoding` searched with them."""
    is_last = Path(decoding.settings["model"]) == training.folder / "last"
    weights = training.read_log()[-1] if is_last else training.best()
    rows, metrics = decoding.results()
    facts = {name: training.settings[name] for name in ("seed", "lr", "precision")}
    facts |= {name: weights[name] for name in ("step", "validation_loss")} | metrics
    facts["words"] = fmean(len(row.prediction.split()) for row in rows)
    facts |= {key: training.record[key] for key in ("seconds", "hardware", "fingerprints")}
    by_row = comparison.paired_scores(rows)
    by_row = by_row if digits is None else by_row.round(digits)
    return {"metrics": metrics, "facts": facts, "by_row": by_row.tolist()}


def damage_in(lab: Lab, model: str, limit: int | None = None) -> Any:
    measured = Subject(lab, model).measured("damage", damage_of.measure, limit)
    return damage_of.percentages(measured).round(1).tolist()


def exposure_in(lab: Lab, model: str) -> Numbers:
    rows = Subject(lab, model).measured("exposure", measure)
    right, alike = zip(*(np.hsplit(row, [len(ACCURACIES)]) for row in rows), strict=True)
    by_row = (100 * np.array([row.mean(0) for row in rows])).round(1).tolist()
    return {"by_row": by_row, **by_step(right), **histograms(alike)}


def by_step(right: Sequence[np.ndarray]) -> Numbers:
    """Accuracy at each step that a tenth of the references reach."""
    steps = [np.array([x[i] for x in right if len(x) > i]) for i in range(max(map(len, right)))]
    accuracy = [100 * step.mean(0) for step in steps if 10 * len(step) >= len(right)]
    return dict(zip(ACCURACIES, np.array(accuracy).round(2).T.tolist(), strict=True))


def histograms(alike: Sequence[np.ndarray]) -> Numbers:
    counts = [np.histogram(x, EDGES)[0].tolist() for x in np.concatenate(alike).clip(-1, 1).T]
    return dict(zip(SIMILARITIES, counts, strict=True))


OF_A_MODEL: dict[str, Callable[[Lab, str], Any]] = {
    "damage": damage_in,
    "exposure": exposure_in,
    "curves": lambda _, model: read_curves(Path(model)),
}


def each(lab: Lab, kind: str) -> Found:
    if lab.kept:
        return {label: [one[kind] for one in seeds] for label, seeds in lab.kept.items()}
    if kind == "scores":
        return {label: [scores_of(run, run) for run in runs] for label, runs in lab.runs.items()}
    return {label: [OF_A_MODEL[kind](lab, x) for x in names] for label, names in lab.models.items()}


# ---- All the seeds of all the rows. --------------------------------------------------------------


def rouge(lab: Lab) -> Numbers:
    return compared(each(lab, "scores"), lab.pairs)


def compared(found: Found, pairs: list[Pair]) -> Numbers:
    """Each row's ROUGE, and its difference from its baselines."""
    rows, differences = {}, dict[str, Numbers]()
    for label, seeds in found.items():
        mean = {name: fmean(one["metrics"][name] for one in seeds) for name in seeds[0]["metrics"]}
        rows[label] = {"mean": mean, "runs": [one["facts"] for one in seeds]}
    for label, baseline in pairs:
        ours, theirs = (np.array([one["by_row"] for one in found[x]]) for x in (label, baseline))
        entry = {"row": label, "baseline": baseline, "seeds": len(ours)}
        key = f"{label} minus {baseline}" if label in differences else label
        differences[key] = entry | {"intervals": comparison.intervals(ours - theirs)}
    return {"rows": rows, "differences": differences}


def against(by_row: Found, label: str, pairs: list[Pair]) -> Numbers:
    """For each of a row's baselines, the bounds of their differences."""
    gaps = {other: np.subtract(by_row[row], by_row[other]) for row, other in pairs if row == label}
    return {other: comparison.bounds(x).T.round(3).tolist() for other, x in gaps.items()}


def damage(lab: Lab) -> Numbers:
    return damaged(each(lab, "damage"), lab.pairs)


def damaged(found: Found, pairs: list[Pair]) -> Numbers:
    """Each row's accuracy after damaged prefixes."""
    numbers = {
        label: {"seeds": np.mean(x, 1).round(3).tolist(), "against": against(found, label, pairs)}
        for label, x in found.items()
    }
    return {"damage": numbers, "conditions": damage_of.LABELS}


def exposure(lab: Lab) -> Numbers:
    """Figures 3 and 4. Where a recipe has no baselines, each model is compared with the first."""
    found, numbers = each(lab, "exposure"), {}
    by_row = {label: [one["by_row"] for one in seeds] for label, seeds in found.items()}
    first, *others = found
    pairs = lab.pairs or [(label, first) for label in others]
    pairs = pairs if len(by_row[first][0]) >= comparison.FEW_ROWS else []
    for label, seeds in found.items():
        row = {"seeds": len(seeds), "means": np.mean(by_row[label], (0, 1)).tolist()}
        row |= {key: averaged([one[key] for one in seeds]) for key in ACCURACIES + SIMILARITIES}
        numbers[label] = row | {"against": against(by_row, label, pairs)}
    return {"exposure": numbers}


def averaged(curves: list[Any]) -> Any:
    """As far as all of them reach."""
    shortest = min(np.shape(curve)[-1] for curve in curves)
    return np.mean([np.array(curve)[..., :shortest] for curve in curves], 0).round(4).tolist()


def curves(lab: Lab) -> Numbers:
    def joined(seeds: list[Numbers]) -> Numbers:
        return {name: averaged([one[name] for one in seeds]) for name in seeds[0]}

    return {"curves": {label: joined(seeds) for label, seeds in each(lab, "curves").items()}}


def samples(lab: Lab) -> Numbers:
    """The rows, under any seed, where the first two systems that are compared differ most."""
    texts = {row.id: row.document[:4000].decode(errors="ignore") for row in lab.rows()}
    systems, documents = [], {}
    for label in lab.pairs[0] if lab.pairs else ():
        rows = []
        for run in lab.runs[label]:
            for row in predictions(run):
                rows.append(row._replace(id=f"{row.id}, with seed {run.settings['seed']}"))
                documents[rows[-1].id] = texts[row.id]
        systems.append((label, rows, comparison.paired_scores(rows)))
    return {"samples": list(comparison.farthest_apart(systems, documents)) if systems else []}


def beams(lab: Lab) -> Numbers:
    rows = lab.rows()

    def at(size: int, runs: list[Run]) -> dict[str, float]:
        return mean_scores([lab.evaluate(str(run.folder), rows, beam_size=size) for run in runs])

    return {
        "beams": {
            label: {str(size): at(size, runs) for size in BEAMS} for label, runs in lab.runs.items()
        }
    }


def length_grid(summarizer: beam.Summarizer) -> list[Flags]:
    """Around the settings in force, which come first so that they win a tie."""
    search, room = summarizer.search, summarizer.model.config.max_positions
    longest = search.max_len
    minima = search.min_len, 0, longest // 4, longest // 2
    maxima = longest, max(2, 3 * longest // 4), min(5 * longest // 4, room)
    penalties = search.length_penalty, 0.6, 1.0, 2.0
    return [
        {"min_len": low, "max_len": high, "length_penalty": penalty}
        for low, high, penalty in dict.fromkeys(product(minima, maxima, penalties))
        if low <= high
    ]


def lengths(lab: Lab) -> Numbers:
    """Each model's scores under each setting, best first by the mean of ROUGE-1, -2 and -Lsum."""
    rows, found = lab.rows(split="validation"), {}
    for label, [name] in lab.models.items():
        tried: list[Numbers] = []
        for flags in length_grid(Subject(lab, name).summarizer):
            metrics = mean_scores([lab.evaluate(name, rows, split="validation", **flags)])
            mean = fmean(metrics[score] for score in ("rouge1", "rouge2", "rougeLsum"))
            tried.append({"flags": flags, "scores": metrics, "mean": mean})
        found[label] = sorted(tried, key=lambda trial: -trial["mean"])
    return {"lengths": found}
