"""No model is scored on what it learned."""

import json
import string
from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from rteafor import convert_weights
from rteafor.data import Row
from rteafor.extras.corpus import groups
from rteafor.support import leakage


def write(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    return tiny.write_jsonl(Path(name), records)


def respelled(record):
    document = record["document"].upper().replace(" ", "\n ").replace(".", " .")
    return record | {"document": f"“{document}” —\n", "summary": "Done."}


def story(number):
    row = tiny.news_rows()[number]
    return {"id": number, "document": row.document, "summary": row.summary}


def updated(record):
    """Another document, with the same long summary."""
    summary = record["summary"].lower().replace(",", "").rstrip(".")
    return record | {"document": record["document"] + " (Updated)", "summary": summary}


def evaluated(command, model, dataset, *more, **how):
    words = "evaluate", "--model", model, "--dataset", dataset, "--min-len", 12, "--max-len", 12
    return command(*words, *more, **how)


def metrics_of(result):
    return json.loads((tiny.folder_of(result) / "metrics.json").read_bytes())


def test_rows_that_are_held_out_leave_training(command, train_flags):
    for folder, copies in {"clean": [], "leaky": [10, 13, 14]}.items():
        leaked = [respelled(tiny.record(row)) for row in copies]
        write(f"{folder}/train.jsonl", [*map(tiny.record, range(10)), *leaked])
        write(f"{folder}/validation.jsonl", map(tiny.record, range(10, 13)))
        write(f"{folder}/test.jsonl", map(tiny.record, range(13, 18)))
    clean, leaky = (command(*train_flags, "--dataset", name) for name in ("clean", "leaky"))
    assert "3 of 13 training rows share a document" in leaky.err and "(5 rows)" in leaky.out
    logs = [(tiny.folder_of(x) / "log.jsonl").read_bytes() for x in (clean, leaky)]
    assert logs[0] == logs[1]


def test_in_the_library_too(hf_folders):
    def log(pairs):
        return rteafor.finetune(rteafor.load(hf_folders["bart"]), pairs, validation=held_out)

    held_out = tiny.pairs(2)
    assert log(tiny.pairs(8)) == log(tiny.pairs(8)[2:])
    with pytest.raises(rteafor.UserError, match="Every training row shares"):
        log(held_out)


@pytest.mark.parametrize("kind", ["respelled", "reworded"])
def test_our_own_hold_out_keeps_a_story_together(command, train_flags, kind):
    stories = [{"document": x.document, "summary": x.summary} for x in tiny.news_rows()[:50]]
    copies = [
        respelled(x) | {"summary": "Done."}
        if kind == "respelled"
        else x | {"document": f"{n} " * 50}
        for n, x in enumerate(stories)
    ]
    rows = [row | {"id": n % 50} for n, row in enumerate(stories + copies)]
    result = command(*train_flags, "--dataset", write("all.jsonl", rows))
    ids = [line["id"] for line in tiny.read_jsonl(tiny.folder_of(result) / "predictions.jsonl")]
    assert len(ids) == 10 and len(set(ids)) == 5 and "leave training" not in result.err


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=12))
def test_groups_are_what_shared_keys_join(rows):
    joined = [{n} for n in range(len(rows))]
    for _ in rows:
        for n, (a, b) in enumerate(rows):
            joined[n].update(
                *(joined[m] for m, (c, d) in enumerate(rows) if 0 < a == c or 0 < b == d)
            )
    keys = [[(column, key) for column, key in enumerate(row) if key] for row in rows]
    assert groups(keys) == list(map(min, joined))


