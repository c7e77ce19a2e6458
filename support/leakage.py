"""Which rows a model trains on and which it is scored on, so that the two never meet.

Two rows tell the same story if they share a document or a long summary, apart from case, spacing
and punctuation. Cutting a file into splits, cleaning given splits and scoring all go by this rule,
and a model carries the hashes of the rows that it has learned.

But a summary that fills much of a data set, such as "Nothing unusual was found today", is a stock
phrase and no story. The bar for that is high, because a story that is taken for one leaks unseen,
while the rows that leave for a shared story are counted.
"""

import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import regex

from ..data import SPLITS, Pair, Row, Splits
from .files import digest
from .messages import UserError, notice
from .scores import check_references
from .text_checks import WORD, as_rows, with_both_sides

TRAINED_ON = "trained_on.txt"  # the hashes, in a model's folder
HAS_OLD_HASHES = "old"  # it stands among them if an earlier release made some by other rules
LONG_SUMMARY = 6  # words. Different stories may well share a shorter summary
MOST_RETELLINGS = 20  # documents. A stock phrase is the summary of more than these,
LARGEST_STORY = 0.25  # and of more than this share of the rows
ASCII_SIGNS = (string.punctuation + string.whitespace).encode()
OTHER_SIGNS = regex.compile(r"[^\p{L}\p{M}\p{N}]+")


class TrainingData(NamedTuple):
    pairs: list[Pair]
    validation: list[Pair]
    hashes: set[str]  # of the pairs. The model takes them on when it trains


