"""From text to token ids, and from token ids to the batches of training and search.

                the summary "a b"     the decoder's input, its prefix     the labels
    BART        <s> a b </s>          </s> <s> a b                        -100 a b </s>
    PEGASUS     a b </s>              <pad> a b                           a b </s>

Padding is wasted work, so a batch is made of documents of similar length.

Shapes: B documents, S source tokens, T target tokens.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
from sentencepiece import SentencePieceProcessor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# ---- Text to ids. Control tokens are added by id, so a "</s>" typed in an article stays text. ----

CONTROL = re.compile(r"<(/?s|pad|unk(_\d+)?|mask(_[12])?)>")


class BartTokenizer:
    """Byte-level BPE: every string has a spelling, and decodes back to itself."""

    newline = "\n"

    def __init__(self, bpe: tokenizers.models.Model | tokenizers.Tokenizer) -> None:
        if not isinstance(bpe, tokenizers.Tokenizer):  # only a vocabulary and its merges
            bpe = tokenizers.Tokenizer(bpe)
            bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            bpe.decoder = tokenizers.decoders.ByteLevel()
        if not isinstance(bpe.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel) or bpe.normalizer:
            raise ValueError("its tokenizer is not BART's byte-level BPE. Use a model that has it")
        self.bpe = bpe
        vocab = self.bpe.get_vocab()
        self.bos = [vocab["<s>"]]
        self.pad_id, self.eos_id, self.unk_id = vocab["<pad>"], vocab["</s>"], vocab["<unk>"]
        self.mask_id = vocab.get("<mask>", len(vocab))  # some files leave out this last id
        self.control = {*self.bos, self.pad_id, self.eos_id, self.unk_id, self.mask_id}

    def encode(self, text: str) -> list[int]:
        return _ids(self.bpe, text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.bpe.decode([i for i in ids if i not in self.control])

    def save(self, folder: Path) -> None:
        self.bpe.model.save(str(folder))  # vocab.json and merges.txt
        if added_words(self.bpe) or self.bpe.pre_tokenizer.add_prefix_space:
            self.bpe.save(str(folder / "tokenizer.json"))


class PegasusTokenizer:
    """SentencePiece, with its ids moved up to make room for PEGASUS's reserved tokens."""

    offset = 103
    pad_id, eos_id, mask_id, unk_id = 0, 1, 3, 105  # 3 is <mask_2>; <mask_1> hides whole sentences
    newline = "<n>"  # SentencePiece reads a real newline as a space

    def __init__(self, proto: bytes) -> None:
        self.pieces = SentencePieceProcessor()
        self.pieces.load_from_serialized_proto(proto)
        self.bos: list[int] = []
        # SentencePiece's own encoder rounds to float32, and now and then splits a word otherwise
        # than Hugging Face. So its pieces and their scores go to the encoder that HF uses.
        ids = list(range(len(self.pieces)))
        scored = list(zip(self.pieces.id_to_piece(ids), self.pieces.get_score(ids), strict=True))
        scored[:3] = [(" ", 0.0)] * 3  # hide <pad>, </s> and <unk>: normalized text has no spaces
        self.unigram = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, unk_id=2))
        self.unigram.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()

    def encode(self, text: str) -> list[int]:
        return [piece + self.offset for piece in _ids(self.unigram, self.pieces.normalize(text))]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [i - self.offset for i in ids if self.unk_id < i < self.offset + len(self.pieces)]
        return self.pieces.decode(pieces).replace(self.newline, "\n")

    def save(self, folder: Path) -> None:
        (folder / "spiece.model").write_bytes(self.pieces.serialized_model_proto())


class PegasusJsonTokenizer:
    """The same, as today's Hugging Face saves it: one tokenizer.json, whose ids need no moving."""

    pad_id, eos_id, mask_id, unk_id, newline = 0, 1, 3, 105, "<n>"

    def __init__(self, saved: tokenizers.Tokenizer) -> None:
        self.saved = saved
        self.bos: list[int] = []
        # Its control tokens are pieces too. With a space before them, no text can spell them.
        hidden = re.sub(f'"({CONTROL.pattern})"', r'" \1"', saved.to_str())
        self.unigram = tokenizers.Tokenizer.from_str(hidden)

    def encode(self, text: str) -> list[int]:
        return _ids(self.unigram, text.strip())

    def decode(self, ids: Sequence[int]) -> str:
        return self.unigram.decode([i for i in ids if i > self.unk_id]).replace(self.newline, "\n")

    def save(self, folder: Path) -> None:
        self.saved.save(str(folder / "tokenizer.json"))


