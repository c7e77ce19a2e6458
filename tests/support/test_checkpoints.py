"""Whatever ends a run, the same command continues it, and the result is bit for bit the same."""

import errno
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faulty
import pytest
import tiny
import torch
from filelock import FileLock
from safetensors import SafetensorError

import rteafor
from rteafor import convert_weights
from rteafor.support import checkpoints, summarizer
from rteafor.support.checkpoints import Checkpoints

UNINTERRUPTED, PAUSED = {}, {}  # runs that are made once, for all the tests that need them


@pytest.fixture
def flags(train_flags):
    return [*train_flags, "--save-every", 2, "--max-tokens", 200, "--out", "run"]


def results(folder="run"):
    files = tiny.contents(Path(folder))
    del files["run.json"]  # it has the time taken
    return files


@pytest.fixture
def uninterrupted(command, flags):
    if not UNINTERRUPTED:
        command(*flags, "--out", "uninterrupted")
        UNINTERRUPTED.update(results("uninterrupted"))
    return UNINTERRUPTED


@pytest.fixture
def fail(command, flags):
    """Run until `error` is raised in a chosen moment."""

    def run(moment, count, error, *more):
        def fault():
            raise error

        with pytest.MonkeyPatch.context() as patch:
            faulty.plant(moment, count, fault, patch.setattr)
            return command(*flags, *more, fails=True)

    return run


@pytest.mark.parametrize(  # an epoch ends at 3, and the run at 6
    ("step", "number"),
    [(1, signal.SIGINT), (3, signal.SIGTERM), (4, signal.SIGINT), (6, signal.SIGTERM)],
)
def test_a_signal_saves_the_update_under_way(command, flags, uninterrupted, number, step):
    with pytest.MonkeyPatch.context() as patch:
        faulty.plant("update", step, lambda: signal.raise_signal(number), patch.setattr)
        stopped = command(*flags, fails=True)
    assert stopped.code == 128 + number and f"Saved at update {step}" in stopped.err
    assert (f"Continuing from update {step}" in command(*flags).err) == (step < 6)
    assert results() == uninterrupted


def test_a_run_is_saved_though_the_reader_of_its_log_has_gone(script, flags, tmp_path):
    """Ctrl-C also ends the tee in `2>&1 | tee log`."""
    process = script(faulty.__file__, "SIGINT", "update", 3, *flags, PYTHONUNBUFFERED="")
    process.stderr.close()
    process.communicate()
    assert process.returncode == 130
    assert torch.load(tmp_path / "run/checkpoint.pt")["step"] == 3


@pytest.mark.long
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="this system has no SIGKILL")
def test_one_run_survives_kill_9_at_every_kind_of_moment(command, script, flags, uninterrupted):
    for moment, count in ("checkpoint", 2), ("model", 1), ("decoding", 1):
        process = script(faulty.__file__, "SIGKILL", moment, count, *flags)
        err = process.communicate()[1]
        assert process.returncode == -signal.SIGKILL, err
        rteafor.load("run")  # the best weights so far are whole
        assert not any(file.is_symlink() for file in Path("run").rglob("*"))
    assert "training" not in command(*flags).err
    assert results() == uninterrupted


