"""From whatever --dataset names to its train, validation and test rows."""

import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from pathlib import Path

from ...data import Pair
from ...support.hashing import digest
from ...support.hub import HUB_NAME
from ...support.inputs import as_pairs
from ...support.leakage import story_hashes
from ...support.messages import UserError, cause, notice, one_line
from ..options import is_ours
from . import demo, headlines, readers, text
from .columns import Columns
from .rows import Row, to_rows

SPLITS = ("train", "validation", "test")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
HUB = {"xsum": "EdinburghNLP/xsum", "cnndm": "abisee/cnn_dailymail:3.0.0"}
SHARD = re.compile(r"-\d+-of-(\d+)(?:-[0-9a-f]+)?")  # the Hub may add a hash
OTHER_DATA = {".xls", ".ods", ".txt", ".gz", ".zip", ".bz2", ".xz", ".zst", ".target", ".tgt"}

Splits = dict[str, list[Row]]
Sources = dict[str, Callable[[], list[Row]]]  # for each split that exists, how to read it
Keys = Callable[[list[Row]], list[int]]  # rows with the same key are held out together


def split_of(name: str) -> str | None:
    """train.csv, xsum_val.jsonl and test-00000-of-00002.parquet each name one split."""
    words = re.findall("[a-z]+", name.lower())
    named = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def folder_sources(folder: Path, columns: Columns, wanted: Sequence[str]) -> Sources:
    readable: dict[str, list[Path]] = {}
    unreadable = {}
    unused = []
    for file in sorted(folder.iterdir()):
        if file.name.startswith((".", "~")) or file.name == "dataset_dict.json":
            continue
        split = split_of(file.stem)
        if split and readers.is_readable(file):
            readable.setdefault(split, []).append(file)
        elif split and file.suffix.lower() in OTHER_DATA:
            unreadable[split] = [file]  # it is refused when its turn comes, not passed over
        elif split or readers.is_readable(file):
            unused.append(file.name)
    if not readable and (folder / "data").is_dir():  # the layout of a data set cloned from the Hub
        return folder_sources(folder / "data", columns, wanted)

    files = unreadable | readable
    names = one_line(", ".join(unused), 200)
    absent = [split for split in wanted if split not in files]
    if unused and absent and "train" not in files:
        remedy = f"Rename one of them to {absent[0]}, with its suffix, or give --dataset its path."
        raise UserError(f"{folder} has no {absent[0]} split, but it has {names}. {remedy}")
    if unused:
        notice(f"Not read from {folder}: {names}.")
    return {split: partial(read_shards, paths, columns) for split, paths in files.items()}


def read_shards(files: list[Path], columns: Columns) -> list[Row]:
    """One split, which is one file or all the shards of one."""
    if len({SHARD.sub(r"*\1", file.name) for file in files}) > 1:
        names = " and ".join(file.name for file in files[:3])
        raise UserError(f"{files[0].parent} has {names} for one split. Move all but one elsewhere.")
    shard = SHARD.search(files[0].name)
    if shard and int(shard[1]) != len(files):
        problem = f"is one of {int(shard[1])} shards, but there are {len(files)}"
        raise UserError(f"{files[0]} {problem}. Copy the whole split again.")
    rows: list[Row] = []
    for file in files:
        rows += readers.read(file, columns, after=len(rows))
    return rows


def hub_sources(name: str, columns: Columns) -> Sources:
    import datasets

    def read(split: str) -> list[Row]:
        where = f"{name}, {split}"
        return to_rows(where, readers.arrow_records(where, loaded[split]), columns)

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


# ---- Holding out the splits that are missing. ----------------------------------------------------


def groups(keys_of_rows: Sequence[Iterable[Hashable]]) -> list[int]:
    """For each row, the first row that a chain of shared keys joins it to. This is union-find."""
    parents = list(range(len(keys_of_rows)))

    def root_of(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]  # shorten the path for the next time
            row = parents[row]
        return row

    first_row_with: dict[Hashable, int] = {}
    for row, keys in enumerate(keys_of_rows):
        for key in keys:
            other = first_row_with.setdefault(key, row)
            earlier, later = sorted([root_of(row), root_of(other)])
            parents[later] = earlier
    return [root_of(row) for row in range(len(parents))]


