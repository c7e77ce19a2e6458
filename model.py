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

Shapes: B documents, G rows per document, S source tokens, T target tokens, D the model's width,
H heads of width d = D / H, V words in the vocabulary.
"""

from __future__ import annotations

import ctypes
import json
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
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
    from_scratch: bool = False  # it was made by `untrained`, and never pre-trained

    @classmethod
    def load(cls, folder: Path) -> Config:
        return cls(**_read_config(folder))


class Memory(NamedTuple):
    """What an attention layer reads: the keys and values of N sequences of L positions."""

    keys: Tensor  # (N, H, L, d)
    values: Tensor  # (N, H, L, d)
    # Where a query may look. Booleans: where true. Floats: added to the scores. None: it is causal,
    # so that each position sees only itself and those before it.
    mask: Tensor | None


def attend(queries: Tensor, memory: Memory, p: float) -> Tensor:
    """softmax(Q Kᵀ / √d) V, with dropout p on the attention weights."""
    if _fused_is_slow(queries, p):  # only on a CPU, which then gets the same thing written out
        return _attend_on_cpu(queries, memory, p)
    return F.scaled_dot_product_attention(queries, *memory, p, is_causal=memory.mask is None)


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

    def memorize(self, x: Tensor, mask: Tensor | None) -> Memory:
        return Memory(self.split_heads(self.key(x)), self.split_heads(self.value(x)), mask)

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        # A query does not depend on the other queries. So where G rows read one document, they are
        # laid end to end as one long row, and no key or value is copied. With B = 2 and G = 2:
        #
        #     x (B*G, T, D)          queries (B, G*T, D)         memory (B, ...)
        #     true view of A    \
        #     masked view of A  /    true A, then masked A  -->  document A
        #     true view of B    \
        #     masked view of B  /    true B, then masked B  -->  document B
        #
        # In self-attention every row has a memory of its own, so the reshape changes nothing.
        queries = self.query(x).reshape(len(memory.keys), -1, self.config.width)
        p = self.config.attention_dropout if self.training else 0
        y = attend(self.split_heads(queries), memory, p)
        return self.out(y.transpose(1, 2).reshape(x.shape))  # the heads are joined, the rows parted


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
        p = self.config.dropout if self.training else 0  # our `dropout` is a faster F.dropout
        if self.config.family == "bart":
            return norm(x + dropout(sublayer(x), p))
        return x + dropout(sublayer(norm(x)), p)

    def feed_forward(self, x: Tensor) -> Tensor:
        p = self.config.activation_dropout if self.training else 0
        return self.down(dropout(ACTIVATIONS[self.config.activation](self.up(x)), p))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        source: Memory | None = None,
        add_past: Callable[[Memory], Memory] | None = None,  # in search, adds the earlier steps
    ) -> Tensor:
        def attend_to_self(x: Tensor) -> Tensor:
            x = _cast_once(x)  # for speed only: read it as x
            memory = self.self_attention.memorize(x, mask)
            return self.self_attention(x, add_past(memory) if add_past else memory)

        x = self.residual(x, self.self_norm, attend_to_self)
        if source is not None:
            x = self.residual(x, self.cross_norm, partial(self.cross_attention, memory=source))
        return self.residual(x, self.ff_norm, self.feed_forward)


def sinusoids(length: int, width: int) -> Tensor:
    """PEGASUS's positions: sines in the first half of each row, cosines in the second."""
    angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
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
        self.layers: Any = nn.ModuleList(Layer(config, is_decoder) for _ in range(depth))
        self.norm = nn.LayerNorm(config.width)

    def enter(self, x: Tensor, first_position: int = 0) -> Tensor:
        """Before the first layer: add to each embedding the vector for its position."""
        row = first_position + (2 if self.is_bart else 0)
        x = x + self.positions[row : row + x.size(-2)]
        p = self.config.dropout if self.training else 0
        return dropout(self.norm(x) if self.is_bart else x, p)

    def leave(self, x: Tensor) -> Tensor:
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

    def encode(self, source: Tensor, source_mask: Tensor) -> list[Memory]:
        """Read documents (B, S) into the keys and values that each decoder layer will attend to."""
        x = self.encoder.enter(self.embed(source))  # (B, S, D)
        mask = _cast_once(source_mask[:, None, None].to(x.dtype).log())  # log 0 = -inf at padding
        for layer in self.encoder.layers:
            x = layer(x, mask)
        x = _cast_once(self.encoder.leave(x))
        return [layer.cross_attention.memorize(x, mask) for layer in self.decoder.layers]

    def decode(self, sources: list[Memory], prefixes: Tensor) -> Tensor:
        """Logits (B, G, T, V) for the token after each position of prefixes (B, G, T)."""
        B, G, T = prefixes.shape
        x = self.decoder.enter(self.embed(prefixes.flatten(0, 1)))  # (B*G, T, D)
        for layer, memory in zip(self.decoder.layers, sources, strict=True):
            x = layer(x, mask=None, source=memory)  # a mask of None means causal
        return self.head(self.decoder.leave(x)).unflatten(0, (B, G))

    def forward(self, source: Tensor, source_mask: Tensor, prefixes: Tensor) -> Tensor:
        """Training: one encoder pass, and all G prefixes of each document at once."""
        return self.decode(self.encode(source, source_mask), prefixes)

    # ---- A first reading can stop here. ----------------------------------------------------------
    # `start` and `step` compute what `encode` and `decode` do, but one token at a time.

    def start(self, source: Tensor, source_mask: Tensor, rows: int, max_len: int) -> Cache:
        """Search: read the documents, and make room for `rows` summaries of each."""
        cache = Cache(self.config, self.head.weight.dtype, source_mask, rows, max_len)
        lengths = source_mask.sum(1).tolist()
        size = 4 if source.is_cpu else 32  # a few documents at a time need less padding and memory
        for first in range(0, len(source), size):
            few = slice(first, first + size)
            S = max(lengths[few])
            for i, memory in enumerate(self.encode(source[few, :S], source_mask[few, :S])):
                cache.source[few, i, :, :, :S] = torch.stack([memory.keys, memory.values], dim=1)
        return cache

    def step(self, tokens: Tensor, cache: Cache) -> Tensor:
        """Search: logits (B, G, V) for the token after each row's newest one (B, G).

        A document's G new tokens pass through the layers as if they were one sequence, and the
        mask from Cache, below, keeps each to its own history.
        """
        x = self.decoder.enter(self.embed(tokens[..., None]), cache.steps).squeeze(2)  # (B, G, D)
        mask = cache.advance()
        for i, layer in enumerate(self.decoder.layers):
            x = layer(x, mask, cache.read_source(i), partial(cache.add_past, i))
        return self.head(self.decoder.leave(x))

    def pack(self) -> Transformer:
        """Search: lay the matrices out once, as a CPU would for every product in bfloat16.

        Only a copy should be packed, since later changes to its weights have no effect.
        """
        onednn, weight = torch.ops.mkldnn, self.head.weight
        applies = weight.is_cpu and weight.dtype == torch.bfloat16
        if applies and torch.backends.mkldnn.is_available() and onednn._is_mkldnn_bf16_supported():
            layer: Any
            for layer in filter(lambda part: type(part) is nn.Linear, self.modules()):
                packed = onednn._reorder_linear_weight(layer.weight)
                layer.forward = partial(_packed_linear, packed, layer.bias)
        return self

    def lengthen(self, positions: int) -> None:
        """Make room for longer texts. Only sinusoids, which are not learned, can be continued."""
        self.config.max_positions = max(self.config.max_positions, positions)
        for stack in self.encoder, self.decoder:
            stack.positions.data = sinusoids(self.config.max_positions, self.config.width)

    def is_finite(self) -> bool:
        return all(weights.sum().isfinite() for weights in self.state_dict().values())

    def save(self, folder: Path) -> None:
        config = {"format_version": FORMAT_VERSION, **asdict(self.config)}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        save_file(self.state_dict(), folder / "model.safetensors")

    @classmethod
    def load(cls, folder: Path) -> Transformer:
        with torch.device("meta"):  # no memory, and no time spent on random weights
            model = cls(Config.load(folder))
        model.load_state_dict(read_weights(folder / "model.safetensors"), assign=True)
        return model.eval()


