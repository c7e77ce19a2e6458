"""The study on WebNLG: its pairs, from model-written entries, and its own measures."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny

import rteafor
from experiments import webnlg
from experiments.cli import main
from experiments.recipes import RECIPES
from experiments.seeds import Study

FACTS = ['Oak_Mill | openedIn | "1901"', "Oak_Mill | owner | McKay_Farms"]


def entry(number, facts, texts, category="Building"):
    triples = "".join(f"<mtriple>{fact}</mtriple>" for fact in facts)
    lexes = "".join(f"<lex><text>{text}</text><template>AGENT-1</template></lex>" for text in texts)
    return f'<entry category="{category}" eid="Id{number}">{triples}{lexes}</entry>'


def clone(**entries):
    for split, found in entries.items():
        (folder := Path("clone/data/v1.6/en", split, "2triples")).mkdir(parents=True)
        (folder / "Building.xml").write_text(f"<benchmark>{''.join(found)}</benchmark>")
    return "clone"


def test_the_pairs_are_of_the_entries_with_a_text_and_a_known_category(command):
    train = [entry(n, FACTS, [f"Text {n}."]) for n in range(9)]
    test = [entry(1, FACTS, ["", "It is Oak Mill.", "A mill."]), entry(2, FACTS, [""])]
    folder = clone(train=train, dev=train[:1], test=[*test, entry(3, FACTS, ["No."], "Athlete")])
    assert "9 train rows, 1 validation rows, 1 test rows" in command(folder, main=webnlg.main).out
    [row] = tiny.read_jsonl(Path(webnlg.PAIRS, "test.jsonl"))
    assert row["document"] == "oak mill | opened in | 1901 ; oak mill | owner | mckay farms"
    assert (row["summary1"], row["summary2"]) == ("it is oak mill.", "a mill.")
    texts = [row["summary1"] for row in tiny.read_jsonl(Path(webnlg.PAIRS, "train.jsonl"))]
    assert texts != sorted(texts) == [f"text {n}." for n in range(9)]


def test_the_unseen_rows_tell_no_story_of_a_row_that_a_study_has_used(monkeypatch):
    def row(document, summary="short"):
        return {"document": document, "summary1": "other", "summary2": summary}

    monkeypatch.setattr(webnlg, "TRAINING_ROWS", 2)
    learned = [row("a"), row("b", "one two three four five six")]
    rest = [row("A."), row("c", "One two three four five six."), row("d"), row("e"), row("f")]
    found = {"train": learned + rest, "validation": [row("d")], "test": [row("e")]}
    expected = {"train": learned, "validation": [row("d")], "test": [row("f")]}
    assert webnlg.with_unseen_test(found) == expected


def test_the_three_questions_are_answered_with_intervals_that_are_widened():
    noise = np.random.default_rng(0).normal(size=(3, 40))

    def run(seed, greedy, beams, drop):
        scores = {"by_row": [[0, beams, 0, 0]] * 40, "metrics": {}, "facts": {}}
        wrong_word = {"rows": range(5, 40), "by_row": [[0, 0, drop]] * 35}
        by_row = [[0, greedy * (1 + x), 0, 0] for x in noise[seed]]
        numbers = {"scores": scores, "greedy": by_row, "wrong_word": wrong_word}
        return numbers | {"documents": range(40)}

    runs = {"a": [run(n, 3, 1, 2) for n in range(3)], "b": [run(n, 0, 0, 7) for n in range(3)]}
    results = Study(runs, [("a", "b")]).results(["greedy"])
    assert results["greedy"]["a"]["rouge2"] == pytest.approx(3 * (1 + noise).mean())
    gain, extra, drop = results["questions"]["a minus b"]
    usual = rteafor.difference(3 * (1 + noise), 0 * noise)
    assert gain["difference"] == pytest.approx(usual["difference"])
    assert gain["low"] < usual["low"] and usual["high"] < gain["high"]
    assert extra == pytest.approx({name: value - 1 for name, value in gain.items()})
    assert drop == {"difference": -5, "low": -5, "high": -5}


def test_the_fair_study_varies_nothing_but_the_loss(command):
    lines = command("fair", "--list", main=main).out.splitlines()
    rest = {re.sub(r" --(method|alpha|seed) \S+", "", line) for line in lines}
    assert len(set(lines)) == 25 and len(rest) == 1
    assert {re.search(r"--seed (\d)", line)[1] for line in lines} == set("56789")


def test_a_wrong_folder_and_a_damaged_file_are_named(command):
    assert "Name a clone" in command("absent", main=webnlg.main, fails=True).message
    message = command(clone(train=["<entry"]), main=webnlg.main, fails=True).message
    assert "Building.xml" in message and not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "names"),
    [("Oak Mill, of McKay Farms, opened in 1901.", 0), ("the mill of mckay", 1), ("opened in", 3)],
)
def test_a_name_is_left_out_if_under_half_of_its_words_are_written(text, names):
    document = " ; ".join(map(webnlg.spaced, FACTS))
    assert webnlg.left_out(document, text) == pytest.approx(100 * names / 3)


def test_the_gain_by_facts_is_of_the_rows_that_have_so_many():
    def run(gains):
        by_row = [[gain] * 4 for gain in gains]
        facts = {"counts": [1, 2, 5, 7], "by_row": [[gain] for gain in gains], "references": 0}
        scores = {"by_row": by_row, "metrics": {}, "facts": {}}
        return [{"scores": scores, "facts": facts, "documents": range(4)}]

    runs = {"a": run([1, 2, 3, 6]), "b": run([0] * 4)}
    numbers = Study(runs, [("a", "b")]).results(["scores", "facts"])
    found = numbers["differences"]["a"]["by_facts"]
    assert {n: x["rouge2"]["difference"] for n, x in found.items()} == {"1": 1, "2": 2, "5": 4.5}
    assert numbers["facts"]["a"]["means"] == [3]


@pytest.mark.long
@pytest.mark.draws
def test_the_study_runs_and_keeps_no_text(command, monkeypatch):
    def entries(numbers):
        facts = ([f"Mill_{n} | owner | Farm_{k}" for k in range(1 + n % 2)] for n in numbers)
        return [entry(n, x, [f"Mill {n} is a mill."]) for n, x in zip(numbers, facts, strict=True)]

    splits = {"train": range(4), "dev": range(4, 6), "test": range(6, 36)}
    command(clone(**{x: entries(numbers) for x, numbers in splits.items()}), main=webnlg.main)
    rows = {label: flags | {"epochs": 2} for label, flags in RECIPES["webnlg"].rows.items()}
    monkeypatch.setitem(RECIPES, "webnlg", replace(RECIPES["webnlg"], rows=rows))
    words = "webnlg", "--seeds", 1, "--max-len", 6, "--out", "out"
    out = command(*words, main=main).out
    assert "ROUGE-2's" in out and "by the number of facts" in out and Path("out/gain.png").exists()
    with_text = [name for name, x in tiny.contents(Path("out")).items() if b"is a mill" in x]
    assert with_text == ["examples.jsonl"]
    kept = json.loads(next(Path("out/kept").iterdir()).read_bytes())
    assert sorted(kept["facts"]["counts"]) == [1] * 15 + [2] * 15
    for folder in Path("runs").glob("webnlg-*"):
        shutil.rmtree(folder)
    assert command(*words, main=main).out == out


@pytest.mark.skipif(not all(map(shutil.which, ["make", "git"])), reason="it needs make and git")
def test_make_fetches_the_pairs_at_their_commit_and_leaves_the_results_alone(command, monkeypatch):
    def run(line):
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout

    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT))
    clone(**{split: [entry(1, FACTS, ["Pinned."])] for split in ("train", "dev", "test")})
    commit = "git -c user.name=test -c user.email=test@example.com commit -am step"
    run(f"cd clone && git init && git add . && {commit} && git tag 711a8ca37eff")
    run(f"cd clone && git rm -r data/v1.6/en/test && {commit}")
    make = f"make -f '{tiny.ROOT}/Makefile' -o .venv/test.installed WEBNLG=clone"
    run(f"{make} BIN='{Path(sys.executable).parent}' runs/webnlg-unseen/test.jsonl")
    assert tiny.read_jsonl(Path(webnlg.PAIRS, "test.jsonl"))[0]["summary1"] == "pinned."
    assert "results/" not in run(f"{make} -n study-on-core-1")
