"""The figures of docs/results.md and the README follow from the committed numbers."""

import json
import shutil
from statistics import fmean

import numpy as np
import pages
import pytest
import tiny

from app.scoring import comparison
from app.scoring.scores import NAMES
from experiments.cli import main
from experiments.damage import LABELS

PAGE = pages.read("docs/results.md")
STUDY = json.loads(pages.read("results/study/results.json"))
ARTICLES = [json.loads(line) for line in pages.read("results/study/scores.jsonl").splitlines()]


def scores(label):
    """(seeds, articles, scores)."""
    return np.array([article[label] for article in ARTICLES]).swapaxes(0, 1)


def accuracies(label):
    return np.mean(STUDY["damage"][label]["seeds"], axis=0)


def differences(weights):
    """For each measure, the difference and its bounds."""
    ours, theirs = f"R-TeaFor, {weights}", f"teacher forcing, {weights}"
    rouge = comparison.intervals(scores(ours) - scores(theirs))
    gaps, bounds = accuracies(ours) - accuracies(theirs), STUDY["damage"][ours]["bounds"]
    found = {NAMES[name]: list(rouge[name].values()) for name in NAMES}
    return found | {label: [gaps[n], *bounds[n]] for n, label in enumerate(LABELS)}


def rounded(values):
    return pytest.approx(list(values), abs=0.0055)


def test_the_scores_are_of_910_articles_and_hold_no_text():
    assert len({article["id"] for article in ARTICLES}) == len(ARTICLES) == 910
    for article in ARTICLES:
        assert article.keys() == {"id", *STUDY["rows"]} and article["id"].isdigit()
    assert all(scores(label).dtype == float for label in STUDY["rows"])


def test_the_means_follow_from_the_articles():
    rows = pages.table(PAGE, "| Weights")
    assert [label for label, *_ in rows] == list(STUDY["rows"])
    for label, *cells in rows:
        loss = fmean(run["validation_loss"] for run in STUDY["rows"][label]["runs"])
        expected = [loss, scores(label).mean((0, 1))[0], *accuracies(label)[[0, -1]]]
        assert pages.numbers(*cells) == rounded(expected)


def test_the_intervals_follow_from_the_articles():
    best, last = differences("best"), differences("last")
    rows = pages.table(PAGE, "| R-TeaFor minus")
    assert len(rows) == 8
    for label, *cells in rows:
        assert pages.numbers(*cells) == rounded([*best[label], *last[label]])


@pytest.mark.parametrize("name", ["README.md", "docs/tour.ipynb"])
def test_the_headline_figures_are_the_pages(name):
    stated = {label: best for label, best, _ in pages.table(PAGE, "| R-TeaFor minus")}
    text = " ".join(pages.read(name).split())
    assert stated["30% own"] in text and stated["ROUGE-1"] in text


@pytest.mark.parametrize(("recipe", "name"), [("study", "study"), ("table2", "demo-table2")])
def test_the_reports_are_made_from_the_saved_numbers(command, tmp_path, recipe, name):
    folder = shutil.copytree(tiny.ROOT / "results" / name, tmp_path / name)
    out = command(recipe, "--redraw", "--out", folder, main=main).out
    assert out.startswith(pages.read(f"results/{name}/report.txt"))
