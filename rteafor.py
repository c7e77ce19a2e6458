"""R-TeaFor: Regularized Teacher-Forcing (Lin and Cheng, EMNLP 2022).

A summarizer is trained on true prefixes but must generate from its own, mistakes included: that
is exposure bias. R-TeaFor shows the decoder each summary twice, once true and once with masks that
stand in for mistakes, and asks for the same prediction from both. The rest is ordinary fine-tuning.

    python rteafor.py --dataset demo                             a minute on a CPU, no download
    python rteafor.py --dataset headlines                        real text, in ten minutes on a CPU
    python rteafor.py --dataset xsum                             the paper's recipe, on one GPU
    python rteafor.py --dataset xsum --method teacher-forcing    its baseline

Shapes: B documents, T summary tokens, V words in the vocabulary.
Symbols, as in the paper: s is the document, t its summary and t' the masked summary.
"""

from __future__ import annotations

if __name__ == "__main__":  # the command line. It comes first, to answer Ctrl-C while torch loads
    from app import main

    main()
    raise SystemExit

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from math import ceil, inf, isfinite
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from warnings import warn

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    from beam import Search, Summarizer, check_keywords, check_number, limits_of, setting, settle
    from convert_weights import export as export
    from convert_weights import load as load
    from convert_weights import untrained as untrained
    from data import Batch, Batcher, Update, as_list, as_pairs, as_texts, prefetched
    from model import DTYPES, Config, choose_device, choose_precision, release_memory
else:  # installed as a package
    from .beam import Search, Summarizer, check_keywords, check_number, limits_of, setting, settle
    from .convert_weights import export as export
    from .convert_weights import load as load
    from .convert_weights import untrained as untrained
    from .data import Batch, Batcher, Update, as_list, as_pairs, as_texts, prefetched
    from .model import DTYPES, Config, choose_device, choose_precision, release_memory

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
        _check(clean_logits, masked_logits, labels)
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


# The loop calls a method with a model and a batch alone. Before that, `bind` fills in by name each
# argument that is still open: `alpha` is recipe.alpha, from the Recipe below, unless this table
# fixes it. `mask_id` and `keep` come from the tokenizer.
# A method returns a Loss, or a dict of "loss" and any figures to log.
Method = Callable[..., Loss | dict[str, Any]]

METHODS: dict[str, Method] = {
    "rteafor": paired_forward,
    "teacher-forcing": teacher_forcing,
    "pairwise": partial(paired_forward, beta=0),  # two true views, which differ in their dropout
    "augmentation": partial(paired_forward, alpha=0),  # both views, and no KL term
}


# ---- The loop. Nothing in it knows which method it is running. -----------------------------------


