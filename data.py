"""From (document, summary) pairs to the batches that the model trains on.

A tokenizer spells a text as a list of ids. The decoder learns each id of a summary from the ids
before it, so its input is the summary moved one place right, behind a start token:

                the summary "a b"     the decoder's input, its prefix     the labels
    BART        <s> a b </s>          </s> <s> a b                        -100 a b </s>
    PEGASUS     a b </s>              <pad> a b                           a b </s>

BOS (<s>) begins a text and EOS (</s>) ends it. BART's start token is </s>, and PEGASUS's is <pad>.

An update, which is one step of the optimizer, learns from a fixed number of pairs. They may not
fit in memory at once, so they are cut into micro-batches whose gradients add up. Padding is wasted
work, so each is made of documents of similar length.

Shapes: B documents, S source tokens, T target tokens.
"""

from __future__ import annotations

import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple
from warnings import warn

import numpy as np
import tokenizers
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Encoded(NamedTuple):
    ids: list[int]
    truncated: bool


def encode(tokenizer: Tokenizer, text: str, max_len: int) -> Encoded:
    """At most max_len ids, between their control tokens: a text that is cut still ends in EOS."""
    room = max_len - len(tokenizer.bos) - 1
    ids, is_whole = _first_ids(tokenizer, text, room)  # tokenizer.encode(text), stopping early
    truncated = len(ids) > room or not is_whole
    return Encoded([*tokenizer.bos, *ids[:room], tokenizer.eos_id], truncated)


