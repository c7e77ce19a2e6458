"""summarize's own files: documents and tables in, and the user's table out again."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from ..console import UserError, note
from ..settings import Options
from ..storage import staged
from . import readers, text
from .columns import Columns

Record = dict[str, Any]
CELL_LIMIT = 32_767  # characters, in Excel
FORMULA = re.compile(r"(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?$)\s*[-+=@]")  # as a spreadsheet reads CSV
UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def read(names: list[str], options: Options) -> tuple[list[str], list[Record]]:
    """The documents, and the rows that they stand in. A plain file is one row: its name."""
    documents, records = [], []
    columns = Columns(options.source_column, has_summaries=False)
    for path in map(Path, names):
        if not readers.is_readable(path):
            documents.append(text.read_document(str(path), options.encoding))
            records.append({"file": str(path)})
        elif rows := list(readers.records(path, options.encoding, columns)):
            documents += [row.document.decode() for row in readers.to_rows(rows, columns)]
            records += [record for _, record in rows]
        else:
            raise UserError(f"{path} has no rows. Add documents to it, or name another file.")
    return documents, records


def check_output(path: Path, inputs: list[str], records: list[Record]) -> None:
    """Before the summaries are made, not after."""
    if path.suffix.lower() not in (".csv", ".jsonl", ".xlsx") or path.is_dir():
        raise UserError(f"Cannot write {path}. Name a file that ends in .csv, .jsonl or .xlsx.")
    if path.exists() and any(name != "-" and path.samefile(name) for name in inputs):
        raise UserError(f"{path} is an input, and is never overwritten. Name another --output.")
    if any("prediction" in record for record in records):
        raise UserError("The table has a prediction column already. Rename it.")
    if path.suffix.lower() == ".xlsx":
        for record in records:
            for value in *record, *record.values():
                as_cell(value)
    with staged(path.parent):
        pass


def dumped(value: Any) -> str:
    def restored(x: Any) -> Any:
        """Numbers that were read as their spelling become numbers again."""
        if isinstance(x, dict):
            return {key: restored(item) for key, item in x.items()}
        if isinstance(x, list):
            return list(map(restored, x))
        return json.loads(x) if isinstance(x, readers.Number) else x

    return json.dumps(restored(value), ensure_ascii=False, default=str)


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
        note(f"{risky} texts got a ' before them, so as not to be formulas. .xlsx needs none.")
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
