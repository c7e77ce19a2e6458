"""Beam search with trigram blocking. In float32 it is Hugging Face's `generate`, token for token.

A beam is an unfinished summary, and its score is the sum of its tokens' log-probabilities. Each
document has K beams, and a pool that holds its K best finished summaries. A step extends every
beam by every word, moves the good candidates that have ended into the pool, and carries on with
the K best that have not. The best of the pool is the document's summary.

Shapes: B documents still searching, K beams, n tokens so far (the start token included),
V words in the vocabulary.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields, replace
from difflib import get_close_matches
from inspect import signature
from math import inf
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar
from warnings import warn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm


def setting(default: Any, about: str, low: float | None = None, high: float = inf) -> Any:
    """A dataclass's field, with the help of its flag and the limits of its value."""
    return field(default=default, metadata={"about": about, "low": low, "high": high})


@dataclass(frozen=True)
class Search:
    """How a model turns documents into summaries. Summary lengths count the start token."""

    max_source_len: int = setting(512, "tokens read of a document", low=3)
    beam_size: int = setting(4, "how many beams; 1 is greedy search", low=1, high=100)
    min_len: int = setting(0, "the shortest summary, in tokens", low=0)
    max_len: int = setting(128, "the longest summary, in tokens with the start token", low=2)
    length_penalty: float = setting(1.0, "higher favours longer summaries", low=-10, high=10)
    no_repeat_ngram: int = setting(3, "never repeat a run of this many tokens; 0 is off", low=0)
    early_stopping: bool = True  # stop once the pool is full, though a live beam might do better
    forced_bos: int | None = None  # the first token of every summary: BART's <s>
    forced_eos: int | None = None  # the last token of a summary that reaches max_len

    LIMITS: ClassVar[dict[str, tuple[float, float]]]  # gathered from the fields, further down


def block_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """Ban, in log_probs (B, K, V), each word that would repeat an n-gram of tokens (B, K, n).

    With trigrams, 5 6 7 5 6 ends in 5 6, which was once followed by 7. So 7 is banned.
    """
    n = tokens.size(-1)
    if not 0 < size <= n:
        return
    ngrams = tokens.unfold(-1, size, 1)  # (B, K, n - size + 1, size)
    ending = tokens[..., None, n - size + 1 :]  # (B, K, 1, size - 1)
    begins_alike = (ngrams[..., :-1] == ending).all(-1)
    # Adding, because a word may end several n-grams, and a later 0 must not lift its ban.
    log_probs.scatter_add_(-1, ngrams[..., -1], torch.where(begins_alike, -inf, 0.0))


def apply_rules(log_probs: Tensor, tokens: Tensor, search: Search, eos_id: int) -> None:
    """Ban and force words, in place. What is left is not renormalized."""
    n = tokens.size(-1)
    block_repeats(log_probs, tokens, search.no_repeat_ngram)
    if n < search.min_len:
        log_probs[..., eos_id] = -inf
    for position, forced in (1, search.forced_bos), (search.max_len - 1, search.forced_eos):
        if n == position and forced is not None:
            log_probs.fill_(-inf)
            log_probs[..., forced] = 0


def take(tokens: Tensor, rows: Tensor) -> Tensor:
    """From each document's sequences (B, any, n), those that rows (B, k) names: (B, k, n)."""
    return tokens.take_along_dim(rows[..., None], dim=1)


