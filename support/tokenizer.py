"""Text to ids and back. Control tokens are added by id, so a "</s>" in an article stays text."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers.pre_tokenizers import ByteLevel, Metaspace

from .files import read_json
from .messages import UserError

CONTROL = re.compile(r"<(/?s|pad|unk(_\d+)?|mask(_[12])?)>")
FILES = "tokenizer.json", "vocab.json", "merges.txt", "spiece.model"
MOST_READ = 400_000  # characters of a text. A run of unknown ones is one id, however long it is


def foreign_tokenizer() -> UserError:
    return UserError(
        "The model's tokenizer is not BART's byte-level BPE or PEGASUS's SentencePiece, the only "
        "two that we read. Use a model that has one of them."
    )


class Tokenizer:
    """What the kinds below share. The ids are PEGASUS's, where 3 is <mask_2>, the token's mask."""

    bos: list[int] = []
    pad_id, eos_id, mask_id, unk_id = 0, 1, 3, 105
    newline = "<n>"  # SentencePiece reads a real newline as a space
    size: int  # how many rows an embedding needs for any text that it spells

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def files(self) -> dict[str, bytes]:
        raise NotImplementedError

    def first_ids(self, texts: Sequence[str], count: int) -> list[list[int]]:
        """encode(text)[:count] for each, without reading all of a long text."""
        found: dict[int, list[int]] = {}
        waiting = {place: text[:MOST_READ] for place, text in enumerate(texts)}
        characters = 6 * (count + 64)  # a first guess
        while waiting:
            encoded = self.encode_all([text[:characters] for text in waiting.values()])
            for place, ids in zip(list(waiting), encoded, strict=True):
                # The last word that is read may be halved, so read 64 ids more than are wanted.
                if len(ids) >= count + 64 or characters >= len(waiting[place]):
                    found[place] = ids[:count]
                    del waiting[place]
            characters *= 2
        return [found[place] for place in range(len(texts))]


class BartTokenizer(Tokenizer):
    """Byte-level BPE: every string has a spelling, and decodes back to itself."""

    newline = "\n"

    def __init__(self, bpe: tokenizers.Tokenizer) -> None:
        vocab = bpe.get_vocab()
        if not isinstance(bpe.pre_tokenizer, ByteLevel) or bpe.normalizer or "<s>" not in vocab:
            raise foreign_tokenizer()
        self.bpe = bpe
        self.bpe.encode_special_tokens = True  # as ordinary text
        self.size = size_of(bpe)
        self.bos = [vocab["<s>"]]
        self.pad_id = vocab["<pad>"]
        self.eos_id = vocab["</s>"]
        self.unk_id = vocab["<unk>"]
        self.mask_id = vocab.get("<mask>", len(vocab))  # some files leave out this last id
        self.control = {*self.bos, self.pad_id, self.eos_id, self.unk_id, self.mask_id}

    def __reduce__(self) -> tuple[type, tuple[tokenizers.Tokenizer]]:
        """A copy is made by __init__, because a copied `bpe` forgets encode_special_tokens."""
        return BartTokenizer, (self.bpe,)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return ids_of(self.bpe, texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self.bpe.decode([i for i in ids if i >= 0 and i not in self.control])

    def files(self) -> dict[str, bytes]:
        whole = self.bpe.to_str()
        model = json.loads(whole)["model"]
        merges = "#version: 0.2\n" + "".join(" ".join(pair) + "\n" for pair in model["merges"])
        files = {"vocab.json": json.dumps(model["vocab"]), "merges.txt": merges}
        if has_added_words(self.bpe) or self.bpe.pre_tokenizer.add_prefix_space:
            files["tokenizer.json"] = whole
        return {name: text.encode() for name, text in files.items()}


class PegasusTokenizer(Tokenizer):
    """SentencePiece, with its ids moved up to make room for PEGASUS's reserved tokens."""

    offset = 103

    def __init__(self, proto: bytes) -> None:
        self.pieces = SentencePieceProcessor()
        self.pieces.load_from_serialized_proto(proto)
        self.size = self.offset + len(self.pieces)
        # SentencePiece's own encoder rounds to float32, and now and then splits a word otherwise
        # than Hugging Face. So its pieces and their scores go to the encoder that HF uses.
        ids = list(range(len(self.pieces)))
        scored = list(zip(self.pieces.id_to_piece(ids), self.pieces.get_score(ids), strict=True))
        scored[:3] = [(" ", 0.0)] * 3  # hide <pad>, </s> and <unk>: normalized text has no spaces
        self.unigram = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, unk_id=2))
        self.unigram.pre_tokenizer = Metaspace()

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        spelled = ids_of(self.unigram, [self.pieces.normalize(text) for text in texts])
        return [[piece + self.offset for piece in pieces] for pieces in spelled]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [i - self.offset for i in ids if self.unk_id < i < self.size]
        return self.pieces.decode(pieces).replace(self.newline, "\n")

    def files(self) -> dict[str, bytes]:
        return {"spiece.model": self.pieces.serialized_model_proto()}


