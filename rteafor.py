"""R-TeaFor: Regularized Teacher-Forcing (Lin and Cheng, EMNLP 2022).

A summarizer is trained on true prefixes but must generate from its own, mistakes included: that
is exposure bias. R-TeaFor shows the decoder each summary twice, once true and once with masks that
stand in for mistakes, and asks for the same prediction from both. The rest is ordinary fine-tuning.

    python rteafor.py --dataset demo                             a minute on a CPU, no download
    python rteafor.py --dataset headlines                        real text, in 15 minutes on a CPU
    python rteafor.py --dataset xsum                             the paper's recipe, on one GPU
    python rteafor.py --dataset xsum --method teacher-forcing    its baseline

Shapes: B documents, T summary tokens, V words in the vocabulary.
Symbols, as in the paper: s is the document, t its summary and t' the masked summary.
"""

if __name__ == "__main__":  # the command line, which comes back to this file as a module
    from app import main

    raise SystemExit(main())

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf, isfinite
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

if not __package__:  # plumbing: in a checkout, this lets the imports below find our other files
    __path__ = __spec__.submodule_search_locations = [str(Path(__file__).resolve().parent)]
    __package__ = __name__

from .beam import Search, setting
from .data import Batch, Batcher, Pair, Update
from .model import Config, Transformer
from .support import devices, inputs, leakage, memory, settings, time_budget
from .support.explain import Equations, View, explained
from .support.loading import load as load
from .support.messages import UserError as UserError
from .support.messages import named, notice, progress_bar
from .support.saving import export as export
from .support.scores import rouge as rouge
from .support.summarizer import Summarizer as Summarizer
from .support.tiny import FROM_SCRATCH
from .support.tiny import untrained as untrained
from .support.validation import Validation, validation_interval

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
    check: bool = True,  # of shapes and labels. It slows a GPU, so our own loop leaves it out
) -> Loss:
    """The loss, from the logits (B, T, V) of the two views and labels (B, T) padded with -100."""
    if check and not torch.compiler.is_compiling():
        inputs.check_logits(clean_logits, masked_logits, labels)
    log_p = clean_logits.float().log_softmax(-1)  # p = p(· | t_<i, s), over the vocabulary
    log_q = masked_logits.float().log_softmax(-1)  # q = p(· | t'_<i, s)

    # Eq. 3    L_nll = ½ (-log p(t_i) - log q(t_i)), here with label smoothing
    nll = (mean_nll(log_p, labels, label_smoothing) + mean_nll(log_q, labels, label_smoothing)) / 2

    # Eq. 4    L_kld = ½ (KL(p ‖ q) + KL(q ‖ p)), which is ½ Σ (p - q)(log p - log q) over the words
    kl = token_mean(((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1), labels) / 2

    # Eq. 5    L = L_nll + α L_kld
    return Loss(nll + alpha * kl, nll, kl)


def mean_nll(log_p: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """-log p(t_i), with a share `smoothing` of each label spread over the whole vocabulary."""
    gold = log_p.gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)  # (B, T)
    uniform = log_p.sum(-1) / log_p.size(-1)  # (B, T); mean() has a slower gradient
    return token_mean(-(1 - smoothing) * gold - smoothing * uniform, labels)


def token_mean(values: Tensor, labels: Tensor) -> Tensor:
    """The mean of values (B, T) over the positions that are not padding."""
    real = labels != -100
    return torch.where(real, values, 0).sum() / real.sum().clamp(min=1)


# ---- The methods, each from a batch to its loss. Only they tell R-TeaFor from its baseline. ------


def paired_forward(
    model: nn.Module,
    batch: Batch,
    *,
    mask_id: int,
    keep: Iterable[int],
    alpha: float,
    beta: float,
    label_smoothing: float,
) -> Loss:
    """R-TeaFor. Both views are conditioned on the same s, so one encoder pass serves the two.

    They share the encoder's dropout, and each draws its own in the decoder.
    """
    masked = mask_tokens(batch.prefix, mask_id, beta, keep)
    views = torch.stack([batch.prefix, masked], dim=1)  # (B, 2, T)
    logits = model(batch.source, batch.source_mask, views)  # (B, 2, T, V)
    p_logits, q_logits = logits.unbind(1)
    return rteafor_loss(p_logits, q_logits, batch.labels, alpha, label_smoothing, check=False)


def teacher_forcing(model: nn.Module, batch: Batch, *, label_smoothing: float) -> Loss:
    """The baseline: the true view alone."""
    logits = model(batch.source, batch.source_mask, batch.prefix[:, None])  # (B, 1, T, V)
    nll = mean_nll(logits.squeeze(1).float().log_softmax(-1), batch.labels, label_smoothing)
    return Loss(nll, nll, torch.zeros_like(nll))


def scheduled_sampling(
    model: Any, batch: Batch, *, keep: list[int], step: int, steps: int, label_smoothing: float
) -> Loss:
    """A rival (Bengio et al., 2015): ever more of the prefix is the model's own guess, up to half.

    A first pass makes all the guesses at once. The input at position i is the guess made at i - 1.
    """
    sources = model.encode(batch.source, batch.source_mask)
    with torch.no_grad():
        guesses = model.decode(sources, batch.prefix[:, None])[:, 0].argmax(-1).roll(1, -1)
    replaced = mask_tokens(batch.prefix, -1, 0.5 * step / steps, keep) == -1  # as Eq. 2 chooses
    logits = model.decode(sources, torch.where(replaced, guesses, batch.prefix)[:, None])[:, 0]
    nll = mean_nll(logits.float().log_softmax(-1), batch.labels, label_smoothing)
    return Loss(nll, nll, torch.zeros_like(nll))


# A method returns a Loss, or a dict of "loss" and any figures to log. Its arguments are filled in
# by name: `step`, `mask_id`, `keep`, or a field of the Recipe below that this table does not fix.
Method = Callable[..., Loss | dict[str, Any]]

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


@dataclass(frozen=True)
class LoopSettings:
    """What the loop itself reads, under every method. A None is worked out from data and model."""

    steps: int = setting(None, "how many updates to make", low=1)
    epochs: int = setting(3, "or else how many passes over the data", low=1)
    hours: float = setting(None, "make only as many of those as fit in this time", low=0)
    batch_size: int = setting(16, "examples per update", low=1)
    lr: float = setting(3e-5, f"the peak learning rate; {PEGASUS_LR} for PEGASUS", low=0)
    warmup: int = setting(None, f"else {WARMUP} updates, at most a tenth of the run", low=0)
    weight_decay: float = setting(0.01, "AdamW's weight decay", low=0)
    dropout: float = setting(None, "the main rate, in place of the model's", low=0, high=0.99)
    seed: int = setting(0, "seeds the order of rows, masks and dropout", low=0, high=2**32 - 1)
    max_source_len: int = setting(None, "tokens read of a document; else all that fit", low=3)
    max_target_len: int = setting(128, "tokens learned of a summary, and max_len's default", low=3)


@dataclass(frozen=True)
class Recipe(LoopSettings):
    method: Method = setting(paired_forward, "pairwise has no mask; augmentation has no KL term")
    alpha: float = setting(ALPHA, "the weight of the KL term, Eq. 5", low=0)
    beta: float = setting(BETA, "the chance that a token is masked, Eq. 2", low=0, high=1)
    label_smoothing: float = setting(LABEL_SMOOTHING, "the share given to all words", low=0, high=1)

    def for_rows(self, rows: int) -> "Recipe":
        """With its updates counted, now that the pairs are."""
        steps = self.steps or self.epochs * ceil(rows / self.batch_size)
        warmup = min(WARMUP, steps // 10) if self.warmup is None else self.warmup
        return replace(self, steps=steps, warmup=warmup)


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
PRESETS: dict[str, dict[str, Any]] = {
    "xsum": {name: xsum for name, (_, xsum) in TABLE_3.items()},
    "cnndm": {name: cnndm for name, (cnndm, _) in TABLE_3.items()},
}


def make_recipe(
    config: Config, preset: Mapping[str, Any], chosen: Mapping[str, Any]
) -> tuple[Recipe, Search]:
    """How to train, and how the trained model will search.

    A setting is what was chosen, else the method's default, else the preset's, else the model's.
    """
    if not callable(method := chosen.get("method", "rteafor")):
        method = METHODS[settings.one_of("method", method, METHODS)]
    if unused := [name for name in unused_settings(method) if name in chosen]:
        notice(f"This method makes no use of {' or '.join(map(named, unused))}.")
    if "epochs" in chosen and chosen.get("steps"):
        raise UserError(f"{named('steps')} and {named('epochs')} both set the length. Drop one.")

    defaults: dict[str, Any] = {"max_source_len": config.max_positions}
    defaults |= {"lr": PEGASUS_LR} if config.family == "pegasus" else {}
    defaults |= (FROM_SCRATCH if config.from_scratch else {}) | dict(preset)
    defaults |= {"steps": None} if "epochs" in chosen else {}  # they replace a preset's steps
    for name, default in settings.arguments(method).items():  # such as `beta=0.2`
        if default is not None and name not in vars(LoopSettings()):
            defaults[name] = default
    recipe = Recipe(**settings.pick(vars(Recipe()), defaults))
    recipe = settings.choose(recipe, {**chosen, "method": method}, config)

    search = Search(**settings.pick(settings.SEARCH, preset))
    search = replace(search, max_source_len=recipe.max_source_len, max_len=recipe.max_target_len)
    return recipe, settings.choose_search(search, chosen, config)


def unused_settings(method: Method) -> list[str]:
    """The settings that other methods ask for, and that make no difference to this one."""
    asked = {name for other in METHODS.values() for name in settings.arguments(other)}
    asked -= {*settings.arguments(method), *vars(LoopSettings())}
    return [name for name in vars(Recipe()) if name in asked]


# ---- The loop. Nothing in it knows which method it is running. -----------------------------------

Metrics = dict[str, float]  # what is logged of an update
FP16_PATIENCE = 25  # float16 skips an update now and then, while it finds its scale


def make_optimizer(model: nn.Module, weight_decay: float) -> torch.optim.AdamW:
    """AdamW that decays matrices and embeddings, but not biases and norms."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, fused=True)


def learning_rate(step: int, recipe: Recipe) -> float:
    """The paper's polynomial schedule, of power 1: a line up to the peak, then a line down."""
    done, peak = step - 1, recipe.lr  # as in Transformers, it starts at 0 and ends at 1e-7
    if done < recipe.warmup:
        return peak * done / recipe.warmup
    end = min(peak, 1e-7)
    return end + (peak - end) * (recipe.steps - done) / (recipe.steps - recipe.warmup)


class Trainer:
    """One run of training. It changes the summarizer in place, and its callers log and save."""

    def __init__(
        self,
        summarizer: Summarizer,
        pairs: Sequence[Pair],
        validation: Sequence[Pair],
        recipe: Recipe,
        search: Search,
        machine: devices.Machine,
        rank: int = 0,  # of this process, where several share each update
        world_size: int = 1,
    ) -> None:
        self.summarizer, self.pairs, self.machine = summarizer, pairs, machine
        self.held_out = leakage.without_learned(validation, summarizer.learned, "validation")
        lengths = recipe.max_source_len, recipe.max_target_len
        start_id, budget = summarizer.model.config.start_id, machine.max_tokens
        self.batcher = Batcher(summarizer.tokenizer, start_id, *lengths, budget, rank, world_size)
        summarizer.prepare_to_learn(pairs, search, recipe.max_target_len, recipe.dropout)
        self.device = torch.device(machine.device)
        self.model: Transformer = summarizer.model.to(self.device)
        self.reset(recipe)

    def reset(self, recipe: Recipe) -> None:
        """Get ready for this recipe's first update, with a new optimizer."""
        self.recipe = recipe = recipe.for_rows(len(self.pairs))
        self.optimizer = make_optimizer(self.model, recipe.weight_decay)
        # The scaler keeps float16 gradients from underflowing. Otherwise it does nothing.
        is_fp16 = self.machine.precision == "fp16"
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=is_fp16)

        # The method, given all that it asks for but the step.
        asked = settings.arguments(recipe.method)
        known = vars(recipe) | {"mask_id": self.summarizer.mask_id, "keep": self.summarizer.keep}
        self.method: Method = partial(recipe.method, **settings.pick(asked, known))
        if self.machine.compile:
            self.method = torch.compile(self.method, dynamic=True)
        self.asks_for_step = "step" in asked

        epoch = ceil(len(self.pairs) / recipe.batch_size)
        self.interval = validation_interval(recipe.steps, epoch)
        rows_between = self.interval * recipe.batch_size
        self.validation = Validation(self.held_out, self.batcher, self.machine, rows_between)
        self.best: Metrics = {"validation_rouge1": -inf, "validation_loss": inf}

    def train_step(self, update: Update) -> Metrics:
        """One update: the micro-batches' gradients add up, and then the weights move."""
        model, optimizer, scaler = self.model.train(), self.optimizer, self.scaler
        method = partial(self.method, step=update.step) if self.asks_for_step else self.method
        torch.manual_seed(update.seed)  # a resumed run draws the same masks and the same dropout
        optimizer.zero_grad()

        totals: dict[str, Tensor] = {}
        for batch in update.batches:
            with devices.autocast(self.device, self.machine.dtype):
                out = method(model, batch.to(self.device))
            figures = out if isinstance(out, dict) else out._asdict()
            # A micro-batch counts by its share of the update's tokens.
            scaler.scale(figures["loss"] * batch.weight).backward()
            with torch.no_grad():
                for name, value in figures.items():
                    totals.setdefault(name, torch.zeros((), device=self.device))
                    totals[name] += value * batch.weight
        if self.batcher.world_size > 1:
            devices.sum_over_processes([p for p in model.parameters() if p.requires_grad], totals)

        scaler.unscale_(optimizer)
        totals["grad_norm"] = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        lr = learning_rate(update.step, self.recipe)
        for group in optimizer.param_groups:
            group["lr"] = lr
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()  # validation can use the memory

        numbers = torch.stack(list(totals.values())).tolist()  # one wait for the GPU, not several
        return {"step": update.step, "lr": lr, **dict(zip(totals, numbers, strict=True))}

    def fit(self, done: int = 0, every: int | None = None) -> Iterator[tuple[Metrics, bool]]:
        """Make the updates after those `done`. Yields their figures, and which are the best yet.

        The best weights write the validation pairs best, by ROUGE. The loss only breaks a tie,
        since it often turns upward while the summaries are still getting better.
        """
        recipe, skipped = self.recipe, 0
        todo = range(done + 1, recipe.steps + 1)
        updates = self.batcher.updates(self.pairs, recipe.batch_size, recipe.seed, todo)
        for update in devices.prefetched(updates):
            figures, is_best = self.train_step(update), False
            # A finite loss can have a gradient that is not finite, so it is the norm that counts.
            skipped = 0 if isfinite(figures["grad_norm"]) else skipped + 1
            if skipped > (FP16_PATIENCE if self.scaler.is_enabled() else 0):
                raise UserError(
                    f"The gradient stopped being finite at update {update.step}. Earlier saves are "
                    f"intact. Start again with a lower {named('lr')}, or in fp32."
                )
            is_due = update.step % (every or self.interval) == 0 or update.step == recipe.steps
            if is_due and self.validation.pairs:
                figures |= self.validation(self.summarizer)
                if is_best := validation_score(figures) >= validation_score(self.best):
                    self.best = figures
            memory.release_memory(self.machine.device)
            yield figures, is_best


def validation_score(figures: Metrics) -> tuple[float, float]:
    return figures["validation_rouge1"], -figures["validation_loss"]


def finetune(
    summarizer: Summarizer,
    pairs: Iterable[Any],
    *,
    validation: Iterable[Any] | None = None,
    save_every: int | None = None,  # updates between validations
    progress: bool = True,
    preset: str | None = None,
    **chosen: Any,  # fields of Recipe and of Search, and `device`, `precision` and `max_tokens`
) -> list[Metrics]:
    """Train on (document, summary) pairs, and return each update's figures.

    The summarizer keeps the weights that did best on the `validation` pairs, or else the last.
    """
    began = time.monotonic()
    keywords = [*vars(Recipe()), *settings.SEARCH, "device", "precision", "max_tokens"]
    settings.check_keywords(chosen, [*keywords, "validation", "save_every", "progress", "preset"])
    every = None if save_every is None else settings.number("save_every", save_every, low=1)
    table = {} if preset is None else PRESETS[settings.one_of("preset", preset, PRESETS)]
    model = summarizer.model
    recipe, search = make_recipe(model.config, table, chosen)
    machine = devices.choose_machine(model.config, **chosen)
    held_out = [] if validation is None else inputs.as_pairs(validation, "validation")
    rows = leakage.without_held_out(inputs.as_pairs(pairs), [document for document, _ in held_out])
    trainer = Trainer(summarizer, rows, held_out, recipe, search, machine)
    if recipe.hours is not None:
        with devices.own_random_numbers():
            steps = time_budget.updates_that_fit(trainer, began, every)
        trainer.reset(replace(recipe, steps=steps))

    log, best, shown = [], None, Metrics()
    bar = progress_bar("training", trainer.recipe.steps, progress, unit="update")
    try:
        with devices.own_random_numbers(), bar:
            for figures, is_best in trainer.fit(every=every):
                if is_best:
                    best = {name: x.to("cpu", copy=True) for name, x in model.state_dict().items()}
                log.append(figures)
                shown |= settings.pick(["loss", "validation_rouge1"], figures)
                bar.set_postfix(shown, refresh=False)
                bar.update()
    finally:  # after Ctrl-C too
        if best:
            model.load_state_dict(best)
        model.eval()
    return log


def explain(
    summarizers: Summarizer | Mapping[str, Summarizer],
    document: str,
    summary: str | None = None,  # else the first model's own
    *,
    alpha: float = ALPHA,
    beta: float = BETA,
    seed: int = 0,
    **options: Any,  # those of `summarize`
) -> View:
    """The two views of one summary, what follows a wrong word in it, and the search, as a page."""
    settings.choose(Recipe(), {"alpha": alpha, "beta": beta, "seed": seed})
    equations = Equations(partial(mask_tokens, beta=beta), rteafor_loss, alpha, seed)
    return explained(summarizers, document, summary, equations, **options)