Tokenizer = BartTokenizer | PegasusTokenizer | PegasusJsonTokenizer


def _ids(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    tokenizer.encode_special_tokens = True  # as text. It is set here because a copy forgets it
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids  # frees the GIL


def added_words(tokenizer: tokenizers.Tokenizer) -> list[int]:
    """The ids of the tokens that a user has added, such as a speaker's tag."""
    return [i for i, token in tokenizer.get_added_tokens_decoder().items() if not token.special]


def load_tokenizer(folder: Path, family: str) -> Tokenizer:
    saved, files = None, {file.name: file for file in folder.iterdir()}
    if "tokenizer.json" in files:
        settings = json.loads(files["tokenizer.json"].read_bytes())
        for token in settings["added_tokens"]:  # a user's are read and written like any word
            token["special"] = bool(CONTROL.fullmatch(token["content"]))
        settings |= {"truncation": None, "padding": None}
        saved = tokenizers.Tokenizer.from_str(json.dumps(settings))
    if family == "pegasus" and "spiece.model" in files and not (saved and added_words(saved)):
        return PegasusTokenizer(files["spiece.model"].read_bytes())
    if family == "pegasus" and saved:
        return PegasusJsonTokenizer(saved)
    if family == "pegasus" or not (saved or "vocab.json" in files):
        raise ValueError("it has no tokenizer.json. Copy in that of the model it was trained from")
    vocab, merges = str(folder / "vocab.json"), str(folder / "merges.txt")
    tokenizer = BartTokenizer(saved or tokenizers.models.BPE.from_file(vocab, merges))
    if "tokenizer_config.json" in files:  # in HF, this has the last word
        splitter = tokenizer.bpe.pre_tokenizer
        settings = json.loads(files["tokenizer_config.json"].read_bytes())
        splitter.add_prefix_space = bool(
            settings.get("add_prefix_space", splitter.add_prefix_space)
        )
    return tokenizer


class Encoded(NamedTuple):
    ids: list[int]
    truncated: bool


def encode(tokenizer: Tokenizer, text: str, max_len: int) -> Encoded:
    """At most max_len ids, between their control tokens: a text that is cut still ends in EOS."""
    room = max_len - len(tokenizer.bos) - 1
    # Of a long text, tokenize only the start: 64 ids past the cut, where a halved word is harmless.
    characters = 8 * max_len  # a first guess
    most = min(len(text), 200_000)  # a run of unknown characters is one id, however long it is
    while len(ids := tokenizer.encode(text[:characters])) < room + 64 and characters < most:
        characters *= 2
    truncated = len(ids) > room or characters < len(text)
    return Encoded([*tokenizer.bos, *ids[:room], tokenizer.eos_id], truncated)


# ---- Ids to batches. -----------------------------------------------------------------------------


def pad(rows: Sequence[list[int]], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def source_batches(
    sources: Sequence[list[int]], size: int, pad_id: int
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Batches for search, longest first: the documents' indices, ids (B, S) and mask (B, S)."""
    order = sorted(range(len(sources)), key=lambda i: -len(sources[i]))
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        source = pad([sources[i] for i in indices], pad_id)
        yield indices, source, source != pad_id


class Example(NamedTuple):
    source: Encoded
    target: Encoded


class Batch(NamedTuple):
    """A micro-batch: as much of an update as goes through the model at once."""

    source: Tensor  # (B, S)
    source_mask: Tensor  # (B, S), false at padding
    prefix: Tensor  # (B, T), the summary moved one place right, behind the start token
    labels: Tensor  # (B, T), the summary, with -100 wherever nothing is to be predicted
    weight: float  # its share of the update's labels, so that every token counts the same

    def to(self, device: torch.device) -> Batch:
        def send(x: Tensor) -> Tensor:
            if device.type == "cuda":  # from pinned memory, the copy runs while Python goes on
                return x.pin_memory().to(device, non_blocking=True)
            return x.to(device)

        source, source_mask, prefix, labels = map(send, self[:4])
        return Batch(source, source_mask, prefix, labels, self.weight)


class Update(NamedTuple):
    """The input of one optimizer step."""

    step: int  # from 1
    seed: int  # for its masks and its dropout
    examples: list[Example]
    batches: list[Batch]


def shuffle(lengths: np.ndarray, size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """One epoch's updates, as row numbers: every row once, among rows of similar length.

    Sorting the whole corpus would make the same updates in every epoch, so the rows are shuffled
    into pools of 50 updates, and only each pool is sorted.
    """
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(len(lengths))
    pools = np.split(order, range(50 * size, len(order), 50 * size))
    order = np.concatenate([pool[np.argsort(lengths[pool], kind="stable")] for pool in pools])
    updates = np.split(order, range(size, len(order), size))
    return [updates[i] for i in rng.permutation(len(updates))]


def cost(source_len: int, target_len: int) -> int:
    """With its two views and their logits, a target token weighs about four source tokens."""
    return source_len + 4 * target_len


@dataclass
class Batcher:
    """Turns (document, summary) pairs into updates, and updates into micro-batches."""

    tokenizer: Tokenizer
    start_id: int
    max_source_len: int
    max_target_len: int
    max_tokens: int  # the size of a micro-batch, which sets the memory but no token's weight
    rank: int = 0  # under torchrun, which process this is
    world_size: int = 1  # and how many there are

    def example(self, document: str, summary: str) -> Example:
        summary = summary.replace("\n", self.tokenizer.newline)
        source = encode(self.tokenizer, document, self.max_source_len)
        return Example(source, encode(self.tokenizer, summary, self.max_target_len))

    def collate(self, examples: list[Example], weight_per_token: float) -> Batch:
        pad_id = self.tokenizer.pad_id
        source = pad([example.source.ids for example in examples], pad_id)
        targets = [example.target.ids for example in examples]
        prefix = pad([[self.start_id, *target[:-1]] for target in targets], pad_id)
        labels = pad(targets, -100)
        # BART's <s> is given, never predicted. bart-large has the same logits after "</s>" as
        # after "</s> <s>", so asking it for <s> and then for a word teaches it "<s> <s> <s>".
        labels[:, : len(self.tokenizer.bos)] = -100
        weight = weight_per_token * self.count_labels(examples)
        return Batch(source, source != pad_id, prefix, labels, weight)

    def count_labels(self, examples: list[Example]) -> int:
        return sum(len(example.target.ids) - len(self.tokenizer.bos) for example in examples)

    def fits(self, examples: list[Example]) -> bool:
        S = max(len(example.source.ids) for example in examples)
        T = max(len(example.target.ids) for example in examples)
        return len(examples) * cost(S, T) <= self.max_tokens

    def micro_batches(self, examples: list[Example]) -> list[Batch]:
        """This process's part of the examples, cut to the token budget."""
        examples = sorted(examples, key=lambda example: -len(example.source.ids))
        groups: list[list[Example]] = []
        for example in examples[self.rank :: self.world_size]:
            if groups and self.fits([*groups[-1], example]):
                groups[-1].append(example)
            else:
                groups.append([example])
        if not groups:  # the other processes still expect a gradient from this one
            return [self.collate(examples[-1:], weight_per_token=0)]
        # The processes' gradients are averaged, so each weighs its tokens world_size times over.
        weight_per_token = self.world_size / self.count_labels(examples)
        return [self.collate(group, weight_per_token) for group in groups]

    def updates(
        self, pairs: Sequence[tuple[str, str]], size: int, seed: int, steps: range
    ) -> Iterator[Update]:
        """Updates of `size` pairs. Each depends on seed and step alone, so a run can resume.

        Documents are sorted by their characters, and tokenized only when their turn comes.
        """
        lengths = np.array([len(document) for document, _ in pairs])
        plan: list[np.ndarray] = []
        for step in steps:
            epoch, index = divmod(step - 1, ceil(len(pairs) / size))
            if index == 0 or not plan:
                plan = shuffle(lengths, size, seed, epoch)
            examples = [self.example(*pairs[row]) for row in plan[index]]
            rng = np.random.default_rng([seed, step, self.rank, 1])  # 1: not the shuffle's stream
            yield Update(step, int(rng.integers(2**32)), examples, self.micro_batches(examples))


def prefetched(updates: Iterator[Update]) -> Iterator[Update]:
    """The same updates. The next is tokenized on a thread while the device works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, updates, None)
        while (update := coming.result()) is not None:
            coming = pool.submit(next, updates, None)
            yield update