@torch.inference_mode()
def search_pools(
    model: Transformer, source: Tensor, source_mask: Tensor, search: Search
) -> tuple[Tensor, Tensor]:
    """Beam search. Returns each document's pool (B, K, max_len), and the scores (B, K).

    A pool is sorted, so pool[b, 0] is the summary of document b. Its ids are padded with -1.
    """
    B, K, device = len(source), search.beam_size, source.device
    V, eos_id = model.config.vocab_size, model.config.eos_id
    # Encode the documents. The cache remembers each beam's past, so a step reads only one token.
    cache = model.start(source, source_mask, K, search.max_len)
    active = torch.arange(B, device=device)  # the documents that are still searching

    pool = torch.full((B, K, search.max_len), -1, device=device)
    pool_scores = torch.full((B, K), -inf, device=device)  # -inf marks an empty place
    tokens = torch.full((B, K, 1), model.config.start_id, device=device)  # the beams
    scores = torch.full((B, K), -inf, device=device)
    scores[:, 0] = 0  # the beams start out alike, so only one of them counts

    for n in range(1, search.max_len):
        log_probs = model.step(tokens[..., -1], cache).float().log_softmax(-1)  # (B, K, V)
        apply_rules(log_probs, tokens, search, eos_id)

        # Of the K * V candidates, keep 2K. At most K of them end in EOS, so K can go on.
        scores, index = log_probs.add_(scores[..., None]).flatten(1).topk(2 * K)  # (B, 2K)
        parents, words = index // V, index % V  # which beam each extends, and by which word
        tokens = torch.cat([take(tokens, parents), words[..., None]], dim=-1)  # (B, 2K, n + 1)
        ended = (words == eos_id) | (n + 1 == search.max_len)

        # As in HF, those that have ended compete for the pool if they are among the top K. Each
        # token lowers a score, so it is first divided by its length, or the shortest would win.
        penalty = n**search.length_penalty  # this length leaves out the start token
        new = F.pad(tokens[:, :K], (0, search.max_len - n - 1), value=-1)  # (B, K, max_len)
        new_scores = torch.where(ended, scores / penalty, -inf)[:, :K]
        pool_scores[active], kept = torch.cat([pool_scores[active], new_scores], dim=1).topk(K)
        pool[active] = take(torch.cat([pool[active], new], dim=1), kept)

        # The best K that have not ended are the new beams.
        scores, kept = scores.masked_fill(ended, -inf).topk(K)
        tokens = take(tokens, kept)
        cache.follow(parents.gather(1, kept))  # each takes over what was computed for its parent

        # A document is done once its pool is full. Without early stopping, it goes on for as long
        # as its best beam, were it to end now, would enter the pool.
        worst = pool_scores[active, -1]
        goes_on = scores[:, 0] / penalty > worst
        if search.early_stopping:
            goes_on &= worst == -inf
        if not any(wanted := goes_on.tolist()):
            break
        if not all(wanted):  # the documents that are done leave the batch
            staying = cache.keep(wanted)
            active, tokens, scores = active[staying], tokens[staying], scores[staying]

    return pool, pool_scores


# ---- A first reading can stop here. --------------------------------------------------------------

if TYPE_CHECKING or not __package__:
    from data import Encoded, Tokenizer, as_texts, encode, source_batches
    from model import (
        DTYPES,
        Config,
        Transformer,
        choose_device,
        choose_precision,
        contents,
        release_memory,
        staged,
    )
else:  # installed as a package
    from .data import Encoded, Tokenizer, as_texts, encode, source_batches
    from .model import (
        DTYPES,
        Config,
        Transformer,
        choose_device,
        choose_precision,
        contents,
        release_memory,
        staged,
    )


def beam_search(
    model: Transformer, source: Tensor, source_mask: Tensor, search: Search
) -> list[list[int]]:
    """The best summary of each document in source (B, S), as the ids after the start token."""
    pool, _ = search_pools(model, source, source_mask, search)
    return [[token for token in best[1:] if token != -1] for best in pool[:, 0].tolist()]


# ---- Settings are checked here, whether they come from a keyword, a flag or a file. --------------


def limits_of(settings: Any) -> dict[str, tuple[float, float]]:
    """Of each field that has them. The lower one has the field's type."""
    limits = {}
    for one in fields(settings):
        if (low := one.metadata.get("low")) is not None:
            kind = float if "float" in str(one.type) else int
            limits[one.name] = kind(low), one.metadata["high"]
    return limits


Search.LIMITS = limits_of(Search)
# What Transformers calls some of our settings.
_OUR_NAMES = {
    "num_beams": "beam_size",
    "min_length": "min_len",
    "min_new_tokens": "min_len",
    "max_length": "max_len",
    "max_new_tokens": "max_len",
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "eval_dataset": "validation",
}
_Settings = TypeVar("_Settings", bound=Any)  # a dataclass that has LIMITS


