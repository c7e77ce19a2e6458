"""The figures of docs/results.md, and those quoted from it, follow from the committed runs."""

import json
import re
import shutil
from statistics import fmean

import numpy as np
import pages
import pytest
import tiny

from experiments import measures
from experiments.cli import main
from experiments.recipes import RTEAFOR, TEACHER, after
from rteafor.app.scoring import comparison

PAGE = pages.read("docs/results.md")
SEEDS = {"headlines": 5, "pretrained": 3}
HEADLINES = {label: cells for label, *cells in pages.table(PAGE, "| ROUGE-1 | `tiny`")}
GAPS = pages.table(PAGE, "| Difference | Epochs")


def rouge1(part, label):
    """(seeds, rows, 1)"""
    name = re.sub(r"\W+", "-", label.lower().replace("α", "alpha"))
    files = sorted(tiny.ROOT.glob(f"results/{part}/kept/{name}-seed-*.json"))
    runs = [json.loads(file.read_bytes()) for file in files]
    assert [run["measures"] for run in runs] == [measures.VERSION] * SEEDS[part]
    return np.array([run["scores"]["by_row"] for run in runs])[..., :1]


def rounded(values, digits=2):
    return pytest.approx(list(values), abs=0.55 / 10**digits)


def stated(before, behind):
    return pages.numbers(re.search(f"{before} (.*?){behind}", " ".join(PAGE.split()))[1])


@pytest.fixture(scope="module")
def saved():
    return json.loads(pages.read("results/webnlg/results.json"))


@pytest.fixture(scope="module")
def webnlg(saved):
    """For each row, its five kept runs."""
    runs = [json.loads(x.read_bytes()) for x in tiny.ROOT.glob("results/webnlg/kept/*.json")]
    runs.sort(key=lambda run: saved["commands"].index(run["command"]))
    return {label: runs[5 * n : 5 * n + 5] for n, label in enumerate(saved["rows"])}


def test_the_recipe_still_plans_the_runs_that_were_kept(command, webnlg):
    planned = command("webnlg", "--list", main=main).out.replace(" --precision fp32", "")
    assert planned.splitlines() == [run["command"] for row in webnlg.values() for run in row]


def test_the_means_on_webnlg_follow_from_the_runs(webnlg):
    table = {after(x, n): cells for x, n, *cells in pages.table(PAGE, "| Method | Epochs")}
    for label, runs in webnlg.items():
        names = "rouge1", "rouge2", "validation_loss", "words"
        means = [fmean(run["scores"]["facts"][name] for run in runs) for name in names]
        means.append(np.mean([run["facts"]["by_row"] for run in runs]))
        assert pages.numbers(*table[label][:3]) == rounded(means[:3])
        assert pages.numbers(*table[label][3:]) == rounded(means[3:], digits=1)


def test_the_differences_on_webnlg_follow_from_the_runs(webnlg):
    scores = {x: np.array([run["scores"]["by_row"] for run in runs]) for x, runs in webnlg.items()}
    for label, epochs, *cells in GAPS:
        gaps = np.subtract(*(scores[after(x, epochs)] for x in label.split(" minus ")))
        found = comparison.intervals(gaps, webnlg[after(TEACHER)][0]["documents"])
        assert pages.numbers(*cells) == rounded(
            [*found["rouge2"].values(), *found["rouge1"].values()]
        )


def test_the_figures_in_sentences_follow_from_the_saved_numbers(saved):
    ours, theirs = after(RTEAFOR), after(TEACHER)
    gains = [x["rouge2"]["difference"] for x in saved["differences"][ours]["by_facts"].values()]
    assert stated("gain in ROUGE-2 is", r"\. ") == rounded(gains)
    for label, before in (theirs, "forcing's ROUGE-2 is"), (ours, "and R-TeaFor's is"):
        widths = [x["rouge2"] for x in saved["widths"][label].values()]
        assert stated(before, r"(, and|\. )") == rounded(widths)
    names = saved["facts"]
    low, high = names[ours]["against"][theirs][0]
    fewer = names[theirs]["means"][0] - names[ours]["means"][0]
    assert stated("than teacher forcing, by", "points") == rounded([fewer, -high, -low])
    minutes = [saved["rows"][x]["runs"][4]["seconds"] / 60 for x in (ours, theirs)]
    assert stated("below took", ", with seed 4") == rounded(minutes, digits=0)


@pytest.mark.parametrize(("column", "part"), list(enumerate(SEEDS)))
def test_the_headlines_figures_follow_from_the_runs(column, part):
    cells = {label: cells[column] for label, cells in HEADLINES.items() if cells[column]}
    gaps = [np.subtract(*(rouge1(part, x) for x in label.split(" minus "))) for label in cells]
    bounds = comparison.bounds(np.concatenate(gaps, axis=-1), range(1500))
    for cell, gap, (low, high) in zip(cells.values(), gaps, bounds, strict=True):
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