def letters_and_digits(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    # Deleting bytes is many times quicker than a pattern, and for most texts it is enough.
    kept = text.encode(errors="replace").translate(None, ASCII_SIGNS).decode()
    if not kept.isascii():
        kept = OTHER_SIGNS.sub("", kept)
    return kept or "".join(text.split())  # a text of signs alone is told by its signs


def document_hash(document: str) -> str:
    return digest([letters_and_digits(document)])


def summary_hash(summary: str) -> str:
    return digest(["summary: ", letters_and_digits(summary)])


def stock_phrases(rows: Sequence[Row]) -> set[str]:
    """The hashes of the summaries that too many different documents share to be one story."""
    documents_of = defaultdict(list)
    for row in rows:
        for summary in row.references:
            documents_of[summary_hash(summary)].append(row.document)
    most = max(MOST_RETELLINGS, LARGEST_STORY * len(rows))
    stock = set()
    for one, documents in documents_of.items():
        is_frequent = len(documents) > most  # this spares hashing the others' documents
        if is_frequent and len(set(map(document_hash, documents))) > most:
            stock.add(one)
    return stock


def story_hashes(document: str, summaries: Sequence[str]) -> list[str]:
    """Rows that share one of these tell the same story, unless it is a stock phrase."""
    hashes = [document_hash(document)] if document.strip() else []
    for summary in summaries:
        if len(list(islice(WORD.finditer(summary), LONG_SUMMARY))) == LONG_SUMMARY:
            hashes.append(summary_hash(summary))
    return hashes


class Stories:
    """The hashes that tell the stories among some rows apart. Each row is hashed only once."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.stock = stock_phrases(rows)
        self.known: dict[tuple[str, ...], list[str]] = {}

    def hashes(self, document: str, summaries: Sequence[str]) -> list[str]:
        texts = document, *summaries
        if texts not in self.known:
            hashes = story_hashes(document, summaries)
            self.known[texts] = [one for one in hashes if one not in self.stock]
        return self.known[texts]


def unlearned(rows: list[Row], learned: set[str]) -> list[Row]:
    """Those whose story is new to a model that carries these hashes, which no stock phrase has."""
    if not learned:
        return rows
    new = []
    for row in rows:
        hashes = story_hashes(row.document, row.references)
        if HAS_OLD_HASHES in learned:
            from ..extras.old_formats import old_hashes

            hashes = hashes + old_hashes(row.document)
        if learned.isdisjoint(hashes):
            new.append(row)
    return new


def without_held_out(
    train: list[Row], held_out: list[Row], stories: Stories
) -> tuple[list[Row], set[str]]:
    """The training rows that tell no held-out story, and their hashes."""
    forbidden = {one for row in held_out for one in stories.hashes(row.document, row.references)}
    kept = []
    kept_hashes: set[str] = set()
    for row in train:
        hashes = stories.hashes(row.document, [row.summary])
        if forbidden.isdisjoint(hashes):
            kept.append(row)
            kept_hashes.update(hashes)
    if not kept:
        raise UserError(
            "Every training row shares its document or its summary with a held-out row. Validate "
            "and test on others."
        )
    if count := len(train) - len(kept):
        notice(
            f"{count} of {len(train)} training rows share a document or a summary with a held-out "
            "row, so they leave training."
        )
    return kept, kept_hashes


def training_data(pairs: Iterable[object], validation: Iterable[object] | None) -> TrainingData:
    """From what a script gives to `finetune`."""
    held_out = [] if validation is None else as_rows(validation, "validation")
    train = as_rows(pairs)
    train, hashes = without_held_out(train, held_out, Stories(train + held_out))
    return TrainingData([row.pair for row in train], [row.pair for row in held_out], hashes)


def without_learned(validation: Sequence[Pair], learned: set[str]) -> list[Pair]:
    """The validation pairs, less those that the model learned in earlier training."""
    rows = [Row("", document, (summary,)) for document, summary in validation]
    kept = [row.pair for row in unlearned(rows, learned)]
    if validation and not kept:
        raise UserError("The model has learned every validation row. Hold out new ones.")
    if count := len(validation) - len(kept):
        notice(
            f"The model has learned {count} of {len(validation)} validation rows, which are left "
            "out."
        )
    return kept


def scored_rows(rows: list[Row], learned: set[str], split: str) -> list[Row]:
    """Those that have a reference, less those that the model learned, unless they are asked for."""
    check_references([row.references for row in rows], [row.number for row in rows])
    rows = [row for row in rows if row.references]
    if not rows:
        notice("No row to be decoded has a summary, so there will be no ROUGE.")
        return []
    new = unlearned(rows, learned)
    if not new and split != "train":
        remedy = "Score it on others. Only --split train is scored whatever it has learned."
        raise UserError(f"The model has learned all {len(rows)} of these rows. {remedy}")
    if count := len(rows) - len(new):
        fate = "are scored all the same" if split == "train" else "are not scored"
        notice(f"The model has learned {count} of {len(rows)} rows, which {fate}.")
    return rows if split == "train" else new


# ---- A run's rows. It chooses them once and records them, so no later rule can change them. ------


def choose_rows(splits: Splits, train_limit: int | None) -> tuple[Splits, set[str]]:
    """The rows to train, validate and test on, and the hashes of the first."""
    stories = Stories(end_to_end(splits))
    if len(splits) < len(SPLITS):
        from ..extras.corpus import story_keys, with_held_out

        splits = with_held_out(splits, partial(story_keys, stories=stories))
    train = with_both_sides(splits["train"][:train_limit], "train")
    train, hashes = without_held_out(train, splits["validation"] + splits["test"], stories)
    return splits | {"train": train}, hashes


def places_of(rows: Splits, splits: Splits) -> dict[str, str]:
    """Where the rows stand in the data set, counted from 0 through all its splits in turn."""
    place_of = {id(row): place for place, row in enumerate(end_to_end(splits))}
    return {name: packed([place_of[id(row)] for row in rows[name]]) for name in SPLITS}


def recorded_rows(splits: Splits, places: dict[str, str]) -> Splits:
    rows = end_to_end(splits)
    return {name: [rows[place] for place in unpacked(places[name])] for name in SPLITS}


def end_to_end(splits: Splits) -> list[Row]:
    return [row for name in SPLITS for row in splits.get(name, [])]


def packed(places: list[int]) -> str:
    """[0, 1, 2, 5, 6]   ->   "0:3 5:7" """
    present = set(places)
    starts = [place for place in places if place - 1 not in present]
    stops = [place + 1 for place in places if place + 1 not in present]
    return " ".join(f"{start}:{stop}" for start, stop in zip(starts, stops, strict=True))


def unpacked(spans: str) -> list[int]:
    places: list[int] = []
    for span in spans.split():
        start, stop = map(int, span.split(":"))
        places += range(start, stop)
    return places
