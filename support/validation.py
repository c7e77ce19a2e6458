"""How well a model in training does on held-out pairs. It is measured alike under every method."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import ceil, isfinite

import numpy as np
import torch
import torch.nn.functional as F

from ..data import Batcher, Example, Pair
from .devices import Machine, autocast
from .leakage import TrainingData, without_learned
from .messages import UserError, named
from .scores import rouge_by_row
from .settings import AnyRecipe
from .summarizer import Pools, Summarizer

MOST_ROWS = 2000
FEWEST_WRITTEN = 300  # with a few dozen summaries, chance picks the best weights
BEST = "step", "validation_loss", "validation_rouge1"  # what is recorded of the best weights


def usual_interval(recipe: AnyRecipe, rows: int) -> int:
    """Each epoch, or each tenth of the run if that is longer, but at most 1,000 updates."""
    epoch = ceil(rows / recipe.batch_size)
    return min(1000, max(epoch, ceil(recipe.steps / 10)))


def validation_interval(recipe: AnyRecipe, rows: int) -> int:
    return recipe.save_every or usual_interval(recipe, rows)


def rows_to_summarize(recipe: AnyRecipe, rows: int) -> int:
    """Writing is slow, so it is one summary for ten rows trained on between usual validations."""
    rows_between = usual_interval(recipe, rows) * recipe.batch_size
    return max(FEWEST_WRITTEN, rows_between // 10)


def evenly(pairs: Sequence[Pair], most: int) -> list[Pair]:
    count = min(len(pairs), most, MOST_ROWS)
    return [pairs[place * len(pairs) // count] for place in range(count)]


class Validation:
    def __init__(
        self,
        data: TrainingData,
        learned: set[str],  # the hashes of what the model has learned before this run
        recipe: AnyRecipe,
        batcher: Batcher,
        machine: Machine,
    ) -> None:
        unseen = without_learned(data.validation, learned)
        self.pairs = evenly(unseen, MOST_ROWS)  # these give the loss
        self.written = evenly(unseen, rows_to_summarize(recipe, len(data.pairs)))  # and these ROUGE
        self.interval = validation_interval(recipe, len(data.pairs))
        self.last_step = recipe.steps
        self.batcher = replace(batcher, rank=0, world_size=1)
        # A token in the search takes under an eighth of the memory of one in training.
        documents = 8 * machine.max_tokens // batcher.max_source_len
        if not machine.device.startswith("cuda"):  # only a GPU gains from more
            documents = min(128, documents)
        self.machine = replace(machine, decode_batch=max(1, documents))
        self.sample = ""  # what the model last wrote for the first pair

    @cached_property
    def examples(self) -> dict[Pair, Example]:
        """Each pair is tokenized once, for all the validations of a run."""
        pairs = list({*self.pairs, *self.written})
        return dict(zip(pairs, self.batcher.examples(pairs), strict=True))

    def is_due(self, step: int) -> bool:
        return bool(self.pairs) and (step % self.interval == 0 or step == self.last_step)

    def __call__(self, summarizer: Summarizer) -> dict[str, float]:
        loss = self.loss(summarizer, [self.examples[pair] for pair in self.pairs])
        if not isfinite(loss):
            remedy = f"Start again with a lower {named('lr')}."
            raise UserError(f"The validation loss stopped being finite. {remedy}")
        return {"validation_loss": loss, "validation_rouge1": self.rouge1(summarizer)}

    @torch.no_grad()
    def loss(self, summarizer: Summarizer, examples: list[Example]) -> float:
        """The true view's NLL, without smoothing."""
        model = summarizer.model.eval()
        device = self.machine.device
        total = torch.zeros((), device=device)
        for batch in self.batcher.micro_batches(examples):
            batch = batch.to(device)
            with autocast(self.machine):
                logits = model(batch.source, batch.source_mask, batch.prefix[:, None])
            nll = F.cross_entropy(logits.float().flatten(0, 2), batch.labels.flatten())
            total += batch.weight * nll
        return total.item()

    def rouge1(self, summarizer: Summarizer) -> float:
        """Of a greedy search, which is quick, and is the same whatever search the run ends with."""
        max_len = self.batcher.max_target_len
        greedy = replace(summarizer.search, beam_size=1, no_repeat_ngram=3)
        greedy = replace(greedy, min_len=0, max_len=max_len)
        sources = {row: self.examples[pair].source for row, pair in enumerate(self.written)}
        pools: Pools = {}
        for batch in summarizer.search_batches(sources, greedy, self.machine):
            pools |= batch
        summaries = [summarizer.text(pools[row][0]) for row in sources]
        references = [[summary] for _, summary in self.written]
        self.sample = summaries[0]
        return float(np.mean(rouge_by_row(summaries, references, progress=False, kinds=["rouge1"])))
