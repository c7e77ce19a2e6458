"""Beam search with trigram blocking. In float32 it is Hugging Face's `generate`, token for token.

A beam is an unfinished summary, and its score is the sum of its tokens' log-probabilities. Each
document has K beams, and a pool that holds its K best finished summaries. A step extends every
beam by every word, moves the good candidates that have ended into the pool, and carries on with
the K best that have not. The best of the pool is the document's summary.

Shapes: B documents still searching, K beams, n tokens so far (the start token included),
V words in the vocabulary, S source tokens, and H heads of width d in a model of width D.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .model import KeysValues, Transformer
from .support.settings import setting


@dataclass(frozen=True)
class Search:
    """How a model turns documents into summaries. Summary lengths count the start token."""

    max_source_len: int = setting(512, "tokens read of a document", low=3)
    beam_size: int = setting(4, "how many beams; 1 is greedy search", low=1, high=100)
    min_len: int = setting(0, "the shortest summary, in tokens", low=0)
    max_len: int = setting(128, "the longest summary, in tokens with the start token", low=2)
    length_penalty: float = setting(1.0, "higher favours longer summaries", low=-10, high=10)
    no_repeat_ngram: int = setting(3, "never repeat a run of this many tokens; 0 is off", low=0)
    early_stopping: bool = setting(False, "stop at a full pool, though a live beam might do better")
    forced_bos: int | None = None  # the first token of every summary: BART's <s>
    forced_eos: int | None = None  # the last token of a summary that reaches max_len


# ---- The search. ---------------------------------------------------------------------------------


def block_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """Ban, in log_probs (B, K, V), each word that would repeat an n-gram of tokens (B, K, n).

    With trigrams, 5 6 7 5 6 ends in 5 6, which was once followed by 7. So 7 is banned.
    """
    n = tokens.size(-1)
    if size == 0 or n < size:  # blocking is off, or there is no n-gram yet
        return
    ngrams = tokens.unfold(-1, size, 1)  # (B, K, n - size + 1, size)
    ending = tokens[..., None, n - size + 1 :]  # (B, K, 1, size - 1)
    begins_alike = (ngrams[..., :-1] == ending).all(-1)  # (B, K, n - size + 1)
    bans = torch.where(begins_alike, -inf, 0.0)  # for the last word of each n-gram
    # A word may end several n-grams. We add their bans up, so that a 0 cannot overwrite a -inf.
    log_probs.scatter_add_(-1, ngrams[..., -1], bans)


def apply_rules(log_probs: Tensor, tokens: Tensor, search: Search, eos_id: int) -> None:
    """Ban and force words, in place. What is left is not renormalized."""
    n = tokens.size(-1)
    block_repeats(log_probs, tokens, search.no_repeat_ngram)
    if n < search.min_len:
        log_probs[..., eos_id] = -inf
    if n == 1 and search.forced_bos is not None:
        force_word(log_probs, search.forced_bos)
    if n == search.max_len - 1 and search.forced_eos is not None:
        force_word(log_probs, search.forced_eos)


def force_word(log_probs: Tensor, word: int) -> None:
    """Leave every beam only this word, at no cost to its score."""
    log_probs.fill_(-inf)
    log_probs[..., word] = 0


def force_each(log_probs: Tensor, words: Tensor) -> None:
    """The same with a word (B,) for each document. A document whose word is -1 stays free."""
    words = words[:, None, None]  # (B, 1, 1)
    vocabulary = torch.arange(log_probs.size(-1), device=words.device)
    log_probs.masked_fill_(words >= 0, -inf)
    log_probs.masked_fill_(vocabulary == words, 0)


def take(tokens: Tensor, rows: Tensor) -> Tensor:
    """From each document's sequences (B, any, n), those that rows (B, k) names: (B, k, n)."""
    return tokens.take_along_dim(rows[..., None], dim=1)


class Hypothesis(NamedTuple):
    """A finished summary."""

    ids: list[int]  # those after the start token
    score: float


class Step(NamedTuple):
    """What happened in one step, for whoever watches the search."""

    logits: Tensor  # (B, K, V), before any word was banned
    candidates: Tensor  # (B, 2K, n + 1), best first
    scores: Tensor  # (B, 2K), theirs
    kept: Tensor  # (B, K), which of them are the new beams
    pool: Tensor  # (B, K, max_len)
    pool_scores: Tensor  # (B, K)


