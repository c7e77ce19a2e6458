"""ROUGE, and the score command."""

import csv
import json
import unicodedata
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import rteafor
from rteafor import UserError, rouge
from rteafor.support.scores import by_sentence


@pytest.mark.parametrize("case", [str, str.lower])
@pytest.mark.parametrize("gap", [". ", ".\n", " . ", ".<n>", " .<q>", " . </t> <t> ", '." '])
def test_two_sentences_swapped(gap, case):
    first, second = case("Rain closed the bridge"), case("Police found two cars")
    scores = rouge([f"{first}{gap}{second}."], [f"{second}{gap}{first}."])
    assert (scores["rougeL"], scores["rougeLsum"]) == (50, 100)


def test_sentence_marks_are_not_words():
    assert set(rouge(["rain fell ."], ["<t> rain fell . </t>"]).values()) == {100}


def test_several_references_give_a_mean_and_a_best():
    found = rouge(["a b", "c"], [["a b", "a x", ""], ["c"]])
    assert (found["rouge1"], found["best_rouge1"]) == (87.5, 100)


@pytest.mark.parametrize(
    ("summary", "reference", "score"),
    [
        ("Мост закрыт из-за дождя", "мост закрыт из-за дождя.", 100),
        ("möchte", "mächte", 0),
        ("bàn cà", unicodedata.normalize("NFD", "bàn cá"), 50),
        ("पुल बंद है", "पुल बंद है।", 100),
        ("किताब पढ़ो", "कातिब पढ़ो", 50),  # the first words differ only in their vowel signs
        ("大桥关闭", "大桥开放。", 50),
        ("G20峰会", "峰会 g20", 100),
        ("rain ❤️", "snow ❤️", 0),
    ],
)
def test_words_are_read_in_every_script(summary, reference, score):
    assert rouge([summary], [reference])["rouge1"] == pytest.approx(score)


PIECES = st.sampled_from(["Bridges ", "closing", "dying ", "was", "_", "-", "3", "'s ", ", ", "\n"])
ASCII = st.lists(PIECES | st.text(st.characters(codec="ascii", exclude_characters="<[")))


@given(ASCII.map("".join), ASCII.map("".join).filter(str.strip))
def test_ascii_text_scores_as_in_rouge_score(summary, reference):
    ours = rouge([summary], [reference])
    scorer = RougeScorer(list(ours), use_stemmer=True)
    theirs = scorer.score(by_sentence(reference), by_sentence(summary))
    assert ours == {name: 100 * score.fmeasure for name, score in theirs.items()}


def test_sentences_end_in_other_scripts_too():
    scores = rouge(["大桥关闭。警察来了。"], ["警察来了。大桥关闭。"])
    assert (scores["rougeL"], scores["rougeLsum"]) == (50, 100)


def test_titles_initials_and_decimals_end_no_sentence():
    text = "Mr. J. Doe paid $1.50 in the U.S. today. It was Doe's. Why? None knew."
    expected = ["Mr. J. Doe paid $1.50 in the U.S. today.", "It was Doe's.", "Why?", "None knew."]
    assert by_sentence(text).splitlines() == expected


def test_scores_are_stemmed_and_a_plain_mean():
    scores = rouge(["bridges closing", "cat", "a b"], ["bridge closed", "dog", "a c"])
    assert scores["rouge1"] == pytest.approx((100 + 0 + 50) / 3)


