"""From --dataset to splits: folders, held-out rows, and stand-ins for the Hub's data sets."""

import json
import re
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
import tiny

from experiments import cli as experiments
from rteafor import UserError
from rteafor.extras import corpus
from rteafor.extras.tables.columns import Columns


def ids(dataset, wanted=corpus.SPLITS):
    splits = corpus.load_splits(str(dataset), Columns(), wanted)
    return {split: [int(row.id) for row in rows] for split, rows in splits.items()}


def write(path, numbers):
    return tiny.write_jsonl(path, map(tiny.record, numbers))


@pytest.mark.parametrize("name", ["validation", "val", "Valid", "DEV", "news_val"])
def test_names_for_the_validation_split(tmp_path, name):
    for stem, number in ("train", 1), (name, 2), ("test", 3), ("._train", 4), ("latest", 5):
        write(tmp_path / f"{stem}.jsonl", [number])
    assert ids(tmp_path) == {"train": [1], "validation": [2], "test": [3]}


@pytest.mark.parametrize(
    "suffixes", ["source target", "src tgt", "document summary", "txt.src txt.tgt"]
)
def test_line_pairs(tmp_path, suffixes):
    source, target = suffixes.split()
    for split, count in ("train", 3), ("val", 2), ("test", 1):
        (tmp_path / f"{split}.{source}").write_text("document\n" * count)
        (tmp_path / f"{split}.{target}").write_text("summary\n" * count)
    assert ids(tmp_path) == {"train": [1, 2, 3], "validation": [1, 2], "test": [1]}
    assert corpus.load_splits(str(tmp_path), Columns(), ["test"])["test"][0].summary == "summary"


def test_a_folder_from_save_to_disk(tmp_path, recwarn):
    rows = {"train": range(30), "validation": [30], "test": [31]}
    splits = {x: datasets.Dataset.from_list(list(map(tiny.record, rows[x]))) for x in rows}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert ids(tmp_path) == {split: list(numbers) for split, numbers in rows.items()}
    assert not any("Not read" in str(notice.message) for notice in recwarn)
    assert [len(found) for found in ids(tmp_path / "train").values()] == [24, 3, 3]


@pytest.fixture
def dialogues(tmp_path):
    """As such data sets are released: one summary to train on, and three to test against."""
    (tmp_path / "data").mkdir()
    write(tmp_path / "data/train.jsonl", range(12))
    tests = [
        {"dialogue": tiny.record(row)["document"]}
        | {f"summary{n}": tiny.record(row + n)["summary"] for n in (1, 2, 3)}
        for row in range(20, 24)
    ]
    return tiny.read_jsonl(tiny.write_jsonl(tmp_path / "data/test.jsonl", tests))


def test_a_test_split_with_three_references(command, train_flags, hf_folders, dialogues, tmp_path):
    flags = (
        *train_flags,
        "--dataset",
        "data",
        "--min-len",
        12,
        "--lr",
        0.02,
        "--model",
        hf_folders["pegasus"],
    )
    out = command(*flags, "--out", "run").out
    assert "mean of references" in out and "best reference" in out
    predictions = tiny.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [row["reference"] for row in predictions] == [row["summary1"] for row in dialogues]

    def scores(*files):
        return json.loads(command("score", *files, "--json").out)

    (tmp_path / "p").write_text("\n".join(" ".join(x["prediction"].split()) for x in predictions))
    for n in "123":
        (tmp_path / n).write_text("\n".join(row[f"summary{n}"] for row in dialogues))
    metrics = json.loads((tmp_path / "run/metrics.json").read_bytes())
    assert scores("run") == metrics == pytest.approx(scores("p", *"123"))
    assert metrics["rouge1"] == pytest.approx(sum(scores("p", n)["rouge1"] for n in "123") / 3)
    assert metrics["best_rouge1"] > metrics["rouge1"] > 0
    against = scores("p", *"123", "--against", "1")["rouge1"]["difference"]
    assert against == pytest.approx(metrics["rouge1"] - scores("1", *"123")["rouge1"])

    command(*flags, *(f"--target-column=summary{n}" for n in "123"), "--out", "typed")
    assert scores("typed") == metrics
    assert "best reference" in command("compare", *flags, "--seeds=1", main=experiments.main).out