@torch.inference_mode()
def beam_search(
    model: Transformer,
    source: Tensor,
    source_mask: Tensor,
    search: Search,
    opening: Tensor | None = None,
    watch: Callable[[Step], None] | None = None,
) -> list[list[Hypothesis]]:
    """The pool of each document in source (B, S), best first.

    The paper's search needs neither of the last two arguments. `watch` is shown each step.
    `opening` (B, any) forces how each summary begins: it has BART's <s> first, and -1 as padding.
    """
    B = len(source)
    K = search.beam_size
    eos_id = model.config.eos_id
    device = source.device
    if opening is None:
        opening = source.new_empty(B, 0)
    opening_len = (opening >= 0).sum(1, keepdim=True)  # (B, 1)

    cache = KVCache(model, source, source_mask, K, search.max_len)  # this encodes the documents
    active = torch.arange(B, device=device)  # the documents that are still searching
    pool = torch.full((B, K, search.max_len), -1, device=device)  # -1 is padding
    pool_scores = torch.full((B, K), -inf, device=device)  # -inf marks an empty place
    tokens = torch.full((B, K, 1), model.config.start_id, device=device)  # the beams
    scores = torch.full((B, K), -inf, device=device)
    scores[:, 0] = 0  # the beams start out alike, so only one of them counts

    for n in range(1, search.max_len):
        # 1. Predict each beam's next word.
        logits = cache.next_logits(tokens[..., -1])  # (B, K, V)
        V = logits.size(-1)
        log_probs = logits.float().log_softmax(-1)
        apply_rules(log_probs, tokens, search, eos_id)
        if n <= opening.size(1):
            force_each(log_probs, opening[active, n - 1])

        # 2. Of the K * V candidates, keep 2K. At most K of them end in EOS, so K can go on.
        all_totals = log_probs.add_(scores[..., None])  # (B, K, V), in place to save memory
        totals, index = all_totals.flatten(1).topk(2 * K)  # (B, 2K)
        parents = index // V  # the beam that each extends
        words = index % V  # and the word that it adds
        candidates = torch.cat([take(tokens, parents), words[..., None]], dim=-1)  # (B, 2K, n + 1)
        ended = (words == eos_id) | (n + 1 == search.max_len)

        # 3. Those that have ended compete for the pool. As in HF, only the best K of the 2K may.
        # Every token lowers a score. So we divide by the length, or the shortest would always win.
        # The tokens of a forced opening cost nothing, so they do not count toward that length.
        length = (n - opening_len[active]).clamp(min=1)  # (B, 1)
        penalty = length**search.length_penalty
        new = F.pad(candidates[:, :K], (0, search.max_len - n - 1), value=-1)  # (B, K, max_len)
        new_scores = totals[:, :K] / penalty  # (B, K)
        new_scores = new_scores.masked_fill(~ended[:, :K], -inf)
        rivals = torch.cat([pool[active], new], dim=1)  # (B, 2K, max_len)
        rival_scores = torch.cat([pool_scores[active], new_scores], dim=1)  # (B, 2K)
        best_scores, best = rival_scores.topk(K)
        pool[active] = take(rivals, best)
        pool_scores[active] = best_scores

        # 4. The best K that have not ended are the new beams.
        scores, kept = totals.masked_fill(ended, -inf).topk(K)
        tokens = take(candidates, kept)
        cache.reorder(parents.gather(1, kept))  # each takes over what was computed for its parent
        if watch:
            watch(Step(logits, candidates, totals, kept, pool[active], best_scores))

        # 5. A document goes on for as long as its best beam, were it to end now, would enter the
        # pool. Early stopping ends it sooner, but the first summaries to finish are the shortest.
        worst_in_pool = best_scores[:, -1]  # (B,)
        best_beam = (scores / penalty)[:, 0]
        goes_on = best_beam > worst_in_pool
        if search.early_stopping:
            goes_on &= worst_in_pool == -inf  # the pool still has an empty place
        wanted = goes_on.tolist()
        if not any(wanted):
            break
        if not all(wanted):  # the documents that are done leave the batch
            staying = cache.keep_documents(wanted)
            active = active[staying]
            tokens = tokens[staying]
            scores = scores[staying]

    return list(map(hypotheses, pool.tolist(), pool_scores.tolist()))


def hypotheses(pool: list[list[int]], scores: list[float]) -> list[Hypothesis]:
    """One document's pool, without its start tokens, its padding and its empty places."""
    finished = []
    for row, score in zip(pool, scores, strict=True):
        if score > -inf:
            ids = [token for token in row[1:] if token != -1]
            finished.append(Hypothesis(ids, score))
    return finished


# ---- The key-value cache. ------------------------------------------------------------------------


