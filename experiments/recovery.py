"""Force a wrong event into a summary of the demo, let a model write on, and check its facts."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import rteafor
from rteafor.extras.demo import EVENTS, Story
from rteafor.support.flags import Flags
from rteafor.support.sizing import choose_machine

from .wrong_word import write_on

CPU: Flags = {"device": "cpu", "precision": "fp32", "progress": False}


class Outcome(NamedTuple):
    alone: list[str]  # what a model writes by itself
    forced: list[str]  # and after the wrong event
    rouge1: float  # of the first
    right_alone: float  # the % of those whose facts are all right
    right_after: float  # the % of the second whose later facts are all right


def wrong_event(story: Story, number: int) -> str:
    """Each of the other events in turn, so that every model meets the same mistakes."""
    others = [event for event in EVENTS if event != story.facts.event]
    return others[number % len(others)]


def later_facts(summary: str) -> str:
    """All that follows the event: the crew, its work, the building, the town and the day."""
    return summary.partition(",")[2]


def measure(summarizer: rteafor.Summarizer, stories: Sequence[Story]) -> Outcome:
    documents = [story.document for story in stories]
    alone = summarizer.summarize(documents, **CPU)
    openings = [f"After a {wrong_event(story, n)}," for n, story in enumerate(stories)]
    machine = choose_machine(summarizer.model.config, summarizer.search, CPU)
    rests = write_on(summarizer, documents, openings, summarizer.search, machine)
    forced = [opening + rest for opening, rest in zip(openings, rests, strict=True)]

    right_alone = []
    right_after = []
    for story, by_itself, after_mistake in zip(stories, alone, forced, strict=True):
        truth = later_facts(story.summary)
        right_alone.append(by_itself.endswith(f" {story.facts.event},{truth}"))
        right_after.append(later_facts(after_mistake) == truth)
    rouge1 = rteafor.rouge(alone, [story.summary for story in stories])["rouge1"]
    return Outcome(alone, forced, rouge1, 100 * fmean(right_alone), 100 * fmean(right_after))
