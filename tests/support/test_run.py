"""A result belongs to what made it: its settings, its data, its starting model and its code."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from experiments import measures
from experiments.cli import main as experiments
from rteafor.extras import corpus
from rteafor.support import fingerprint
from rteafor.support.fingerprint import code_fingerprint, fingerprint_now
from rteafor.support.leakage import packed, unpacked
from rteafor.support.run import TrainingRun

MINE = """
from rteafor import teacher_forcing
try:
    from . import absent
except ImportError:
    pass
def mine(model, batch, *, beta=0.2):
    from helpers.sign import SIGN
    return {"loss": SIGN * teacher_forcing(model, batch, label_smoothing=0).loss, "beta": beta}
"""


@pytest.fixture
def upgrade(monkeypatch):
    """As if the program had been edited. One test below really edits it."""

    def edit(code="other"):
        monkeypatch.setattr(fingerprint, "code_fingerprint", lambda *_: code)
        monkeypatch.setattr("experiments.measures.code_fingerprint", lambda *_: code)
        monkeypatch.setattr("experiments.lab.fingerprint_now", lambda *_: code)

    return edit


NEGATED = """
def rteafor_loss(*arguments, plain=rteafor_loss, **named):
    found = plain(*arguments, **named)
    return found._replace(loss=-found.loss)
