"""The demo: local news made from templates, and a tiny PEGASUS with a vocabulary of its own."""

import random
from dataclasses import replace

from ...data import Pair
from ...support.summarizer import Summarizer
from ...support.tiny import TINY, from_scratch, learn_tokenizer
from .rows import Row

SIZES = {"train": 4000, "validation": 100, "test": 200}
# Smaller than --model tiny, and with torch's own random weights: templates are quickly learned.
CONFIG = replace(TINY, width=96, ff_width=256, max_positions=128, from_scratch=False)
FACTS = {
    "who": "volunteers students engineers farmers soldiers builders teachers sailors artists",
    "did": "repaired rebuilt reopened repainted cleaned inspected restored strengthened",
    "what": "bridge library harbour school station museum church mill theatre market tower clinic",
    "town": "Ashford Bristol Carlisle Derby Exeter Leeds Norwich Oxford Preston Truro Whitby York",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "why": "storm flood fire landslide blizzard collision",
}
# An article takes one sentence from each group, in any order. The last two groups are noise.
SENTENCES = [
    ["The {what} in {town} has been {did}.", "People in {town} saw their {what} being {did}."],
    [
        "The work was done by {who}.",
        "A team of {who} took on the job.",
        "Local {who} led the effort.",
    ],
    ["They finished on {day}.", "By {day} evening it was over.", "{day} was the last day of work."],
    ["A {why} had caused the damage.", "It had been shut since the {why}."],
    ["The council thanked everyone.", "Nobody was hurt.", "The cost is not yet known."],
    ["Shops stayed open as usual.", "More work is planned next year.", "A small crowd watched."],
]
SUMMARIES = [
    "The {what} in {town} was {did} by {who} on {day} after a {why}.",
    "After a {why}, {who} {did} the {what} in {town} on {day}.",
]


def corpus() -> dict[str, list[Row]]:
    """No two articles report the same facts, so those of the test split are truly unseen."""
    rng = random.Random(0)
    stories: dict[str, Row] = {}
    while len(stories) < sum(SIZES.values()):
        facts = {name: rng.choice(words.split()) for name, words in FACTS.items()}
        sentences = [rng.choice(group) for group in rng.sample(SENTENCES, len(SENTENCES))]
        article = " ".join(sentences)
        summary = rng.choice(SUMMARIES)
        row = Row(str(len(stories) + 1), article.format(**facts), (summary.format(**facts),))
        stories.setdefault(str(facts), row)
    rows = iter(stories.values())
    return {split: [next(rows) for _ in range(size)] for split, size in SIZES.items()}


def pairs(split: str) -> list[Pair]:
    return [(row.document, row.summary) for row in corpus()[split]]


def untrained(pairs: list[Pair], seed: int = 0) -> Summarizer:
    texts = [text for pair in pairs for text in pair]
    # SentencePiece makes a word one piece only if it has seen the word with several endings.
    words = sorted({word.strip(".,") for text in texts for word in text.split()})
    texts += [word + ending for word in words for ending in ".,"]
    return from_scratch(CONFIG, learn_tokenizer(texts, 256), seed)
