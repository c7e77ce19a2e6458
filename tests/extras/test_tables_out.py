"""summarize: a table in, a table out."""

import csv
import datetime
import json
import sys
from pathlib import Path

import openpyxl
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

import rteafor
from rteafor.extras.tables import readers, tables_out
from rteafor.extras.tables.columns import Columns

ROWS = [
    {"No": "007", "Story": "The mill\nin York.", "note": "=1+1", "summary": "a", "target": "b"},
    {"No": "-5", "Story": "", "note": "@home", "summary": "", "target": ""},
    {"No": "1.50", "Story": 'A "storm", café.', "note": "NA", "summary": "", "target": ""},
]


@pytest.fixture
def summarize(command, hf_folders):
    flags = "--model", hf_folders["bart"], "--min-len=9", "--max-len=9", "--precision=fp32"
    return lambda *words, **how: command("summarize", *flags, *words, **how)


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "new.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    return "new.csv", "--source-column", "story"


def read(path):
    columns = Columns("story", reads_summaries=False)
    return [record for _, record in readers.records(Path(path), columns)]


def test_a_table_gives_a_summary_a_row(summarize, table):
    result = summarize(*table)
    assert [bool(line) for line in result.out.splitlines()] == [True, False, True]
    assert "--max-len=9" in result.err
    assert "--source-column" in summarize("new.csv", fails=True).message


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "new/OUT.XLSX"])
def test_the_users_own_rows_come_back_with_a_prediction(summarize, table, hf_folders, name):
    summarize(*table, "--output", name)
    options = {"min_len": 9, "max_len": 9, "precision": "fp32"}
    summaries = rteafor.load(hf_folders["bart"]).summarize([x["Story"] for x in ROWS], **options)
    expected = [row | {"prediction": one} for row, one in zip(ROWS, summaries, strict=True)]
    if name == "out.csv":
        assert ",'=1+1," in Path(name).read_text("utf-8") and ",'@home," in Path(name).read_text(
            "utf-8"
        )
    assert read(name) == expected and list(read(name)[0]) == list(expected[0])


def test_numbers_dates_and_repeated_columns_stay_what_they_were(summarize, tmp_path):
    line = {"id": 7, "text": ["The mill.", "It shut."], "more": {"score": [0.5, None, True]}}
    summarize(tiny.write_jsonl(tmp_path / "a.jsonl", [line]), "--output", "b.jsonl")
    assert json.loads(Path("b.jsonl").read_bytes()) | {"prediction": ""} == line | {
        "prediction": ""
    }

    cells = ["The mill", 7, datetime.datetime(2020, 1, 2), "x", "y"]
    tiny.write_xlsx(tmp_path / "a.xlsx", [["text", "n", "day", "note", "note"], cells])
    summarize("a.xlsx", "--output", "b.xlsx")
    assert list(list(openpyxl.load_workbook("b.xlsx").active.values)[1][:5]) == cells


@settings(max_examples=30)
@given(st.text(min_size=1) | st.text("=+_x0A\r\n\0 #N/", min_size=1) | st.just("_x0041_"))
def test_any_text_is_text_in_a_workbook(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.xlsx"
    tables_out.write(path, [{"story": "a", "note": text}], [text])
    assert read(path) == [{"story": "a", "note": text, "prediction": text}]
    assert openpyxl.load_workbook(path).active["C2"].data_type == "s"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("new.csv --output ./new.csv", "never replaced"),
        ("new.csv --output long.jsonl", "never replaced"),
        ("new.csv --output out.txt", ".csv, .jsonl or .xlsx"),
        ("new.csv --output new.csv/out.csv", "Cannot write in"),
        ("done.jsonl --output out.csv", "prediction column already"),
        ("Done.csv --output out.csv", "already, 'Prediction '"),
        ("long.jsonl --output out.xlsx", "32,767"),
    ],
)
def test_an_output_that_will_not_do_is_refused_first(summarize, table, tmp_path, words, message):
    tiny.write_jsonl(tmp_path / "done.jsonl", [{"story": "a", "prediction": "b"}])
    tiny.write_jsonl(tmp_path / "long.jsonl", [{"story": "a" * 40_000}])
    (tmp_path / "Done.csv").write_text("story,Prediction \na,b\n")
    before = tiny.contents(tmp_path)
    result = summarize(*words.split(), *table[1:], fails=True)
    assert message in result.message and "Settings" not in result.err
    assert tiny.contents(tmp_path) == before


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx"])
def test_an_existing_file_is_refused_before_the_search_even_if_we_wrote_it(summarize, table, name):
    summarize(*table, "--output", name)
    before = Path(name).read_bytes()
    refused = summarize(*table, "--output", name, "--min-len=4", "--max-len=4", fails=True)
    assert "never replaced" in refused.message and "Settings" not in refused.err
    assert Path(name).read_bytes() == before


