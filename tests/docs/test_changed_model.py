"""A learner adds a weight to model.py, as docs/change-the-method.md shows."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pages
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import rteafor
from rteafor.model import Transformer

_, LINE, METHOD = pages.blocks("docs/change-the-method.md", "python")
_, TRAIN, COPY = pages.blocks("docs/change-the-method.md", "sh")


@pytest.fixture
def edit(monkeypatch):
    """Call it to add the page's line to the model."""
    init = Transformer.__init__

    def edited(self, config):
        init(self, config)
        exec(LINE, {"self": self, "config": config, "nn": nn})
        self.register_buffer("scale", torch.ones(1), persistent=False)

    return lambda: monkeypatch.setattr(Transformer, "__init__", edited)


@pytest.fixture
def flags(command, train_flags):
    Path("length.py").write_text(METHOD, encoding="utf-8")
    yield [*train_flags, *TRAIN.split()[-4:]]
    sys.modules.pop("length", None)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("sh"), reason="this system has no sh")
def test_the_page_from_a_repository_of_ones_own(script, tmp_path, hf_folders):
    mine = tmp_path / "mine"
    subprocess.run(["sh", "-ec", COPY.replace("../mine", str(mine))], cwd=tiny.ROOT, check=True)
    source = (mine / "model.py").read_text(encoding="utf-8")
    end = inspect.getsource(Transformer.__init__)
    (mine / "model.py").write_text(source.replace(end, f"{end}        {LINE}"), encoding="utf-8")
    (tmp_path / "length.py").write_text(METHOD, encoding="utf-8")
    words = TRAIN.replace("facebook/bart-base", str(hf_folders["bart"])).split()[2:]
    out, err = script(mine / "rteafor.py", *words, "--lr=0.01", PYTHONPATH="").communicate()
    assert "(8 rows)" in out and err.count("length_head.weight") == 1, err
    [log] = map(tiny.read_jsonl, tmp_path.glob("runs/*/log.jsonl"))
    assert log[-1]["length"] < log[0]["length"] / 2
    words = "-m", "experiments", "compare", "--demo", "--list"
    out, err = script(*words, PYTHONPATH=str(mine)).communicate()
    assert "teacher-forcing" in out, err


def test_it_starts_from_the_runs_seed_and_resumes_exactly(command, stopped, flags, edit):
    edit()
    command(*flags, "--out", "whole")
    stopped(4, *flags)
    resumed = command(*flags)
    assert "Continuing from update 4" in resumed.err
    assert tiny.contents(tiny.folder_of(resumed) / "model") == tiny.contents(Path("whole/model"))

    def start(seed):
        run = tiny.folder_of(command(*flags, "--lr=0", "--steps=1", "--seed", seed))
        return rteafor.load(run).model.length_head.weight

    trained = rteafor.load("whole").model.length_head.weight
    assert not torch.equal(start(0), start(1)) and not torch.equal(start(0), trained)
    assert torch.allclose(start(0), trained, atol=0.01)


def test_an_earlier_baseline_still_opens_and_writes_the_same(command, train_flags, edit, recwarn):
    command(*train_flags, "--out", "baseline")
    documents = [document for document, _ in tiny.pairs(3)]
    before = rteafor.load("baseline").summarize(documents, min_len=9)
    edit()
    summarizer = rteafor.load("baseline")
    assert summarizer.summarize(documents, min_len=9) == before
    assert any("has no length_head.weight" in str(notice.message) for notice in recwarn)
    summarizer.save("again")
    assert "length_head.weight" not in load_file("again/model.safetensors")


def test_what_would_lose_a_tensor_is_refused(command, flags, edit, monkeypatch):
    edit()
    command(*flags, "--out", "run")
    with pytest.raises(rteafor.UserError, match="no place for length_head.weight"):
        rteafor.export(rteafor.load("run"), "exported")

    weights = load_file("run/model/model.safetensors")
    shutil.copytree("run/model", "broken")
    for name in filter(lambda name: re.search(r"layers\.0|^head|coder\.[np]", name), weights):
        save_file({x: weights[x] for x in weights if x != name}, "broken/model.safetensors")
        with pytest.raises(rteafor.UserError, match="is missing"):
            rteafor.load("broken")

    run = Path("run").resolve()
    monkeypatch.undo()
    with pytest.raises(rteafor.UserError, match="load it with that model.py"):
        rteafor.load(run)
