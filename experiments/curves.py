"""python -m experiments curves RUN...: what training has logged so far, as a picture."""

import json
from math import ceil
from pathlib import Path
from statistics import fmean

from . import app
from .runner import Numbers

FIGURES = {"nll": "NLL in training", "kl": "KL in training", "validation_loss": "Validation loss"}
POINTS = 100  # of a curve. Each is the mean of its stretch of updates


def read(folder: Path) -> Numbers:
    """For each figure, its steps and its values."""
    path = folder if folder.is_file() else folder / "log.jsonl"
    if not path.exists():
        raise app.console.UserError(
            f"{folder} has no log.jsonl. Name the folder of a training run."
        )
    with app.storage.reading(path, remedy="Restore it from a copy"):
        *whole, _ = path.read_bytes().split(b"\n")  # the last line may be half written
        lines, curves = list(map(json.loads, whole)), {}
        for name in FIGURES:
            points = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
            size = ceil(len(points) / POINTS) or 1
            stretches = [points[start : start + size] for start in range(0, len(points), size)]
            curves[name] = [[round(fmean(x[i] for x in s), 4) for s in stretches] for i in (0, 1)]
    if not lines:
        raise app.console.UserError(f"{path} has no update yet. Wait for the first.")
    return curves
