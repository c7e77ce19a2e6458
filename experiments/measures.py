"""From a recipe's runs to its numbers."""

from collections.abc import Container, Sequence
from itertools import product
from statistics import fmean

import numpy as np

from app import commands, comparison, corpus, hardware, scores
from app.core import Transformer
from app.models import Summarizer
from app.readers import Prediction
from app.run import Run
from app.settings import Settings

from .exposure import ACCURACIES, SIMILARITIES, remembered
from .runner import Flags, Lab, Numbers

BEAMS = [1, 2, 3, 5, 7, 10]
ALIKE = 0.75  # the similarity above which the paper counts two predictions as consistent
EDGES = np.linspace(-1, 1, 41)  # of the similarities' histograms


def predictions(run: Run) -> list[Prediction]:
    return [Prediction(**row) for row in run.results()[0]]


def mean_scores(runs: list[Run]) -> dict[str, float]:
    metrics = [run.results()[1] for run in runs]
    return {name: fmean(run[name] for run in metrics) for name in scores.NAMES}


def rouge(lab: Lab) -> Numbers:
    """Each row's scores, and its difference from its baseline on the seeds that both have."""

    def facts(run: Run) -> Numbers:
        return {
            "seed": run.settings.seed,
            **run.results()[1],
            "validation_loss": run.record["best"]["validation_loss"],
            "words": fmean(len(row.prediction.split()) for row in predictions(run)),
            **{key: run.record[key] for key in ("seconds", "hardware", "fingerprints")},
        }

    compared = {*lab.baselines, *lab.baselines.values()}
    by_row = {
        label: np.stack([comparison.paired_scores(predictions(run)) for run in lab.runs[label]])
        for label in compared
    }
    differences = {}
    for label, baseline in lab.baselines.items():
        seeds = min(len(by_row[label]), len(by_row[baseline]))
        found = comparison.intervals(by_row[label][:seeds] - by_row[baseline][:seeds])
        differences[label] = {"baseline": baseline, "seeds": seeds, "intervals": found}
    rows = {
        label: {"mean": mean_scores(runs), "runs": list(map(facts, runs))}
        for label, runs in lab.runs.items()
    }
    return {"rows": rows, "differences": differences}


def articles(lab: Lab) -> Numbers:
    """Every run's scores on every article, by id and with no text."""
    rows = [row for row in lab.rows() if row.summary.strip()]
    lines: list[Numbers] = [{"id": row.id} for row in rows]
    for label, runs in lab.runs.items():
        for run in runs:
            _, summaries, references = zip(*predictions(run), strict=True)
            for line, found in zip(lines, scores.per_row(summaries, references), strict=True):
                line.setdefault(label, []).append(found.round(3).tolist())
    return {"articles": lines}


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

    def at(size: int, runs: list[Run]) -> dict[str, float]:
        return mean_scores([lab.evaluate(str(run.folder), rows, beam_size=size) for run in runs])

    return {
        "beams": {
            label: {str(size): at(size, runs) for size in BEAMS} for label, runs in lab.runs.items()
        }
    }


def load(flags: Flags) -> tuple[Summarizer, Settings]:
    return commands.for_search("evaluate", flags, hardware.choose_device(flags.get("device", "")))


def length_grid(settings: Settings, model: Transformer) -> list[Flags]:
    """Around the settings in force, which come first so that they win a tie."""
    longest = settings.max_len
    minima = settings.min_len, 0, longest // 4, longest // 2
    maxima = longest, max(2, 3 * longest // 4), min(5 * longest // 4, model.config.max_positions)
    penalties = settings.length_penalty, 0.6, 1.0, 2.0
    return [
        {"min_len": low, "max_len": high, "length_penalty": penalty}
        for low, high, penalty in dict.fromkeys(product(minima, maxima, penalties))
        if low <= high
    ]


def lengths(lab: Lab) -> Numbers:
    """Each model's scores under each setting, best first by the mean of ROUGE-1, -2 and -Lsum."""
    rows, found = lab.rows(split="validation"), {}
    for label, name in lab.models.items():
        (model, _, _), settings = load(lab.for_search(name))
        tried: list[Numbers] = []
        for flags in length_grid(settings, model):
            metrics = mean_scores([lab.evaluate(name, rows, split="validation", **flags)])
            mean = fmean(metrics[score] for score in ("rouge1", "rouge2", "rougeLsum"))
            tried.append({"flags": flags, "scores": metrics, "mean": mean})
        found[label] = sorted(tried, key=lambda trial: -trial["mean"])
    return {"lengths": found}


def exposure(lab: Lab, of: Container[str] | None = None) -> Numbers:
    """Figures 3 and 4. Each model is compared with the first, by a bootstrap over documents."""
    pairs = corpus.trainable(lab.rows(), lab.flags.get("split", Settings.split))
    length = {key: value for key, value in lab.flags.items() if key == "max_target_len"}
    found, first = {}, None
    for label, name in lab.models.items():
        if of is not None and label not in of:
            continue
        summarizer, settings = load(lab.for_search(name, **length))
        rows = remembered(summarizer, pairs, settings)
        right, alike = zip(*(np.hsplit(row, [len(ACCURACIES)]) for row in rows), strict=True)
        # For each document: its four metrics, and the shares of its predictions that are alike.
        means = 100 * np.hstack([[x.mean(0) for x in rows], [(x > ALIKE).mean(0) for x in alike]])
        found[label] = {"means": means.mean(0).tolist(), **by_step(right), **histograms(alike)}
        if first is None:
            first = means
        elif len(rows) >= comparison.FEW_ROWS:
            found[label]["bounds"] = comparison.bounds((means - first)[None]).T.tolist()
    return {"exposure": found}


def by_step(right: Sequence[np.ndarray]) -> Numbers:
    """Accuracy at each step that a tenth of the references reach."""
    steps = [np.array([x[i] for x in right if len(x) > i]) for i in range(max(map(len, right)))]
    accuracy = [100 * step.mean(0) for step in steps if 10 * len(step) >= len(right)]
    return dict(zip(ACCURACIES, np.array(accuracy).round(2).T.tolist(), strict=True))


def histograms(alike: Sequence[np.ndarray]) -> Numbers:
    counts = [np.histogram(x, EDGES)[0].tolist() for x in np.concatenate(alike).clip(-1, 1).T]
    return dict(zip(SIMILARITIES, counts, strict=True))
