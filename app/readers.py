"""From one file of pairs to rows. Whatever a field looks like, it stays the text it was."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

from . import tables, text
from .columns import Columns, listed
from .console import UserError, cause, note

Record = tuple[str, Any]  # where it is, for messages, and its fields by name
parse_json = partial(json.loads, parse_int=str, parse_float=str, strict=False)


class Row(NamedTuple):
    """Its text is UTF-8: as a str, one curly quote would double the size of a whole article."""

    id: str
    document: bytes
    summary: bytes  # empty where there is no reference


class Prediction(NamedTuple):
    id: str
    prediction: str
    reference: str


def as_utf8(value: Any, where: str, column: str | None) -> bytes:
    if isinstance(value, list | dict | bytes):
        hint = ' (from pandas, write with orient="records")' * isinstance(value, dict)
        raise UserError(
            f"{where}: {column!r} is a {type(value).__name__}. Make it one string{hint}."
        )
    missing = value is None or (isinstance(value, float) and isnan(value))  # as pandas writes it
    value = "" if missing else str(value)
    if len(value) > text.MAX_CHARACTERS:
        raise text.too_long(f"{where}: {column!r}")
    try:
        return value.encode()
    except UnicodeError:
        raise UserError(f"{where}: {column!r} holds half of a surrogate pair. Remove it.") from None


def to_rows(records: Iterable[Record], columns: Columns, first_id: int = 1) -> list[Row]:
    rows: list[Row] = []
    found: dict[tuple[str, ...], tuple[str, str | None, str | None]] = {}
    for where, record in records:
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object. Write {{"document": ..., "summary": ...}}.')
        header = tuple(record)
        if header not in found:
            found[header] = columns.find(header, where)
        document, summary, id = (as_utf8(record.get(name), where, name) for name in found[header])
        rows.append(Row(id.decode() or str(first_id + len(rows)), document, summary))
    if found and not any(summary for _, summary, _ in found.values()):
        note(
            f"No summary column is found among {listed(header)} "
            f"({where.rpartition(',')[0]}). If there is one, name it with --target-column."
        )
    return rows


def json_lines(path: Path, encoding: str, remedy: str = "") -> Iterator[Record]:
    remedy = remedy or "Each line must be one whole object, in the encoding that --encoding names."
    for number, line in enumerate(text.lines(path, encoding), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", parse_json(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, line {number}, is not valid JSON ({getattr(error, 'msg', error)}). "
                    f"{remedy}"
                ) from None


def opens_a_list(path: Path, encoding: str) -> bool:
    with text.opened(path, encoding) as file:
        return file.read(1000).lstrip().startswith("[")


def json_file(path: Path, encoding: str) -> Iterator[Record]:
    """A list of objects, perhaps under one key; or JSON Lines, which often go by this suffix."""
    with text.opened(path, encoding) as file:
        try:
            content = parse_json(file.read().rstrip() or "[]")
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise UserError(
                    f"{path}, line {error.lineno}, is not valid JSON ({error.msg}). Mend it."
                ) from None
            content = None
    if content is None:
        yield from json_lines(path, encoding)
        return
    if isinstance(content, dict):
        lists = [
            v for v in content.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        content = lists[0] if len(lists) == 1 else content
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"{path}, row {number}", record


def parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # it comes with `datasets`

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            records = (record for batch in file.iter_batches(1000) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not whole Parquet ({cause(error)}). Write it again.") from error


def aligned(path: Path, encoding: str) -> Iterator[Record]:
    """fairseq's layout: train.source and train.target. Without the second, no references."""
    targets = [f for f in path.parent.iterdir() if f.name.lower() == f"{path.stem}.target".lower()]
    if targets:
        pairs = text.aligned_lines(path, targets[0], encoding)
    else:
        pairs = ((line.rstrip("\r\n"), "") for line in text.lines(path, encoding))
    for document, summary in pairs:
        yield str(path), {"document": document, "summary": summary}


SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".source")


def read(path: Path, encoding: str, columns: Columns, first_id: int = 1) -> list[Row]:
    records: Iterator[Record]
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" if not opens_a_list(path, encoding):
            records = json_lines(path, encoding)
        case ".json" | ".jsonl" | ".ndjson":
            records = json_file(path, encoding)
        case ".csv" | ".tsv":
            records = tables.records(path, encoding, columns)
        case ".parquet":
            records = parquet(path)
        case ".source":
            records, columns = aligned(path, encoding), Columns()
        case _:
            raise UserError(
                f"{path} is of no type that we read. Use {', '.join(SUFFIXES)}. A table saved as "
                "text need only be renamed to .tsv."
            )
    if not (rows := to_rows(records, columns, first_id)):
        raise UserError(f"{path} has no rows. Add documents to it, or name another file.")
    return rows


def read_predictions(path: Path, references: Path | None, encoding: str) -> list[Prediction]:
    """Two text files, line for line; or one predictions.jsonl, or the run that holds it."""
    usage = (
        "Give one predictions.jsonl alone, or two text files: predictions, then references. To "
        "compare, add --against with other predictions in the same form."
    )
    if references:
        for file in path, references:
            if file.is_dir() or file.suffix.lower() == ".jsonl":
                kind = "a folder" if file.is_dir() else "JSON Lines"
                raise UserError(f"{file} is {kind}. {usage}")
        pairs = text.aligned_lines(path, references, encoding)
        return [Prediction(str(number), *pair) for number, pair in enumerate(pairs, 1)]

    rows: list[Prediction] = []
    if path.is_dir():
        path /= "predictions.jsonl"
        if not path.exists():
            raise UserError(f"{path.parent} has no {path.name}. Name a run that has finished.")
    for where, record in json_lines(path, encoding, remedy=usage):
        if not isinstance(record, dict) or not {"prediction", "reference"} <= record.keys():
            raise UserError(f"{where} lacks a prediction or a reference. {usage}")
        texts = [as_utf8(record[key], where, key).decode() for key in ("prediction", "reference")]
        rows.append(Prediction(str(record.get("id", len(rows) + 1)), *texts))
    return rows
