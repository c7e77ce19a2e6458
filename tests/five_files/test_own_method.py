"""A method of one's own: its weights, its state and its arguments."""

import json
import shlex
import signal
from copy import deepcopy
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn

import rteafor
from experiments import measures


def plain(model, batch):
    return rteafor.teacher_forcing(model, batch, label_smoothing=0).loss


ALPHA = nn.Parameter(torch.ones(()))
PLAIN_ALPHA = torch.ones((), requires_grad=True)


def with_a_parameter(model, batch):
    return ALPHA * plain(model, batch)


def with_a_tensor(model, batch):
    return PLAIN_ALPHA * plain(model, batch)


def with_a_new_layer_each_time(model, batch):
    return nn.Linear(1, 1)(plain(model, batch)[None])[0]


def attaching_a_layer(model, batch):
    if not hasattr(model, "scale"):
        model.scale = nn.Linear(1, 1)
    return model.scale(plain(model, batch)[None])[0]


def attaching_a_copy(model, batch):
    if not hasattr(model, "average"):
        model.average = deepcopy(model)
    return plain(model, batch)


def only_later(model, batch, step):
    return plain(model, batch) * (ALPHA if step > 1 else 1)


@pytest.mark.parametrize(
    "method",
    [
        with_a_parameter,
        with_a_tensor,
        with_a_new_layer_each_time,
        attaching_a_layer,
        attaching_a_copy,
        only_later,
    ],
)
def test_a_weight_that_would_not_be_trained_stops_the_run(
    command, train_flags, monkeypatch, method
):
    monkeypatch.setitem(rteafor.METHODS, "mine", method)
    refused = command(*train_flags, "--method=mine", "--out=run", fails=True)
    assert "Weights go in model.py" in refused.message and not Path("run/model").exists()
    assert len(tiny.read_jsonl(Path("run/log.jsonl"))) == (2 if method is only_later else 0)


def test_noise_with_a_gradient_and_a_frozen_teacher_are_no_weights(hf_folder):
    summarizer = rteafor.load(hf_folder)
    teacher = deepcopy(summarizer.model)

    def method(model, batch):
        noise = torch.ones((), requires_grad=True)
        with torch.no_grad():
            target = plain(teacher, batch)
        return noise * (plain(model, batch) - target)

    assert len(rteafor.finetune(summarizer, tiny.pairs(4), steps=2, method=method)) == 2


def test_a_method_is_given_the_tokenizer(hf_folder):
    seen = []

    def method(model, batch, *, tokenizer):
        seen.append(tokenizer.decode(batch.labels[0].tolist()))
        return plain(model, batch)

    rteafor.finetune(rteafor.load(hf_folder), [("The mill shut.", "The mill")], method=method)
    assert seen[0] == "The mill"


def test_the_loss_of_a_method_that_returns_a_tensor_is_drawn(command, train_flags, monkeypatch):
    monkeypatch.setitem(rteafor.METHODS, "mine", plain)
    command(*train_flags, "--method=mine", "--out=run")
    losses = [line["loss"] for line in tiny.read_jsonl(Path("run/log.jsonl"))]
    steps, values = measures.curves(Path("run"))["nll"]
    assert steps == [1, 2, 3, 4, 5, 6] and values == pytest.approx(losses, abs=1e-4)


# ---- These experiments start real processes. -----------------------------------------------------

COUNTING = """
import os, pathlib, signal, time
from rteafor import teacher_forcing
from state import CALLS
def counting(model, batch, step):
    CALLS.append(None)
    MEANWHILE
    return len(CALLS) * teacher_forcing(model, batch, label_smoothing=0).loss
"""


@pytest.fixture
def compare(checkout, train_flags):
    def words(meanwhile="pass"):
        (checkout.folder / "mine.py").write_text(COUNTING.replace("MEANWHILE", meanwhile))
        (checkout.folder / "state.py").write_text("CALLS = []")
        methods = "--method", "mine.py:counting", "--lr", 1e-3, 2e-3
        return "-m", "experiments", "compare", *train_flags, *methods, "--seeds=1", "--steps=2"

    return words


@pytest.mark.long
def test_a_run_within_an_experiment_equals_its_printed_command(checkout, compare):
    done = checkout.run(*compare(), "--out=out")
    assert "run 2 of 2" in done.err and done.out.startswith("compare:")
    last = json.loads((checkout.folder / "out/results.json").read_bytes())["commands"][-1]
    checkout.run(*shlex.split(last)[1:], "--device=cpu", "--precision=fp32", "--out=alone")
    logs = [path.read_bytes() for path in checkout.folder.glob("runs/*/log.jsonl")]
    assert (checkout.folder / "alone/log.jsonl").read_bytes() in logs


@pytest.mark.long
@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows cannot pass a signal on")
def test_an_experiment_that_is_told_to_stop_lets_its_run_save(checkout, compare):
    wait = "os.kill(os.getppid(), signal.SIGTERM); time.sleep(1)"
    stopped = checkout.run(*compare(wait), fails=True)
    assert "Saved at update" in stopped.err and "run 2 of 2" not in stopped.err


@pytest.mark.long
def test_an_edit_while_an_experiment_runs_is_not_mixed_in_unasked(checkout, compare):
    words = compare("pathlib.Path('state.py').write_text('CALLS = [1]')")
    assert "edited since this experiment began" in checkout.run(*words, fails=True).err
    assert len(list(checkout.folder.glob("runs/*/log.jsonl"))) == 1
