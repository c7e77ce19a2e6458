"""The figures of docs/results.md, and those quoted from it, follow from the committed runs."""

import json
import re
import shutil
from statistics import fmean

import numpy as np
import pages
import pytest
import tiny

from app.scoring import comparison
from experiments import kept
from experiments.cli import main

PAGE = pages.read("docs/results.md")
KEPT = tiny.ROOT / "results/headlines/kept"


def runs(label):
    name = re.sub(r"\W+", "-", label.lower().replace("α", "alpha"))
    files = sorted(KEPT.glob(f"{name}-seed-*.json"))
    assert len(files) == 5
    return [json.loads(file.read_bytes()) for file in files]


def by_row(label):
    """ROUGE-1, and accuracy after the model's own wrong words: each (seeds, rows, 1)."""
    rouge = np.array([run["scores"]["by_row"] for run in runs(label)])
    return rouge[..., :1], np.array([run["damage"] for run in runs(label)])[..., -1:]


def rounded(values):
    return pytest.approx(list(values), abs=0.0055)


def test_the_kept_runs_are_of_all_the_test_rows_and_of_todays_measures():
    for file in tiny.ROOT.glob("results/*/kept/*.json"):
        run = json.loads(file.read_bytes())
        ids = (file.parent / "test-ids.txt").read_text().split()
        assert len(run["scores"]["by_row"]) == len(set(ids)) == 1500
        assert run["measures"] == kept.measuring_code()


def test_the_means_follow_from_the_runs():
    rows = pages.table(PAGE, "| Method | ROUGE-1")
    assert len(rows) >= 3
    for label, *cells in rows:
        facts = [run["scores"]["facts"] for run in runs(label)]
        names = "rouge1", "validation_loss", "words"
        rouge, loss, words = (fmean(run[name] for run in facts) for name in names)
        right = np.mean([run["damage"] for run in runs(label)], (0, 1))[[0, -1]]
        assert pages.numbers(*cells) == rounded([rouge, *right, loss, words])


def test_the_intervals_follow_from_the_runs():
    rows = pages.table(PAGE, "| Difference")
    assert len(rows) >= 3
    for label, *cells in rows:
        ours, theirs = map(by_row, label.split(" minus "))
        for cell, gaps in zip(cells, np.subtract(ours, theirs), strict=True):
            assert pages.numbers(cell) == rounded([gaps.mean(), *comparison.bounds(gaps)[:, 0]])


@pytest.mark.parametrize("name", ["README.md", "docs/method.md", "docs/tour.ipynb"])
def test_the_deciding_figures_are_quoted_as_they_stand(name):
    stated = {label: rouge for label, rouge, _ in pages.table(PAGE, "| Difference")}
    text = " ".join(pages.read(name).split())
    assert stated["R-TeaFor minus teacher forcing"] in text
    assert stated["R-TeaFor minus masking alone"] in text


def test_the_sentence_on_160_rows_of_xsum():
    found = json.loads(pages.read("results/study/results.json"))["differences"]["R-TeaFor, best"]
    stated = "{difference:+.2f} ({low:+.2f} to {high:+.2f})".format(**found["intervals"]["rouge1"])
    assert stated.replace("-", "−") in PAGE


@pytest.mark.parametrize(
    ("recipe", "name"), [("headlines", "headlines"), ("study", "study"), ("table2", "demo-table2")]
)
def test_the_reports_are_made_from_the_saved_numbers(command, tmp_path, recipe, name):
    folder = shutil.copytree(tiny.ROOT / "results" / name, tmp_path / name)
    out = command(recipe, "--redraw", "--out", folder, main=main).out
    assert out.startswith(pages.read(f"results/{name}/report.txt"))