def test_shards_are_joined_but_rival_files_are_refused(tmp_path):
    write(tmp_path / "test-00000-of-00002.jsonl", [1])
    with pytest.raises(UserError, match="one of 2 shards, but there are 1"):
        ids(tmp_path, ["test"])
    write(tmp_path / "test-00001-of-00002-9f3a.jsonl", [2])
    assert ids(tmp_path, ["test"]) == {"test": [1, 2]}
    with pytest.raises(UserError, match="has no train split"):
        ids(tmp_path)
    write(tmp_path / "test.jsonl", [3])
    with pytest.raises(UserError, match="for one split"):
        ids(tmp_path, ["test"])


def test_a_split_that_cannot_be_read_is_not_passed_over(tmp_path):
    write(tmp_path / "train.jsonl", range(30))
    (tmp_path / "test.ods").touch()
    with pytest.raises(UserError, match="test.ods is of no type that we read"):
        ids(tmp_path)


def test_no_file_is_left_out_in_silence(tmp_path, recwarn):
    for stem in "train", "eval":
        write(tmp_path / f"{stem}.jsonl", range(30))
    (tmp_path / "test").mkdir()
    ids(tmp_path)
    assert ": eval.jsonl, test." in str(recwarn[0].message)
    write(tmp_path / "train2.jsonl", range(30))
    with pytest.raises(UserError, match="train.jsonl and train2.jsonl for one split"):
        ids(tmp_path)


def test_a_guessed_column_that_is_shorter_than_the_summaries(command, train_flags, hf_folders):
    rows = [
        {"source": f"Paper {n}", "story": "a " * 9 * n, "summary": "Mills shut"} for n in range(9)
    ]
    flags = *train_flags, "--dataset", tiny.write_jsonl(Path("all.jsonl"), rows)
    for words in flags, ["summarize", "--model", hf_folders["bart"], "all.jsonl"]:
        message = command(*words, fails=True).message
        assert "'Paper 0'" in message and "'story'" in message and "--source-column" in message
    assert "ROUGE-1" in command(*flags, "--source-column", "source").out


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ("TrainingSet.csv", "it has TrainingSet.csv. Rename one of them to train"),
        ("train.source train.bpe.source", "train.bpe.source and train.source .* Move all but one"),
    ],
)
def test_the_remedy_names_what_is_on_the_disk(command, train_flags, files, remedy):
    for name in files.split():
        Path(name).touch()
    assert re.search(remedy, command(*train_flags, "--dataset", ".", fails=True).message)


def test_a_folder_named_like_a_preset(command, train_flags, tmp_path):
    (tmp_path / "demo").mkdir()
    write(tmp_path / "demo/train.jsonl", range(10))
    tiny.write_jsonl(tmp_path / "demo/test.jsonl", [{"text": "The mill", "gold": "A mill"}])
    result = command(*train_flags, "--dataset", "demo/")
    before_training = result.err.partition("Settings")[0]
    assert "among 'text', 'gold'" in before_training and "no ROUGE" in before_training
    assert "document:  The mill" in result.out


def test_missing_splits_are_held_out_whatever_the_order(tmp_path, recwarn):
    splits = ids(write(tmp_path / "all.jsonl", range(50)))
    assert [len(rows) for rows in splits.values()] == [40, 5, 5]
    assert sorted(sum(splits.values(), [])) == list(range(50))
    assert "no validation split, so 5 training rows are held out" in str(recwarn[0].message)
    again = ids(write(tmp_path / "all.jsonl", reversed(range(50))))
    assert {split: rows[::-1] for split, rows in again.items()} == splits


def test_copies_of_a_document_are_held_out_together(tmp_path):
    splits = ids(write(tmp_path / "all.jsonl", [*range(20), *range(20)]))
    assert sum(len(set(rows)) for rows in splits.values()) == 20


