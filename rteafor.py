"""R-TeaFor: Regularized Teacher-Forcing (Lin and Cheng, EMNLP 2022).

A summarizer is trained on true prefixes but must generate from its own, mistakes included: that
is exposure bias. R-TeaFor shows the decoder each summary twice, once true and once partly masked,
and asks for the same prediction from both. Everything else is ordinary fine-tuning.

    python rteafor.py --dataset demo                             a minute on a CPU, no download
    python rteafor.py --dataset xsum                             the paper's recipe, on one GPU
    python rteafor.py --dataset xsum --method teacher-forcing    its baseline

    summarizer = rteafor.load("facebook/bart-base")              or from Python
    rteafor.finetune(summarizer, [(document, summary), ...])
    summarizer.summarize([document, ...])

From the top: the equations, the methods, the recipe, the loop, and `finetune`, which joins them.

Shapes: B documents, T summary tokens, V words in the vocabulary.
Symbols, as in the paper: s is the document, t its summary and t' the masked summary.
"""

from __future__ import annotations

if __name__ == "__main__":  # the command line. It comes first, to answer Ctrl-C while torch loads
    from app import main

    main()
    raise SystemExit

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from math import ceil, inf, isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    from beam import Search, Summarizer, check_number, settle
    from convert_weights import load as load
    from data import Batch, Batcher, Update, prefetched
    from model import DTYPES, Config, choose_device, choose_precision
else:  # installed as a package
    from .beam import Search, Summarizer, check_number, settle
    from .convert_weights import load as load
    from .data import Batch, Batcher, Update, prefetched
    from .model import DTYPES, Config, choose_device, choose_precision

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
    check: bool = True,  # checking waits for a GPU, so our own loop leaves it out
) -> Loss:
    """The loss, from the logits (B, T, V) of the two views and labels (B, T) padded with -100."""
    if check and not torch.compiler.is_compiling():
        _check(clean_logits, masked_logits, labels)
    log_p = clean_logits.float().log_softmax(-1)  # p = p(t_i | t_<i, s)
    log_q = masked_logits.float().log_softmax(-1)  # q = p(t_i | t'_<i, s)

    # Eq. 3    L_nll = ½ (-log p(t_i | t_<i, s) - log p(t_i | t'_<i, s))
    nll = (mean_nll(log_p, labels, label_smoothing) + mean_nll(log_q, labels, label_smoothing)) / 2

    # Eq. 4    L_kld = ½ (KL(p ‖ q) + KL(q ‖ p)), which is ½ Σ (p - q)(log p - log q)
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


# A method takes a model and a batch, and returns a Loss, or a dict of "loss" and any figures to
# log. Its other arguments, unless they have a default, are filled in by name: any field of Recipe,
# `mask_id`, `keep`, or `step`.
Method = Callable[..., Loss | dict[str, Any]]

METHODS: dict[str, Method] = {
    "rteafor": paired_forward,
    "teacher-forcing": teacher_forcing,
    "pairwise": partial(paired_forward, beta=0),  # two true views, which differ in their dropout
    "augmentation": partial(paired_forward, alpha=0),  # both views, and no KL term
}


def bind(method: Method, /, **values: Any) -> Method:
    """The method, given those of the values that it asks for and has no default for."""
    asked = [name for name, p in signature(method).parameters.items() if p.default is p.empty]
    return partial(method, **{name: values[name] for name in asked if name in values})


# ---- The recipe. Each field is a keyword of `finetune`, and a flag of the command. ---------------