class Cache:
    """The keys and values that a search has computed so far.

    Beams swap histories at every step, and copying their keys and values to match is slow. So
    nothing is moved: a document's G rows append to one shared list, G entries a step, and the
    small mask `visible` says which entries are each row's own ancestors. Here two rows wrote
    "Rain" and "Snow". Both then continued "Rain", so no row sees "Snow" any more:

        the shared list     <s>  <s> | Rain  Snow | fell  closed
        row 0                1    0  |  1     0   |  1     0          <s> Rain fell
        row 1                1    0  |  1     0   |  0     1          <s> Rain closed
    """

    def __init__(
        self, config: Config, dtype: torch.dtype, source_mask: Tensor, rows: int, max_len: int
    ) -> None:
        B, S = source_mask.shape
        H, d, layers = config.heads, config.width // config.heads, config.decoder_layers
        self.rows, self.steps = rows, 0
        self.source_mask = source_mask.clone()
        # Both are indexed as (B, layers, keys or values, ...), but stored a layer at a time.
        self.source = source_mask.new_zeros(layers, 2, B, H, S, d, dtype=dtype).movedim(2, 0)
        self.past = self.source.new_empty(layers, 2, B, H, max_len * rows, d).movedim(2, 0)
        self.visible = source_mask.new_empty(B, rows, 0)  # (B, G, steps * G)

    def read_source(self, layer: int) -> Memory:
        keys, values = self.source[:, layer].unbind(1)
        return Memory(keys, values, self.source_mask[:, None, None])

    def advance(self) -> Tensor:
        """Begin a step, in which each row sees its ancestors and itself. Returns that mask."""
        itself = torch.eye(self.rows, dtype=torch.bool, device=self.visible.device)
        self.visible = torch.cat([self.visible, itself.expand(len(self.visible), -1, -1)], dim=-1)
        self.steps += 1
        return self.visible[:, None]

    def add_past(self, layer: int, new: Memory) -> Memory:
        """Store one layer's keys and values of this step, and return those of all steps."""
        keys, values = self.past[:, layer, :, :, : self.steps * self.rows].unbind(1)
        keys[:, :, -self.rows :] = new.keys
        values[:, :, -self.rows :] = new.values
        return Memory(keys, values, new.mask)

    def follow(self, parents: Tensor) -> None:
        """Row g of document b now continues what was row parents[b, g]."""
        self.visible = self.visible.take_along_dim(parents[..., None], dim=1)

    def keep(self, wanted: list[bool]) -> Tensor:
        """Forget the other documents. Returns the old slot of each one that is left.

        Those at the back move into the freed slots, so that the rest need not be copied.
        """
        B = sum(wanted)
        freed = [slot for slot in range(B) if not wanted[slot]]
        moving = [slot for slot in range(B, len(wanted)) if wanted[slot]]

        def compact(x: Tensor) -> Tensor:
            for new, old in zip(freed, moving, strict=True):
                x[new] = x[old]
            return x[:B]

        compact(self.past[..., : self.steps * self.rows, :])  # in place; the rest is unwritten
        self.past = self.past[:B]
        self.visible = compact(self.visible)
        self.source, self.source_mask = compact(self.source), compact(self.source_mask)
        return compact(torch.arange(len(wanted), device=self.past.device))


