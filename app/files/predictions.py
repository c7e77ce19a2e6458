"""What `score` reads: a run's predictions, tables, or files of a text a line."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...support.leakage import mark
from ...support.messages import UserError, notice
from . import readers, text
from .columns import Columns, plain
from .readers import Row


class Prediction(NamedTuple):
    id: str
    text: str
    references: list[str]
    document: str  # the same for rows of one document, where that is known, and else empty
    is_learned: bool = False

    @property
    def is_scored(self) -> bool:
        return bool(self.references) and not self.is_learned


def as_line(row: Row, summary: str, first_id: str, is_left_out: bool) -> dict[str, Any]:
    """A line of predictions.jsonl. `first_id` is that of the first row with the same document."""
    line: dict[str, Any] = {"id": row.id, "prediction": summary, "reference": row.summary}
    line |= {"references": row.references} if len(row.references) > 1 else {}
    line |= {"same_document_as": first_id} if first_id != row.id else {}
    return line | ({"learned": True} if is_left_out else {})


def from_line(line: dict[str, Any], row: Row | None = None) -> Prediction:
    """A run's line, or a row of a user's table together with what `train` would read of it."""
    row = row or Row(line["id"], "", (line["reference"],))
    if type(listed := line.get("references")) is list and listed:
        texts = (readers.as_text(x, f"Row {row.id}", "references") for x in listed)
        row = row._replace(summaries=tuple(texts))
    document = mark_of(row) or str(line.get("same_document_as", row.id))
    name = next((name for name in line if plain(name) == "prediction"), None)
    summary = readers.as_text(line.get(name or ""), f"Row {row.id}", name)
    return Prediction(row.id, summary, row.references, document, line.get("learned") is True)


def mark_of(row: Row) -> str:
    """The apostrophe is one that `summarize` may have put before a text in CSV."""
    return f"text {mark(row.document.lstrip(chr(39)))}" if row.document.strip() else ""


def rows_of(path: Path, columns: Columns, are_predictions: bool) -> list[Any]:
    """A table is read as `train` reads it. Any other file gives its lines."""
    if not readers.is_readable(path) or text.suffix(path) in readers.LINE_PAIRS:
        return text.whole_lines(path, columns.encoding)
    table = list(readers.records(path, columns))
    rows = readers.to_rows(path, table, columns)
    for where, record in table if are_predictions else ():
        if "prediction" not in map(plain, record):
            remedy = "Name a run, what `summarize --output` wrote, or a .txt of a summary a line."
            raise UserError(f"{where} has no prediction column. {remedy}")
    return [from_line(record, row) for (_, record), row in zip(table, rows, strict=True)]


def read(path: Path, references: list[Path], columns: Columns) -> list[Prediction]:
    """The rows that can be scored. Their references are their own, unless files are named."""
    if path.is_dir() and not (path := path / "predictions.jsonl").exists():
        raise UserError(f"{path.parent} has no {path.name}. Name a run that has finished.")
    columns = replace(columns, needs_documents=False)
    files = [rows_of(path, replace(columns, reads_summaries=not references), True)]
    files += [rows_of(file, columns, False) for file in references]

    ids = [[row.id for row in file] for file in files if file and type(file[0]) is not str]
    if any(one != ids[0] and sorted(one) == sorted(ids[0]) for one in ids):
        raise UserError("The files have the same ids in different orders. Sort them alike.")

    found = []
    for number, cells in enumerate(text.aligned([path, *references], files), 1):
        ours, *others = (
            Prediction(str(number), x, [x] * bool(x.strip()), "") if type(x) is str else x
            for x in cells
        )
        texts = {x.document for x in (ours, *others) if x.document.startswith("text ")}
        if len(texts) > 1:
            raise UserError(f"The files have different documents in row {number}. Sort them alike.")
        if others:
            ours = ours._replace(references=[text for x in others for text in x.references])
        elif type(cells[0]) is str:
            raise UserError(f"{path} has a summary a line. Name a file of references after it.")
        found.append(ours._replace(document=min(texts, default=ours.document)))
    if not (scored := [row for row in found if row.is_scored]):
        raise UserError(f"{path} has no references, so there is nothing to score. Add them.")
    if left_out := len(found) - len(scored):
        notice(f"{left_out} of {len(found)} rows are not scored: learned, or with no reference.")
    return scored
