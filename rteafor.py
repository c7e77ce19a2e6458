"""R-TeaFor: Regularized Teacher-Forcing (Lin and Cheng, EMNLP 2022).

A summarizer is trained on true prefixes but must generate from its own, mistakes included: that
is exposure bias. R-TeaFor shows the decoder each summary twice, once true and once with masks that
stand in for mistakes, and asks for the same prediction from both. The rest is ordinary fine-tuning.

    python rteafor.py --dataset demo                             a minute on a CPU, no download
    python rteafor.py --dataset headlines                        real text, small enough for a CPU
    python rteafor.py --dataset xsum                             the paper's: bart-large, one GPU
    python rteafor.py --dataset xsum --method teacher-forcing    its baseline

This file has the equations, the methods, their settings, the training loop, and at its end `main`,
which runs such a command. These are its steps, each with its function.

    pairs       load_splits               data.py               (document, summary) texts
    load        load                      convert_weights.py    HF's weights, into model.py
    batches     Batcher.updates           data.py               16 pairs an update, as token ids
    loss        paired_forward            rteafor.py            the two views, and Eqs. 2-5
    update      Trainer.train_step        rteafor.py            the gradient, then a step of AdamW
    validate    Validation                support/validation.py how well it writes held-out pairs
    search      beam_search               beam.py               a summary of each test document
    ROUGE       mean_rouge                support/scores.py     their overlap with the references

A Summarizer is a model with its tokenizer and its search settings. It cuts the documents that
`search_texts` is given into batches, and its `search_batches` calls `beam_search` on each.

Shapes: B documents, T summary tokens, V words in the vocabulary.
Symbols, as in the paper: s is the document, t its summary and t' the masked summary.
"""

import sys
from importlib.util import spec_from_file_location
from pathlib import Path

# These lines only get the file started. The method begins below the imports.
# In a checkout, this file stands for the package `rteafor`, under whatever name it was copied to.
# Python takes any module with a __path__ for a package, and looks for its other files there.
if not __package__:
    __package__ = "rteafor"
    __path__ = [str(Path(__file__).resolve().parent)]
    __spec__ = spec_from_file_location("rteafor", __file__, submodule_search_locations=__path__)  # type: ignore
    sys.modules["rteafor"] = sys.modules[__name__]

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf, isfinite
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .beam import Search
from .convert_weights import config_of, export, load  # `export` is for scripts
from .data import DATASETS, SPLITS, Batch, Splits, Update, load_splits
from .model import Config, Transformer
from .support import (
    cpu,
    devices,
    fingerprint,
    flags,
    leakage,
    methods,
    settings,
    sizing,
    text_checks,
)
from .support.checkpoints import BestInMemory, Checkpoints
from .support.messages import UserError, as_command, named
from .support.results import EvaluationRun, Result, summarize_and_score
from .support.run import TrainingRun, may_have_begun
from .support.scores import mean_rouge, rouge  # and so is `rouge`
from .support.search_copy import drop_search_copies
from .support.settings import Settings, setting
from .support.summarizer import SEARCH, Summarizer, choose_search
from .support.validation import Validation
from .support.weights import WeightCheck

THIS_FILE = Path(__file__).resolve()

ALPHA = 0.04  # α, the weight of the KL term
BETA = 0.4  # β, the chance that a token is masked
LABEL_SMOOTHING = 0.1

# ---- The equations. They are tensors in, tensors out, so they work with any model. ---------------


def mask_tokens(
    tokens: Tensor, mask_id: int, beta: float = BETA, keep: Iterable[int] = ()
) -> Tensor:
    """The masked view t' of the decoder's input t, both (B, T). The labels are never masked.

    The start token is spared, as are the ids in `keep` (BOS and padding), because the decoder is
    given those at inference too.

        </s> <s> Rain closes the old bridge   ->   </s> <s> Rain <mask> the <mask> bridge
    """
    # Eq. 2    t'_i = t_i with probability 1 - β, <mask> with probability β
    hide = torch.rand(tokens.shape, device=tokens.device) < beta
    hide[..., 0] = False
    for token in keep:
        hide &= tokens != token
    return tokens.masked_fill(hide, mask_id)


