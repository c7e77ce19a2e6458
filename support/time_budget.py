"""How many updates fit into some hours, found by a short trial that changes no weight."""

import gc
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import ceil
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch

from ..beam import Search
from ..data import Example, Update, cost, encode
from .devices import Machine, own_random_numbers
from .messages import UserError, named
from .summarizer import Summarizer
from .validation import most_written, validation_interval

if TYPE_CHECKING:
    from ..rteafor import Recipe, Trainer

TRIAL_SHARE = 0.01  # of the time, roughly, goes to each kind of work that is tried
PLANNED = 200  # so many updates are counted token by token. The rest are taken to be like them

Row = TypeVar("Row")
Value = TypeVar("Value")


class SaveCosts(NamedTuple):
    model_seconds: float = 0  # to save the best weights once
    checkpoint_share: float = 0  # of the time, that goes to checkpoints


@dataclass
class Timings:
    """What the trial measured, in seconds."""

    rows: int  # that are trained on
    update_ends: list[float]  # the time from the start to the end of each planned update
    validation_rows: int
    validation_loss: float  # for one row
    validation_search: float  # for one row
    saves: SaveCosts

    @property
    def mean_update(self) -> float:
        return self.update_ends[-1] / len(self.update_ends)

    def seconds_for(self, recipe: "Recipe", steps: int) -> float:
        """A run of so many updates, with its validations and saves."""
        if steps <= len(self.update_ends):
            updating = self.update_ends[steps - 1]
        else:
            updating = steps * self.mean_update
        recipe = replace(recipe, steps=steps)
        written = min(self.validation_rows, most_written(recipe, self.rows))
        one_validation = (
            self.validation_rows * self.validation_loss
            + written * self.validation_search
            + self.saves.model_seconds
        )
        validations = ceil(steps / validation_interval(recipe, self.rows))
        return (updating + validations * one_validation) / (1 - self.saves.checkpoint_share)


def fit_into_hours(
    make_trainer: "Callable[[Recipe], Trainer]",
    recipe: "Recipe",
    began: float,  # by time.monotonic
    documents: Sequence[str] = (),  # those that are searched after training
    saves: SaveCosts | None = None,
) -> "Recipe":
    """The recipe with as many updates as fit into its hours, and never more than it had."""
    allowed = 3600 * recipe.hours
    patience = min(30, TRIAL_SHARE * allowed)  # seconds
    trainer = make_trainer(replace(recipe, lr=0))
    summarizer, machine = trainer.summarizer, trainer.machine
    most_steps = trainer.recipe.steps
    length = usual_length(trainer)
    with own_random_numbers():
        timings = time_training(trainer, length, patience, saves or SaveCosts())

    # The last search is sized for an empty device, so its trial must find the device empty too.
    del trainer  # and with it Adam's moments
    gc.collect()
    summarizer.model.cpu()
    last_search = time_last_search(summarizer, documents, length, machine, patience)

    left = allowed - (time.monotonic() - began) - last_search
    left += timings.mean_update / 2  # so that the run ends as near its time as it can
    seconds_for = partial(timings.seconds_for, recipe)
    steps = bisect_right(range(1, most_steps + 1), left, key=seconds_for)
    steps = agreed(steps, machine)
    if steps == 0:
        hours = (allowed - left + seconds_for(1)) / 3600
        problem = f"One update, with its scoring, takes about {hours:.2g} hours here"
        raise UserError(f"{problem}. Raise {named('hours')}, or score fewer rows.")
    return replace(recipe, steps=steps)


def usual_length(trainer: "Trainer") -> int:
    """The model has not yet learned when to stop, so its trial summaries are held to this."""
    summaries = [summary for _, summary in trainer.data.pairs[:50]]
    targets = [trainer.batcher.example("", summary).target for summary in summaries]
    length = ceil(1.25 * fmean(map(len, targets))) + 1
    return min(length, trainer.summarizer.search.max_len)


def time_training(trainer: "Trainer", length: int, patience: float, saves: SaveCosts) -> Timings:
    summarizer = trainer.summarizer
    validation = trainer.validation
    greedy = replace(summarizer.search, beam_size=1, min_len=length, max_len=length)

    def write(examples: list[Example]) -> None:
        sources = [example.source for example in examples]
        run_search(summarizer, sources, greedy, validation.machine)

    update_ends = time_updates(trainer, patience)
    examples = [validation.examples[pair] for pair in validation.pairs]
    examples.sort(key=lambda example: len(example.source))
    return Timings(
        rows=len(trainer.data.pairs),
        update_ends=update_ends,
        validation_rows=len(examples),
        validation_loss=seconds_per_row(partial(validation.loss, summarizer), examples, patience),
        validation_search=seconds_per_row(write, examples, patience),
        saves=saves,
    )


def time_updates(trainer: "Trainer", patience: float) -> list[float]:
    """When each planned update will end, from the seconds that a token takes in the first few."""
    recipe = trainer.recipe
    steps = range(1, min(recipe.steps, PLANNED) + 1)
    pairs = trainer.data.pairs
    updates = list(trainer.batcher.updates(pairs, recipe.batch_size, recipe.seed, steps))
    trainer.train_step(updates[0]._replace(batches=updates[0].batches[:1]))  # the first is slow

    seconds = 0.0
    tokens_done = 0
    for update in updates:
        seconds += timed(partial(trainer.train_step, update))
        tokens_done += tokens(update)
        # Updates take most of a run, so they are timed for longer than the other work.
        if agreed(seconds > 4 * patience, trainer.machine):
            break
    return list(accumulate(tokens(update) * seconds / tokens_done for update in updates))


def time_last_search(
    summarizer: Summarizer, documents: Sequence[str], length: int, machine: Machine, patience: float
) -> float:
    search = replace(summarizer.search, min_len=length, max_len=length)

    def write(texts: list[str]) -> None:
        sources = [encode(summarizer.tokenizer, text, search.max_source_len) for text in texts]
        run_search(summarizer, sources, search, machine)

    return len(documents) * seconds_per_row(write, sorted(documents, key=len), patience)


def run_search(
    summarizer: Summarizer, sources: list[list[int]], search: Search, machine: Machine
) -> None:
    for _ in summarizer.search_batches(dict(enumerate(sources)), search, machine):
        pass


def seconds_per_row(work: Callable[[list[Row]], object], rows: list[Row], patience: float) -> float:
    """Timed on ever more of the rows, since a large batch is quicker by the row.

    The rows come sorted by length, and are picked evenly.
    """
    if not rows:
        return 0
    count = 8
    while True:
        count = min(count, len(rows))
        picked = [rows[(2 * n + 1) * len(rows) // (2 * count)] for n in range(count)]
        seconds = timed(partial(work, picked))
        if seconds >= patience / 2 or count >= min(256, len(rows)):
            return seconds / count
        count *= 4


def timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def tokens(update: Update) -> int:
    total = 0
    for batch in update.batches:
        B, S = batch.source.shape
        total += B * cost(S, batch.labels.size(1))
    return total


def agreed(value: Value, machine: Machine) -> Value:
    """Where several processes train, all go by the clock of the first."""
    box = [value]
    if machine.world_size > 1:
        torch.distributed.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]
