"""The figures of docs/results.md, and those quoted from it, follow from the committed runs."""

import json
import re
import shutil
from statistics import fmean

import numpy as np
import pages
import pytest
import tiny

from experiments.cli import main
from experiments.recipes import RTEAFOR, TEACHER, after
from rteafor.support.intervals import bounds

PAGE = pages.read("docs/results.md")
SEEDS = {"headlines": 5, "pretrained": 3}
HEADLINES = {label: cells for label, *cells in pages.table(PAGE, "| ROUGE-1 | `tiny`")}
GAPS = pages.table(PAGE, "| Difference | Epochs")


def by_row(part, score, label):
    """(seeds, rows, 1)"""
    scores = json.loads(pages.read(f"results/{part}/by_row.json"))[score]
    return np.array(scores[label.replace("α =", "alpha")])[..., None]


def rouge1(part, label):
    found = by_row(part, "rouge1", label)
    assert len(found) == SEEDS[part]
    return found


def rounded(values, digits=2):
    return pytest.approx(list(values), abs=0.55 / 10**digits)


def stated(before, behind):
    return pages.numbers(re.search(f"{before} (.*?){behind}", " ".join(PAGE.split()))[1])


@pytest.fixture(scope="module")
def saved():
    return json.loads(pages.read("results/webnlg/results.json"))


def test_the_recipe_still_plans_the_runs_that_were_made(command, saved):
    planned = command("webnlg", "--list", main=main).out.replace(" --precision fp32", "")
    assert planned.splitlines() == saved["commands"]


def test_the_means_on_webnlg_follow_from_the_runs(saved):
    table = {after(x, n): cells for x, n, *cells in pages.table(PAGE, "| Method | Epochs")}
    for label, row in saved["rows"].items():
        means = [by_row("webnlg", score, label).mean() for score in ("rouge1", "rouge2")]
        means += [fmean(run[x] for run in row["runs"]) for x in ("validation_loss", "words")]
        means += saved["facts"][label]["means"]
        assert pages.numbers(*table[label][:3]) == rounded(means[:3])
        assert pages.numbers(*table[label][3:]) == rounded(means[3:], digits=1)


def interval(score, ours, theirs):
    gaps = by_row("webnlg", score, ours) - by_row("webnlg", score, theirs)
    documents = json.loads(pages.read("results/webnlg/by_row.json"))["documents"]
    return [gaps.mean(), *bounds(gaps, documents)[0]]


def test_the_differences_on_webnlg_follow_from_the_runs():
    for label, epochs, *cells in GAPS:
        rows = [after(method, epochs) for method in label.split(" minus ")]
        expected = interval("rouge2", *rows) + interval("rouge1", *rows)
        assert pages.numbers(*cells) == rounded(expected)
    more, low, high = interval("names_left_out", after(RTEAFOR), after(TEACHER))
    assert stated("than teacher forcing, by", "points") == rounded([-more, -high, -low])


def test_the_figures_in_sentences_follow_from_the_saved_numbers(saved):
    ours, theirs = after(RTEAFOR), after(TEACHER)
    gains = [x["rouge2"]["difference"] for x in saved["differences"][ours]["by_facts"].values()]
    assert stated("gain in ROUGE-2 is", r"\. ") == rounded(gains)
    for label, before in (theirs, "forcing's ROUGE-2 is"), (ours, "and R-TeaFor's is"):
        widths = [x["rouge2"] for x in saved["widths"][label].values()]
        assert stated(before, r"(, and|\. )") == rounded(widths)
    minutes = [saved["rows"][x]["runs"][4]["seconds"] / 60 for x in (ours, theirs)]
    assert stated("below took", ", with seed 4") == rounded(minutes, digits=0)


@pytest.mark.parametrize(("column", "part"), list(enumerate(SEEDS)))
def test_the_headlines_figures_follow_from_the_runs(column, part):
    cells = {label: cells[column] for label, cells in HEADLINES.items() if cells[column]}
    gaps = [np.subtract(*(rouge1(part, x) for x in label.split(" minus "))) for label in cells]
    intervals = bounds(np.concatenate(gaps, axis=-1), range(1500))
    for cell, gap, (low, high) in zip(cells.values(), gaps, intervals, strict=True):
        assert pages.numbers(cell) == rounded([gap.mean(), low, high])
    baseline = stated("stories is", r"\. ")[column]
    assert len(cells) >= 3 and [baseline] == rounded([rouge1(part, "teacher forcing").mean()])


def test_the_readme_quotes_the_deciding_figures_as_they_stand():
    quoted = [row[-1] for row in pages.table(pages.read("README.md"), "| Question |")]
    assert quoted == re.findall(r"\| \*\*(.*?)\*\* \|", PAGE) and len(quoted) == 2


@pytest.mark.parametrize("part", [*SEEDS, "webnlg"])
def test_the_reports_are_made_from_the_saved_numbers(command, tmp_path, part):
    folder = shutil.copytree(tiny.ROOT / "results" / part, tmp_path / part)
    out = command(part, "--redraw", "--out", folder, main=main).out
    assert out.startswith(pages.read(f"results/{part}/report.txt"))