def check_keywords(given: Iterable[str], *takers: Callable[..., Any]) -> None:
    """Each must be an optional argument of one of these functions or dataclasses."""
    arguments = [x for taker in takers for x in signature(taker).parameters.values()]
    known = [x.name for x in arguments if x.default is not x.empty]
    for name in given:
        if name not in known:
            close = get_close_matches(_OUR_NAMES.get(name, name), known, n=1, cutoff=0.7)
            remedy = f"Try `{close[0]}`." if close else f"Choose from {', '.join(known)}."
            raise TypeError(f"`{name}` is not a keyword here. {remedy}")


def check_number(name: str, value: Any, low: float, high: float) -> Any:
    """The value, as an int if the lower limit is one, and else as a float."""
    kind, wanted = (Integral, "a whole number") if isinstance(low, int) else (Real, "a number")
    is_number: bool = isinstance(value, kind)
    if not (is_number and low <= value <= high and value < inf):
        span = f"of at least {low:g}" if high == inf else f"from {low:.10g} to {high:.10g}"
        raise ValueError(f"`{name}` is {value!r}, which is not {wanted} {span}. Change it.")
    return type(low)(value)


def settle(defaults: _Settings, chosen: dict[str, Any], config: Config) -> _Settings:
    """The defaults, with what was chosen in their place.

    A length beyond the model's positions is lowered if it is a default, and refused if chosen.
    """
    settings, room = replace(defaults, **chosen), config.max_positions
    for name, limits in settings.LIMITS.items():
        if getattr(settings, name) is None and getattr(type(settings), name) is None:
            continue  # it may be left open
        value = check_number(name, getattr(settings, name), *limits)
        if name in ("max_source_len", "max_target_len", "max_len") and value > room:
            limit = f"this model has only {room} positions"
            if name in chosen:
                raise ValueError(f"`{name}` is {value}, but {limit}. Lower it.")
            warn(f"Lowering `{name}` from {value}: {limit}.", stacklevel=3)
            value = room
        settings = replace(settings, **{name: value})
    if settings.min_len > settings.max_len:
        clash = f"`min_len` {settings.min_len} is above `max_len` {settings.max_len}"
        if "min_len" in chosen:
            raise ValueError(f"{clash}. Lower the one or raise the other.")
        warn(f"The model's {clash}, so it is set to 0.", stacklevel=3)
        settings = replace(settings, min_len=0)
    return settings


# ---- Text in, summaries out. ---------------------------------------------------------------------


def for_search(model: Transformer, device: torch.device, dtype: torch.dtype) -> Transformer:
    """A copy without dropout, whose weights are in `dtype`. The original can still be trained."""
    cast = {id(p): nn.Parameter(p.detach().to(device, dtype), False) for p in model.parameters()}
    return deepcopy(model, memo=cast).eval()  # deepcopy takes these in place of the weights


class Summary(NamedTuple):
    row: int  # its document's place in the input
    source: Encoded
    ids: list[int]
    text: str


