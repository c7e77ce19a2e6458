"""From whatever --dataset names to its train, validation and test rows."""

import re
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..console import UserError, cause, note, one_line
from ..core import convert_weights
from ..settings import Options, is_ours
from ..storage import digest
from . import demo, headlines, readers, text
from .columns import Columns
from .readers import Row

SPLITS = ("train", "validation", "test")
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("validation", "val", "valid", "dev"), "validation")
HUB = {"xsum": "EdinburghNLP/xsum", "cnndm": "abisee/cnn_dailymail:3.0.0"}
SHARD = re.compile(r"-\d+-of-(\d+)(?:-[0-9a-f]+)?")  # the Hub may add a hash
OTHER_DATA = {".xls", ".ods", ".txt", ".gz", ".zip", ".bz2", ".xz", ".zst", ".target", ".tgt"}
SEPARATOR = b"\xff"  # no UTF-8 text holds it

Sources = dict[str, Callable[[], list[Row]]]  # for each split that exists, how to read it


class Pairs(Sequence[tuple[str, str]]):
    """Rows as the (document, summary) strings that data.py takes."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        row = self.rows[index]
        return row.document.decode(), row.summary.decode()


def split_of(name: str) -> str | None:
    """train.csv, xsum_val.jsonl and test-00000-of-00002.parquet each name one split."""
    named = {SPLIT_WORDS[w] for w in re.findall("[a-z]+", name.lower()) if w in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def folder_sources(folder: Path, encoding: str, columns: Columns) -> Sources:
    def read(files: list[Path]) -> list[Row]:
        if len({SHARD.sub(r"*\1", file.name) for file in files}) > 1:
            names = " and ".join(file.name for file in files[:3])
            raise UserError(f"{folder} has {names} for the same split. Join them, or move one.")
        if (shard := SHARD.search(files[0].name)) and int(shard[1]) != len(files):
            problem = f"is one of {int(shard[1])} shards, but there are {len(files)}"
            raise UserError(f"{files[0]} {problem}. Copy the whole split again.")
        rows: list[Row] = []
        for file in files:
            rows += readers.read(file, encoding, columns, first_id=len(rows) + 1)
        return rows

    files: dict[str, list[Path]] = {}
    unreadable: dict[str, list[Path]] = {}
    unused = []
    for file in sorted(f for f in folder.iterdir() if not f.name.startswith((".", "~"))):
        split = split_of(file.stem)
        if split and readers.is_readable(file):
            files.setdefault(split, []).append(file)
        elif split and file.suffix.lower() in OTHER_DATA:
            unreadable[split] = [file]  # refused when its turn comes, rather than passed over
        elif (split or readers.is_readable(file)) and file.name != "dataset_dict.json":
            unused.append(file.name)
    if not files and (folder / "data").is_dir():  # the layout of a data set cloned from the Hub
        return folder_sources(folder / "data", encoding, columns)
    if unused:
        note(f"Not read from {folder}: {one_line(', '.join(unused), 200)}.")
    return {split: partial(read, paths) for split, paths in (unreadable | files).items()}


def hub_sources(name: str, columns: Columns) -> Sources:
    import datasets

    def read(split: str) -> list[Row]:
        batches = loaded[split].with_format("arrow").iter(1000)
        if not (rows := readers.to_rows(readers.arrow_rows(f"{name}, {split}", batches), columns)):
            raise UserError(f"The {split} split of {name} has no rows. Name another data set.")
        return rows

    repository, _, config = name.partition(":")
    try:
        loaded = datasets.load_dataset(repository, config or None)
    except Exception as error:  # it passes on the errors of every library beneath it
        raise UserError(
            f"{repository} is not a file or folder here, and the Hugging Face Hub did not deliver "
            f"it ({cause(error)}). Check the name and the connection; a configuration goes after a "
            "colon. Or give --dataset a folder of splits."
        ) from error
    named = [split for split in loaded if split.lower() in SPLIT_WORDS]
    return {SPLIT_WORDS[split.lower()]: partial(read, split) for split in named}


def hold_out(rows: list[Row], missing: list[str]) -> dict[str, list[Row]]:
    """Cut the missing splits from the training rows.

    A hash of the document chooses them, so neither the seed nor the order of the rows matters,
    and copies of one document stay together.
    """
    keys = [zlib.crc32(row.document) for row in rows]
    usable = sorted({key for key, row in zip(keys, rows, strict=True) if is_complete(row)})
    if len(usable) <= len(missing):
        raise UserError(
            f"Only {len(usable)} distinct documents have a summary: too few to hold out a "
            f"{' and a '.join(missing)} split. Add rows, or name the summaries' --target-column."
        )
    size = min(1000, max(1, len(usable) // 10))
    homes = {key: split for i, split in enumerate(missing) for key in usable[i * size :][:size]}
    splits: dict[str, list[Row]] = {split: [] for split in ("train", *missing)}
    for key, row in zip(keys, rows, strict=True):
        splits[homes.get(key, "train")].append(row)
    for split in missing:
        note(f"There is no {split} split, so {len(splits[split])} training rows are held out.")
    return splits


def is_folder_of_splits(path: Path) -> bool:
    return path.is_dir() and not readers.is_saved_dataset(path)


def load(options: Options, wanted: Sequence[str]) -> dict[str, list[Row]]:
    """The wanted splits, read and checked in full. One file asked for one split is all of it."""
    name, path = options.dataset, Path(options.dataset).expanduser()
    on_hub = convert_weights.HUB_NAME.fullmatch(name.partition(":")[0])
    columns = Columns(options.source_column, options.target_column, options.summary_list)
    if name == "demo":
        return demo.corpus()
    if is_ours(name, "headlines"):
        return headlines.corpus()
    if name in HUB:
        sources = hub_sources(HUB[name], columns)
    elif is_folder_of_splits(path):
        sources = folder_sources(path, options.encoding, columns)
    elif path.exists():
        only = wanted[0] if len(wanted) == 1 else "train"
        sources = {only: partial(readers.read, path, options.encoding, columns)}
    elif on_hub and text.suffix(path) not in readers.SUFFIXES:
        sources = hub_sources(name, columns)
    else:
        kinds = "a path, a Hub name such as owner/name, or one of xsum, cnndm, headlines and demo"
        raise UserError(f"There is no file or folder {name}. Give --dataset {kinds}.")

    splits: dict[str, list[Row]] = {}
    missing = [split for split in SPLITS if split not in sources]
    if "train" in missing and (absent := [split for split in wanted if split in missing]):
        remedy = f"Add a file such as {absent[0]}.jsonl, or give --dataset the path of one file."
        raise UserError(f"{name} has no {absent[0]} split. {remedy}")
    if missing and {"train", *missing} & set(wanted):
        splits = hold_out(sources["train"](), missing)
        if options.split == "train":
            note("Warning: --split train leaves those rows out. For all, evaluate the file itself.")
    return {split: splits.get(split) or sources[split]() for split in wanted}


def is_complete(row: Row) -> bool:
    return bool(row.document.strip() and row.summary.strip())


def trainable(rows: list[Row], split: str) -> Pairs:
    complete = list(filter(is_complete, rows))
    if not complete:
        remedy = "Add them, or name their columns with --source-column and --target-column."
        raise UserError(f"No {split} row has both a document and a summary. {remedy}")
    if skipped := len(rows) - len(complete):
        note(f"Skipping {skipped} of {len(rows)} {split} rows, whose document or summary is empty.")
    return Pairs(complete)


def fingerprint(rows: list[Row]) -> str:
    """Alternatives come last, so that it begins as it did when they were not yet read."""
    parts = ((x.id.encode(), x.document, b"" if x.alternatives else x.summary) for x in rows)
    found = f"{len(rows)} rows, {digest(SEPARATOR.join([*part, b'']) for part in parts)}"
    if any(row.alternatives for row in rows):
        found += f", {digest(repr(row.alternatives).encode() for row in rows)}"
    return found
