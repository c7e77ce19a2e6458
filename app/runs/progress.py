"""What the user sees while a run trains. None of it can change the weights."""

import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from ... import Metrics, Trainer, mask_tokens
from ...support.messages import notice, one_line, progress_bar
from ...support.settings import pick
from ..console import note, side_by_side
from .folder import Run

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


@contextmanager
def shown(trainer: Trainer, run: Run, done: int) -> Iterator["Display"]:
    introduce(trainer, run, done)
    with ExitStack() as stack:
        board = stack.enter_context(open_tensorboard(run)) if run.settings["tensorboard"] else None
        bar = progress_bar("training", trainer.recipe.steps, unit="update", initial=done)
        yield Display(trainer, done, stack.enter_context(bar), board)


class Display:
    def __init__(
        self, trainer: Trainer, done: int, bar: tqdm, board: "SummaryWriter | None"
    ) -> None:
        self.trainer = trainer
        self.done = done  # the updates that were made before this command
        self.bar = bar
        self.board = board
        self.began = time.monotonic()
        self.has_told_the_end = False

    def update(self, metrics: Metrics, is_best: bool) -> None:
        losses = pick(["loss", "nll", "kl"], metrics)
        self.bar.set_postfix({name: f"{x:.3f}" for name, x in losses.items()}, refresh=False)
        self.bar.update()
        if not self.has_told_the_end:
            self.tell_the_end(int(metrics["step"]))
        if "validation_loss" in metrics:
            self.show_validation(metrics, is_best)
        if self.board:
            add_to_tensorboard(self.board, metrics)

    def tell_the_end(self, step: int) -> None:
        """As soon as the pace is known: after a tenth of the updates, or after 20 seconds."""
        recipe = self.trainer.recipe
        made = step - self.done
        seconds = time.monotonic() - self.began
        is_tenth_made = 10 * made >= recipe.steps - self.done
        if made < 3 or not (is_tenth_made or seconds >= 20):
            return
        left = timedelta(seconds=seconds / made * (recipe.steps - step))
        hours = left.total_seconds() / 3600
        duration = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
        end = f"{datetime.now() + left:%A at %H:%M}"
        note(f"At this pace, the updates end in {duration}, on {end}. Then come the scores.")
        if hours >= 3 and recipe.hours is None:
            note("To fit the run into the time that you have, start it again with --hours.")
        self.has_told_the_end = True

    def show_validation(self, metrics: Metrics, is_best: bool) -> None:
        rouge1 = metrics["validation_rouge1"]
        loss = metrics["validation_loss"]
        line = f"Update {metrics['step']}: validation ROUGE-1 {rouge1:.2f}, loss {loss:.4f}"
        note(f"{line} (the best so far)" if is_best else line)
        validation = self.trainer.validation
        _, reference = validation.written[0]
        note(side_by_side({"  reference": reference, "  model": validation.sample}))


def introduce(trainer: Trainer, run: Run, done: int) -> None:
    summarizer, settings = trainer.summarizer, run.settings
    if done:
        note(f"Continuing from update {done}.")
    if summarizer.mask_id != summarizer.tokenizer.mask_id:
        notice(f"With no <mask> embedding, <unk> (id {summarizer.mask_id}) stands in for it.")
    has_masks = settings["method"] in ("rteafor", "augmentation") and settings["augment"] == "mask"
    are_rows_alike = settings["rate"] == 1 and settings["first_rate"] == 0
    if has_masks and are_rows_alike:
        show_views(trainer)


def show_views(trainer: Trainer) -> None:
    batcher, tokenizer = trainer.batcher, trainer.summarizer.tokenizer
    [true] = batcher.collate([batcher.example(*trainer.data.pairs[0])]).prefix
    torch.manual_seed(trainer.recipe.seed)
    masked = mask_tokens(true, -1, trainer.recipe.beta, trainer.summarizer.keep)
    note("The decoder sees each summary twice:")
    for name, view in ("true:  ", true), ("masked:", masked):
        words = ["<mask>" if i == -1 else tokenizer.decode([i]) for i in view.tolist()]
        note(f"  {name} {one_line(' '.join(words), 400)}")


def open_tensorboard(run: Run) -> "SummaryWriter":
    """The events are made anew from the log at each start, so a resumed run has no point twice."""
    from torch.utils.tensorboard import SummaryWriter

    shutil.rmtree(run.folder / "tensorboard", ignore_errors=True)
    board = SummaryWriter(run.folder / "tensorboard", flush_secs=30)
    for line in run.log.read_bytes().splitlines():
        add_to_tensorboard(board, json.loads(line))
    return board


def add_to_tensorboard(board: "SummaryWriter", line: Mapping[str, float | None]) -> None:
    for name, value in line.items():
        if name != "step" and value is not None:
            board.add_scalar(name, value, line["step"])