def group_keys(rows: list[Row], hashes: list[list[str]]) -> list[int]:
    """A key for each group of rows that their hashes join. No seed and no order can change it."""
    group_of_row = groups(hashes)
    documents: dict[int, set[str]] = {}
    for group, row in zip(group_of_row, rows, strict=True):
        documents.setdefault(group, set()).add(row.document)
    keys = {group: zlib.crc32("".join(sorted(x)).encode()) for group, x in documents.items()}
    return [keys[group] for group in group_of_row]


def story_keys(rows: list[Row]) -> list[int]:
    return group_keys(rows, [story_hashes(row.document, row.references) for row in rows])


def hold_out(rows: list[Row], missing: list[str], keys: list[int]) -> Splits:
    """Cut the missing splits from the training rows. They get the rows with the lowest keys."""
    keyed = list(zip(keys, rows, strict=True))
    usable = sorted({key for key, row in keyed if row.document.strip() and row.summary})
    if len(usable) <= len(missing):
        raise UserError(
            f"Only {len(usable)} distinct documents have a summary: too few to hold out a "
            f"{' and a '.join(missing)} split. Add rows, or name the summaries' --target-column."
        )
    size = min(1000, max(1, len(usable) // 10))
    split_of_key = {}
    for number, split in enumerate(missing):
        for key in usable[number * size : (number + 1) * size]:
            split_of_key[key] = split

    splits: Splits = {split: [] for split in ("train", *missing)}
    for key, row in keyed:
        splits[split_of_key.get(key, "train")].append(row)
    for split in missing:
        notice(f"There is no {split} split, so {len(splits[split])} training rows are held out.")
    return splits


# ---- Any --dataset. ------------------------------------------------------------------------------


def load_splits(
    name: str, columns: Columns, wanted: Sequence[str] = SPLITS, keys: Keys = story_keys
) -> Splits:
    """The wanted splits, read and checked in full. One file asked for one split is all of it."""
    if name == "demo":
        return demo.corpus()
    if is_ours(name, "headlines"):
        return headlines.corpus()
    sources = sources_of(name, columns, wanted)
    missing = [split for split in SPLITS if split not in sources]
    absent = [split for split in wanted if split in missing]
    if absent and "train" in missing:
        remedy = f"Add a file such as {absent[0]}.jsonl, or give --dataset the path of one file."
        raise UserError(f"{name} has no {absent[0]} split. {remedy}")

    cut: Splits = {}
    if absent or (missing and "train" in wanted):
        rows = sources["train"]()
        cut = hold_out(rows, missing, keys(rows))
    return {split: cut.get(split) or sources[split]() for split in wanted}


def sources_of(name: str, columns: Columns, wanted: Sequence[str]) -> Sources:
    path = Path(name).expanduser()
    if name in HUB:
        return hub_sources(HUB[name], columns)
    if path.is_dir() and not readers.is_saved_dataset(path):
        return folder_sources(path, columns, wanted)
    if path.exists():
        read = partial(readers.read, path, columns)
        return dict.fromkeys(SPLITS, read) if len(wanted) == 1 else {"train": read}
    if HUB_NAME.fullmatch(name.partition(":")[0]) and text.suffix(path) not in readers.FORMATS:
        return hub_sources(name, columns)
    kinds = "a path, a Hub name such as owner/name, or one of xsum, cnndm, headlines and demo"
    raise UserError(f"There is no file or folder {name}. Give --dataset {kinds}.")


def pairs_of(splits: Splits, split: str) -> list[Pair]:
    return as_pairs([(row.document, row.summary) for row in splits[split]], split)


def fingerprint(rows: list[Row]) -> str:
    return f"{len(rows)} rows, {digest(repr(tuple(row)) for row in rows)}"
