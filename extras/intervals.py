"""Whether one system's numbers are higher than another's, by more than chance would give.

Documents are resampled, which is the paired bootstrap. Runs with the same seed are paired, and the
standard error of their differences, times a draw from Student's t, is added to each resampled mean.
That errs wide. Two seeds say too little of the spread, so they get no interval.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from ..support.messages import UserError, notice

DRAWS = 10_000
FEWEST_DOCUMENTS = 30  # from fewer, resampling gives an interval that is too narrow
FEWEST_SEEDS = 3  # two say almost nothing of the spread: their t is 12.7 standard errors wide

Bounds = tuple[float, float] | tuple[None, None]


class Interval(TypedDict):
    difference: float
    low: float | None  # these two are None if there are too few documents or seeds
    high: float | None


def difference(
    ours: ArrayLike, theirs: ArrayLike, *, documents: Iterable[Hashable] | None = None
) -> Interval:
    """The mean of ours minus theirs, with its 95% interval. Both are (rows,) or (seeds, rows).

    They must have the same rows and seeds in the same order. If several rows are of one document,
    `documents` gives each row's, by its id or its text.
    """
    our_table = as_table(ours, "ours")
    their_table = as_table(theirs, "theirs")
    if our_table.shape != their_table.shape:
        problem = f"`ours` is {our_table.shape} and `theirs` is {their_table.shape}"
        raise UserError(f"{problem}, as (seeds, rows). Give both the same seeds and rows.")
    for axis in "index", "columns":  # pandas' labels, which numpy has dropped
        our_labels = getattr(ours, axis, None)
        their_labels = getattr(theirs, axis, None)
        are_labelled = hasattr(our_labels, "equals") and hasattr(their_labels, "equals")
        if are_labelled and not np.array_equal(np.asarray(our_labels), np.asarray(their_labels)):
            remedy = "Align them, or pass .to_numpy() if they are in the same order."
            raise UserError(f"`ours` and `theirs` differ in their {axis}. {remedy}")

    seeds, rows = our_table.shape
    numbers: dict[Hashable, int] = {}
    names = range(rows) if documents is None else documents
    document_of_row = [numbers.setdefault(name, len(numbers)) for name in names]
    if len(document_of_row) != rows:
        raise UserError(f"There are {rows} rows but {len(document_of_row)} documents. Pair them.")

    found = interval(our_table - their_table, document_of_row)
    if found["low"] is None:
        notice(f"There is no interval: that takes {what_it_takes(seeds)}.")
    return found


def interval(gaps: np.ndarray, documents: Sequence[int], level: float = 95) -> Interval:
    """The mean of one score's paired differences (seeds, rows), with its `bounds`."""
    [(low, high)] = bounds(gaps[..., None], documents, level)
    return Interval(difference=float(gaps.mean()), low=low, high=high)


def as_table(numbers: ArrayLike, name: str) -> np.ndarray:
    remedy = "Give a number for each row, as (rows,) or (seeds, rows)."
    try:
        table = np.asarray(numbers, dtype=float)
    except (TypeError, ValueError) as error:
        raise UserError(f"`{name}` is no table of numbers. {remedy}") from error
    if table.ndim not in (1, 2) or table.size == 0:
        raise UserError(f"`{name}` has the shape {table.shape}. {remedy}")
    if not np.isfinite(table).all():
        raise UserError(f"`{name}` has missing or infinite values. Leave those rows out of both.")
    if table.ndim == 2 and len(table) > max(table.shape[1], FEWEST_DOCUMENTS - 1):
        raise UserError(f"`{name}` has {len(table)} seeds of {table.shape[1]} rows. Transpose it.")
    return np.atleast_2d(table)


def what_it_takes(seeds: int) -> str:
    """Why `bounds` gave none."""
    if 1 < seeds < FEWEST_SEEDS:
        return "three seeds or more"
    return f"{FEWEST_DOCUMENTS} documents"


def bounds(differences: np.ndarray, documents: Sequence[int], level: float = 95) -> list[Bounds]:
    """Each score's interval for the mean of paired differences (seeds, rows, scores).

    Other documents would give another mean, so the documents are resampled, each with all its rows:
    the paired bootstrap. Other training seeds would too, but a few are too few to resample, so
    their spread is added as Student's t. Noise of one row under one seed counts in both. With one
    seed, the interval compares two models and not two methods.
    """
    seeds, _, scores = differences.shape
    _, document_of_row, sizes = np.unique(documents, return_inverse=True, return_counts=True)
    N = len(sizes)
    if N < FEWEST_DOCUMENTS or 1 < seeds < FEWEST_SEEDS:
        return [(None, None)] * scores
    sums = np.zeros((N, scores))
    np.add.at(sums, document_of_row, differences.mean(0))

    rng = np.random.default_rng(0)
    means = np.empty((DRAWS, scores))
    for draw in range(DRAWS):
        times_drawn = np.bincount(rng.integers(N, size=N), minlength=N)
        means[draw] = times_drawn @ sums / (times_drawn @ sizes)
    if seeds > 1:
        standard_error = differences.mean(1).std(0, ddof=1) / seeds**0.5
        means += standard_error * rng.standard_t(seeds - 1, (DRAWS, 1))
    tail = (100 - level) / 2
    lows, highs = np.percentile(means, [tail, 100 - tail], axis=0).tolist()
    return list(zip(lows, highs, strict=True))
