"""What the command does between a Trainer's updates: it logs, saves, and stops when told to."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import isfinite
from tempfile import TemporaryFile

from ... import Recipe, Summarizer, Trainer
from ...model import Config
from ...support import saving, sizing
from ...support.atomic import contents, writing
from ...support.messages import reading, suppress_notices
from ...support.settings import pick
from ...support.stored import Json, read_json
from ...support.time_budget import SaveCosts
from ...support.tokenizer import PegasusTokenizer
from ..console import note
from ..machine import processes
from . import models, progress
from .folder import START_AFRESH, Run

CHECKPOINT_SECONDS = 600  # a checkpoint is gigabytes, and a fast GPU validates twice a minute
BEST = "step", "validation_loss", "validation_rouge1"  # what is recorded of the best weights


def train_and_save(trainer: Trainer, run: Run, done: int) -> None:
    """The updates after the first `done`, in the one process that has the run's folder."""
    recipe = trainer.recipe
    next_checkpoint = time.monotonic() + checkpoint_seconds(recipe)
    has_saved = False
    with deferred_signals() as stop, progress.shown(trainer, run, done) as display:
        for metrics, is_best in trainer.fit(done):
            step = int(metrics["step"])
            display.update(metrics, is_best)
            if is_best:
                saving.save(trainer.summarizer, run.model, validation=pick(BEST, metrics))
            # JSON has no NaN.
            run.append_log({name: x if isfinite(x) else None for name, x in metrics.items()})

            # The first validation saves too, so that a disk that will not do shows early.
            validation_saves = bool(recipe.save_every) or not has_saved
            is_due = time.monotonic() >= next_checkpoint
            if trainer.validation.is_due(step) and validation_saves:
                is_due = True
            stop_signal = processes.highest(stop.signal)  # all processes stop at the same update
            if step == recipe.steps:
                run.update_record(best=pick(BEST, trainer.best))  # this marks the training as done
            elif is_due or stop_signal:
                run.save_checkpoint(state_of(trainer, step))
                next_checkpoint = time.monotonic() + checkpoint_seconds(recipe)
                has_saved = True
            if stop_signal:
                note(f"Saved at update {step}. Type the same command to continue.")
                exit_together(stop_signal)


def train_without_saving(trainer: Trainer, done: int) -> None:
    """The same updates, in each of the other processes."""
    with deferred_signals() as stop:
        for _ in trainer.fit(done):
            if stop_signal := processes.highest(stop.signal):
                exit_together(stop_signal)


def exit_together(stop_signal: int) -> None:
    processes.highest(stop_signal)  # the others wait here until rank 0 has saved
    raise SystemExit(128 + stop_signal)


@dataclass
class StopRequest:
    signal: int = 0  # none has come


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """A signal to stop is noted, so that the update can end and be saved. A second Ctrl-C acts."""
    stop = StopRequest()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a closed terminal, unless the run is under nohup

    def defer(number: int, frame: object) -> None:
        if stop.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = number

    handlers = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


# ---- What a checkpoint holds. --------------------------------------------------------------------


def state_of(trainer: Trainer, step: int) -> Json:
    state: Json = {
        "step": step,
        "model": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "scaler": trainer.scaler.state_dict(),
    }
    tokenizer = trainer.summarizer.tokenizer
    if isinstance(tokenizer, PegasusTokenizer):  # another SentencePiece might learn other pieces
        state["vocabulary"] = tokenizer.pieces.serialized_model_proto()
    return state


def restore(trainer: Trainer, state: Json) -> None:
    if state["step"] == 0:
        return
    trainer.model.load_state_dict(state["model"])
    trainer.optimizer.load_state_dict(state["optimizer"])
    if state["scaler"]:  # it is empty unless the run was in float16
        trainer.scaler.load_state_dict(state["scaler"])


def restore_best(trainer: Trainer, run: Run) -> Summarizer | None:
    """Tell the trainer how good the weights in model/ are. They may be newer than the checkpoint.

    They are validated again, since the code or the machine may have changed.
    """
    if not contents(run.model):
        return None
    with reading(run.model / "validation.json", START_AFRESH):
        step = int(read_json(run.model / "validation.json")["step"])
    with suppress_notices():  # we know that its run is unfinished
        best = models.load(run.model)
    best.model.to(trainer.machine.device)
    metrics = trainer.validation(replace(best, search=trainer.summarizer.search))
    trainer.best = {"step": step, **metrics}
    return best


def merge_learned_hashes(best: Summarizer | None, trainer: Trainer, run: Run) -> None:
    """A model that an earlier release saved gets today's hashes, and hands on its own."""
    if best is None:
        return
    trainer.summarizer.learned |= best.learned
    if not trainer.data.hashes <= best.learned:
        best.learned |= trainer.data.hashes
        best.save(run.model)


# ---- The time that saving takes. -----------------------------------------------------------------


def checkpoint_seconds(recipe: Recipe) -> float:
    """Between checkpoints. A run that must be on time may lose a tenth of its time, at most."""
    if recipe.hours is None:
        return CHECKPOINT_SECONDS
    return min(CHECKPOINT_SECONDS, 3600 * recipe.hours / 10)


def save_costs(config: Config, recipe: Recipe, run: Run) -> SaveCosts:
    """From the time that the run's disk takes for up to 64 MB."""
    model_bytes = 4 * sizing.weights(config)
    start = time.monotonic()
    with writing(run.folder), TemporaryFile(dir=run.folder) as probe:
        written = probe.write(bytes(min(model_bytes, 2**26)))
        os.fsync(probe.fileno())
    model_seconds = (time.monotonic() - start) * model_bytes / written
    saving_seconds = 3 * model_seconds  # a checkpoint has Adam's two moments too
    cycle = saving_seconds + checkpoint_seconds(recipe)
    return SaveCosts(model_seconds, saving_seconds / cycle if cycle else 0)
