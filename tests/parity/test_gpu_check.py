"""What `make check-gpu` concludes, on stand-ins for cards that need not be present."""

import os
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny
import torch

import rteafor
from bench import gpu, rehearsal
from bench.workload import BART, shrunk
from rteafor import UserError
from rteafor.extras import departures, time_budget
from rteafor.support import sizing

CHECKS = ["pytest", "bench.rehearsal", "bench.gpu"]
MAKE = shutil.which("make")


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def check_gpu(tmp_path):
    """The target, with a Python that only notes each of the three long checks."""
    if not MAKE:
        pytest.skip("this system has no make")
    shutil.copy(tiny.ROOT / "Makefile", tmp_path)
    noted = tmp_path / "noted"
    noted.touch()

    def run(card=None, failing=None):
        real = f'exec {shlex.quote(sys.executable)} "$@"'
        long_check = f'echo "$2" >> noted; test "$2" != {failing}'
        other = f"echo {card}" if card else real
        write_program(
            tmp_path / "python",
            f'case "$2" in {"|".join(CHECKS)}) {long_check};; *) {other};; esac',
        )
        variables = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(tiny.ROOT)}
        words = MAKE, "-s", "-o", ".venv/test.installed", "check-gpu", "BIN=."
        done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)
        done.checks = noted.read_text().split()
        return done

    return run


def test_a_card_that_torch_cannot_use_fails_at_once(check_gpu, tmp_path):
    write_program(tmp_path / "nvidia-smi", "echo 470.82")
    done = check_gpu()
    assert done.returncode and "too old for CUDA 12. Update it." in done.stderr
    assert done.checks == [] and "passed" not in done.stdout


def test_without_a_card_it_says_that_none_was_checked(check_gpu):
    done = check_gpu()
    assert done.returncode == 0 and done.checks == CHECKS
    assert "no GPU was checked" in done.stdout and "passed" not in done.stdout


@pytest.mark.parametrize("failing", [None, *CHECKS])
def test_a_card_passes_only_if_every_check_does(check_gpu, failing):
    done = check_gpu("cuda:0", failing)
    assert done.checks == CHECKS and bool(done.returncode) == bool(failing)
    assert ("passed" in done.stdout) == (not failing)


@pytest.fixture
def table(command, monkeypatch):
    """bench.gpu on a card with so many GB free. Its rows raise these errors in turn, if any."""

    def run(gigabytes, *errors, fails):
        errors = list(errors)

        def measure_training(*_):
            if errors:
                raise errors.pop(0)
            return 0.1, "operators", "memory"

        monkeypatch.setattr(sizing, "choose_device", lambda name: "cuda:0")
        monkeypatch.setattr(sizing, "free_memory", lambda device: gigabytes * 1e9)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
        monkeypatch.setattr(gpu, "random_model", lambda config: None)
        monkeypatch.setattr(gpu, "measure_training", measure_training)
        monkeypatch.setattr(gpu, "measure_search", lambda *_: (0.1, "memory"))
        return command(main=gpu.main, fails=fails)

    return run


def test_a_card_that_holds_only_some_rows_passes(table):
    out = table(10.5, fails=False).out
    assert out.count("operators") == out.count("GB are free") == 2


def test_a_card_that_holds_no_row_fails(table):
    done = table(6, fails=True)
    assert done.out.count("GB are free") == 4 and "too little free memory" in done.message


def test_running_out_of_memory_fails_after_the_other_rows(table):
    done = table(40, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), fails=True)
    assert done.out.count("operators") == 3 and "estimate" in done.message


def test_a_fault_in_a_row_is_not_taken_for_a_refusal(table):
    assert "not finite" in table(40, UserError("It is not finite."), fails=True).message


def test_a_slow_disk_leaves_the_rehearsal_its_updates(command, monkeypatch, tmp_path):
    """A card's command is given a tiny model, but plans to write bart-large at 30 MB a second."""

    class Planned(Exception):
        pass

    def save_costs(config, recipe, folder):
        clock = SimpleNamespace(monotonic=iter([0, 2**26 / 30e6]).__next__)
        with monkeypatch.context() as patch:
            patch.setattr(time_budget, "time", clock)
            return time_budget.save_costs(BART, recipe, folder)

    def trainer(summarizer, data, recipe, *_):
        raise Planned(recipe.steps)

    def stop_in_training(words, log, output):
        _, _, *flags = words
        command(*flags, "--device=cpu", "--batch-size=1", "--max-source-len=8")

    write_data = rehearsal.write_data
    monkeypatch.setattr(rehearsal, "BART", shrunk(BART))
    monkeypatch.setattr(rehearsal, "write_data", lambda x, n: write_data(x, dict.fromkeys(n, 64)))
    monkeypatch.setattr(rehearsal, "stop_in_training", stop_in_training)
    monkeypatch.setattr(departures, "save_costs", save_costs)
    monkeypatch.setattr(rteafor, "Trainer", trainer)
    with pytest.raises(Planned) as planned:
        rehearsal.rehearse("cuda:0", tmp_path)
    assert planned.value.args == (rehearsal.UPDATES,)
