"""What the command does between a Trainer's updates: it logs, saves, and stops when told to."""

import json
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from math import inf, isfinite
from tempfile import TemporaryFile

import torch

from ... import Metrics, Trainer, mask_tokens
from ...support import saving
from ...support.atomic import contents, writing
from ...support.loading import read_json
from ...support.messages import notice, one_line, progress_bar, reading
from ...support.settings import pick
from ...support.tokenizer import PegasusTokenizer
from ..console import note, side_by_side
from ..machine import processes, sizing
from . import models
from .folder import AFRESH, Record, Run

CHECKPOINT_SECONDS = 600  # a checkpoint is gigabytes, and a fast GPU validates twice a minute
PARTS = "model", "optimizer", "scaler"  # of a Trainer, that a checkpoint holds
BEST = "step", "validation_loss", "validation_rouge1"


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A signal to stop is noted, so that the update can end and be saved. A second Ctrl-C acts."""
    received, numbers = [0], [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a closed terminal, unless the run is under nohup

    def defer(number: int, frame: object) -> None:
        if received[0] and number == signal.SIGINT:
            raise KeyboardInterrupt
        received[0] = number

    handlers = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def mirrored(run: Run) -> Iterator[Callable[[Record], None]]:
    """Yields a function that copies a line of the log to TensorBoard, if that is asked for.

    The events are made anew from the log at each start, so a resumed run has no doubled points.
    """
    if not run.settings["tensorboard"]:
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def write(line: Record) -> None:
        for name, value in line.items():
            if name != "step" and value is not None:
                writer.add_scalar(name, value, line["step"])

    shutil.rmtree(run.folder / "tensorboard", ignore_errors=True)
    with SummaryWriter(run.folder / "tensorboard", flush_secs=30) as writer:
        for line in run.log.read_bytes().splitlines():
            write(json.loads(line))
        yield write


def checkpoint_seconds(trainer: Trainer) -> float:
    """A run that must be on time may lose a tenth of it, at most."""
    return min(CHECKPOINT_SECONDS, 360 * (trainer.recipe.hours or inf))


def seconds_to_save(trainer: Trainer, run: Run) -> tuple[float, float]:
    """Those that a model takes, and the share of the time that goes to checkpoints."""
    size, start = 4 * sizing.weights(trainer.model.config), time.monotonic()
    with writing(run.folder), TemporaryFile(dir=run.folder) as probe:
        written = probe.write(bytes(min(size, 2**26)))
        os.fsync(probe.fileno())
    seconds = (time.monotonic() - start) * size / written
    return seconds, 3 * seconds / (3 * seconds + checkpoint_seconds(trainer))


def tell_the_end(trainer: Trainer, seconds: float) -> None:
    end, hours = datetime.now() + timedelta(seconds=seconds), seconds / 3600
    left = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
    note(f"At this pace, the updates end in {left}, on {end:%A at %H:%M}. Then come the scores.")
    if hours >= 3 and trainer.recipe.hours is None:
        note("To fit the run into the time that you have, start it again with --hours.")


def follow(trainer: Trainer, run: Run | None, done: int) -> None:
    """Every process makes the updates, and all stop at the same one. Rank 0 alone has a `run`."""
    if not run:
        with deferred_signals() as received:
            for _ in trainer.fit(done):
                if stop := processes.highest(received[0]):
                    raise SystemExit(128 + processes.highest(stop))  # once rank 0 has saved
        return

    introduce(trainer, run, done)
    steps, every = trainer.recipe.steps, run.settings["save_every"]
    bar = progress_bar("training", steps, unit="update", initial=done)
    began, has_saved, has_told = time.monotonic(), False, False
    due = began + checkpoint_seconds(trainer)
    with deferred_signals() as received, mirrored(run) as mirror, bar:
        for figures, is_best in trainer.fit(done, every):
            shown = pick(["loss", "nll", "kl"], figures)
            bar.set_postfix({name: f"{x:.3f}" for name, x in shown.items()}, refresh=False)
            bar.update()
            made, seconds = figures["step"] - done, time.monotonic() - began
            if not has_told and made >= 3 and (10 * made >= steps - done or seconds >= 20):
                tell_the_end(trainer, seconds / made * (steps - figures["step"]))
                has_told = True
            if validated := "validation_loss" in figures:
                show_validation(trainer, figures, is_best)
            if is_best:
                saving.save(trainer.summarizer, run.model, validation=pick(BEST, figures))
            line = {name: x if isfinite(x) else None for name, x in figures.items()}  # no NaN
            run.append_log(line)
            mirror(line)

            # The first validation saves too, so that a disk that will not do shows early.
            is_due = time.monotonic() >= due or (validated and (every or not has_saved))
            stop = processes.highest(received[0])
            if figures["step"] == steps:
                run.update_record(best=pick(BEST, trainer.best))  # this marks the training as done
            elif stop or is_due:
                run.save_checkpoint({"step": figures["step"], **state_of(trainer)})
                due, has_saved = time.monotonic() + checkpoint_seconds(trainer), True
            if stop:
                note(f"Saved at update {figures['step']}. Type the same command to continue.")
                raise SystemExit(128 + processes.highest(stop))


def state_of(trainer: Trainer) -> Record:
    state = {name: getattr(trainer, name).state_dict() for name in PARTS}
    if isinstance(tokenizer := trainer.summarizer.tokenizer, PegasusTokenizer):
        state["vocabulary"] = tokenizer.pieces.serialized_model_proto()
    return state


def introduce(trainer: Trainer, run: Run, done: int) -> None:
    summarizer, s = trainer.summarizer, run.settings
    if done:
        note(f"Continuing from update {done}.")
    if contents(run.model):  # its weights may be newer than the checkpoint's
        with reading(run.model / "validation.json", AFRESH):
            trainer.best = {"step": int(read_json(run.model / "validation.json")["step"])}
        kept = replace(models.load(run.model), search=summarizer.search)
        kept.model.to(trainer.machine.device)
        trainer.best |= trainer.validation(kept)  # again, since the code or the machine may be new
    if summarizer.mask_id != summarizer.tokenizer.mask_id:
        notice(f"With no <mask> embedding, <unk> (id {summarizer.mask_id}) stands in for it.")
    is_typical = s["augment"] == "mask" and s["rate"] == 1 and not s["first_rate"]
    if s["method"] in ("rteafor", "augmentation") and is_typical:
        prefix = trainer.batcher.collate([trainer.batcher.example(*trainer.pairs[0])]).prefix[0]
        torch.manual_seed(trainer.recipe.seed)
        masked = mask_tokens(prefix, -1, trainer.recipe.beta, summarizer.keep)
        note("The decoder sees each summary twice:")
        for name, view in ("true:  ", prefix), ("masked:", masked):
            words = ["<mask>" if i < 0 else summarizer.tokenizer.decode([i]) for i in view.tolist()]
            note(f"  {name} {one_line(' '.join(words), 400)}")


def show_validation(trainer: Trainer, figures: Metrics, is_best: bool) -> None:
    scores = "validation ROUGE-1 {validation_rouge1:.2f}, loss {validation_loss:.4f}"
    note(f"Update {figures['step']}: {scores.format(**figures)}{' (the best so far)' * is_best}")
    validation = trainer.validation
    note(side_by_side({"  reference": validation.written[0][1], "  model": validation.sample}))
