"""What happens between a Trainer's updates: they are logged and saved, and may be stopped."""

import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from math import isfinite
from pathlib import Path
from typing import Protocol, Self
from zipfile import ZipFile

import torch
from torch import Tensor

from ..convert_weights import load
from .devices import (
    from_rank_0,
    highest,
    own_random_numbers,
    take_weights_from_rank_0,
)
from .display import Display
from .files import Json, check_version, read_json, recover_and_list, staged, writing
from .messages import (
    print_status,
    progress_bar,
    reading,
    suppress_notices,
)
from .run import HARDWARE_SETTINGS, RUN_FORMAT, START_AFRESH, TrainingRun
from .settings import AnyRecipe, pick
from .summarizer import Summarizer
from .tokenizer import PegasusTokenizer
from .validation import BEST, Validation

CHECKPOINT_SECONDS = 600  # a checkpoint is gigabytes, and a fast GPU validates twice a minute


class AnyTrainer(Protocol):
    """What this file needs of the Trainer in rteafor.py."""

    summarizer: Summarizer
    validation: Validation
    best: dict[str, float]

    @property
    def recipe(self) -> AnyRecipe: ...

    def state_dict(self) -> Json: ...

    def load_state_dict(self, state: Json) -> None: ...


class Checkpoints(ExitStack):
    """It brings the trainer to where the run stopped, after `done` updates, and saves it since."""

    def __init__(self, run: TrainingRun, trainer: AnyTrainer) -> None:
        """All the saved files are read and checked here, before any is changed."""
        super().__init__()
        self.run = run
        self.trainer = trainer
        self.is_writer = run.machine.rank == 0  # under torchrun, only the first process is
        self.has_saved = False

        state = from_rank_0(read_checkpoint(run) if self.is_writer else None)
        self.done: int = state["step"]
        if self.done:
            with reading(run.folder / "checkpoint.pt", START_AFRESH):
                trainer.load_state_dict(state)
        del state  # it is three times the model's size
        take_weights_from_rank_0(trainer.summarizer.model)
        trainer.summarizer.learned.update(run.record.get("learned_before", []))
        if self.is_writer:
            self.log_length = log_length(self.log, self.done)
            self.restore_best()

    @property
    def log(self) -> Path:
        return self.run.folder / "log.jsonl"

    def __enter__(self) -> Self:
        if self.is_writer:
            self.take_over()
            with writing(self.run.folder), self.log.open("ab") as log:
                log.truncate(self.log_length)  # the updates after the checkpoint are made again
            trainer = self.trainer
            shown = trainer.summarizer, trainer.recipe, trainer.validation
            self.display = self.enter_context(Display(self.run, *shown, self.done))
        self.stop = self.enter_context(deferred_signals())
        self.next_save = time.monotonic() + checkpoint_seconds(self.trainer.recipe)
        return self

    def after_update(self, metrics: dict[str, float], is_best: bool) -> None:
        stop_signal = highest(self.stop.signal)  # all processes stop at the same update
        if self.is_writer:
            self.display.update(metrics, is_best)
            self.save(metrics, is_best, must_stop=bool(stop_signal))
        if stop_signal:
            highest(stop_signal)  # the others wait here until the first has saved
            raise SystemExit(128 + stop_signal)

    def save(self, metrics: dict[str, float], is_best: bool, must_stop: bool) -> None:
        """The best weights, the log's line, and a checkpoint if one is due."""
        run, trainer = self.run, self.trainer
        step = int(metrics["step"])
        if is_best:
            trainer.summarizer.save(run.model_folder, validation=pick(BEST, metrics))
        line = {name: x if isfinite(x) else None for name, x in metrics.items()}  # JSON has no NaN
        with writing(run.folder), self.log.open("a") as log:
            log.write(json.dumps(line) + "\n")

        # The first validation saves too, so that a disk that will not do shows early.
        validation_saves = bool(trainer.recipe.save_every) or not self.has_saved
        is_due = time.monotonic() >= self.next_save
        if trainer.validation.is_due(step) and validation_saves:
            is_due = True
        if step == trainer.recipe.steps:
            run.update_record(best=pick(BEST, trainer.best))  # this marks the training as done
        elif is_due or must_stop:
            self.save_checkpoint(step)
            self.next_save = time.monotonic() + checkpoint_seconds(trainer.recipe)
            self.has_saved = True
        if must_stop:
            print_status(f"Saved at update {step}. Type the same command to continue.")

    def save_checkpoint(self, step: int) -> None:
        state = {"format_version": RUN_FORMAT, "step": step, **self.trainer.state_dict()}
        tokenizer = self.trainer.summarizer.tokenizer
        if isinstance(tokenizer, PegasusTokenizer):  # a model from scratch has learned its own
            state["vocabulary"] = tokenizer.pieces.serialized_model_proto()
        with staged(self.run.folder) as stage, self.log.open("rb+") as log:
            os.fsync(log.fileno())  # the log must never be behind the checkpoint
            torch.save(state, stage / "checkpoint.pt")
        self.run.update_record(saved_step=step)

    def restore_best(self) -> None:
        """Tell the trainer how good the weights in model/ are. They may postdate the checkpoint.

        They are validated again, since the code or the machine may have changed.
        """
        folder, trainer = self.run.model_folder, self.trainer
        if not recover_and_list(folder):
            return
        with reading(folder / "validation.json", START_AFRESH):
            step = int(read_json(folder / "validation.json")["step"])
        with suppress_notices():  # we know that its run is unfinished
            best = load(folder)
        best.model.to(self.run.machine.device)
        metrics = trainer.validation(replace(best, search=trainer.summarizer.search))
        trainer.best = {"step": step, **metrics}

    def take_over(self) -> None:
        """Record that this command, this code and this machine make the next updates."""
        run = self.run
        hardware = pick(HARDWARE_SETTINGS, run.settings)
        run.update_record(
            **run.environment(),
            code=append_if_changed(run.record["code"], run.options.code),
            trained_with=append_if_changed(run.record.get("trained_with", []), hardware),
            unused_settings=run.options.unused_settings,
            updates=self.trainer.recipe.steps,  # under --hours, they are fewer than the settings'
        )


