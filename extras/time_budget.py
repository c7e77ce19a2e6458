"""How many updates fit into some hours, found by a short trial that changes no weight."""

import gc
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import ceil
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryFile
from typing import NamedTuple, TypeVar

from torch import nn

from rteafor import Recipe, Trainer

from ..beam import Search
from ..data import Example, Update, cost, encode
from ..model import Config, Transformer
from ..support import sizing
from ..support.checkpoints import checkpoint_seconds
from ..support.devices import Machine, from_rank_0, own_random_numbers
from ..support.files import writing
from ..support.leakage import TrainingData
from ..support.messages import UserError, named
from ..support.summarizer import Summarizer
from ..support.validation import rows_to_summarize, validation_interval

TRIAL_SHARE = 0.01  # roughly the share of the hours that is spent timing each kind of work
# We count the tokens of so many updates, to estimate each one's time. Later ones take the mean.
COUNTED_UPDATES = 200

Item = TypeVar("Item")


class SaveCosts(NamedTuple):
    model_seconds: float = 0  # to save the best weights once
    checkpoint_share: float = 0  # of the time, that goes to checkpoints


@dataclass
class Timings:
    """What the trial measured, in seconds."""

    rows: int  # that are trained on
    update_ends: list[float]  # the time from the start to the end of each counted update
    validation_rows: int
    loss_per_row: float  # the time to compute one validation row's loss
    search_per_row: float  # and to summarize it
    saves: SaveCosts

    @property
    def mean_update(self) -> float:
        return self.update_ends[-1] / len(self.update_ends)

    def seconds_for(self, recipe: Recipe, steps: int) -> float:
        """A run of so many updates, with its validations and saves."""
        if steps <= len(self.update_ends):
            updating = self.update_ends[steps - 1]
        else:
            updating = steps * self.mean_update
        recipe = replace(recipe, steps=steps)
        summarized = min(self.validation_rows, rows_to_summarize(recipe, self.rows))
        one_validation = (
            self.validation_rows * self.loss_per_row
            + summarized * self.search_per_row
            + self.saves.model_seconds
        )
        validations = ceil(steps / validation_interval(recipe, self.rows))
        return (updating + validations * one_validation) / (1 - self.saves.checkpoint_share)


def fit_into_hours(
    summarizer: Summarizer,
    data: TrainingData,
    recipe: Recipe,
    search: Search,
    machine: Machine,
    began: float,  # by time.monotonic
    documents: Sequence[str] = (),  # those that are searched after training
    saves: SaveCosts | None = None,
) -> Recipe:
    """The recipe with as many updates as fit into its hours, and never more than it had."""
    allowed = 3600 * recipe.hours
    trial_seconds = min(30, TRIAL_SHARE * allowed)
    # The trial has a summarizer of its own. It shares the weights, which a rate of 0 leaves alone.
    summarizer = replace(summarizer, model=sharing_weights(summarizer.model))
    trainer = Trainer(summarizer, data, replace(recipe, lr=0), search, machine)
    most_steps = trainer.recipe.steps
    length = usual_length(trainer)
    with own_random_numbers():
        timings = time_training(trainer, length, trial_seconds, saves or SaveCosts())

    # After training, the test documents are searched in batches that fill an empty device. So we
    # empty the device before timing that search.
    del trainer  # and with it Adam's moments
    gc.collect()
    summarizer.model.cpu()
    final_search = time_final_search(summarizer, documents, length, machine, trial_seconds)

    overhead = time.monotonic() - began + final_search
    seconds_left = allowed - overhead
    seconds_left += timings.mean_update / 2  # this rounds to the nearest update, and not down
    seconds_for = partial(timings.seconds_for, recipe)
    # A binary search for the most steps whose time fits.
    steps = bisect_right(range(1, most_steps + 1), seconds_left, key=seconds_for)
    steps = from_rank_0(steps)  # several processes all go by the clock of the first
    if steps == 0:
        hours = (overhead + seconds_for(1)) / 3600
        problem = f"One update, with its scoring, takes about {hours:.2g} hours here"
        raise UserError(f"{problem}. Raise {named('hours')}, or score fewer rows.")
    return replace(recipe, steps=steps)


def sharing_weights(model: Transformer) -> Transformer:
    shared = {id(x): nn.Parameter(x.detach(), x.requires_grad) for x in model.parameters()}
    return deepcopy(model, memo=shared)


