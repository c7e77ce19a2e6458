"""Batched beam search with trigram blocking, in float32 token for token Hugging Face's `generate`.

Each document has K live beams and a pool of its K best finished summaries. A step extends every
beam by every word, moves the good candidates that have ended into the pool, and carries on with
the K best that have not. A document leaves the batch as soon as its search is over.

The Summarizer, at the end, joins the search to a tokenizer: text in, summaries out.

Shapes: B documents still searching, K beams, n tokens so far (the start token included),
V words in the vocabulary.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from math import inf
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from warnings import warn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    from data import Encoded, Tokenizer, encode, source_batches
    from model import DTYPES, Config, Transformer, choose_device, choose_precision
else:  # installed as a package
    from .data import Encoded, Tokenizer, encode, source_batches
    from .model import DTYPES, Config, Transformer, choose_device, choose_precision


@dataclass(frozen=True)
class Search:
    """How a model turns documents into summaries. Summary lengths count the start token."""

    max_source_len: int = 512  # the caller cuts a document to this many tokens
    beam_size: int = 4
    min_len: int = 0
    max_len: int = 128
    length_penalty: float = 1.0  # score = log-probability / length ** penalty: higher is longer
    no_repeat_ngram: int = 3  # no run of this many tokens may occur twice; 0 is off
    early_stopping: bool = True  # stop at K finished summaries, though a live beam might beat one
    forced_bos: int | None = None  # the first token of every summary
    forced_eos: int | None = None  # the last token of a summary that reaches max_len

    LIMITS = {
        "max_source_len": (3, inf),
        "beam_size": (1, 100),
        "min_len": (0, inf),
        "max_len": (2, inf),
        "length_penalty": (-10.0, 10.0),
        "no_repeat_ngram": (0, inf),
    }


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
def beam_search(
    model: Transformer, source: Tensor, source_mask: Tensor, search: Search
) -> list[list[int]]:
    """The best summary of each document in source (B, S), as the ids after the start token."""
    B, K, device = len(source), search.beam_size, source.device
    V, eos_id = model.config.vocab_size, model.config.eos_id
    cache = model.start(source, source_mask, K, search.max_len)
    documents = torch.arange(B, device=device)  # which document is in each slot of the batch
    best = torch.full((B, search.max_len), -1, device=device)  # -1 pads a summary that has ended

    tokens = torch.full((B, K, 1), model.config.start_id, device=device)
    scores = torch.full((B, K), -inf, device=device)  # each beam's sum of log-probabilities
    pool, pool_scores = tokens.clone(), scores.clone()  # a score of -inf marks an empty place
    scores[:, 0] = 0  # the beams start out alike, so only one of them counts

    for n in range(1, search.max_len):
        log_probs = model.step(tokens[..., -1], cache).float().log_softmax(-1)  # (B, K, V)
        apply_rules(log_probs, tokens, search, eos_id)

        # Extend. At most K candidates end in EOS, so the best 2K hold K that can go on.
        scores, index = log_probs.add_(scores[..., None]).flatten(1).topk(2 * K)  # (B, 2K)
        parents, words = index // V, index % V
        tokens = torch.cat([take(tokens, parents), words[..., None]], dim=-1)  # (B, 2K, n + 1)
        ended = (words == eos_id) | (n + 1 == search.max_len)

        # Those of the top K that have ended compete for the pool, normalized for their length.
        penalty = n**search.length_penalty  # this length leaves out the start token
        finished = torch.where(ended, scores / penalty, -inf)[:, :K]
        pool_scores, kept = torch.cat([pool_scores, finished], dim=1).topk(K)
        pool = take(torch.cat([F.pad(pool, (0, 1), value=-1), tokens[:, :K]], dim=1), kept)
        best[documents, : n + 1] = pool[:, 0]

        # The best K that have not ended are the new beams.
        scores, kept = scores.masked_fill(ended, -inf).topk(K)
        tokens = take(tokens, kept)
        cache.follow(parents.gather(1, kept))

        # A document goes on while its best beam, were it to end now, would enter the pool.
        goes_on = scores[:, 0] / penalty > pool_scores[:, -1]
        if search.early_stopping:
            goes_on &= pool_scores[:, -1] == -inf
        wanted = goes_on.tolist()  # the one wait on a GPU
        if not any(wanted):
            break
        if not all(wanted):
            slots = cache.keep(wanted)
            documents, tokens, scores = documents[slots], tokens[slots], scores[slots]
            pool, pool_scores = pool[slots], pool_scores[slots]

    return [[token for token in summary[1:] if token != -1] for summary in best.tolist()]


# ---- Settings are checked here, whether they come from a keyword, a flag or a file. --------------

_Settings = TypeVar("_Settings", bound=Any)  # a dataclass that has LIMITS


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
        folder = Path(folder).expanduser()
        if any(folder.glob("*")) and not (folder / "search.json").exists():
            raise FileExistsError(f"{folder} holds other files. Name a new folder.")
        if not self.model.is_finite():
            raise ValueError("The weights are NaN or infinite. Train again with a lower `lr`.")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "search.json").write_text(json.dumps(asdict(self.search), indent=2))
        (folder / "tokenizer.json").unlink(missing_ok=True)  # not every tokenizer writes over it
        (folder / "spiece.model").unlink(missing_ok=True)
        self.tokenizer.save(folder)
        self.model.save(folder)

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
        texts = [] if isinstance(documents, str | dict) else list(documents)
        if isinstance(documents, str | dict) or not all(isinstance(x, str) for x in texts):
            raise TypeError("`documents` must be a list of strings. For one, write [document].")
        check_number("decode_batch", decode_batch, 1, inf)
        tokenizer, config, device = self.tokenizer, self.model.config, choose_device(device)
        search = settle(self.search, changes, config)
        dtype = DTYPES[choose_precision(precision, device, config.family)]
        model = for_search(self.model, device, dtype)

        sources = [encode(tokenizer, text, search.max_source_len) for text in texts]
        rows = [row for row, text in enumerate(texts) if text.strip()]
        for row in set(range(len(texts))) - set(rows):  # an empty document has an empty summary
            yield Summary(row, sources[row], [], "")
        batches = source_batches([sources[row].ids for row in rows], decode_batch, tokenizer.pad_id)
        for indices, source, mask in batches:
            found = beam_search(model, source.to(device), mask.to(device), search)
            for index, ids in zip(indices, found, strict=True):
                yield Summary(rows[index], sources[rows[index]], ids, tokenizer.decode(ids).strip())

    def summarize(self, documents: Iterable[str], **options: Any) -> list[str]:
        """A summary for each document, in their order. The options are those of `stream`."""
        return [summary.text for summary in sorted(self.stream(documents, **options))]
