"""From each run's measurements to each row's means, and to the differences between rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rteafor.extras.comparison import Intervals, intervals
from rteafor.extras.intervals import Bounds, Interval, bounds, interval
from rteafor.support.scores import ROUGES

from .results import (
    Comparison,
    Curves,
    Difference,
    Results,
    RowDamage,
    RowExposure,
    RowOmissions,
    RowScores,
    RowWrongWord,
    RunNumbers,
    Scores,
    Table,
)

MOST_FACTS = 5  # rows with more are few, and count as having this many
QUESTIONS = "ROUGE-2 with one beam", "that gain minus the gain with more", "drop after a wrong word"
LEVEL = 100 - 5 / len(QUESTIONS)  # so that all their intervals hold together 95 times in 100
Runs = dict[str, list[RunNumbers]]  # for each row's label, a run for each seed
ByRow = Callable[[RunNumbers], Table]  # picks a run's table (test rows, columns)


def mean_scores(seeds: Sequence[Mapping[str, float]]) -> Scores:
    return {name: fmean(seed[name] for seed in seeds) for name in seeds[0]}


def mean_curve(seeds: Sequence[Sequence[float]]) -> list[float]:
    """As far as all the seeds reach."""
    return [fmean(values) for values in zip(*seeds, strict=False)]


def mean_curves(seeds: list[Curves]) -> Curves:
    curves = {}
    for name in seeds[0]:
        steps, values = zip(*(seed[name] for seed in seeds), strict=True)
        curves[name] = [mean_curve(steps), mean_curve(values)]
    return curves


def mean_by_beam(seeds: list[dict[str, Scores]]) -> dict[str, Scores]:
    return {size: mean_scores([seed[size] for seed in seeds]) for size in seeds[0]}


def rouge_by_row(run: RunNumbers) -> Table:
    return run["scores"]["by_row"]


def greedy_by_row(run: RunNumbers) -> Table:
    return run["greedy"]


def wrong_word_by_row(run: RunNumbers) -> Table:
    return run["wrong_word"]["by_row"]


@dataclass
class Study:
    runs: Runs
    comparisons: list[Comparison]

    def results(self, kinds: list[str]) -> Results:
        runs = self.runs
        results = Results(differences={})
        if "scores" in kinds:
            results["rows"] = {label: self.scores(label) for label in runs}
            results["differences"] = self.differences(with_facts="facts" in kinds)
        if "greedy" in kinds:
            results["greedy"] = {label: self.greedy(label) for label in runs}
            results["questions"] = {" minus ".join(x): self.answers(x) for x in self.comparisons}
        if "damage" in kinds:
            results["damage"] = {label: self.damage(label) for label in runs}
        if "wrong_word" in kinds:
            results["wrong_word"] = self.wrong_word()
        if "exposure" in kinds:
            results["exposure"] = {label: self.exposure(label) for label in runs}
        if "facts" in kinds:
            results["facts"] = {label: self.names(label) for label in runs}
        if "curves" in kinds:
            results["curves"] = {x: mean_curves([run["curves"] for run in runs[x]]) for x in runs}
        if "beams" in kinds:
            results["beams"] = {x: mean_by_beam([run["beams"] for run in runs[x]]) for x in runs}
        if "widths" in kinds:
            results["widths"] = {x: mean_by_beam([run["widths"] for run in runs[x]]) for x in runs}
        if "lengths" in kinds:
            results["lengths"] = {label: runs[label][0]["lengths"] for label in runs}
        return results

    def table(self, label: str, by_row: ByRow) -> np.ndarray:
        """(seeds, test rows, columns)"""
        return np.array([by_row(run) for run in self.runs[label]])

    def gaps(self, comparison: Comparison, by_row: ByRow) -> np.ndarray:
        label, baseline = comparison
        return self.table(label, by_row) - self.table(baseline, by_row)

    def documents(self, label: str) -> list[int]:
        return self.runs[label][0]["documents"]

    def documents_with_a_mistake(self, label: str) -> list[int]:
        documents = self.documents(label)
        return [documents[row] for row in self.runs[label][0]["wrong_word"]["rows"]]

    def against(
        self, label: str, by_row: ByRow, documents: list[int] | None = None
    ) -> dict[str, list[Bounds]]:
        """A row's intervals against each of its baselines. By default, they are of all rows."""
        documents = documents or self.documents(label)
        found = {}
        for row, baseline in self.comparisons:
            if row == label:
                found[baseline] = bounds(self.gaps((row, baseline), by_row), documents)
        return found

    def scores(self, label: str) -> RowScores:
        seeds = [run["scores"] for run in self.runs[label]]
        mean = mean_scores([seed["metrics"] for seed in seeds])
        return RowScores(mean=mean, runs=[seed["facts"] for seed in seeds])

    def greedy(self, label: str) -> Scores:
        means = self.table(label, greedy_by_row).mean((0, 1)).tolist()
        return dict(zip(ROUGES, means, strict=True))

    def answers(self, comparison: Comparison) -> list[Interval]:
        """To the QUESTIONS, as one row's figure minus its baseline's."""
        label, _ = comparison
        rouge2 = list(ROUGES).index("rouge2")
        greedy = self.gaps(comparison, greedy_by_row)[..., rouge2]
        with_beams = self.gaps(comparison, rouge_by_row)[..., rouge2]
        documents = self.documents(label)
        found = [interval(gaps, documents, LEVEL) for gaps in (greedy, greedy - with_beams)]
        if documents := self.documents_with_a_mistake(label):
            drops = self.gaps(comparison, wrong_word_by_row)[..., -1]
            found.append(interval(drops, documents, LEVEL))
        return found

    def damage(self, label: str) -> RowDamage:
        def by_row(run: RunNumbers) -> Table:
            return run["damage"]

        seeds = self.table(label, by_row).mean(1).round(3).tolist()
        return RowDamage(seeds=seeds, against=self.against(label, by_row))

    def wrong_word(self) -> dict[str, RowWrongWord]:
        """It is empty if no test row allows a mistake."""
        found = {}
        for label in self.runs:
            if documents := self.documents_with_a_mistake(label):
                table = self.table(label, wrong_word_by_row)
                found[label] = RowWrongWord(
                    means=table.mean((0, 1)).tolist(),
                    rows=len(documents),
                    drop=bounds(table, documents)[-1],
                    against=self.against(label, wrong_word_by_row, documents),
                )
        return found

    def exposure(self, label: str) -> RowExposure:
        def by_row(run: RunNumbers) -> Table:
            return run["exposure"]["by_row"]

        seeds = [run["exposure"] for run in self.runs[label]]
        return RowExposure(
            means=self.table(label, by_row).mean((0, 1)).tolist(),
            against=self.against(label, by_row),
            reaching=mean_curve([seed["reaching"] for seed in seeds]),
            true=mean_curve([seed["true"] for seed in seeds]),
            own=mean_curve([seed["own"] for seed in seeds]),
            distributions=mean_curve([seed["distributions"] for seed in seeds]),
            outputs=mean_curve([seed["outputs"] for seed in seeds]),
        )

    def names(self, label: str) -> RowOmissions:
        def by_row(run: RunNumbers) -> Table:
            return run["facts"]["by_row"]

        return RowOmissions(
            means=self.table(label, by_row).mean((0, 1)).tolist(),
            against=self.against(label, by_row),
            references=fmean(run["facts"]["references"] for run in self.runs[label]),
        )

    def differences(self, with_facts: bool) -> dict[str, Difference]:
        """In ROUGE. A row's first comparison goes by the row's label alone."""
        found = {}
        for label, baseline in self.comparisons:
            gaps = self.gaps((label, baseline), rouge_by_row)
            difference = Difference(
                row=label,
                baseline=baseline,
                seeds=len(gaps),
                intervals=intervals(gaps, self.documents(label)),
            )
            if with_facts:
                difference["by_facts"] = self.by_facts(label, gaps)
            found[f"{label} minus {baseline}" if label in found else label] = difference
        return found

    def by_facts(self, label: str, gaps: np.ndarray) -> dict[str, Intervals]:
        """The same intervals for the rows of WebNLG that have one fact, two facts and so on."""
        counts = np.minimum(self.runs[label][0]["facts"]["counts"], MOST_FACTS)
        documents = np.array(self.documents(label))
        found = {}
        for count in np.unique(counts):
            rows = counts == count
            found[str(count)] = intervals(gaps[:, rows], documents[rows].tolist())
        return found
