"""Writing files so that a crash or a full disk never damages what was there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from .console import UserError, cause, is_out_of_memory

STAGE = ".partial"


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
    stage = folder / STAGE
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