"""


def test_an_edit_trains_again(checkout, train_flags):
    first = tiny.folder_of(checkout.run("rteafor.py", *train_flags))
    checkout.add("rteafor.py", NEGATED)
    again = checkout.run("rteafor.py", *train_flags)
    assert f"The earlier one is {first}, where the code differs" in again.err
    assert tiny.read_jsonl(checkout.folder / tiny.folder_of(again) / "log.jsonl")[0]["loss"] < 0


def test_comments_and_layout_are_no_edit(tmp_path):
    def fingerprint_of(code):
        (tmp_path / "mine.py").write_text(code)
        return fingerprint_now(tmp_path / "mine.py", None)

    plain = fingerprint_of("def f(a, b):\n    return a + 2 * b")
    assert plain == fingerprint_of('def f(a,b):\n  """Doc."""\n  return (a+  # why\n    2*b)')
    assert plain != fingerprint_of("def f(a, b):\n    return (a + 2) * b")
    assert plain != fingerprint_of("def f(a, b):\n    return a + 2.0 * b")


@pytest.mark.long
def test_an_edit_of_a_users_own_files_trains_that_method_alone(checkout, train_flags):
    (checkout.folder / "own/helpers").mkdir(parents=True)
    (checkout.folder / "own/model.py").write_text(MINE)  # its name is that of one of ours
    (checkout.folder / "own/helpers/sign.py").write_text("SIGN = 1")
    words = "-m", "experiments", "compare", *train_flags, "--method", "own/model.py:mine"
    first = checkout.run(*words, "--seeds", 1, "--beta", 0.9)
    assert "own/model.py:mine minus teacher forcing" in first.out

    (checkout.folder / "own/helpers/sign.py").write_text("SIGN = -1")
    checkout.add("experiments/prefixes.py", 'CONDITIONS[-1] = "guessed", 0.9')
    again = checkout.run(*words, "--seeds", 1, "--beta", 0.9)
    assert again.err.count("is finished") == 1
    lines = [tiny.read_jsonl(x)[0] for x in checkout.folder.glob("runs/*-mine-*/log.jsonl")]
    assert lines[0]["loss"] == -lines[1]["loss"] and lines[0]["beta"] == pytest.approx(0.9)
    baseline = re.compile(r"^teacher forcing .*", re.MULTILINE)
    assert baseline.findall(first.out)[-1] != baseline.findall(again.out)[-1]  # measured again


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("absent.py:f", "no Python file absent.py"),
        ("empty_one.py:f", "has no function f"),
        ("json.py:f", "Rename json.py"),
        ("empty_one.py", "FILE.py:FUNCTION"),
    ],
)
def test_a_method_that_is_not_there(command, train_flags, method, message):
    for name in "empty_one.py", "json.py":
        Path(name).touch()
    assert message in command(*train_flags, "--method", method, fails=True).message


def test_edited_data_is_a_new_run(command, train_flags):
    flags = (
        *train_flags,
        "--dataset",
        tiny.write_jsonl(Path("a.jsonl"), map(tiny.record, range(30))),
    )
    first = tiny.folder_of(command(*flags))
    before = tiny.contents(first)
    tiny.write_jsonl(Path("a.jsonl"), map(tiny.record, range(31)))
    again = command(*flags)
    assert f"The earlier one is {first}, where the" in again.err and "data differs" in again.err
    assert tiny.folder_of(again) != first and tiny.contents(first) == before


def test_unfinished_work_of_other_code_is_neither_dropped_nor_mixed_unasked(
    command, stopped, train_flags, upgrade
):
    stopped(2, *train_flags)
    [begun] = Path("runs").iterdir()
    before = tiny.contents(begun)
    upgrade()
    message = command(*train_flags, fails=True).message
    assert str(begun) in message and "--resume" in message and "--no-resume" in message

    afresh = command(*train_flags, "--no-resume")
    assert "Continuing" not in afresh.err and tiny.contents(begun) == before
    shutil.rmtree(tiny.folder_of(afresh))
    assert "Continuing from update 2" in stopped(2, *train_flags, "--resume").err
    done = command(*train_flags)  # it has been asked once
    assert (
        "Continuing from update 4" in done.err
        and "Other code made all or part of this run" in done.out
    )


@pytest.mark.parametrize("is_finished", [False, True])
def test_with_out_other_code_is_refused(command, stopped, train_flags, upgrade, is_finished):
    flags = *train_flags, "--out", "run"
    command(*flags) if is_finished else stopped(2, *flags)
    before = tiny.contents(Path("run"))
    upgrade()
    for more in [], ["--no-resume"]:
        message = command(*flags, *more, fails=True).message
        assert "--resume" in message and "another --out" in message
    assert tiny.contents(Path("run")) == before
    assert "Other code made all or part of this run" in command(*flags, "--resume").out


def test_resume_keeps_a_finished_run_and_its_result(command, train_flags, upgrade, monkeypatch):
    run = tiny.folder_of(command(*train_flags))
    upgrade()
    new = command(*train_flags)
    assert "type --resume to keep" in new.err
    shutil.rmtree(tiny.folder_of(new))

    monkeypatch.setattr(rteafor.Summarizer, "search_batches", None)
    for more in ["--resume"], []:  # it need be typed only once
        kept = command(*train_flags, *more)
        assert tiny.folder_of(kept) == run and "Other code made" in kept.out


def test_resume_keeps_to_the_run_of_the_last_edit(command, stopped, train_flags, upgrade):
    first = tiny.folder_of(command(*train_flags))
    upgrade("an edit that matters")
    stopped(2, *train_flags)
    upgrade("and one that does not")
    resumed = command(*train_flags, "--resume")
    assert "Continuing from update 2" in resumed.err and tiny.folder_of(resumed) != first


def test_a_run_goes_on_when_the_edit_is_undone(command, stopped, train_flags, upgrade):
    upgrade("first")
    stopped(2, *train_flags)
    upgrade("edited")
    run = tiny.folder_of(command(*train_flags, "--resume"))
    upgrade("first")
    assert "--resume" in command(*train_flags, fails=True).message
    assert tiny.folder_of(command(*train_flags, "--resume")) == run


@pytest.mark.parametrize("has_runs", [True, False])
def test_resume_keeps_an_experiments_numbers(command, train_flags, upgrade, monkeypatch, has_runs):
    flags = "compare", *train_flags, "--steps=1", "--out=out"
    command(*flags, "--seeds=1", main=experiments)
    if not has_runs:
        shutil.rmtree("runs")
    upgrade()
    measured, measure = [], measures.measured
    monkeypatch.setattr(measures, "measured", lambda *x: measured.append(None) or measure(*x))
    for more in ["--resume"], []:
        report = command(*flags, "--seeds=2", *more, main=experiments).out
        kept = report.partition("--resume kept them:")[2].partition("\n\n")[0]
        assert kept.count("--seed 0") == 2 and "--seed 1" not in kept
    assert len(measured) == 2 and len(list(Path("runs").glob("*/log.jsonl"))) == 2 + 2 * has_runs


def test_kept_scores_are_not_passed_off_as_new_ones(command, train_flags, upgrade):
    flags = "pretrained", *train_flags, "--steps=1", "--seeds=1", "--out=out"
    command(*flags, main=experiments)
    shutil.rmtree("runs")
    kept = tiny.contents(Path("out/kept"))
    upgrade()
    assert "made by other code or data" in command(*flags, main=experiments).err
    assert len(list(Path("runs").glob("*/log.jsonl"))) == 4
    assert tiny.contents(Path("out/kept")).items() > kept.items()


def test_a_model_that_has_changed_is_decoded_again(command, stopped, train_flags, pairs_folder):
    def decoded():
        words = "evaluate", "--dataset", pairs_folder, "--model", "run", "--min-len", 12
        return tiny.read_jsonl(tiny.folder_of(command(*words)) / "predictions.jsonl")

    flags = *train_flags, "--lr", 0.03, "--steps", 12, "--out", "run"
    stopped(3, *flags)
    paused = decoded()
    command(*flags)
    assert json.loads(Path("run/model/validation.json").read_bytes())["step"] > 3
    trained = decoded()
    Path("run/model/merges.txt").write_text("#version: 0.2\n")
    assert paused != trained
    decoded()
    assert len(list(Path("runs").glob("*/predictions.jsonl"))) == 3


def test_how_often_a_run_validates_names_it(command, train_flags):
    often, seldom = (command(*train_flags, "--save-every", every) for every in (1, 1000))
    assert tiny.folder_of(often) != tiny.folder_of(seldom)
    assert "weights of update 6" in seldom.err and "is finished" not in seldom.err
    refused = command(*train_flags, "--out", tiny.folder_of(often), fails=True)
    assert "--save-every was 1 and is now None" in refused.message


def test_a_finished_run_says_in_which_precision_it_was_trained(command, train_flags):
    command(*train_flags, "--out", "run")
    assert (
        "trained with --precision fp32"
        in command(*train_flags, "--precision=bf16", "--out=run").err
    )
    record = json.loads(Path("run/run.json").read_bytes())
    assert [machine["precision"] for machine in record["trained_with"]] == ["fp32"]


@pytest.mark.parametrize(
    "file", ["data.py", "support/leakage.py", "support/validation.py", "extras/ablations.py"]
)
def test_whatever_can_change_the_weights_is_part_of_it(checkout, file):
    checkout.add(file, "DEBUG = False")
    assert code_fingerprint(checkout.folder / "rteafor.py") != code_fingerprint(rteafor.THIS_FILE)


def test_the_code_is_the_same_wherever_it_lies_and_whatever_else_is_there(checkout):
    checkout.add("experiments/measures.py", "DEBUG = False")
    copy = (checkout.folder / "rteafor.py").rename(checkout.folder / "train.py")
    assert code_fingerprint(copy) == code_fingerprint(rteafor.THIS_FILE)


def test_the_code_is_the_same_on_every_python(tmp_path, monkeypatch):
    """Python 3.12 spells this f-string otherwise, and adds to its tree and to a function's."""
    file = tmp_path / "mine.py"
    file.write_text("def f(x, w):\n    return f\"{x['a']:{w}}\"")
    before, parse = fingerprint_now(file, None), ast.parse

    def as_later_pythons(source):
        tree = parse(source)
        [function] = tree.body
        function._fields = *function._fields, "later"
        function.later = []
        function.body[0].value.values[0].format_spec.values.append(ast.Constant(""))
        return tree

    monkeypatch.setattr(ast, "parse", as_later_pythons)
    monkeypatch.setattr(ast, "unparse", lambda tree: "other quotes")
    assert fingerprint_now(file, None) == before


