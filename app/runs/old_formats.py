"""A run that an earlier release began goes on with the rows that it began with.

                    rows that were held out together      rows that left training
    format 1        those with the very same document     none
    format 2        those with the same document or       those with a held-out document
                    long summary, punctuation included

What it has learned by today's rule is still never scored.
"""

import zlib
from contextlib import suppress
from pathlib import Path

from ... import Summarizer
from ...model import Config
from ...support.hashing import digest
from ...support.leakage import LONG_SUMMARY, TrainingData, old_document_hash, story_hashes
from ...support.loading import load_learned
from ...support.messages import UserError, suppress_notices
from ...support.scores import WORD
from ...support.settings import Settings, pick
from ...support.stored import read_json
from ..files import corpus
from ..files.columns import Columns
from ..files.corpus import Splits
from ..files.rows import Row
from ..options import READING
from .folder import first_format


def load_splits(version: int, settings: Settings) -> Splits:
    columns = Columns(**{name: value for name, value in pick(READING, settings).items() if value})
    keys = keys_of_format_1 if version == 1 else keys_of_format_2
    with suppress_notices():
        splits = corpus.load_splits(settings["dataset"], columns, keys=keys)
    return splits | {"train": splits["train"][: settings.get("train_limit")]}


def keys_of_format_1(rows: list[Row]) -> list[int]:
    return [zlib.crc32(row.document.encode()) for row in rows]


def keys_of_format_2(rows: list[Row]) -> list[int]:
    def hashes(row: Row) -> list[str]:
        found = [old_document_hash(row.document)] if row.document.strip() else []
        if len(WORD.findall(row.summary)) >= LONG_SUMMARY:
            found.append(f"summary {old_document_hash(row.summary)}")
        return found

    return corpus.group_keys(rows, [hashes(row) for row in rows])


def training_data(version: int, splits: Splits) -> TrainingData:
    pairs = corpus.pairs_of(splits, "train")
    if version == 2:
        scored = splits["validation"] + splits["test"]
        held_out = {old_document_hash(row.document) for row in scored}
        pairs = [pair for pair in pairs if old_document_hash(pair[0]) not in held_out]
    hashes = {one for document, summary in pairs for one in story_hashes(document, [summary])}
    return TrainingData(pairs, corpus.pairs_of(splits, "validation"), hashes)


def data_fingerprints(version: int, splits: Splits) -> dict[str, str]:
    fingerprint = fingerprint_of_format_1 if version == 1 else corpus.fingerprint
    return {f"{name} data": fingerprint(rows) for name, rows in splits.items()}


def fingerprint_of_format_1(rows: list[Row]) -> str:
    parts = []
    for row in rows:
        summary = row.summaries[0] if len(row.summaries) == 1 else ""
        parts += [text.encode() + b"\xff" for text in (row.id, row.document, summary)]
    return f"{len(rows)} rows, {digest(parts)}"


def model_fingerprint_of_format_1(model: Summarizer | Config) -> str:
    """A model from scratch, which is given by its Config, had no fingerprint."""
    tensors = model.model.state_dict().values() if isinstance(model, Summarizer) else []
    return digest(x.flatten()[:256].numpy().data for x in tensors)


def learned(folder: Path) -> set[str]:
    """What a run of format 1 was trained on. The first kept no hashes, so their data is read."""
    if hashes := load_learned(folder / "model"):
        return hashes
    with suppress(UserError, OSError, ValueError, KeyError):  # it is no such run
        record = read_json(folder / "run.json")
        record = record.get("version_1", record)  # where release 0.2 has gone on with it
        if first_format(record) == 1:
            rows = load_splits(1, record["settings"])["train"]
            if record["fingerprints"]["train data"].startswith(fingerprint_of_format_1(rows)):
                return {old_document_hash(row.document) for row in rows}
    return set()
