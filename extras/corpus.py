"""From whatever --dataset names, beyond the paper's two data sets, to its rows."""

import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from pathlib import Path

from ..data import DATASETS, SPLITS, Row, Splits, download
from ..support.files import HUB_NAME
from ..support.flags import Options
from ..support.leakage import Stories, end_to_end
from ..support.messages import UserError, notice, one_line
from . import demo, headlines
from .small_runs import is_ours
from .tables import readers, text
from .tables.columns import Columns
from .tables.rows import LINE_PAIRS, to_rows

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SHARD = re.compile(r"-\d+-of-(\d+)(?:-[0-9a-f]+)?")  # the Hub may add a hash
OTHER_DATA = {".xls", ".ods", ".txt", ".gz", ".zip", ".bz2", ".xz", ".zst", *LINE_PAIRS.values()}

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
    def read(split: str) -> list[Row]:
        where = f"{name}, {split}"
        return to_rows(where, readers.arrow_records(where, loaded[split]), columns)

    loaded = download(name)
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


def story_keys(rows: list[Row], stories: Stories) -> list[int]:
    return group_keys(rows, [stories.hashes(row.document, row.references) for row in rows])


def with_held_out(given: Splits, keys: Keys) -> Splits:
    """All three splits. Those that are missing get the training rows with the lowest keys."""
    missing = [split for split in SPLITS if split not in given]
    if not missing:
        return given
    keyed = list(zip(keys(given["train"]), given["train"], strict=True))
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
    return given | splits


# ---- Any --dataset. ------------------------------------------------------------------------------


def read_splits(options: Options, wanted: Sequence[str]) -> Splits:
    """For training, the splits that the data has, since a run holds out its own."""
    columns = Columns(**vars(options.reading), shows_guess=True)
    if len(wanted) == len(SPLITS):
        return given_splits(options.dataset, columns)
    if options.split == "all":
        return {"all": given_splits(options.dataset, columns)["train"]}
    return load_splits(options.dataset, columns, wanted)


def load_splits(name: str, columns: Columns, wanted: Sequence[str] = SPLITS) -> Splits:
    """The wanted splits, as training would cut them."""
    given = given_splits(name, columns, wanted)
    splits = given
    if "train" in given:
        splits = with_held_out(given, partial(story_keys, stories=Stories(end_to_end(given))))
    return {split: splits[split] for split in wanted}


def given_splits(name: str, columns: Columns, wanted: Sequence[str] = SPLITS) -> Splits:
    """Those that the wanted ones are, or will be cut from. They are read and checked in full."""
    if name == "demo":
        return demo.corpus()
    if is_ours(name, "headlines"):
        return headlines.corpus()
    sources = sources_of(name, columns, wanted)
    absent = [split for split in wanted if split not in sources]
    if absent and "train" not in sources:
        remedy = f"Add a file such as {absent[0]}.jsonl, or give --dataset the path of one file."
        raise UserError(f"{name} has no {absent[0]} split. {remedy}")
    needed = sources if absent or "train" in wanted else wanted
    return {split: sources[split]() for split in SPLITS if split in needed}


def sources_of(name: str, columns: Columns, wanted: Sequence[str]) -> Sources:
    path = Path(name).expanduser()
    if name in DATASETS:
        return hub_sources(DATASETS[name][0], columns)
    if path.is_dir() and not readers.is_saved_dataset(path):
        return folder_sources(path, columns, wanted)
    if path.exists():
        return {"train": partial(readers.read, path, columns)}
    if HUB_NAME.fullmatch(name.partition(":")[0]) and text.suffix(path) not in readers.FORMATS:
        return hub_sources(name, columns)
    kinds = "a path, a Hub name such as owner/name, or one of xsum, cnndm, headlines and demo"
    raise UserError(f"There is no file or folder {name}. Give --dataset {kinds}.")