@dataclass
class Summarizer:
    model: Transformer
    tokenizer: Tokenizer
    search: Search

    @property
    def mask_id(self) -> int:
        """<mask>, or else <unk>, which BART never reads: bart-large-cnn cannot embed <mask>."""
        has_row = self.tokenizer.mask_id < self.model.config.vocab_size
        return self.tokenizer.mask_id if has_row else self.tokenizer.unk_id

    def save(self, folder: str | Path) -> None:
        """Write a folder that `load` and --model take. Only an earlier save is ever replaced."""
        folder = Path(folder).expanduser().resolve()
        before = contents(folder)
        if before and not ("search.json" in before and _is_ours(folder / "config.json")):
            raise FileExistsError(f"{folder} holds other files. Name a new folder.")
        if not self.model.is_finite():
            raise ValueError("The weights are NaN or infinite. Train again with a lower `lr`.")
        with staged(folder) as stage:
            (stage / "search.json").write_text(json.dumps(asdict(self.search), indent=2))
            self.tokenizer.save(stage)
            self.model.save(stage)
            stale = {"tokenizer.json", "spiece.model"} - contents(stage)  # another tokenizer's
        for name in stale:
            (folder / name).unlink(missing_ok=True)

    def summarize(self, documents: Iterable[str], **options: Any) -> list[str]:
        """A summary for each document, in their order. The options are those of `candidates`."""
        return [found[0][0] for found in self.candidates(documents, **options)]

    def candidates(
        self, documents: Iterable[str], *, progress: bool = True, **options: Any
    ) -> list[list[tuple[str, float]]]:
        """For each document, its pool as (text, score), best first. The options are `stream`'s."""
        texts, found = as_texts(documents, "documents"), {}
        pools = self._pools(texts, **options)
        for pool in tqdm(pools, "summarizing", len(texts), disable=not progress, delay=2):
            found[pool[0][0].row] = [(summary.text, score) for summary, score in pool]
        return [found[row] for row in range(len(texts))]

    def stream(
        self,
        documents: Iterable[str],
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        decode_batch: int = 8,
        **changes: Any,
    ) -> Iterator[Summary]:
        """Each summary as soon as it is found. `changes` are to the fields of Search."""
        texts = as_texts(documents, "documents")
        for (best, _), *_ in self._pools(texts, device, precision, decode_batch, **changes):
            yield best

    def _pools(
        self,
        texts: Sequence[str],
        device: str | torch.device | None = None,
        precision: str = "auto",
        decode_batch: int = 8,
        **changes: Any,
    ) -> Iterator[list[tuple[Summary, float]]]:
        check_keywords(changes, self.stream, Search)
        check_number("decode_batch", decode_batch, 1, inf)
        tokenizer, config, device = self.tokenizer, self.model.config, choose_device(device)
        search = settle(self.search, changes, config)
        dtype = DTYPES[choose_precision(precision, device, config.family)]
        model = for_search(self.model, device, dtype).pack()

        sources = [encode(tokenizer, text, search.max_source_len) for text in texts]
        rows = [row for row, text in enumerate(texts) if text.strip()]
        if empty := set(range(len(texts))) - set(rows):
            note = f"{len(empty)} of {len(texts)} documents are empty, and so are their summaries."
            warn(note, stacklevel=2)
            yield from ([(Summary(row, sources[row], [], ""), 0.0)] for row in empty)

        def summary(row: int, padded: list[int]) -> Summary:
            ids = [token for token in padded[1:] if token != -1]
            return Summary(row, sources[row], ids, tokenizer.decode(ids).strip())

        best: list[Summary] = []
        batches = source_batches([sources[row].ids for row in rows], decode_batch, tokenizer.pad_id)
        for indices, source, mask in batches:
            pools, scores = search_pools(model, source.to(device), mask.to(device), search)
            if not scores[:, 0].isfinite().all():
                raise FloatingPointError(
                    "The model's predictions are not finite. If its training diverged, train again "
                    "with a lower `lr`. Otherwise set `precision` to fp32."
                )
            for i, pool, its_scores in zip(indices, pools.tolist(), scores.tolist(), strict=True):
                found = zip(pool, its_scores, strict=True)
                best.append(summary(rows[i], pool[0]))
                yield [(summary(rows[i], ids), score) for ids, score in found if score > -inf]
            release_memory(device)
        _warn_of_faults(best, search.max_len, tokenizer.bos)


def _warn_of_faults(summaries: list[Summary], max_len: int, bos: list[int]) -> None:
    def count(fault: Callable[[Summary], Any], problem: str, remedy: str) -> None:
        if found := sum(bool(fault(summary)) for summary in summaries):
            warn(f"{found} of {len(summaries)} summaries {problem}. {remedy}.", stacklevel=4)

    count(lambda x: 1 + len(x.ids) == max_len, f"were cut off at `max_len` {max_len}", "Raise it")
    count(lambda x: not x.text, "came out empty", "Train for longer, lower `lr` or set `min_len`")
    remedy = "A bart-large does so if <s> was among its labels. Train it again"
    count(lambda x: bos and x.ids[:2] == 2 * bos, "begin with a second <s>", remedy)


def _is_ours(config: Path) -> bool:
    """Whether this is the config.json of a model that we saved."""
    return config.is_file() and all(
        key in config.read_bytes() for key in (b'"format_version"', b'"ff_width"')
    )
