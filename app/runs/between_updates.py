"""What happens between a Trainer's updates: logging, validating, saving, stopping."""

import json
import shutil
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf, isfinite
from pathlib import Path
from typing import Any

import torch

from ..console import UserError, note, one_line, progress, side_by_side
from ..core import Summarizer, data, rteafor
from ..files.corpus import Pairs
from ..machine import processes
from ..storage import reading, staged, write_json
from . import identity, models
from .folder import OTHER_CODE, Run

CHECKPOINT_SECONDS = 600  # a checkpoint is gigabytes, and a fast GPU validates twice a minute


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """A signal to stop is noted, so that the update can end and be saved. A second Ctrl-C acts.

    Several processes would each stop at a step of their own, so they rely on the regular saves.
    """
    received: list[int] = []
    alone = processes.WORLD_SIZE == 1
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # a closed terminal, unless the run is under nohup

    def defer(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    handlers = {number: signal.signal(number, defer) for number in numbers if alone}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def mirrored(run: Run) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that copies a line of the log to TensorBoard, if that is asked for.

    The events are made anew from the log at each start, so a resumed run has no doubled points.
    """
    if not run.settings["tensorboard"]:
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def write(line: dict[str, Any]) -> None:
        for name, value in line.items():
            if name != "step" and value is not None:
                writer.add_scalar(name, value, line["step"])

    shutil.rmtree(run.folder / "tensorboard", ignore_errors=True)
    with SummaryWriter(run.folder / "tensorboard", flush_secs=30) as writer:
        for line in run.read_log():
            write(line)
        yield write


class Training:
    """One run's training. Every process makes the updates; rank 0 alone has a `run` to write."""

    def __init__(
        self, summarizer: Summarizer, trainer: rteafor.Trainer, validation: Pairs, by_time: bool
    ) -> None:
        """Checkpoints are spaced `by_time`, or else one is saved at each validation."""
        self.summarizer, self.trainer, self.validation = summarizer, trainer, validation
        self.parts: dict[str, Any] = {"model": summarizer.model, "optimizer": trainer.optimizer}
        self.parts["scaler"] = trainer.scaler
        self.by_time, self.began, self.saved_at = by_time, time.monotonic(), -inf

    def restore(self, state: dict[str, Any] | None) -> int:
        """Returns how many updates are done."""
        if state is None:
            return 0
        for name, part in self.parts.items():
            if state[name]:  # the scaler's is empty unless the run was in float16
                part.load_state_dict(state[name])
        if "vocabulary" in state:  # another version of SentencePiece might have learned another
            tokenizer = data.PegasusTokenizer(state["vocabulary"])
            self.summarizer.tokenizer = self.trainer.batcher.tokenizer = tokenizer
        return state["step"]

    def checkpoint(self, run: Run, step: int) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        if isinstance(tokenizer := self.summarizer.tokenizer, data.PegasusTokenizer):
            state["vocabulary"] = tokenizer.pieces.serialized_model_proto()
        run.save_checkpoint({"step": step, **state})
        self.saved_at = time.monotonic()

    def is_due(self, validated: bool) -> bool:
        """By time, the first validation saves too, so that a disk that is too small shows early."""
        if not self.by_time:
            return validated
        waited = time.monotonic() - max(self.began, self.saved_at)
        return waited >= CHECKPOINT_SECONDS or (validated and self.saved_at == -inf)

    def fit(self, pairs: Pairs, run: Run | None) -> None:
        with reading(run.checkpoint if run else "The checkpoint"):
            done = self.restore(processes.from_rank_0(run.resume() if run else None))
        self.trained_on = "".join(f"{models.mark(row)}\n" for row in pairs.rows)
        updates = self.trainer.updates(pairs, done)
        try:
            if run:
                self.introduce(run, done, pairs[0])
                self.follow(updates, run, done)
                report_truncation(run)
            for _, figures in updates:  # the other processes only help
                processes.averaged(figures)
        except FloatingPointError as error:
            in_fp32 = self.trainer.dtype == torch.float32
            safer = "" if in_fp32 else ", or continue with --precision fp32"
            remedy = f"Start again with a lower --lr{safer}."
            raise UserError(f"{error}. Any earlier save is intact. {remedy}") from error

    def follow(self, updates: Iterator[tuple[data.Update, Any]], run: Run, done: int) -> None:
        steps, save_every = run.settings["steps"], run.settings["save_every"]
        bar = progress("training", steps, "update", done)
        with deferred_signals() as stop, mirrored(run) as mirror, bar:
            for update, figures in updates:
                step, figures = update.step, processes.averaged(figures)
                shown = {name: f"{figures[name]:.3f}" for name in ("nll", "kl") if name in figures}
                bar.set_postfix(loss=f"{figures['loss']:.3f}", **shown, refresh=False)
                bar.update()
                if validated := step % save_every == 0 or step == steps:
                    figures["validation_loss"] = self.validate(run, step)
                run.append_log(line := log_line(update, figures))
                mirror(line)
                if step == steps and run.settings["keep_last"]:
                    self.save(run.folder / "last")
                if step == steps:
                    run.update_record(best=run.best())  # this marks the training as done
                elif stop or self.is_due(validated):
                    self.checkpoint(run, step)
                if stop:
                    note(f"Saved at update {step}. Type the same command to continue.")
                    raise SystemExit(128 + stop[0])

    def introduce(self, run: Run, done: int, pair: tuple[str, str]) -> None:
        if done:
            note(f"Continuing from update {done}.")
        if run.record["code"][-1] != identity.code():
            note(f"Warning: this run goes on, but was begun {OTHER_CODE.format(run.folder)}")
            if (best := run.best())["step"]:  # the loss may now be measured otherwise
                kept = models.load(str(run.model)).model.to(self.trainer.device)
                best["validation_loss"] = self.trainer.validate(kept, self.validation)
                write_json(run.model / "validation.json", best)
                note(f"The best model's validation loss is now {best['validation_loss']:.4f}.")
            run.adopt()
        if self.summarizer.mask_id != self.summarizer.tokenizer.mask_id:
            note(f"With no <mask> embedding, <unk> (id {self.trainer.mask_id}) stands in for it.")
        s = run.settings
        is_typical = s["augment"] == "mask" and s["rate"] == 1 and not s["first_rate"]
        if s["method"] in ("rteafor", "augmentation") and is_typical:
            self.show_views(pair)

    def show_views(self, pair: tuple[str, str]) -> None:
        tokenizer, trainer = self.summarizer.tokenizer, self.trainer
        prefix = trainer.batcher.collate([trainer.batcher.example(*pair)], 1).prefix[0]
        torch.manual_seed(trainer.recipe.seed)
        masked = rteafor.mask_tokens(prefix, -1, trainer.recipe.beta, trainer.keep)
        note("The decoder sees each summary twice:")
        for name, view in ("true:  ", prefix), ("masked:", masked):
            words = ["<mask>" if i == -1 else tokenizer.decode([i]) for i in view.tolist()]
            note(f"  {name} {one_line(' '.join(words), 400)}")

    def save(self, folder: Path, validation: dict[str, float] | None = None) -> None:
        with staged(folder) as stage:
            self.summarizer.save(stage)
            (stage / models.TRAINED_ON).write_text(self.trained_on)
            if validation:
                (stage / "validation.json").write_text(json.dumps(validation, indent=2))

    def validate(self, run: Run, step: int) -> float:
        """Measure the validation loss, show a summary, and save the weights if they are best."""
        summarizer, device = self.summarizer, self.trainer.device
        loss = self.trainer.validate(summarizer.model, self.validation)
        verdict = ""
        if loss <= run.best()["validation_loss"]:
            verdict = " (the best so far)"
            self.save(run.model, {"step": step, "validation_loss": loss})
        note(f"Update {step}: validation loss {loss:.4f}{verdict}")

        document, reference = self.validation[0]
        with warnings.catch_warnings(action="ignore"):  # that the summary is cut off
            [sample] = summarizer.stream([document], device=device, precision="fp32")
        note(side_by_side({"  reference": reference, "  model": sample.text}))
        return loss


def log_line(update: data.Update, figures: dict[str, float]) -> dict[str, float | None]:
    return {
        "step": update.step,
        **{name: x if isfinite(x) else None for name, x in figures.items()},  # JSON has no NaN
        "examples": len(update.examples),
        "truncated_documents": sum(example.source.truncated for example in update.examples),
        "truncated_summaries": sum(example.target.truncated for example in update.examples),
    }


def report_truncation(run: Run) -> None:
    lines = run.read_log()
    seen = sum(line["examples"] for line in lines)
    for side, flag in ("documents", "--max-source-len"), ("summaries", "--max-target-len"):
        share = sum(line[f"truncated_{side}"] for line in lines) / seen
        note(f"Truncated in training: {share:.1%} of {side} ({flag}).")