def make_optimizer(model: nn.Module, weight_decay: float) -> torch.optim.AdamW:
    """AdamW that decays matrices and embeddings, but not biases and norms."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, fused=True)


def learning_rate(step: int, *, peak: float, warmup: int, steps: int) -> float:
    """The paper's polynomial schedule, of power 1: a line up to `peak`, then a line down."""
    done = step - 1  # steps count from 1. As in Transformers, it starts at 0 and ends at 1e-7
    if done < warmup:
        return peak * done / warmup
    end = min(peak, 1e-7)
    return end + (peak - end) * (steps - done) / (steps - warmup)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision: the weights stay in float32, and matrix products run in `dtype`."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def train(
    model: nn.Module,
    method: Method,
    updates: Iterable[Update],
    optimizer: torch.optim.Optimizer,
    schedule: Callable[[int], float],
    scaler: torch.amp.GradScaler,
    dtype: torch.dtype,
) -> Iterator[tuple[Update, dict[str, float]]]:
    """Apply each update and yield its figures, so that the caller can log, validate and save.

    `scaler` keeps float16 gradients from underflowing. In any other precision it does nothing,
    and a gradient that is not finite gets applied: check `grad_norm` before saving.
    """
    device = next(model.parameters()).device
    for update in updates:
        model.train()
        torch.manual_seed(update.seed)  # a resumed run draws the same masks and the same dropout
        lr = schedule(update.step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        loss_of = bind(method, step=update.step)  # only a method with a schedule asks for this
        totals: dict[str, Tensor] = {}
        for batch in _on_device(update.batches, model):
            with autocast(device, dtype):
                out = loss_of(model, batch)
            figures = out if isinstance(out, dict) else out._asdict()
            # Each micro-batch counts by its share of the update's tokens, and the gradients add up.
            scaler.scale(figures["loss"] * batch.weight).backward()
            _add_to(totals, figures, batch.weight)

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield update, _as_floats(totals | {"grad_norm": grad_norm}, lr)


# ---- The recipe. Each field is a keyword of `finetune`, and a flag of the command. ---------------

WARMUP = 500
PEGASUS_LR = 1e-4


@dataclass(frozen=True)
class Recipe:
    method: str | Method = setting("rteafor", "pairwise has no mask; augmentation has no KL term")
    alpha: float = setting(ALPHA, "the weight of the KL term, Eq. 5", low=0)
    beta: float = setting(BETA, "the chance that a token is masked, Eq. 2", low=0, high=1)
    steps: int | None = setting(None, "how many updates to make", low=1)
    epochs: int = setting(3, "or else how many passes over the data", low=1)
    batch_size: int = setting(16, "examples per update", low=1)
    lr: float = setting(3e-5, f"the peak learning rate; {PEGASUS_LR} for PEGASUS", low=0)
    warmup: int | None = setting(None, f"else {WARMUP} updates, at most a tenth of the run", low=0)
    weight_decay: float = setting(0.01, "AdamW's weight decay", low=0)
    label_smoothing: float = setting(LABEL_SMOOTHING, "the share given to all words", low=0, high=1)
    dropout: float | None = setting(None, "every rate, in place of the model's", low=0, high=0.99)
    seed: int = setting(0, "seeds the order of rows, masks and dropout", low=0, high=2**32 - 1)
    max_source_len: int = Search.max_source_len
    max_target_len: int = setting(128, "tokens learned of a summary, and max_len's default", low=3)
    # The trained model will search with these, not with those of the checkpoint it started from.
    beam_size: int = Search.beam_size
    min_len: int = Search.min_len
    max_len: int = Search.max_len
    length_penalty: float = Search.length_penalty
    no_repeat_ngram: int = Search.no_repeat_ngram

    LIMITS: ClassVar[dict[str, tuple[float, float]]]  # gathered from the fields, further down

    def for_rows(self, rows: int) -> tuple[int, int]:
        """How many updates it makes of so many pairs, and how many of those are warm-up."""
        steps = self.steps or self.epochs * ceil(rows / self.batch_size)
        warmup = min(WARMUP, steps // 10) if self.warmup is None else self.warmup
        return steps, warmup


# Table 3 of the paper. Its other rows are the same for both data sets, and are defaults above.
# fmt: off
_TABLE_3 = {
    #                  CNN/DailyMail    XSum
    "steps":          (       50_000, 70_000),
    "max_source_len": (         1024,    512),
    "max_target_len": (          128,     64),
    "beam_size":      (            3,      5),
    "max_len":        (          128,     64),
    "min_len":        (            0,      0),
    "length_penalty": (          1.0,    1.0),
}
# fmt: on
PRESETS: dict[str, dict[str, Any]] = {
    "xsum": {name: xsum for name, (_, xsum) in _TABLE_3.items()},
    "cnndm": {name: cnndm for name, (cnndm, _) in _TABLE_3.items()},
}

# ---- A first reading can stop here. --------------------------------------------------------------

Recipe.LIMITS = limits_of(Recipe) | Search.LIMITS
# A model that starts from nothing needs far larger steps, and soon learns its rows by heart.
_FROM_SCRATCH: dict[str, Any] = {"lr": 3e-3, "batch_size": 32, "epochs": 8, "weight_decay": 0.6}


def _scheduled_sampling(
    model: Any, batch: Batch, *, keep: list[int], step: int, steps: int, label_smoothing: float
) -> Loss:
    """A rival (Bengio et al., 2015): ever more of the prefix is the model's own guess, up to half.

    A first pass makes all the guesses at once, from the true prefix.
    """
    sources = model.encode(batch.source, batch.source_mask)
    with torch.no_grad():  # the input at position i is what was predicted at i - 1
        guesses = model.decode(sources, batch.prefix[:, None])[:, 0].argmax(-1).roll(1, -1)
    replaced = mask_tokens(batch.prefix, -1, 0.5 * step / steps, keep) == -1
    logits = model.decode(sources, torch.where(replaced, guesses, batch.prefix)[:, None])[:, 0]
    nll = mean_nll(logits.float().log_softmax(-1), batch.labels, label_smoothing)
    return Loss(nll, nll, torch.zeros_like(nll))


METHODS["scheduled-sampling"] = _scheduled_sampling


def make_recipe(config: Config, preset: str | None = None, **chosen: Any) -> Recipe:
    """A setting is what was chosen, else the preset's, else the default."""
    if preset not in (None, *PRESETS):
        raise ValueError(f"`preset` is {preset!r}. Choose from {', '.join(PRESETS)}.")
    recipe = Recipe(**PRESETS[preset]) if preset else Recipe()
    if config.family == "pegasus":
        recipe = replace(recipe, lr=PEGASUS_LR)
    if config.from_scratch:
        recipe = replace(recipe, **_FROM_SCRATCH)
        config = replace(config, max_positions=2**16)  # the Trainer lengthens the model to fit
    if "epochs" in chosen:
        if chosen.get("steps"):
            raise ValueError("`steps` and `epochs` both set the run's length. Leave one out.")
        recipe = replace(recipe, steps=None)
    if "max_target_len" in chosen and "max_len" not in chosen:  # write what it learns to write
        chosen["max_len"] = chosen["max_target_len"]
    recipe = settle(recipe, chosen, config)
    if not callable(recipe.method) and recipe.method not in METHODS:
        raise ValueError(f"`method` is {recipe.method!r}. Choose from {', '.join(METHODS)}.")
    return recipe


def bind(method: Method, /, **values: Any) -> Method:
    """The method, given those of the values that it asks for and has no default for.

    It may ask for any field of Recipe, and for `mask_id`, `keep` and `step`.
    """
    asked = [name for name, p in signature(method).parameters.items() if p.default is p.empty]
    return partial(method, **{name: values[name] for name in asked if name in values})


def _on_device(batches: list[Batch], model: Any) -> Iterator[Batch]:
    device = next(model.parameters()).device
    for batch in batches:
        # DDP's no_sync() sets this: exchange gradients only after the last micro-batch.
        model.require_backward_grad_sync = batch is batches[-1]
        yield batch.to(device)


@torch.no_grad()
def _add_to(totals: dict[str, Tensor], figures: dict[str, Any], weight: float) -> None:
    zero = torch.zeros((), device=figures["loss"].device)  # a figure may be a plain number
    for name, value in figures.items():
        totals[name] = totals.get(name, zero) + value * weight


def _as_floats(totals: dict[str, Tensor], lr: float) -> dict[str, float]:
    """Reading from a GPU waits for it, so all the figures are read at once."""
    figures = dict(zip(totals, torch.stack(list(totals.values())).tolist(), strict=True))
    norm = figures.pop("grad_norm")
    return figures | {"lr": lr, "grad_norm": norm}


@torch.no_grad()
def validation_loss(model: nn.Module, batches: Iterable[Batch], dtype: torch.dtype) -> float:
    """The true view's NLL without smoothing, by which the best weights are picked."""
    model.eval()
    device = next(model.parameters()).device
    total = torch.zeros((), device=device)
    for batch in batches:
        with autocast(device, dtype):
            total += teacher_forcing(model, batch.to(device), label_smoothing=0).nll * batch.weight
    return total.item()


# ---- Fine-tuning: a summarizer, some pairs and a recipe, joined to the loop. ---------------------

FP16_PATIENCE = 25  # float16 skips an update now and then, while it finds its scale
VALIDATION_ROWS = 2000  # enough to rank checkpoints, for a few percent of the training time


def default_max_tokens(config: Config) -> int:
    """A micro-batch that is small enough for a CPU or a 16 GB card. Larger is faster on a GPU."""
    if config.from_scratch:  # cutting its updates up would make them half again as slow
        return 8192
    return 2048 if config.width < 1024 else 1024


def validation_interval(recipe: Recipe, rows: int) -> int:
    """Each epoch, or each tenth of the run if that is longer, but at most 1,000 updates."""
    steps, _ = recipe.for_rows(rows)
    return min(1000, max(ceil(rows / recipe.batch_size), ceil(steps / 10)))


class Trainer:
    """The parts of one run. Its updates change the summarizer's weights in place."""

    def __init__(
        self,
        summarizer: Summarizer,
        recipe: Recipe,
        device: str | torch.device | None = None,
        precision: str = "auto",
        max_tokens: int | None = None,
    ) -> None:
        tokenizer, config = summarizer.tokenizer, summarizer.model.config
        self.recipe, self.mask_id = recipe, summarizer.mask_id
        self.keep = [*tokenizer.bos, tokenizer.pad_id]  # what is never masked
        self.method = recipe.method if callable(recipe.method) else METHODS[recipe.method]
        self.device = choose_device(device)
        self.dtype = DTYPES[choose_precision(precision, self.device, config.family)]
        max_tokens = default_max_tokens(config) if max_tokens is None else max_tokens
        check_number("max_tokens", max_tokens, 1, inf)
        self.batcher = Batcher(
            tokenizer, config.start_id, recipe.max_source_len, recipe.max_target_len, max_tokens
        )

        if config.from_scratch:
            summarizer.model.lengthen(
                max(recipe.max_source_len, recipe.max_target_len, recipe.max_len)
            )
        if recipe.dropout is not None:
            config.dropout = config.attention_dropout = config.activation_dropout = recipe.dropout
        # Its summaries will begin and end as those do that it is trained on.
        summarizer.search = Search(
            **{name: getattr(recipe, name) for name in Search.LIMITS},
            forced_bos=tokenizer.bos[0] if tokenizer.bos else None,
            forced_eos=tokenizer.eos_id,
        )
        self.model: nn.Module = summarizer.model.to(self.device)
        self.optimizer = make_optimizer(self.model, recipe.weight_decay)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def updates(
        self, pairs: Sequence[tuple[str, str]], done: int = 0
    ) -> Iterator[tuple[Update, dict[str, float]]]:
        """Make the updates, and yield each with its figures. A resumed run has `done` some."""
        recipe = self.recipe
        steps, warmup = recipe.for_rows(len(pairs))
        settings = vars(recipe) | {"steps": steps, "warmup": warmup}
        method = bind(self.method, mask_id=self.mask_id, keep=self.keep, **settings)
        schedule = partial(learning_rate, peak=recipe.lr, warmup=warmup, steps=steps)
        todo = range(done + 1, steps + 1)
        updates = prefetched(self.batcher.updates(pairs, recipe.batch_size, recipe.seed, todo))
        loop = train(self.model, method, updates, self.optimizer, schedule, self.scaler, self.dtype)

        self.model.zero_grad()  # a run that was interrupted may have left gradients behind
        skipped = 0  # updates in a row. A finite loss can have a gradient that is not finite
        for update, figures in loop:
            skipped = 0 if isfinite(figures["grad_norm"]) else skipped + 1
            if skipped > (FP16_PATIENCE if self.scaler.is_enabled() else 0):
                raise FloatingPointError(
                    f"The gradient stopped being finite at update {update.step}, so the newest "
                    "weights are lost"
                )
            release_memory(self.device)
            yield update, figures

    def validate(self, model: nn.Module, pairs: Sequence[tuple[str, str]]) -> float:
        """The validation loss, on at most VALIDATION_ROWS of the pairs, evenly spaced."""
        batcher = replace(self.batcher, rank=0, world_size=1)
        rows = range(0, len(pairs), ceil(len(pairs) / VALIDATION_ROWS))
        batches = batcher.micro_batches([batcher.example(*pairs[row]) for row in rows])
        if not isfinite(loss := validation_loss(model, batches, self.dtype)):
            raise FloatingPointError("The validation loss stopped being finite")
        return loss


def finetune(
    summarizer: Summarizer,
    pairs: Iterable[Any],
    *,
    validation: Iterable[Any] | None = None,
    save_every: int | None = None,  # updates between validations
    progress: bool = True,
    preset: str | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    max_tokens: int | None = None,
    **settings: Any,
) -> list[dict[str, float]]:
    """Train on (document, summary) pairs, and return each update's figures.

    `settings` are fields of Recipe. The summarizer is left with the recipe's dropout and search.
    It keeps the weights that did best on the `validation` pairs, or with none, the last weights.
    """
    check_keywords(settings, finetune, Recipe)
    rows, model = as_pairs(pairs), summarizer.model
    held_out = [] if validation is None else as_pairs(validation, "validation")
    recipe = make_recipe(model.config, preset, **settings)
    interval = validation_interval(recipe, len(rows)) if save_every is None else save_every
    check_number("save_every", interval, 1, inf)
    steps, _ = recipe.for_rows(len(rows))
    trainer = Trainer(summarizer, recipe, device, precision, max_tokens)

    log, shown, lowest, best = [], {}, inf, None
    bar = tqdm(desc="training", total=steps, unit="update", disable=not progress)
    try:
        # Each update seeds torch, and this gives the caller their own random numbers back.
        with torch.random.fork_rng(range(torch.accelerator.device_count())), bar:
            for update, figures in trainer.updates(rows):
                if held_out and (update.step % interval == 0 or update.step == steps):
                    loss = trainer.validate(model, held_out)
                    figures["validation_loss"] = shown["validation"] = loss
                    if loss <= lowest:
                        lowest = loss
                        best = {k: x.to("cpu", copy=True) for k, x in model.state_dict().items()}
                log.append({"step": update.step, **figures})
                bar.set_postfix(loss=figures["loss"], **shown, refresh=False)
                bar.update()
    finally:  # after Ctrl-C too
        if best:
            model.load_state_dict(best)
        model.eval()
    return log


# ---- ROUGE, as papers report it: F-measures with stemming, from 0 to 100. ------------------------

ROUGES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
_SENTENCE_MARK = re.compile(r"</?[nqst]>|<s_sep>|\[x_sep\]", re.IGNORECASE)  # in released outputs
# A full stop ends a sentence unless it follows an initial or a title. No capital need come next,
# because papers release their outputs in lower case.
_SENTENCE_END = re.compile(
    r"""(?: [!?] | (?<!(?<![\w'’])[a-z]) (?<!\b(?:mr|ms|dr|st)) (?<!\bmrs) \. ) ["'’”)\]]* \s+""",
    re.IGNORECASE | re.VERBOSE,
)


def rouge(
    summaries: Iterable[str], references: Iterable[Any], progress: bool = True
) -> dict[str, float]:
    """The means over the rows, each of which has one reference or a list of them.

    A row with several counts with their mean, and in "best_rouge1" and so on with the best.
    """
    rows = rouge_by_row(summaries, references, progress)
    means = np.transpose([row.mean(0) for row in rows])  # (ROUGES, rows), or empty
    found = dict(zip(ROUGES, map(fmean, means), strict=False))
    if any(len(row) > 1 for row in rows):
        best = np.mean([row.max(0) for row in rows], axis=0).tolist()
        found |= {f"best_{name}": score for name, score in zip(ROUGES, best, strict=True)}
    return found


def rouge_by_row(
    summaries: Iterable[str], references: Iterable[Any], progress: bool = True
) -> list[np.ndarray]:
    """For each row that has references, its scores (references, ROUGES)."""
    from rouge_score.rouge_scorer import RougeScorer

    written, wanted = as_texts(summaries, "summaries"), []
    for cell in as_list(references, "references"):
        several = cell if isinstance(cell, Iterable) and not isinstance(cell, str) else [cell]
        wanted.append([text for text in as_texts(several, "references") if text.strip()])
    _check_texts(written, wanted)

    scorer, found = RougeScorer(ROUGES, use_stemmer=True), []
    rows = zip(written, wanted, strict=True)
    for summary, texts in tqdm(rows, "scoring", len(written), disable=not progress, delay=3):
        if scored := [scorer.score(_by_sentence(text), _by_sentence(summary)) for text in texts]:
            found.append(100 * np.array([[x[name].fmeasure for name in ROUGES] for x in scored]))
    return found


def _by_sentence(text: str) -> str:
    """A sentence a line, which is what ROUGE-Lsum expects."""
    return _SENTENCE_END.sub(lambda end: end[0].rstrip() + "\n", _SENTENCE_MARK.sub("\n", text))


# ---- Checks of what a caller passes in. ----------------------------------------------------------


def _check(clean: Tensor, masked: Tensor, labels: Tensor) -> None:
    if not clean.shape == masked.shape == (*labels.shape, clean.size(-1)):
        shapes = ", ".join(str(tuple(x.shape)) for x in (clean, masked, labels))
        raise ValueError(f"The logits and labels are {shapes}. Give (B, T, V), (B, T, V), (B, T).")
    if ((labels < 0) & (labels != -100) | (labels >= clean.size(-1))).any():
        raise ValueError("Some labels are outside the vocabulary. Pad them with -100.")
    if clean.isneginf().any() or masked.isneginf().any():
        raise ValueError("Some logits are -inf. Give them as they were before any word was banned.")


def _check_texts(summaries: list[str], references: list[list[str]]) -> None:
    if (rows := len(summaries)) != len(references):
        raise ValueError(f"There are {rows} summaries but {len(references)} references. Pair them.")
    if unscored := references.count([]):
        warn(f"{unscored} of {rows} rows have no reference and are not scored.", stacklevel=4)
    if empty := sum(not summary.strip() for summary in summaries):
        warn(f"{empty} of {rows} summaries are empty.", stacklevel=4)

    texts = [unicodedata.normalize("NFC", text) for row in references for text in row]
    lost = [[not word.isascii() for word in re.findall(r"[^\W_]+", text)] for text in texts]
    share = sum(map(sum, lost)) / max(1, sum(map(len, lost)))
    if share > 0.03 or any(2 * sum(words) > len(words) for words in lost):
        warn(
            f"{share:.1%} of the references' words have accented or non-Latin letters. ROUGE reads "
            "only a-z and 0-9 and drops the rest, so their scores mean little.",
            stacklevel=4,
        )
