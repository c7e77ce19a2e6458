"""What `score` reads: a run's predictions, tables, or files of a text a line."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...data import Row
from ...support.files import Json
from ...support.leakage import document_hash
from ...support.messages import UserError, notice, one_line, reading
from ...support.scores import check_lengths, check_references
from ...support.text_checks import check_is_text
from . import readers, text
from .columns import Columns, column_named
from .rows import LINE_PAIRS, Record, as_text, check_are_summaries, to_rows

LEARNED = "learned_by_model"  # the column in which `summarize` marks such rows
LINE_KEYS = {"id", "prediction", "reference", "references", "same_document_as", "learned"}


class Prediction(NamedTuple):
    id: str
    text: str
    references: list[str]
    document_hash: str = ""  # if the file has the document
    same_document_as: str = ""  # the id of an earlier row, if the file says so
    is_learned: bool = False

    @property
    def is_scored(self) -> bool:
        return bool(self.references) and not self.is_learned


def from_line(line: Json) -> Prediction:
    """A line of a run's predictions.jsonl."""
    references = line.get("references") or [line["reference"]]
    return Prediction(
        id=line["id"],
        text=line["prediction"],
        references=[text for text in references if text.strip()],
        same_document_as=line.get("same_document_as", ""),
        is_learned=line.get("learned", False),
    )


# ---- One file of any kind. -----------------------------------------------------------------------


class File(NamedTuple):
    path: Path
    rows: list[Prediction]
    has_ids: bool  # and not only the numbers of its rows
    lines: list[str] | None = None  # if it is no table


def read_file(path: Path, columns: Columns, has_predictions: bool) -> File:
    if path.is_dir() and not readers.is_saved_dataset(path):
        path /= "predictions.jsonl"
        if not path.exists():
            raise UserError(f"{path.parent} has no {path.name}. Name a run that has finished.")
    if path.name == "predictions.jsonl" and path.with_name("run.json").exists():
        return read_run(path)
    if not readers.is_readable(path) or text.suffix(path) in LINE_PAIRS:
        return read_lines(path, columns.encoding)
    return read_table(path, columns, has_predictions)


def read_run(path: Path) -> File:
    with reading(path):
        rows = [from_line(json.loads(line)) for line in path.read_bytes().splitlines()]
    return File(path, rows, has_ids=True)


def read_lines(path: Path, encoding: str) -> File:
    """A line is a prediction or a reference, according to the file's place in the command."""
    lines = text.whole_lines(path, encoding)
    rows = []
    for number, line in enumerate(lines, 1):
        check_is_text(line, f"{path}, line {number},")
        rows.append(Prediction(str(number), line, [line] if line.strip() else []))
    return File(path, rows, has_ids=False, lines=lines)


def read_table(path: Path, columns: Columns, has_predictions: bool) -> File:
    """It is read as `train` would read it, and has a prediction column too."""
    records = list(readers.records(path, columns))
    rows = []
    for record, row in zip(records, to_rows(path, records, columns), strict=True):
        prediction = Prediction(
            id=row.id,
            text=prediction_in(record, bool(columns.target_column)) if has_predictions else "",
            references=references_in(record, row, columns),
            document_hash=document_hash(row.document) if row.document.strip() else "",
            is_learned=str(record.cells.get(LEARNED)).lower() in ("true", "1"),
        )
        if record.cells.keys() <= LINE_KEYS:  # it is a copy of a run's line
            same_as = str(record.cells.get("same_document_as", ""))
            is_learned = record.cells.get("learned") is True
            prediction = prediction._replace(same_document_as=same_as, is_learned=is_learned)
        rows.append(prediction)
    has_ids = any(column_named("id", list(cells), where) for where, cells in records)
    return File(path, rows, has_ids)


def prediction_in(record: Record, is_named: bool) -> str:
    where, cells = record
    column = column_named("prediction", list(cells), where)
    if column is None:
        remedy = "Name a run, what `summarize --output` wrote, or a .txt of a summary a line."
        raise UserError(f"{where} has no prediction column. {remedy}")
    return as_text(cells[column], where, column, is_named)


def references_in(record: Record, row: Row, columns: Columns) -> list[str]:
    """A run lists a row's several references under `references`, and the first on its own too."""
    where, cells = record
    column = column_named("references", list(cells), where)
    is_read = columns.reads_summaries and not columns.target_column
    if not is_read or not isinstance(cells.get(column), list) or not cells[column]:
        return row.references
    listed = [as_text(cell, where, column, is_named=False) for cell in cells[column]]
    if row.summary and row.summary not in listed:
        remedy = "Name the one to use with --target-column."
        raise UserError(f"{where} has a summary, and other texts in {column!r}. {remedy}")
    return [text for text in listed if text.strip()]


# ---- The predictions with their references. ------------------------------------------------------


def read(
    path: Path, reference_paths: list[Path], columns: Columns, documents: dict[str, str]
) -> list[Prediction]:
    """The rows that can be scored. Their references are their own, unless files are named.

    A run's predictions have no documents in them, so those that are known are given, by id.
    """
    columns = replace(columns, needs_documents=False)
    ours = read_file(path, replace(columns, reads_summaries=not reference_paths), True)
    others = [read_file(other, columns, False) for other in reference_paths]
    for file in others:
        if file.lines and not columns.target_column:
            check_are_summaries(file.path, [Row("", "", (line,)) for line in file.lines])
    if ours.lines is not None and not others:
        raise UserError(f"{path} has a summary a line. Name a file of references after it.")

    files = [ours, *others]
    count = text.common_length([x.path for x in files], [x.lines or x.rows for x in files])
    check_ids([file for file in files if file.has_ids])
    rows = []
    for place in range(count):
        row, *beside = (file.rows[place] for file in files)
        if beside:
            row = joined(row, beside, documents.get(row.id, ""), place + 1)
        rows.append(row)

    scored = [row for row in rows if row.is_scored]
    if not scored:
        problem = f"{path} has no row with a reference that the model has not learned"
        raise UserError(f"{problem}, so there is nothing to score. Add some.")
    if left_out := len(rows) - len(scored):
        notice(f"{left_out} of {len(rows)} rows are not scored: learned, or with no reference.")
    check_lengths([[row.text] if row.is_scored else [] for row in rows])
    check_references([row.references if row.is_scored else [] for row in rows])
    return scored


def check_ids(files: list[File]) -> None:
    """Files are matched row for row, so those that have ids must agree on each."""
    for file in files[1:]:
        ours = [row.id for row in files[0].rows]
        theirs = [row.id for row in file.rows]
        if ours == theirs:
            continue
        if sorted(ours) == sorted(theirs):
            raise UserError("The files have the same ids in different orders. Sort them alike.")
        id, other = next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
        raise UserError(
            f"{files[0].path} has the id {one_line(id, 60)!r} where {file.path} has "
            f"{one_line(other, 60)!r}. Name the references of these rows. If they are the same "
            "rows under other ids, remove that id column."
        )


def joined(row: Prediction, beside: list[Prediction], document: str, number: int) -> Prediction:
    """A prediction with the references that other files have in the same row."""
    hashes = {one.document_hash for one in (row, *beside) if one.document_hash}
    if hashes and document.strip():
        hashes.add(document_hash(document))
    if len(hashes) > 1:
        raise UserError(f"The files have different documents in row {number}. Sort them alike.")
    references = [text for other in beside for text in other.references]
    return row._replace(references=references, document_hash=min(hashes, default=""))
