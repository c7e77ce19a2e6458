"""One Transformer encoder-decoder, which is BART or PEGASUS according to its Config.

                    BART                        PEGASUS
    layer norm      after each residual sum     before each sublayer
    one more norm   on the embeddings           after the last layer
    positions       learned                     fixed sinusoids
    embeddings      as they are                 times √D
    activation      GELU                        ReLU

The decoder runs G rows for each document: two views in training, the beams in search. They all
attend to one copy of the document's keys and values (for search, this is FastSeq's idea), so
the document is encoded, projected and stored once, however many rows read it.

Every attention mask is boolean, and is true where a query may look.

Shapes: B documents, G rows per document, S source tokens, T target tokens, D the model's width,
H heads of width d = D / H, V words in the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "relu": F.relu}


@dataclass
class Config:
    family: str  # "bart" or "pegasus"
    vocab_size: int
    max_positions: int
    width: int
    heads: int
    ff_width: int
    encoder_layers: int
    decoder_layers: int
    activation: str
    scale_embedding: bool  # multiply token embeddings by √D
    dropout: float
    attention_dropout: float
    activation_dropout: float
    pad_id: int
    eos_id: int
    start_id: int  # the decoder's first input
    from_scratch: bool = False  # it was never pre-trained, and began with random weights


class KeysValues(NamedTuple):
    """What an attention layer reads of N sequences of L positions."""

    keys: Tensor  # (N, H, L, d)
    values: Tensor  # (N, H, L, d)
    mask: Tensor  # it broadcasts to (N, H, queries, L)


class Cache(Protocol):
    """The search gives the decoder only the newest token, and this remembers the earlier ones.

    It is beam.KVCache. Training has all the tokens at once, and needs none.
    """

    position: int  # of the newest token

    def update(self, new: KeysValues) -> KeysValues:
        """Those of all steps and all G rows, (B, H, steps * G, d). The mask picks a row's own."""
        ...


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.query = nn.Linear(config.width, config.width)
        self.key = nn.Linear(config.width, config.width)
        self.value = nn.Linear(config.width, config.width)
        self.out = nn.Linear(config.width, config.width)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.config.heads, -1)).transpose(1, 2)  # (N, L, D) -> (N, H, L, d)

    def keys_values(self, x: Tensor, mask: Tensor) -> KeysValues:
        keys = self.split_heads(self.key(x))
        values = self.split_heads(self.value(x))
        return KeysValues(keys, values, mask)

    def forward(self, x: Tensor, kv: KeysValues) -> Tensor:
        # A query does not depend on the other queries. So where G rows read one document, they are
        # laid end to end as one long row, and no key or value is copied. With B = 2 and G = 2:
        #
        #     x (B*G, T, D)          queries (B, G*T, D)         keys and values (B, ...)
        #     true view of A    \
        #     masked view of A  /    true A, then masked A  -->  document A
        #     true view of B    \
        #     masked view of B  /    true B, then masked B  -->  document B
        #
        # Where every row has keys of its own, the reshape changes nothing.
        N = len(kv.keys)  # B where a document's rows share their keys, and else B*G
        queries = self.query(x).reshape(N, -1, self.config.width)
        p = self.config.attention_dropout if self.training else 0
        y = attend(self.split_heads(queries), kv.keys, kv.values, kv.mask, p)  # softmax(QKᵀ/√d) V
        y = y.transpose(1, 2).reshape(x.shape)  # join the heads, and cut the long rows apart again
        return self.out(y)


