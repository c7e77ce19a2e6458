"""The figures of docs/results.md and the README follow from the committed scores."""

import json
import re
from statistics import fmean

import numpy as np
import pages
import pytest

from app import comparison

PAGE = pages.read("docs/results.md")
STUDY = json.loads(pages.read("results/study/results.json"))
ARTICLES = [json.loads(line) for line in pages.read("results/study/scores.jsonl").splitlines()]
SCORES = ["rouge1", "rouge2", "rougeL"]


def scores(label):
    """(seeds, articles, scores), in the order that the bootstrap draws from."""
    articles = sorted(ARTICLES, key=lambda article: article["id"])
    return np.array([article[label] for article in articles]).swapaxes(0, 1)


def rounded(values, digits=2):
    return pytest.approx(list(values), abs=0.51 * 10**-digits)


def test_the_scores_are_of_910_articles_and_hold_no_text():
    assert len({article["id"] for article in ARTICLES}) == len(ARTICLES) == 910
    for article in ARTICLES:
        assert article.keys() == {"id", *STUDY["rows"]} and article["id"].isdigit()
    assert all(scores(label).dtype == float for label in STUDY["rows"])


def test_the_means_follow_from_the_articles():
    rows = pages.table(PAGE, "| Method | Seeds")
    assert [label for label, *_ in rows] == list(STUDY["rows"])
    for label, *cells, loss, words in rows:
        runs, found = STUDY["rows"][label]["runs"], scores(label)
        assert pages.numbers(*cells) == rounded([len(found), *found.mean((0, 1))[:3]])
        assert [float(loss)] == rounded([fmean(run["validation_loss"] for run in runs)], 3)
        assert [float(words)] == rounded([fmean(run["words"] for run in runs)], 1)


def test_the_intervals_follow_from_the_articles():
    rows = pages.table(PAGE, "| Difference")
    assert len(rows) == len(STUDY["differences"])
    for names, seeds, *cells in rows:
        ours, theirs = (scores(label)[: int(seeds)] for label in names.split(" − "))
        found = comparison.intervals(ours - theirs)
        assert pages.numbers(*cells) == rounded(x for name in SCORES for x in found[name].values())


def test_the_exposure_table_is_the_saved_one():
    rows = pages.table(PAGE, "| Model")
    assert [label for label, *_ in rows] == list(STUDY["exposure"])
    for label, *cells in rows:
        assert pages.numbers(*cells) == rounded(STUDY["exposure"][label]["means"], 1)


def test_the_demo_table_is_the_saved_one():
    saved = json.loads(pages.read("results/demo-table2/results.json"))
    rows = pages.table(PAGE, "| Second view")
    assert [label for label, *_ in rows] == list(saved["rows"])
    for label, paper, demo, difference in rows:
        assert pages.numbers(paper) == saved["published"][label]
        assert pages.numbers(demo) == rounded(saved["rows"][label]["mean"][x] for x in SCORES)
        if label in saved["differences"]:
            interval = saved["differences"][label]["intervals"]["rouge1"]
            assert pages.numbers(difference) == rounded(interval.values())


def test_the_readme_repeats_the_main_measure():
    pattern = r"(\S+) ROUGE-1 and teacher forcing (\S+): a difference of (\S+ \(.*?\))"
    stated = re.search(pattern, " ".join(pages.read("README.md").split())).groups()
    means = [STUDY["rows"][label]["mean"]["rouge1"] for label in ("R-TeaFor", "teacher forcing")]
    difference, low, high = STUDY["differences"]["R-TeaFor"]["intervals"]["rouge1"].values()
    assert pages.numbers(*stated) == rounded([*means, difference, 95, low, high])
