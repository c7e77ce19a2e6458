"""How many updates fit into some hours, found by a short trial that changes no weight."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from math import ceil
from statistics import fmean
from typing import Any

import torch

from ..data import Pair, Update, cost
from .messages import UserError, named
from .validation import most_written, validation_interval

TRIAL = 0.01  # of the time, roughly, goes to each kind of work that is tried
PLANNED = 200  # updates are counted token by token, and the rest are taken to be like them


def timed(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.monotonic()
    work(*arguments)
    return time.monotonic() - start


def tokens(update: Update) -> int:
    return sum(len(x.source) * cost(x.source.size(1), x.labels.size(1)) for x in update.batches)


def per_row(work: Callable[[list[Pair]], Any], pairs: Sequence[Pair], patience: float) -> float:
    """Seconds, on ever more rows of all lengths, since a large batch is quicker by the row."""
    pairs, seconds, count = sorted(pairs, key=lambda pair: len(pair[0])), 0.0, 2
    while pairs and seconds < patience / 2 and count < 256:
        count = min(4 * count, len(pairs))
        middles = [(2 * n + 1) * len(pairs) // (2 * count) for n in range(count)]
        seconds = timed(work, [pairs[place] for place in middles])
        if count == len(pairs):
            break
    return seconds / count


def agreed(value: Any, trainer: Any) -> Any:
    """Several processes go by the clock of the first."""
    box = [value]
    if trainer.batcher.world_size > 1:
        torch.distributed.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def updates_that_fit(
    trainer: Any,
    began: float,  # by time.monotonic
    every: int | None,  # updates between validations, if that was chosen
    decoded: Sequence[Pair] = (),  # the rows that are searched afterwards
    save_seconds: float = 0,  # of the best weights
    save_share: float = 0,  # of the time, that goes to checkpoints
) -> int:
    """At most the recipe's. The trainer must then be `reset`."""
    recipe, summarizer, validation = trainer.recipe, trainer.summarizer, trainer.validation
    patience, steps = min(30, TRIAL * 3600 * recipe.hours), range(1, min(recipe.steps, PLANNED) + 1)
    updates = list(trainer.batcher.updates(trainer.pairs, recipe.batch_size, recipe.seed, steps))
    trainer.recipe = replace(recipe, lr=0)
    trainer.train_step(updates[0]._replace(batches=updates[0].batches[:1]))  # the first is slow
    seconds, done = 0.0, 0
    for update in updates:
        seconds, done = seconds + timed(trainer.train_step, update), done + tokens(update)
        if agreed(seconds > 4 * patience, trainer):  # an error here counts most
            break
    ends = list(accumulate(tokens(update) * seconds / done for update in updates))

    def writer(beam_size: int, machine: Any) -> Callable[[list[Pair]], Any]:
        """The model has not yet learned when to stop, so it is held to the references' length."""

        def write(rows: list[Pair]) -> None:
            usual = fmean(len(trainer.batcher.example("", x).target) for _, x in trainer.pairs[:50])
            length = min(ceil(1.25 * usual) + 1, summarizer.search.max_len)
            search = replace(summarizer.search, beam_size=beam_size, min_len=length, max_len=length)
            list(summarizer.searched([document for document, _ in rows], search, machine))

        return write

    held_out = validation.pairs
    loss = len(held_out) * per_row(lambda x: validation.loss(summarizer, x), held_out, patience)
    greedy = per_row(writer(1, validation.machine), held_out, patience)
    search = writer(summarizer.search.beam_size, trainer.machine)
    last = len(decoded) * per_row(search, decoded, patience)
    left = 3600 * recipe.hours - (time.monotonic() - began) - last

    def needed(steps: int) -> float:
        interval = validation_interval(steps, ceil(len(trainer.pairs) / recipe.batch_size))
        written = min(len(held_out), most_written(interval * recipe.batch_size))
        validating = ceil(steps / (every or interval)) * (loss + written * greedy + save_seconds)
        updating = ends[steps - 1] if steps <= len(ends) else ends[-1] * steps / len(ends)
        return (updating + validating) / (1 - save_share)

    half_an_update = ends[-1] / len(ends) / 2  # so that it ends as near the time as it can
    fitting = bisect_right(range(1, recipe.steps + 1), left + half_an_update, key=needed)
    if not (fitting := agreed(fitting, trainer)):
        hours = (3600 * recipe.hours - left + needed(1)) / 3600
        problem = f"One update, with its scoring, takes about {hours:.2g} hours here"
        raise UserError(f"{problem}. Raise {named('hours')}, or score fewer rows.")
    return fitting
