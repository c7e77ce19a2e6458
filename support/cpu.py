"""What makes a CPU faster, and serves no other device."""

import ctypes
import os
import platform
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model import Config

HAS_AVX512 = bool(torch.cpu.get_capabilities().get("avx512_f"))
IS_AMD = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
# torch's usual library for float32, MKL, gets half of oneDNN's speed out of such a CPU.
MKL_IS_SLOW = IS_AMD and HAS_AVX512 and torch.backends.mkldnn.is_available()
MANY_ROWS = 256


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear through oneDNN, the second of the two math libraries that torch comes with."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# ---- The search. ---------------------------------------------------------------------------------


class PackedMatrix:
    """A linear layer's matrix, laid out once in the order that the CPU multiplies in.

    Otherwise that is done for every product, and takes longer than a product with a few beams.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    @cached_property
    def packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        # Without AVX-512, torch's usual product is the quicker one for the encoder's many rows.
        if x.shape[:-1].numel() >= MANY_ROWS and not HAS_AVX512:
            return F.linear(x, self.weight, bias)
        return onednn_linear(x, self.packed, bias)


def suits_onednn(precision: str, config: Config) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if precision == "bf16":
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return precision == "fp32" and config.width >= 512  # in a small model, the call costs more


def matrix_times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    if MKL_IS_SLOW and matrix.is_cpu and matrix.dtype == torch.float32:
        return onednn_linear(vector[None], matrix, None)[0]
    return matrix.mv(vector)


# ---- Memory that is new to a process is slow at first use, and each batch has another shape. -----

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back at once. This is for good, so only commands do."""
    if GLIBC:
        GLIBC.mallopt(-4, 0)  # M_MMAP_MAX: large blocks come from the heap too
        GLIBC.mallopt(-1, -1)  # M_TRIM_THRESHOLD: the heap never shrinks by itself
        # oneDNN and torch's wrapper of it each cache a plan for 1,024 shapes. Those small blocks
        # lie between the large free ones, which then fit no new batch, and so the heap grows.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def holds_too_much() -> bool:
    """Over 6 GB, or over a third of the machine's memory."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages > min(6e9 / os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_PHYS_PAGES") / 3)


def release_memory() -> None:
    if GLIBC and holds_too_much():
        GLIBC.malloc_trim(0)
