"""Intervals, and score --against."""

import json

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from rteafor.extras.comparison import intervals, verdict
from rteafor.extras.intervals import bounds
from rteafor.support.scores import ROUGE_NAMES

TRIALS = 1000  # each is a column, as if it were one more score


def interval(differences):
    return np.transpose(bounds(differences, range(differences.shape[1])))


def coverage(differences, truth):
    low, high = interval(differences)
    return ((low <= truth) & (truth <= high)).mean()


def test_the_interval_covers_the_truth_in_95_of_100_trials():
    rng = np.random.default_rng(0)
    shape = 1, 200, TRIALS
    ours, theirs = 100 * rng.beta(2.2, 3.8, shape), 100 * rng.beta(2, 4, shape)
    same = rng.random(shape) < 0.3  # two systems often write the same summary
    truth = 0.7 * 100 * (2.2 - 2) / 6
    assert coverage(np.where(same, 0, ours - theirs), truth) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(("of_seeds", "of_rows"), [(3, 0), (0, 10), (1, 5), (0, 0)])
def test_it_covers_with_chance_from_seeds_and_rows(seeds, of_seeds, of_rows):
    rng = np.random.default_rng(seeds)
    differences = rng.normal(1, 8, (seeds, 60, TRIALS))
    differences += rng.normal(0, of_seeds, (seeds, 1, TRIALS))
    differences += rng.normal(0, of_rows, (1, 60, TRIALS))
    assert coverage(differences, 1) > 0.935
    if of_seeds == 3:  # what resampling the rows alone would claim
        assert coverage(differences.mean(0, keepdims=True), 1) < 0.6
        assert coverage(differences, 1) < 0.98


@settings(max_examples=2)
@given(st.integers(0, 2**32 - 1), st.floats(-20, 20))
def test_an_interval_mirrors_and_shifts_with_its_differences(seed, shift):
    differences = np.random.default_rng(seed).normal(0, 10, (1, 40, 2))
    found = interval(differences)
    assert interval(differences + shift) == pytest.approx(found + shift)
    assert interval(-differences) == pytest.approx(-found[::-1])


@pytest.mark.parametrize(("mean", "words"), [(0, "cannot tell"), (5, "above"), (-5, "below")])
def test_the_verdict_follows_the_interval(mean, words):
    differences = np.tile([mean - 3.0, mean + 3.0], 20)[None, :, None].repeat(4, axis=2)
    assert words in verdict(intervals(differences, range(40)), "a", "b")


def rows(words):
    """Forty predictions, each the first few words of its reference."""
    records = [tiny.record(number) for number in range(40)]
    return [
        {
            "id": record["id"],
            "prediction": " ".join(record["summary"].split()[:words]),
            "reference": record["summary"],
        }
        for record in records
    ]


def test_against_gives_the_same_interval_for_any_order_or_form(command, tmp_path):
    def against(*words):
        return json.loads(command("score", *words, "--json").out)

    for name, found in {"a": rows(6), "b": rows(2), "backwards": rows(2)[::-1]}.items():
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", found)
        (tmp_path / f"{name}.txt").write_text("\n".join(row["prediction"] for row in found))
    (tmp_path / "references.txt").write_text("\n".join(row["reference"] for row in rows(0)))

    found = against("a.jsonl", "--against", "b.jsonl")
    ours, theirs = against("a.jsonl"), against("b.jsonl")
    assert list(found) == list(ROUGE_NAMES)
    for name, score in found.items():
        assert score["difference"] == pytest.approx(ours[name] - theirs[name])
        assert 0 < score["low"] < score["difference"] < score["high"]
    assert against("a.jsonl", "--against", "backwards.jsonl") == found
    from_text = against("a.txt", "references.txt", "--against", "b.txt")
    assert from_text["rouge1"] == pytest.approx(found["rouge1"], abs=0.3)
    assert against("a.jsonl", "--against", "a.jsonl")["rouge1"] == dict.fromkeys(found["rouge1"], 0)
    assert "b.jsonl scores below a.jsonl" in command("score", "b.jsonl", "--against", "a.jsonl").out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: found[1:], "'000' with its reference is only in a.jsonl"),
        (
            lambda found: [*found, found[0] | {"id": "x"}],
            "'x' with its reference is only in b.jsonl",
        ),
        (lambda found: [*found, found[0]], "only in b.jsonl"),
        (lambda found: [found[0] | {"reference": "Other."}, *found[1:]], "the id '000'"),
        (lambda found: [], "has no rows"),
    ],
)
def test_files_of_other_rows_are_refused(command, tmp_path, change, message):
    tiny.write_jsonl(tmp_path / "a.jsonl", rows(6))
    tiny.write_jsonl(tmp_path / "b.jsonl", change(rows(2)))
    assert message in command("score", "a.jsonl", "--against", "b.jsonl", fails=True).message


