"""The figures of docs/results.md, and those quoted from it, follow from the committed runs."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pages
import pytest
import tiny
from matplotlib.figure import Figure

import rteafor
from experiments.cli import main
from experiments.plots import questions
from experiments.recipes import RECIPES, RTEAFOR, TEACHER
from rteafor.extras.intervals import interval

STUDIES = sorted(path.parent.name for path in tiny.ROOT.glob("results/*/results.json"))


@cache
def saved(study, name="results"):
    return json.loads(pages.read(f"results/{study}/{name}.json"))


def gaps(study, score, ours=RTEAFOR, theirs=TEACHER):
    """(seeds, rows)"""
    scores = saved(study, "by_row")[score]
    return np.subtract(scores[ours], scores[theirs])


@pytest.mark.parametrize("study", ["samsum", "fair", "webnlg"])
def test_the_recipe_still_plans_the_runs_that_were_made(command, study):
    planned = command(study, "--list", main=main).out.replace(" --precision fp32", "")
    assert planned.replace(" --early-stopping", "").splitlines() == saved(study)["commands"]


@pytest.mark.parametrize("study", ["fair", "webnlg", "headlines", "pretrained"])
def test_a_study_that_was_searched_with_early_stopping_still_is(command, study):
    planned = command(study, "--list", main=main).out.splitlines()
    assert planned and all(" --early-stopping" in line for line in planned)


def test_the_docs_figures_are_those_of_the_stored_results():
    """Any number with two decimals on the results' page, or quoted from it in the README."""
    figure = re.compile(r"[-+]?\d+\.\d\d\b")
    stored = " ".join(path.read_text("utf-8") for path in tiny.ROOT.glob("results/*/*.txt"))
    known = set(figure.findall(stored))
    known |= {x.lstrip("+") for x in known} | {"0.00", str(rteafor.ALPHA)}
    table_2 = RECIPES["table2"].published
    gain = table_2["mask"][0] - table_2[TEACHER][0]
    known |= {f"{gain:.2f}", f"{gain:+.2f}"}
    section = pages.read("README.md").partition("## Does it help?")[2].partition("\n## ")[0]
    docs = (pages.read("docs/results.md") + section).replace("−", "-")
    assert set(figure.findall(docs)) <= known
    for interval_shown in re.findall(r"\(([-+]\S+ to [-+]\S+)\)", docs):
        assert interval_shown in stored


@pytest.mark.parametrize("study", STUDIES)
def test_a_studys_intervals_follow_from_its_scores_by_row(study):
    score = RECIPES[study].deciding
    kept = saved(study, "by_row")[score].keys()
    entries = [x for x in saved(study)["differences"].values() if {x["row"], x["baseline"]} <= kept]
    assert entries
    for entry in entries:
        gains = gaps(study, score, entry["row"], entry["baseline"])
        documents = saved(study, "by_row").get("documents", range(gains.shape[1]))
        assert interval(gains, documents) == pytest.approx(entry["intervals"][score], abs=0.006)


def test_the_plot_shows_each_method_s_answers_beside_its_name():
    results = saved("fair")
    figure = Figure()
    questions(figure, results)
    labels = [tick.get_text() for tick in figure.axes[0].get_yticklabels()]
    assert [TEACHER, *labels] == list(results["rows"])
    for question, axes in enumerate(figure.axes):
        dots = [tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() == "o"]
        answers = [results["questions"][f"{label} minus {TEACHER}"][question] for label in labels]
        assert dots == [(answer["difference"], place) for place, answer in enumerate(answers)]


@pytest.mark.parametrize("part", STUDIES)
def test_the_reports_are_made_from_the_saved_numbers(command, tmp_path, part):
    folder = shutil.copytree(tiny.ROOT / "results" / part, tmp_path / part)
    out = command(part, "--redraw", "--out", folder, main=main).out
    assert out.startswith(pages.read(f"results/{part}/report.txt"))
