"""What a learner runs: the demo's story, the notebook, and the page on changing the method."""

import inspect
import json
import re
from pathlib import Path
from statistics import fmean

import matplotlib
import pages
import pytest
import tiny
import torch

import rteafor
from docs import tour_answers
from experiments import demo as story
from experiments import recovery
from experiments.cli import main as experiments
from rteafor.extras import demo

TOUR = json.loads(pages.read("docs/tour.ipynb"))["cells"]


RISING = pages.blocks("docs/change-the-method.md", "python")[0]
PLAIN_LOSS = """
def plain_loss(model, batch):
    return teacher_forcing(model, batch, label_smoothing=0).loss
"""


def test_the_story_is_told_with_a_learners_methods_and_ends_with_a_page(command, monkeypatch):
    monkeypatch.setattr(demo, "SIZES", {"train": 100, "validation": 1, "test": 3})
    monkeypatch.setitem(story.SETTINGS, "steps", 4)
    monkeypatch.setattr("rteafor.extras.explain.changes.MOST_WORDS", 3)
    Path("ideas.py").write_text(
        f"from rteafor import teacher_forcing\n{RISING}{PLAIN_LOSS}", "utf-8"
    )
    out = command("--method=ideas.py:rising", "--method=ideas.py:plain_loss", main=story.main).out
    assert re.findall(r"^(\d)\. ", out, re.MULTILINE) == list("12345") and "<mask>" in out
    assert "built this corpus to have a shortcut" in out

    names = [*story.METHODS, "ideas.py:rising", "ideas.py:plain_loss"]
    assert re.findall(r"^  (\S.*?)(?: +\d+\.\d){3}$", out, re.MULTILINE) == [*names, story.CONTROL]
    page = Path(out.split()[-1]).read_text("utf-8")
    assert re.findall(r'"name":"([^"]*)"}', page) == names and '"kind":"mistake"' in page


def test_the_corpus_has_its_shortcut_and_the_control_breaks_it():
    def share_broken(stories):
        return fmean(demo.SHORTCUT[x.facts.event] != (x.facts.crew, x.facts.work) for x in stories)

    usual, varied = (demo.stories("train", share) for share in (0, story.EXCEPTIONS))
    assert share_broken(usual) == 0 and share_broken(varied) == pytest.approx(0.05, abs=0.01)
    assert all(fact in x.document and fact in x.summary for x in varied for fact in x.facts)
    places = {(x.facts.event, *x.facts[3:]) for x in usual + varied}
    assert places.isdisjoint((x.facts.event, *x.facts[3:]) for x in demo.stories("test"))


def test_only_the_facts_after_the_forced_event_are_judged(monkeypatch):
    stories = demo.stories("test")[:4]
    alone = [stories[0].summary, *(x.summary.replace(x.facts.event, "y") for x in stories[1:])]

    def write_on(summarizer, documents, openings, *_):
        assert all(x.facts.event not in text for x, text in zip(stories, openings, strict=True))
        rests = [x.summary.partition(",")[2] for x in stories]
        return [*rests[:3], rests[3].replace(stories[3].facts.crew, "pirates")]

    summarizer = rteafor.untrained(tiny.pairs(2), width=8, depth=1)
    monkeypatch.setattr(summarizer, "summarize", lambda *_, **__: alone)
    monkeypatch.setattr(recovery, "write_on", write_on)
    outcome = recovery.measure(summarizer, stories)
    assert (outcome.right_alone, outcome.right_after) == (25, 75)


@pytest.mark.long
def test_a_student_who_gives_the_answers_sees_their_own_model_recover(monkeypatch, capsys):
    matplotlib.use("Agg")
    monkeypatch.chdir(tiny.ROOT / "docs")
    monkeypatch.syspath_prepend(tiny.ROOT)  # so that the notebook's own change is undone
    names = {}
    for cell in TOUR:
        source, tags = "".join(cell["source"]), cell["metadata"].get("tags", [])
        if "exercise" in tags:
            exec(source, names)
            assert capsys.readouterr().out.splitlines()[-1].startswith("Not yet: replace the ...")
            name = re.search(r"def (\w+)", source)[1]
            answer = re.sub(
                r": [A-Z]\w+| -> \w+", "", inspect.getsource(getattr(tour_answers, name))
            )
            source = re.sub(r"def .*\n    return \.\.\.\n", answer, source)
        if cell["cell_type"] == "code" and "download" not in tags:
            exec(source, names)
    out = capsys.readouterr().out
    right = dict(re.findall(r"^(.*?) +wrong event:.* ([\d.]+)% right", out, re.MULTILINE))
    assert float(right["teacher forcing"]) < 10
    assert float(right["your R-TeaFor"]) > 70 and float(right["varied data"]) > 70


def test_the_readmes_loss_is_ours(hf_folder):
    names = {}
    exec(pages.blocks("README.md", "python")[0], names)
    summarizer = rteafor.load(hf_folder)
    [batch] = tiny.micro_batches(summarizer, 5, 10_000)
    seen = []

    def predict(prefix):
        seen.append(prefix)
        return summarizer.model(batch.source, batch.source_mask, prefix[:, None])[:, 0]

    torch.manual_seed(0)
    found = names["loss"](predict, batch.prefix, batch.labels, summarizer.mask_id)
    torch.manual_seed(0)
    masked = rteafor.mask_tokens(batch.prefix, summarizer.mask_id)
    assert torch.equal(seen[0], batch.prefix) and torch.equal(seen[1], masked)
    expected = rteafor.rteafor_loss(*map(predict, seen[:2]), batch.labels, label_smoothing=0)
    assert found.item() == pytest.approx(expected.loss.item(), rel=1e-6) and expected.kl > 0.01


def test_the_notebook_uses_documented_calls_alone():
    code = "".join(line for cell in TOUR if cell["cell_type"] == "code" for line in cell["source"])
    docs = "".join(pages.read(f"docs/{name}.md") for name in ("library", "change-the-method"))
    used = set(re.findall(r"rteafor\.(?!py)(\w+)", code))
    assert len(used) >= 4 and [name for name in used if name not in docs] == []
    assert re.findall(r"from (?:rteafor|exp).*", code) == ["from rteafor import demo"]


def test_the_notebook_is_committed_with_its_outputs():
    code = [cell for cell in TOUR if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    for cell in code[1:]:  # but where the student is asked to guess, the answer is not shown
        assert bool(cell["outputs"]) != ("guess" in cell["metadata"].get("tags", []))


def test_the_page_on_changing_the_method(command, monkeypatch):
    monkeypatch.setattr(demo, "SIZES", {"train": 20, "validation": 2, "test": 4})
    Path("mine.py").write_text(pages.blocks("docs/change-the-method.md", "python")[0], "utf-8")
    lines = pages.blocks("docs/change-the-method.md", "sh")[0]
    train, compare = (line.split() for line in lines.splitlines())
    brief = ["--steps", "4", "--max-len", "6"]

    log = tiny.read_jsonl(tiny.folder_of(command(*train[2:], *brief)) / "log.jsonl")
    assert [line["beta"] for line in log] == pytest.approx([0.2, 0.4, 0.6, 0.8])
    done = command(*compare[3:], *brief, "--seeds", 1, main=experiments)
    assert "mine.py:rising minus teacher forcing" in done.out and "30% guessed" in done.out
    assert done.err.count("is finished") == 1
