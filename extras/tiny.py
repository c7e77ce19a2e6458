"""A model that is trained from scratch: random weights, and a vocabulary learned from its pairs."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil

import torch
from sentencepiece import SentencePieceTrainer

from ..beam import Search
from ..data import Pair
from ..model import Config, Transformer
from ..support.messages import UserError
from ..support.settings import number
from ..support.summarizer import Summarizer
from ..support.text_checks import as_rows
from ..support.tokenizer import PegasusTokenizer

TINY = Config(
    family="pegasus",
    vocab_size=4103,  # 4,000 pieces, after the ids that PEGASUS reserves
    max_positions=512,  # more are added where they are needed
    width=160,
    heads=4,
    ff_width=320,
    encoder_layers=2,
    decoder_layers=2,
    activation="relu",
    scale_embedding=True,
    dropout=0.1,
    attention_dropout=0.0,
    activation_dropout=0.0,
    pad_id=0,
    eos_id=1,
    start_id=0,
    from_scratch=True,
)


VOCAB_SIZE = 4000


def untrained(
    pairs: Iterable[object],
    *,
    vocab_size: int = VOCAB_SIZE,
    width: int = TINY.width,
    depth: int = TINY.encoder_layers,  # of the encoder, and of the decoder
    seed: int = 0,
) -> Summarizer:
    """A small model with random weights, and a vocabulary that is learned from the pairs."""
    for name, value in {"vocab_size": vocab_size, "width": width, "depth": depth}.items():
        number(name, value, int, low=1)
    if width % TINY.heads:
        raise UserError(f"`width` is {width}. Make it a multiple of {TINY.heads}, the heads.")
    config = replace(TINY, width=width, ff_width=2 * width)
    config = replace(config, encoder_layers=depth, decoder_layers=depth)
    texts = sample_texts([row.pair for row in as_rows(pairs)])
    return from_scratch(config, learn_tokenizer(texts, vocab_size), seed)


def sample_texts(pairs: Sequence[Pair]) -> list[str]:
    """Both sides of some pairs, to learn a vocabulary from. More would be slow."""
    return [text[:1000] for pair in pairs[:: ceil(len(pairs) / 15_000)] for text in pair]


def learn_tokenizer(texts: Sequence[str], size: int) -> PegasusTokenizer:
    """A vocabulary of `size` pieces of words: fewer if the texts are few, but every letter."""
    letters = set(unicodedata.normalize("NFKC", " ".join(texts)))
    proto = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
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


@torch.no_grad()
def from_scratch(config: Config, tokenizer: PegasusTokenizer, seed: int) -> Summarizer:
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they are
        torch.default_generator.manual_seed(seed)
        model = Transformer(replace(config, vocab_size=tokenizer.size))
        if config.from_scratch:
            ready_to_copy(model)
    return Summarizer(model.eval(), tokenizer, Search(max_source_len=config.max_positions))


def ready_to_copy(model: Transformer) -> None:
    """A summary copies most of its words from the document, and random weights learn that slowly.

    So a token's embedding gets a clear path from the encoder's input to the decoder's output.
    """
    last = model.config.decoder_layers - 1
    model.head.weight.normal_(std=0.6 * model.config.width**-0.5)
    for name, x in model.state_dict().items():  # by name, since an edit may have replaced a layer
        if re.fullmatch(r".*layers\.\d+\.(self_attention\.out|down)\.(weight|bias)", name):
            x.zero_()  # these sublayers add nothing at first
        if re.fullmatch(rf"decoder\.layers\.{last}\.cross_attention\.(value|out)\.weight", name):
            torch.nn.init.eye_(x)  # this one hands on what it attends to