class Loss(NamedTuple):
    """Means per target token. `loss` is the one to differentiate."""

    loss: Tensor
    nll: Tensor
    kl: Tensor


def rteafor_loss(
    clean_logits: Tensor,
    masked_logits: Tensor,
    labels: Tensor,
    alpha: float = ALPHA,
    label_smoothing: float = LABEL_SMOOTHING,
    check: bool = True,  # whether to check the inputs. That slows a GPU, so our loop does not
) -> Loss:
    """The loss, from the logits (B, T, V) of the two views and labels (B, T) padded with -100."""
    if check and not torch.compiler.is_compiling():
        text_checks.check_logits(clean_logits, masked_logits, labels)
    log_p = clean_logits.float().log_softmax(-1)  # p = p(· | t_<i, s), over the vocabulary
    log_q = masked_logits.float().log_softmax(-1)  # q = p(· | t'_<i, s)

    # Eq. 3    L_nll = ½ (-log p(t_i) - log q(t_i)), here with label smoothing
    nll_p = mean_nll(log_p, labels, label_smoothing)
    nll_q = mean_nll(log_q, labels, label_smoothing)
    nll = (nll_p + nll_q) / 2

    # Eq. 4    L_kld = ½ (KL(p ‖ q) + KL(q ‖ p)), which is ½ Σ (p - q)(log p - log q) over the words
    p = log_p.exp()
    q = log_q.exp()
    both_ways = ((p - q) * (log_p - log_q)).sum(-1)  # (B, T)
    kl = token_mean(both_ways, labels) / 2

    # Eq. 5    L = L_nll + α L_kld
    return Loss(nll + alpha * kl, nll, kl)


