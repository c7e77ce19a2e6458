"""A run's folder: which run it holds, and who may write in it.

run.json            the settings, the rows, fingerprints of the data, the model and the code, time
log.jsonl           a line for each update                                      (checkpoints.py)
checkpoint.pt       everything needed to continue; deleted when training ends   (checkpoints.py)
model/              the weights that validated best, and their metrics          (checkpoints.py)
predictions.jsonl   the run's result: a line for each test row                  (results.py)
metrics.json        its scores. This file marks the run as finished             (results.py)
trials/             results of other searches and other rows, a folder each     (results.py)

A result belongs to what made it. So a run is named by its settings and by *fingerprints*, which are
short hashes of its data, its starting model and its code.
"""

import errno
import os
import platform
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import cast

import torch
from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from ..beam import Search
from ..convert_weights import load
from ..data import SPLITS, Row, Splits
from ..model import Config
from .devices import Machine, from_rank_0
from .files import (
    PARTIAL,
    Json,
    Unfinished,
    as_json,
    digest,
    read_versioned,
    recover_and_list,
    write_files,
    writing,
)
from .flags import MACHINE_FLAGS, OPTION_FLAGS, Options, Variant, announce
from .leakage import (
    HAS_OLD_HASHES,
    Stories,
    TrainingData,
    choose_rows,
    end_to_end,
    places_of,
    recorded_rows,
    scored_rows,
    unpacked,
)
from .messages import UserError, flag, notice, print_status, reading, suppress_notices
from .settings import AnyRecipe, omit, pick
from .sizing import check_cpu_time, check_disk, check_gpu_memory, describe
from .summarizer import SEARCH, Summarizer
from .text_checks import with_both_sides

RUN_FORMAT = 4  # the version of run.json and checkpoint.pt
LOCK, SOFT_LOCK, HOLDER = ".lock", ".soft-lock", ".holder"
PACKAGES = ["numpy", "tokenizers", "sentencepiece", "safetensors", "rouge-score"]
VERSIONS = {
    "python": platform.python_version(),
    "torch": str(torch.__version__),  # unlike its metadata, this names the build: 2.14.1+cu130
    **{name: version(name) for name in PACKAGES},
}
START_AFRESH = "Restore it from a copy, or start afresh with another --out"
# These change only rounding and random draws, so another value does not make another run.
HARDWARE_SETTINGS = ["device", "precision", "max_tokens"]


class InUse(UserError):
    """Another process is at work in the folder."""

    exit_code = 75  # by Unix's convention, "try again later"


