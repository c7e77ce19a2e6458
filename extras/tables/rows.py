"""From a table's records to rows. Whatever a cell looks like, it stays the text that it was."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from math import isnan
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ...data import Row
from ...support.messages import UserError, notice, one_line
from ...support.text_checks import SURROGATE, WORD, check_is_text
from . import text
from .columns import Columns, Layout, listed, plain

# Files with a text a line: the suffix of the documents, and that of their summaries.
LINE_PAIRS = {".source": ".target", ".src": ".tgt", ".document": ".summary"}
FEWEST_JUDGED = 8  # rows. Fewer do not show what kind of column they are


class Number(str):
    """A number in JSON, as it was spelled."""


class Record(NamedTuple):
    where: str  # its file and line, for messages
    cells: Any  # by column. JSON may hold anything here, so `to_rows` checks it


def to_rows(
    name: str | Path, records: Iterable[Record], columns: Columns, after: int = 0
) -> list[Row]:
    """Rows with no id are numbered, `after` those of earlier shards."""
    has_columns = not (isinstance(name, Path) and text.suffix(name) in LINE_PAIRS)
    if not has_columns:  # any --target-column then only says that the summaries are as meant
        target = "summary" if columns.target_column else ""
        columns = replace(columns, source_column="document", target_column=target)
    records = iter(records)
    opening = list(islice(records, 2))
    if not opening:
        raise UserError(f"{name} has no rows. Add documents to it, or name another file.")

    rows: list[Row] = []
    layouts: dict[tuple[str, ...], Layout] = {}  # in JSON, each record may have other columns
    short_documents = []
    targets_in = cache(columns.targets)
    for where, cells in chain(opening, records):
        if not isinstance(cells, dict):
            raise UserError(f'{where} is not an object. Write {{"document": ..., "summary": ...}}.')
        header = tuple(cells)
        if header not in layouts:
            layouts[header] = columns.find(header, where)
        if len(opening) == 1:
            check_is_one_row(name, cells, layouts[header])
        row = to_row(Record(where, cells), layouts[header], columns, after + len(rows) + 1)
        rows.append(row)

        # `summarize` reads no summaries, but they too show whether the documents were found.
        unread = [str(cells[column] or "") for column in targets_in(header)]
        summary = row.summary or next(iter(unread), "")
        if len(row.document.strip()) < len(summary):
            short_documents.append(row.document)

    header, layout = max(layouts.items(), key=lambda item: len(item[1].targets))
    if columns.needs_documents and not columns.source_column:
        check_documents(name, header, layout, short_documents, len(rows))
    if columns.reads_summaries and not columns.target_column:
        check_summary_column(name, header, layout, rows, has_columns)
    if columns.shows_guess and has_columns and after == 0:
        show_guess(name, layout, columns, rows)
    return rows


def to_row(record: Record, layout: Layout, columns: Columns, number: int) -> Row:
    where, cells = record
    id = as_string(cells.get(layout.id), where, layout.id) or str(number)
    document = as_text(cells.get(layout.source), where, layout.source, bool(columns.source_column))
    summaries = []
    for column in layout.targets:
        summaries += summaries_in(cells[column], where, column, columns)
    return Row(id, document, tuple(summaries), number)


# ---- One cell. -----------------------------------------------------------------------------------


def as_string(cell: object, where: str, column: str | None) -> str:
    if isinstance(cell, list) and all(isinstance(sentence, str) for sentence in cell):
        cell = " ".join(cell)
    if isinstance(cell, list | dict | bytes):
        remedy = 'Make it a string or a list of strings. From pandas, write orient="records".'
        raise UserError(f"{where}: {column!r} is a {type(cell).__name__}. {remedy}")
    is_missing = cell is None or (isinstance(cell, float) and isnan(cell))  # as pandas writes it
    string = "" if is_missing else str(cell)
    if len(string) > text.MAX_CHARACTERS:
        raise text.too_long(f"{where}: {column!r}")
    if not string.isascii() and SURROGATE.search(string):
        raise UserError(f"{where}: {column!r} holds half of a surrogate pair. Remove it.")
    return string


def as_text(cell: object, where: str, column: str | None, is_named: bool) -> str:
    """A column that the user has named is taken as it is, even if it holds JSON."""
    if is_named:
        is_nested = isinstance(cell, list) and any(isinstance(x, list | dict) for x in cell)
        return as_string(dumped(cell) if is_nested else cell, where, column)
    or_else = ". If it is meant so, name it with --source-column or --target-column"
    return check_is_text(as_string(cell, where, column), f"{where}: {column!r}", or_else)


def dumped(value: object) -> str:
    """As JSON, in which a number is spelled as it was read."""
    if isinstance(value, dict):
        entries = (f"{dumped(str(key))}: {dumped(entry)}" for key, entry in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dumped, value)) + "]"
    if isinstance(value, Number):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def summaries_in(cell: object, where: str, column: str, columns: Columns) -> list[str]:
    is_named = bool(columns.target_column)
    if isinstance(cell, list) and columns.summary_list == "alternatives":
        return [as_text(one, where, column, is_named) for one in cell]
    if isinstance(cell, list) and len(cell) > 1 and not columns.summary_list:
        remedy = "--summary-list sentences for one summary, --summary-list alternatives for several"
        raise UserError(f"{where}: {column!r} is a list. Type {remedy}.")
    return [as_text(cell, where, column, is_named)]


def check_is_one_row(name: str | Path, cells: dict[str, object], layout: Layout) -> None:
    """An object whose entries are equally long lists may be a table, written column by column."""
    if layout.source is None:
        return
    used = [cells[column] for column in (layout.source, *layout.targets, layout.id) if column]
    lengths = {len(cell) if isinstance(cell, list) else 0 for cell in used}
    if len(lengths) == 1 and min(lengths) > 1:
        remedy = "Write an object for each row, with its document as one string."
        raise UserError(f"{name} is one object of lists: one row, or several? {remedy}")


# ---- A column that was found by its name must hold what that name suggests. ----------------------


def check_documents(
    name: str | Path, header: Sequence[str], layout: Layout, short: list[str], count: int
) -> None:
    if 2 * len(short) <= count:
        return
    filled = [document for document in short if document.strip()]
    if 2 * len(filled) <= len(short):
        problem = f"the column {layout.source!r} is empty in {len(short) - len(filled)} rows"
    else:
        example = one_line(filled[0], 60)
        problem = (
            f"most of the column {layout.source!r}, such as {example!r}, is shorter than the "
            "summaries"
        )
    remedy = "Name that of the documents with --source-column."
    raise UserError(f"{name}: {problem}. The columns are {listed(header)}. {remedy}")


def check_summary_column(
    name: str | Path, header: Sequence[str], layout: Layout, rows: list[Row], has_columns: bool
) -> None:
    if not has_columns:
        check_are_summaries(f"The file beside {name}", rows)
    elif not layout.targets:
        notice(f"{name} has no summary column among {listed(header)}. Name any by --target-column.")
    elif fault := no_summaries(rows, may_repeat=plain(layout.targets[0]) == "reference"):
        raise UserError(
            f"{name}: the column {layout.targets[0]!r} holds {fault}. The columns are "
            f"{listed(header)}. Name that of the summaries with --target-column."
        )


def check_are_summaries(name: str | Path, rows: list[Row]) -> None:
    """For a file of a summary a line."""
    if fault := no_summaries(rows, may_repeat=True):
        remedy = "Give one summary a line, or type --target-column summary to take it as it is."
        raise UserError(f"{name} holds {fault}. {remedy}")


def no_summaries(rows: list[Row], may_repeat: bool) -> str:
    """What these rows have in place of summaries. It is empty if they look like summaries."""
    rows = [row for row in rows if row.summary]
    if len(rows) < FEWEST_JUDGED:
        return ""
    if 2 * sum(row.summary.split() == row.document.split() for row in rows[:100]) > len(rows[:100]):
        return "copies of the documents"

    labels = [row.summary for row in rows if not any(map(str.isalpha, row.summary))]
    if 4 * len(labels) < len(rows):  # it takes so few, since such lines may stand between texts
        labels = []
    # A word or two that many rows share are the classes of a classifier's data.
    distinct = list(dict.fromkeys(row.summary for row in rows))
    are_repeated = not may_repeat and 2 <= len(distinct) <= len(rows) / 2
    if are_repeated and median(len(WORD.findall(summary)) for summary in distinct) <= 2:
        labels = distinct
    return f"numbers or labels, such as {listed(list(dict.fromkeys(labels))[:3])}" if labels else ""


def show_guess(name: str | Path, layout: Layout, columns: Columns, rows: list[Row]) -> None:
    example = next((row for row in rows if row.document.strip() and row.summary), rows[0])
    guesses = []
    if not columns.source_column:
        sample = one_line(example.document[:200], 50)
        guesses.append(f"the documents are {layout.source!r}, such as {sample!r}")
    if not columns.target_column and layout.targets:
        sample = one_line(example.summary[:200], 50)
        guesses.append(f"the summaries are {listed(layout.targets)}, such as {sample!r}")
    if guesses:
        notice(f"In {name}, {', and '.join(guesses)}.")
