"""Checks of the texts that a model is given, and of those that it writes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import regex
from torch import Tensor

from ..beam import Hypothesis
from ..data import Pair, Row, encode_all, spell
from .messages import UserError, named, notice, one_line
from .settings import AnyRecipe
from .tokenizer import MOST_READ, Tokenizer

# A word is letters and digits with their accents and vowel signs. Where a script puts no spaces
# between words, each character counts as one.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
LETTER = r"[\p{L}\p{N}]"
WORD = regex.compile(rf"(?V1)(?:[{LETTER}--{UNSPACED}]\p{{M}}*)+|{LETTER}\p{{M}}*")


# ---- What a caller passes in: lists, arrays, and the tables of pandas and of datasets. -----------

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


def check_is_text(text: str, where: str, or_else: str = "") -> str:
    """A list that was printed into a cell would be learned and scored with its brackets."""
    if PRINTED_VALUE.fullmatch(text.strip()):
        raise UserError(
            f"{where} holds {one_line(text, 60)}, which is a list or another value that was "
            f"printed as a string. Give the text that is in it, with its sentences joined{or_else}."
        )
    return text


def as_text(cell: object, name: str) -> str:
    if isinstance(cell, str):
        return cell if cell.isascii() else SURROGATE.sub("\ufffd", cell)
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


def as_summaries(column: object, name: str) -> list[str]:
    return [check_is_text(text, f"`{name}`") for text in as_texts(column, name)]


def as_rows(table: Iterable[object], name: str = "pairs") -> list[Row]:
    """The (document, summary) strings of a list, array or table, less any with an empty side."""
    if hasattr(table, "itertuples") and hasattr(table, "to_dict"):  # a DataFrame
        table = table.to_dict("records")
    rows = []
    for number, row in enumerate(table, 1):
        match row.tolist() if isinstance(row, np.ndarray) else row:
            case {"document": document, "summary": summary} | [document, summary]:
                pass
            case Mapping() as cells:
                from ..extras.tables.columns import pair_in

                document, summary = pair_in(cells, name)
            case _:
                raise UserError(f"`{name}` holds {row!r:.60}. Give (document, summary) strings.")
        summary = check_is_text(as_text(summary, name), f"`{name}`")
        rows.append(Row(str(number), as_text(document, name), (summary,)))
    return with_both_sides(rows, name)


def with_both_sides(rows: list[Row], name: str) -> list[Row]:
    kept = [row for row in rows if row.document.strip() and row.summary]
    if not kept:
        raise UserError(f"No row of `{name}` has both a document and a summary. Add some.")
    if left_out := len(rows) - len(kept):
        notice(f"{left_out} of {len(rows)} rows of `{name}` have an empty side, and are left out.")
    return kept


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


# ---- What a model will lose of a text, and what is amiss in its summaries. -----------------------

MOST_COUNTED = 2000  # texts. Tokenizing all of a large corpus would take minutes
MOST_UNKNOWN = 0.05  # the share of words that may lose a letter before training is refused
WORD_OR_SIGN = regex.compile(rf"{WORD.pattern}|\S")


class Sample(NamedTuple):
    texts: Sequence[str]
    name: str  # such as "2000 evenly spaced documents"


def sample_of(texts: Sequence[str], kind: str) -> Sample:
    if len(texts) <= MOST_COUNTED:
        return Sample(texts, f"{len(texts)} {kind}")
    some = texts[:: ceil(len(texts) / MOST_COUNTED)]
    return Sample(some, f"{len(some)} evenly spaced {kind}")


def check_pairs(tokenizer: Tokenizer, pairs: Sequence[Pair], recipe: AnyRecipe) -> None:
    """Before training: count what will be cut or lost, and refuse text that cannot be spelled."""
    documents = sample_of([document for document, _ in pairs], "documents")
    summaries = sample_of([summary for _, summary in pairs], "summaries")
    for sample in summaries, documents:
        count_unknown(tokenizer, sample, most=MOST_UNKNOWN)
    count_cut(tokenizer, documents, "max_source_len", recipe.max_source_len)
    spelled = [spell(tokenizer, summary) for summary in summaries.texts]
    summaries = summaries._replace(texts=spelled)
    count_cut(tokenizer, summaries, "max_target_len", recipe.max_target_len)


def check_documents(tokenizer: Tokenizer, texts: Sequence[str], max_source_len: int) -> None:
    """Before a search: count what will be cut or lost."""
    documents = sample_of(texts, "documents")
    count_unknown(tokenizer, documents, most=1)
    count_cut(tokenizer, documents, "max_source_len", max_source_len)


def are_cut(tokenizer: Tokenizer, texts: Sequence[str], limit: int) -> list[bool]:
    encoded = zip(texts, encode_all(tokenizer, texts, limit + 1), strict=True)
    return [len(text) > MOST_READ or len(ids) > limit for text, ids in encoded]


def count_cut(tokenizer: Tokenizer, sample: Sample, setting: str, limit: int) -> None:
    if count := sum(are_cut(tokenizer, sample.texts, limit)):
        notice(f"{count} of {sample.name} are cut at {limit} tokens ({named(setting)}).")


def count_unknown(tokenizer: Tokenizer, sample: Sample, most: float) -> None:
    """A letter that the vocabulary lacks is read as <unk>, and is never written."""
    text = unicodedata.normalize("NFKC", " ".join(text[:2000] for text in sample.texts))
    unknown = {letter for letter in set(text) if tokenizer.unk_id in tokenizer.encode(letter)}
    if not unknown:
        return
    # Such a letter is safe within a token that the user has added, so whole spellings are tried.
    suspects = Counter(chunk for chunk in text.split() if not unknown.isdisjoint(chunk))
    damaged = 0
    for chunk, count in suspects.items():
        if tokenizer.unk_id in tokenizer.encode(chunk):
            damaged += count * sum(not unknown.isdisjoint(x) for x in WORD_OR_SIGN.findall(chunk))
    if not damaged:
        return

    words = WORD_OR_SIGN.findall(text)
    commonest = Counter(letter for letter in text if letter in unknown).most_common(5)
    examples = ", ".join(repr(letter) for letter, _ in commonest)
    problem = (
        f"{damaged} of {len(words)} words in {sample.name} have letters that the model's "
        f"vocabulary lacks, such as {examples}"
    )
    if damaged > most * len(words):
        remedy = "Use a BART, such as facebook/bart-base, which can spell any text."
        raise UserError(f"{problem}. That is over the limit of {most:.0%}. {remedy}")
    notice(f"{problem}. Those letters are lost.")


def check_summaries(
    tokenizer: Tokenizer, documents: Sequence[str], best: Sequence[Hypothesis], max_len: int
) -> None:
    """After a search: count the signs of a wrong setting or of failed training."""
    texts = [tokenizer.decode(one.ids).strip() for one in best]
    of_all = f"of {len(best)} summaries"
    remedy = "Check that the model has been trained to summarize, and for long enough"

    if count := sum(1 + len(one.ids) == max_len for one in best):
        notice(f"{count} {of_all} were cut off at {named('max_len')} {max_len}. Raise it.")
    if count := texts.count(""):
        notice(f"{count} {of_all} came out empty. {remedy}, or set {named('min_len')}.")

    doubled_bos = 2 * tokenizer.bos
    if count := sum(one.ids[:2] == doubled_bos for one in best if doubled_bos):
        reason = "A bart-large does so if <s> was among its labels"
        notice(f"{count} {of_all} begin with a second <s>. {reason}.")

    repeats = max(Counter(filter(None, texts)).values(), default=0)
    if len(set(documents)) >= 5 and 2 * repeats > len(texts):
        notice(f"{repeats} {of_all} are the same text. {remedy}.")