# ---- Files. --------------------------------------------------------------------------------------

FORMAT_VERSION = 1  # of a saved model's folder
SCRATCH = ".rteafor-partial-"  # how the name of a scratch folder begins


def _read_config(folder: Path) -> dict[str, Any]:
    settings = json.loads((folder / "config.json").read_bytes())
    if settings.pop("format_version") > FORMAT_VERSION:
        raise ValueError("it was saved by a newer release. Upgrade R-TeaFor")
    return settings


def read_weights(file: Path) -> dict[str, Tensor]:
    """They are read, not mapped, because Windows cannot replace a file that is mapped."""
    return load_file(file, backend="pread")


def contents(folder: Path) -> set[str]:
    """The names in a folder, but for the scratch that a killed process may have left."""
    return {file.name for file in folder.glob("*") if not file.name.startswith(SCRATCH)}


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder. Only once all its files are written do they enter `folder`."""
    stage = folder / f"{SCRATCH}{uuid4().hex[:8]}"
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        stage.mkdir(parents=True)
        yield stage
        # A model's folder counts as one once it has its config.json, so that comes last.
        files = sorted(stage.iterdir(), key=lambda file: (file.name == "config.json", file))
        for file in files:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
            with suppress(OSError):  # safetensors makes its files private; some disks refuse
                file.chmod(stage.stat().st_mode & 0o666)
        for file in files:
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        with suppress(OSError):  # a folder that was made for nothing goes again
            for path in new:
                path.rmdir()


# ---- Where the model runs. -----------------------------------------------------------------------

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Unless one is named: CUDA, else MPS, else the CPU."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    present = [f"cuda:{number}" for number in gpus]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = "cuda:0" if str(name) == "cuda" else str(name or present[0])
    if name not in present:
        raise ValueError(f"There is no device {name} here. Set `device` to {' or '.join(present)}.")
    if name.startswith("cuda"):  # cuDNN's attention plans anew for each shape, and ours vary
        torch.backends.cuda.enable_cudnn_sdp(False)
    if name == "cpu":
        _keep_freed_memory()
    return torch.device(name)


def choose_precision(name: str, device: torch.device, family: str) -> str:
    """The best that the device computes in hardware, if `name` is "auto". The rest is emulated."""
    if name not in ("auto", *DTYPES):
        raise ValueError(f"`precision` is {name!r}. Choose from auto, {', '.join(DTYPES)}.")
    if name != "auto":
        return name
    if device.type != "cuda":
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        return "bf16" if native else "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    has_fp16 = torch.cuda.get_device_capability(device) >= (7, 0)
    return "fp16" if has_fp16 and family == "bart" else "fp32"  # PEGASUS overflows in float16


# Memory that is new to a process is slow at first use, and glibc hands large blocks back as soon
# as they are freed. So we tell it to keep them, and hand them back ourselves when they pile up.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_released_at = 0.0


def _keep_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.mallopt(-4, 0)  # M_MMAP_MAX: large blocks come from the heap too
        _GLIBC.mallopt(-1, -1)  # M_TRIM_THRESHOLD: the heap never shrinks by itself


def _holds_too_much() -> bool:
    """Over 6 GB, or over a third of the machine's memory."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages > min(6e9 / os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_PHYS_PAGES") / 3)