class BestInMemory(ExitStack):
    """What the library does in place of Checkpoints. It has no folder."""

    def __init__(self, trainer: AnyTrainer, progress: bool) -> None:
        super().__init__()
        self.model = trainer.summarizer.model
        self.log: list[dict[str, float]] = []
        self.best_weights: dict[str, Tensor] = {}
        self.shown: dict[str, float] = {}
        self.callback(self.end_with_best)  # after Ctrl-C too
        self.enter_context(own_random_numbers())
        bar = progress_bar("training", trainer.recipe.steps, progress, unit="update")
        self.bar = self.enter_context(bar)

    def after_update(self, metrics: dict[str, float], is_best: bool) -> None:
        if is_best:
            weights = self.model.state_dict()
            self.best_weights = {name: x.to("cpu", copy=True) for name, x in weights.items()}
        self.log.append(metrics)
        self.shown |= pick(["loss", "validation_rouge1"], metrics)
        self.bar.set_postfix(self.shown, refresh=False)
        self.bar.update()

    def end_with_best(self) -> None:
        if self.best_weights:
            self.model.load_state_dict(self.best_weights)
        self.model.eval()


def append_if_changed(history: list[object], latest: object) -> list[object]:
    return history if history[-1:] == [latest] else [*history, latest]


def read_checkpoint(run: TrainingRun) -> Json:
    """A run that has never saved one is at step 0. One that has lost it is refused."""
    path = run.folder / "checkpoint.pt"
    if not path.exists() and "saved_step" not in run.record:
        return {"step": 0}
    with reading(path, START_AFRESH), ZipFile(path) as archive:
        if archive.testzip():  # torch.load does not look at the checksums
            raise ValueError("a checksum is wrong")
        # It is mapped, since it might not fit in memory beside the data and the starting model.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        check_version(state, path, RUN_FORMAT)
        return state | {"step": int(state["step"])}


def log_length(log: Path, step: int) -> int:
    """The bytes of the log's lines up to this update, which must all be there."""
    if step == 0:
        return 0
    with reading(log, START_AFRESH):
        lines = log.read_bytes().splitlines(keepends=True)[:step]
        whole = [line for line in lines if line.endswith(b"\n") and "loss" in json.loads(line)]
        if len(whole) < step:
            raise ValueError(f"it should reach update {step}")
    return sum(map(len, lines))


def checkpoint_seconds(recipe: AnyRecipe) -> float:
    """Between checkpoints. A run that must be on time may lose a tenth of its time, at most."""
    if recipe.hours is None:
        return CHECKPOINT_SECONDS
    return min(CHECKPOINT_SECONDS, 3600 * recipe.hours / 10)


@dataclass
class StopRequest:
    signal: int = 0  # none has come


@contextmanager
def on_signals_to_stop(handle: Callable[[int, object], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a closed terminal, unless the run is under nohup
    handlers = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """A signal to stop is noted, so that the update can end and be saved. A second Ctrl-C acts."""
    stop = StopRequest()

    def defer(number: int, frame: object) -> None:
        if not stop.signal:
            stop.signal = number
            with suppress(OSError):  # a handler must not print: it may have interrupted a print
                os.write(2, b"\nStopping after this update.\n")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    with on_signals_to_stop(defer):
        yield stop
