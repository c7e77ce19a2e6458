"""A run's folder: what it holds, who may write in it, and how a run is taken up again.

run.json            the settings, fingerprints of the data, the model and the code, versions, time
log.jsonl           a line for each update
checkpoint.pt       everything needed to continue; deleted when training ends
model/              the weights that validated best, and their metrics
measures/           all that has been decoded or measured, each under a hash of what made it
predictions.jsonl   the run's published results: a line for each row, searched as run.json says
metrics.json        their scores. This file marks the run as finished
trials/             the same three files for other searches and other rows, a folder each
"""

import errno
import json
import os
import platform
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar
from zipfile import ZipFile

import torch
from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from ...support import hardware
from ...support.atomic import PARTIAL, as_json, contents, staged, write_files, writing
from ...support.hashing import digest
from ...support.messages import UserError, reading
from ...support.stored import Json, check_version, read_versioned
from ..options import Flags

FORMAT_VERSION = 3  # of run.json, checkpoint.pt and measures/
LOCK, SOFT_LOCK, HOLDER = ".lock", ".soft-lock", ".holder"
PACKAGES = ["numpy", "tokenizers", "sentencepiece", "safetensors", "rouge-score"]
VERSIONS = {
    "python": platform.python_version(),
    "torch": str(torch.__version__),  # unlike its metadata, this names the build: 2.14.1+cu130
    **{name: version(name) for name in PACKAGES},
}
START_AFRESH = "Restore it from a copy, or start afresh with another --out"

Measured = TypeVar("Measured")


class InUse(UserError):
    pass


def folder_for(dataset: str, kind: str, key: object) -> Path:
    data = re.sub(r"[^\w-]+", "-", Path(dataset).stem).strip("-") or "data"
    return Path("runs", f"{data}-{kind}-{digest([repr(key)])[:8]}")


def has_begun(folder: Path) -> bool:
    """Whether any training, or any result, has been saved in it."""
    return any((folder / name).exists() for name in ("checkpoint.pt", "model", "metrics.json"))


def read_record(folder: Path) -> Json | None:
    """What its run.json says. None if the folder is new or empty."""
    names = contents(folder) - {LOCK, SOFT_LOCK, HOLDER}
    if not names:
        return None
    if "run.json" not in names:
        raise UserError(f"{folder} holds other files. Name a new folder with --out.")
    with reading(folder / "run.json", START_AFRESH):
        record = read_versioned(folder / "run.json", FORMAT_VERSION)
        record["code"] = record.get("code") or ["unknown"]  # the first release kept none
        kinds = {"command": str, "settings": dict, "fingerprints": dict, "seconds": float}
        for name, kind in kinds.items():
            record[name] = kind(record[name])
    return record


def first_format(record: Json) -> int:
    """The format in which a run began. It says how its rows were chosen and fingerprinted."""
    return record.get("first_format") or record["format_version"]


