"""Exposure bias on any data: how much worse a model goes on after one plausible mistake.

A model is forced to write the reference's opening, once as it is and once with the name that opens
another reference. Each time it then writes on, and only what it writes is scored.

    reference    After a fire, decorators repainted the museum.
    true         After a fire | , decorators repainted the museum.
    wrong        After a flood | , volunteers cleaned the museum.

The mistakes depend on the texts alone, so every model meets the same ones.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from rteafor import Summarizer
from rteafor.beam import Search
from rteafor.data import Pair, encode, spell
from rteafor.extras.explain.changes import WORD
from rteafor.support.devices import Machine
from rteafor.support.scores import rouge_by_row

COMMON = 0.3  # a word that is in this share of the other references is no name
MOST_BEFORE = 8  # words before the name
LONGEST_NAME = 3  # words
MOST_TRIED = 100  # other references, for a name that fits


class Opening(NamedTuple):
    """A reference, cut around its first name."""

    before: str
    name: str
    after: str

    @property
    def previous_word(self) -> str:
        return "".join(words_of(self.before)[-1:])


class Mistake(NamedTuple):
    row: int
    true: str  # the reference's opening
    wrong: str  # the same with another name
    rest: str  # what follows in the reference


def words_of(text: str) -> list[str]:
    return WORD.findall(text.casefold())


def opening_of(reference: str, names: set[str]) -> Opening | None:
    """None if it has no name near its start, or has nothing after that name."""
    words = list(WORD.finditer(reference))
    is_name = [word[0].casefold() in names for word in words]
    if not any(is_name[: MOST_BEFORE + 1]):
        return None
    first = last = is_name.index(True)
    while last + 1 < min(len(words), first + LONGEST_NAME) and is_name[last + 1]:
        gap = reference[words[last].end() : words[last + 1].start()]
        if not re.fullmatch(r"[ -]?", gap):  # punctuation ends a name
            break
        last += 1
    if last + 1 == len(words):
        return None
    start = words[first].start()
    end = words[last].end()
    return Opening(reference[:start], reference[start:end], reference[end:])


def mistakes(pairs: Sequence[Pair]) -> list[Mistake]:
    """One for each pair that allows it.

    A name is a word that a reference takes from its document, and that few other references have.
    """
    in_references = Counter(word for _, reference in pairs for word in set(words_of(reference)))
    most = COMMON * (len(pairs) - 1)
    openings = {}
    for row, (document, reference) in enumerate(pairs):
        names = {word for word in words_of(document) if in_references[word] - 1 < most}
        if opening := opening_of(reference, names):
            openings[row] = opening

    found = []
    everyone = list(openings.values())
    for place, (row, opening) in enumerate(openings.items()):
        own_words = set(chain.from_iterable(map(words_of, pairs[row])))
        later = range(place + 1, place + min(len(everyone), MOST_TRIED))
        others = [everyone[n % len(everyone)] for n in later]
        wrong = [other for other in others if own_words.isdisjoint(words_of(other.name))]
        # A name that followed the same word in its own reference is likelier to fit.
        fitting = [other for other in wrong if other.previous_word == opening.previous_word]
        if wrong:
            name = (fitting or wrong)[0].name
            before = opening.before
            found.append(Mistake(row, before + opening.name, before + name, opening.after))
    return found


def write_on(
    summarizer: Summarizer,
    documents: Sequence[str],
    openings: Sequence[str],
    search: Search,
    machine: Machine,
) -> list[str]:
    """What the model writes after each opening. An opening does not count toward `max_len`."""
    tokenizer = summarizer.tokenizer
    positions = summarizer.model.config.max_positions
    bos = [] if search.forced_bos is None else [search.forced_bos]
    opening_ids = {}
    for row, opening in enumerate(openings):
        ids = tokenizer.encode(spell(tokenizer, opening.strip()))
        opening_ids[row] = bos + ids[: positions // 2]
    longest = max(map(len, opening_ids.values()), default=0)
    search = replace(search, min_len=0, max_len=min(positions, longest + search.max_len))

    limit = search.max_source_len
    sources = {row: encode(tokenizer, document, limit) for row, document in enumerate(documents)}
    texts = {}
    for batch in summarizer.search_batches(sources, search, machine, opening_ids):
        for row, pool in batch.items():
            forced = tokenizer.decode(opening_ids[row])
            texts[row] = tokenizer.decode(pool[0].ids)[len(forced) :]
    return [texts[row] for row in sources]


def scores(
    summarizer: Summarizer, pairs: Sequence[Pair], found: Sequence[Mistake], machine: Machine
) -> np.ndarray:
    """(mistakes, 3): ROUGE-1 after the true opening and after the wrong one, and the drop.

    The search is greedy, so that a beam cannot hide what the model itself would do.
    """
    greedy = replace(summarizer.search, beam_size=1)
    documents = [pairs[mistake.row][0] for mistake in found]
    references = [[mistake.rest] for mistake in found]

    def rouge1_after(openings: list[str]) -> np.ndarray:
        written = write_on(summarizer, documents, openings, greedy, machine)
        return np.ravel(rouge_by_row(written, references, progress=False, kinds=["rouge1"]))

    after_true = rouge1_after([mistake.true for mistake in found])
    after_wrong = rouge1_after([mistake.wrong for mistake in found])
    return np.stack([after_true, after_wrong, after_true - after_wrong], axis=1)