def pad(rows: Sequence[list[int]], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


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
        source, source_mask, prefix, labels = (_send(tensor, device) for tensor in self[:4])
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
    into piles of 50 updates, and only each pile is sorted.
    """
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(len(lengths))
    piles = np.split(order, range(50 * size, len(order), 50 * size))
    order = np.concatenate([pile[np.argsort(lengths[pile], kind="stable")] for pile in piles])
    updates = np.split(order, range(size, len(order), size))
    return [updates[i] for i in rng.permutation(len(updates))]


def cost(source_len: int, target_len: int) -> int:
    """For memory. With its two views and their logits, a target token counts as four."""
    return source_len + 4 * target_len


@dataclass
class Batcher:
    """Turns (document, summary) pairs into updates, and updates into micro-batches."""

    tokenizer: Tokenizer
    start_id: int
    max_source_len: int
    max_target_len: int
    max_tokens: int  # the size of a micro-batch, which sets the memory but no token's weight
    rank: int = 0  # where several processes share each update, which of them this is
    world_size: int = 1  # and how many there are

    def example(self, document: str, summary: str) -> Example:
        summary = summary.replace("\n", self.tokenizer.newline)
        source = encode(self.tokenizer, document, self.max_source_len)
        return Example(source, encode(self.tokenizer, summary, self.max_target_len))

    def collate(self, examples: list[Example], weight_per_token: float) -> Batch:
        """Pad the examples to one length, and make each summary a prefix and its labels."""
        pad_id, targets = self.tokenizer.pad_id, [example.target.ids for example in examples]
        source = pad([example.source.ids for example in examples], pad_id)
        prefix = pad([[self.start_id, *target[:-1]] for target in targets], pad_id)
        labels = pad(targets, -100)
        # BART's <s> is forced in search, so it is not learned. bart-large cannot tell the place of
        # <s> from that of the first word, so learning both would teach it "<s> <s> <s>".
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

        A document's length is counted in characters: it is tokenized only when its turn comes.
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


# ---- A first reading can stop here. --------------------------------------------------------------


def source_batches(
    sources: Sequence[list[int]], size: int, pad_id: int
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Batches for search, longest first: the documents' indices, ids (B, S) and mask (B, S)."""
    order = sorted(range(len(sources)), key=lambda i: -len(sources[i]))
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        source = pad([sources[i] for i in indices], pad_id)
        yield indices, source, source != pad_id


def prefetched(updates: Iterator[Update]) -> Iterator[Update]:
    """The same updates. The next is tokenized on a thread while the device works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, updates, None)
        while (update := coming.result()) is not None:
            coming = pool.submit(next, updates, None)
            yield update


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":  # from pinned memory, the copy runs while Python goes on
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _first_ids(tokenizer: Tokenizer, text: str, count: int) -> tuple[list[int], bool]:
    """At least `count` ids if the text has them, and whether they are those of the whole text."""
    characters = 8 * (count + 2)  # a first guess
    most = min(len(text), 200_000)  # a run of unknown characters is one id, however long it is
    # The last word that is read may be halved, so read 64 ids more than are wanted.
    while len(ids := tokenizer.encode(text[:characters])) < count + 64 and characters < most:
        characters *= 2
    return ids, characters >= len(text)


# ---- Text to ids. Control tokens are added by id, so a "</s>" typed in an article stays text. ----

CONTROL = re.compile(r"<(/?s|pad|unk(_\d+)?|mask(_[12])?)>")
_FOREIGN = (
    "its tokenizer is not BART's byte-level BPE or PEGASUS's SentencePiece, the only two that we "
    "read. Use a model that has one of them"
)


class BartTokenizer:
    """Byte-level BPE: every string has a spelling, and decodes back to itself."""

    newline = "\n"

    def __init__(self, bpe: tokenizers.models.Model | tokenizers.Tokenizer) -> None:
        if not isinstance(bpe, tokenizers.Tokenizer):  # only a vocabulary and its merges
            bpe = tokenizers.Tokenizer(bpe)
            bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            bpe.decoder = tokenizers.decoders.ByteLevel()
        self.bpe, vocab = bpe, bpe.get_vocab()
        is_byte_level = isinstance(bpe.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
        if not is_byte_level or bpe.normalizer or "<s>" not in vocab:
            raise ValueError(_FOREIGN)
        self.bos = [vocab["<s>"]]
        self.pad_id, self.eos_id, self.unk_id = vocab["<pad>"], vocab["</s>"], vocab["<unk>"]
        self.mask_id = vocab.get("<mask>", len(vocab))  # some files leave out this last id
        self.control = {*self.bos, self.pad_id, self.eos_id, self.unk_id, self.mask_id}
        self.size = _size(bpe)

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
        self.size = self.offset + len(self.pieces)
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
        pieces = [i - self.offset for i in ids if self.unk_id < i < self.size]
        return self.pieces.decode(pieces).replace(self.newline, "\n")

    def save(self, folder: Path) -> None:
        (folder / "spiece.model").write_bytes(self.pieces.serialized_model_proto())


class PegasusJsonTokenizer:
    """The same, as today's Hugging Face saves it: one tokenizer.json, whose ids need no moving."""

    pad_id, eos_id, mask_id, unk_id, newline = 0, 1, 3, 105, "<n>"

    def __init__(self, saved: tokenizers.Tokenizer) -> None:
        if not isinstance(saved.model, tokenizers.models.Unigram):
            raise ValueError(_FOREIGN)
        self.saved, self.size = saved, _size(saved)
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


def _size(tokenizer: tokenizers.Tokenizer) -> int:
    """How many rows an embedding needs for any text that the tokenizer spells."""
    ids = [i for token, i in tokenizer.get_vocab().items() if not CONTROL.fullmatch(token)]
    return max(ids) + 1


def added_words(tokenizer: tokenizers.Tokenizer) -> list[int]:
    """The ids of the tokens that a user has added, such as a speaker's tag."""
    return [i for i, token in tokenizer.get_added_tokens_decoder().items() if not token.special]


def learn_tokenizer(texts: Sequence[str], size: int) -> PegasusTokenizer:
    """A vocabulary of `size` pieces of words: fewer if the texts are few, but every letter."""
    sample = [text[:1000] for text in texts[:: ceil(len(texts) / 30_000)]]  # more would be slow
    letters = set(unicodedata.normalize("NFKC", " ".join(sample)))
    proto = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sample),
        model_writer=proto,
        vocab_size=max(size, len(letters) + 5),
        hard_vocab_limit=False,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        user_defined_symbols=[PegasusTokenizer.newline],
        num_threads=1,  # so that the same texts give the same vocabulary
        minloglevel=2,
    )
    return PegasusTokenizer(proto.getvalue())


