"""From a recipe's runs to its numbers."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from . import app, beam
from . import damage as damage_of
from .curves import read as read_curves
from .exposure import ACCURACIES, SIMILARITIES, measure
from .runner import Flags, Lab, Numbers
from .subject import Subject

BEAMS = [1, 2, 3, 5, 7, 10]
ALIKE = 0.75  # the similarity above which the paper counts two predictions as consistent
EDGES = np.linspace(-1, 1, 41)  # of the similarities' histograms
# For each row and seed: the run that trained a model, and the run that decoded with it.
Scored = dict[str, list[tuple[app.runs.folder.Run, app.runs.folder.Run]]]


def predictions(run: app.runs.folder.Run) -> list[app.files.readers.Prediction]:
    return run.results()[0]


def mean_scores(runs: list[app.runs.folder.Run]) -> dict[str, float]:
    metrics = [run.results()[1] for run in runs]
    return {name: fmean(run[name] for run in metrics) for name in metrics[0]}


def rouge(lab: Lab) -> Numbers:
    return compared(own_scores(lab), lab.baselines)


def damage(lab: Lab) -> Numbers:
    return damaged(lab, own_scores(lab), lab.baselines)


def own_scores(lab: Lab) -> Scored:
    return {label: [(run, run) for run in runs] for label, runs in lab.runs.items()}


def compared(scored: Scored, baselines: dict[str, str], by_article: bool = False) -> Numbers:
    """Each row's ROUGE, and its difference from its baseline."""

    def facts(training: app.runs.folder.Run, decoding: app.runs.folder.Run) -> Numbers:
        is_last = Path(decoding.settings["model"]) == training.folder / "last"
        weights = training.read_log()[-1] if is_last else training.best()
        return {
            **{name: training.settings[name] for name in ("seed", "lr")},
            **{name: weights[name] for name in ("step", "validation_loss")},
            **decoding.results()[1],
            "words": fmean(len(row.prediction.split()) for row in predictions(decoding)),
            **{key: training.record[key] for key in ("seconds", "hardware", "fingerprints")},
        }

    by_row = {
        label: np.stack(
            [app.scoring.comparison.paired_scores(predictions(run)) for _, run in scored[label]]
        )
        for label in dict.fromkeys([*baselines.values(), *baselines])
    }
    numbers: Numbers = {"rows": {}, "differences": {}}
    for label, seeds in scored.items():
        mean = mean_scores([decoding for _, decoding in seeds])
        numbers["rows"][label] = {"mean": mean, "runs": [facts(*seed) for seed in seeds]}
    for label, baseline in baselines.items():
        found = app.scoring.comparison.intervals(by_row[label] - by_row[baseline])
        entry = {"baseline": baseline, "seeds": len(scored[label]), "intervals": found}
        numbers["differences"][label] = entry
    if by_article:  # by id, and with no text
        rows = app.scoring.comparison.by_id(predictions(scored[label][0][1]))
        numbers["articles"] = [
            {"id": id} | {label: found[:, n].round(3).tolist() for label, found in by_row.items()}
            for n, id in enumerate(row.id for row in rows if app.scoring.comparison.references(row))
        ]
    return numbers


def damaged(
    lab: Lab, scored: Scored, baselines: dict[str, str], limit: int | None = None
) -> Numbers:
    """Each row's accuracy after damaged prefixes, and its difference from its baseline."""

    def percentages(run: app.runs.folder.Run) -> np.ndarray:
        name = str(run.folder) if run.command == "train" else run.settings["model"]
        return damage_of.percentages(
            Subject(lab, name).measured("damage", damage_of.measure, limit)
        )

    found = {label: np.stack([percentages(run) for _, run in x]) for label, x in scored.items()}
    numbers = {label: {"seeds": x.mean(1).round(3).tolist()} for label, x in found.items()}
    for label, baseline in baselines.items():
        bounds = app.scoring.comparison.bounds(found[label] - found[baseline]).T.round(3).tolist()
        numbers[label] |= {"baseline": baseline, "bounds": bounds}
    return {"damage": numbers, "conditions": damage_of.LABELS}


def curves(lab: Lab) -> Numbers:
    """Those of each row's first seed."""
    return {"curves": {label: read_curves(runs[0].folder) for label, runs in lab.runs.items()}}


def samples(lab: Lab) -> Numbers:
    """The first rows, as the first seed of each method summarizes them."""
    written = {label: predictions(runs[0]) for label, runs in lab.runs.items()}
    return {
        "samples": [
            {"document": row.document[:4000].decode(errors="ignore")}
            | {"reference": row.summary.decode()}
            | {label: found[number].prediction for label, found in written.items()}
            for number, row in enumerate(lab.rows()[:3])
        ]
    }


def beams(lab: Lab) -> Numbers:
    rows = lab.rows()

    def at(size: int, runs: list[app.runs.folder.Run]) -> dict[str, float]:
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
    for label, name in lab.models.items():
        tried: list[Numbers] = []
        for flags in length_grid(Subject(lab, name).summarizer):
            metrics = mean_scores([lab.evaluate(name, rows, split="validation", **flags)])
            mean = fmean(metrics[score] for score in ("rouge1", "rouge2", "rougeLsum"))
            tried.append({"flags": flags, "scores": metrics, "mean": mean})
        found[label] = sorted(tried, key=lambda trial: -trial["mean"])
    return {"lengths": found}


def exposure(lab: Lab) -> Numbers:
    """Figures 3 and 4. Each model is compared with the first, by a bootstrap over documents."""
    found, first = {}, None
    for label, name in lab.models.items():
        rows = Subject(lab, name).measured("exposure", measure)
        right, alike = zip(*(np.hsplit(row, [len(ACCURACIES)]) for row in rows), strict=True)
        # For each document: its four metrics, and the shares of its predictions that are alike.
        means = 100 * np.hstack([[x.mean(0) for x in rows], [(x > ALIKE).mean(0) for x in alike]])
        found[label] = {"means": means.mean(0).tolist(), **by_step(right), **histograms(alike)}
        if first is None:
            first = means
        elif len(rows) >= app.scoring.comparison.FEW_ROWS:
            found[label]["bounds"] = app.scoring.comparison.bounds((means - first)[None]).T.tolist()
    return {"exposure": found}


def by_step(right: Sequence[np.ndarray]) -> Numbers:
    """Accuracy at each step that a tenth of the references reach."""
    steps = [np.array([x[i] for x in right if len(x) > i]) for i in range(max(map(len, right)))]
    accuracy = [100 * step.mean(0) for step in steps if 10 * len(step) >= len(right)]
    return dict(zip(ACCURACIES, np.array(accuracy).round(2).T.tolist(), strict=True))


def histograms(alike: Sequence[np.ndarray]) -> Numbers:
    counts = [np.histogram(x, EDGES)[0].tolist() for x in np.concatenate(alike).clip(-1, 1).T]
    return dict(zip(SIMILARITIES, counts, strict=True))