@pytest.mark.parametrize("count", [1, 2, 29])
def test_there_is_no_verdict_on_fewer_than_30_documents(command, tmp_path, count):
    for name, words in {"a": 6, "b": 2}.items():
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", 4 * rows(words)[:count])
    out = command("score", "a.jsonl", "--against", "b.jsonl").out
    assert "no verdict" in out and "scores above" not in out
    found = json.loads(command("score", "a.jsonl", "--against", "b.jsonl", "--json").out)["rouge1"]
    assert found["difference"] > 0 and found["low"] is found["high"] is None


@pytest.mark.parametrize("told_by", ["id", "document", "same_document_as"])
def test_eight_rows_of_a_document_count_as_one(command, tmp_path, told_by):
    def against(copies):
        for name, words in {"a": 6, "b": 2}.items():
            found = [
                row | {"id": f"{row['id']}-{n}" if n else row["id"], told_by: row["id"]}
                for row in rows(words)
                for n in range(copies)
            ]
            tiny.write_jsonl(tmp_path / f"{name}.jsonl", found)
        words = "score", "a.jsonl", "--against", "b.jsonl", "--json", "--source-column", "document"
        return json.loads(command(*words).out)["rouge1"]

    assert against(8) == pytest.approx(against(1))


def test_a_runs_predictions_record_which_rows_share_a_document(command, hf_folders, tmp_path):
    records = [tiny.record(row // 8) | {"id": row} for row in range(40)]
    records[1]["document"] = records[1]["document"].upper()
    flags = "--model", hf_folders["bart"], "--max-len", 6, "--out", "run"
    command("evaluate", "--dataset", tiny.write_jsonl(tmp_path / "a.jsonl", records), *flags)
    lines = tiny.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [x.get("same_document_as") for x in lines[:10]] == [None, *"0000000", None, "8"]
    assert "no verdict" in command("score", "run", "--against", "run").out


def test_the_rows_that_differ_most_stand_side_by_side(command, train_flags, tmp_path):
    command(*train_flags, "--out", "a")
    ours = tiny.read_jsonl(tmp_path / "a/predictions.jsonl")
    words = [row["reference"].split() for row in ours]
    for name, kept in {"a/predictions": [1, 99, 0, 1, 99], "b": [1, 0, 99, 1, 99]}.items():
        texts = [" ".join(row[:n]) for row, n in zip(words, kept, strict=True)]
        changed = [row | {"prediction": text} for row, text in zip(ours, texts, strict=True)]
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", changed)
    won, lost, _ = (x.split() for x in command("score", "a", "--against=b.jsonl").out.split("\n\n"))
    document = tiny.record(14)["document"].split()
    assert won[: 3 + len(document)] == ["id:", "014", "document:", *document]
    assert won[-4 - len(words[1]) :] == ["a", "(100.0):", *words[1], "b.jsonl", "(0.0):"]
    assert lost[1] == "015" and "(100.0):" in lost
    assert "document:" not in command("score", "b.jsonl", "--against", "a").out
