"""CSV, TSV and Excel workbooks, as spreadsheets and scripts really write them."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from ...support.messages import UserError, reading
from . import text
from .columns import Columns, plain
from .rows import Record

# A text that a spreadsheet would take for a formula, and that is no number. It may follow
# apostrophes, so that one can always be put before it and later be taken away.
FORMULA = re.compile(r"'*(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?$)\s*[-+=@]")
HEADER_WITHIN = 30  # lines: titles, notes and empty rows may come first


Line = tuple[int, Sequence[object]]  # a line's number, and its cells
width = text.last_filled


class HeaderScore(NamedTuple):
    """How well a row would do as the header. Tuples compare by their first field first."""

    known: int  # how many kinds of column it names
    fits: bool  # whether the rows below have no more cells than it has
    has_several: bool  # whether it has more than one cell


class Header(NamedTuple):
    last_line: int
    separator: str
    names: list[str]


def header_among(rows: list[list[str]], columns: Columns) -> tuple[int, HeaderScore] | None:
    """The place of the header among a table's first rows, and its score. None if all are empty.

    It is the first row that all those below it fit under, since a title is narrower than its table.
    A title that is as wide is told by what follows it: an empty row, or names that we know.
    """

    def fits(place: int) -> bool:
        below = [row for row in rows[place + 1 :] if width(row)]
        return bool(below) and all(width(row) <= width(rows[place]) <= len(row) for row in below)

    def is_set_apart(place: int) -> bool:
        is_after_gap = not width(rows[place - 1])
        is_before_data = place + 1 < len(rows) and width(rows[place + 1]) > 0
        is_all_names = all(columns.known([cell]) for cell in rows[place] if cell.strip())
        return (is_after_gap and is_before_data) or is_all_names

    def score(place: int) -> HeaderScore:
        return HeaderScore(columns.known(rows[place]), fits(place), width(rows[place]) > 1)

    places = [place for place, row in enumerate(rows[:HEADER_WITHIN]) if width(row)]
    if not places:
        return None
    first_fit = next(filter(fits, places), HEADER_WITHIN)
    options = [place for place in places if place <= first_fit]
    if first_fit in places and not columns.known(rows[first_fit]):
        later = [place for place in places if place > first_fit and columns.known(rows[place])]
        options += list(filter(is_set_apart, later))[:1]
    best = max(options, key=score)
    return best, score(best)


def find_header(path: Path, columns: Columns) -> Header | None:
    """Each separator is tried, and the one that gives the best header wins."""
    first_line = next(text.lines(path, columns.encoding, newline=""), "")
    declared = re.match(r'"?sep=(.)"?\s*$', first_line, re.IGNORECASE)  # as Excel reads it
    usual = "\t,;|" if text.suffix(path) == ".tsv" else ",;\t|"
    separators = declared[1] if declared else usual

    scores = []
    headers = []
    for separator in separators:
        lines = text.lines(path, columns.encoding, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = []
        last_lines = []
        with suppress(csv.Error):  # a stray quote has swallowed the rest
            for cells in islice(reader, 1 if declared else 0, 2 * HEADER_WITHIN):
                rows.append(cells)
                last_lines.append(reader.line_num)
        if found := header_among(rows, columns):
            place, score = found
            scores.append((score.known > 0 and score.fits, score))
            headers.append(Header(last_lines[place], separator, rows[place]))
    return headers[scores.index(max(scores))] if headers else None


def read_rows(path: Path, encoding: str, header: Header) -> list[tuple[int, list[str]]]:
    """The rows below the header. A quoted field may hold separators and line breaks.

    Scripts write TSV without any quoting. So if the quotes of a TSV do not pair up, they are text.
    """
    skip, separator, _ = header
    quotings = [csv.QUOTE_MINIMAL, csv.QUOTE_NONE] if separator == "\t" else [csv.QUOTE_MINIMAL]
    for quoting in quotings:
        lines = islice(text.lines(path, encoding, newline=""), skip - 1, None)
        spaced = f"{separator} " in next(lines)  # as in a header typed "text, summary"
        style: dict[str, Any] = {"quoting": quoting, "skipinitialspace": spaced}
        reader = csv.reader(lines, delimiter=separator, strict=True, **style)
        rows = []
        number = skip + 1
        try:
            for cells in reader:
                rows.append((number, cells))
                number = skip + reader.line_num + 1
            return rows
        except csv.Error as error:
            if "field limit" in str(error):
                raise text.too_long(f"{path}, line {number}: a field") from error
    remedy = "Put the whole field in quotes, and double the quotes inside it."
    raise UserError(f"{path}, line {number}: a quote opens a field but does not close. {remedy}")


def check_no_row_is_swallowed(path: Path, rows: list[tuple[int, list[str]]], size: int) -> None:
    """In a TSV, two stray quotes that pair up would make one field of the rows between them."""
    for number, cells in rows:
        lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
        if len(lines) > 1 and all(line.count("\t") == size - 1 > 0 for line in lines):
            raise UserError(
                f"{path}, line {number}: a quote opens here and closes on a later line, so these "
                "lines could be one row or several. Remove the quote, or save the file as CSV or "
                "JSON Lines."
            )


def records(path: Path, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(text.MAX_CHARACTERS)
    header = find_header(path, columns)
    if header is None:
        return
    rows = read_rows(path, columns.encoding, header)
    if header.separator == "\t":
        check_no_row_is_swallowed(path, rows, len(header.names))
    if "prediction" in map(plain, header.names):  # `summarize` wrote it, and guarded its formulas
        rows = [(number, list(map(without_apostrophe, cells))) for number, cells in rows]
    yield from with_names(str(path), header.names, rows, columns)


def without_apostrophe(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def with_names(
    where: str, header: list[str], rows: Iterable[Line], columns: Columns
) -> Iterator[Record]:
    columns.find(header, where)  # a wrong header is a likelier fault than a wrong row
    header = header[: width(header)]  # without a spreadsheet's unused columns
    # A repeated name gets a space, so that its column is not lost.
    names = [name + " " * header[:place].count(name) for place, name in enumerate(header)]
    for number, cells in rows:
        is_empty_text = len(header) == 1 and cells == [""]  # the line is "", with its quotes
        if not width(cells) and not is_empty_text:
            continue
        if not width(cells) <= len(header) <= len(cells):
            problem = f"line {number}: {len(cells)} fields, but the header has {len(header)}"
            raise UserError(f"{where}, {problem}. Name every column, and quote any separator.")
        yield Record(f"{where}, line {number}", dict(zip(names, cells, strict=False)))


# ---- Workbooks. ----------------------------------------------------------------------------------


class Sheet(NamedTuple):
    where: str
    header: list[str]
    body: list[Line]


def workbook(path: Path, columns: Columns) -> Iterator[Record]:
    """The one sheet that has documents. A formula gives the value that was saved with it."""
    import openpyxl

    sheets = []
    with reading(path, "Save it again as .xlsx, with no password"), path.open("rb") as file:
        text.check_unpacked(path, sum(part.file_size for part in ZipFile(file).infolist()))
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # or every row is filled out to the farthest cell
            rows = [sheet_row(row) if row else [] for row in sheet.values]
            if any(rows):
                sheets.append(as_sheet(f"{path}, sheet {sheet.title!r}", rows, columns))

    is_usable = columns.sources if columns.needs_documents else columns.known
    usable = [sheet for sheet in sheets if is_usable(sheet.header)]
    if len(usable) > 1:
        first, second, *_ = usable
        raise UserError(f"Both {first.where} and {second.where} have documents. Keep one sheet.")
    if sheets:
        sheet = usable[0] if usable else sheets[0]  # the first then says which column it lacks
        yield from with_names(sheet.where, sheet.header, sheet.body, columns)


def sheet_row(row: Sequence[object]) -> list[object]:
    """Up to the last cell that holds something: a format alone makes a cell too."""
    from openpyxl.utils.escape import unescape

    end = max((number for number, cell in enumerate(row, 1) if cell is not None), default=0)
    cells = ["" if cell is None else cell for cell in row[:end]]
    return [unescape(cell) if isinstance(cell, str) else cell for cell in cells]


def as_sheet(where: str, rows: list[list[object]], columns: Columns) -> Sheet:
    start = next(place for place, cells in enumerate(rows) if cells)
    top = rows[start : start + 2 * HEADER_WITHIN]
    blanks = [""] * max(map(len, top))  # a workbook leaves out the empty cells at a row's end
    found = header_among([[*map(str, cells), *blanks] for cells in top], columns)
    place = start + (found[0] if found else 0)
    below = enumerate(rows[place + 1 :], place + 2)
    body: list[Line] = [(number, [*cells, *blanks]) for number, cells in below if cells]
    return Sheet(where, list(map(str, rows[place])), body)