def mean_nll(log_p: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """-log p(t_i), with a share `smoothing` of each label spread over the whole vocabulary."""
    words = labels.clamp(min=0)  # -100 is no index. token_mean leaves those positions out
    gold = log_p.gather(-1, words[..., None]).squeeze(-1)  # (B, T)
    uniform = log_p.sum(-1) / log_p.size(-1)  # (B, T); mean() has a slower gradient
    return token_mean(-(1 - smoothing) * gold - smoothing * uniform, labels)


def token_mean(values: Tensor, labels: Tensor) -> Tensor:
    """The mean of values (B, T) over the positions that are not padding."""
    real = labels != -100
    return torch.where(real, values, 0).sum() / real.sum().clamp(min=1)


# ---- The methods, each from a batch to its loss. R-TeaFor and its baseline differ only here. -----


def predict_views(model: Transformer, batch: Batch, masked: Tensor) -> tuple[Tensor, Tensor]:
    """The logits (B, T, V) after the true prefix, and those after the masked one.

    Both views are conditioned on the same s, so one encoder pass serves the two. They share the
    encoder's dropout, and each draws its own in the decoder.
    """
    views = torch.stack([batch.prefix, masked], dim=1)  # (B, 2, T)
    logits = model(batch.source, batch.source_mask, views)  # (B, 2, T, V)
    p_logits, q_logits = logits.unbind(1)
    return p_logits, q_logits


def paired_forward(
    model: Transformer,
    batch: Batch,
    *,
    mask_id: int,
    keep: Iterable[int],
    alpha: float,
    beta: float,
    label_smoothing: float,
    predict: Callable[[Transformer, Batch, Tensor], tuple[Tensor, Tensor]] = predict_views,
) -> Loss:
    """R-TeaFor. The paper's Table 2 tries other `predict`s, which are in extras/ablations.py."""
    masked = mask_tokens(batch.prefix, mask_id, beta, keep)
    p_logits, q_logits = predict(model, batch, masked)
    return rteafor_loss(p_logits, q_logits, batch.labels, alpha, label_smoothing, check=False)


def teacher_forcing(model: Transformer, batch: Batch, *, label_smoothing: float) -> Loss:
    """The baseline: the true view alone."""
    logits = model(batch.source, batch.source_mask, batch.prefix[:, None])  # (B, 1, T, V)
    return one_view_loss(logits, batch.labels, label_smoothing)


def scheduled_sampling(
    model: Transformer,
    batch: Batch,
    *,
    keep: Iterable[int],
    step: int,
    steps: int,
    label_smoothing: float,
) -> Loss:
    """A rival (Bengio et al., 2015). Some of the prefix is replaced by the model's own guesses.

    Their share grows from none at the start of training to half at its end.
    """
    sources = model.encode(batch.source, batch.source_mask)
    with torch.no_grad():  # a first pass makes all the guesses at once
        predicted = model.decode(sources, batch.prefix[:, None]).squeeze(1).argmax(-1)  # (B, T)
    guesses = predicted.roll(1, -1)  # the input at position i is what was predicted at i - 1

    # Mask some tokens as in Eq. 2, and then put the guesses in place of the masks.
    mask_id = -1  # any id that no token has will do, since the model never reads it
    masked = mask_tokens(batch.prefix, mask_id, beta=0.5 * step / steps, keep=keep)
    prefix = torch.where(masked == mask_id, guesses, batch.prefix)
    logits = model.decode(sources, prefix[:, None])  # (B, 1, T, V)
    return one_view_loss(logits, batch.labels, label_smoothing)


def one_view_loss(logits: Tensor, labels: Tensor, label_smoothing: float) -> Loss:
    """The NLL of logits (B, 1, T, V). With no second view, there is no KL term."""
    log_p = logits.squeeze(1).float().log_softmax(-1)
    nll = mean_nll(log_p, labels, label_smoothing)
    return Loss(loss=nll, nll=nll, kl=torch.zeros_like(nll))


# A method returns its loss: alone, in a Loss, or in a dict of "loss" and other metrics to log. The
# loop fills in its arguments by name, which may be `step`, `tokenizer`, `mask_id`, `keep` or a
# field of Recipe. Any other that has a default becomes a flag.
Method = Callable[..., Tensor | Loss | dict[str, Tensor]]

METHODS: dict[str, Method] = {
    "rteafor": paired_forward,
    "teacher-forcing": teacher_forcing,
    "pairwise": partial(paired_forward, beta=0),  # two true views, which differ in their dropout
    "augmentation": partial(paired_forward, alpha=0),  # both views, and no KL term
    "scheduled-sampling": scheduled_sampling,
}


# ---- The recipe. Each field is a keyword of `finetune`, and a flag of the command. ---------------

WARMUP = 500
PEGASUS_LR = 1e-4
# A model from scratch needs far larger steps, and soon learns its rows by heart.
FROM_SCRATCH = {"lr": 3e-3, "batch_size": 32, "epochs": 8, "weight_decay": 0.6}


@dataclass(frozen=True)
class LoopSettings:
    """What the loop itself reads, under every method. A None is worked out from data and model."""

    steps: int = setting(None, "how many updates to make", low=1)
    epochs: int = setting(3, "passes over the data, if no steps are given", low=1)
    hours: float = setting(None, "a time limit; fewer updates are made to keep it", low=0)
    batch_size: int = setting(16, "examples per update", low=1)
    lr: float = setting(3e-5, f"the peak learning rate; {PEGASUS_LR} for PEGASUS", low=0)
    warmup: int = setting(
        None, f"warm-up updates; by default a tenth of the run, up to {WARMUP}", low=0
    )
    weight_decay: float = setting(0.01, "AdamW's weight decay", low=0)
    dropout: float = setting(None, "replaces the model's main dropout rate", low=0, high=0.99)
    seed: int = setting(0, "seeds the order of rows, masks and dropout", low=0, high=2**32 - 1)
    max_source_len: int = setting(None, "tokens read of a document; else all that fit", low=3)
    max_target_len: int = setting(128, "a summary is cut to so many tokens in training", low=3)
    save_every: int = setting(None, "updates between validations; the best weights are kept", low=1)


@dataclass(frozen=True)
class Recipe(LoopSettings):
    """The loop's settings, with the method and its own."""

    method: Method = setting(
        paired_forward,
        f"{', '.join(METHODS)}, or FILE.py:FUNCTION (default: rteafor). pairwise has no mask, and "
        "augmentation has no KL term",
    )
    alpha: float = setting(ALPHA, "the weight of the KL term, Eq. 5", low=0)
    beta: float = setting(BETA, "the chance that a token is masked, Eq. 2", low=0, high=1)
    label_smoothing: float = setting(
        LABEL_SMOOTHING, "each label's share for all words", low=0, high=1
    )

    def for_rows(self, rows: int) -> "Recipe":
        """This recipe with its `steps` and `warmup` worked out, for so many training pairs."""
        steps = self.steps or self.epochs * ceil(rows / self.batch_size)
        warmup = min(WARMUP, steps // 10) if self.warmup is None else self.warmup
        return replace(self, steps=steps, warmup=warmup)

    @classmethod
    def method_settings(cls) -> list[str]:
        """The names of those that the loop leaves to the method."""
        return [name for name in settings.names(cls) if name not in settings.names(LoopSettings)]


FLAGS = flags.flag_fields(Recipe)  # with those of the search, the machine and the command itself

# Table 3 of the paper. Its other rows are the same for both data sets, and are defaults above.
# fmt: off
TABLE_3 = {
    #                   CNN/DailyMail    XSum
    "steps":           (       50_000, 70_000),
    "max_source_len":  (         1024,    512),
    "max_target_len":  (          128,     64),
    "beam_size":       (            3,      5),
    "max_len":         (          128,     64),
    "min_len":         (            0,      0),
    "length_penalty":  (          1.0,    1.0),
    "no_repeat_ngram": (            3,      3),
}
# fmt: on
PRESETS: dict[str, Settings] = {
    "xsum": {name: xsum for name, (_, xsum) in TABLE_3.items()},
    "cnndm": {name: cnndm for name, (cnndm, _) in TABLE_3.items()},
}


def chosen_method(chosen: Settings) -> Method:
    method = chosen.get("method", "rteafor")  # a function, or the name of one
    if callable(method):
        return cast(Method, method)
    return METHODS[settings.one_of("method", method, METHODS)]


def make_recipe(config: Config, preset: Settings, chosen: Settings) -> tuple[Recipe, Search]:
    """How to train, and how the trained model will search.

    A setting is what the user chose, else the preset's, else the one that suits the model.
    """
    defaults: dict[str, float] = {"max_source_len": config.max_positions}
    if config.family == "pegasus":
        defaults["lr"] = PEGASUS_LR
    if config.from_scratch:
        defaults.update(FROM_SCRATCH)
    defaults.update(preset)
    method = chosen_method(chosen)
    recipe_class = methods.with_own_arguments(Recipe, method, FLAGS)  # Recipe, for our methods
    recipe = methods.choose_recipe(recipe_class, METHODS, method, defaults, chosen, config)

    # The search is the preset's too, but it keeps to the lengths that the model is trained on.
    search = Search(**settings.pick(SEARCH, preset))
    search = replace(search, max_source_len=recipe.max_source_len)
    if preset in PRESETS.values():  # the paper used Transformers, whose config for BART stops early
        search = replace(search, early_stopping=config.family == "bart")
    if "max_target_len" in chosen or "max_len" not in preset:
        search = replace(search, max_len=recipe.max_target_len)
    return recipe, choose_search(search, chosen, config)


# ---- The loop. Nothing in it knows which method it is running. -----------------------------------

Metrics = dict[str, float]  # what is logged of an update
# In float16 a gradient overflows now and then. The scaler skips that update, and tries again with
# a smaller scale. We allow this many such updates in a row.
FP16_PATIENCE = 25


def make_optimizer(model: nn.Module, weight_decay: float) -> torch.optim.AdamW:
    """AdamW that decays matrices and embeddings, but not biases, norms and single numbers."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, fused=True)


def learning_rate(step: int, recipe: Recipe) -> float:
    """The paper's polynomial schedule, of power 1: a line up to the peak, then a line down."""
    done = step - 1  # as in Transformers, the rate starts at 0 and ends at 1e-7
    peak = recipe.lr
    if done < recipe.warmup:
        return peak * done / recipe.warmup
    end = min(peak, 1e-7)
    return end + (peak - end) * (recipe.steps - done) / (recipe.steps - recipe.warmup)


def validation_score(metrics: Metrics) -> tuple[float, float]:
    """Higher is better. ROUGE decides, and the loss only breaks a tie.

    The loss often turns upward while the summaries are still getting better.
    """
    return metrics["validation_rouge1"], -metrics["validation_loss"]


class Trainer:
    """One run of training. It changes the summarizer in place, and its callers log and save."""

    def __init__(
        self,
        summarizer: Summarizer,
        data: leakage.TrainingData,
        recipe: Recipe,
        search: Search,
        machine: devices.Machine,
    ) -> None:
        self.summarizer = summarizer
        self.data = data
        self.recipe = recipe = recipe.for_rows(len(data.pairs))
        self.machine = machine
        # By default the method is `paired_forward`. Its arguments, such as alpha, are filled in
        # here. What is left takes (model, batch, step), passes `step` on only to a method that asks
        # for it, and returns the Loss as a dict.
        of_model = {
            "tokenizer": summarizer.tokenizer,
            "mask_id": summarizer.mask_id,
            "keep": summarizer.keep,
        }
        self.method = methods.bind(recipe.method, vars(recipe) | of_model, machine.compile)
        self.batcher = summarizer.batcher(recipe, machine)
        self.validation = Validation(data, summarizer.learned, recipe, self.batcher, machine)
        self.best: Metrics = {"validation_rouge1": -inf, "validation_loss": inf}

        # Only now that nothing is left to refuse does the summarizer change.
        summarizer.prepare_to_learn(recipe, search)
        self.model = summarizer.model.to(machine.device)
        self.optimizer = make_optimizer(self.model, recipe.weight_decay)
        self.scaler = devices.grad_scaler(machine)  # it only acts in float16
        self.weight_check = WeightCheck(self.model, self.validation.is_due)

    def train_step(self, update: Update) -> Metrics:
        """One update: the micro-batches' gradients add up, and then the weights move."""
        model, optimizer, scaler = self.model, self.optimizer, self.scaler
        torch.manual_seed(update.seed)  # a resumed run draws the same masks and the same dropout
        drop_search_copies()  # training needs their memory
        model.train()
        optimizer.zero_grad()

        totals = devices.Totals(self.machine.device)
        for batch in update.batches:
            with devices.autocast(self.machine):
                metrics = self.method(model, batch.to(self.machine.device), update.step)
            self.weight_check.watch(metrics["loss"], optimizer, update.step)
            # A micro-batch counts by its share of the update's tokens.
            scaler.scale(metrics["loss"] * batch.weight).backward()
            totals.add(metrics, batch.weight)
        if self.machine.world_size > 1:
            devices.sum_over_processes(model, totals)

        scaler.unscale_(optimizer)
        totals["grad_norm"] = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        lr = learning_rate(update.step, self.recipe)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()  # this frees the gradients' memory for validation
        return {"step": update.step, "lr": lr, **totals.as_floats()}

    def fit(self, done: int = 0) -> Iterator[tuple[Metrics, bool]]:
        """Make the updates after the first `done`.

        After each, yield its metrics, and whether the weights are now the best so far.
        """
        recipe = self.recipe
        # The model remembers a hash of each training row, so that it is never scored on one.
        self.summarizer.learned |= self.data.hashes
        steps = range(done + 1, recipe.steps + 1)
        updates = self.batcher.updates(self.data.pairs, recipe.batch_size, recipe.seed, steps)
        patience = FP16_PATIENCE if self.scaler.is_enabled() else 0
        failures = 0  # updates in a row whose gradient was not finite

        for update in devices.prefetched(updates):
            metrics = self.train_step(update)
            self.weight_check.after_update()  # the method must have no weights outside model.py
            # A finite loss can have a gradient that is not finite, so we check the gradient.
            failures = 0 if isfinite(metrics["grad_norm"]) else failures + 1
            if failures > patience:
                raise UserError(
                    f"The gradient stopped being finite at update {update.step}. Earlier saves are "
                    f"intact. Start again with a lower {named('lr')}, or in fp32."
                )

            is_best = False
            if self.validation.is_due(update.step):
                metrics |= self.validation(self.summarizer)
                is_best = validation_score(metrics) >= validation_score(self.best)
            if is_best:
                self.best = metrics
            devices.release_memory(self.machine.device)
            yield metrics, is_best

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds. The order of the rows and all chance follow from the step."""
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        for moments in self.optimizer.state.values():  # on a CPU they still lie in the mapped file
            moments.update({name: x.clone() for name, x in moments.items()})
        if state["scaler"]:  # it is empty unless the run was in float16
            self.scaler.load_state_dict(state["scaler"])


# ---- The library, for scripts. It drives the same loop, and the command does not call it. --------


def finetune(
    summarizer: Summarizer,
    pairs: Iterable[object],
    *,
    validation: Iterable[object] | None = None,
    progress: bool = True,
    preset: str | None = None,
    **chosen: object,  # fields of Recipe and of Search, and `device`, `precision` and `max_tokens`
) -> list[Metrics]:
    """Train on (document, summary) pairs, and return each update's metrics.

    The summarizer keeps the weights that did best on the `validation` pairs, or else the last.
    A call that is refused before its first update leaves the summarizer as it was.
    """
    began = time.monotonic()
    others = ["device", "precision", "max_tokens", "validation", "progress", "preset"]
    recipe_class = methods.with_own_arguments(Recipe, chosen_method(chosen), FLAGS)
    settings.check_keywords(chosen, [*settings.names(recipe_class), *SEARCH, *others])
    config = summarizer.model.config
    preset_values = {} if preset is None else PRESETS[settings.one_of("preset", preset, PRESETS)]
    recipe, search = make_recipe(config, preset_values, chosen)
    machine = sizing.choose_machine(config, search, chosen)
    data = leakage.training_data(pairs, validation)
    text_checks.check_pairs(summarizer.tokenizer, data.pairs, recipe)
    if recipe.hours is not None:
        from .extras.time_budget import fit_into_hours

        recipe = fit_into_hours(summarizer, data, recipe, search, machine, began)

    trainer = Trainer(summarizer, data, recipe, search, machine)
    with BestInMemory(trainer, progress) as kept:
        for metrics, is_best in trainer.fit():
            kept.after_update(metrics, is_best)
    return kept.log


IN_EXTRAS = "demo", "difference", "explain", "untrained"


def __getattr__(name: str) -> Any:
    """The rest of the library is in extras/, which is imported at first use."""
    if name not in IN_EXTRAS:
        raise AttributeError(f"module 'rteafor' has no attribute {name!r}")
    from .extras import library

    return getattr(library, name)


# ---- The commands that do not train. `python rteafor.py --dataset xsum` runs none of this. -------


def load_to_search(typed: flags.Flags) -> tuple[flags.Options, Summarizer, devices.Machine]:
    """For the commands that do not train: the model, set to search as the flags ask."""
    options, preset = flags.choose_options(typed, PRESETS)
    if options.scratch:
        raise UserError(f"{options.model} knows nothing yet. Train it, and name its run's folder.")
    summarizer = load(options.model, mapped=True)
    summarizer.search = flags.choose_own_search(summarizer, preset, typed)
    machine = sizing.choose_machine(summarizer.model.config, summarizer.search, typed)
    return options, summarizer, machine


def evaluate(typed: flags.Flags) -> None:
    """`python rteafor.py evaluate`, which scores a model that has been trained already."""
    options, summarizer, machine = load_to_search(typed)
    split = flags.choose_split("evaluate", typed)
    options = replace(options, split=split, code=fingerprint.code_fingerprint(THIS_FILE))
    rows = read_data(options, [split])[split]
    run = EvaluationRun(options, machine, summarizer, rows)
    flags.announce(run.settings)
    result = Result(run, summarizer)
    summarize_and_score(result)
    result.publish()
    result.show()


def other_command(command: str, typed: flags.Flags) -> None:
    if command == "evaluate":
        evaluate(typed)
    else:
        from .extras.commands import OTHER_COMMANDS  # summarize, explain and score

        OTHER_COMMANDS[command](typed)


# ---- The command, `python rteafor.py --dataset xsum`. Begin at `main`, at the end. ---------------


def read_settings(typed: flags.Flags) -> tuple[flags.Options, Recipe, Search, devices.Machine]:
    """All that the typed flags decide. A wrong one is refused here, before any large download.

    options   which data, model and folder       search    how to write summaries
    recipe    how to train                       machine   the device, and what fits in its memory
    """
    options, preset = flags.choose_options(typed, PRESETS)  # --dataset xsum takes PRESETS["xsum"]
    method = flags.method_named(typed.get("method", "rteafor"), METHODS)
    options = replace(
        options,
        split=flags.choose_split("train", typed),
        method_name=method.name,
        method_file=method.file,
        unused_settings=tuple(methods.unused_settings(method.function, METHODS.values(), Recipe)),
        variant=flags.choose_variant(typed, method.function),
        code=fingerprint.code_fingerprint(THIS_FILE, method.file),
        began=time.monotonic(),
    )
    config = options.scratch or config_of(options.model)  # the model's sizes
    recipe, search = make_recipe(config, preset, typed | {"method": method.function})
    machine = sizing.choose_machine(config, search, typed, options.variant.encoder_passes)
    machine = replace(machine, rank=devices.RANK, world_size=devices.WORLD_SIZE)
    if not may_have_begun(options):  # a finished run needs no GPU
        sizing.check_gpu_memory(options.model, config, recipe, machine)
    return options, recipe, search, machine


def read_data(options: flags.Options, wanted: Sequence[str] = SPLITS) -> Splits:
    if options.dataset in DATASETS and options.reading == flags.Reading():
        return load_splits(options.dataset, wanted)
    from .extras import corpus  # the demo, the headlines, or the user's own files

    return corpus.read_splits(options, wanted)


def train(run: TrainingRun, recipe: Recipe) -> None:
    """Make the updates that the run still lacks, and leave the best weights in its folder."""
    data = run.data()  # the run has left out any training row that repeats a held-out one
    run.check_machine()
    with run.locked():
        run.announce()
        summarizer = run.starting_model  # None, if it is to be made from scratch
        if summarizer is None or recipe.hours is not None or run.options.is_ablation:
            from .extras import departures  # the paper's recipe has none of these three

            summarizer, recipe = departures.prepare(run, data, recipe)
        text_checks.check_pairs(summarizer.tokenizer, data.pairs, recipe)

        trainer = Trainer(summarizer, data, recipe, run.search, run.machine)
        with Checkpoints(run, trainer) as checkpoints:
            for metrics, is_best in trainer.fit(checkpoints.done):
                checkpoints.after_update(metrics, is_best)  # saves the best, and checkpoints


@as_command()  # it turns a UserError into a message and an exit code
def main(argv: list[str] | None = None) -> None:
    cpu.keep_freed_memory()
    devices.stop_if_torchrun_dies()
    command, typed = flags.read_flags(argv, Recipe, METHODS)
    if command != "train":
        return other_command(command, typed)

    # 1. The settings, the data and the pre-trained model, which by default is facebook/bart-large.
    options, recipe, search, machine = read_settings(typed)
    splits = read_data(options)
    summarizer = None if options.scratch else load(options.model)  # `train` makes one from scratch

    # 2. Settings, data and model name a run. Its folder may hold a checkpoint to go on from.
    with devices.joined(machine.device):  # with the other processes, if torchrun started any
        run = TrainingRun(options, recipe, search, machine, splits, summarizer)
        if not run.has_finished_training():
            train(run, recipe)
    if machine.rank > 0:  # the first process does the rest alone
        return

    # 3. The weights with the best validation ROUGE summarize the test documents, and are scored.
    summarizer = run.load_best_model()  # it searches as `search` says
    run.delete_checkpoint()  # only now that the model is known to be whole
    result = Result(run, summarizer)
    if not result.is_finished():
        with result.in_progress() as journal:
            documents = [row.document for row in run.to_summarize]
            summaries = summarizer.search_texts(documents, machine, journal)  # by `beam_search`
            rouge = mean_rouge(*result.to_score(summaries))  # but not of rows that it has learned
            result.save(summaries, rouge)
    result.publish()  # predictions.jsonl and metrics.json, in the run's folder
    result.show()  # this prints the ROUGE, from those files, so a finished run can show it again


if __name__ == "__main__":
    main()
