"""From whatever --dataset names to its train, validation and test rows."""

import re
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path

from ...support.hub import HUB_NAME
from ...support.leakage import digest, mark
from ...support.messages import UserError, cause, notice, one_line
from ...support.scores import WORD
from ..options import is_ours
from . import demo, headlines, readers, text
from .columns import Columns
from .readers import Row

SPLITS = ("train", "validation", "test")
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("validation", "val", "valid", "dev"), "validation")
HUB = {"xsum": "EdinburghNLP/xsum", "cnndm": "abisee/cnn_dailymail:3.0.0"}
SHARD = re.compile(r"-\d+-of-(\d+)(?:-[0-9a-f]+)?")  # the Hub may add a hash
OTHER_DATA = {".xls", ".ods", ".txt", ".gz", ".zip", ".bz2", ".xz", ".zst", ".target", ".tgt"}
LONG = 6  # words. Two documents that share so long a summary tell the same story

Sources = dict[str, Callable[[], list[Row]]]  # for each split that exists, how to read it


def split_of(name: str) -> str | None:
    """train.csv, xsum_val.jsonl and test-00000-of-00002.parquet each name one split."""
    named = {SPLIT_WORDS[w] for w in re.findall("[a-z]+", name.lower()) if w in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def folder_sources(folder: Path, columns: Columns, wanted: Sequence[str]) -> Sources:
    def read(files: list[Path]) -> list[Row]:
        if len({SHARD.sub(r"*\1", file.name) for file in files}) > 1:
            names = " and ".join(file.name for file in files[:3])
            raise UserError(f"{folder} has {names} for one split. Move all but one elsewhere.")
        if (shard := SHARD.search(files[0].name)) and int(shard[1]) != len(files):
            problem = f"is one of {int(shard[1])} shards, but there are {len(files)}"
            raise UserError(f"{files[0]} {problem}. Copy the whole split again.")
        rows: list[Row] = []
        for file in files:
            rows += readers.read(file, columns, after=len(rows))
        return rows

    files, unreadable, unused = dict[str, list[Path]](), {}, []
    for file in sorted(f for f in folder.iterdir() if not f.name.startswith((".", "~"))):
        split = split_of(file.stem)
        if split and readers.is_readable(file):
            files.setdefault(split, []).append(file)
        elif split and file.suffix.lower() in OTHER_DATA:
            unreadable[split] = [file]  # refused when its turn comes, rather than passed over
        elif (split or readers.is_readable(file)) and file.name != "dataset_dict.json":
            unused.append(file.name)
    if not files and (folder / "data").is_dir():  # the layout of a data set cloned from the Hub
        return folder_sources(folder / "data", columns, wanted)
    files, names = unreadable | files, one_line(", ".join(unused), 200)
    if unused and "train" not in files and (absent := [x for x in wanted if x not in files]):
        remedy = f"Rename one of them to {absent[0]}, with its suffix, or give --dataset its path."
        raise UserError(f"{folder} has no {absent[0]} split, but it has {names}. {remedy}")
    if unused:
        notice(f"Not read from {folder}: {names}.")
    return {split: partial(read, paths) for split, paths in files.items()}


def hub_sources(name: str, columns: Columns) -> Sources:
    import datasets

    def read(split: str) -> list[Row]:
        where = f"{name}, {split}"
        return readers.to_rows(where, readers.arrow_rows(where, loaded[split]), columns)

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


def groups(*keys: Sequence[Hashable]) -> list[int]:
    """For each row, the first row that it is joined to by shared keys. An empty key joins none."""
    joined = list(range(len(keys[0])))

    def first_of(row: int) -> int:
        while joined[row] != row:
            joined[row] = joined[joined[row]]
            row = joined[row]
        return row

    for column in keys:
        seen: dict[Hashable, int] = {}
        for row, key in enumerate(column):
            low, high = sorted([first_of(row), first_of(seen.setdefault(key, row) if key else row)])
            joined[high] = low
    return list(map(first_of, range(len(joined))))


def story_keys(rows: list[Row]) -> list[int]:
    """A hash that is the same for rows that share a document or a long summary."""
    documents = [row.document.strip() and mark(row.document) for row in rows]
    summaries = [len(WORD.findall(row.summary)) >= LONG and mark(row.summary) for row in rows]
    stories, members = groups(documents, summaries), dict[int, set[str]]()
    for story, row in zip(stories, rows, strict=True):
        members.setdefault(story, set()).add(row.document)
    keys = {story: zlib.crc32("".join(sorted(x)).encode()) for story, x in members.items()}
    return [keys[story] for story in stories]


def hold_out(rows: list[Row], missing: list[str], keys: list[int]) -> dict[str, list[Row]]:
    """Cut the missing splits from the training rows, by keys that no seed or order can change."""
    keyed = list(zip(keys, rows, strict=True))
    usable = sorted({key for key, row in keyed if row.document.strip() and row.summary})
    if len(usable) <= len(missing):
        raise UserError(
            f"Only {len(usable)} distinct documents have a summary: too few to hold out a "
            f"{' and a '.join(missing)} split. Add rows, or name the summaries' --target-column."
        )
    size = min(1000, max(1, len(usable) // 10))
    homes = {key: split for i, split in enumerate(missing) for key in usable[i * size :][:size]}
    splits: dict[str, list[Row]] = {split: [] for split in ("train", *missing)}
    for key, row in keyed:
        splits[homes.get(key, "train")].append(row)
    for split in missing:
        notice(f"There is no {split} split, so {len(splits[split])} training rows are held out.")
    return splits


def load(
    name: str,
    columns: Columns,
    wanted: Sequence[str] = SPLITS,
    keys: Callable[[list[Row]], list[int]] = story_keys,
) -> dict[str, list[Row]]:
    """The wanted splits, read and checked in full. One file asked for one split is all of it."""
    path, on_hub = Path(name).expanduser(), HUB_NAME.fullmatch(name.partition(":")[0])
    if name == "demo":
        return demo.corpus()
    if is_ours(name, "headlines"):
        return headlines.corpus()
    if name in HUB:
        sources = hub_sources(HUB[name], columns)
    elif path.is_dir() and not readers.is_saved_dataset(path):
        sources = folder_sources(path, columns, wanted)
    elif path.exists() and len(wanted) == 1:
        return {wanted[0]: readers.read(path, columns)}
    elif path.exists():
        sources = {"train": partial(readers.read, path, columns)}
    elif on_hub and text.suffix(path) not in readers.FORMATS:
        sources = hub_sources(name, columns)
    else:
        kinds = "a path, a Hub name such as owner/name, or one of xsum, cnndm, headlines and demo"
        raise UserError(f"There is no file or folder {name}. Give --dataset {kinds}.")

    splits, missing = {}, [split for split in SPLITS if split not in sources]
    if "train" in missing and (absent := [split for split in wanted if split in missing]):
        remedy = f"Add a file such as {absent[0]}.jsonl, or give --dataset the path of one file."
        raise UserError(f"{name} has no {absent[0]} split. {remedy}")
    if missing and {"train", *missing} & set(wanted):
        splits = hold_out(rows := sources["train"](), missing, keys(rows))
    return {split: splits.get(split) or sources[split]() for split in wanted}


def fingerprint(rows: list[Row]) -> str:
    return f"{len(rows)} rows, {digest(repr(tuple(row)) for row in rows)}"