def test_evaluate_sees_the_rows_that_training_held_out_of_a_folder(tmp_path):
    path = write(tmp_path / "train.jsonl", range(30))
    assert ids(tmp_path, ["test"])["test"] == ids(tmp_path)["test"]
    assert ids(path, ["test"])["test"] == ids(tmp_path)["test"]


def test_too_few_rows_to_hold_out(tmp_path):
    with pytest.raises(UserError, match="too few"):
        ids(write(tmp_path / "all.jsonl", range(2)))


def test_training_reports_the_rows_that_it_skips(command, train_flags, tmp_path):
    empty = [{"document": " ", "summary": "a"}, {"document": "a"}]
    tiny.write_jsonl(tmp_path / "all.jsonl", [*map(tiny.record, range(10)), *empty])
    assert (
        "2 of 10 rows of `train` have an empty side"
        in command(*train_flags, "--dataset", "all.jsonl").err
    )


CNNDM_CARD = """---
configs:
- config_name: 1.0.0
  data_files: 3.0.0/test-*
- config_name: 3.0.0
  data_files:
  - {split: train, path: 3.0.0/train-*}
  - {split: validation, path: 3.0.0/validation-*}
  - {split: test, path: 3.0.0/test-*}
---
"""


@pytest.mark.parametrize(
    ("name", "folder", "columns"),
    [
        ("xsum", "EdinburghNLP/xsum/data", ["id", "document", "summary"]),
        ("cnndm", "abisee/cnn_dailymail/3.0.0", ["id", "article", "highlights"]),
        ("cnn_dailymail", "abisee/cnn_dailymail/3.0.0", ["id", "article", "highlights"]),
    ],
)
def test_the_papers_data_sets(command, train_flags, tmp_path, monkeypatch, name, folder, columns):
    """To `datasets`, a folder named like a Hub data set stands in for it."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / folder).mkdir(parents=True)
    if name != "xsum":
        (tmp_path / folder).with_name("README.md").write_text(CNNDM_CARD)
    for split, rows in ("train", range(6)), ("validation", [6]), ("test", [7, 8]):
        table = pyarrow.Table.from_pylist([tiny.record(row) for row in rows])
        path = tmp_path / folder / f"{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(table.rename_columns(columns), path)
    err = command(*train_flags, "--dataset", name, "--out", "run").err
    assert f"--beam-size={5 if name == 'xsum' else 3}" in err
    predictions = tiny.read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [(row["id"], row["reference"]) for row in predictions] == [
        (f"00{row}", tiny.record(row)["summary"]) for row in (7, 8)
    ]


def test_a_typed_split_cuts_one_file_as_training_does(command, train_flags, hf_folders):
    file = write(Path("all.jsonl"), range(40))
    command(*train_flags, "--dataset", file, "--out", "run")
    for name, model in {"tuned": "run", "start": hf_folders["bart"]}.items():
        flags = "evaluate", "--dataset", file, "--model", model, "--max-len", 5
        assert "(4 rows)" in command(*flags, "--split", "test", "--out", name).out
        assert "on 4 rows" in command("score", "run", "--against", name).out
    assert "(40 rows)" in command(*flags, "--out", "whole").out
    assert "whole: the whole file" in command("score", "whole").out
    assert "for `evaluate`" in command(*train_flags, "--split", "all", fails=True).message


@pytest.mark.parametrize("words", ["train", "evaluate --split test"])
def test_a_reference_that_is_too_long_is_named_by_its_row_in_the_file(command, train_flags, words):
    rows = [tiny.record(number) for number in range(100)]
    held_out = ids(tiny.write_jsonl(Path("all.jsonl"), rows))["test"][-1]
    rows[held_out]["summary"] = "word " * 3001
    tiny.write_jsonl(Path("all.jsonl"), rows)
    flags = "--dataset", "all.jsonl", "--model", train_flags[3]
    assert f"Row {held_out + 1} has" in command(*words.split(), *flags, fails=True).message
