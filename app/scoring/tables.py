"""Scores, as a table."""

from collections.abc import Mapping

from ...support.messages import aligned
from ...support.scores import ROUGES

NAMES = {name: name.replace("rouge", "ROUGE-") for name in ROUGES}


Scores = Mapping[str, float | None]


def labelled(label: str, found: dict[str, float]) -> dict[str, dict[str, float]]:
    """The rows of a table that show these scores."""
    if "best_rouge1" not in found:
        return {label: found}
    best = {name: found[f"best_{name}"] for name in NAMES}
    return {f"{label}, mean of references": found, f"{label}, best reference": best}


def cells(scores: Scores, sign: str = "") -> list[str]:
    return ["-" if scores.get(name) is None else f"{scores[name]:{sign}.2f}" for name in NAMES]


def table(rows: Mapping[str, Scores], sign: str = "") -> str:
    header = ["", *NAMES.values()]
    body = [[label, *cells(scores, sign)] for label, scores in rows.items()]
    return aligned([header, *body])
