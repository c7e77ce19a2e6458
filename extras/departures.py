"""Where a run departs from the paper's: a model from scratch, an ablation, or a time limit."""

from dataclasses import replace
from functools import partial

from rteafor import Recipe

from ..support.checkpoints import read_checkpoint
from ..support.devices import from_rank_0
from ..support.leakage import TrainingData
from ..support.messages import print_status
from ..support.run import TrainingRun
from ..support.summarizer import Summarizer
from ..support.tokenizer import PegasusTokenizer
from . import demo
from .ablations import method_for
from .time_budget import fit_into_hours, save_costs
from .tiny import VOCAB_SIZE, from_scratch, learn_tokenizer, sample_texts


def prepare(run: TrainingRun, data: TrainingData, recipe: Recipe) -> tuple[Summarizer, Recipe]:
    """The model to train, and the recipe to train it with."""
    summarizer = run.starting_model or model_from_scratch(run, data, recipe.seed)
    recipe = replace(recipe, method=method_for(recipe, run.options.variant, summarizer))
    if recipe.hours is not None:
        recipe = within_hours(run, summarizer, data, recipe)
    return summarizer, recipe


def model_from_scratch(run: TrainingRun, data: TrainingData, seed: int) -> Summarizer:
    """It goes on with the vocabulary in its checkpoint, since the code might now learn another."""
    state = read_checkpoint(run) if run.machine.rank == 0 else {}
    if vocabulary := from_rank_0(state.get("vocabulary")):
        return from_scratch(run.config, PegasusTokenizer(vocabulary), seed)
    if run.config is demo.CONFIG:
        return demo.untrained(data.pairs, seed)
    tokenizer = learn_tokenizer(sample_texts(data.pairs), VOCAB_SIZE)
    return from_scratch(run.config, tokenizer, seed)


def within_hours(
    run: TrainingRun, summarizer: Summarizer, data: TrainingData, recipe: Recipe
) -> Recipe:
    if "updates" in run.record:  # the count was fixed when the run began, so it resumes exactly
        return replace(recipe, steps=run.record["updates"])
    fit = partial(fit_into_hours, summarizer, data, recipe, run.search, run.machine)
    if run.machine.rank > 0:
        return fit(run.options.began)
    documents = [row.document for row in run.to_summarize]
    recipe = fit(run.options.began, documents, save_costs(run.config, recipe, run.folder))
    print_status(
        f"{recipe.steps} updates fit. To repeat this run, type --steps {recipe.steps} in place of "
        "--hours."
    )
    return recipe