class PegasusJsonTokenizer(Tokenizer):
    """The same, as today's Hugging Face saves it: one tokenizer.json, whose ids need no moving."""

    def __init__(self, saved: tokenizers.Tokenizer) -> None:
        if not isinstance(saved.model, tokenizers.models.Unigram):
            raise foreign_tokenizer()
        self.saved = saved.to_str()
        self.size = size_of(saved)
        # Its control tokens are pieces too. With a space before them, no text can spell them.
        hidden = re.sub(f'"({CONTROL.pattern})"', r'" \1"', self.saved)
        self.unigram = tokenizers.Tokenizer.from_str(hidden)
        self.unigram.encode_special_tokens = True  # as ordinary text

    def __reduce__(self) -> tuple[type, tuple[tokenizers.Tokenizer]]:
        """A copy is made by __init__, as BART's is."""
        return PegasusJsonTokenizer, (tokenizers.Tokenizer.from_str(self.saved),)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return ids_of(self.unigram, [text.strip() for text in texts])

    def decode(self, ids: Sequence[int]) -> str:
        return self.unigram.decode([i for i in ids if i > self.unk_id]).replace(self.newline, "\n")

    def files(self) -> dict[str, bytes]:
        return {"tokenizer.json": self.saved.encode()}


def ids_of(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    """It uses every core, and frees the GIL. Two threads may call it, so it must change nothing."""
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def size_of(tokenizer: tokenizers.Tokenizer) -> int:
    ids = [i for token, i in tokenizer.get_vocab().items() if not CONTROL.fullmatch(token)]
    return max(ids, default=0) + 1


def has_added_words(tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether a user has added tokens, such as a speaker's tag."""
    return any(not token.special for token in tokenizer.get_added_tokens_decoder().values())


def load_tokenizer(folder: Path, family: str) -> Tokenizer:
    config = read_json(folder / "tokenizer_config.json")
    saved = read_tokenizer_json(folder / "tokenizer.json")
    added = [token["content"] for token in (config.get("added_tokens_decoder") or {}).values()]
    for word in [*read_json(folder / "added_tokens.json"), *added]:
        is_known = saved and saved.token_to_id(word) is not None
        if not is_known and not CONTROL.fullmatch(word):
            raise UserError(
                f"{folder} adds the token {word!r}, but has no tokenizer.json that holds it. In "
                "Transformers, call AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )

    if family == "pegasus":
        needs_json = saved and has_added_words(saved)
        if (folder / "spiece.model").exists() and not needs_json:
            return PegasusTokenizer((folder / "spiece.model").read_bytes())
        if saved:
            return PegasusJsonTokenizer(saved)
    elif saved or (folder / "vocab.json").exists():
        tokenizer = BartTokenizer(saved or read_vocab_and_merges(folder))
        if config.get("add_prefix_space") is not None:  # in HF, this file has the last word
            tokenizer.bpe.pre_tokenizer.add_prefix_space = bool(config["add_prefix_space"])
        return tokenizer

    if any(folder.glob("vocab.*")) or any(folder.glob("*.model")):
        raise foreign_tokenizer()
    problem = f"{folder} has no tokenizer.json"
    raise UserError(f"{problem}. Copy in that of the model it was trained from.")


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer | None:
    whole = read_json(path)
    if not whole:
        return None
    for token in whole["added_tokens"]:  # a user's are read and written like any word
        token["special"] = bool(CONTROL.fullmatch(token["content"]))
    whole |= {"truncation": None, "padding": None}
    return tokenizers.Tokenizer.from_str(json.dumps(whole))


def read_vocab_and_merges(folder: Path) -> tokenizers.Tokenizer:
    model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    bpe = tokenizers.Tokenizer(model)
    bpe.pre_tokenizer = ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    return bpe
