"""A run's folder: what it holds, who may write in it, and how a run is taken up again.

run.json            the settings, fingerprints of the data and the model, versions, time
log.jsonl           a line for each update
checkpoint.pt       everything needed to continue; deleted when training ends
model/              the weights with the best validation loss, and that loss
predictions.jsonl   a line for each decoded row
metrics.json        the scores. It is written last, so it marks the run as finished
"""

import hashlib
import json
import os
import platform
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from . import hardware
from .console import UserError, cause, is_out_of_memory
from .settings import MACHINE, Settings, applicable, spelled
from .storage import STAGE, staged, writing

FORMAT_VERSION = 1  # of run.json and checkpoint.pt
LOCK, HOLDER = ".lock", ".holder"
PACKAGES = ["numpy", "tokenizers", "sentencepiece", "safetensors", "rouge-score"]


class OtherRun(UserError):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        remedy = "Undo the change to continue that run, or name a new folder with --out."
        super().__init__(f"{cause} {remedy}")


def identity(command: str, settings: Settings) -> dict[str, Any]:
    """The settings that make a run the run it is. An evaluation's result rests on its precision."""
    movable = MACHINE if command == "train" else MACHINE - {"precision"}
    return {
        key: value for key, value in applicable(settings, command).items() if key not in movable
    }


def folder_for(command: str, settings: Settings) -> Path:
    if settings.out:
        return Path(settings.out).expanduser()
    # Defaults stay out of the hash, so that a release with a new setting finds the old runs.
    chosen = identity(command, settings).items() - identity(command, Settings()).items()
    digest = hashlib.sha256(repr(sorted(chosen)).encode()).hexdigest()[:8]
    name = re.sub(r"[^\w-]+", "-", Path(settings.dataset).stem).strip("-") or "data"
    return Path("runs", f"{name}-{settings.method if command == 'train' else command}-{digest}")


def check_version(stored: dict[str, Any], path: Path, newest: int = FORMAT_VERSION) -> None:
    if stored["format_version"] > newest:
        raise UserError(f"{path} was written by a newer release. Upgrade R-TeaFor to open it.")


@contextmanager
def reading(path: Path, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a torn file can trip torch.load in many ways
        if isinstance(error, UserError | PermissionError) or is_out_of_memory(error):
            raise
        remedy = remedy or "Restore it from a copy, or start afresh with another --out"
        raise UserError(
            f"{path} is missing, truncated or damaged ({cause(error)[:80]}). {remedy}."
        ) from error


class Run:
    def __init__(
        self, folder: Path, command: str, settings: Settings, fingerprints: dict[str, str]
    ) -> None:
        self.folder, self.command, self.settings = folder, command, settings
        self.model, self.checkpoint = folder / "model", folder / "checkpoint.pt"
        self.log, self.metrics = folder / "log.jsonl", folder / "metrics.json"
        self.predictions = folder / "predictions.jsonl"
        self.fingerprints = fingerprints
        self.clock = time.monotonic()
        self.record = self.read_record()

    def read_record(self) -> dict[str, Any]:
        """What run.json says, if this is the same run. Any other folder is refused."""
        path = self.folder / "run.json"
        if not path.exists():
            if {file.name for file in self.folder.glob("*")} - {LOCK, HOLDER, STAGE}:
                raise UserError(f"{self.folder} holds other files. Name a new folder with --out.")
            return {"format_version": FORMAT_VERSION, "command": self.command, "seconds": 0}
        with reading(path):
            record = json.loads(path.read_bytes())
            check_version(record, path)
            if differences := self.differences(record):
                raise OtherRun(f"{self.folder} holds another run: {'; '.join(differences)}.")
        return record

    def differences(self, record: dict[str, Any]) -> list[str]:
        if record["command"] != self.command:
            return [f"it was made by `{record['command']}`"]
        before = identity(self.command, Settings(**record["settings"]))
        contents = [
            name
            for name, now in self.fingerprints.items()
            if record["fingerprints"].get(name) != now
        ]
        return [f"the {name} differs" for name in contents] + [
            f"{spelled(name)} was {before[name]!r} and is now {now!r}"
            for name, now in identity(self.command, self.settings).items()
            # Files may be moved, and by now epochs have become steps.
            if now != before[name] and name not in ("dataset", "model", "epochs")
        ]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Claim the folder. The system frees the lock when this process ends, however it ends."""
        lock, holder = FileLock(self.folder / LOCK), self.folder / HOLDER
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                who = holder.read_text() if holder.exists() else "another process"
                raise UserError(
                    f"{self.folder} is in use by {who}. Wait for it, stop it, or use another "
                    f"--out. If it has ended, delete {lock.lock_file}."
                ) from None
        try:
            with writing(self.folder):
                holder.write_text(f"process {os.getpid()} on {platform.node()}")
            self.record = self.read_record()  # another run may have come and gone since we looked
            shutil.rmtree(self.model / STAGE, ignore_errors=True)
            self.update_record()
            yield
        finally:
            holder.unlink(missing_ok=True)
            lock.release()

    def update_record(self, **news: Any) -> None:
        started, self.clock = self.clock, time.monotonic()
        self.record |= news | {
            "settings": applicable(self.settings, self.command),
            "fingerprints": self.fingerprints,
            "versions": {"python": platform.python_version(), "torch": torch.__version__}
            | {p: version(p) for p in PACKAGES},
            "hardware": hardware.describe(torch.device(self.settings.device)),
            "seconds": round(self.record["seconds"] + self.clock - started, 1),
        }
        with staged(self.folder) as stage:
            (stage / "run.json").write_text(json.dumps(self.record, indent=2))

    def append_log(self, line: dict[str, Any]) -> None:
        with writing(self.folder), self.log.open("a") as log:
            log.write(json.dumps(line) + "\n")

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with staged(self.folder) as stage, self.log.open("rb+") as log:
            os.fsync(log.fileno())  # the log must never be behind the checkpoint
            torch.save({"format_version": FORMAT_VERSION, **state}, stage / self.checkpoint.name)
        self.update_record(saved_step=state["step"])

    def best(self) -> dict[str, float]:
        """The step and loss of the weights in model/, which may be newer than the checkpoint."""
        if not (self.model / "config.json").exists():
            return {"step": 0, "validation_loss": inf}
        with reading(self.model / "validation.json"):
            return json.loads((self.model / "validation.json").read_bytes())

    def resume(self) -> dict[str, Any] | None:
        """The last checkpoint, if any. The log is cut back to it, since later steps will recur."""
        state, step = None, 0
        if self.checkpoint.exists() or "saved_step" in self.record:  # never start over in silence
            with reading(self.checkpoint):
                state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
                check_version(state, self.checkpoint)
                step = state["step"]
        with writing(self.folder), self.log.open("ab+") as log:
            log.seek(0)
            log.truncate(sum(map(len, log.readlines()[:step])))
        return state

    def finish(self, predictions: list[dict[str, str]], metrics: dict[str, float]) -> None:
        with staged(self.folder) as stage:
            lines = "".join(json.dumps(prediction) + "\n" for prediction in predictions)
            (stage / self.predictions.name).write_text(lines)
        self.update_record()
        with staged(self.folder) as stage:
            (stage / self.metrics.name).write_text(json.dumps(metrics, indent=2))

    def results(self) -> tuple[list[dict[str, str]], dict[str, float]]:
        with reading(self.predictions):
            predictions = [json.loads(line) for line in self.predictions.read_bytes().splitlines()]
        with reading(self.metrics):
            return predictions, json.loads(self.metrics.read_bytes())
