"""From one file, in any of our formats, to its records."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...data import Row
from ...support.files import check_fetched
from ...support.messages import UserError, reading
from . import tables_in, text
from .columns import Columns, plain
from .rows import LINE_PAIRS, Number, Record, to_rows

if TYPE_CHECKING:
    from datasets import Dataset
    from pyarrow import RecordBatch


parse_json = partial(json.loads, parse_int=Number, parse_float=Number, strict=False)


def numbered(name: str | Path, records: Iterable[object]) -> Iterator[Record]:
    for number, cells in enumerate(records, 1):
        yield Record(f"{name}, row {number}", cells)


def json_lines(path: Path, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(text.lines(path, columns.encoding), 1):
        if not line.strip():
            continue
        try:
            cells = parse_json(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}, line {number}, is not valid JSON ({getattr(error, 'msg', error)}). "
                "Each line must be one whole object, in the encoding that --encoding names."
            ) from None
        yield Record(f"{path}, line {number}", cells)


def json_file(path: Path, columns: Columns) -> Iterator[Record]:
    """One JSON value, or JSON Lines. Either goes by either suffix."""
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
    return numbered(path, objects_in(content, columns))


def objects_in(content: object, columns: Columns) -> list[object]:
    """The rows of a list of objects, or of objects by their ids. Either may be under one key."""
    if isinstance(content, list):
        return content
    if not isinstance(content, dict):
        return [content]
    if is_rows_by_id(content, columns):
        return [with_id(cells, id) for id, cells in content.items()]
    tables = [x for x in content.values() if is_list_of_objects(x) or is_rows_by_id(x, columns)]
    return objects_in(tables[0], columns) if len(tables) == 1 else [content]


def is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def is_rows_by_id(value: object, columns: Columns) -> bool:
    """As in {"id1": {"text": ..., "summary": ...}, "id2": ...}."""
    if not isinstance(value, dict) or not all(isinstance(x, dict) for x in value.values()):
        return False
    # pandas writes columns in this shape too, and then the outer keys are the columns' names.
    first: dict[str, object] = next(iter(value.values()), {})
    holds_texts = any(isinstance(cell, str) for cell in first.values())
    return holds_texts and not columns.known(list(value))


def with_id(cells: dict[str, object], id: str) -> dict[str, object]:
    return cells if "id" in map(plain, cells) else {"id": id, **cells}


def arrow_records(name: str | Path, dataset: "Dataset") -> Iterator[Record]:
    batches = dataset.with_format("arrow").iter(1000)
    return numbered(name, (cells for batch in batches for cells in batch.to_pylist()))


def parquet(path: Path, _: Columns) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile  # it comes with `datasets`

    def unpacked(batches: "Iterable[RecordBatch]") -> Iterator[object]:
        size = 0
        for batch in batches:  # the sizes that the file declares count a repeated value once
            size += batch.nbytes
            text.check_unpacked(path, size)
            yield from batch.to_pylist()

    remedy = "Write it again"
    with reading(path, remedy), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        text.check_unpacked(path, sum(group.total_byte_size for group in groups))
        yield from numbered(path, unpacked(file.iter_batches(100)))


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").exists() and (path / "dataset_info.json").exists()


def saved_dataset(path: Path, _: Columns) -> Iterator[Record]:
    """One split, as save_to_disk of the datasets library writes it."""
    from datasets import load_from_disk

    with reading(path, "Save it again"):
        yield from arrow_records(path, load_from_disk(path))


def line_pairs(path: Path, columns: Columns) -> Iterator[Record]:
    """train.source and train.target, a text a line. Without the second, no references."""
    stem = path.name.lower().removesuffix(".gz").removesuffix(text.suffix(path))
    name = stem + LINE_PAIRS[text.suffix(path)]
    targets = [x for x in sorted(path.parent.iterdir()) if x.name.lower() in (name, f"{name}.gz")]
    paths = [path, *targets[:1]]
    files = [text.whole_lines(file, columns.encoding) for file in paths]
    count = text.common_length(paths, files)
    documents = files[0]
    summaries = files[1] if targets else [""] * count
    for row in range(count):
        cells = {"document": documents[row], "summary": summaries[row]}
        yield Record(f"{path}, line {row + 1}", cells)


# A new format is a function like those above, and a line here.
FORMATS: dict[str, Callable[[Path, Columns], Iterator[Record]]] = {
    ".jsonl": json_file,
    ".ndjson": json_file,
    ".json": json_file,
    ".csv": tables_in.records,
    ".tsv": tables_in.records,
    ".xlsx": tables_in.workbook,
    ".parquet": parquet,
    **dict.fromkeys(LINE_PAIRS, line_pairs),
}


def is_readable(path: Path) -> bool:
    return text.suffix(path) in FORMATS or is_saved_dataset(path)


def records(path: Path, columns: Columns) -> Iterator[Record]:
    check_fetched(path)
    if is_saved_dataset(path):
        return saved_dataset(path, columns)
    if text.suffix(path) not in FORMATS:
        text.check_not_binary(path)
        remedy = "If it holds JSON Lines, rename it to .jsonl, and if a table, to .tsv or .csv."
        raise UserError(f"{path} is of no type that we read. Use {', '.join(FORMATS)}. {remedy}")
    return FORMATS[text.suffix(path)](path, columns)


def read(path: Path, columns: Columns, after: int = 0) -> list[Row]:
    return to_rows(path, records(path, columns), columns, after)
