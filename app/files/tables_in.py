"""CSV, TSV and Excel workbooks, as spreadsheets and scripts really write them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from ..console import UserError
from ..storage import reading
from . import text
from .columns import Columns

QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
HEADER_WITHIN = 30  # lines: titles, notes and empty rows may come first


class OpenQuote(UserError):
    def __init__(self, path: Path, line: int) -> None:
        self.line = line
        remedy = "Put the whole field in quotes, and double the quotes inside it."
        super().__init__(f"{path}, line {line}: a quote opens a field but does not close. {remedy}")


def merit(cells: list[str], columns: Columns) -> tuple[int, bool]:
    """The header is the first row that names the most of our columns, or else has several."""
    found = bool(columns.sources(cells)) + bool(columns.targets(cells))
    return found, not found and len(list(filter(None, cells))) > 1


def find_header(path: Path, encoding: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The header's line number, the separator and the column names."""
    top = list(islice(text.lines(path, encoding, newline=""), HEADER_WITHIN))
    declared = re.match(r'"?sep=(.)"?\s*$', top[0], re.IGNORECASE) if top else None
    separators = declared[1] if declared else "\t,;|" if text.suffix(path) == ".tsv" else ",;\t|"
    options = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(top, 1)
        for separator in separators
        if line.strip(f"{separator} \r\n") and not (declared and number == 1)
    ]
    return max(options, key=lambda option: merit(option[2], columns), default=(0, ",", []))


def quoted_rows(
    path: Path, encoding: str, skip: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """Rows as a spreadsheet writes them: a quoted field may hold separators and line breaks."""
    lines = islice(text.lines(path, encoding, newline=""), skip - 1, None)
    spaced = f"{separator} " in next(lines)  # as in a header typed "text, summary"
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    number = skip + 1
    try:
        for cells in reader:
            yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise text.too_long(f"{path}, line {number}: a field") from error
        raise OpenQuote(path, number) from error


def plain_rows(path: Path, encoding: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    """Rows as a script writes TSV: a line is a row, and a stray quote is text."""
    for number, line in islice(enumerate(text.lines(path, encoding), 1), skip, None):
        cells = line.removesuffix("\n").removesuffix("\r").split("\t")
        yield number, [c[1:-1].replace('""', '"') if QUOTED.fullmatch(c) else c for c in cells]


def is_blank(cells: list[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)


def is_line_per_row(path: Path, encoding: str, skip: int, width: int) -> bool:
    """Whether each line of a TSV file is a whole row. One that reads well both ways is refused."""
    widths = {n: len(cells) for n, cells in plain_rows(path, encoding, skip) if not is_blank(cells)}
    whole_lines, joined = set(widths.values()) == {width}, None
    try:
        for number, cells in quoted_rows(path, encoding, skip, "\t"):
            if len(cells) != width and not is_blank(cells):
                return whole_lines
            if any("\n" in cell for cell in cells):
                joined = joined or number
    except OpenQuote as error:  # if that line is whole, the quote is text and not the fault
        return whole_lines or widths.get(error.line) == width
    if whole_lines and joined:
        raise UserError(
            f"{path}, line {joined}: a quote opens here and closes on a later line, so these lines "
            "could be one row or several. Remove the quote, or save the file as CSV or JSON Lines."
        )
    return whole_lines


def records(path: Path, encoding: str, columns: Columns) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(text.MAX_CHARACTERS)
    skip, separator, header = find_header(path, encoding, columns)
    if not header:
        return
    if separator == "\t" and is_line_per_row(path, encoding, skip, len(header)):
        rows = plain_rows(path, encoding, skip)
    else:
        rows = quoted_rows(path, encoding, skip, separator)
    yield from named(str(path), header, rows, columns)


def named(
    where: str, header: list[str], rows: Iterable[tuple[int, list[Any]]], columns: Columns
) -> Iterator[tuple[str, dict[str, Any]]]:
    columns.find(header, where)
    while not header[-1].strip():  # a spreadsheet's unused columns
        header.pop()
    # A repeated name gets a space, so that its column is not lost.
    names = [name + " " * header[:place].count(name) for place, name in enumerate(header)]
    for number, cells in rows:
        if is_blank(cells):
            continue
        if len(cells) < len(header) or not is_blank(cells[len(header) :]):
            problem = f"line {number}: {len(cells)} fields, but the header has {len(header)}"
            raise UserError(f"{where}, {problem}. Name every column, and quote any separator.")
        yield f"{where}, line {number}", dict(zip(names, cells, strict=False))


def workbook(path: Path, columns: Columns) -> Iterator[tuple[str, dict[str, Any]]]:
    """The one sheet that has documents. A formula gives the value that was saved with it."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    def values(row: tuple[Any, ...]) -> list[Any]:
        """Up to the last cell that holds something: a format alone makes a cell too."""
        end = max((place for place, cell in enumerate(row, 1) if cell is not None), default=0)
        return ["" if x is None else unescape(x) if isinstance(x, str) else x for x in row[:end]]

    found = []
    with reading(path, "Save it again as .xlsx, with no password"), path.open("rb") as file:
        text.check_unpacked(path, sum(part.file_size for part in ZipFile(file).infolist()))
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # or every row is filled out to the farthest cell
            rows = [(number, values(row)) for number, row in enumerate(sheet.values, 1) if row]
            if rows := [(number, cells) for number, cells in rows if cells]:
                top = [list(map(str, cells)) for _, cells in rows[:HEADER_WITHIN]]
                header = max(top, key=lambda cells: merit(cells, columns))
                body = rows[top.index(header) + 1 :]
                body = [(n, cells + [""] * (len(header) - len(cells))) for n, cells in body]
                found.append((f"{path}, sheet {sheet.title!r}", header, body))
    usable = [sheet for sheet in found if columns.sources(sheet[1])]
    if len(usable) > 1:
        raise UserError(f"Both {usable[0][0]} and {usable[1][0]} have documents. Keep one sheet.")
    for where, header, body in (usable or found)[:1]:
        yield from named(where, header, body, columns)
