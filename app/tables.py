"""CSV and TSV, as spreadsheets and scripts really write them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from . import text
from .columns import Columns
from .console import UserError

QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
HEADER_WITHIN = 30  # lines: titles, notes and empty rows may come first


class OpenQuote(UserError):
    def __init__(self, path: Path, line: int) -> None:
        self.line = line
        super().__init__(
            f"{path}, line {line}: a quote opens a field but does not close it. Put the whole "
            "field in quotes, and double the quotes inside it."
        )


def find_header(path: Path, encoding: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The header's line number, the separator and the column names.

    The header is the first line that names the most of our columns, under any usual separator.
    """
    top = list(islice(text.lines(path, encoding, newline=""), HEADER_WITHIN))
    declared = re.match(r'"?sep=(.)"?\s*$', top[0], re.IGNORECASE) if top else None
    separators = declared[1] if declared else "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    options = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(top, 1)
        for separator in separators
        if line.strip(f"{separator} \r\n") and not (declared and number == 1)
    ]

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, bool]:
        found = sum(map(bool, columns.candidates(option[2])))
        return found, not found and len(option[2]) > 1  # failing all, the likeliest to quote

    return max(options, key=merit, default=(0, ",", []))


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


def is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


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
    columns.find(header, str(path))
    if separator == "\t" and is_line_per_row(path, encoding, skip, len(header)):
        rows = plain_rows(path, encoding, skip)
    else:
        rows = quoted_rows(path, encoding, skip, separator)
    while not header[-1].strip():  # a spreadsheet's unused columns
        header.pop()
    for number, cells in rows:
        if is_blank(cells):
            continue
        if len(cells) < len(header) or not is_blank(cells[len(header) :]):
            raise UserError(
                f"{path}, line {number}: {len(cells)} fields, but the header has {len(header)}. "
                f"Mend the row, and put quotes around any text that holds {separator!r}."
            )
        yield f"{path}, line {number}", dict(zip(header, cells, strict=False))