@pytest.mark.parametrize(
    ("file", "is_library"),
    [("own/sched.py", False), ("tools/helper.py", False), ("target/installed.py", True)],
)
def test_a_library_is_told_by_where_it_lies(tmp_path, monkeypatch, file, is_library):
    for name in "own", "tools", "target/installed-1.0.dist-info":
        (tmp_path / name).mkdir(parents=True)
    method, file = tmp_path / "own/mine.py", tmp_path / file
    method.write_text(f"import {file.stem}")
    file.write_text("RATE = 1")
    for name in "tools", "target", "own":
        monkeypatch.syspath_prepend(tmp_path / name)
    before = fingerprint_now(method, None)
    file.write_text("RATE = 2")
    assert (fingerprint_now(method, None) == before) == is_library


@pytest.mark.parametrize("module", ["masking", ".masking", "rteafor.masking"])
def test_a_new_file_that_training_imports_is_part_of_its_code(checkout, module):
    checkout.add("rteafor.py", f"from {module} import SIGN")
    found = set()
    for sign in 1, -1:
        (checkout.folder / "masking.py").write_text(f"SIGN = {sign}")
        found.add(fingerprint_now(checkout.folder / "rteafor.py", None))
    assert len(found) == 2


def test_a_run_keeps_its_rows_whatever_a_later_rule_would_choose(
    command, stopped, train_flags, upgrade, monkeypatch
):
    data = tiny.write_jsonl(Path("all.jsonl"), map(tiny.record, range(40)))
    flags = *train_flags, "--dataset", data
    command(*flags, "--out", "whole")
    stopped(2, *flags, "--out", "run")
    upgrade()
    cut = corpus.with_held_out
    monkeypatch.setattr(corpus, "with_held_out", lambda x, _: cut(x, lambda rows: range(len(rows))))
    command(*flags, "--out", "run", "--resume")
    command(*flags, "--out", "new")
    for name in "log.jsonl", "predictions.jsonl":
        whole, resumed, new = (Path(x, name).read_bytes() for x in ("whole", "run", "new"))
        assert whole == resumed != new


@given(st.sets(st.integers(0, 30)))
def test_any_places_of_rows_are_recorded_exactly(places):
    assert unpacked(packed(sorted(places))) == sorted(places)


def test_a_run_that_another_process_has_just_advanced_is_not_written_over(
    command, stopped, train_flags, monkeypatch
):
    flags = *train_flags, "--out", "run"
    stopped(2, *flags)
    meanwhile = lambda _: tiny.edit_json(Path("run/run.json"), saved_step=5)  # noqa: E731
    monkeypatch.setattr(TrainingRun, "check_machine", meanwhile)
    assert "has just worked in run" in command(*flags, fails=True).message


def test_a_reader_that_gives_other_rows_makes_a_new_run(command, train_flags, monkeypatch):
    first = tiny.folder_of(command(*train_flags))
    read = corpus.read_shards
    monkeypatch.setattr(corpus, "read_shards", lambda *arguments: read(*arguments)[1:])
    assert tiny.folder_of(command(*train_flags)) != first
