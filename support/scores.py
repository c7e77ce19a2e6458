"""ROUGE, as papers report it: F-measures with stemming, from 0 to 100, but in any script."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import zip_longest
from statistics import fmean, median

import numpy as np

from .messages import UserError, aligned, notice, progress_bar
from .text_checks import WORD, as_list, as_summaries

ROUGES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
MAX_WORDS = 3000  # of a summary. ROUGE-L is quadratic, and takes seconds a row at this length
SENTENCE_MARK = re.compile(r"</?[nqst]>|<s_sep>|\[x_sep\]|[。！？।؟]", re.IGNORECASE)
# What is left in a text that was decoded without skip_special_tokens=True.
CONTROL_TOKEN = re.compile(
    r"<(pad|unk|mask|bos|eos|sep|cls|extra_id)(_\d+)?>|<\|\w+\|>|\[(PAD|UNK|MASK|SEP|CLS)\]",
)
# A full stop ends a sentence unless it follows an initial or a title. No capital need come next,
# because papers release their outputs in lower case.
SENTENCE_END = re.compile(
    r"""(?: [!?] | (?<!(?<![\w'’])[a-z]) (?<!\b(?:mr|ms|dr|st)) (?<!\bmrs) \. ) ["'’”)\]]* \s+""",
    re.IGNORECASE | re.VERBOSE,
)


class Words:
    """In place of rouge_score's tokenizer, which reads only a-z and 0-9. On those, they agree."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer  # it comes with rouge_score

        self.stem = cache(PorterStemmer().stem)

    def tokenize(self, text: str) -> list[str]:
        words = WORD.findall(unicodedata.normalize("NFC", text.casefold()))
        return [self.stem(word) if len(word) > 3 else word for word in words]


def by_sentence(text: str) -> str:
    """A sentence a line, which is what ROUGE-Lsum expects, and without control tokens."""
    text = SENTENCE_MARK.sub("\n", text)
    text = CONTROL_TOKEN.sub(" ", text)
    return SENTENCE_END.sub(lambda end: end[0].rstrip() + "\n", text)


def rouge(
    summaries: Iterable[str], references: Iterable[str | Iterable[str]], progress: bool = True
) -> dict[str, float]:
    """The means over the rows, each of which has one reference or a list of them.

    A row with several counts with their mean, and in "best_rouge1" and so on with the best.
    """
    written = as_summaries(summaries, "summaries")
    wanted = []
    for cell in as_list(references, "references"):
        is_several = isinstance(cell, Iterable) and not isinstance(cell, str)
        texts = as_summaries(cell if is_several else [cell], "references")
        wanted.append([text for text in texts if text.strip()])
    if len(written) != len(wanted):
        problem = f"There are {len(written)} summaries but {len(wanted)} references"
        raise UserError(f"{problem}. Pair them.")
    check_lengths([[summary] for summary in written])
    check_references(wanted)
    return mean_rouge(written, wanted, progress)


def mean_rouge(
    summaries: Sequence[str], references: Sequence[list[str]], progress: bool = True
) -> dict[str, float]:
    """What `rouge` gives, for texts that have been checked or that a model has just written."""
    if unscored := references.count([]):
        notice(f"{unscored} of {len(references)} rows have no reference and are not scored.")
    if empty := sum(not by_sentence(summary).strip() for summary in summaries):
        notice(f"{empty} of {len(summaries)} summaries are empty.")

    rows = [row for row in rouge_by_row(summaries, references, progress) if len(row)]
    if not rows:
        return {}
    row_means = np.array([row.mean(0) for row in rows])  # (rows, ROUGES)
    scores = {name: fmean(column) for name, column in zip(ROUGES, row_means.T, strict=True)}
    if any(len(row) > 1 for row in rows):
        best = np.mean([row.max(0) for row in rows], axis=0).tolist()
        for name, score in zip(ROUGES, best, strict=True):
            scores[f"best_{name}"] = score
    return scores


def rouge_by_row(
    summaries: Sequence[str],
    references: Sequence[Sequence[str]],
    progress: bool = True,
    kinds: list[str] = ROUGES,
) -> list[np.ndarray]:
    """For each row, its scores (references, kinds)."""
    from rouge_score.rouge_scorer import RougeScorer

    words = Words()
    scorer = RougeScorer([kind for kind in kinds if kind != "rougeL"], tokenizer=words)

    def f_measures(reference: str, summary: str) -> list[float]:
        found = {kind: score.fmeasure for kind, score in scorer.score(reference, summary).items()}
        if "rougeL" in kinds:
            found["rougeL"] = rouge_l(words.tokenize(reference), words.tokenize(summary))
        return [found[kind] for kind in kinds]

    rows = []
    with progress_bar("scoring", len(summaries), progress, delay=3, unit="row") as bar:
        for summary, texts in zip(summaries, references, strict=True):
            scores = [f_measures(by_sentence(text), by_sentence(summary)) for text in texts]
            rows.append(100 * np.array(scores))
            bar.update()
    return rows


def rouge_l(reference: list[str], summary: list[str]) -> float:
    """What rouge_score gives, but quicker: a row of its table is the bits of one integer here."""
    from rouge_score.scoring import fmeasure

    places: dict[str, int] = {}  # for each word, a bit for each place where the reference has it
    for place, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << place
    all_ones = (1 << len(reference)) - 1
    row = all_ones  # it has a 0 wherever the longest common subsequence grows by a word
    for word in summary:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & all_ones
    shared = len(reference) - row.bit_count()
    return fmeasure(shared / len(summary), shared / len(reference)) if shared else 0.0


def check_lengths(rows: Sequence[Sequence[str]], numbers: Sequence[int] = ()) -> None:
    """`numbers` are those of the rows in their file, where that is known."""
    for place, (texts, number) in enumerate(zip_longest(rows, numbers), 1):
        for text in texts:
            words = len(WORD.findall(text)) if len(text) > MAX_WORDS else 0
            if words > MAX_WORDS:
                raise UserError(
                    f"Row {number or place} has a summary of {words:,} words, and ROUGE-L is "
                    f"limited to {MAX_WORDS:,}. Check that these are summaries, one a row."
                )


def check_references(rows: Sequence[list[str]], numbers: Sequence[int] = ()) -> None:
    """A reference that was split into words would be scored as so many references of one word."""
    check_lengths(rows, numbers)
    lists = [texts for texts in rows if len(texts) > 1]
    entries = [text for texts in lists for text in texts]
    if not entries or any(len(text.split()) > 1 for text in entries):
        return
    # Chinese has no spaces in its sentences either, but its words have only a character or two.
    if median(len(WORD.findall(text)) for text in entries) <= 2:
        raise UserError(
            f"The references are lists of single words, such as {lists[0][:4]}, and each word "
            "would count as a whole reference. Join the words of a reference into one string."
        )


# ---- Scores, as a table. -------------------------------------------------------------------------

ROUGE_NAMES = {name: name.replace("rouge", "ROUGE-") for name in ROUGES}


Scores = Mapping[str, float | None]


def labelled(label: str, found: dict[str, float]) -> dict[str, dict[str, float]]:
    """The rows of a table that show these scores."""
    if "best_rouge1" not in found:
        return {label: found}
    best = {name: found[f"best_{name}"] for name in ROUGE_NAMES}
    return {f"{label}, mean of references": found, f"{label}, best reference": best}


def score_cells(scores: Scores, sign: str = "") -> list[str]:
    return [
        "-" if scores.get(name) is None else f"{scores[name]:{sign}.2f}" for name in ROUGE_NAMES
    ]


def score_table(rows: Mapping[str, Scores], sign: str = "") -> str:
    header = ["", *ROUGE_NAMES.values()]
    body = [[label, *score_cells(scores, sign)] for label, scores in rows.items()]
    return aligned([header, *body])


BART, PEGASUS = "facebook/bart-large", "google/pegasus-large"
# The paper's ROUGE-1, -2 and -L. It quotes its baselines from the papers of BART and PEGASUS.
TABLE_1 = {
    ("cnndm", BART, "teacher-forcing"): (44.16, 21.28, 40.90),
    ("cnndm", BART, "rteafor"): (45.52, 22.62, 42.71),
    ("cnndm", PEGASUS, "teacher-forcing"): (44.17, 21.47, 41.11),
    ("cnndm", PEGASUS, "rteafor"): (44.72, 22.12, 41.82),
    ("xsum", BART, "teacher-forcing"): (45.14, 22.27, 37.25),
    ("xsum", BART, "rteafor"): (46.14, 22.43, 37.69),
    ("xsum", PEGASUS, "teacher-forcing"): (47.21, 24.56, 39.25),
    ("xsum", PEGASUS, "rteafor"): (47.90, 24.59, 39.64),
}


def published_scores(dataset: str, model: str, method: str) -> dict[str, dict[str, float]]:
    """The paper's scores as a table's row, if it has any for these three."""
    if (dataset, model, method) not in TABLE_1:
        return {}
    longest = "rougeLsum" if dataset == "cnndm" else "rougeL"  # CNN/DM's is split into sentences
    scores = zip(("rouge1", "rouge2", longest), TABLE_1[dataset, model, method], strict=True)
    return {"the paper (Table 1)": dict(scores)}
