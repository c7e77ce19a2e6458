"""rteafor.rouge, with its warnings as notes, and its scores as a table."""

import re
import sys
from collections.abc import Iterable, Sequence

from ..console import UserError, aligned, explained
from ..core import rteafor

NAMES = {name: name.replace("rouge", "ROUGE-") for name in rteafor.ROUGES}
MAX_WORDS = 3000  # of a summary. ROUGE-L is quadratic, and takes seconds a row at this length


def check_lengths(rows: Iterable[Sequence[str]]) -> None:
    for number, texts in enumerate(rows, 1):
        if (words := max(len(re.findall(r"[^\W_]+", text)) for text in texts)) > MAX_WORDS:
            problem = f"has a summary of {words:,} words, and ROUGE-L is limited to {MAX_WORDS:,}"
            raise UserError(f"Row {number} {problem}. Check that these are summaries, one a row.")


def rouge(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    check_lengths([one, *many] for one, many in zip(predictions, references, strict=True))
    with explained():
        return rteafor.rouge(predictions, references, progress=sys.stderr.isatty())


def labelled(label: str, found: dict[str, float]) -> dict[str, dict[str, float]]:
    """The rows of a table that show these scores."""
    if "best_rouge1" not in found:
        return {label: found}
    best = {name: found[f"best_{name}"] for name in NAMES}
    return {f"{label}, mean of references": found, f"{label}, best reference": best}


def table(rows: dict[str, dict[str, float]], sign: str = "") -> str:
    def cells(scores: dict[str, float]) -> list[str]:
        return [f"{scores[name]:{sign}.2f}" if name in scores else "-" for name in NAMES]

    return aligned([["", *NAMES.values()], *([label, *cells(x)] for label, x in rows.items())])
