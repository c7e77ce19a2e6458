"""From one file of pairs to rows. Whatever a field looks like, it stays the text it was."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

from ..console import UserError, note
from ..core import convert_weights
from ..storage import reading
from . import tables_in, text
from .columns import Columns, listed, plain, unnumbered

Record = tuple[str, Any]  # where it is, for messages, and its fields by name
LINE_PAIRS = {".source": ".target", ".src": ".tgt"}
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", *LINE_PAIRS)


class Number(str):
    """A number in JSON, as it was spelled."""


parse_json = partial(json.loads, parse_int=Number, parse_float=Number, strict=False)


class Row(NamedTuple):
    """Its text is UTF-8: as a str, one curly quote would double the size of a whole article."""

    id: str
    document: bytes
    summary: bytes  # empty where there is no reference. Of several, the first
    alternatives: tuple[bytes, ...] = ()  # all of them, where the file has room for several

    @property
    def references(self) -> list[str]:
        return [summary.decode() for summary in self.alternatives or [self.summary]]


class Prediction(NamedTuple):
    id: str
    prediction: str
    references: list[str]


def as_utf8(value: Any, where: str, column: str | None) -> bytes:
    if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
        value = " ".join(value)
    if isinstance(value, list | dict | bytes):
        remedy = 'Make it a string or a list of strings. From pandas, write orient="records".'
        raise UserError(f"{where}: {column!r} is a {type(value).__name__}. {remedy}")
    missing = value is None or (isinstance(value, float) and isnan(value))  # as pandas writes it
    value = "" if missing else str(value)
    if len(value) > text.MAX_CHARACTERS:
        raise text.too_long(f"{where}: {column!r}")
    try:
        return value.encode()
    except UnicodeError:
        raise UserError(f"{where}: {column!r} holds half of a surrogate pair. Remove it.") from None


def summaries(value: Any, where: str, column: str, columns: Columns) -> list[bytes]:
    if isinstance(value, list) and len(value) > 1 and not columns.summary_list:
        remedy = "--summary-list sentences for one summary, --summary-list alternatives for several"
        raise UserError(f"{where}: {column!r} is a list. Type {remedy}.")
    is_several = isinstance(value, list) and columns.summary_list == "alternatives"
    return [as_utf8(one, where, column) for one in (value if is_several else [value])]


def to_rows(records: Iterable[Record], columns: Columns, first_id: int = 1) -> list[Row]:
    rows: list[Row] = []
    found: dict[tuple[str, ...], tuple[str, list[str], str | None]] = {}
    for where, record in records:
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object. Write {{"document": ..., "summary": ...}}.')
        header = tuple(record)
        if header not in found:
            found[header] = columns.find(header, where)
        source, targets, id_column = found[header]
        id = as_utf8(record.get(id_column), where, id_column).decode() or str(first_id + len(rows))
        texts = [one for name in targets for one in summaries(record[name], where, name, columns)]
        is_numbered = not columns.target and any(plain(x) != unnumbered(x) for x in targets)
        several = tuple(filter(bytes.strip, texts)) if len(texts) > 1 or is_numbered else ()
        summary = (*several, *texts, b"")[0]
        rows.append(Row(id, as_utf8(record[source], where, source), summary, several))
    if found and columns.has_summaries and not any(targets for _, targets, _ in found.values()):
        among = f"{listed(header)} ({where.rpartition(',')[0]})"
        note(f"No summary column is found among {among}. Name any with --target-column.")
    return rows


def json_lines(path: Path, encoding: str, remedy: str = "") -> Iterator[Record]:
    remedy = remedy or "Each line must be one whole object, in the encoding that --encoding names."
    for number, line in enumerate(text.lines(path, encoding), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", parse_json(line)
            except (ValueError, RecursionError) as error:
                problem = f"is not valid JSON ({getattr(error, 'msg', error)})"
                raise UserError(f"{path}, line {number}, {problem}. {remedy}") from None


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
                problem = f"is not valid JSON ({error.msg})"
                raise UserError(f"{path}, line {error.lineno}, {problem}. Mend it.") from None
            content = None
        except RecursionError:
            raise UserError(f"{path} is nested too deeply. Write a list of objects.") from None
    if content is None:
        yield from json_lines(path, encoding)
        return
    if isinstance(content, dict):
        lists = [x for x in content.values() if x and type(x) is list and type(x[0]) is dict]
        content = lists[0] if len(lists) == 1 else content
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"{path}, row {number}", record


def arrow_rows(where: str, batches: Iterable[Any]) -> Iterator[Record]:
    records = (record for batch in batches for record in batch.to_pylist())
    return ((f"{where}, row {number}", record) for number, record in enumerate(records, 1))


def parquet(path: Path) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile  # it comes with `datasets`

    def counted(batches: Iterable[Any], size: int = 0) -> Iterator[Any]:
        for batch in batches:  # the sizes that it declares count a repeated value once
            text.check_unpacked(path, size := size + batch.nbytes)
            yield batch

    remedy = "Write it again"
    with reading(path, remedy), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        text.check_unpacked(path, sum(group.total_byte_size for group in groups))
        yield from arrow_rows(str(path), counted(file.iter_batches(100)))


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").exists() and (path / "dataset_info.json").exists()


def saved_dataset(path: Path) -> Iterator[Record]:
    """One split, as save_to_disk of the datasets library writes it."""
    from datasets import load_from_disk

    with reading(path, "Save it again"):
        yield from arrow_rows(str(path), load_from_disk(path).with_format("arrow").iter(1000))


def line_pairs(path: Path, encoding: str) -> Iterator[Record]:
    """train.source and train.target, a text a line. Without the second, no references."""
    stem = path.name.lower().removesuffix(".gz").removesuffix(text.suffix(path))
    other = stem + LINE_PAIRS[text.suffix(path)]
    targets = [f for f in sorted(path.parent.iterdir()) if f.name.lower() in (other, other + ".gz")]
    if targets:
        pairs = text.aligned_lines([path, targets[0]], encoding)
    else:
        pairs = ([line.rstrip("\r\n"), ""] for line in text.lines(path, encoding))
    for document, summary in pairs:
        yield str(path), {"document": document, "summary": summary}


def is_readable(path: Path) -> bool:
    return text.suffix(path) in SUFFIXES or is_saved_dataset(path)


def records(path: Path, encoding: str, columns: Columns) -> Iterator[Record]:
    if convert_weights.is_lfs_pointer(path):
        raise UserError(f"{path} is only a Git LFS pointer. Run: git lfs pull")
    match text.suffix(path):
        case _ if is_saved_dataset(path):
            return saved_dataset(path)
        case ".jsonl" | ".ndjson" if not opens_a_list(path, encoding):
            return json_lines(path, encoding)
        case ".json" | ".jsonl" | ".ndjson":
            return json_file(path, encoding)
        case ".csv" | ".tsv":
            return tables_in.records(path, encoding, columns)
        case ".xlsx":
            return tables_in.workbook(path, columns)
        case ".parquet":
            return parquet(path)
        case ".source" | ".src":
            return line_pairs(path, encoding)
    remedy = "If it holds JSON Lines, rename it to .jsonl, and if a table, to .tsv or .csv."
    raise UserError(f"{path} is of no type that we read. Use {', '.join(SUFFIXES)}. {remedy}")


def read(path: Path, encoding: str, columns: Columns, first_id: int = 1) -> list[Row]:
    columns = Columns() if text.suffix(path) in LINE_PAIRS else columns
    if not (rows := to_rows(records(path, encoding, columns), columns, first_id)):
        raise UserError(f"{path} has no rows. Add documents to it, or name another file.")
    return rows


def read_predictions(path: Path, references: list[Path], encoding: str) -> list[Prediction]:
    """Text files, line for line; or one predictions.jsonl, or the run that holds it."""
    usage = (
        "Give one predictions.jsonl alone, or text files: the predictions, then the references. To "
        "compare, add --against with other predictions in the same form."
    )
    if references:
        for file in path, *references:
            if file.is_dir() or text.suffix(file) == ".jsonl":
                kind = "a folder" if file.is_dir() else "JSON Lines"
                raise UserError(f"{file} is {kind}. {usage}")
        lines = enumerate(text.aligned_lines([path, *references], encoding), 1)
        return [Prediction(str(number), prediction, rest) for number, (prediction, *rest) in lines]

    rows: list[Prediction] = []
    if path.is_dir():
        path /= "predictions.jsonl"
        if not path.exists():
            raise UserError(f"{path.parent} has no {path.name}. Name a run that has finished.")
    for where, record in json_lines(path, encoding, remedy=usage):
        if not isinstance(record, dict) or not {"prediction", "reference"} <= record.keys():
            raise UserError(f"{where} lacks a prediction or a reference. {usage}")
        several = record.get("references") or [record["reference"]]
        if not isinstance(several, list) or isinstance(record["reference"], list):
            raise UserError(f'{where}: make "reference" a string, and "references" a list of all.')
        prediction, *rest = (as_utf8(x, where, "a text") for x in (record["prediction"], *several))
        id = str(record.get("id", len(rows) + 1))
        rows.append(Prediction(id, prediction.decode(), [one.decode() for one in rest]))
    return rows
