"""The study's own steps: a search for the learning rate, and scores for two sets of weights.

Its training runs never decode a test row, so nothing is chosen by a test score.
"""

from . import app
from .measures import compared, damaged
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
    return {"rates": tried}


def best_and_last(lab: Lab) -> Numbers:
    rows, scored = lab.rows(), {}
    baselines: dict[str, str] = {}
    for weights, folder in {"best": "model", "last": "last"}.items():
        for label, runs in lab.runs.items():
            scored[f"{label}, {weights}"] = [
                (run, lab.evaluate(str(run.folder / folder), rows)) for run in runs
            ]
        baselines |= {f"{a}, {weights}": f"{b}, {weights}" for a, b in lab.baselines.items()}
    return compared(scored, baselines, by_article=True) | damaged(
        lab, scored, baselines, DAMAGED_ROWS
    )
