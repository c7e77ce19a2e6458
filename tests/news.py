"""Short news stories for the tests, from model-written templates."""

import random

from rteafor.data import Row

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


def rows(count):
    """No two report the same facts."""
    rng = random.Random(0)
    stories = {}
    while len(stories) < count:
        facts = {name: rng.choice(words.split()) for name, words in FACTS.items()}
        sentences = [rng.choice(group) for group in rng.sample(SENTENCES, len(SENTENCES))]
        document = " ".join(sentences).format(**facts)
        summary = rng.choice(SUMMARIES).format(**facts)
        stories.setdefault(str(facts), Row(str(len(stories) + 1), document, (summary,)))
    return list(stories.values())
