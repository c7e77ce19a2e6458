"""ROUGE as papers report it: F-measures with stemming, averaged over summaries, 0 to 100."""

import re
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from .console import note

NAMES = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L", "rougeLsum": "ROUGE-Lsum"}
# A full stop ends a sentence unless it follows an initial or a title. No capital need come next,
# because papers release their outputs in lower case.
SENTENCE_END = re.compile(
    r"""(?: [!?] | (?<!(?<![\w'’])[a-z]) (?<!\b(?:mr|ms|dr|st)) (?<!\bmrs) \. ) ["'’”)\]]* \s+""",
    re.IGNORECASE | re.VERBOSE,
)


def split_sentences(text: str) -> str:
    """A sentence a line, which is what ROUGE-Lsum expects."""
    return SENTENCE_END.sub(lambda end: end[0].rstrip() + "\n", text.replace("<n>", "\n"))


def is_mostly_latin(text: str) -> bool:
    letters = [character for character in text if character.isalpha()]
    return 2 * sum(letter.isascii() for letter in letters) >= len(letters)


def per_row(predictions: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """The scores (rows, NAMES) of the rows that have a reference."""
    from rouge_score.rouge_scorer import RougeScorer

    pairs = [pair for pair in zip(references, predictions, strict=True) if pair[0].strip()]
    if unscored := len(references) - len(pairs):
        note(f"{unscored} of {len(references)} rows have no reference and are not scored.")
    if empty := sum(not prediction.strip() for prediction in predictions):
        note(f"Warning: {empty} of {len(predictions)} summaries are empty.")
    if foreign := sum(not is_mostly_latin(reference) for reference, _ in pairs):
        note(
            f"Warning: {foreign} references are mostly in a non-Latin script. ROUGE reads only a-z "
            "and 0-9, so their scores mean little."
        )
    scorer = RougeScorer(list(NAMES), use_stemmer=True)
    rows = [scorer.score(*map(split_sentences, pair)) for pair in pairs]
    return 100 * np.array([[row[name].fmeasure for name in NAMES] for row in rows])


def rouge(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The mean scores. If no row has a reference, there are none."""
    return dict(zip(NAMES, map(fmean, per_row(predictions, references).T), strict=False))


def table(rows: dict[str, dict[str, float]], sign: str = "") -> str:
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{title:>12}" for title in NAMES.values())]
    for label, scores in rows.items():
        cells = [f"{scores[name]:{sign}.2f}" if name in scores else "-" for name in NAMES]
        lines.append(label.ljust(width) + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines)