@pytest.mark.parametrize(
    ("moment", "error"),
    [
        ("checkpoint", RuntimeError("PytorchStreamWriter failed writing file")),
        ("checkpoint", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
        ("model", SafetensorError("No space left on device")),
    ],
)
def test_a_full_disk_leaves_the_last_save(command, flags, fail, uninterrupted, moment, error):
    assert "free space" in fail(moment, 2, error).message
    assert not list(Path("run").rglob("*partial*"))
    assert "Continuing from update 2" in command(*flags).err
    assert results() == uninterrupted


def test_a_torn_line_in_the_log_is_dropped(command, flags, fail, uninterrupted):
    fail("update", 4, KeyboardInterrupt())
    with Path("run/log.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    command(*flags)
    assert results() == uninterrupted


@pytest.mark.parametrize(
    ("moment", "count", "remedy"),
    [("update", 3, "--max-tokens"), ("decoding", 1, "--decode-batch")],
)
def test_running_out_of_memory_names_the_flag(command, flags, fail, moment, count, remedy):
    assert remedy in fail(moment, count, torch.OutOfMemoryError("CUDA out of memory")).message
    command(*flags, remedy, 1)
    assert len(tiny.read_jsonl(Path("run/log.jsonl"))) == 6


@pytest.mark.parametrize(("first", "second"), [("fp32", "fp16"), ("fp16", "bf16")])
def test_a_run_can_move_to_another_machine(
    command, flags, fail, hf_folders, pairs_folder, first, second
):
    fail("update", 3, KeyboardInterrupt(), "--precision", first)
    shutil.copytree(hf_folders["bart"], "model")
    shutil.copytree(pairs_folder, "data")
    moved = f"--precision {second} --max-tokens 99 --model model --dataset data"
    assert "Continuing from update 2" in command(*flags, *moved.split()).err
    assert [line["step"] for line in tiny.read_jsonl(Path("run/log.jsonl"))] == [1, 2, 3, 4, 5, 6]


def test_changed_settings_data_or_model_are_refused(command, flags, fail, pairs_folder, hf_folders):
    fail("update", 3, KeyboardInterrupt())
    before = tiny.contents(Path("run"))
    shutil.copytree(pairs_folder, "data")
    tiny.write_jsonl(Path("data/train.jsonl"), map(tiny.record, range(1, 11)))
    changes = {
        "--beta was 0.4 and is now 0.5": ["--beta", 0.5],
        "the train data differs": ["--dataset", "data"],
        "the starting model differs": ["--model", "run"],
    }
    for message, change in changes.items():
        assert message in command(*flags, *change, fails=True).message
    evaluation = "--dataset", pairs_folder, "--model", hf_folders["bart"], "--out", "run"
    assert "was made by `train`" in command("evaluate", *evaluation, fails=True).message
    assert tiny.contents(Path("run")) == before


@pytest.mark.parametrize("has_locks", [True, False])
def test_two_runs_cannot_share_a_folder(command, flags, uninterrupted, monkeypatch, has_locks):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    def rival():
        with ThreadPoolExecutor() as pool:
            rivals.append(pool.submit(rteafor.main, list(map(str, flags))).exception().code)

    rivals = []
    if not has_locks:
        monkeypatch.setattr(FileLock, "acquire", refuse)
    faulty.plant("update", 3, rival, monkeypatch.setattr)
    assert f"in use by process {os.getpid()}" in command(*flags).err
    assert rivals == [75]  # by which an experiment knows to try another run first
    assert results() == uninterrupted
    command(*flags, "--beam-size", 1)  # it has been freed


def poison(patch, steps):
    """These updates have a finite loss but a gradient of NaN."""
    current, step, loss = [], rteafor.Trainer.train_step, rteafor.rteafor_loss

    def poisoned(clean_logits, *rest, **more):
        if current[-1] in steps:
            clean_logits.register_hook(lambda gradient: gradient * torch.nan)
        return loss(clean_logits, *rest, **more)

    patch.setattr(rteafor.Trainer, "train_step", lambda t, u: current.append(u.step) or step(t, u))
    patch.setattr(rteafor, "rteafor_loss", poisoned)


def test_a_nan_gradient_ends_the_run_with_its_last_save_intact(command, flags, uninterrupted):
    with pytest.MonkeyPatch.context() as patch:
        poison(patch, steps=[4])
        assert "stopped being finite at update 4" in command(*flags, fails=True).message
    assert "Continuing from update 2" in command(*flags).err
    assert results() == uninterrupted


def test_fp16_may_skip_an_update_but_not_many_in_a_row(command, flags, monkeypatch):
    monkeypatch.setattr(rteafor, "FP16_PATIENCE", 2)
    steps = [3, 5]
    poison(monkeypatch, steps)
    command(*flags, "--precision", "fp16")
    assert tiny.read_jsonl(Path("run/log.jsonl"))[2]["grad_norm"] is None
    steps.append(4)
    assert "update 5" in command(*flags, "--precision", "fp16", "--out", "b", fails=True).message


def test_a_bad_folder_or_test_split_is_found_before_training(command, flags, pairs_folder):
    Path("notes.txt").write_text("mine")
    shutil.copytree(pairs_folder, "data")
    Path("data/test.jsonl").write_text("{")
    mistakes = {
        "Cannot write in": ["--out", "notes.txt/run"],
        "holds other files": ["--out", "."],
        "test.jsonl, line 1": ["--dataset", "data"],
    }
    for message, mistake in mistakes.items():
        result = command(*flags, *mistake, fails=True)
        assert message in result.message and "training" not in result.err
    assert not Path("run").exists()


def test_a_run_whose_checkpoint_is_gone_is_not_started_over(command, flags, fail):
    fail("update", 5, KeyboardInterrupt())
    Path("run/checkpoint.pt").unlink()
    before = results()
    assert "checkpoint.pt is missing" in command(*flags, fails=True).message
    assert results() == before


def test_weights_saved_after_the_last_checkpoint_stay_the_best(command, flags, fail, monkeypatch):
    scores = iter([1.0, 9.0, 9.0, 2.0, 3.0])  # update 4 comes out worse the second time
    monkeypatch.setattr("rteafor.support.validation.Validation.rouge1", lambda *_: next(scores))
    fail("checkpoint", 2, OSError("No space left on device"))
    best = results("run")["model/model.safetensors"]
    assert "Using the weights of update 4" in command(*flags).err
    assert results()["model/model.safetensors"] == best


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def from_the_future(path):
    if path.suffix == ".json":
        tiny.edit_json(path, format_version=99)
    else:
        torch.save({"format_version": 99}, path)


def zeroed(path):
    with path.open("rb+") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64_000))


