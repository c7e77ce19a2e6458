"""A run's result is written once, and every other one is a trial. None is ever lost."""

import json
import re
from pathlib import Path

import pytest
import tiny

import rteafor
from experiments.cli import main as experiments


def published(folder):
    """The files that tell of a run's results and of its model."""
    files = tiny.contents(Path(folder))
    return {name: x for name, x in files.items() if not name.startswith("trials")}


@pytest.fixture
def flags(train_flags):
    return [*train_flags, "--min-len", 9, "--lr", 0.02]


def test_a_result_and_the_models_search_are_written_once(command, stopped, flags):
    flags = *flags, "--out", "run"
    stopped(2, *flags, "--beam-size", 2)
    assert "Continuing from update 2" in command(*flags).err
    before = published("run")

    for other in "--beam-size=1", "--beam-size=8 --split=validation":
        trial = command(*flags, *other.split())
        assert "training:" not in trial.err and "This is a trial" in trial.err
        assert published("run") == before and rteafor.load("run").search.beam_size == 4
        assert other[:13].replace("=", " ") in command("score", tiny.folder_of(trial)).out
    again = command(*flags)
    assert "is finished" in again.err and tiny.folder_of(again) == Path("run")


def test_a_trial_is_searched_once(command, flags, monkeypatch):
    command(*flags, "--out", "run")
    first = command(*flags, "--out", "run", "--beam-size", 1)
    monkeypatch.setattr(rteafor.Summarizer, "search_texts", None)
    assert command(*flags, "--out", "run", "--beam-size", 1).out == first.out


@pytest.mark.parametrize(
    ("trial", "rows"), [("--limit=3", 3), ("--split=validation", 3), ("--split=train", 10)]
)
def test_a_trial_is_saved_apart(command, flags, trial, rows):
    command(*flags, "--out", "run")
    before = published("run")
    folder = tiny.folder_of(command(*flags, "--out", "run", trial))
    assert published("run") == before
    assert len(tiny.read_jsonl(folder / "predictions.jsonl")) == rows


@pytest.mark.parametrize("part", ["--limit=3", "--split=validation --beam-size=2"])
def test_the_whole_test_split_replaces_a_part_which_becomes_a_trial(command, flags, part):
    command(*flags, "--out", "run", *part.split())
    partial = Path("run/predictions.jsonl").read_bytes()
    assert "replaces the run's partial result" in command(*flags, "--out", "run").err
    assert len(tiny.read_jsonl(Path("run/predictions.jsonl"))) == 5
    assert rteafor.load("run").search.beam_size == 4
    [trial] = Path("run/trials").iterdir()
    assert (trial / "predictions.jsonl").read_bytes() == partial
    assert tiny.folder_of(command(*flags, "--out", "run", *part.split())) == trial


@pytest.mark.parametrize(
    "words", ["compare --seeds 1 --beam-size 1", "compare --seeds 1 --limit 3", "lengths"]
)
def test_a_comparison_changes_no_finished_run(command, flags, words):
    command("compare", *flags, "--seeds", 1, main=experiments)
    runs = [log.parent for log in Path("runs").glob("*/log.jsonl")]
    before = list(map(published, runs))
    assert "training:" not in command(*words.split(), *flags, main=experiments).err
    assert list(map(published, runs)) == before and len(runs) == 2


def test_score_names_each_runs_split_and_search(command, flags):
    for name, more in {"a": [], "b": ["--beam-size=1"], "c": ["--split=validation"]}.items():
        command(*flags, "--out", name, *more)
    result = command("score", "a", "--against", "b/predictions.jsonl")
    assert re.search(r"^a: the test split, with .*--beam-size 4", result.out, re.MULTILINE)
    assert re.search(r"^b.*: the test split, with .*--beam-size 1", result.out, re.MULTILINE)
    assert "--beam-size 4 against --beam-size 1" in result.err
    assert "c of the validation split" in command("score", "a", "--against=c", fails=True).message


@pytest.fixture
def others(hf_folders):
    """Flags that name another model, other data, and the same names with other content."""

    def edit():
        tiny.write_jsonl(Path("a.jsonl"), map(tiny.record, range(60, 90)))
        return []

    for name, first in {"a.jsonl": 0, "b.jsonl": 30}.items():
        tiny.write_jsonl(Path(name), map(tiny.record, range(first, first + 30)))
    return [lambda: ["--model", hf_folders["pegasus"]], lambda: ["--dataset=b.jsonl"], edit]


@pytest.mark.parametrize("words", ["evaluate", "compare --seeds 1 --steps 1"])
def test_out_is_refused_where_it_holds_other_results(command, hf_folders, others, words):
    flags = [*words.split(), "--model", hf_folders["bart"], "--dataset=a.jsonl", "--max-len=5"]
    how = {} if words == "evaluate" else {"main": experiments}

    def run(*more, **expected):
        return command(*flags, *more, "--out=out", **how, **expected)

    run()
    run()
    before = tiny.contents(Path())
    for other in others:
        more = other()
        before["a.jsonl"] = Path("a.jsonl").read_bytes()
        assert re.search("holds other results.*--out", run(*more, fails=True).message)
        assert tiny.contents(Path()) == before


def test_a_comparisons_results_may_grow_but_not_shrink(command, train_flags):
    flags = "compare", *train_flags, "--steps", 1, "--out", "out"
    command(*flags, "--seeds", 1, main=experiments)
    command(*flags, "--seeds", 2, main=experiments)
    for fewer in ["--seeds", 1], ["--seeds", 2, "--beam-size", 1]:
        assert (
            "holds other results" in command(*flags, *fewer, main=experiments, fails=True).message
        )


@pytest.mark.parametrize("model", ["run", "run/model"])
def test_an_unfinished_runs_result_says_how_far_it_had_got(
    command, stopped, train_flags, pairs_folder, model
):
    flags = *train_flags, "--steps", 30, "--out", "run"
    stopped(4, *flags)
    said = "update 4 of 30, and these are the weights of update 3"
    result = command("evaluate", "--dataset", pairs_folder, "--model", model)
    metrics = json.loads((tiny.folder_of(result) / "metrics.json").read_bytes())
    assert said in result.out and metrics["stopped_at_update"] == 4
    assert said in command("score", tiny.folder_of(result)).out
    with pytest.warns(UserWarning, match=said):
        rteafor.load(model)

    command(*flags)
    finished = command("evaluate", "--dataset", pairs_folder, "--model", model)
    assert "unfinished" not in finished.out + finished.err


def test_a_run_that_has_saved_no_model_says_so(command, stopped, train_flags, pairs_folder):
    stopped(1, *train_flags, "--out", "run")
    refused = command("evaluate", "--dataset", pairs_folder, "--model", "run", fails=True)
    assert "let it train for longer" in refused.message
