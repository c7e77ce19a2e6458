"""Which column is which, whether a cell is a text, and which rows belong together."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import rteafor
from rteafor import UserError
from rteafor.extras.tables import readers
from rteafor.extras.tables.columns import Columns
from rteafor.support.text_checks import check_is_text

ROWS = [tiny.record(number) for number in range(30)]


def write_csv(name, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return name


@pytest.mark.parametrize(
    "labels", [[0, 1], [0.25, 1.5, -3], range(30), ["yes", "no"], ["Sci/Tech", "World", "Sports"]]
)
def test_a_guessed_column_of_labels_is_refused(command, train_flags, labels):
    rows = [
        {"text": row["document"], "title": row["summary"], "target": labels[n % len(labels)]}
        for n, row in enumerate(ROWS)
    ]
    flags = *train_flags, "--dataset", write_csv("a.csv", rows)
    message = command(*flags, fails=True).message
    assert "'target' holds numbers or labels" in message and "'title'" in message
    assert len(readers.read(Path("a.csv"), Columns(target_column="target"))) == 30


def test_guessed_columns_are_printed_with_a_sample_before_training(command, train_flags):
    rows = [{"Body": row["document"], "TLDR": row["summary"]} for row in ROWS]
    before, _, _ = command(*train_flags, "--dataset", write_csv("a.csv", rows)).err.partition(
        "Settings"
    )
    assert f"documents are 'Body', such as '{ROWS[0]['document'][:20]}" in before
    assert f"summaries are 'TLDR', such as '{ROWS[0]['summary']}'" in before


@pytest.mark.parametrize("filled", [0, 10])
def test_instructions_with_an_empty_input(command, train_flags, filled):
    rows = [
        {
            "instruction": x["document"],
            "input": x["document"] * (n < filled),
            "output": x["summary"],
        }
        for n, x in enumerate(ROWS)
    ]
    flags = *train_flags, "--dataset", write_csv("a.csv", rows)
    message = command(*flags, fails=True).message
    assert f"'input' is empty in {30 - filled} rows" in message and "--source-column" in message


@pytest.mark.parametrize("names", [("prediction", "Prediction"), ("id", "ID"), ("id", "id")])
def test_two_columns_of_one_name_are_refused(command, names):
    rest = "prediction" if "id" in names else "id"
    Path("a.csv").write_text(f"{','.join(names)},{rest},summary\na,b,c,d\n")
    assert "could each be the" in command("score", "a.csv", fails=True).message


def test_a_users_own_references_column_is_not_taken_for_ours(command):
    row = {"summary": "Mill shuts", "references": ["Smith 1999"], "prediction": "Mill shuts"}
    tiny.write_jsonl(Path("a.jsonl"), [row | {"learned": True}])
    assert "--target-column" in command("score", "a.jsonl", fails=True).message
    out = command("score", "a.jsonl", "--target-column=summary", "--json").out
    assert json.loads(out)["rouge1"] == 100


def test_references_of_other_rows_are_refused(command, train_flags):
    command(*train_flags, "--min-len", 9, "--out", "run")
    expected = command("score", "run", "--json").out
    own, others = ROWS[13:18], ROWS[20:25]
    assert command("score", "run", write_csv("own.csv", own), "--json").out == expected
    message = command("score", "run", write_csv("others.csv", others), fails=True).message
    assert "the id '013' where others.csv has '020'" in message

    without_ids = [{"text": row["document"], "summary": row["summary"]} for row in own]
    assert command("score", "run", write_csv("b.csv", without_ids), "--json").out == expected
    shuffled = write_csv("c.csv", without_ids[::-1])
    assert "different documents in row 1" in command("score", "run", shuffled, fails=True).message


SENTENCES = ["Rain fell.", "It didn't stop."]
PRINTED = [
    str(SENTENCES),
    str(SENTENCES[:1]),
    str([SENTENCES]),
    str(tuple(SENTENCES)),
    str(np.array(SENTENCES)),
    json.dumps(SENTENCES),
    str([{"summary_text": "Rain fell."}]),
    str({"summary_text": "Rain fell."}),
    str(b"Rain fell."),
]


@pytest.mark.parametrize("cell", PRINTED)
def test_a_list_that_was_printed_into_a_cell_is_refused_wherever_it_enters(command, cell):
    Path("lines.txt").write_text(cell)
    Path("good.txt").write_text("Rain fell.")
    row = {"text": "Rain fell all day, and it did not stop at night.", "summary": "Rain"}
    for column in "text", "summary", "prediction":
        write_csv("a.csv", [row | {"prediction": "Rain", column: cell}])
        assert "printed as a string" in command("score", "a.csv", fails=True).message
    for words in ["lines.txt", "good.txt"], ["good.txt", "lines.txt", "--against=good.txt"]:
        assert "printed as a string" in command("score", *words, fails=True).message
    for call in (
        lambda: rteafor.rouge([cell], ["Rain"]),
        lambda: rteafor.rouge(["Rain"], [cell]),
        lambda: rteafor.untrained([("Rain fell.", cell)]),
    ):
        with pytest.raises(UserError, match="printed as a string"):
            call()


@given(st.lists(st.text(), min_size=1))
def test_any_printed_list_of_strings_is_refused(texts):
    for printed in str(texts), json.dumps(texts):
        with pytest.raises(UserError):
            check_is_text(printed, "it")


@pytest.mark.parametrize(
    "text",
    [
        "[Music] Rain fell. [Applause]",
        '["Rain"] fell, he said ["quietly"]',
        "('Rain') fell",
        "[1, 2]",
        '{"name": "Aarhus", "country": "Denmark"}',
        "b'day wishes",
        "[" * 100_000,
    ],
    ids=lambda text: text[:20],
)
def test_prose_with_brackets_stays_text(text):
    assert check_is_text(text, "it") == text


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"version": 1, "data": rows}])
@pytest.mark.parametrize("count", [1, 3])
def test_json_objects_by_their_ids(tmp_path, wrap, count):
    rows = {x["id"]: {"text": x["document"], "summary": x["summary"]} for x in ROWS[:count]}
    (tmp_path / "a.json").write_text(json.dumps(wrap(rows), indent=1))
    expected = [(x["id"], x["document"], (x["summary"],)) for x in ROWS[:count]]
    assert [row[:3] for row in readers.read(tmp_path / "a.json", Columns())] == expected


def test_pandas_columns_are_not_taken_for_rows(tmp_path):
    pd.DataFrame(ROWS).to_json(tmp_path / "a.json")
    with pytest.raises(UserError, match='orient="records"'):
        readers.read(tmp_path / "a.json", Columns())


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.pdf", "a PDF"), ("a.docx", ".docx"), ("a.pt", "torch.save"), ("pdf.csv", "a PDF")],
)
def test_a_file_that_is_no_text_is_named_for_what_it_is(
    command, train_flags, hf_folders, name, cause, encoding
):
    for pdf in "a.pdf", "pdf.csv":
        Path(pdf).write_bytes(b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n")
    with zipfile.ZipFile("a.docx", "w") as archive:
        archive.writestr("word/document.xml", "The mill")
    torch.save({}, "a.pt")
    summarize = "summarize", "--model", hf_folders["bart"], name
    for words in summarize, (*train_flags, "--dataset", name), ("score", name, name):
        message = command(*words, "--encoding", encoding, fails=True).message
        assert cause in message and "--encoding" not in message


@pytest.mark.parametrize("as_string", [json.dumps, lambda value: value])
@pytest.mark.parametrize(
    "facts",
    [
        lambda n: [[f"Town {n}", "city", "Tirstrup"]],
        lambda n: [{"role": "user", "says": f"Hi {n}"}],
    ],
)
def test_a_named_column_of_json_is_taken_as_it_is(command, train_flags, facts, as_string):
    rows = [{"input": as_string(facts(n)), "summary": f"Town {n}"} for n in range(12)]
    flags = *train_flags, "--dataset", tiny.write_jsonl(Path("a.jsonl"), rows), "--steps", 1
    command(*flags, fails=True)
    assert "ROUGE-1" in command(*flags, "--source-column=input", "--model=tiny", "--out=run").out
    [first, *_] = readers.read(Path("a.jsonl"), Columns(source_column="input"))
    assert json.loads(first.document) == facts(0)
    assert len(rteafor.load("run").summarize([first.document])) == 1


def test_short_references_that_repeat_are_scored_in_our_own_layout(command):
    rows = [{"id": n, "prediction": "Mill", "reference": f"Mill {n % 40}"} for n in range(240)]
    tiny.write_jsonl(Path("predictions.jsonl"), rows)
    Path("p.txt").write_text("Mill\n" * 240)
    Path("r.txt").write_text("\n".join(row["reference"] for row in rows))
    for files in ["predictions.jsonl"], ["p.txt", "r.txt"]:
        assert "240 rows" in command("score", *files).out


def test_files_of_lines_that_hold_no_summaries_are_refused(command, hf_folders):
    documents = "".join(f"{row['document']}\n" for row in ROWS)
    for name in "test.source", "test.target":
        Path(name).write_text(documents)
    flags = "evaluate", "--dataset", ".", "--model", hf_folders["bart"], "--max-len=3"
    assert "copies of the documents" in command(*flags, fails=True).message
    assert "(30 rows)" in command(*flags, "--target-column=summary").out

    for name in "document", "summary":
        Path(f"{name}.txt").write_text("".join(f"-----:{x['id']}\n{x[name]}\n" for x in ROWS))
    refused = command("score", "document.txt", "summary.txt", fails=True)
    assert "labels, such as '-----:000'" in refused.message