def without(key):
    def spoil(path):
        if path.suffix == ".pt":
            torch.save({k: x for k, x in torch.load(path).items() if k != key}, path)
        else:
            path.write_text(
                json.dumps({k: x for k, x in json.loads(path.read_bytes()).items() if k != key})
            )

    return spoil


def edited(**changes):
    return lambda path: tiny.edit_json(path, **changes)


def with_an_object(path):
    torch.save(torch.load(path) | {"object": os.stat_result}, path)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("checkpoint.pt", halve, "truncated or damaged"),
        ("checkpoint.pt", with_an_object, "truncated or damaged"),
        ("checkpoint.pt", from_the_future, "newer release"),
        ("checkpoint.pt", zeroed, "checksum"),
        ("checkpoint.pt", without("optimizer"), "no 'optimizer'"),
        ("log.jsonl", halve, "log.jsonl is missing, truncated or damaged"),
        ("run.json", without("seconds"), "no 'seconds'"),
        ("run.json", edited(rows={"train": "0-9"}), "damaged"),
        ("model/search.json", without("forced_bos"), "no 'forced_bos'"),
        ("model/search.json", edited(beam_size=0), "--beam-size is 0, which is not a whole number"),
        ("model/search.json", edited(beam_size="4"), "--beam-size is '4'"),
        ("model/search.json", edited(beam_size=20_000), "from 1 to 100"),
        ("model/search.json", edited(forced_bos=99_999), "damaged"),
        ("model/config.json", without("heads"), "damaged"),
        ("model/config.json", edited(heads=5), "damaged"),
        ("model/config.json", edited(dropout="0.1"), "damaged"),
        ("model/config.json", lambda path: path.write_text("[1]"), "damaged"),
        ("run.json", halve, "truncated or damaged"),
        ("run.json", from_the_future, "newer release"),
        ("model/model.safetensors", halve, "truncated or damaged"),
        ("model/config.json", from_the_future, "newer release"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_and_left_alone(
    command, flags, fail, name, spoil, message
):
    if not PAUSED:
        fail("update", 3, KeyboardInterrupt())
        PAUSED.update(tiny.contents(Path("run")))
    Path("run/model").mkdir(parents=True, exist_ok=True)
    for file, content in PAUSED.items():
        Path("run", file).write_bytes(content)
    path = Path("run", name)
    spoil(path)
    spoiled = path.read_bytes()
    Path("story.txt").write_text("The mill")
    words = ["summarize", "--model", "run", "story.txt"] if "model" in name else flags
    assert message in command(*words, fails=True).message
    assert path.read_bytes() == spoiled


def test_tensorboard_has_each_point_once_after_a_resume(command, flags, fail, uninterrupted):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    fail("update", 4, KeyboardInterrupt(), "--tensorboard")  # update 3 will be made again
    command(*flags, "--tensorboard")
    files = Path("run/tensorboard").iterdir()
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    points = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "kl"]
    log = tiny.read_jsonl(Path("run/log.jsonl"))
    assert points == [(line["step"], pytest.approx(line["kl"])) for line in log]
    assert results()["log.jsonl"] == uninterrupted["log.jsonl"]


