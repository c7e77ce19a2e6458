"""summarize's own files: documents and tables in, and the user's table out again."""

import csv
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...support.atomic import staged
from ...support.messages import UserError, notice
from . import readers, text
from .columns import Columns

Record = dict[str, Any]
CELL_LIMIT = 32_767  # characters, in Excel
FORMULA = re.compile(r"(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?$)\s*[-+=@]")  # as a spreadsheet reads CSV
UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def read(names: list[str], columns: Columns) -> tuple[list[str], list[Record]]:
    """The documents, and the rows that they stand in. A plain file is one row: its name."""
    documents, records = [], []
    for path in map(Path, names):
        if readers.is_readable(path):
            table = list(readers.records(path, columns))
            documents += [row.document for row in readers.to_rows(path, table, columns)]
            records += [record for _, record in table]
        else:
            documents.append(text.read_document(str(path), columns.encoding))
            records.append({"file": str(path)})
    return documents, records


def is_earlier_output(path: Path) -> bool:
    with suppress(UserError, TypeError):
        records = readers.records(path, Columns(needs_documents=False, reads_summaries=False))
        return {tuple(record)[-1:] for _, record in records} == {("prediction",)}
    return False


def check_output(path: Path, records: list[Record]) -> None:
    """Before the summaries are made, not after."""
    if path.suffix.lower() not in (".csv", ".jsonl", ".xlsx") or path.is_dir():
        raise UserError(f"Cannot write {path}. Name a file that ends in .csv, .jsonl or .xlsx.")
    if path.exists() and path.stat().st_size and not is_earlier_output(path):
        raise UserError(f"{path} is no earlier output, so it is not replaced. Name another file.")
    if any("prediction" in record for record in records):
        raise UserError("The table has a prediction column already. Rename it.")
    if path.suffix.lower() == ".xlsx":
        for record in records:
            for value in *record, *record.values():
                as_cell(value)
    with staged(path.parent):
        pass


def dumped(value: Any) -> str:
    """As JSON, in which a number is spelled as it was read."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dumped(str(key))}: {dumped(value[key])}" for key in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dumped, value)) + "]"
    is_number = isinstance(value, readers.Number)
    return value if is_number else json.dumps(value, ensure_ascii=False, default=str)


def as_text(value: Any) -> str:
    return dumped(value) if isinstance(value, list | dict) else "" if value is None else str(value)


def as_cell(value: Any) -> str:
    """As a workbook stores text. openpyxl would cut one that is too long without a word."""
    written = UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
    if len(written) > CELL_LIMIT:
        raise UserError(f"A text is longer than Excel's {CELL_LIMIT:,} characters. Write .jsonl.")
    return written


def write(path: Path, records: list[Record], summaries: list[str]) -> None:
    header = [*dict.fromkeys(name for record in records for name in record), "prediction"]
    records = [row | {"prediction": one} for row, one in zip(records, summaries, strict=True)]
    table: list[list[Any]] = [header, *([row.get(name) for name in header] for row in records)]
    with staged(path.parent) as stage:
        if path.suffix.lower() == ".jsonl":
            lines = "".join(dumped(record) + "\n" for record in records)
            (stage / path.name).write_bytes(lines.encode(errors="backslashreplace"))
        elif path.suffix.lower() == ".csv":
            write_csv(stage / path.name, [list(map(as_text, row)) for row in table])
        else:
            write_xlsx(stage / path.name, table)


def write_csv(path: Path, table: list[list[str]]) -> None:
    """CSV cannot say that a cell is text, except by the apostrophe that spreadsheets know."""
    if risky := sum(bool(FORMULA.match(cell)) for row in table for cell in row):
        notice(f"{risky} texts got a ' before them, so as not to be formulas. .xlsx needs none.")
    table = [[f"'{cell}" if FORMULA.match(cell) else cell for cell in row] for row in table]
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(table)


def write_xlsx(path: Path, table: list[list[Any]]) -> None:
    import openpyxl

    book = openpyxl.Workbook()
    for row, values in enumerate(table, 1):
        for column, value in enumerate(values, 1):
            cell = book.active.cell(row, column)
            is_date = hasattr(value, "isoformat") and not getattr(value, "tzinfo", None)
            if is_date or (isinstance(value, int | float) and abs(value) < 1e15):  # Excel's digits
                cell.value = value
            elif written := as_cell(value):
                cell.value = written
                cell.data_type = "s"  # whatever it begins with
    book.save(path)
