"""Our own files: writing so that a crash damages nothing, and explaining one that is damaged."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from .console import UserError, cause, is_out_of_memory
from .core import model

BUGS = NameError, AttributeError, ImportError, AssertionError  # no file's content is to blame


def digest(parts: Iterable[bytes]) -> str:
    found = hashlib.sha256()
    for part in parts:
        found.update(part)
    return found.hexdigest()[:16]


def hashed_folder(name: str, key: object) -> Path:
    return Path("runs", f"{name}-{digest([repr(key).encode()])[:8]}")


@contextmanager
def reading(what: Path | str, remedy: str = "") -> Iterator[None]:
    """The one rule for a damaged file: whatever goes wrong while it is read and checked."""
    try:
        yield
    except Exception as error:  # the tokenizers library raises nothing more specific
        if isinstance(error, (UserError, PermissionError, *BUGS)) or is_out_of_memory(error):
            raise
        detail = f"it has no {error}" if type(error) is KeyError else cause(error)[:120]
        remedy = remedy or "Restore it from a copy, or start afresh with another --out"
        raise UserError(f"{what} is missing, truncated or damaged ({detail}). {remedy}.") from error


def check_version(stored: dict[str, Any], path: Path, newest: int) -> None:
    if stored["format_version"] > newest:
        raise UserError(f"{path} was written by a newer release. Upgrade R-TeaFor to open it.")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explain a failed write. Torch and safetensors report one with errors of their own."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"Cannot write in {folder} ({cause(error)}). Check its path, its permissions and the "
            "disk's free space, then type the command again. What was saved before is intact."
        ) from error


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """model.staged, with a message where it fails."""
    with writing(folder), model.staged(folder) as stage:
        yield stage


def destination(name: str | Path) -> Path:
    """Where a typed path leads. While sub does not exist, sub/../x would not be seen to be x."""
    path = Path(name).expanduser()
    return path.resolve() if ".." in path.parts else path


def write_json(path: Path, value: Any) -> None:
    with staged(path.parent) as stage:
        (stage / path.name).write_text(json.dumps(value, indent=2))
