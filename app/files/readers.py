"""From one file to its rows. Whatever a field looks like, it stays the text it was."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

from ...support.hub import check_fetched
from ...support.inputs import SURROGATE
from ...support.messages import UserError, notice, one_line, reading
from . import tables_in, text
from .columns import Columns, listed

Record = tuple[str, Any]  # where it is, for messages, and its fields by name
LINE_PAIRS = {".source": ".target", ".src": ".tgt"}


class Number(str):
    """A number in JSON, as it was spelled."""


parse_json = partial(json.loads, parse_int=Number, parse_float=Number, strict=False)


class Row(NamedTuple):
    id: str
    document: str
    summaries: tuple[str, ...]  # as the file has them: none, one or several, and perhaps empty

    @property
    def references(self) -> list[str]:
        return list(filter(str.strip, self.summaries))

    @property
    def summary(self) -> str:
        """The one to train on."""
        return next(iter(self.references), "")


# ---- From records to rows. -----------------------------------------------------------------------


def as_text(value: Any, where: str, column: str | None) -> str:
    if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
        value = " ".join(value)
    if isinstance(value, list | dict | bytes):
        remedy = 'Make it a string or a list of strings. From pandas, write orient="records".'
        raise UserError(f"{where}: {column!r} is a {type(value).__name__}. {remedy}")
    missing = value is None or (isinstance(value, float) and isnan(value))  # as pandas writes it
    if len(value := "" if missing else str(value)) > text.MAX_CHARACTERS:
        raise text.too_long(f"{where}: {column!r}")
    if not value.isascii() and SURROGATE.search(value):
        raise UserError(f"{where}: {column!r} holds half of a surrogate pair. Remove it.")
    return value


def summaries(value: Any, where: str, column: str, columns: Columns) -> list[str]:
    if isinstance(value, list) and len(value) > 1 and not columns.summary_list:
        remedy = "--summary-list sentences for one summary, --summary-list alternatives for several"
        raise UserError(f"{where}: {column!r} is a list. Type {remedy}.")
    is_several = isinstance(value, list) and columns.summary_list == "alternatives"
    return [as_text(one, where, column) for one in (value if is_several else [value])]


def are_columns(cells: list[Any]) -> bool:
    return all(type(cell) is list and len(cell) == len(cells[0]) > 1 for cell in cells)


def to_rows(name: object, records: Iterable[Record], columns: Columns, after: int = 0) -> list[Row]:
    """Rows with no id are numbered, `after` those of earlier shards."""
    if isinstance(name, Path) and text.suffix(name) in LINE_PAIRS:  # nothing is guessed of these
        columns = replace(columns, source_column="document", target_column="")
    if not (opening := list(islice(records := iter(records), 2))):
        raise UserError(f"{name} has no rows. Add documents to it, or name another file.")
    rows, found, shorter, named_targets = list[Row](), {}, [], cache(columns.targets)
    for where, record in chain(opening, records):
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object. Write {{"document": ..., "summary": ...}}.')
        if (header := tuple(record)) not in found:
            found[header] = columns.find(header, where)
        source, targets, id_column = found[header]
        used = filter(None, [source, *targets, id_column])
        if len(opening) == 1 and source and are_columns([record[name] for name in used]):
            remedy = "Write an object for each row, with its document as one string."
            raise UserError(f"{name} is one object of lists: one row, or several? {remedy}")
        id = as_text(record.get(id_column), where, id_column) or str(after + len(rows) + 1)
        texts = [one for x in targets for one in summaries(record[x], where, x, columns)]
        rows.append(row := Row(id, as_text(record.get(source), where, source), tuple(texts)))
        summary = row.summary or next((str(record[x] or "") for x in named_targets(header)), "")
        if 0 < len(row.document) < len(summary):
            shorter.append(row.document)

    if columns.needs_documents and not columns.source_column and 2 * len(shorter) > len(rows):
        raise UserError(
            f"{name}: most of the column {source!r}, such as {one_line(shorter[0], 60)!r}, is "
            f"shorter than the summaries. The columns are {listed(header)}. Name that of the "
            "documents with --source-column."
        )
    if columns.reads_summaries and not any(targets for _, targets, _ in found.values()):
        notice(f"{name} has no summary column among {listed(header)}. Name any by --target-column.")
    return rows


# ---- From each format to records. ----------------------------------------------------------------


def json_lines(path: Path, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(text.lines(path, columns.encoding), 1):
        if line.strip():
            try:
                yield f"{path}, line {number}", parse_json(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{path}, line {number}, is not valid JSON ({getattr(error, 'msg', error)}). "
                    "Each line must be one whole object, in the encoding that --encoding names."
                ) from None


def json_file(path: Path, columns: Columns) -> Iterator[Record]:
    """A list of objects, perhaps under one key, or JSON Lines. Either goes by either suffix."""
    with text.opened(path, columns.encoding) as file:
        opening = file.read(1000)
        if text.suffix(path) != ".json" and not opening.lstrip().startswith("["):
            return json_lines(path, columns)
        try:
            content = parse_json((opening + file.read()).rstrip() or "[]")
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return json_lines(path, columns)
            problem = f"is not valid JSON ({error.msg})"
            raise UserError(f"{path}, line {error.lineno}, {problem}. Mend it.") from None
        except RecursionError:
            raise UserError(f"{path} is nested too deeply. Write a list of objects.") from None
    if isinstance(content, dict):
        lists = [x for x in content.values() if x and type(x) is list and type(x[0]) is dict]
        content = lists[0] if len(lists) == 1 else content
    return numbered(path, content if isinstance(content, list) else [content])


def numbered(name: object, records: Iterable[Any]) -> Iterator[Record]:
    return ((f"{name}, row {number}", record) for number, record in enumerate(records, 1))


def arrow_rows(name: object, dataset: Any) -> Iterator[Record]:
    batches = dataset.with_format("arrow").iter(1000)
    return numbered(name, (record for batch in batches for record in batch.to_pylist()))


def parquet(path: Path, _: Columns) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile  # it comes with `datasets`

    def counted(batches: Iterable[Any], size: int = 0) -> Iterator[Any]:
        for batch in batches:  # the sizes that it declares count a repeated value once
            text.check_unpacked(path, size := size + batch.nbytes)
            yield from batch.to_pylist()

    remedy = "Write it again"
    with reading(path, remedy), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        text.check_unpacked(path, sum(group.total_byte_size for group in groups))
        yield from numbered(path, counted(file.iter_batches(100)))


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").exists() and (path / "dataset_info.json").exists()


def saved_dataset(path: Path, _: Columns) -> Iterator[Record]:
    """One split, as save_to_disk of the datasets library writes it."""
    from datasets import load_from_disk

    with reading(path, "Save it again"):
        yield from arrow_rows(path, load_from_disk(path))


def line_pairs(path: Path, columns: Columns) -> Iterator[Record]:
    """train.source and train.target, a text a line. Without the second, no references."""
    stem = path.name.lower().removesuffix(".gz").removesuffix(text.suffix(path))
    other = stem + LINE_PAIRS[text.suffix(path)]
    targets = [f for f in sorted(path.parent.iterdir()) if f.name.lower() in (other, other + ".gz")]
    paths = [path, *targets[:1]]
    for lines in text.aligned(paths, [text.whole_lines(x, columns.encoding) for x in paths]):
        yield str(path), {"document": lines[0], "summary": "".join(lines[1:])}


# A new format is a function like those above, and a line here.
FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], json_file),
    **dict.fromkeys([".csv", ".tsv"], tables_in.records),
    ".xlsx": tables_in.workbook,
    ".parquet": parquet,
    **dict.fromkeys(LINE_PAIRS, line_pairs),
}


def is_readable(path: Path) -> bool:
    return text.suffix(path) in FORMATS or is_saved_dataset(path)


def records(path: Path, columns: Columns) -> Iterator[Record]:
    check_fetched(path)
    if not is_readable(path):
        remedy = "If it holds JSON Lines, rename it to .jsonl, and if a table, to .tsv or .csv."
        raise UserError(f"{path} is of no type that we read. Use {', '.join(FORMATS)}. {remedy}")
    return (saved_dataset if is_saved_dataset(path) else FORMATS[text.suffix(path)])(path, columns)


def read(path: Path, columns: Columns, after: int = 0) -> list[Row]:
    return to_rows(path, records(path, columns), columns, after)
