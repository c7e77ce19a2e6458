"""The shapes of what the page shows. They reach page.js as JSON."""

from typing import Literal, TypedDict


class Bar(TypedDict):
    """A token that could come next, and its probability in each view."""

    id: int
    name: str
    p: float
    q: float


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
    bars: list[Bar]  # those tokens, and the label


class Choice(TypedDict):
    kind: Literal["true", "mistake", "runner-up", "document", "mask"]
    text: str


class Word(TypedDict):
    """A word of the summary, and what can stand in its place."""

    start: int
    end: int
    choices: list[Choice]


class Line(TypedDict):
    text: str
    marks: list[tuple[int, int]]  # the start and the end of each word that the other line lacks


class Outcome(TypedDict):
    """A model's two texts, each from the start of the summary."""

    changed: Line  # with a choice in the word's place
    usual: Line  # with the true word


class Candidate(TypedDict):
    """A beam of the step before, with one more word."""

    beam: int
    word: str
    score: float
    fate: Literal["beam", "pool", "dropped", "banned"]
    reason: str  # the rule that dropped it or banned it
    pool_score: float | None  # if it has entered the pool


class SearchStep(TypedDict):
    candidates: list[Candidate]  # best first
    notes: list[str]  # the rules that acted on the whole step
    has_new_leader: bool  # whether the best beam comes from one that was not the best


class ModelFigures(TypedDict):
    about: str  # what the model is
    tokens: list[Token]
    loss: dict[str, float]
    changes: list[list[Outcome]]  # for each word, and for each of its choices
    steps: list[SearchStep]
    first_shown: int  # the step that the search opens on, counted from 1
    written: str  # the search's result
    search: dict[str, object]  # its settings
