"""Which rows a model trains on and which it is scored on, so that the two never meet.

Two rows tell the same story if they share a document or a long summary, apart from case, spacing
and punctuation. `story_hashes` is that rule. Cutting a file into splits, cleaning given splits and
scoring all use it, and a model carries the hashes of the rows that it has learned.
"""

import string
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

from rteafor.data import SPLITS, Pair, Row, Splits
from rteafor.support.files import digest
from rteafor.support.messages import UserError, notice
from rteafor.support.scores import check_references
from rteafor.support.text_checks import WORD, as_rows, with_both_sides

TRAINED_ON = "trained_on.txt"  # the hashes, in a model's folder
HAS_OLD_HASHES = "old"  # it stands among them if an earlier release made some by other rules
LONG_SUMMARY = 6  # words. Different stories may well share a shorter summary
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


def story_hashes(document: str, summaries: Sequence[str]) -> list[str]:
    """Rows that share any one of these tell the same story."""
    hashes = [document_hash(document)] if document.strip() else []
    for summary in summaries:
        if len(WORD.findall(summary)) >= LONG_SUMMARY:
            hashes.append(digest(["summary: ", letters_and_digits(summary)]))
    return hashes


def is_learned(document: str, summaries: Sequence[str], learned: set[str]) -> bool:
    if not learned:
        return False
    hashes = story_hashes(document, summaries)
    if HAS_OLD_HASHES in learned:
        from rteafor.extras.old_formats import old_hashes

        hashes += old_hashes(document)
    return not learned.isdisjoint(hashes)


def without_held_out(train: list[Row], held_out: list[Row]) -> tuple[list[Row], set[str]]:
    """The training rows that tell no held-out story, and their hashes."""
    forbidden = {one for row in held_out for one in story_hashes(row.document, row.references)}
    kept = []
    kept_hashes: set[str] = set()
    for row in train:
        hashes = story_hashes(row.document, [row.summary])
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
    train, hashes = without_held_out(as_rows(pairs), held_out)
    return TrainingData([row.pair for row in train], [row.pair for row in held_out], hashes)


def without_learned(validation: Sequence[Pair], learned: set[str]) -> list[Pair]:
    """The validation pairs, less those that the model learned in earlier training."""
    kept = [pair for pair in validation if not is_learned(pair[0], [pair[1]], learned)]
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
    check_references([row.references for row in rows])
    rows = [row for row in rows if row.references]
    if not rows:
        notice("No row to be decoded has a summary, so there will be no ROUGE.")
        return []
    new = [row for row in rows if not is_learned(row.document, row.references, learned)]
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
    if len(splits) < len(SPLITS):
        from rteafor.extras.corpus import with_held_out

        splits = with_held_out(splits)
    train = with_both_sides(splits["train"][:train_limit], "train")
    train, hashes = without_held_out(train, splits["validation"] + splits["test"])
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
