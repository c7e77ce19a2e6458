"""A run's folder: what it holds, who may write in it, and how a run is taken up again.

run.json            the settings, fingerprints of the data, the model and the code, versions, time
log.jsonl           a line for each update
checkpoint.pt       everything needed to continue; deleted when training ends
model/              the weights with the best validation loss, and that loss
predictions.jsonl   a line for each decoded row
metrics.json        the scores. It is written last, so it marks the run as finished
"""

import errno
import json
import os
import platform
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from math import inf
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from filelock import FileLock, Timeout

from ..console import UserError, note
from ..core import model
from ..files.readers import Prediction, Row, read_predictions
from ..machine import hardware
from ..scoring import scores
from ..settings import Flags, announce
from ..storage import check_version, reading, staged, write_json, writing
from . import identity

FORMAT_VERSION = 1  # of run.json and checkpoint.pt
LOCK, HOLDER, OLD_SCRATCH = ".lock", ".holder", ".partial"
OTHER_CODE = "by other code: the five files have been edited or upgraded. "
OTHER_CODE += "To start afresh, delete {} or name another --out."
PACKAGES = ["numpy", "tokenizers", "sentencepiece", "safetensors", "rouge-score"]


class OtherRun(UserError):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        remedy = "Undo the change to continue that run, or name a new folder with --out."
        super().__init__(f"{cause} {remedy}")


def is_finished(folder: Path) -> bool:
    return (folder / "metrics.json").exists()


class Run:
    def __init__(
        self, folder: Path, command: str, settings: Flags, inputs: dict[str, str], rows: list[Row]
    ) -> None:
        """`inputs` are the fingerprints of its data and model, and `rows` those that it decodes."""
        self.folder, self.command, self.settings = folder, command, settings
        self.inputs, self.rows = inputs, rows
        self.model, self.checkpoint = folder / "model", folder / "checkpoint.pt"
        self.log, self.metrics = folder / "log.jsonl", folder / "metrics.json"
        self.predictions = folder / "predictions.jsonl"
        self.clock = time.monotonic()
        self.record = self.read_record()

    def read_record(self) -> dict[str, Any]:
        """What run.json says, if this is the same run. Any other folder is refused."""
        path = self.folder / "run.json"
        if not path.exists():
            if model.contents(self.folder) - {LOCK, HOLDER, OLD_SCRATCH}:
                raise UserError(f"{self.folder} holds other files. Name a new folder with --out.")
            begun = {"format_version": FORMAT_VERSION, "command": self.command}
            return begun | {"seconds": 0, "code": [], "max_len_follows": True}
        with reading(path):
            record = json.loads(path.read_bytes())
            check_version(record, path, FORMAT_VERSION)
            if found := identity.differences(record, self.command, self.settings, self.inputs):
                raise OtherRun(f"{self.folder} holds another run: {'; '.join(found)}.")
            code = list(record.get("code") or ["unknown"])  # the first release kept none
            return record | {"seconds": float(record["seconds"]), "code": code}

    def adopt(self) -> None:
        """The record lists the fingerprints of the code that has worked on the run, in turn."""
        if self.record["code"][-1] != identity.code():
            self.update_record(code=[*self.record["code"], identity.code()])

    def caveat(self) -> str | None:
        """What must stand beside results that this code did not make."""
        if self.record["code"] == [identity.code()]:
            return None
        share = "partly made" if identity.code() in self.record["code"] else "made"
        return f"These results were {share} {OTHER_CODE.format(self.folder)}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. The system frees the lock when this process ends, however it ends."""
        if is_finished(self.folder):  # it is only read
            note(f"{self.folder} is finished. These are its results.")
            yield
            return
        lock, holder = FileLock(self.folder / LOCK), self.folder / HOLDER
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                who = holder.read_text() if holder.exists() else "another process"
                remedy = f"Wait, stop it, or use another --out. If it has ended, delete its {LOCK}."
                raise UserError(f"{self.folder} is in use by {who}. {remedy}") from None
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                note(f"Warning: this disk has no locks. Start no second run in {self.folder}.")
        try:
            with writing(self.folder):
                holder.write_text(f"process {os.getpid()} on {platform.node()}")
            self.record = self.read_record()  # another run may have come and gone since we looked
            for scratch in list(self.folder.rglob(f"{model.SCRATCH}*")):  # of a killed process
                shutil.rmtree(scratch, ignore_errors=True)
            has_begun = any(path.exists() for path in (self.checkpoint, self.model, self.metrics))
            self.update_record(code=self.record["code"] if has_begun else [identity.code()])
            announce(self.settings | {"out": str(self.folder)})
            yield
        finally:
            holder.unlink(missing_ok=True)
            lock.release()

    def update_record(self, **news: Any) -> None:
        started, self.clock = self.clock, time.monotonic()
        self.record |= news | {
            "settings": identity.as_stored(self.settings),
            "fingerprints": self.inputs,
            "versions": {"python": platform.python_version(), "torch": torch.__version__}
            | {p: version(p) for p in PACKAGES},
            "hardware": hardware.describe(torch.device(self.settings["device"])),
            "seconds": round(self.record["seconds"] + self.clock - started, 1),
        }
        write_json(self.folder / "run.json", self.record)

    def append_log(self, line: dict[str, Any]) -> None:
        with writing(self.folder), self.log.open("a") as log:
            log.write(json.dumps(line) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        with reading(self.log):
            return [json.loads(line) for line in self.log.read_bytes().splitlines()]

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
            best = json.loads((self.model / "validation.json").read_bytes())
            return {"step": int(best["step"]), "validation_loss": float(best["validation_loss"])}

    def resume(self) -> dict[str, Any] | None:
        """The last checkpoint, if any. The log is cut back to it, since later steps will recur."""
        state, step = None, 0
        if self.checkpoint.exists() or "saved_step" in self.record:  # never start over in silence
            with reading(self.checkpoint), ZipFile(self.checkpoint) as archive:
                if archive.testzip():  # torch.load does not look at the checksums
                    raise ValueError("a checksum is wrong")
                state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
                check_version(state, self.checkpoint, FORMAT_VERSION)
                step = state["step"]
        with reading(self.log):
            kept = self.log.read_bytes().splitlines(keepends=True)[:step] if step else []
            if sum(line.endswith(b"\n") and "examples" in json.loads(line) for line in kept) < step:
                raise ValueError(f"it should reach update {step}")
        with writing(self.folder), self.log.open("ab") as log:
            log.truncate(sum(map(len, kept)))
        return state

    def finish(self, predictions: list[dict[str, Any]], metrics: dict[str, float]) -> None:
        with staged(self.folder) as stage:
            lines = "".join(json.dumps(prediction) + "\n" for prediction in predictions)
            (stage / self.predictions.name).write_text(lines)
        self.adopt()
        self.update_record()
        write_json(self.metrics, metrics)

    def results(self) -> tuple[list[Prediction], dict[str, float]]:
        with reading(self.predictions):
            lines = [json.loads(line) for line in self.predictions.read_bytes().splitlines()]
            if [line["id"] for line in lines] != [row.id for row in self.rows]:
                raise ValueError(f"its {len(lines)} rows are not the {len(self.rows)} decoded")
        predictions = read_predictions(self.predictions, [], "utf-8")
        with reading(self.metrics):
            metrics = json.loads(self.metrics.read_bytes())
            is_scored = any(row.references[0].strip() for row in predictions)
            names = [*scores.NAMES, *metrics] if is_scored else []
            return predictions, {name: float(metrics[name]) for name in names}
