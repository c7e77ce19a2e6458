"""What the user sees while a command trains."""

import time
from contextlib import ExitStack
from datetime import datetime, timedelta
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .messages import notice, one_line, print_status, progress_bar, side_by_side
from .run import TrainingRun
from .settings import AnyRecipe, omit
from .summarizer import Summarizer
from .validation import BEST, Validation


class Display(ExitStack):
    def __init__(
        self,
        run: TrainingRun,
        summarizer: Summarizer,
        recipe: AnyRecipe,
        validation: Validation,
        done: int,
    ) -> None:
        super().__init__()
        self.summarizer = summarizer
        self.recipe = recipe
        self.validation = validation
        self.done = done  # the updates that were made before this command
        self.began = time.monotonic()
        self.has_told_the_end = False

        if done:
            print_status(f"Continuing from update {done}.")
        if summarizer.mask_id != summarizer.tokenizer.mask_id:
            notice(f"With no <mask> embedding, <unk> (id {summarizer.mask_id}) stands in for it.")
        self.views: list[list[int]] = []  # those of the first summary that the model is given
        self.hook = self.enter_context(collect_views(summarizer.model, self.views))
        if run.machine.compile:  # the compiler would have to trace the hook too
            self.hook.remove()
        self.board = None
        if run.options.tensorboard:
            from ..extras.board import Board

            self.board = self.enter_context(Board(run.folder))
        bar = progress_bar("training", recipe.steps, unit="update", initial=done)
        self.bar = self.enter_context(bar)

    def update(self, metrics: dict[str, float], is_best: bool) -> None:
        if metrics["step"] == self.done + 1:
            self.hook.remove()
            show_views(self.summarizer, self.views)
        losses = omit([*BEST, "lr", "grad_norm"], metrics)  # and whatever else the method logs
        self.bar.set_postfix({name: f"{x:.3f}" for name, x in losses.items()}, refresh=False)
        self.bar.update()
        if not self.has_told_the_end:
            self.tell_the_end(int(metrics["step"]))
        if "validation_loss" in metrics:
            self.show_validation(metrics, is_best)
        if self.board:
            self.board.add(metrics)

    def tell_the_end(self, step: int) -> None:
        """As soon as the pace is known: after a tenth of the updates, or after 20 seconds."""
        recipe = self.recipe
        made = step - self.done
        seconds = time.monotonic() - self.began
        is_tenth_made = 10 * made >= recipe.steps - self.done
        if made < 3 or not (is_tenth_made or seconds >= 20):
            return
        left = timedelta(seconds=seconds / made * (recipe.steps - step))
        hours = left.total_seconds() / 3600
        duration = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
        end = f"{datetime.now() + left:%A at %H:%M}"
        print_status(
            f"At this pace, the updates end in {duration}, on {end}. Then come the scores."
        )
        if hours >= 3 and recipe.hours is None:
            print_status("To fit the run into the time that you have, start it again with --hours.")
        self.has_told_the_end = True

    def show_validation(self, metrics: dict[str, float], is_best: bool) -> None:
        rouge1 = metrics["validation_rouge1"]
        loss = metrics["validation_loss"]
        line = f"Update {metrics['step']}: validation ROUGE-1 {rouge1:.2f}, loss {loss:.4f}"
        print_status(f"{line} (the best so far)" if is_best else line)
        validation = self.validation
        _, reference = validation.written[0]
        print_status(side_by_side({"  reference": reference, "  model": validation.sample}))


def collect_views(model: nn.Module, views: list[list[int]]) -> RemovableHandle:
    """A hook that notes the prefixes of one document: the first that the model is called on."""
    sources: list[Tensor] = []

    def collect(called: nn.Module, arguments: tuple[Any, ...]) -> None:
        if called is model and called.training and len(arguments) == 3:
            source, _, prefixes = arguments
            sources.append(source)
            if source is sources[0]:
                views.extend(prefixes[0].tolist())

    return model.register_forward_pre_hook(collect)


def show_views(summarizer: Summarizer, views: list[list[int]]) -> None:
    if len(views) < 2:
        return
    tokenizer, mask_id = summarizer.tokenizer, summarizer.mask_id
    print_status("The decoder sees each summary more than once. For example:")
    for view in views:
        name = "masked:" if mask_id in view else "unmasked:"
        words = ["<mask>" if i == mask_id else tokenizer.decode([i]) for i in view]
        print_status(f"  {name:<10}{one_line(' '.join(words), 400)}")
