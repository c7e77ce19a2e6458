"""What a caller passes in: lists, arrays, and the tables of pandas and of datasets."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from ..data import Pair
from .messages import UserError, notice, one_line

SURROGATE = re.compile("[\ud800-\udfff]")  # half of a character, which no tokenizer takes
QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""  # a string, as Python or JSON prints one
PRINTED_VALUE = re.compile(
    rf"""
      \[ [\s\[]*+ (?: {QUOTED} [\s,\[\]]*+ )++ (?<=\])      # ['Rain fell.', 'It rained.']
    | \[+ \s* \{{ \s* {QUOTED} \s* : .* \}} \s* \]+         # [{{'summary_text': 'Rain fell.'}}]
    | \{{ \s* {QUOTED} \s* : \s* {QUOTED} \s* \}}           # {{'summary_text': 'Rain fell.'}}
    | \( {QUOTED} , (?: \s* {QUOTED} ,? )*+ \)              # ('Rain fell.', 'It rained.')
    | b {QUOTED}                                            # b'Rain fell.'
    """,
    re.VERBOSE | re.DOTALL,
)


def check_is_text(text: str, where: str) -> str:
    """Every document, summary and prediction passes here, from a file or from a script.

    A list that was printed into a cell would be learned and scored with its brackets and keys.
    """
    if PRINTED_VALUE.fullmatch(text.strip()):
        raise UserError(
            f"{where} holds {one_line(text, 60)}, which is a list or another value that was "
            "printed as a string. Give the text that is in it, with its sentences joined."
        )
    return text


def as_text(cell: object, name: str) -> str:
    if isinstance(cell, str):
        text = cell if cell.isascii() else SURROGATE.sub("\ufffd", cell)
        return check_is_text(text, f"`{name}`")
    if str(cell) in ("None", "nan", "<NA>"):  # a missing cell is an empty one
        return ""
    raise UserError(f"`{name}` holds {cell!r:.60}. Give strings.")


def as_list(column: object, name: str) -> list[object]:
    """One text or a whole table would give its letters or its columns' names, so it is refused."""
    if isinstance(column, str | bytes) or not isinstance(column, Iterable):
        raise UserError(f"`{name}` must be a list. For one text, write [text].")
    if isinstance(column, Mapping) or hasattr(column, "columns") or hasattr(column, "column_names"):
        raise UserError(f'`{name}` is a whole table. Pick a column, as in table["text"].')
    return list(column)


def as_texts(column: object, name: str) -> list[str]:
    return [as_text(cell, name) for cell in as_list(column, name)]


def as_pairs(rows: Iterable[object], name: str = "pairs") -> list[Pair]:
    """The (document, summary) strings of a list, array or table, less any with an empty side."""
    if hasattr(rows, "itertuples") and hasattr(rows, "to_dict"):  # a DataFrame
        rows = rows.to_dict("records")
    found = []
    for row in rows:
        match row.tolist() if isinstance(row, np.ndarray) else row:
            case {"document": document, "summary": summary} | [document, summary]:
                found.append((as_text(document, name), as_text(summary, name)))
            case Mapping() as cells:
                remedy = "Rename the two to use as 'document' and 'summary'."
                raise UserError(f"`{name}` has the columns {list(cells)}. {remedy}")
            case _:
                raise UserError(f"`{name}` holds {row!r:.60}. Give (document, summary) strings.")
    pairs = [pair for pair in found if all(map(str.strip, pair))]
    if not pairs:
        raise UserError(f"No row of `{name}` has both a document and a summary. Add some.")
    if left_out := len(found) - len(pairs):
        notice(f"{left_out} of {len(found)} rows of `{name}` have an empty side, and are left out.")
    return pairs


def check_logits(clean: Tensor, masked: Tensor, labels: Tensor) -> None:
    V = clean.size(-1)
    if not clean.shape == masked.shape == (*labels.shape, V):
        shapes = ", ".join(str(tuple(x.shape)) for x in (clean, masked, labels))
        raise UserError(f"The logits and labels are {shapes}. Give (B, T, V), (B, T, V), (B, T).")
    is_word = (labels >= 0) & (labels < V)
    if not (is_word | (labels == -100)).all():
        raise UserError("Some labels are outside the vocabulary. Pad them with -100.")
    if clean.isneginf().any() or masked.isneginf().any():
        raise UserError("Some logits are -inf. Give them as they were before any word was banned.")