def usual_length(trainer: Trainer) -> int:
    """The model does not yet know when to stop, so the timed summaries are forced to this length.

    It is a quarter more than the references' mean, and one more for the start token.
    """
    summaries = [summary for _, summary in trainer.data.pairs[:50]]
    targets = [trainer.batcher.example("", summary).target for summary in summaries]
    length = ceil(1.25 * fmean(map(len, targets))) + 1
    return min(length, trainer.summarizer.search.max_len)


def time_training(trainer: Trainer, length: int, trial_seconds: float, saves: SaveCosts) -> Timings:
    summarizer = trainer.summarizer
    validation = trainer.validation
    greedy = replace(summarizer.search, beam_size=1, min_len=length, max_len=length)

    def write(examples: list[Example]) -> None:
        sources = [example.source for example in examples]
        run_search(summarizer, sources, greedy, validation.machine)

    update_ends = time_updates(trainer, trial_seconds)
    examples = [validation.examples[pair] for pair in validation.pairs]
    examples.sort(key=lambda example: len(example.source))
    return Timings(
        rows=len(trainer.data.pairs),
        update_ends=update_ends,
        validation_rows=len(examples),
        loss_per_row=seconds_per_row(partial(validation.loss, summarizer), examples, trial_seconds),
        search_per_row=seconds_per_row(write, examples, trial_seconds),
        saves=saves,
    )


def time_updates(trainer: Trainer, trial_seconds: float) -> list[float]:
    """Time a few updates to get the seconds per token, and predict when each counted one ends."""
    recipe = trainer.recipe
    steps = range(1, min(recipe.steps, COUNTED_UPDATES) + 1)
    pairs = trainer.data.pairs
    updates = list(trainer.batcher.updates(pairs, recipe.batch_size, recipe.seed, steps))
    warm_up = updates[0]._replace(batches=updates[0].batches[:1])  # one micro-batch, not timed
    trainer.train_step(warm_up)

    seconds = 0.0
    tokens_done = 0
    for update in updates:
        seconds += timed(partial(trainer.train_step, update))
        tokens_done += tokens(update)
        # Updates take most of a run, so they are timed for longer than the other work.
        if from_rank_0(seconds > 4 * trial_seconds):
            break
    return list(accumulate(tokens(update) * seconds / tokens_done for update in updates))


def time_final_search(
    summarizer: Summarizer,
    documents: Sequence[str],
    length: int,
    machine: Machine,
    trial_seconds: float,
) -> float:
    search = replace(summarizer.search, min_len=length, max_len=length)

    def write(texts: list[str]) -> None:
        sources = [encode(summarizer.tokenizer, text, search.max_source_len) for text in texts]
        run_search(summarizer, sources, search, machine)

    return len(documents) * seconds_per_row(write, sorted(documents, key=len), trial_seconds)


def run_search(
    summarizer: Summarizer, sources: list[list[int]], search: Search, machine: Machine
) -> None:
    for _ in summarizer.search_batches(dict(enumerate(sources)), search, machine):
        pass


def seconds_per_row(
    work: Callable[[list[Item]], object], rows: list[Item], trial_seconds: float
) -> float:
    """Timed on ever more of the rows, since a large batch is quicker by the row.

    The rows must be sorted by length.
    """
    if not rows:
        return 0
    count = 8
    while True:
        count = min(count, len(rows))
        # The middle row of each of `count` equal slices.
        picked = [rows[(2 * n + 1) * len(rows) // (2 * count)] for n in range(count)]
        seconds = timed(partial(work, picked))
        if seconds >= trial_seconds / 2 or count >= min(256, len(rows)):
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


def save_costs(config: Config, recipe: Recipe, folder: Path) -> SaveCosts:
    """From the time that the run's disk takes for up to 64 MB."""
    model_bytes = 4 * sizing.weights(config)
    start = time.monotonic()
    with writing(folder), TemporaryFile(dir=folder) as probe:
        written = probe.write(bytes(min(model_bytes, 2**26)))
        os.fsync(probe.fileno())
    model_seconds = (time.monotonic() - start) * model_bytes / written
    saving_seconds = 3 * model_seconds  # a checkpoint has Adam's two moments too
    cycle = saving_seconds + checkpoint_seconds(recipe)
    return SaveCosts(model_seconds, saving_seconds / cycle if cycle else 0)
