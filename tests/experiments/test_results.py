"""The figures of docs/results.md, and those quoted from it, follow from the committed runs."""

import json
import re
import shutil
from functools import cache
from statistics import fmean

import numpy as np
import pages
import pytest
import tiny
from matplotlib.figure import Figure

from experiments.cli import main
from experiments.plots import questions
from experiments.recipes import EPOCHS, MASKING, RTEAFOR, TEACHER, after
from experiments.seeds import LEVEL
from rteafor.extras.intervals import interval

PAGE = pages.read("docs/results.md")
README = pages.read("README.md")
HEADLINE_SEEDS = {"headlines": 5, "pretrained": 3}
ANSWERS = pages.table(PAGE, "| Question |")


@cache
def saved(study, name="results"):
    return json.loads(pages.read(f"results/{study}/{name}.json"))


def gaps(study, score, ours=RTEAFOR, theirs=TEACHER):
    """(seeds, rows)"""
    scores = saved(study, "by_row")[score]
    return np.subtract(scores[ours], scores[theirs])


def rounded(values, digits=2):
    return pytest.approx(list(values), abs=0.55 / 10**digits)


def stated(before, behind, page=PAGE):
    return pages.numbers(re.search(f"{before} (.*?){behind}", " ".join(page.split()))[1])


@pytest.mark.parametrize("study", ["fair", "webnlg"])
def test_the_recipe_still_plans_the_runs_that_were_made(command, study):
    planned = command(study, "--list", main=main).out.replace(" --precision fp32", "")
    assert planned.splitlines() == saved(study)["commands"]


def test_the_three_answers_follow_from_the_scores_by_row():
    by_row = saved("fair", "by_row")
    documents = by_row["documents"]
    greedy = gaps("fair", "greedy_rouge2")
    with_beams = gaps("fair", "rouge2")
    assert greedy.shape == (5, 3884)
    answers = [
        interval(greedy, documents, LEVEL),
        interval(greedy - with_beams, documents, LEVEL),
        interval(gaps("fair", "drop"), [documents[n] for n in by_row["rows_with_a_drop"]], LEVEL),
    ]
    for (_, figures, _), answer in zip(ANSWERS, answers, strict=True):
        assert pages.numbers(figures) == rounded(answer.values())

    gain, extra_gain, drop = answers
    by_the_plan = [gain["low"] > 0, extra_gain["low"] > 0, drop["high"] < 0]
    assert [verdict == "Yes" for *_, verdict in ANSWERS] == by_the_plan
    assert stated("the gain is also", r"\. ") == rounded(interval(with_beams, documents).values())


def test_the_readme_quotes_the_first_answer():
    assert stated("gained", "points", README) == pages.numbers(ANSWERS[0][1])[:1]


def test_the_fair_study_s_other_figures_follow_from_its_results():
    results = saved("fair")
    table = {label: cells[2:] for label, *cells in pages.table(PAGE, "| Method |")}
    for label, row in results["rows"].items():
        rouge2 = [results["greedy"][label]["rouge2"], row["mean"]["rouge2"]]
        wrong_word = results["wrong_word"][label]["means"]
        assert pages.numbers(*table[label]) == rounded(rouge2 + wrong_word)

    lead = results["questions"][f"{RTEAFOR} minus {MASKING}"][0]
    assert stated("masking alone by only", ", though") == rounded(lead.values())

    ours, theirs = (results["wrong_word"][x] for x in (RTEAFOR, TEACHER))
    lead = ours["means"][1] - theirs["means"][1]
    assert stated("is higher by", r"\. ") == rounded([lead, *ours["against"][TEACHER][1]])

    seconds = {x: fmean(run["seconds"] for run in results["rows"][x]["runs"]) for x in table}
    ratio = rounded([seconds[RTEAFOR] / seconds[TEACHER]], digits=1)
    assert stated("R-TeaFor took", "times") == ratio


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


def test_the_gains_by_epochs_follow_from_the_runs():
    documents = saved("webnlg", "by_row")["documents"]
    expected = []
    for epochs in EPOCHS:
        gains = gaps("webnlg", "rouge2", after(RTEAFOR, epochs), after(TEACHER, epochs))
        expected += [*interval(gains, documents).values(), epochs]
    assert stated("gain in ROUGE-2 is", r"\. ") == rounded(expected)


def test_the_headlines_figures_follow_from_the_runs():
    expected = []
    for study, seeds in HEADLINE_SEEDS.items():
        gains = gaps(study, "rouge1")
        assert len(gains) == seeds
        expected += interval(gains, range(1500)).values()
    assert stated("gain in ROUGE-1 is", r"\. ") == rounded(expected)


@pytest.mark.parametrize("part", ["fair", "webnlg", *HEADLINE_SEEDS])
def test_the_reports_are_made_from_the_saved_numbers(command, tmp_path, part):
    folder = shutil.copytree(tiny.ROOT / "results" / part, tmp_path / part)
    out = command(part, "--redraw", "--out", folder, main=main).out
    assert out.startswith(pages.read(f"results/{part}/report.txt"))