def load_tokenizer(folder: Path, family: str) -> Tokenizer:
    saved, files = None, {file.name: file for file in folder.iterdir()}
    if "tokenizer.json" in files:
        settings = json.loads(files["tokenizer.json"].read_bytes())
        for token in settings["added_tokens"]:  # a user's are read and written like any word
            token["special"] = bool(CONTROL.fullmatch(token["content"]))
        settings |= {"truncation": None, "padding": None}
        saved = tokenizers.Tokenizer.from_str(json.dumps(settings))
    added = json.loads(file.read_bytes()) if (file := files.get("added_tokens.json")) else []
    if not saved and (words := [word for word in added if not CONTROL.fullmatch(word)]):
        warn(f"Added tokens, such as {words[0]!r}, need a tokenizer.json.", stacklevel=2)
    if family == "pegasus" and "spiece.model" in files and not (saved and added_words(saved)):
        return PegasusTokenizer(files["spiece.model"].read_bytes())
    if family == "pegasus" and saved:
        return PegasusJsonTokenizer(saved)
    if family == "pegasus" or not (saved or "vocab.json" in files):
        if any(name.startswith("vocab.") or name.endswith(".model") for name in files):
            raise ValueError(_FOREIGN)
        raise ValueError("it has no tokenizer.json. Copy in that of the model it was trained from")
    vocab, merges = str(folder / "vocab.json"), str(folder / "merges.txt")
    tokenizer = BartTokenizer(saved or tokenizers.models.BPE.from_file(vocab, merges))
    if "tokenizer_config.json" in files:  # in HF, this has the last word
        splitter = tokenizer.bpe.pre_tokenizer
        config = json.loads(files["tokenizer_config.json"].read_bytes())
        splitter.add_prefix_space = bool(config.get("add_prefix_space", splitter.add_prefix_space))
    return tokenizer


# ---- What a caller passes in: lists, arrays, and the tables of pandas and of datasets. -----------

_SURROGATE = re.compile("[\ud800-\udfff]")  # half of a character, which no tokenizer takes


def _as_text(cell: Any, name: str) -> str:
    if isinstance(cell, str):
        return _SURROGATE.sub("\ufffd", cell)
    if str(cell) in ("None", "nan", "<NA>"):  # a missing cell is an empty one
        return ""
    raise TypeError(f"`{name}` holds {cell!r:.60}. Give strings.")


def as_list(column: Any, name: str) -> list[Any]:
    """One text or a whole table would give its letters or its columns' names, so it is refused."""
    if isinstance(column, str | bytes) or not isinstance(column, Iterable):
        raise TypeError(f"`{name}` must be a list. For one text, write [text].")
    if isinstance(column, Mapping) or hasattr(column, "columns") or hasattr(column, "column_names"):
        raise TypeError(f'`{name}` is a whole table. Pick a column, as in table["text"].')
    return list(column)


def as_texts(column: Any, name: str) -> list[str]:
    return [_as_text(cell, name) for cell in as_list(column, name)]


def as_pairs(pairs: Any, name: str = "pairs") -> list[tuple[str, str]]:
    """The (document, summary) strings of a list, array or table, less any with an empty side."""
    if hasattr(pairs, "itertuples"):  # a DataFrame
        pairs = pairs.to_dict("records")
    found = []
    for row in pairs:
        match row.tolist() if isinstance(row, np.ndarray) else row:
            case {"document": document, "summary": summary} | [document, summary]:
                found.append((_as_text(document, name), _as_text(summary, name)))
            case Mapping():
                remedy = "Rename the two to use as 'document' and 'summary'."
                raise TypeError(f"`{name}` has the columns {list(row)}. {remedy}")
            case _:
                raise TypeError(f"`{name}` holds {row!r:.60}. Give (document, summary) strings.")
    usable = [pair for pair in found if all(map(str.strip, pair))]
    if not usable:
        raise ValueError(f"`{name}` has none with both a document and a summary. Add some.")
    if left_out := len(found) - len(usable):
        note = f"{left_out} of {len(found)} rows of `{name}` have an empty side, and are left out."
        warn(note, stacklevel=3)
    return usable
