"""Our own files: writing so that a crash damages nothing, and explaining one that is damaged."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from .console import UserError, cause, is_out_of_memory

STAGE = ".partial"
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
    """Yields a scratch folder. Each file left in it replaces its namesake, whole or not at all."""
    stage, new = folder / STAGE, [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with writing(folder):
            shutil.rmtree(stage, ignore_errors=True)  # left by a process that was killed
            stage.mkdir(parents=True)
            yield stage
            # A model's folder counts as one once it has its config.json, so that comes last.
            files = sorted(stage.iterdir(), key=lambda file: (file.name == "config.json", file))
            for file in files:
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                with suppress(OSError):  # safetensors makes its files private; some disks refuse
                    file.chmod(stage.stat().st_mode & 0o666)
            for file in files:
                file.replace(folder / file.name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        with suppress(OSError):  # a folder that was made for nothing goes again
            for path in new:
                path.rmdir()


def write_json(path: Path, value: Any) -> None:
    with staged(path.parent) as stage:
        (stage / path.name).write_text(json.dumps(value, indent=2))
