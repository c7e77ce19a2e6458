"""Force one wrong word into a summary of the demo, let a model write on, and check its facts."""

from collections.abc import Iterator
from typing import NamedTuple

from rteafor import Summarizer
from rteafor.app.files.demo import FACTS
from rteafor.data import Pair
from rteafor.support.explain.changes import WORD, wrong_word

KINDS = {word: set(words.split()) for words in FACTS.values() for word in words.split()}


class Trial(NamedTuple):
    example: int
    place: int  # of the wrong word
    facts: dict[int, bool]  # for each later fact, by its distance in words, whether it is right

    @property
    def recovers(self) -> bool:
        return all(self.facts.values())


def trials(summarizer: Summarizer, pairs: list[Pair], is_wrong: bool = True) -> Iterator[Trial]:
    """At every word of every summary that a fact follows. The wrong word is the page's."""
    cases = []
    prefixes = []
    for example, (document, summary) in enumerate(pairs):
        words = list(WORD.finditer(summary))
        for place, word in enumerate(words[:-1]):
            wrong = wrong_word(document, summary, word[0], place) if is_wrong else word[0]
            cases.append((example, place, [later[0] for later in words[place + 1 :]]))
            prefixes.append(summary[: word.start()] + wrong)
    documents = [pairs[example][0] for example, _, _ in cases]
    search = {"beam_size": 1, "max_len": 48, "decode_batch": 256, "precision": "fp32"}
    summaries = summarizer.summarize(documents, prefix=prefixes, progress=False, **search)
    for (example, place, later), prefix, text in zip(cases, prefixes, summaries, strict=True):
        written = set(WORD.findall(text[len(prefix) :]))  # a fact is right if it has no rival there
        facts = {n: written & KINDS[x] == {x} for n, x in enumerate(later, 1) if x in KINDS}
        yield Trial(example, place, facts)


def curve(found: list[Trial]) -> dict[int, float]:
    """The % of facts that are right, by their distance from the forced word."""
    by_distance: dict[int, list[bool]] = {}
    for trial in found:
        for distance, is_right in trial.facts.items():
            by_distance.setdefault(distance, []).append(is_right)
    return {n: 100 * sum(right) / len(right) for n, right in sorted(by_distance.items())}
