"""A result belongs to what made it: its settings, its data, its starting model and its code."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny

from experiments.cli import main as experiments
from rteafor.app.files import corpus
from rteafor.app.runs import code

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
    return lambda: monkeypatch.setattr(code, "our_code", lambda: "other")


def test_an_edit_trains_again_but_comments_and_layout_do_not(checkout, train_flags):
    first = tiny.folder_of(checkout.run("rteafor.py", *train_flags))
    checkout.edit("rteafor.py", "nll + alpha * kl,", "(nll +  # a comment\n alpha*kl),")
    checkout.edit("rteafor.py", "The baseline: the true", "The baseline is the true")
    assert f"{first} is finished" in checkout.run("rteafor.py", *train_flags).err

    checkout.edit("rteafor.py", "(nll +  #", "(-nll +  #")
    again = checkout.run("rteafor.py", *train_flags)
    assert f"The earlier one is {first}, where the code differs" in again.err
    line = tiny.read_jsonl(checkout.folder / tiny.folder_of(again) / "log.jsonl")[0]
    assert line["loss"] == pytest.approx(0.04 * line["kl"] - line["nll"])


@pytest.mark.long
def test_an_edit_of_a_users_own_files_trains_that_method_alone(checkout, train_flags):
    (checkout.folder / "own/helpers").mkdir(parents=True)
    (checkout.folder / "own/model.py").write_text(MINE)  # its name is that of one of ours
    (checkout.folder / "own/helpers/sign.py").write_text("SIGN = 1")
    words = "-m", "experiments", "compare", *train_flags, "--method", "own/model.py:mine"
    first = checkout.run(*words, "--seeds", 1, "--beta", 0.9)
    assert "own/model.py:mine minus teacher forcing" in first.out

    checkout.edit("own/helpers/sign.py", "1", "-1")
    checkout.edit("experiments/prefixes.py", '"guessed", 0.3', '"guessed", 0.9')
    again = checkout.run(*words, "--seeds", 1, "--beta", 0.9)
    assert again.err.count("is finished") == 1 and "90% guessed" in again.out
    lines = [tiny.read_jsonl(x)[0] for x in checkout.folder.glob("runs/*-mine-*/log.jsonl")]
    assert lines[0]["loss"] == -lines[1]["loss"] and lines[0]["beta"] == pytest.approx(0.9)
    [baseline] = checkout.folder.glob("runs/*-teacher-forcing-*")
    assert len(list(baseline.glob("measures/damage-*"))) == 2  # an edited measure is taken again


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
    assert "Continuing from update 4" in done.err and "Other code began this run" in done.out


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
    assert "Other code began this run" in command(*flags, "--resume").out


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
    before = len(list(Path().glob("**/summaries-*")))
    decoded()
    assert len(list(Path().glob("**/summaries-*"))) == before + 1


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


def reworded(source):
    """The syntax tree with a word added to every string that ends a sentence."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_string and re.search(r"[a-z]+ [a-z]+\.( |$)", node.value):
            node.value += " Sorry."
    return ast.unparse(tree)


def test_no_message_is_part_of_a_runs_code(checkout, monkeypatch):
    before = code.our_code()
    files = [*checkout.folder.glob("*.py"), *checkout.folder.glob("[as]*/**/*.py")]
    for file in files:
        if file.name != "demo.py":  # its sentences are the data that its vocabulary is made of
            file.write_text(reworded(file.read_bytes()), encoding="utf-8")
    assert "Sorry." in (checkout.folder / "support/hub.py").read_text(encoding="utf-8")
    checkout.edit("support/hub.py", "def check_fetched", "def is_fetched")
    monkeypatch.setattr(code, "ROOT", checkout.folder)
    assert code.our_code.__wrapped__() == before


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("app/runs/training.py", "[: options.train_limit]", "[1 : options.train_limit]"),
        ("app/runs/training.py", "        data = self.inputs.data\n", "        data = None\n"),
        ("app/runs/checkpointing.py", "if is_best:", "if not is_best:"),
        ("support/validation.py", "FEWEST_WRITTEN = 32", "FEWEST_WRITTEN = 1"),
        ("data.py", 'summary.replace("\\n",', 'summary.replace("Read more here.",'),
    ],
)
def test_whatever_can_change_the_weights_is_part_of_it(checkout, monkeypatch, file, old, new):
    before = code.our_code()
    checkout.edit(file, old, new)
    monkeypatch.setattr(code, "ROOT", checkout.folder)
    assert code.our_code.__wrapped__() != before


def test_a_reader_that_gives_other_rows_makes_a_new_run(command, train_flags, monkeypatch):
    first = tiny.folder_of(command(*train_flags))
    pairs_of = corpus.pairs_of
    monkeypatch.setattr(corpus, "pairs_of", lambda *arguments: pairs_of(*arguments)[1:])
    assert tiny.folder_of(command(*train_flags)) != first