@given(st.text("'=+-@ 1a.", max_size=6))
def test_our_apostrophe_is_taken_off_again(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    tables_out.write(path, [{"story": "a", "note": text}], [text])
    assert read(path) == [{"story": "a", "note": text, "prediction": text}]


def test_csv_and_json_lines_of_the_same_summaries_score_alike(command):
    rows = [
        {"id": f"-x{n}", "text": f"= The mill {n} shut.", "summary": "- Mill"} for n in range(3)
    ]
    for name in "a.csv", "a.jsonl":
        tables_out.write(Path(name), rows, ["- Mill shuts"] * 3)
    found = json.loads(command("score", "a.csv", "--against", "a.jsonl", "--json").out)
    assert found["rouge1"]["difference"] == 0


FULL_DISK = """
import resource, signal, sys
import rteafor
from rteafor.extras.tables import tables_out

def write(*arguments, write=tables_out.write):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
    write(*arguments)

tables_out.write = write
rteafor.main(sys.argv[2:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot limit the size of files")
@pytest.mark.parametrize(("rows", "room"), [(1, 3000), (300, 100)])  # for the sheet, or for neither
def test_a_full_disk_gives_a_short_error(script, hf_folders, tmp_path, rows, room):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "The mill"}] * rows)
    words = "summarize", "a.jsonl", "--model", hf_folders["bart"], "--max-len=3", "--output=a.xlsx"
    process = script("-c", FULL_DISK, room, *words)
    err = process.communicate()[1]
    assert process.returncode == 1 and "Traceback" not in err, err
    assert "free space" in err.splitlines()[-1] and not (tmp_path / "a.xlsx").exists()


def test_a_number_is_written_as_it_was_spelled(summarize):
    line = '{"text": "The mill", "sum": 12345678901234567.89, "more": [1.50, {"e": 1E400}]'
    Path("a.jsonl").write_text(line + "}")
    summarize("a.jsonl", "--output", "b.jsonl")
    assert Path("b.jsonl").read_text().startswith(line + ', "prediction": ')


@pytest.mark.parametrize("output", ["in.csv", "sub/../in.csv", "a/b/../../in.csv"])
def test_no_spelling_of_the_input_is_written_over(summarize_note, output):
    assert "never replaced" in summarize_note(output, fails=True).message
    assert (
        list(tiny.contents(Path())) == ["in.csv"] and "prediction" not in Path("in.csv").read_text()
    )


def test_only_our_own_scratch_is_deleted(summarize_note):
    Path(".partial").mkdir()
    Path(".partial/thesis.tex").write_text("mine")
    summarize_note("out.csv")
    assert sorted(path.name for path in Path().iterdir()) == [".partial", "in.csv", "out.csv"]
    assert Path(".partial/thesis.tex").read_text() == "mine"


def test_a_cell_is_written_whole_or_refused(summarize_note):
    assert "Write .jsonl" in summarize_note("out.xlsx", "ab\r\n" * 7000, fails=True).message
    assert not Path("out.xlsx").exists()
    summarize_note("out.xlsx", "ab\r\n" * 3000)
    assert unescape(openpyxl.load_workbook("out.xlsx").active["B2"].value) == "ab\r\n" * 3000


@pytest.fixture
def summarize_note(command, hf_folders):
    def run(output, note="", **expected):
        with Path("in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text", "note"], ["The mill", note]])
        flags = "--model", hf_folders["bart"], "--max-len", 5, "--output", output
        return command("summarize", "in.csv", *flags, **expected)

    return run
