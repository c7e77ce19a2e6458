"""No model is scored on what it learned.

Two rows tell the same story if they share a document or a long summary, apart from case, spacing
and punctuation. `story_hashes` is that rule. Cutting a file into splits, cleaning given splits and
scoring all use it, and a model carries the hashes of the rows that it has learned.
"""

import string
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

from ..data import Pair
from .hashing import digest
from .messages import UserError, notice
from .scores import WORD

TRAINED_ON = "trained_on.txt"  # the hashes, in a model's folder
LONG_SUMMARY = 6  # words. Different stories may well share a shorter summary
ASCII_SIGNS = (string.punctuation + string.whitespace).encode()
OTHER_SIGNS = regex.compile(r"[^\p{L}\p{M}\p{N}]+")

Story = tuple[str, Sequence[str]]  # a document and its summaries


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


def old_document_hash(document: str) -> str:
    """What models of format 1 carry. It ignores case and spacing, but not punctuation."""
    return digest(["".join(document.casefold().split())])


def is_learned(document: str, summaries: Sequence[str], learned: set[str]) -> bool:
    if not learned:
        return False
    as_spelled = digest([document.strip()])  # the earliest models of format 1 carry this one
    hashes = [*story_hashes(document, summaries), old_document_hash(document), as_spelled]
    return not learned.isdisjoint(hashes)


def training_data(
    pairs: Sequence[Pair], validation: list[Pair], held_out: Iterable[Story]
) -> TrainingData:
    """The pairs, less those that tell a story on which the model will be validated or tested."""
    forbidden = {one for story in held_out for one in story_hashes(*story)}
    data = TrainingData([], validation, set())
    for document, summary in pairs:
        hashes = story_hashes(document, [summary])
        if forbidden.isdisjoint(hashes):
            data.pairs.append((document, summary))
            data.hashes.update(hashes)
    if not data.pairs:
        raise UserError(
            "Every training row shares its document or its summary with a held-out row. Validate "
            "and test on others."
        )
    if count := len(pairs) - len(data.pairs):
        notice(
            f"{count} of {len(pairs)} training rows share a document or a summary with a held-out "
            "row, so they leave training."
        )
    return data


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
