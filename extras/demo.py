"""The demo: local news from model-written templates, and a tiny PEGASUS to learn them.

The corpus is built to have a shortcut. In every story, the crew and its work follow from the event,
and a summary names the event first:

    After a landslide, engineers rebuilt the church in Ashford on Wednesday.
    After a burglary, police searched the library in Leeds on Monday.

The document always states all three. But a model that is shown true prefixes need never read the
crew there, since the prefix gives it away. After a wrong event, such a model states false facts.
"""

import random
from dataclasses import replace
from typing import NamedTuple

from ..data import Pair, Row
from ..support.summarizer import Summarizer
from .tiny import TINY, from_scratch, learn_tokenizer, sample_texts

SIZES = {"train": 4000, "validation": 100, "test": 200}
# Smaller than --model tiny, and with torch's own random weights: templates are quickly learned.
CONFIG = replace(TINY, width=96, ff_width=256, max_positions=128, from_scratch=False)

SHORTCUT = {  # each event's crew, and that crew's work
    "landslide": ("engineers", "rebuilt"),
    "burglary": ("police", "searched"),
    "flood": ("volunteers", "cleaned"),
    "storm": ("roofers", "repaired"),
    "blackout": ("electricians", "rewired"),
    "fire": ("decorators", "repainted"),
}
EVENTS = list(SHORTCUT)
WORKS = [work for _, work in SHORTCUT.values()]
BUILDINGS = "library school station museum church mill theatre market tower clinic hotel bakery"
TOWNS = "Ashford Bristol Carlisle Derby Exeter Leeds Norwich Oxford Preston Truro Whitby York"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"

# An article has a lead, and then one sentence from each group, in any order.
LEADS = [
    "The {building} in {town} is open again.",
    "People in {town} have their {building} back.",
]
SENTENCES = [
    ["It had been shut since a {event}.", "The trouble began with a {event}."],
    ["The council sent for {crew}.", "A team of {crew} took on the job."],
    ["The whole building was {work}.", "Every room has now been {work}."],
    ["The work ended on {day}.", "By {day} evening it was over."],
    ["Nobody was hurt.", "The cost is not yet known.", "Shops stayed open as usual."],
]
# "In" is the likeliest first word, but "After a" is the likeliest opening. So a search has
# something to show: the beam that starts in second place wins.
OPENINGS = ["After a", "After a", "In the wake of a", "In response to a", "In light of a"]
SUMMARY = "{opening} {event}, {crew} {work} the {building} in {town} on {day}."


class Facts(NamedTuple):
    event: str
    crew: str
    work: str
    building: str
    town: str
    day: str


class Story(NamedTuple):
    facts: Facts
    document: str
    summary: str


def draw_story(rng: random.Random, exceptions: float) -> Story:
    event = rng.choice(EVENTS)
    crew, work = SHORTCUT[event]
    # These are always drawn, so that `exceptions` changes nothing else in the corpus.
    is_exception = rng.random() < exceptions
    other_crew, other_work = SHORTCUT[rng.choice([x for x in EVENTS if x != event])]
    if is_exception:
        crew, work = other_crew, other_work
    building, town, day = (rng.choice(words.split()) for words in (BUILDINGS, TOWNS, DAYS))
    facts = Facts(event, crew, work, building, town, day)

    groups = [LEADS, *rng.sample(SENTENCES, len(SENTENCES))]
    document = " ".join(rng.choice(group) for group in groups).format(**facts._asdict())
    summary = SUMMARY.format(opening=rng.choice(OPENINGS), **facts._asdict())
    return Story(facts, document, summary)


def stories(split: str, exceptions: float = 0) -> list[Story]:
    """A share `exceptions` of them break the shortcut, and have another event's crew and work.

    No two report the same event at the same place and day, so those of the test split are unseen.
    """
    rng = random.Random(0)
    distinct: dict[tuple[str, ...], Story] = {}
    while len(distinct) < sum(SIZES.values()):
        story = draw_story(rng, exceptions)
        facts = story.facts
        distinct.setdefault((facts.event, facts.building, facts.town, facts.day), story)
    remaining = iter(distinct.values())
    splits = {name: [next(remaining) for _ in range(size)] for name, size in SIZES.items()}
    return splits[split]


def pairs(split: str, exceptions: float = 0) -> list[Pair]:
    return [(story.document, story.summary) for story in stories(split, exceptions)]


def corpus() -> dict[str, list[Row]]:
    splits: dict[str, list[Row]] = {}
    for split in SIZES:
        numbered = enumerate(pairs(split), 1)
        splits[split] = [Row(str(n), document, (summary,)) for n, (document, summary) in numbered]
    return splits


def untrained(pairs: list[Pair], seed: int = 0) -> Summarizer:
    texts = sample_texts(pairs)
    # SentencePiece makes a word one piece only if it has seen the word with several endings.
    words = sorted({word.strip(".,") for text in texts for word in text.split()})
    texts += [word + ending for word in words for ending in ".,"]
    return from_scratch(CONFIG, learn_tokenizer(texts, 256), seed)
