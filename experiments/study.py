"""A study on few rows: a search for the learning rate, and scores for two sets of weights.

Its training runs never decode a test row, so nothing is chosen by a test score.
"""

from . import app
from .measures import compared, damage_in, damaged, scores_of
from .runner import Flags, Lab, Numbers

RATES = [3e-5, 1e-4]
DAMAGED_ROWS = 400  # over ten thousand tokens


def candidates(flags: Flags) -> list[Flags]:
    """A run's flags, at each rate that might be chosen for it."""
    rates = [flags["lr"]] if "lr" in flags else RATES
    return [
        flags | {"lr": lr, "keep_last": True, "split": "validation", "limit": 2} for lr in rates
    ]


def lowest_loss(run: app.runs.folder.Run) -> float:
    return run.best()["validation_loss"]


def train(lab: Lab, plan: dict[str, list[Flags]]) -> Numbers:
    """Each method's first seed tries every rate. Its other seeds take the best of them."""
    tried = {}
    for label, (first, *others) in plan.items():
        runs = [lab.train_one(flags) for flags in candidates(first)]
        tried[label] = {str(run.settings["lr"]): lowest_loss(run) for run in runs}
        best = min(runs, key=lowest_loss)
        rate = {"lr": best.settings["lr"]}
        lab.runs[label] = [best, *(lab.train_one(*candidates(flags | rate)) for flags in others)]
        lab.models[label] = [str(run.folder) for run in lab.runs[label]]
    return {"rates": tried}


def best_and_last(lab: Lab) -> Numbers:
    rows, scores, accuracies, pairs = lab.rows(), {}, {}, []
    for weights, folder in {"best": "model", "last": "last"}.items():
        for label, runs in lab.runs.items():
            name, models = f"{label}, {weights}", {str(run.folder / folder): run for run in runs}
            scores[name] = [scores_of(run, lab.evaluate(x, rows)) for x, run in models.items()]
            accuracies[name] = [damage_in(lab, model, DAMAGED_ROWS) for model in models]
        pairs += [(f"{row}, {weights}", f"{other}, {weights}") for row, other in lab.pairs]

    ids = sorted(row.id for row in rows if any(map(str.strip, row.references)))
    articles: list[Numbers] = [{"id": id} for id in ids]  # and no text
    for name, seeds in scores.items():
        for n, article in enumerate(articles):
            article[name] = [[round(x, 3) for x in one["by_row"][n]] for one in seeds]
    return compared(scores, pairs) | damaged(accuracies, pairs) | {"articles": articles}