class KVCache:
    """Past keys and values, so that each step runs the decoder on only the newest token.

    Beams swap histories at every step, and copying their keys and values to match is slow. So
    nothing is moved: a document's K beams append to one shared list, K entries a step, and the
    small mask `ancestors` says which entries are each beam's own. Here two beams wrote "Rain" and
    "Snow". Both then continued "Rain", so no beam sees "Snow" any more:

        the shared list    start start | Rain  Snow | fell  closed
        beam 0               1     0   |  1     0   |  1     0          Rain fell
        beam 1               1     0   |  1     0   |  0     1          Rain closed
    """

    def __init__(
        self, model: Transformer, source: Tensor, source_mask: Tensor, K: int, max_len: int
    ) -> None:
        self.model = model
        self.K = K
        self.max_len = max_len
        self.position = 0
        self.sources = prefill(model, source, source_mask)
        self.ancestors = source_mask.new_empty(len(source), K, 0)  # it gains K columns a step
        # A list (B, 2, H, max_len * K, d) for each self-attention. The 2 is for keys and values.
        self.past: list[Tensor] = []
        self.layer = 0  # the self-attention whose turn it is

    def next_logits(self, tokens: Tensor) -> Tensor:
        """The logits (B, K, V) after each beam's newest token (B, K)."""
        # The shared list gains K entries, and of those each beam sees only its own.
        itself = torch.eye(self.K, dtype=torch.bool, device=tokens.device)
        self.ancestors = torch.cat([self.ancestors, itself.expand(len(tokens), -1, -1)], dim=-1)
        self.layer = 0
        logits = self.model.decode(self.sources, tokens[..., None], self)  # (B, K, 1, V)
        self.position += 1
        return logits.squeeze(2)

    def update(self, new: KeysValues) -> KeysValues:
        """Each self-attention calls this in turn. It gets back the keys and values of all steps."""
        B, K, entries = self.ancestors.shape
        _, H, _, d = new.keys.shape  # (B*K, H, 1, d)
        if self.position == 0:
            self.past.append(new.keys.new_empty(B, 2, H, self.max_len * K, d))
        keys, values = self.past[self.layer][..., :entries, :].unbind(1)  # (B, H, entries, d)
        keys[:, :, -K:] = new.keys.reshape(B, K, H, d).transpose(1, 2)
        values[:, :, -K:] = new.values.reshape(B, K, H, d).transpose(1, 2)
        self.layer += 1
        return new._replace(keys=keys, values=values, mask=self.ancestors[:, None])

    def reorder(self, parents: Tensor) -> None:
        """Beam k of document b now continues what was beam parents[b, k]."""
        self.ancestors = take(self.ancestors, parents)

    def keep_documents(self, wanted: list[bool]) -> Tensor:
        """Drop the documents that are not wanted. Returns the old slot of each one that is left.

        Those at the back move into the freed slots, so that the rest need not be copied.
        """
        B = sum(wanted)
        freed = [slot for slot in range(B) if not wanted[slot]]
        moving = [slot for slot in range(B, len(wanted)) if wanted[slot]]

        def compact(x: Tensor) -> Tensor:
            """Move its rows in place, and return the first B."""
            for new, old in zip(freed, moving, strict=True):
                x[new] = x[old]
            return x[:B]

        for past in self.past:
            compact(past[..., : self.position * self.K, :])  # the rest of it is not yet in use
        self.past = [past[:B] for past in self.past]
        self.ancestors = compact(self.ancestors)
        self.sources = [KeysValues(*map(compact, source)) for source in self.sources]
        old_slots = torch.arange(len(wanted), device=self.ancestors.device)
        return compact(old_slots)


def prefill(model: Transformer, source: Tensor, source_mask: Tensor) -> list[KeysValues]:
    """What `model.encode` gives, but in small groups of documents, to save padding and memory."""
    B, S = source.shape
    lengths = source_mask.sum(1).tolist()
    at_once = max(1, 512 // S) if source.is_cpu else 32  # a CPU is quickest with about 512 tokens

    def with_room_for_all(x: Tensor) -> Tensor:
        whole = x.new_zeros(B, *x.shape[1:])
        whole[: len(x)] = x
        return whole

    def copy_in(group: list[KeysValues], first_row: int) -> None:
        for whole, part in zip(chain(*sources), chain(*group), strict=True):
            corner = tuple(map(slice, part.shape))  # the group may be shorter
            whole[first_row:][corner] = part

    # The first group keeps all its padding, so its tensors show how much room the others need.
    first_group = model.encode(source[:at_once], source_mask[:at_once])
    sources = [KeysValues(*map(with_room_for_all, layer)) for layer in first_group]
    del first_group  # or it would stay in memory while the others are encoded
    for layer in sources:  # no query may look at the room that a shorter group leaves empty
        layer.mask[at_once:] = -inf if layer.mask.is_floating_point() else False
    for first in range(at_once, B, at_once):
        rows = slice(first, first + at_once)
        longest = max(lengths[rows])
        copy_in(model.encode(source[rows, :longest], source_mask[rows, :longest]), first)
    return sources