def test_what_a_model_has_learned_travels_with_it(command, train_flags):
    command(*train_flags, "--lr", 0.02, "--out", "run")  # it learns rows 0 to 9
    summarizer = rteafor.load("run")
    summarizer.save("saved")
    command("run", "exported", "--to-hf", main=convert_weights.main)
    command("exported", "converted", main=convert_weights.main)
    rteafor.finetune(summarizer, tiny.pairs(21)[20:], steps=1, lr=0)
    summarizer.save("further")

    write("new.jsonl", map(tiny.record, range(21, 24)))
    write(
        "mixed.jsonl",
        [*map(respelled, map(tiny.record, [0, 1])), *tiny.read_jsonl(Path("new.jsonl"))],
    )
    expected = metrics_of(evaluated(command, "run", "new.jsonl"))
    for model in "run", "saved", "exported", "converted", "further":
        result = evaluated(command, model, "mixed.jsonl")
        assert "learned 2 of 5 rows" in result.err and "(3 rows)" in result.out
        assert metrics_of(result) == expected | {"rows": 3, "learned_rows_left_out": 2}
    assert len(tiny.read_jsonl(tiny.folder_of(result) / "predictions.jsonl")) == 5
    assert json.loads(command("score", tiny.folder_of(result), "--json").out) == expected

    write("last.jsonl", [tiny.record(20)])
    for split in "train", "validation", "test":
        write(f"mixed/{split}.jsonl", tiny.read_jsonl(Path("mixed.jsonl")))
    assert "--split train" in evaluated(command, "further", "last.jsonl", fails=True).message
    asked = metrics_of(evaluated(command, "run", "mixed", "--split", "train"))
    assert (asked["rows"], asked["learned_rows_scored"]) == (5, 2)


def test_a_run_is_not_scored_on_what_its_starting_model_learned(command, train_flags):
    command(*train_flags, "--out", "first")
    for split, rows in {"train": [20, 21], "validation": [0, 22], "test": [1, 23, 24]}.items():
        write(f"more/{split}.jsonl", map(tiny.record, rows))
    result = command(*train_flags, "--model", "first", "--dataset", "more")
    assert "learned 1 of 2 validation rows" in result.err and "(2 rows)" in result.out


@pytest.mark.parametrize("copy", [respelled, updated])
@pytest.mark.parametrize("split", ["validation", "test"])
def test_one_rule_cleans_given_splits_and_leaves_out_learned_rows(
    command, train_flags, copy, split
):
    splits = {"train": range(10), "validation": [10], "test": [11]}
    for name, numbers in splits.items():
        copies = [copy(story(0)), copy(story(1))] if name == split else []
        write(f"data/{name}.jsonl", [*map(story, numbers), *copies])
    assert "2 of 10 training rows" in command(*train_flags, "--dataset=data", "--out=run").err

    write("again.jsonl", [copy(story(number)) for number in range(5)])
    metrics = metrics_of(evaluated(command, "run", "again.jsonl"))
    assert (metrics["rows"], metrics["learned_rows_left_out"]) == (2, 3)


def test_any_of_a_held_out_rows_references_counts():
    rows = tiny.news_rows()[:3]
    held_out = [Row("", "Another text.", ("Another summary.", rows[0].summary))]
    assert leakage.without_held_out(rows, held_out, leakage.Stories(rows))[0] == rows[1:]


def test_the_library_does_not_validate_on_a_summary_that_it_has_learned(hf_folders):
    summarizer = rteafor.load(hf_folders["bart"])
    rteafor.finetune(summarizer, [story(0)], steps=1)
    with pytest.raises(rteafor.UserError, match="learned every validation row"):
        rteafor.finetune(summarizer, [story(1)], validation=[updated(story(0))], steps=1)


SIGNS = st.text(string.punctuation + string.whitespace + "“”‘’«»—–…\u00a0\u200b。", max_size=3)
WORDS = st.text("abcéжß雨12", min_size=1, max_size=5)


@given(st.lists(st.tuples(WORDS, SIGNS, SIGNS), min_size=1), WORDS)
def test_only_letters_and_digits_tell_documents_apart(parts, extra):
    one = "".join(word + sign for word, sign, _ in parts)
    other = "".join(sign + word.upper() for word, _, sign in parts)
    assert leakage.document_hash(one) == leakage.document_hash(other)
    assert leakage.document_hash(one) != leakage.document_hash(one + extra)


