"""Reading the JSON files of models and runs."""

import json
from pathlib import Path
from typing import Any

from .messages import UserError

Json = dict[str, Any]  # an object in a file, whose shape is not known until it has been checked


def read_json(path: Path) -> Json:
    """A file's entries, less those that are null. A missing file has none."""
    if not path.exists():
        return {}
    entries = dict(json.loads(path.read_bytes()))
    return {key: value for key, value in entries.items() if value is not None}


def read_versioned(path: Path, newest: int) -> Json:
    """One of our own files, which all say in which format they are."""
    return check_version(json.loads(path.read_bytes()), path, newest)


def check_version(stored: Json, path: Path, newest: int) -> Json:
    if stored["format_version"] > newest:
        raise UserError(f"{path} was written by a newer release. Upgrade R-TeaFor to open it.")
    return stored
