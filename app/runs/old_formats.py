"""Runs of format 1 cut a file into splits by its exact documents, and took other fingerprints."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import Summarizer
from ...support.leakage import TRAINED_ON, digest, mark
from ...support.loading import read_json
from ...support.messages import UserError, suppress_notices
from ...support.settings import pick
from ..files import corpus
from ..files.columns import Columns
from ..files.readers import Row
from ..options import READING


def splits_of(settings: dict[str, Any]) -> dict[str, list[Row]]:
    def keys(rows: list[Row]) -> list[int]:
        return [zlib.crc32(row.document.encode()) for row in rows]

    columns = Columns(**{name: x for name, x in pick(READING, settings).items() if x})
    with suppress_notices():
        splits = corpus.load(settings["dataset"], columns, keys=keys)
    return splits | {"train": splits["train"][: settings.get("train_limit")]}


def fingerprint(rows: list[Row]) -> str:
    texts = ((x.id, x.document, "".join(x.summaries) * (len(x.summaries) == 1)) for x in rows)
    parts = (text.encode() + b"\xff" for row in texts for text in row)
    return f"{len(rows)} rows, {digest(parts)}"


def fingerprints(settings: dict[str, Any], start: Summarizer | None) -> dict[str, str]:
    found = {f"{name} data": fingerprint(rows) for name, rows in splits_of(settings).items()}
    tensors = start.model.state_dict().values() if start else ()
    return found | {"starting model": digest(x.flatten()[:256].numpy().data for x in tensors)}


def learned(folder: Path) -> set[str]:
    """What such a run was trained on. The first of them kept no marks, so their data is read."""
    if (folder / "model" / TRAINED_ON).exists():
        return set((folder / "model" / TRAINED_ON).read_text().split())
    with suppress(UserError, OSError, ValueError, KeyError):  # it is no such run
        record = read_json(folder / "run.json")
        if (record := record.get("version_1", record))["format_version"] == 1:
            rows = splits_of(record["settings"])["train"]
            if record["fingerprints"]["train data"].startswith(fingerprint(rows)):
                return {mark(row.document) for row in rows}
    return set()
