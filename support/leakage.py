"""No model is scored on what it learned, so each carries a mark of every document that it has."""

import hashlib
from collections.abc import Iterable, Sequence

from ..data import Pair
from .messages import UserError, notice

TRAINED_ON = "trained_on.txt"  # the marks, in a model's folder


def digest(parts: Iterable[str | bytes | memoryview]) -> str:
    found = hashlib.sha256()
    for part in parts:
        found.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return found.hexdigest()[:16]


def mark(document: str) -> str:
    """Documents are the same if they differ only in case or white space."""
    return digest(["".join(document.casefold().split())])


def is_learned(document: str, marks: set[str]) -> bool:
    """Runs of format 1 marked each document as it was spelled."""
    return bool(marks) and not marks.isdisjoint([mark(document), digest([document.strip()])])


def without_held_out(pairs: Sequence[Pair], held_out: Iterable[str]) -> list[Pair]:
    """The training pairs, less those whose document the model will be scored on."""
    marks = set(map(mark, held_out))
    kept = [pair for pair in pairs if not marks or mark(pair[0]) not in marks]
    if not kept:
        raise UserError("Every training document is held out too. Validate and test on others.")
    if count := len(pairs) - len(kept):
        notice(f"{count} of {len(pairs)} training rows are held out too, so they leave training.")
    return kept


def without_learned(pairs: Sequence[Pair], marks: set[str], split: str) -> list[Pair]:
    """The held-out pairs, less those that a model learned in earlier training."""
    kept = [pair for pair in pairs if not is_learned(pair[0], marks)]
    if pairs and not kept:
        raise UserError(f"The model has learned every {split} document. Hold out new ones.")
    if count := len(pairs) - len(kept):
        notice(f"The model has learned {count} of {len(pairs)} {split} rows, which are left out.")
    return kept
