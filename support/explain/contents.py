"""The shapes of what the page shows. They reach page.js as JSON."""

from typing import Literal, TypedDict


class Token(TypedDict):
    """One position of the two views."""

    label: str
    id: int  # the label's
    true: str  # the input there, in each view
    masked: str
    p: float  # the label's probability, in each view
    q: float
    nll_p: float
    nll_q: float
    kl: float
    top_p: list[tuple[str, float]]  # the five likeliest tokens
    top_q: list[tuple[str, float]]
    bars: list[tuple[str, float, float]]  # those tokens, with their p and their q


class Choice(TypedDict):
    kind: Literal["true", "runner-up", "document", "mask"]
    text: str


class Word(TypedDict):
    """A word of the summary, and what can stand in its place."""

    start: int
    end: int
    choices: list[Choice]


# A stretch of what a model writes after a choice, against what it writes after the true word.
Part = tuple[str, Literal["same", "new", "lost"]]


class Extension(TypedDict):
    """A beam of the step before, with one more word."""

    beam: int
    word: str
    score: float


class Candidate(Extension):
    pooled: float | None  # its score in the pool, if it has entered it
    kept: bool  # as a beam


class SearchStep(TypedDict):
    candidates: list[Candidate]
    banned: list[Extension]


class ModelFigures(TypedDict):
    tokens: list[Token]
    loss: dict[str, float]
    changes: list[list[list[Part]]]  # for each word, and for each of its choices
    steps: list[SearchStep]
    written: str  # the search's result
    search: dict[str, object]  # its settings
