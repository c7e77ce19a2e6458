"""A run's folder: what it holds, who may write in it, and how a run is taken up again.

run.json            the settings, fingerprints of the data, the model and the code, versions, time
log.jsonl           a line for each update
checkpoint.pt       everything needed to continue; deleted when training ends
model/              the weights that validated best, and their figures
measures/           all that has been decoded or measured, each under a hash of what made it
predictions.jsonl   a line for each row of the latest decoding
metrics.json        its scores. This file marks the run as finished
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
from typing import Any
from zipfile import ZipFile

import torch
from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from ...support.atomic import PARTIAL, as_json, contents, staged, write_files, writing
from ...support.leakage import digest
from ...support.messages import UserError, check_version, read_versioned, reading
from ..machine import hardware
from ..options import Flags

FORMAT_VERSION = 2  # of run.json, checkpoint.pt and measures/
LOCK, SOFT_LOCK, HOLDER = ".lock", ".soft-lock", ".holder"
PACKAGES = ["torch", "numpy", "tokenizers", "sentencepiece", "safetensors", "rouge-score"]
VERSIONS = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
AFRESH = "Restore it from a copy, or start afresh with another --out"
Record = dict[str, Any]


class InUse(UserError):
    pass


def folder_for(dataset: str, kind: str, key: object) -> Path:
    data = re.sub(r"[^\w-]+", "-", Path(dataset).stem).strip("-") or "data"
    return Path("runs", f"{data}-{kind}-{digest([repr(key)])[:8]}")


def read_record(folder: Path) -> Record | None:
    if "run.json" not in (names := contents(folder)):
        if names - {LOCK, SOFT_LOCK, HOLDER}:
            raise UserError(f"{folder} holds other files. Name a new folder with --out.")
        return None
    with reading(folder / "run.json", AFRESH):
        record = read_versioned(folder / "run.json", FORMAT_VERSION)
        record["code"] = record.get("code") or ["unknown"]  # the first release kept none
        kinds = {"command": str, "settings": dict, "fingerprints": dict, "seconds": float}
        return record | {name: kind(record[name]) for name, kind in kinds.items()}


class Run:
    def __init__(self, folder: Path, command: str, settings: Flags, code: str) -> None:
        self.folder, self.command, self.settings, self.code = folder, command, settings, code
        self.model, self.checkpoint = folder / "model", folder / "checkpoint.pt"
        self.log, self.metrics = folder / "log.jsonl", folder / "metrics.json"
        self.clock, self.is_claimed = time.monotonic(), False
        self.record = self.read_record()

    def read_record(self) -> Record:
        fresh = {"command": self.command, "seconds": 0, "code": [self.code], "fingerprints": {}}
        record = read_record(self.folder) or fresh
        if (other := record["command"]) != self.command:
            raise UserError(f"{self.folder} was made by `{other}`. Name a new folder with --out.")
        return record

    def lock(self) -> BaseFileLock:
        """The system frees its lock however we end. Where a disk has none, a file stands for it."""
        try:
            (lock := FileLock(self.folder / LOCK)).acquire(blocking=False)
            return lock
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        (soft := SoftFileLock(self.folder / SOFT_LOCK)).acquire(timeout=1)
        return soft

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, to write in it."""
        if self.is_claimed:
            yield
            return
        holder = self.folder / HOLDER
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock = self.lock()
            except Timeout as busy:
                who = holder.read_text() if holder.exists() else "another process"
                remedy = "Wait, stop it, or use another --out. If it has ended, delete"
                raise InUse(
                    f"{self.folder} is in use by {who}. {remedy} {busy.lock_file}."
                ) from None
        try:
            with writing(self.folder):
                holder.write_text(f"process {os.getpid()} on {platform.node()}")
            for scratch in list(self.folder.rglob(f"{PARTIAL}*")):  # of a killed process
                shutil.rmtree(scratch, ignore_errors=True)
            self.record, self.is_claimed = self.read_record(), True  # another may have been here
            yield
        finally:
            self.is_claimed = False
            holder.unlink(missing_ok=True)
            lock.release()

    def update_record(self, **news: Any) -> None:
        started, self.clock = self.clock, time.monotonic()
        self.record |= news | {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "versions": VERSIONS,
            "hardware": hardware.describe(self.settings["device"]),
            "seconds": round(self.record["seconds"] + self.clock - started, 1),
        }
        write_files(self.folder, {"run.json": as_json(self.record)})

    def measured(self, kind: str, key: object, measure: Callable[[], Any]) -> Any:
        """What `measure` gives. It is called only once for a key, which names all it rests on."""
        path = self.folder / "measures" / f"{kind}-{digest([repr(key)])}.json"
        if not path.exists():
            with self.claimed():
                if not (self.folder / "run.json").exists():
                    self.update_record()
                found = json.dumps({"format_version": FORMAT_VERSION, kind: measure()})
                write_files(path.parent, {path.name: found.encode()})
        with reading(path, "Delete it, and it will be measured again"):
            return read_versioned(path, FORMAT_VERSION)[kind]

    def append_log(self, line: Record) -> None:
        with writing(self.folder), self.log.open("a") as log:
            log.write(json.dumps(line) + "\n")

    def save_checkpoint(self, state: Record) -> None:
        with staged(self.folder) as stage, self.log.open("rb+") as log:
            os.fsync(log.fileno())  # the log must never be behind the checkpoint
            torch.save({"format_version": FORMAT_VERSION, **state}, stage / self.checkpoint.name)
        self.update_record(saved_step=state["step"])

    def resume(self) -> Record:
        """The last checkpoint, if any. The log is cut back to it, since later steps will recur."""
        state = {"step": 0}
        if self.checkpoint.exists() or "saved_step" in self.record:  # never start over in silence
            with reading(self.checkpoint, AFRESH), ZipFile(self.checkpoint) as archive:
                if archive.testzip():  # torch.load does not look at the checksums
                    raise ValueError("a checksum is wrong")
                state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
                check_version(state, self.checkpoint, FORMAT_VERSION)
        with reading(self.log, AFRESH):
            step = state["step"]
            kept = self.log.read_bytes().splitlines(keepends=True)[:step] if step else []
            if sum(line.endswith(b"\n") and "loss" in json.loads(line) for line in kept) < step:
                raise ValueError(f"it should reach update {step}")
        with writing(self.folder), self.log.open("ab") as log:
            log.truncate(sum(map(len, kept)))
        return state
