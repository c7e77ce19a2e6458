"""A run that fits its time. The clock is a stand-in, which only the work moves."""

import gc
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch

import rteafor
from experiments.cli import main as experiments
from rteafor.extras import time_budget
from rteafor.support.validation import Validation


@pytest.fixture
def clock(monkeypatch):
    """A token of an update takes a second, a validated row 10, and a beam of a document 20."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def takes(owner, name, seconds):
        def slow(self, *arguments, work=getattr(owner, name)):  # noqa: B008
            clock.now += seconds(*arguments)
            return work(self, *arguments)

        monkeypatch.setattr(owner, name, slow)

    takes(rteafor.Trainer, "train_step", time_budget.tokens)
    takes(Validation, "loss", lambda _, pairs: 10 * len(pairs))
    takes(
        rteafor.Summarizer, "search_batches", lambda x, search, *_: 20 * len(x) * search.beam_size
    )
    for module in "", ".extras.time_budget", ".support.checkpoints", ".support.display":
        monkeypatch.setattr(f"rteafor{module}.time", clock)
    return clock


@pytest.fixture
def flags(train_flags):
    return [*train_flags, "--steps", 5000, "--method", "scheduled-sampling"]


def losses(folder):
    return [(line["loss"], line["lr"]) for line in tiny.read_jsonl(Path(folder, "log.jsonl"))]


def test_it_ends_on_time_resumes_exactly_and_is_repeated_by_steps(command, stopped, flags, clock):
    err = command(*flags, "--hours", 3, "--out", "whole").err
    assert 0.9 < clock.now / (3 * 3600) < 1.05
    steps = int(re.search(r"type --steps (\d+)", err)[1])
    assert (
        len(losses("whole")) == json.loads(Path("whole/run.json").read_bytes())["updates"] == steps
    )
    assert losses("whole")[-1][1] < 1e-4  # the rate has fallen to its end

    stopped(9, *flags, "--hours", 3, "--out", "paused")
    clock.now *= 2  # what it would find now is of no account
    assert "Continuing" in command(*flags, "--hours", 3, "--out", "paused").err
    command(*flags, "--steps", steps, "--out", "repeated")
    assert losses("whole") == losses("paused") == losses("repeated")


def test_the_library_takes_hours_too_and_never_makes_more_than_the_recipes(hf_folders, clock):
    def log(**length):
        summarizer, clock.now = rteafor.load(hf_folders["bart"]), 0
        return rteafor.finetune(summarizer, tiny.pairs(8), batch_size=2, lr=1e-3, **length)

    fitted = log(hours=1, steps=5000)
    assert 0.9 < clock.now / 3600 < 1.05 and fitted == log(steps=len(fitted))
    assert log(hours=100, epochs=1) == log(epochs=1)


def test_too_little_time_is_refused(command, flags, clock):
    assert "Raise --hours" in command(*flags, "--hours", 0.1, fails=True).message


def test_a_run_says_when_it_will_end(command, stopped, flags, clock):
    err = stopped(4, *flags).err
    assert re.search(r"updates end in \d+\.\d hours, on \w+day at", err) and "with --hours" in err
    err = command(*flags, "--steps", 4).err
    assert "minutes, on" in err and "--hours" not in err


def test_the_last_search_and_its_trial_have_the_device_to_themselves(
    command, flags, clock, monkeypatch
):
    """That search is sized for an empty card, so Adam's moments must be gone by then."""
    moments, search = [], rteafor.Summarizer.search_batches

    def watched(self, sources, rules, *rest):
        if rules.beam_size > 1:
            optimizers = [x for x in gc.get_objects() if type(x) is torch.optim.AdamW]
            moments.append(sum(len(x.state) for x in optimizers if id(x) not in older))
        return search(self, sources, rules, *rest)

    gc.collect()
    older = {id(x): x for x in gc.get_objects() if type(x) is torch.optim.AdamW}
    monkeypatch.setattr(rteafor.Summarizer, "search_batches", watched)
    command(*flags, "--hours", 2)
    assert moments == [0, 0]


@pytest.mark.parametrize(
    "refused",
    [
        {"hours": 1e-9},
        {"validation": [("The old mill.", "Old mill")]},  # it has learned this one
        {"method": lambda model, batch, *, gamma: None},
    ],
    ids=["hours", "validation", "method"],
)
def test_a_call_that_is_refused_changes_nothing(tmp_path, refused):
    summarizer = rteafor.untrained(
        [*tiny.pairs(8), ("The old mill.", "Old mill")], width=8, depth=1
    )
    rteafor.finetune(summarizer, [("The old mill.", "Old mill")], steps=1)
    summarizer.save(tmp_path / "before")
    changes = {"dropout": 0.3, "beam_size": 2, "max_source_len": 600}
    with pytest.raises(rteafor.UserError):
        rteafor.finetune(summarizer, tiny.pairs(8), **changes, **refused)
    summarizer.save(tmp_path / "after")
    assert tiny.contents(tmp_path / "after") == tiny.contents(tmp_path / "before")
    assert not summarizer.model.training


def test_every_run_of_a_comparison_makes_the_same_updates(command, train_flags, clock, monkeypatch):
    def slower(trainer, update, step=rteafor.Trainer.train_step):
        clock.now += 900 * (trainer.recipe.method is rteafor.paired_forward)
        return step(trainer, update)

    monkeypatch.setattr(rteafor.Trainer, "train_step", slower)
    flags = "compare", *train_flags, "--steps=500", "--hours=3", "--seeds=2", "--limit=2"
    first = command(*flags, main=experiments)
    steps = int(re.search(r"Every run makes (\d+) updates", first.err)[1])
    assert [len(losses(log.parent)) for log in Path("runs").glob("*/log.jsonl")] == [steps] * 4
    assert steps == min(map(int, re.findall(r"(\d+) updates fit", first.err))) < 12
    assert "updates fit" not in command(*flags, main=experiments).err
