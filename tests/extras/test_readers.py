"""One file of pairs, in every form that people save it."""

import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.worksheet._read_only import ReadOnlyWorksheet

from rteafor import UserError
from rteafor.extras.tables import readers, text
from rteafor.extras.tables.columns import Columns

CLEAN = [("007", "Rain, then sun; all day.", "null"), ("1.50", "NA", "2020-01-01")]


def read(path, encoding="utf-8-sig", source="", target="", **more):
    rows = readers.read(path, Columns(source, target, encoding=encoding, **more))
    return [(row.id, row.document, "".join(row.summaries)) for row in rows]


def table(rows, header=("id", "document", "summary"), **dialect):
    written = io.StringIO()
    csv.writer(written, **dialect).writerows([header, *rows])
    return written.getvalue()


def write(path, rows):
    records = [dict(zip(("id", "document", "summary"), row, strict=True)) for row in rows]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return path
    contents = {
        ".jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records),
        ".json": json.dumps(records, indent=1),
        ".csv": table(rows),
        ".tsv": table(rows, delimiter="\t"),
    }
    path.write_bytes(contents[path.suffix].encode())
    return path


@pytest.fixture
def file(tmp_path):
    def make(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return make


SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet"]
any_text = st.text() | st.text(alphabet='a ",;\t\r\n\\\u2028\ufeff\0')


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(st.lists(st.tuples(any_text, any_text), min_size=1, max_size=4))
def test_any_text_reads_back_unchanged(tmp_path_factory, suffix, pairs):
    rows = [(f"{number:03}", *pair) for number, pair in enumerate(pairs)]
    path = write(tmp_path_factory.getbasetemp() / f"any{suffix}", rows)
    try:
        assert read(path, source="document") == rows
    except UserError as refusal:  # only if a script's TSV with other rows has the very same bytes
        assert suffix == ".tsv" and "one row or several" in str(refusal)
        lines = path.read_bytes().decode().split("\n")
        assert all(line.count("\t") == 2 for line in lines if line.strip())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_looks_like_something_else_stays_text(tmp_path, suffix):
    rows = [*CLEAN, ("None", "a\rb\r\nc", "long " * 40_000)]
    assert read(write(tmp_path / f"pairs [1]{suffix}", rows), source="document") == rows


def test_json_numbers_keep_their_spelling(file):
    path = file("a.jsonl", '{"id": 1.50, "document": 12345678901234567890123, "summary": NaN}')
    assert read(path) == [("1.50", "12345678901234567890123", "")]


RECORDS = [{"id": id, "document": document, "summary": summary} for id, document, summary in CLEAN]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
FORMS = {
    "semicolons.csv": table(CLEAN, delimiter=";"),
    "tabs.csv": table(CLEAN, delimiter="\t"),
    "commas.tsv": table(CLEAN),
    "quoted.tsv": table(CLEAN, delimiter="\t", quoting=csv.QUOTE_ALL),
    "mark.csv": "\ufeff" + table(CLEAN),
    "line-feeds.csv": table(CLEAN, lineterminator="\n"),
    "returns.csv": table(CLEAN, lineterminator="\r"),
    "empty-rows.csv": "\r\n,,\r\n" + table([[], CLEAN[0], ["", "", ""], CLEAN[1], [" "]]),
    "declared.csv": "sep=;\r\n" + table(CLEAN, delimiter=";"),
    "title.csv": "Summary\r\nExported pairs, March,,\r\n\r\n" + table(CLEAN),
    "wide-title.csv": "Pairs, exported, March\r\n" + table(CLEAN),
    "metadata.csv": "Source,Reuters\r\nText,checked\r\n" + table(CLEAN),
    "title.tsv": "Text and summary\n" + table(CLEAN, delimiter="\t"),
    "spaced.csv": 'id, text, summary\n007, "Rain, then sun; all day.", null\n1.50, NA, 2020-01-01',
    "spare-columns.csv": table(CLEAN, lineterminator=",,\r\n"),
    "NAMES.CSV": table(CLEAN, header=("ID", " Article ", "HIGHLIGHTS")),
    "order.csv": table([(s, "x", d, i) for i, d, s in CLEAN], ("target", "url", "dialogue", "id")),
    "windows.jsonl": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "list.jsonl": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_rows(file, name):
    assert read(file(name, FORMS[name])) == CLEAN


@pytest.mark.parametrize("name", ["title.csv", "quoted.tsv", "windows.jsonl", "wrapped.json"])
def test_any_of_them_compressed(file, name):
    assert read(file(f"{name}.GZ", gzip.compress(FORMS[name].encode()))) == CLEAN


def test_a_workbook(tmp_path):
    header, path = ["ID", "Text", "Summary"], tmp_path / "a.xlsx"
    titled = [["Summary"], [], [None, *header, None], [None, *CLEAN[0]], [], [None, *CLEAN[1]]]
    assert read(tiny.write_xlsx(path, [["Notes"], ["none"]], [], titled)) == CLEAN
    assert read(tiny.write_xlsx(path, [header, [7, "a_x000D_b"]])) == [("7", "a\rb", "")]
    with pytest.raises(UserError, match="Keep one sheet"):
        read(tiny.write_xlsx(path, titled, titled))
    with pytest.raises(UserError, match="columns are 'story', 'gist'"):
        read(tiny.write_xlsx(path, [["story", "gist"], ["a", "b"]]))


@pytest.mark.parametrize(
    ("fields", "columns", "references"),
    [
        ({"summary1": "a", "Summary 2": "b", "topic1": "x"}, {}, ["a", "b"]),
        ({"summary10": "c", "summary2": "b", "summary1": "a"}, {}, ["a", "b", "c"]),
        ({"summary1": "", "summary2": "b"}, {}, ["b"]),
        ({"summary": "a", "summary2": "b"}, {}, ["a"]),
        ({"gist_1": "a", "gist_2": "b"}, {"target_column": "gist"}, ["a", "b"]),
        ({"summary1": "a", "summary2": "b"}, {"target_column": "summary2"}, ["b"]),
        ({"summary": "a"}, {"target_column": "summary1"}, ["a"]),
        ({"summary": "a"}, {"target_column": "summary1,summary2"}, ["a"]),
        ({"one": "a", "two": "b", "summary": "x"}, {"target_column": "one,two"}, ["a", "b"]),
        ({"summary": ["a.", "b."]}, {"summary_list": "sentences"}, ["a. b."]),
        ({"summary": ["a.", "b."]}, {"summary_list": "alternatives"}, ["a.", "b."]),
        ({"summary": []}, {"summary_list": "alternatives"}, []),
        ({"summary": ["a."]}, {}, ["a."]),
    ],
)
def test_several_references_and_lists(file, fields, columns, references):
    path = file("a.jsonl", json.dumps({"text": ["Rain fell.", "Roads shut."], **fields}))
    path.write_text(2 * (path.read_text() + "\n"))
    row, _ = readers.read(path, Columns(**columns))
    assert (row.document, row.references) == ("Rain fell. Roads shut.", references)
    assert [row.summary] == (references or [""])[:1]


def test_one_misspelled_column_of_several_is_not_passed_over(file):
    with pytest.raises(UserError, match="no summary column"):
        read(file("a.csv", "text,one,two\na,b,c\n"), target="one,too")


def test_a_scripts_tsv_keeps_its_stray_quotes_and_its_rows(file):
    path = file("a.tsv", 'text\tsummary\n"Go," she said\t5" nail\n"open\tb\nc\t"quoted"\n')
    rows = [('"Go," she said', '5" nail'), ('"open', "b"), ("c", '"quoted"')]
    assert [row[1:] for row in read(path)] == rows


def test_line_aligned_files(file):
    source = file("train.source", "a\u2028b\rc\r\nd\n\n")
    assert read(source)[:2] == [("1", "a\u2028b\rc", ""), ("2", "d", "")]
    file("train.target", "x\ny")
    assert read(source) == [("1", "a\u2028b\rc", "x"), ("2", "d", "y")]
    file("train.target", "x\n\nz")
    assert read(file("train.source", "a\n\nc\n"))[2] == ("3", "c", "z")
    file("train.source", "a\nb\n")
    file("train.target", "x\n")
    with pytest.raises(UserError, match="train.source has 2 rows"):
        read(source)


def test_columns_can_be_named(file):
    path = file("a.csv", "text,Full Story,In Brief\nx,y,z\n")
    assert read(path, source="full_story", target="In Brief") == [("1", "y", "z")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_named_not_guessed(file, encoding):
    path = file("a.csv", "text,summary\ncafé,£5\n".encode(encoding))
    assert read(path, encoding) == [("1", "café", "£5")]
    with pytest.raises(UserError, match="--encoding"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,summary\n"a\nb",c\nd,e,f\n', "a.csv, line 4: 3 fields"),
        ("a.csv", "text,summary\na\n", "a.csv, line 2: 1 fields"),
        ("a.csv", 'text,summary\na,b\n"c,d\ne,f\n', "a.csv, line 3: a quote opens"),
        ("a.tsv", 'text\tsummary\na\t"b\nc\td"\n', "line 2: .* one row or several"),
        ("a.tsv", 'text\tsummary\n"Go," he said\tb\nc\td\te\n', "line 3: 3 fields"),
        ("a.csv", "story,gist\na,b\n", "columns are 'story', 'gist'.* --source-column"),
        ("a.csv", "text,article,summary\na,b,c\n", "text or article could be the document"),
        ("a.csv", "text,summary,summary\na,b,c\n", "summary or summary could be the summary"),
        ("a.csv", "text,summary\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", LINES + '{"text": "a', "a.jsonl, line 3, is not valid JSON"),
        ("a.jsonl", LINES + "[1]", "a.jsonl, line 3 is not an object"),
        ("a.json", '{"document": ["a b", "c d"], "summary": ["a", "c"]}', "one object of lists"),
        ("a.jsonl", '{"document": ["a b", "c d"]}', "one object of lists"),
        ("a.csv", "story,type,kind\nSun shines,article,summary\na,b,c\n", "columns are 'story'"),
        ("a.csv", "source,story,summary\nThe Post,A mill shut.,Mill shuts\n", "'source'.* shorter"),
        ("a.jsonl", '{"text": [["a"]]}', "line 1: 'text' is a list"),
        ("a.jsonl", '{"text": "a", "summary": ["b", "c"]}', "--summary-list sentences"),
        ("a.csv", "text,summary1,target2\na,b,c\n", "target2 or summary1 could be the summary"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep.json"),
        ("a.csv.gz", "text,summary\na,b\n", "not whole gzip"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "not whole gzip"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.json", '[\n{"text": }]', "a.json, line 2, is not valid JSON"),
        ("a.parquet", "PAR1", "damaged.* Write it again"),
        ("a.xlsx", "PK", "damaged.* Save it again"),
        ("a.ods", "PK", "Use .jsonl"),
    ],
)
def test_a_faulty_file_is_refused_by_name_and_line(file, name, content, message):
    with pytest.raises(UserError, match=message):
        read(file(name, content))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(text, "MAX_CHARACTERS", 1000)
    path = write(tmp_path / f"a{suffix}", [("1", "word\n" * 201, "b")])
    with pytest.raises(UserError, match="over the limit of 1,000 characters"):
        read(path)
    with pytest.raises(UserError, match="over the limit"):
        text.read_document(str(write(tmp_path / "a.csv", [("1", "a" * 1000, "b")])), "utf-8")


@pytest.mark.parametrize("title", ["", "My pairs\n", "Pairs, exported, March\n\n"])
@pytest.mark.parametrize(
    "rows",
    [
        [("Rain", "news", "a"), ("Sun shines", "article", "summary"), ("Snow", "news", "b")],
        [("A table:\nInput,Output\n1,2", "x", "y"), ("Input;Output\nInput|Output\n", "x", "y")],
    ],
)
def test_a_row_of_data_is_never_taken_for_the_header(file, tmp_path, title, rows):
    header = "text", "type", "kind"
    above = [line.split(",") if line else [] for line in title.splitlines()]
    book = tiny.write_xlsx(tmp_path / "a.xlsx", [*above, header, *rows])
    for path in file("a.csv", title + table(rows, header)), book:
        assert [document for _, document, _ in read(path)] == [row[0] for row in rows]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_in_one_column_a_quoted_nothing_is_a_row_and_an_empty_line_is_not(file, name):
    path = file(name, 'My documents\ntext\na; b\n""\n\nc; d\n')
    assert [document for _, document, _ in read(path)] == ["a; b", "", "c; d"]


@pytest.mark.parametrize("dataset", [".", "train.txt"])
def test_json_lines_in_a_txt_file(command, train_flags, dataset):
    tiny.write_jsonl(Path("train.txt"), list(map(tiny.record, range(30))))
    assert "rename it to .jsonl" in command(*train_flags, "--dataset", dataset, fails=True).message


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 557709915\n"


def test_a_pointer_in_place_of_the_data(command, train_flags):
    Path("pairs.parquet").write_text(POINTER)
    assert "git lfs pull" in command(*train_flags, "--dataset=pairs.parquet", fails=True).message


@pytest.mark.parametrize("sheet", [0, 1])
@pytest.mark.parametrize("cell", ["XFD1000", "H1048576"])
def test_a_format_in_a_far_cell_makes_no_cells(tmp_path, monkeypatch, sheet, cell):
    book, made = openpyxl.Workbook(), []
    book.create_sheet()
    for row in ["text", "summary"], ["a b", "c"]:
        book.active.append(row)
    book.worksheets[sheet][cell].font = openpyxl.styles.Font(bold=True)
    book.save(tmp_path / "a.xlsx")

    cells = ReadOnlyWorksheet._get_row
    monkeypatch.setattr(
        ReadOnlyWorksheet, "_get_row", lambda *x, **y: made.append(cells(*x, **y)) or made[-1]
    )
    assert readers.read(tmp_path / "a.xlsx", Columns()) == [("1", "a b", ("c",), 1)]
    assert 4 <= sum(map(len, made)) < 20_000  # one row to the last column, and no more


@pytest.mark.parametrize("name", ["a.json.gz", "a.jsonl.gz", "a.csv.gz"])
def test_a_file_that_unpacks_a_thousandfold_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b" " * 10_000_000) * 260)
    with pytest.raises(UserError, match="over 100 times its size"):
        readers.read(tmp_path / name, Columns())
