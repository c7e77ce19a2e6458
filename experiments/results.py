"""The shapes of what an experiment stores: each run's measurements, and results.json.

A table of numbers is a list of its rows. A recipe takes only some measures, so most keys may be
missing.
"""

from typing import NotRequired, Required, TypedDict

from rteafor.extras.comparison import Intervals
from rteafor.extras.intervals import Bounds, Interval
from rteafor.support.flags import Flags

FORMAT_VERSION = 1  # of a kept run, and of results.json

Table = list[list[float]]
Scores = dict[str, float]  # ROUGE-1 and so on
Curves = dict[str, Table]  # for each metric of the log, a row of steps and a row of values
Comparison = tuple[str, str]  # the labels of a row, and of the baseline that it is compared with

# ---- One run. ------------------------------------------------------------------------------------


class RunFacts(TypedDict):
    """It holds the run's Scores too."""

    seed: int
    precision: NotRequired[str]
    hardware: str
    seconds: float
    updates: NotRequired[int]
    validation_loss: float
    words: float  # in a summary, on average


class RunScores(TypedDict):
    metrics: Scores
    facts: RunFacts
    by_row: Table  # (rows, scores)


class Exposure(TypedDict):
    reaching: NotRequired[list[float]]  # how many rows reach each step
    true: list[float]  # % right at each step, after the true prefix
    own: list[float]  # and after the model's own
    distributions: list[float]  # histograms of the cosine between what follows the two
    outputs: list[float]


class RunExposure(Exposure):
    by_row: Table  # (rows, 4): each row's means of the four


class RunOmissions(TypedDict):
    counts: list[int]  # of each row's facts
    by_row: Table  # (rows, 1): the % of their names that the summary leaves out
    references: float  # the same for the references, on average


class RunWrongWord(TypedDict):
    rows: list[int]  # the places of the test rows that allow a mistake
    by_row: Table  # (those rows, 3): ROUGE-1 after the true and the wrong opening, and the drop


class LengthTrial(TypedDict):
    flags: Flags
    scores: Scores
    mean: float


class RunNumbers(TypedDict, total=False):
    format_version: int
    command: str
    code: list[str]
    measures: int  # their version
    result: str  # the name of the result that was measured
    measured_by: str  # the fingerprint of the code that did so
    documents: Required[list[int]]  # for each row, a number that the rows of a document share
    scores: RunScores
    greedy: Table  # (rows, scores), with one beam
    damage: Table  # (rows, conditions)
    wrong_word: RunWrongWord
    exposure: RunExposure
    curves: Curves
    facts: RunOmissions
    beams: dict[str, Scores]  # by the beam's size
    widths: dict[str, Scores]
    lengths: list[LengthTrial]


# ---- All the seeds of one row. -------------------------------------------------------------------


class RowScores(TypedDict):
    mean: Scores
    runs: list[RunFacts]


class Compared(TypedDict):
    against: dict[str, list[Bounds]]  # for each baseline, an interval for each column


class RowDamage(Compared):
    seeds: Table  # (seeds, conditions)


class RowExposure(Exposure, Compared):
    means: list[float]


class RowWrongWord(Compared):
    means: list[float]
    rows: int  # how many test rows they are of
    drop: Bounds


class RowOmissions(Compared):
    means: list[float]
    references: float


class Difference(TypedDict):
    row: str
    baseline: str
    seeds: int
    intervals: Intervals
    by_facts: NotRequired[dict[str, Intervals]]


class Results(TypedDict, total=False):
    """results.json. From `rows` on, each is by the label of its row."""

    format_version: int
    commit: str  # only in our own studies, under results/
    recipe: str
    title: str
    flags: str
    commands: list[str]
    resumed: list[str]  # the commands whose runs other code made, wholly or in part
    inputs: dict[str, dict[str, str]]  # for each run, the fingerprints of its data and its model
    pictured: list[str]
    samples: list[dict[str, str]]
    rows: dict[str, RowScores]
    differences: dict[str, Difference]
    published: dict[str, tuple[float, float, float]]
    greedy: dict[str, Scores]
    questions: dict[str, list[Interval]]  # by comparison. Each is one of seeds.QUESTIONS
    damage: dict[str, RowDamage]
    wrong_word: dict[str, RowWrongWord]
    exposure: dict[str, RowExposure]
    curves: dict[str, Curves]
    facts: dict[str, RowOmissions]
    beams: dict[str, dict[str, Scores]]
    widths: dict[str, dict[str, Scores]]
    lengths: dict[str, list[LengthTrial]]
