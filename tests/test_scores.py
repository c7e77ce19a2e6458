"""ROUGE, and the score command."""

import json
import unicodedata

import pytest
import tiny

from app.scoring import scores
from rteafor import _by_sentence


def rouge(predictions, references):
    return scores.rouge(predictions, [[reference] for reference in references])


@pytest.mark.parametrize("case", [str, str.lower])
@pytest.mark.parametrize("gap", [". ", ".\n", " . ", ".<n>", " .<q>", " . </t> <t> ", '." '])
def test_two_sentences_swapped(gap, case):
    first, second = case("Rain closed the bridge"), case("Police found two cars")
    scores = rouge([f"{first}{gap}{second}."], [f"{second}{gap}{first}."])
    assert (scores["rougeL"], scores["rougeLsum"]) == (50, 100)


def test_sentence_marks_are_not_words():
    assert set(rouge(["rain fell ."], ["<t> rain fell . </t>"]).values()) == {100}


def test_several_references_give_a_mean_and_a_best():
    found = scores.rouge(["a b", "c"], [["a b", "a x", ""], ["c"]])
    assert (found["rouge1"], found["best_rouge1"]) == (87.5, 100)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_warning_where_many_words_lose_letters(capsys, form):
    rouge(["bàn cà"], [unicodedata.normalize(form, "bán cá")])
    assert "accented" in capsys.readouterr().err
    rouge(["a"], [unicodedata.normalize(form, "The café shut. " + "Rain fell all day. " * 10)])
    assert not capsys.readouterr().err


def test_titles_initials_and_decimals_end_no_sentence():
    text = "Mr. J. Doe paid $1.50 in the U.S. today. It was Doe's. Why? None knew."
    expected = ["Mr. J. Doe paid $1.50 in the U.S. today.", "It was Doe's.", "Why?", "None knew."]
    assert _by_sentence(text).splitlines() == expected


def test_scores_are_stemmed_and_a_plain_mean():
    scores = rouge(["bridges closing", "cat", "a b"], ["bridge closed", "dog", "a c"])
    assert scores["rouge1"] == pytest.approx((100 + 0 + 50) / 3)


def test_empty_summaries_missing_references_and_other_scripts_are_reported(capsys):
    scores = rouge(["", "мост закрыт", "rain", "rain"], ["rain", "мост закрыт", "rain", ""])
    assert scores["rouge1"] == pytest.approx(100 / 3)
    warnings = capsys.readouterr().err
    assert "1 of 4 summaries are empty" in warnings and "non-Latin" in warnings
    assert "1 of 4 rows have no reference" in warnings


def test_two_text_files_score_as_one_predictions_file(command, tmp_path):
    predictions, references = ["a b\u2028c", "", "x y"], ["a b d", "e", "x y"]
    (tmp_path / "p.txt").write_text("\n".join(predictions), encoding="utf-8")
    (tmp_path / "r.txt").write_bytes("\r\n".join([*references, "", ""]).encode("utf-8-sig"))
    rows = [{"prediction": p, "reference": r} for p, r in zip(predictions, references, strict=True)]
    tiny.write_jsonl(tmp_path / "predictions.jsonl", rows)
    for files in ["p.txt", "r.txt"], ["predictions.jsonl"], ["."]:
        assert json.loads(command("score", *files, "--json").out) == rouge(predictions, references)
    assert "55.56" in command("score", "p.txt", "r.txt").out


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["two.txt", "one.txt"], "two.txt has a line 2, but one.txt has ended"),
        (["two.txt"], "or text files"),
        (["pairs.jsonl"], "line 1 lacks a prediction"),
        (["pairs.jsonl", "one.txt"], "pairs.jsonl is JSON Lines"),
        (["."], "Name a run that has finished"),
        (["absent.txt", "one.txt"], "Cannot read absent.txt"),
        (["empty.txt", "empty.txt"], "nothing to score"),
        (["two.txt", "two.txt", "one.txt"], "one.txt has ended"),
        (["long.txt", "one.txt"], "10,000 words, and ROUGE-L is limited to 3,000"),
    ],
)
def test_files_that_cannot_be_scored(command, tmp_path, files, message):
    (tmp_path / "long.txt").write_text("a " * 10_000)
    for name, text in {"two.txt": "a\nb\n", "one.txt": "a\n", "empty.txt": ""}.items():
        (tmp_path / name).write_text(text)
    tiny.write_jsonl(tmp_path / "pairs.jsonl", [tiny.record(0)])
    assert message in command("score", *files, fails=True).message
