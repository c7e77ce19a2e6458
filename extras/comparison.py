"""Two systems' summaries of the same rows: their difference in ROUGE, and examples of it."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..data import Row
from ..support.messages import UserError, one_line
from ..support.scores import ROUGE_NAMES, ROUGES, Scores, rouge_by_row, score_table
from .corpus import groups
from .intervals import Interval, bounds, what_it_takes
from .tables.predictions import Prediction

Rows = list[Prediction]
Intervals = dict[str, Interval]  # by the score's name
AnyRow = TypeVar("AnyRow", Row, Prediction)


def key(row: Row | Prediction) -> tuple[str, ...]:
    return row.id, *sorted(map(str.strip, row.references))


def in_order(rows: list[AnyRow]) -> list[AnyRow]:
    return sorted(rows, key=key)


def paired(ours: Rows, theirs: Rows, names: Sequence[str]) -> tuple[Rows, Rows]:
    """Both in one order. They must hold the same rows."""
    our_keys = Counter(map(key, ours))
    their_keys = Counter(map(key, theirs))
    for name, alone in (names[0], our_keys - their_keys), (names[1], their_keys - our_keys):
        if alone:
            id, *_ = min(alone)
            problem = f"the id {one_line(id, 60)!r} with its reference is only in {name}"
            remedy = "Compare predictions of the same data, with the same --split and --limit."
            raise UserError(f"The rows differ: {problem}. {remedy}")
    return in_order(ours), in_order(theirs)


def by_row(rows: Rows) -> np.ndarray:
    """ROUGE (rows, scores). A row with several references has their mean."""
    summaries = [row.text for row in rows]
    references = [row.references for row in rows]
    scores = rouge_by_row(summaries, references, progress=sys.stderr.isatty())
    return np.array([row.mean(0) for row in scores])


def documents(*systems: Rows) -> list[int]:
    """A number for each row's document. Rows that share an id share a document."""
    keys_of_rows = []
    for rows in zip(*systems, strict=True):
        keys = [("id", rows[0].id)]
        keys += [("id", row.same_document_as) for row in rows if row.same_document_as]
        keys += [("text", row.document_hash) for row in rows if row.document_hash]
        keys_of_rows.append(keys)
    return groups(keys_of_rows)


class System(NamedTuple):
    name: str
    rows: Rows
    scores: np.ndarray  # what `by_row` gives


def farthest_apart(ours: System, theirs: System) -> list[int]:
    """By ROUGE-1, the two rows where ours wins by most, and the two where it loses by most."""
    lag = theirs.scores[:, 0] - ours.scores[:, 0]
    order = np.argsort(lag, kind="stable").tolist()
    wins = [place for place in order[:2] if lag[place] < 0]
    losses = [place for place in order[-2:] if lag[place] > 0]
    return wins + losses


def example(place: int, systems: Sequence[System], documents: dict[str, str]) -> dict[str, str]:
    """One row's texts by their labels, with what each system wrote and its ROUGE-1."""
    row = systems[0].rows[place]
    texts = {"id": row.id}
    if row.id in documents:
        texts["document"] = documents[row.id]
    texts["reference"] = row.references[0]
    for system in systems:
        texts[f"{system.name} ({system.scores[place, 0]:.1f})"] = system.rows[place].text
    return texts


def intervals(differences: np.ndarray, documents: Sequence[int]) -> Intervals:
    found = {}
    means = differences.mean((0, 1))
    for name, mean, (low, high) in zip(ROUGES, means, bounds(differences, documents), strict=True):
        found[name] = Interval(difference=mean, low=low, high=high)
    return found


def table(found: Intervals) -> str:
    rows: dict[str, Scores] = {
        "difference": {name: one["difference"] for name, one in found.items()},
        "95% interval, from": {name: one["low"] for name, one in found.items()},
        "to": {name: one["high"] for name, one in found.items()},
    }
    return score_table(rows, sign="+")


def verdict(found: Intervals, ours: str, theirs: str, score: str = "rouge1", seeds: int = 1) -> str:
    """In words, and by one score alone: the best of four would find more than is there."""
    name = ROUGE_NAMES[score]
    low = found[score]["low"]
    high = found[score]["high"]
    if low is None or high is None:
        return f"There is no verdict on {ours} and {theirs}: that takes {what_it_takes(seeds)}."
    if low <= 0 <= high:
        return f"These data cannot tell {ours} and {theirs} apart: {name}'s interval holds 0."
    side = "above" if low > 0 else "below"
    return f"On these data {ours} scores {side} {theirs}: {name}'s whole interval is {side} 0."
