"""ROUGE as papers report it: F-measures with stemming, averaged over summaries, 0 to 100."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from ..console import UserError, note, progress

NAMES = {"rouge1": "ROUGE-1", "rouge2": "ROUGE-2", "rougeL": "ROUGE-L", "rougeLsum": "ROUGE-Lsum"}
MAX_WORDS = 3000  # of a summary. ROUGE-L is quadratic, and takes seconds a row at this length
WORD = re.compile(r"[^\W_]+")
SENTENCE_MARK = re.compile("<n>|<q>|</?t>")  # as released outputs have them
# A full stop ends a sentence unless it follows an initial or a title. No capital need come next,
# because papers release their outputs in lower case.
SENTENCE_END = re.compile(
    r"""(?: [!?] | (?<!(?<![\w'’])[a-z]) (?<!\b(?:mr|ms|dr|st)) (?<!\bmrs) \. ) ["'’”)\]]* \s+""",
    re.IGNORECASE | re.VERBOSE,
)


def split_sentences(text: str) -> str:
    """A sentence a line, which is what ROUGE-Lsum expects."""
    return SENTENCE_END.sub(lambda end: end[0].rstrip() + "\n", SENTENCE_MARK.sub("\n", text))


def check_lengths(rows: Iterable[Sequence[str]]) -> None:
    for number, texts in enumerate(rows, 1):
        if (words := max(len(WORD.findall(text)) for text in texts)) > MAX_WORDS:
            raise UserError(
                f"Row {number} has a summary of {words:,} words, and ROUGE-L is limited to "
                f"{MAX_WORDS:,}. Check that these are the summaries, one a row, or shorten it."
            )


def check_letters(references: list[str]) -> None:
    rows = [WORD.findall(unicodedata.normalize("NFC", reference)) for reference in references]
    lost = [[not word.isascii() for word in words] for words in rows if words]
    share, mostly = (
        sum(map(sum, lost)) / max(1, sum(map(len, lost))),
        sum(fmean(x) > 0.5 for x in lost),
    )
    if share > 0.03 or mostly:
        note(
            f"Warning: {share:.1%} of the references' words have accented or non-Latin letters. "
            "ROUGE reads only a-z and 0-9 and drops the rest, so their scores mean little."
        )


def per_row(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """For each row that has references, its scores (references, NAMES)."""
    from rouge_score.rouge_scorer import RougeScorer

    rows = [
        [one, *filter(str.strip, many)] for one, many in zip(predictions, references, strict=True)
    ]
    check_lengths(rows)
    check_letters([reference for row in rows for reference in row[1:]])
    if unscored := sum(len(row) == 1 for row in rows):
        note(f"{unscored} of {len(rows)} rows have no reference and are not scored.")
    if empty := sum(not prediction.strip() for prediction in predictions):
        note(f"Warning: {empty} of {len(rows)} summaries are empty.")
    scorer, found = RougeScorer(list(NAMES), use_stemmer=True), []
    with progress("scoring", len(rows), "row", delay=3) as bar:
        for prediction, *others in (map(split_sentences, row) for row in rows):
            if scored := [scorer.score(reference, prediction) for reference in others]:
                found.append(100 * np.array([[x[name].fmeasure for name in NAMES] for x in scored]))
            bar.update()
    return found


def rouge(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Means over each row's references, and then over the rows. With no reference, none."""
    rows = per_row(predictions, references)
    found = dict(zip(NAMES, map(fmean, np.transpose([x.mean(0) for x in rows])), strict=False))
    if any(len(row) > 1 for row in rows):  # each score's best reference, as some papers report
        best = np.mean([row.max(0) for row in rows], axis=0).tolist()
        found |= {f"best_{name}": score for name, score in zip(NAMES, best, strict=True)}
    return found


def labelled(label: str, found: dict[str, float]) -> dict[str, dict[str, float]]:
    """The rows of a table that show these scores."""
    if "best_rouge1" not in found:
        return {label: found}
    best = {name: found[f"best_{name}"] for name in NAMES}
    return {f"{label}, mean of references": found, f"{label}, best reference": best}


def table(rows: dict[str, dict[str, float]], sign: str = "") -> str:
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{title:>12}" for title in NAMES.values())]
    for label, scores in rows.items():
        cells = [f"{scores[name]:{sign}.2f}" if name in scores else "-" for name in NAMES]
        lines.append(label.ljust(width) + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines)
