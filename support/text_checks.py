"""What a model will lose of the texts that it is given, and what is amiss in those it writes."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

import regex

from ..beam import Hypothesis
from ..data import Pair, encode
from .messages import UserError, named, notice
from .scores import WORD
from .tokenizer import MOST_READ, Tokenizer

if TYPE_CHECKING:
    from ..rteafor import Recipe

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


def check_pairs(tokenizer: Tokenizer, pairs: Sequence[Pair], recipe: "Recipe") -> None:
    """Before training: count what will be cut or lost, and refuse text that cannot be spelled."""
    documents = sample_of([document for document, _ in pairs], "documents")
    summaries = sample_of([summary for _, summary in pairs], "summaries")
    for sample in summaries, documents:
        count_unknown(tokenizer, sample, most=MOST_UNKNOWN)
    count_cut(tokenizer, documents, "max_source_len", recipe.max_source_len)
    spelled = [summary.replace("\n", tokenizer.newline) for summary in summaries.texts]
    summaries = summaries._replace(texts=spelled)
    count_cut(tokenizer, summaries, "max_target_len", recipe.max_target_len)


def check_documents(tokenizer: Tokenizer, texts: Sequence[str], max_source_len: int) -> None:
    """Before a search: count what will be cut or lost."""
    documents = sample_of(texts, "documents")
    count_unknown(tokenizer, documents, most=1)
    count_cut(tokenizer, documents, "max_source_len", max_source_len)


def is_cut(tokenizer: Tokenizer, text: str, limit: int) -> bool:
    return len(text) > MOST_READ or len(encode(tokenizer, text, limit + 1)) > limit


def count_cut(tokenizer: Tokenizer, sample: Sample, setting: str, limit: int) -> None:
    if count := sum(is_cut(tokenizer, text, limit) for text in sample.texts):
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
    retrain = f"Train for longer, or change {named('lr')}"

    if count := sum(1 + len(one.ids) == max_len for one in best):
        notice(f"{count} {of_all} were cut off at {named('max_len')} {max_len}. Raise it.")
    if count := texts.count(""):
        notice(f"{count} {of_all} came out empty. {retrain}, or set {named('min_len')}.")

    doubled_bos = 2 * tokenizer.bos
    if count := sum(one.ids[:2] == doubled_bos for one in best if doubled_bos):
        reason = "A bart-large does so if <s> was among its labels"
        notice(f"{count} {of_all} begin with a second <s>. {reason}. Train it again.")

    repeats = max(Counter(filter(None, texts)).values(), default=0)
    if len(set(documents)) >= 5 and 2 * repeats > len(texts):
        notice(f"{repeats} {of_all} are the same text. {retrain}.")