@dataclass(frozen=True)
class Recipe:
    method: str | Method = "rteafor"
    alpha: float = ALPHA
    beta: float = BETA
    steps: int | None = None  # how many updates to make. None: as many as `epochs` take
    epochs: int = 3
    batch_size: int = 16  # examples per update
    lr: float = 3e-5  # the peak learning rate
    warmup: int | None = None  # None: WARMUP updates, but at most a tenth of the run
    weight_decay: float = 0.01
    label_smoothing: float = LABEL_SMOOTHING
    dropout: float | None = None  # None: the model's own rates
    seed: int = 0
    max_source_len: int = Search.max_source_len
    max_target_len: int = 128
    # The trained model will search with these, not with those of the checkpoint it started from.
    beam_size: int = Search.beam_size
    min_len: int = Search.min_len
    max_len: int = Search.max_len
    length_penalty: float = Search.length_penalty
    no_repeat_ngram: int = Search.no_repeat_ngram

    LIMITS = Search.LIMITS | {
        **dict.fromkeys(["alpha", "lr", "weight_decay"], (0.0, inf)),
        **dict.fromkeys(["beta", "label_smoothing"], (0.0, 1.0)),
        **dict.fromkeys(["steps", "epochs", "batch_size"], (1, inf)),
        "warmup": (0, inf),
        "dropout": (0.0, 0.99),
        "seed": (0, 2**32 - 1),
        "max_target_len": (3, inf),
    }

    def for_rows(self, rows: int) -> tuple[int, int]:
        """How many updates it makes of so many pairs, and how many of those are warm-up."""
        steps = self.steps or self.epochs * ceil(rows / self.batch_size)
        warmup = min(WARMUP, steps // 10) if self.warmup is None else self.warmup
        return steps, warmup


# Table 3 of the paper. What it gives for both data sets and both models is a default above.
WARMUP = 500
PEGASUS_LR = 1e-4
PRESETS: dict[str, dict[str, Any]] = {
    "xsum": {"steps": 70_000, "max_source_len": 512, "max_target_len": 64}
    | {"beam_size": 5, "min_len": 0, "max_len": 64, "length_penalty": 1.0},
    "cnndm": {"steps": 50_000, "max_source_len": 1024, "max_target_len": 128}
    | {"beam_size": 3, "min_len": 0, "max_len": 128, "length_penalty": 1.0},
}


def make_recipe(config: Config, preset: str | None = None, **chosen: Any) -> Recipe:
    """A setting is what was chosen, else the preset's, else the default."""
    if preset not in (None, *PRESETS):
        raise ValueError(f"`preset` is {preset!r}. Choose from {', '.join(PRESETS)}.")
    recipe = Recipe(**PRESETS[preset]) if preset else Recipe()
    if config.family == "pegasus":
        recipe = replace(recipe, lr=PEGASUS_LR)
    if "epochs" in chosen:
        if chosen.get("steps"):
            raise ValueError("`steps` and `epochs` both set the run's length. Leave one out.")
        recipe = replace(recipe, steps=None)
    recipe = settle(recipe, chosen, config)
    if not callable(recipe.method) and recipe.method not in METHODS:
        raise ValueError(f"`method` is {recipe.method!r}. Choose from {', '.join(METHODS)}.")
    return recipe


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
    zero = torch.zeros((), device=device)
    for update in updates:
        model.train()
        torch.manual_seed(update.seed)  # a resumed run draws the same masks and the same dropout
        lr = schedule(update.step)
        for group in optimizer.param_groups:
            group["lr"] = lr

        loss_of = bind(method, step=update.step)
        totals: dict[str, Tensor] = {}
        for batch in update.batches:
            # DDP's no_sync() sets this: exchange gradients only after the last micro-batch.
            model.require_backward_grad_sync = batch is update.batches[-1]  # type: ignore[assignment]
            with autocast(device, dtype):
                out = loss_of(model, batch.to(device))
            figures = out if isinstance(out, dict) else out._asdict()
            scaler.scale(figures["loss"] * batch.weight).backward()  # its share of the tokens
            with torch.no_grad():
                for name, value in figures.items():
                    totals[name] = totals.get(name, zero) + value * batch.weight

        scaler.unscale_(optimizer)
        grad_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

        *values, norm = torch.stack([*totals.values(), grad_norm]).tolist()  # the one wait on a GPU
        yield update, dict(zip(totals, values, strict=True)) | {"lr": lr, "grad_norm": norm}


@torch.no_grad()
def validation_loss(model: nn.Module, batches: Iterable[Batch], dtype: torch.dtype) -> float:
    """The true view's NLL without smoothing, by which the command line picks the best weights."""
    model.eval()
    device = next(model.parameters()).device
    total = torch.zeros((), device=device)
    for batch in batches:
        with autocast(device, dtype):
            total += teacher_forcing(model, batch.to(device), label_smoothing=0).nll * batch.weight
    return total.item()


# ---- Fine-tuning: a summarizer, some pairs and a recipe, joined to the loop. ---------------------

FP16_PATIENCE = 25  # float16 skips an update now and then, while it finds its scale


def default_max_tokens(config: Config) -> int:
    """A micro-batch that is small enough for a CPU or a 16 GB card. Larger is faster on a GPU."""
    return 2048 if config.width < 1024 else 1024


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
        lengths = recipe.max_source_len, recipe.max_target_len
        self.batcher = Batcher(tokenizer, config.start_id, *lengths, max_tokens)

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
        # By default this makes partial(paired_forward, alpha=ALPHA, beta=BETA, ...).
        settings = vars(recipe) | {"steps": steps, "warmup": warmup}
        method = bind(self.method, mask_id=self.mask_id, keep=self.keep, **settings)
        schedule = partial(learning_rate, peak=recipe.lr, warmup=warmup, steps=steps)
        todo = range(done + 1, steps + 1)
        updates = prefetched(self.batcher.updates(pairs, recipe.batch_size, recipe.seed, todo))
        loop = train(self.model, method, updates, self.optimizer, schedule, self.scaler, self.dtype)

        skipped = 0  # updates in a row. A finite loss can have a gradient that is not finite
        for update, figures in loop:
            skipped = 0 if isfinite(figures["grad_norm"]) else skipped + 1
            if skipped > (FP16_PATIENCE if self.scaler.is_enabled() else 0):
                raise FloatingPointError(
                    f"The gradient stopped being finite at update {update.step}, so the weights in "
                    "memory are lost"
                )
            yield update, figures


def finetune(
    summarizer: Summarizer,
    pairs: Iterable[tuple[str, str]],
    *,
    preset: str | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    max_tokens: int | None = None,
    **settings: Any,
) -> list[dict[str, float]]:
    """Train on (document, summary) pairs, and return each update's figures.

    `settings` are fields of Recipe. The summarizer is left with the weights of the last update, and
    with the recipe's dropout and search. Each update seeds torch's random numbers.
    """
    usable = _usable(pairs)
    recipe = make_recipe(summarizer.model.config, preset, **settings)
    trainer = Trainer(summarizer, recipe, device, precision, max_tokens)
    log = [{"step": update.step, **figures} for update, figures in trainer.updates(usable)]
    summarizer.model.eval()
    return log


# ---- Checks of what a caller passes in. A first reading can skip them. ---------------------------


def _check(clean: Tensor, masked: Tensor, labels: Tensor) -> None:
    if not clean.shape == masked.shape == (*labels.shape, clean.size(-1)):
        shapes = ", ".join(str(tuple(x.shape)) for x in (clean, masked, labels))
        raise ValueError(f"The logits and labels are {shapes}. Give (B, T, V), (B, T, V), (B, T).")
    if ((labels < 0) & (labels != -100) | (labels >= clean.size(-1))).any():
        raise ValueError("Some labels are outside the vocabulary. Pad them with -100.")
    if clean.isneginf().any() or masked.isneginf().any():
        raise ValueError("Some logits are -inf. Give them as they were before any word was banned.")


def _usable(pairs: Iterable[Any]) -> list[tuple[str, str]]:
    """The pairs, less those with an empty side."""
    usable = []
    for pair in pairs:
        match pair:
            case str(document), str(summary):
                if document.strip() and summary.strip():
                    usable.append((document, summary))
            case _:
                raise TypeError(f"`pairs` holds {pair!r:.60}. Give (document, summary) strings.")
    if not usable:
        raise ValueError("`pairs` has none with both a document and a summary. Add some.")
    return usable
