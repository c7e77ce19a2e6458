"""The one safe write: however it is cut short, a folder has all the old files or all the new."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from safetensors import SafetensorError

from .messages import UserError, cause, is_out_of_memory

PARTIAL, WHOLE = ".rteafor-partial-", ".rteafor-whole-"  # how the names of scratch folders begin
GONE = ".gone"  # in a scratch folder, x.gone says that x is to be deleted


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
            "disk's free space, then try again. What was saved before is intact."
        ) from error


@contextmanager
def staged(folder: Path, replacing: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a scratch folder, whose files then enter `folder`. Those in `replacing` leave it.

    Several files cannot be moved in one step, but the scratch folder can be renamed in one. From
    then on the write counts as done: if we are killed, the next reader finishes the move.
    """
    stage = folder / f"{PARTIAL}{uuid4().hex[:8]}"
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    with writing(folder):
        try:
            stage.mkdir(parents=True)
            yield stage
            for name in set(replacing) - contents(stage):
                (stage / f"{name}{GONE}").touch()
            for file in stage.iterdir():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                with suppress(OSError):  # safetensors makes its files private; some disks refuse
                    file.chmod(stage.stat().st_mode & 0o666)
            stage.rename(folder / f"{WHOLE}{time.time_ns()}-{os.getpid()}")
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            finish_writes(folder)
            with suppress(OSError):  # a folder that was made for nothing goes again
                for path in new:
                    path.rmdir()


def finish_writes(folder: Path) -> None:
    for stage in sorted(folder.glob(f"{WHOLE}*")):
        # A model's folder counts as one once it has its config.json, so that comes last.
        for file in sorted(stage.glob("*"), key=lambda file: file.name == "config.json"):
            with suppress(FileNotFoundError):  # another process is finishing it too
                if file.suffix == GONE:
                    (folder / file.stem).unlink(missing_ok=True)
                    file.unlink()
                else:
                    file.replace(folder / file.name)
        shutil.rmtree(stage, ignore_errors=True)


def contents(folder: Path) -> set[str]:
    """The names in a folder, but for the scratch that a killed process may have left."""
    finish_writes(folder)
    return {file.name for file in folder.glob("*") if not file.name.startswith(PARTIAL)}


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode()


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    with staged(folder) as stage:
        for name, content in files.items():
            (stage / name).write_bytes(content)