class Run:
    """The attributes tell of today's command. `record` tells of what the folder holds."""

    command: str
    settings: Json  # those in force, by the flags' names
    fingerprints: dict[str, str]  # of the data and of the model
    to_summarize: list[Row]
    record: Json
    unfinished: Unfinished | None = None  # if it scores the model of another, unfinished run

    def __init__(self, options: Options, machine: Machine) -> None:
        self.options = options
        self.machine = machine
        self.folder = Path()  # until one is opened
        self.clock = time.monotonic()
        self.last_seen = b""  # run.json, as this process last read or wrote it

    def open(self, folder: Path) -> Json | None:
        """Take this folder. Returns its record, if any work has been saved in it."""
        self.folder = folder
        self.last_seen = record_bytes(folder)
        record = read_record(folder)
        if record and record["command"] != self.command:
            problem = f"{folder} was made by `{record['command']}`"
            raise UserError(f"{problem}. Name a new folder with --out.")
        return record if record and has_begun(folder, record) else None

    def new_record(self) -> Json:
        return {
            "format_version": RUN_FORMAT,
            "command": self.command,
            "seconds": 0,
            "code": [self.options.code],
            "fingerprints": self.fingerprints,
            **self.environment(),
        }

    def environment(self) -> Json:
        """The entries of run.json that tell of today's command."""
        device = describe(self.machine.device)
        return {"settings": self.settings, "versions": VERSIONS, "hardware": device}

    def record_with(self, **changes: object) -> Json:
        """The record with the changes, and with the time since it was written."""
        seconds = self.record["seconds"] + time.monotonic() - self.clock
        return self.record | changes | {"seconds": round(seconds, 1)}

    def update_record(self, files: dict[str, bytes] | None = None, **changes: object) -> None:
        """Write run.json. The `files` are written with it, so that all change or none does."""
        record = self.record_with(**changes)
        write_files(self.folder, {"run.json": as_json(record), **(files or {})})
        self.record = record
        self.last_seen = as_json(record)
        self.clock = time.monotonic()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out of the folder, to write in it."""
        if self.machine.rank > 0:  # under torchrun, only the first process uses the folder
            yield
            return
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = acquire_lock(self.folder)
        try:
            with writing(self.folder):
                (self.folder / HOLDER).write_text(f"process {os.getpid()} on {platform.node()}")
            for scratch in list(self.folder.rglob(f"{PARTIAL}*")):  # of a killed process
                shutil.rmtree(scratch, ignore_errors=True)
            if record_bytes(self.folder) != self.last_seen:
                raise InUse(f"Another process has just worked in {self.folder}. Try again.")
            yield
        finally:
            (self.folder / HOLDER).unlink(missing_ok=True)
            lock.release()


class TrainingRun(Run):
    """The run of these settings, on this data, from this model. It may have begun already."""

    command = "train"

    def __init__(
        self,
        options: Options,
        recipe: AnyRecipe,
        search: Search,
        machine: Machine,
        splits: Splits,
        start: Summarizer | None,  # None for a model that is trained from scratch
    ) -> None:
        super().__init__(options, machine)
        self.recipe = recipe
        self.search = search
        self.splits = splits  # as the data set has them. `rows` are those that the run uses
        self.starting_model = start
        self.config = start.model.config if start else cast(Config, options.scratch)
        self.fingerprints = {f"{name} data": rows_fingerprint(splits[name]) for name in splits}
        self.fingerprints["starting model"] = self.start_fingerprint()

        stored = from_rank_0(self.find_record() if machine.rank == 0 else None)
        if stored:
            self.rows = rows_of_record(stored, splits)
        else:
            self.rows, self.hashes = choose_rows(splits, options.train_limit)
        self.to_summarize = self.rows[options.split][: options.limit]
        # This refuses the run now, and not after training, if it would have no rows to score.
        scored_rows(self.to_summarize, start.learned if start else set(), options.split)

        deciding = self.deciding_settings(len(self.rows["train"]))
        self.settings = pick(OPTION_FLAGS, vars(options)) | deciding | pick(SEARCH, vars(search))
        self.settings |= vars(options.reading) | pick(MACHINE_FLAGS, vars(machine))
        self.record = stored or self.new_record() | {"rows": places_of(self.rows, splits)}
        if machine.rank > 0:
            return
        if not stored and not options.out and self.open(self.default_folder(options.code)):
            raise self.other_code()  # this code began it, and other code went on with it
        if self.record["format_version"] < RUN_FORMAT:
            from ..extras.old_formats import migrate

            migrate(self)

    @property
    def model_folder(self) -> Path:
        return self.folder / "model"

    def has_finished_training(self) -> bool:
        return "best" in self.record  # that entry is written after the last update

    @cached_property
    def hashes(self) -> set[str]:
        """Of the training rows. `choose_rows` has made those of a new run on its way."""
        stories = Stories(end_to_end(self.splits))
        hashes = (stories.hashes(row.document, [row.summary]) for row in self.rows["train"])
        return set(chain.from_iterable(hashes))

    def data(self) -> TrainingData:
        validation = with_both_sides(self.rows["validation"], "validation")
        if self.machine.rank > 0:
            validation = []  # the first process validates alone
        pairs = [row.pair for row in self.rows["train"]]
        return TrainingData(pairs, [row.pair for row in validation], self.hashes)

    def check_machine(self) -> None:
        pairs = [row.pair for row in self.rows["train"]]
        check_gpu_memory(self.options.model, self.config, self.recipe, self.machine)
        check_cpu_time(self.config, self.recipe, self.machine, pairs)
        if self.machine.rank == 0:
            check_disk(self.folder, self.config)

    def announce(self) -> None:
        if self.machine.rank > 0:
            return
        hidden = [*self.options.unused_settings]
        if self.recipe.hours is not None:
            hidden += ["steps", "warmup"]
        settings = omit(hidden, self.settings) | {"out": self.folder}
        if self.machine.search_precision != self.machine.precision:
            settings["precision"] = "auto"  # no other value would choose these two
        announce(settings)

    def load_best_model(self) -> Summarizer:
        """The weights that validated best, with the search of this command."""
        self.starting_model = None  # the search needs its memory
        summarizer = load(self.model_folder)
        summarizer.search = replace(summarizer.search, **pick(SEARCH, vars(self.search)))
        summarizer.learned |= self.hashes
        print_status(f"Using the weights of update {self.record['best']['step']}.")
        used = self.record["trained_with"][-1]["precision"]
        if used != self.machine.precision:
            remedy = "To train them again with today's flags, name a new folder with --out."
            notice(f"These weights were trained with --precision {used}. {remedy}")
        return summarizer

    def delete_checkpoint(self) -> None:
        (self.folder / "checkpoint.pt").unlink(missing_ok=True)

    def record_code(self) -> None:
        """After --resume, so that the user is asked only once."""
        if self.record["code"][-1] != self.options.code:
            with self.locked():
                self.update_record(code=[*self.record["code"], self.options.code])

    # ---- Which folder is this run's? -------------------------------------------------------------

    def start_fingerprint(self) -> str:
        """A model from scratch goes by its config, since its random weights vary by CPU."""
        config = self.config
        model = model_fingerprint(self.starting_model) if self.starting_model else repr(config)
        # It is given more positions if its summaries need them.
        return digest([model, str(max(config.max_positions, self.search.max_len))])

    def deciding_settings(self, rows: int) -> Json:
        """Those that decide the weights, in a run on so many pairs."""
        settings = vars(self.recipe.for_rows(rows)) | vars(self.options.variant)
        settings["method"] = self.options.method_name
        settings["train_limit"] = self.options.train_limit
        del settings["epochs"]  # by now they have become steps
        return settings

    def default_folder(self, code: str) -> Path:
        settings = self.deciding_settings(len(self.rows["train"]))
        return training_folder(self.options, [settings, self.fingerprints, code])

    def find_record(self) -> Json | None:
        """Open the folder in which this run has begun, if there is one, and return its record."""
        folder = Path(self.options.out).expanduser() if self.options.out else self.find_folder()
        record = self.open(folder) if folder else None
        if record is None:
            return None
        record = self.in_todays_terms(record)
        changed = self.differences(record)
        if changed.keys() - {"code"}:
            problem = f"{folder} holds another run: {'; '.join(changed.values())}"
            remedy = "Undo the change to continue that run, or name a new folder with --out."
            raise UserError(f"{problem}. {remedy}")
        if changed and not self.options.resume:
            raise self.other_code("" if self.options.out else "type --no-resume")
        return record

    def find_folder(self) -> Path | None:
        """Of those under runs/: this very run, or else the newest that only other code made."""
        of_other_code = []
        earlier = []
        for folder in runs_named_like(self.options):
            try:
                record = read_record(folder)
                if not record or record["command"] != self.command or not has_begun(folder, record):
                    continue
                changed = self.differences(self.in_todays_terms(record))
            except UserError:  # a damaged one is no concern of this run
                continue
            is_unwanted = self.options.resume is False and len(record.get("code", [])) > 1
            if not changed and not is_unwanted:
                return folder
            if changed.keys() == {"code"}:
                of_other_code.append(folder)
            elif changed and changed.keys().isdisjoint(self.deciding_settings(rows=1)):
                earlier.append(f"{folder}, where {' and '.join(changed.values())}")

        unfinished = [folder for folder in of_other_code if not (folder / "metrics.json").exists()]
        if of_other_code and self.options.resume:
            return of_other_code[0]
        if unfinished and self.options.resume is None:
            return unfinished[0]  # the user is then asked which is meant
        if of_other_code:
            notice(
                f"This is a new run. The earlier one is {of_other_code[0]}, where the code "
                "differs. If your edit changes no result, stop, delete the new run's folder, and "
                "type --resume to keep the earlier one."
            )
        elif earlier:
            notice(f"This is a new run. The earlier one is {earlier[0]}.")
        return None

    def in_todays_terms(self, record: Json) -> Json:
        if record["format_version"] == RUN_FORMAT:
            return record
        from ..extras.old_formats import todays_record

        return todays_record(record, self)

    def differences(self, record: Json) -> dict[str, str]:
        """How the run in a run.json differs from this one: in words, by the name of what does."""
        found = {}
        for name in record["fingerprints"] | self.fingerprints:
            if record["fingerprints"].get(name) != self.fingerprints.get(name):
                found[name] = f"the {name} differs"
        rows = len(unpacked(record["rows"]["train"]))
        defaults = {x.name: x.default for x in (*fields(self.recipe), *fields(Variant))}
        for name, now in self.deciding_settings(rows).items():
            before = record["settings"].get(name, defaults.get(name))
            if before != now:
                found[name] = f"{flag(name)} was {before!r} and is now {now!r}"
        if record["code"][-1] != self.options.code:
            found["code"] = "the code differs"
        return found

    def other_code(self, afresh: str = "") -> UserError:
        return UserError(
            f"{self.folder} was trained by other code: it has been edited or upgraded since. If "
            "that changes no result, type --resume to go on with the run. To start afresh, "
            f"{afresh or 'move it away or name another --out'}."
        )


# ---- Folders and their records. ------------------------------------------------------------------


def folder_for(dataset: str, kind: str, key: object) -> Path:
    data = re.sub(r"[^\w-]+", "-", Path(dataset).stem).strip("-") or "data"
    return Path("runs", f"{data}-{kind}-{digest([repr(key)])[:8]}")


def training_folder(options: Options, key: object) -> Path:
    method = options.method_name.rpartition(":")[2]  # of mine.py:rising, that is rising
    return folder_for(options.dataset, method, key)


def runs_named_like(options: Options) -> list[Path]:
    """The runs of this data set and method under runs/, newest first."""
    example = training_folder(options, key=None)
    pattern = example.name[:-8] + "?" * 8  # any hash
    found = example.parent.glob(pattern)
    return sorted(found, key=lambda path: -path.stat().st_mtime)


def may_have_begun(options: Options) -> bool:
    """As far as can be told before the data and the model have been downloaded."""
    if options.out:
        return Path(options.out).expanduser().exists()
    return bool(runs_named_like(options))


def has_begun(folder: Path, record: Json) -> bool:
    """Whether any training, or any result, has been saved in it. It may have been lost since."""
    saved = "checkpoint.pt", "model", "metrics.json"
    return "saved_step" in record or any((folder / name).exists() for name in saved)


def rows_of_record(record: Json, splits: Splits) -> Splits:
    if "unquoted" in record:
        from ..extras.old_formats import with_unquoted

        splits = with_unquoted(record["unquoted"], splits)
    return recorded_rows(splits, record["rows"])


def record_bytes(folder: Path) -> bytes:
    return (folder / "run.json").read_bytes() if "run.json" in recover_and_list(folder) else b""


def read_record(folder: Path) -> Json | None:
    """What its run.json says. None if the folder is new or empty."""
    names = recover_and_list(folder) - {LOCK, SOFT_LOCK, HOLDER}
    if not names:
        return None
    if "run.json" not in names:
        raise UserError(f"{folder} holds other files. Name a new folder with --out.")
    with reading(folder / "run.json", START_AFRESH):
        record = read_versioned(folder / "run.json", RUN_FORMAT)
        kinds = {"command": str, "settings": dict, "fingerprints": dict, "seconds": float}
        if record["format_version"] == RUN_FORMAT:
            kinds["code"] = list
        for name, kind in kinds.items():
            record[name] = kind(record[name])
        if record["format_version"] == RUN_FORMAT and record["command"] == "train":
            for split in SPLITS:
                unpacked(record["rows"][split])  # to see that they can be read
    return record


def acquire_lock(folder: Path) -> BaseFileLock:
    """The system frees its lock however we end. On a disk without locks, a file stands for one."""
    lock: BaseFileLock = FileLock(folder / LOCK)
    try:
        try:
            lock.acquire(blocking=False)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            lock = SoftFileLock(folder / SOFT_LOCK)
            lock.acquire(timeout=1)
    except Timeout as busy:
        holder = folder / HOLDER
        who = holder.read_text() if holder.exists() else "another process"
        remedy = "Wait, stop it, or use another --out. If it has ended, delete"
        raise InUse(f"{folder} is in use by {who}. {remedy} {busy.lock_file}.") from None
    return lock


# ---- Fingerprints. -------------------------------------------------------------------------------


def rows_fingerprint(rows: list[Row]) -> str:
    """Of their ids and their texts."""
    return f"{len(rows)} rows, {digest(repr(row[:3]) for row in rows)}"


def used_fingerprints(rows: Splits) -> dict[str, str]:
    """Of the pairs that a run trains and validates on, and of its test rows."""
    found = {}
    for name in "train", "validation":
        with suppress_notices():
            pairs = [row.pair for row in with_both_sides(rows[name], name)]
        texts = (f"{len(text)} {text}" for text in chain.from_iterable(pairs))
        found[f"{name} data"] = f"{len(pairs)} rows, {digest(texts)}"
    return found | {"test data": rows_fingerprint(rows["test"])}


def model_fingerprint(summarizer: Summarizer) -> str:
    """Of all that decides what it learns and writes, wherever it lies, but for its search."""
    config = repr(summarizer.model.config)
    vocabulary = summarizer.tokenizer.files().values()
    learned = sorted(summarizer.learned - {HAS_OLD_HASHES})
    weights = (x.flatten().view(torch.uint8).numpy().data for x in summarizer.weights().values())
    return digest([config, *vocabulary, *learned, *weights])
