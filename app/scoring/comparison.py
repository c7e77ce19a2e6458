"""Whether one system's summaries score higher than another's, by more than chance would give."""

import sys
from collections.abc import Iterator, Sequence

import numpy as np

from ..console import UserError, explained, note, one_line
from ..core import rteafor
from ..files.readers import Prediction
from . import scores

DRAWS = 10_000
FEW_ROWS = 30
System = tuple[str, list[Prediction], np.ndarray]  # its name, its rows and their paired_scores
Intervals = dict[str, dict[str, float]]  # for each score: its difference, low and high


def check_paired(ours: list[Prediction], theirs: list[Prediction], names: Sequence[str]) -> None:
    """Both must hold the same rows, in any order."""
    remedy = "Compare predictions of the same data, with the same --split and --limit."
    ids = [{row.id for row in rows} for rows in (ours, theirs)]
    for name, alone in zip(names, (ids[0] - ids[1], ids[1] - ids[0]), strict=True):
        if alone:
            example = one_line(min(alone), 60)
            raise UserError(f"The ids differ: {example!r} is in {name} only. {remedy}")
    if sorted(row.id for row in ours) != sorted(row.id for row in theirs):
        raise UserError(f"The ids differ: one file repeats an id more often. {remedy}")
    for one, other in zip(by_id(ours), by_id(theirs), strict=True):
        if references(one) != references(other):
            raise UserError(f"The references of id {one_line(one.id, 60)!r} differ. {remedy}")


def references(row: Prediction) -> list[str]:
    return sorted(filter(None, map(str.strip, row.references)))


def by_id(rows: list[Prediction]) -> list[Prediction]:
    return sorted(rows, key=lambda row: (row.id, references(row)))


def paired_scores(rows: list[Prediction]) -> np.ndarray:
    """ROUGE (rows, scores) in the order of the ids, which any two paired systems share."""
    rows = by_id(rows)
    texts = [row.prediction for row in rows], [row.references for row in rows]
    scores.check_lengths([row.prediction, *row.references] for row in rows)
    with explained():
        found = rteafor.rouge_by_row(*texts, progress=sys.stderr.isatty())
    return np.array([row.mean(0) for row in found])


def farthest_apart(systems: list[System], documents: dict[str, str]) -> Iterator[dict[str, str]]:
    """By ROUGE-1, the two rows where the first system wins by most, and the two where it loses."""
    (_, _, ours), (_, _, theirs) = systems
    order = np.argsort(gaps := theirs[:, 0] - ours[:, 0], kind="stable")
    for n in [n for n in order[:2] if gaps[n] < 0] + [n for n in order[-2:] if gaps[n] > 0]:
        texts = {}
        for name, rows, found in systems:
            row = list(filter(references, by_id(rows)))[n]
            texts[f"{name} ({found[n, 0]:.1f})"] = row.prediction
        document = {"document": documents[row.id]} if row.id in documents else {}
        yield {"id": row.id, **document, "reference": references(row)[0], **texts}


def bounds(differences: np.ndarray) -> np.ndarray:
    """The 95% interval (2, scores) for the mean of paired differences (seeds, rows, scores).

    Other rows would give another mean, so the rows are resampled: the paired bootstrap. Other
    training seeds would too, but a few are too few to resample, so their spread is added as
    Student's t. Noise particular to one row under one seed counts in both, so this errs wide.
    """
    seeds, rows, _ = differences.shape
    rng, by_row = np.random.default_rng(0), differences.mean(0)
    counts = (np.bincount(rng.integers(rows, size=rows), minlength=rows) for _ in range(DRAWS))
    means = np.stack([count @ by_row / rows for count in counts])  # (DRAWS, scores)
    if seeds > 1:
        standard_error = differences.mean(1).std(0, ddof=1) / seeds**0.5
        means += standard_error * rng.standard_t(seeds - 1, (DRAWS, 1))
    return np.percentile(means, [2.5, 97.5], axis=0)


def intervals(differences: np.ndarray) -> Intervals:
    """Each ROUGE score's mean difference, with its bounds."""
    rows = differences.shape[1]
    if rows < 2:
        raise UserError("An interval needs two rows or more with a reference. Add references.")
    if rows < FEW_ROWS:
        note(f"Warning: an interval from only {rows} rows is too narrow. Use {FEW_ROWS} or more.")
    columns = np.vstack([differences.mean((0, 1)), bounds(differences)]).T.tolist()
    return {
        name: dict(zip(("difference", "low", "high"), column, strict=True))
        for name, column in zip(scores.NAMES, columns, strict=True)
    }


def table(found: Intervals) -> str:
    parts = {"difference": "difference", "95% interval, from": "low", "to": "high"}
    rows = {label: {name: found[name][key] for name in found} for label, key in parts.items()}
    return scores.table(rows, sign="+")


def verdict(found: Intervals, ours: str, theirs: str) -> str:
    """In words, and by ROUGE-1 alone: the best of four scores would find more than is there."""
    if found["rouge1"]["low"] <= 0 <= found["rouge1"]["high"]:
        return f"These data cannot tell {ours} and {theirs} apart: ROUGE-1's interval holds 0."
    side = "above" if found["rouge1"]["low"] > 0 else "below"
    return f"On these data {ours} scores {side} {theirs}: ROUGE-1's whole interval is {side} 0."