def test_damaged_results_are_not_shown(command, flags):
    command(*flags)
    halve(path := Path("run/predictions.jsonl"))
    result = command(*flags, fails=True)
    assert f"{path} is missing, truncated or damaged" in result.message and not result.out


def test_an_empty_sentencepiece_model(command, hf_folders, tmp_path):
    command(hf_folders["pegasus"], "ours", main=convert_weights.main)
    Path("ours/spiece.model").write_bytes(b"")
    assert "damaged" in command("ours", "again", main=convert_weights.main, fails=True).message


def test_a_kill_in_the_first_save_of_a_model_does_not_block_the_run(command, stopped, flags):
    stopped(1, *flags)
    Path("run/model/.rteafor-partial-0").mkdir(parents=True)
    assert "Continuing from update 1" in command(*flags).err


@pytest.mark.parametrize("name", ["train", "evaluate"])
@pytest.mark.parametrize("torn", ["", "\n[[4, [7, 8"])
def test_a_search_goes_on_from_what_it_had_written(
    command, train_flags, hf_folders, pairs_folder, monkeypatch, name, torn
):
    def interrupt():
        raise KeyboardInterrupt

    flags = train_flags
    if name == "evaluate":
        flags = "--dataset", pairs_folder, "--model", hf_folders["bart"], "--max-len", 12
    flags = name, *flags, "--min-len", 9, "--decode-batch", 2
    command(*flags, "--out", "whole")
    with monkeypatch.context() as patch:
        faulty.plant("decoding", 2, interrupt, patch.setattr)
        command(*flags, "--out", "run", fails=True)
    [stopped] = Path("run/trials").glob("*/searched.jsonl")
    with stopped.open("a") as file:
        file.write(torn)

    searched, search = [], summarizer.beam_search
    monkeypatch.setattr(
        summarizer, "beam_search", lambda *x: searched.append(len(x[1])) or search(*x)
    )
    command(*flags, "--out", "run")
    assert searched == [1]
    assert results() == results("whole")


@pytest.mark.parametrize(
    ("seconds", "flags", "expected"),
    [
        (600, [], [3]),
        (600, ["--save-every", 3], [3, 6, 9]),
        (0, ["--save-every", 3], list(range(1, 12))),
    ],
)
def test_checkpoints_are_spaced_by_time_and_by_what_is_typed(
    command, train_flags, monkeypatch, seconds, flags, expected
):
    saved = []
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", seconds)
    monkeypatch.setattr(Checkpoints, "save_checkpoint", lambda _, step: saved.append(step))
    command(*train_flags, "--steps", 12, *flags, "--out", "run")
    log = map(json.loads, Path("run/log.jsonl").read_text().splitlines())
    assert [line["step"] for line in log if "validation_loss" in line] == [3, 6, 9, 12]
    assert saved == expected


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists mapped files")
def test_a_checkpoint_is_mapped_while_it_is_read_and_then_let_go(
    command, stopped, flags, monkeypatch
):
    def look():
        seen.append(str(Path("run/checkpoint.pt").resolve()) in Path("/proc/self/maps").read_text())

    stopped(2, *flags)
    seen, load = [], rteafor.Trainer.load_state_dict
    monkeypatch.setattr(rteafor.Trainer, "load_state_dict", lambda *x: look() or load(*x))
    faulty.plant("update", 1, look, monkeypatch.setattr)
    command(*flags)
    assert seen == [True, False]