class Layer(nn.Module):
    """Self-attention, then (in the decoder) attention to the source, then a feed-forward net."""

    def __init__(self, config: Config, is_decoder: bool) -> None:
        super().__init__()
        self.config = config
        self.self_attention = Attention(config)
        self.self_norm = nn.LayerNorm(config.width)
        if is_decoder:
            self.cross_attention = Attention(config)
            self.cross_norm = nn.LayerNorm(config.width)
        self.up = nn.Linear(config.width, config.ff_width)
        self.down = nn.Linear(config.ff_width, config.width)
        self.ff_norm = nn.LayerNorm(config.width)

    def residual(self, x: Tensor, norm: nn.Module, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        p = self.config.dropout if self.training else 0
        if self.config.family == "bart":
            return norm(x + dropout(sublayer(x), p))
        return x + dropout(sublayer(norm(x)), p)

    def feed_forward(self, x: Tensor) -> Tensor:
        p = self.config.activation_dropout if self.training else 0
        activation = ACTIVATIONS[self.config.activation]
        hidden = activation(self.up(x))
        return self.down(dropout(hidden, p))

    def forward(
        self, x: Tensor, mask: Tensor, source: KeysValues | None = None, cache: Cache | None = None
    ) -> Tensor:
        def attend_to_self(x: Tensor) -> Tensor:
            kv = self.self_attention.keys_values(x, mask)
            if cache:  # it adds the earlier tokens, and brings its own mask
                kv = cache.update(kv)
            return self.self_attention(x, kv)

        x = self.residual(x, self.self_norm, attend_to_self)
        if source is not None:
            x = self.residual(x, self.cross_norm, partial(self.cross_attention, kv=source))
        return self.residual(x, self.ff_norm, self.feed_forward)


def sinusoids(length: int, width: int) -> Tensor:
    """PEGASUS's positions: sines in the first half of each row, cosines in the second."""
    timescales = 10000 ** (np.arange(0, width, 2) / width)
    angles = np.arange(length)[:, None] / timescales  # (length, width / 2)
    return torch.from_numpy(np.hstack([np.sin(angles), np.cos(angles)])).float()


class Stack(nn.Module):
    """The encoder or the decoder: its layers, and what is done before and after them."""

    def __init__(self, config: Config, depth: int, is_decoder: bool) -> None:
        super().__init__()
        self.config = config
        self.is_bart = config.family == "bart"
        if self.is_bart:  # its table begins with two rows that are never used
            self.positions = nn.Parameter(torch.zeros(2 + config.max_positions, config.width))
        else:
            table = sinusoids(config.max_positions, config.width)
            self.positions = nn.Parameter(table, requires_grad=False)
        layers = nn.ModuleList(Layer(config, is_decoder) for _ in range(depth))
        self.layers = cast(list[Layer], layers)  # this only tells type checkers what it holds
        self.norm = nn.LayerNorm(config.width)

    def add_positions(self, x: Tensor, first_position: int = 0) -> Tensor:
        """From the embeddings (..., T, D) to the first layer's input."""
        start = first_position + 2 if self.is_bart else first_position
        x = x + self.positions[start : start + x.size(-2)]
        if self.is_bart:
            x = self.norm(x)
        p = self.config.dropout if self.training else 0
        return dropout(x, p)

    def final_norm(self, x: Tensor) -> Tensor:
        return x if self.is_bart else self.norm(x)


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = Stack(config, config.encoder_layers, is_decoder=False)
        self.decoder = Stack(config, config.decoder_layers, is_decoder=True)
        self.head = nn.Linear(config.width, config.vocab_size)  # its matrix is the embedding too
        # Checkpoints may carry a bias on the logits, which is never trained.
        self.head.bias = nn.Parameter(torch.zeros(config.vocab_size), requires_grad=False)

    def embed(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.head.weight, padding_idx=self.config.pad_id)
        return x * self.config.width**0.5 if self.config.scale_embedding else x

    def encode(self, source: Tensor, source_mask: Tensor) -> list[KeysValues]:
        """Read documents (B, S) into the keys and values that each decoder layer will attend to."""
        x = self.encoder.add_positions(self.embed(source))  # (B, S, D)
        mask = source_mask[:, None, None]  # (B, 1, 1, S): no query looks at padding
        for layer in self.encoder.layers:
            x = layer(x, mask)
        x = self.encoder.final_norm(x)
        return [layer.cross_attention.keys_values(x, mask) for layer in self.decoder.layers]

    def hidden_states(
        self, sources: list[KeysValues], prefixes: Tensor, cache: Cache | None = None
    ) -> Tensor:
        """The decoder's output (B, G, T, D) at each position of prefixes (B, G, T)."""
        B, G, T = prefixes.shape
        first_position = cache.position if cache else 0
        x = self.embed(prefixes.flatten(0, 1))  # (B*G, T, D)
        x = self.decoder.add_positions(x, first_position)
        causal = torch.ones(T, T, dtype=torch.bool, device=x.device).tril()  # no query looks ahead
        for layer, source in zip(self.decoder.layers, sources, strict=True):
            x = layer(x, causal, source, cache)
        return self.decoder.final_norm(x).unflatten(0, (B, G))

    def decode(
        self, sources: list[KeysValues], prefixes: Tensor, cache: Cache | None = None
    ) -> Tensor:
        """Logits (B, G, T, V) for the token after each of those positions."""
        return self.head(self.hidden_states(sources, prefixes, cache))

    def forward(self, source: Tensor, source_mask: Tensor, prefixes: Tensor) -> Tensor:
        """One encoder pass, and then all G prefixes of each document at once.

        The search does not come through here, so make your edits in its steps. It runs `encode`,
        and then `decode` on one new token at a time (T = 1), with a cache of the others.
        """
        return self.decode(self.encode(source, source_mask), prefixes)


# ---- Dropout and attention. Each is one call of torch's, but for a quicker path on a CPU. --------


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, p: float) -> Tensor:
    """softmax(Q Kᵀ / √d) V, with dropout p on the attention weights."""
    # torch has one kernel for all of this. Off CUDA, it is slow with dropout or in bfloat16.
    is_kernel_fast = queries.is_cuda or (p == 0 and queries.dtype != torch.bfloat16)
    if is_kernel_fast:
        return F.scaled_dot_product_attention(queries, keys, values, mask, p)
    d = queries.size(-1)
    scores = (queries * d**-0.5) @ keys.mT  # (N, H, queries, keys)
    scores += torch.where(mask, 0, -torch.inf).to(scores.dtype)  # softmax turns -inf into 0
    return dropout(scores.softmax(-1), p) @ values


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each number with chance p, and scale the others up so that the mean stays the same."""
    if p == 0 or not x.is_cpu:
        return F.dropout(x, p)
    # The rest is the same, but quicker: on a CPU, torch draws random numbers slowly.
    seed = int(torch.randint(2**62, ()))  # so that torch.manual_seed governs numpy's draws too
    # Each element needs 16 random bits, so one draw of 64 bits serves four elements.
    bits = np.random.SFC64(seed).random_raw(x.numel() // 4 + 1)
    draws = bits.view(np.uint16)[: x.numel()]
    is_kept = draws >= round(p * 2**16)
    zeros_and_ones = torch.from_numpy(is_kept.view(np.uint8)).view(x.shape)
    return (x * zeros_and_ones).div_(1 - p)