def test_short_summaries_and_texts_of_signs_join_nothing():
    pairs = [("One mill shut.", "The mill has shut today."), ("+++", "a"), ("---", "b")]
    held_out = [("Two mills shut.", pairs[0][1]), ("***", "c")]
    assert leakage.training_data(pairs, held_out).pairs == pairs


def test_each_training_row_is_hashed_once_and_each_validation_row_tokenized_once(
    command, train_flags, monkeypatch
):
    hashed, tokenized = [], []
    normalize, example = leakage.letters_and_digits, rteafor.data.Batcher.examples
    monkeypatch.setattr(leakage, "letters_and_digits", lambda x: hashed.append(x) or normalize(x))
    monkeypatch.setattr(
        rteafor.data.Batcher, "examples", lambda s, x: tokenized.extend(x) or example(s, x)
    )
    command(*train_flags, "--save-every", 2)
    assert hashed.count(tiny.pairs(1)[0][0]) == 1
    assert tokenized.count(tiny.pairs(11)[10]) == 1


STOCK = "No evidence of acute cardiopulmonary process."


def report(number):
    return story(number) | ({"summary": STOCK} if number % 5 < 2 else {})


def test_a_stock_phrase_is_no_story(command, stopped, train_flags):
    flags = *train_flags, "--dataset", write("all.jsonl", map(report, range(100))), "--out=run"
    stopped(1, *flags)
    result = command(*flags)
    references = [line["reference"] for line in tiny.read_jsonl(Path("run/predictions.jsonl"))]
    assert "(10 rows)" in result.out and 0 < references.count(STOCK) < 10
    assert (
        len(leakage.unpacked(json.loads(Path("run/run.json").read_bytes())["rows"]["train"])) == 80
    )
    assert (
        "(3 rows)"
        in evaluated(command, "run", write("new.jsonl", map(report, [100, 101, 102]))).out
    )


@pytest.mark.parametrize(("stories", "copies"), [(40, 6), (3, 20), (10, 30)])
def test_the_retellings_of_a_story_stay_together(stories, copies):
    rows = [
        Row("", f"Telling {copy} of {number}.", (story(number)["summary"],))
        for number in range(stories)
        for copy in range(copies)
    ]
    splits, learned = leakage.choose_rows({"train": rows}, None)
    trained = {row.summary for row in splits["train"]}
    assert trained.isdisjoint(row.summary for row in splits["validation"] + splits["test"])

    retold = [Row("", f"New {n}", (max(trained, key=len),)) for n in range(30)]
    assert leakage.unlearned(retold, learned) == []


def test_copies_of_a_document_count_once_toward_a_stock_phrase():
    pairs = [(f"Report {1 + number % 3}", STOCK) for number in range(30)]
    data = leakage.training_data([*pairs, ("Other", "Fine")], [("Report 0", STOCK)])
    assert data.pairs == [("Other", "Fine")]


def test_a_second_models_marks_replace_the_first_ones(command, hf_folders):
    file = write("marked.jsonl", [story(n) | {"learned_by_model": True} for n in range(3)])
    command("summarize", "--model", hf_folders["bart"], file, "--max-len=5", "--output=out.csv")
    assert "3 rows" in command("score", "out.csv").out


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx"])
def test_summarize_and_score_leave_out_the_rows_that_evaluate_does(command, train_flags, name):
    command(*train_flags, "--dataset", write("all.jsonl", map(story, range(20))), "--out=run")
    file = write("more.jsonl", [*map(story, range(24)), *map(updated, map(story, range(5)))])
    expected = metrics_of(evaluated(command, "run", file))
    command("summarize", "--model=run", file, "--min-len=12", "--max-len=12", "--output", name)
    result = command("score", name, "--json")
    assert json.loads(result.out).items() <= expected.items()
    assert f"{expected['learned_rows_left_out']} of 29 rows are not scored" in result.err
