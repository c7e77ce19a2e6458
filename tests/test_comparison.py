"""Intervals, and score --against."""

import json

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from app.scoring.comparison import bounds, intervals, verdict
from app.scoring.scores import NAMES

TRIALS = 1000  # each is a column, as if it were one more score


def coverage(differences, truth):
    low, high = bounds(differences)
    return ((low <= truth) & (truth <= high)).mean()


def test_the_interval_covers_the_truth_in_95_of_100_trials():
    rng = np.random.default_rng(0)
    shape = 1, 200, TRIALS
    ours, theirs = 100 * rng.beta(2.2, 3.8, shape), 100 * rng.beta(2, 4, shape)
    same = rng.random(shape) < 0.3  # two systems often write the same summary
    truth = 0.7 * 100 * (2.2 - 2) / 6
    assert coverage(np.where(same, 0, ours - theirs), truth) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("seeds", [2, 3, 5])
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


@settings(max_examples=5)
@given(st.integers(0, 2**32 - 1), st.floats(-20, 20))
def test_an_interval_mirrors_and_shifts_with_its_differences(seed, shift):
    differences = np.random.default_rng(seed).normal(0, 10, (1, 40, 2))
    found = bounds(differences)
    assert bounds(differences + shift) == pytest.approx(found + shift)
    assert bounds(-differences) == pytest.approx(-found[::-1])


@pytest.mark.parametrize(("mean", "words"), [(0, "cannot tell"), (5, "above"), (-5, "below")])
def test_the_verdict_follows_the_interval(mean, words):
    differences = np.tile([mean - 3.0, mean + 3.0], 20)[None, :, None].repeat(4, axis=2)
    assert words in verdict(intervals(differences), "a", "b")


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
    assert list(found) == list(NAMES)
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
        (lambda found: found[1:], "'000' is in a.jsonl only"),
        (lambda found: [*found, found[0] | {"id": "x"}], "'x' is in b.jsonl only"),
        (lambda found: [*found, found[0]], "repeats an id"),
        (lambda found: [found[0] | {"reference": "Other."}, *found[1:]], "of id '000' differ"),
        (lambda found: [], "nothing to score"),
    ],
)
def test_files_of_other_rows_are_refused(command, tmp_path, change, message):
    tiny.write_jsonl(tmp_path / "a.jsonl", rows(6))
    tiny.write_jsonl(tmp_path / "b.jsonl", change(rows(2)))
    assert message in command("score", "a.jsonl", "--against", "b.jsonl", fails=True).message


def test_too_few_rows_are_refused_or_warned_of(command, tmp_path):
    words = "score", "a.jsonl", "--against", "a.jsonl"
    tiny.write_jsonl(tmp_path / "a.jsonl", rows(6)[:1])
    assert "two rows or more" in command(*words, fails=True).message
    tiny.write_jsonl(tmp_path / "a.jsonl", rows(6)[:5])
    assert "only 5 rows" in command(*words).err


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