def release_memory(device: torch.device) -> None:
    """Each batch has another shape, so without this the memory in use grows by gigabytes."""
    global _released_at
    if time.monotonic() - _released_at < 5:
        return
    if _GLIBC and _holds_too_much():
        _GLIBC.malloc_trim(0)
    if device.type == "mps":  # its buffers, and the graph that it keeps for each shape
        torch.mps.empty_cache()
        if hasattr(torch.mps, "clear_graph_cache"):
            torch.mps.clear_graph_cache()
    _released_at = time.monotonic()


# ---- Speed. These compute what torch would. ------------------------------------------------------


def _cast_once(x: Tensor) -> Tensor:
    """In mixed precision each product casts its input. This does it for all that will read x."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def dropout(x: Tensor, p: float) -> Tensor:
    """F.dropout, except that a CPU cuts its mask from raw random bits, which is much faster."""
    if p == 0 or not x.is_cpu:
        return F.dropout(x, p)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))  # so torch's seed governs it
    draws = generator.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]  # 16 bits each
    kept = torch.from_numpy((draws >= round(p * 2**16)).view(np.uint8)).view(x.shape)
    return (x * kept).div_(1 - p)


def _fused_is_slow(queries: Tensor, p: float) -> bool:
    """A CPU has no fused attention with dropout, and only a slow one for bfloat16."""
    return queries.is_cpu and (p > 0 or queries.dtype == torch.bfloat16)


def _attend_on_cpu(queries: Tensor, memory: Memory, p: float) -> Tensor:
    keys, values, mask = memory
    scores = (queries * queries.size(-1) ** -0.5) @ keys.mT  # (N, H, queries, L)
    if mask is None:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    scores += mask if mask.is_floating_point() else mask.log()
    return dropout(scores.softmax(-1), p) @ values


def _packed_linear(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