def test_empty_summaries_count_as_0_and_rows_with_no_reference_do_not_count(command, tmp_path):
    with pytest.warns(UserWarning) as notices:
        assert rouge(["", "rain", "rain"], ["rain", "rain", ""])["rouge1"] == 50
    assert ["1 of 3" in str(notice.message) for notice in notices] == [True, True]
    (tmp_path / "p.txt").write_text("\nrain\nrain\n")
    (tmp_path / "r.txt").write_text("rain\nrain\n\n")
    assert "2 rows     50.00" in command("score", "p.txt", "r.txt").out


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl"])
def test_what_summarize_wrote_is_scored_as_a_table(command, hf_folders, tmp_path, name):
    pairs = [(f"- {document}\nMore.", summary) for document, summary in tiny.pairs(6)]
    for file, rows in {"gold.csv": pairs, "sorted.csv": sorted(pairs)}.items():
        with (tmp_path / file).open("w", newline="") as table:
            csv.writer(table).writerows([["Text", "Summary"], *rows])
    flags = "--model", hf_folders["pegasus"], "--min-len=20", "--max-len=20", "--precision=fp32"
    command("summarize", "gold.csv", *flags, "--output", name)
    documents, references = zip(*pairs, strict=True)
    options = {"min_len": 20, "max_len": 20, "precision": "fp32"}
    expected = rouge(
        rteafor.load(hf_folders["pegasus"]).summarize(documents, **options), references
    )
    (tmp_path / "gold.txt").write_text("\n".join(references))
    for more in ["gold.csv"], ["gold.txt"], []:
        assert json.loads(command("score", name, *more, "--json").out) == expected
    assert expected["rouge1"] < 20
    assert "different documents" in command("score", name, "sorted.csv", fails=True).message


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
        (["two.txt", "one.txt"], "two.txt has 2 rows, and one.txt 1"),
        (["two.txt"], "Name a file of references"),
        (["pairs.jsonl"], "line 1 has no prediction column"),
        (["."], "Name a run that has finished"),
        (["absent.txt", "one.txt"], "Cannot read absent.txt"),
        (["empty.txt", "empty.txt"], "nothing to score"),
        (["two.txt", "two.txt", "one.txt"], "and one.txt 1"),
        (["long.txt", "one.txt"], "10,000 words, and ROUGE-L is limited to 3,000"),
    ],
)
def test_files_that_cannot_be_scored(command, tmp_path, files, message):
    (tmp_path / "long.txt").write_text("a " * 10_000)
    for name, text in {"two.txt": "a\nb\n", "one.txt": "a\n", "empty.txt": ""}.items():
        (tmp_path / name).write_text(text)
    tiny.write_jsonl(tmp_path / "pairs.jsonl", [tiny.record(0)])
    assert message in command("score", *files, fails=True).message


def test_rows_in_another_order_or_that_were_learned_are_never_scored(command, tmp_path):
    rows = [{"id": id, "prediction": id, "references": [id, None]} for id in "abc"]
    tiny.write_jsonl(tmp_path / "p.jsonl", [*rows[:2], rows[2] | {"learned": True}])
    (tmp_path / "r.txt").write_text("a\nx\nc")
    assert "2 rows    100.00" in command("score", "p.jsonl").out
    assert "2 rows     50.00" in command("score", "p.jsonl", "r.txt").out
    (tmp_path / "r.csv").write_text("id,summary\nb,b\na,a\nc,c")
    assert "different orders" in command("score", "p.jsonl", "r.csv", fails=True).message


@pytest.mark.parametrize("marks", ["<S> {} . </S>", "<t> {} . </t>", "{} . <q>", "{} [X_SEP]"])
def test_the_marks_between_sentences_are_not_words(marks):
    assert set(rteafor.rouge([marks.format("a b")], [marks.format("c d")]).values()) == {0}
    assert set(rteafor.rouge([marks.format("a b")], ["a b"]).values()) == {100}


@pytest.mark.parametrize(
    "spelled",
    [
        "{}</s><pad><pad>",
        "</s><s>{}<unk></s>",
        "[CLS] {} [SEP] [PAD]",
        "<extra_id_0>{}<|endoftext|>",
    ],
)
def test_control_tokens_are_not_words(spelled):
    text = "Rain fell all day"
    assert set(rteafor.rouge([spelled.format(text)], [text]).values()) == {100}
    assert set(rteafor.rouge([text], [spelled.format(text)]).values()) == {100}
    assert rteafor.rouge(["the pad"], ["the"])["rouge1"] < 100


@pytest.mark.parametrize("split", [str.split, list])
def test_a_reference_that_was_split_into_words_is_refused(command, split):
    texts = ["Rain fell in the U.S. today.", "It didn't stop."]
    with pytest.raises(UserError, match="lists of single words"):
        rteafor.rouge(texts, list(map(split, texts)))
    tiny.write_jsonl(Path("a.jsonl"), [{"prediction": x, "summary": split(x)} for x in texts])
    refused = command("score", "a.jsonl", "--summary-list=alternatives", fails=True)
    assert "lists of single words" in refused.message


def test_several_references_without_spaces_are_not_words():
    assert rteafor.rouge(["今天下雨了"], [["今天下雨了", "今天天气不好"]])["best_rouge1"] == 100