class Run:
    def __init__(
        self, folder: Path, command: str, settings: Flags, code: str, fingerprints: dict[str, str]
    ) -> None:
        """The arguments tell of today's command. `record` tells of what the folder holds."""
        self.folder = folder
        self.command = command
        self.settings = settings
        self.code = code
        self.fingerprints = fingerprints
        self.model = folder / "model"
        self.checkpoint = folder / "checkpoint.pt"
        self.log = folder / "log.jsonl"
        self.clock = time.monotonic()
        self.is_locked = False
        self.record = self.read_record()

    def read_record(self) -> Json:
        record = read_record(self.folder)
        if record and record["command"] != self.command:
            problem = f"{self.folder} was made by `{record['command']}`"
            raise UserError(f"{problem}. Name a new folder with --out.")
        if record and (has_begun(self.folder) or "saved_step" in record):
            return record
        return {
            "format_version": FORMAT_VERSION,
            "command": self.command,
            "seconds": record["seconds"] if record else 0,
            "code": [self.code],
            "fingerprints": self.fingerprints,
            **self.environment(),
        }

    def environment(self) -> Json:
        """The entries of run.json that tell of today's command."""
        device = hardware.describe(self.settings["device"])
        return {"settings": self.settings, "versions": VERSIONS, "hardware": device}

    def has_finished_training(self) -> bool:
        return "best" in self.record

    def has_published(self) -> bool:
        return {"predictions.jsonl", "metrics.json"} <= contents(self.folder)

    def record_with(self, **changes: object) -> Json:
        """The record in today's format, with the changes and with the time since it was written."""
        seconds = self.record["seconds"] + time.monotonic() - self.clock
        formats = {"format_version": FORMAT_VERSION, "first_format": first_format(self.record)}
        return self.record | formats | changes | {"seconds": round(seconds, 1)}

    def update_record(self, files: dict[str, bytes] | None = None, **changes: object) -> None:
        """Write run.json. The `files` are written with it, so that all change or none does."""
        record = self.record_with(**changes)
        write_files(self.folder, {"run.json": as_json(record), **(files or {})})
        self.record = record
        self.clock = time.monotonic()

    # ---- One process at a time. ------------------------------------------------------------------

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out of the folder, to write in it."""
        if self.is_locked:
            yield
            return
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self.lock()
        try:
            with writing(self.folder):
                (self.folder / HOLDER).write_text(f"process {os.getpid()} on {platform.node()}")
            for scratch in list(self.folder.rglob(f"{PARTIAL}*")):  # of a killed process
                shutil.rmtree(scratch, ignore_errors=True)
            self.record = self.read_record()  # another process may have been here meanwhile
            self.is_locked = True
            yield
        finally:
            self.is_locked = False
            (self.folder / HOLDER).unlink(missing_ok=True)
            lock.release()

    def lock(self) -> BaseFileLock:
        try:
            return acquire_lock(self.folder)
        except Timeout as busy:
            holder = self.folder / HOLDER
            who = holder.read_text() if holder.exists() else "another process"
            remedy = "Wait, stop it, or use another --out. If it has ended, delete"
            raise InUse(f"{self.folder} is in use by {who}. {remedy} {busy.lock_file}.") from None

    # ---- Measures. -------------------------------------------------------------------------------

    def measure_path(self, kind: str, key: object) -> Path:
        return self.folder / "measures" / f"{kind}-{digest([repr(key)])}.json"

    def cached(self, kind: str, key: object, measure: Callable[[], Measured]) -> Measured:
        """What `measure` gives. It is called only once for a key, which names all it rests on."""
        path = self.measure_path(kind, key)
        if not path.exists():
            with self.locked():
                if not (self.folder / "run.json").exists():
                    self.update_record()
                stored = json.dumps({"format_version": FORMAT_VERSION, kind: measure()})
                write_files(path.parent, {path.name: stored.encode()})
        with reading(path, "Delete it, and it will be measured again"):
            return read_versioned(path, FORMAT_VERSION)[kind]

    # ---- The log and the checkpoint. -------------------------------------------------------------

    def append_log(self, line: Json) -> None:
        with writing(self.folder), self.log.open("a") as log:
            log.write(json.dumps(line) + "\n")

    def save_checkpoint(self, state: Json) -> None:
        with staged(self.folder) as stage, self.log.open("rb+") as log:
            os.fsync(log.fileno())  # the log must never be behind the checkpoint
            torch.save({"format_version": FORMAT_VERSION, **state}, stage / self.checkpoint.name)
        self.update_record(saved_step=state["step"])

    def read_checkpoint(self) -> Json:
        """A run that has never saved one is at step 0. One that has lost it is refused."""
        if not self.checkpoint.exists() and "saved_step" not in self.record:
            return {"step": 0}
        with reading(self.checkpoint, START_AFRESH), ZipFile(self.checkpoint) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise ValueError("a checksum is wrong")
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            check_version(state, self.checkpoint, FORMAT_VERSION)
            return state | {"step": int(state["step"])}

    def log_bytes_until(self, step: int) -> int:
        """The length of the log's lines up to this update, which must all be there."""
        if step == 0:
            return 0
        with reading(self.log, START_AFRESH):
            lines = self.log.read_bytes().splitlines(keepends=True)[:step]
            whole = [line for line in lines if line.endswith(b"\n") and "loss" in json.loads(line)]
            if len(whole) < step:
                raise ValueError(f"it should reach update {step}")
        return sum(map(len, lines))

    def cut_log(self, length: int) -> None:
        with writing(self.folder), self.log.open("ab") as log:
            log.truncate(length)


def acquire_lock(folder: Path) -> BaseFileLock:
    """The system frees its lock however we end. On a disk without locks, a file stands for one."""
    lock: BaseFileLock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        lock = SoftFileLock(folder / SOFT_LOCK)
        lock.acquire(timeout=1)
    return lock
