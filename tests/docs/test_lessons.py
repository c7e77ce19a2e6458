"""What a learner runs: the demo's story, the notebook, and the page on changing the method."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import pages
import pytest
import tiny

from experiments import demo as story
from experiments import recovery
from experiments.cli import main as experiments
from rteafor.app.files import demo

TOUR = json.loads(pages.read("docs/tour.ipynb"))["cells"]


@pytest.mark.draws
def test_the_story_is_told_and_ends_with_a_page(command, monkeypatch):
    monkeypatch.setattr(demo, "SIZES", {"train": 100, "validation": 1, "test": 3})
    monkeypatch.setitem(story.SETTINGS, "steps", 5)
    monkeypatch.setattr("rteafor.support.explain.changes.MOST_WORDS", 1)
    out = command(main=story.main).out
    assert re.findall(r"^(\d)\. ", out, re.MULTILINE) == list("1234") and "<mask>" in out
    assert len(re.findall(r"^  R-TeaFor(?: +[\d.]+){5}$", out, re.MULTILINE)) == 1
    page = Path(out.split()[-1])
    assert (
        '"name":"R-TeaFor"' in page.read_text("utf-8") and page.with_name("recovery.png").exists()
    )


def test_a_fact_is_right_if_it_is_written_and_no_rival_is():
    pair = "The crowd watched.", "The mill in York was cleaned on Monday."
    written = " York Leeds, cleaned it on Monday"
    fake = SimpleNamespace(summarize=lambda _, prefix, **__: [x + written for x in prefix])
    found = list(recovery.trials(fake, [pair]))
    assert found[1].facts == {2: False, 4: True, 6: True} and len(found) == 7
    assert recovery.curve(found[:3]) == {1: 0, 2: 0, 3: 50, 4: 100, 5: 100, 6: 100, 7: 100}


@pytest.mark.long
def test_the_notebooks_offline_cells_run_and_its_answers_pass(monkeypatch, capsys):
    matplotlib.use("Agg")
    monkeypatch.chdir(tiny.ROOT / "docs")
    monkeypatch.syspath_prepend(tiny.ROOT)  # so that the notebook's own change is undone
    names = {}
    for cell in TOUR:
        if cell["cell_type"] == "code" and "download" not in cell["metadata"].get("tags", []):
            exec("".join(cell["source"]), names)
    assert capsys.readouterr().out.count("Not yet") == 3
    assert min(names["scores"].values()) > 80

    text = "".join(line for cell in TOUR for line in cell["source"])
    [answers] = re.findall(r"Answers</summary>\s*```python\n(.*?)```", text, re.DOTALL)
    exec(answers + "check_1(); check_2(); check_3()", names)
    assert capsys.readouterr().out.count("Right") == 3


def test_the_notebook_uses_documented_calls_alone():
    code = "".join(line for cell in TOUR if cell["cell_type"] == "code" for line in cell["source"])
    docs = "".join(pages.read(f"docs/{name}.md") for name in ("library", "hugging-face"))
    used = set(re.findall(r"rteafor\.(?!py)(\w+)", code))
    assert len(used) > 4 and [name for name in used if name not in docs] == []
    assert not re.search(r"import .*\b(app|experiments|beam|mock)\b|from (rteafor|app|exp)", code)


def test_the_notebook_is_committed_with_its_outputs():
    code = [cell for cell in TOUR if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert all(cell["outputs"] for cell in code[2:])


def test_the_page_on_changing_the_method(command, monkeypatch):
    monkeypatch.setattr(demo, "SIZES", {"train": 20, "validation": 2, "test": 4})
    Path("mine.py").write_text(pages.blocks("docs/change-the-method.md", "python")[0], "utf-8")
    [lines] = pages.blocks("docs/change-the-method.md", "sh")
    train, compare = (line.split() for line in lines.splitlines())
    brief = ["--steps", "4", "--max-len", "6"]

    log = tiny.read_jsonl(tiny.folder_of(command(*train[2:], *brief)) / "log.jsonl")
    assert [line["beta"] for line in log] == pytest.approx([0.2, 0.4, 0.6, 0.8])
    done = command(*compare[3:], *brief, "--seeds", 1, main=experiments)
    assert "mine.py:rising minus teacher forcing" in done.out and "30% guessed" in done.out
    assert done.err.count("is finished") == 1
