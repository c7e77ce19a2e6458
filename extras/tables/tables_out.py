"""summarize's own files: documents and tables in, and the user's table out again."""

import csv
import io
import re
from pathlib import Path
from tempfile import gettempdir

from ...support.files import staged, write_files, writing
from ...support.messages import UserError, notice
from . import readers, text
from .columns import Columns, column_named
from .rows import dumped, to_rows
from .tables_in import FORMULA

Cells = dict[str, object]  # a row, by column
CELL_LIMIT = 32_767  # characters, in Excel
UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def read(names: list[str], columns: Columns) -> tuple[list[str], list[Cells]]:
    """The documents, and the rows that they stand in. A plain file is one row: its name."""
    documents = []
    table: list[Cells] = []
    for path in map(Path, names):
        if readers.is_readable(path):
            records = list(readers.records(path, columns))
            documents += [row.document for row in to_rows(path, records, columns)]
            table += [record.cells for record in records]
        else:
            documents.append(text.read_document(str(path), columns.encoding))
            table.append({"file": str(path)})
    return documents, table


def check_output(path: Path, table: list[Cells]) -> None:
    """Before the summaries are made, not after."""
    if path.suffix.lower() not in (".csv", ".jsonl", ".xlsx") or path.is_dir():
        raise UserError(f"Cannot write {path}. Name a file that ends in .csv, .jsonl or .xlsx.")
    if column := column_named("prediction", header_of(table), "The table"):
        raise UserError(f"The table has a prediction column already, {column!r}. Rename it.")
    if path.exists():
        raise UserError(f"{path} exists, and is never replaced. Delete it, or name another file.")
    if path.suffix.lower() == ".xlsx":
        for cells in table:
            for value in [*cells, *cells.values()]:
                as_cell(value)  # it refuses a text that is too long
    with staged(path.parent):  # it refuses a folder that cannot be written in
        pass


def write(path: Path, table: list[Cells], summaries: list[str]) -> None:
    write_files(path.parent, {path.name: as_bytes(path, table, summaries)})


def header_of(table: list[Cells]) -> list[str]:
    return list(dict.fromkeys(name for cells in table for name in cells))


def as_bytes(path: Path, table: list[Cells], summaries: list[str]) -> bytes:
    """The table with a last column of predictions, in the format that the path's suffix names."""
    header = [*header_of(table), "prediction"]
    table = [cells | {"prediction": one} for cells, one in zip(table, summaries, strict=True)]
    if path.suffix.lower() == ".jsonl":
        lines = "".join(dumped(cells) + "\n" for cells in table)
        return lines.encode(errors="backslashreplace")
    grid = [list[object](header), *([cells.get(name) for name in header] for cells in table)]
    return as_csv(grid) if path.suffix.lower() == ".csv" else as_xlsx(grid)


def as_text(value: object) -> str:
    if isinstance(value, list | dict):
        return dumped(value)
    return "" if value is None else str(value)


def as_csv(grid: list[list[object]]) -> bytes:
    """CSV cannot say that a cell is text, except by the apostrophe that spreadsheets know."""
    texts = [list(map(as_text, row)) for row in grid]
    if risky := sum(bool(FORMULA.match(cell)) for row in texts for cell in row):
        notice(f"{risky} texts got a ' before them, so as not to be formulas. .xlsx needs none.")
    file = io.StringIO(newline="")
    for row in texts:
        csv.writer(file).writerow(f"'{cell}" if FORMULA.match(cell) else cell for cell in row)
    return file.getvalue().encode("utf-8-sig", errors="backslashreplace")


def as_cell(value: object) -> str:
    """As a workbook stores text. openpyxl would silently cut one that is too long."""
    written = UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
    if len(written) > CELL_LIMIT:
        raise UserError(f"A text is longer than Excel's {CELL_LIMIT:,} characters. Write .jsonl.")
    return written


def as_xlsx(grid: list[list[object]]) -> bytes:
    import openpyxl

    book = openpyxl.Workbook()
    for row, values in enumerate(grid, 1):
        for column, value in enumerate(values, 1):
            cell = book.active.cell(row, column)
            is_date = hasattr(value, "isoformat") and not getattr(value, "tzinfo", None)
            is_number = isinstance(value, int | float) and abs(value) < 1e15  # Excel's digits
            if is_date or is_number:
                cell.value = value
            elif written := as_cell(value):
                cell.value = written
                cell.data_type = "s"  # text, whatever it begins with
    file = io.BytesIO()
    with writing(Path(gettempdir())):  # openpyxl first writes each sheet there
        book.save(file)
    return file.getvalue()
