"""The device, its precision, and how much work fits in its memory."""

import ctypes
import os
import platform
from dataclasses import replace

import torch

from .console import UserError, cause, note
from .core import Config, Transformer
from .processes import WORLD_SIZE
from .settings import Settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def prepare() -> None:
    """Process-wide tuning. It must come before the first tensor is made."""
    # On Linux, torch then asks for huge pages, and large CPU tensors cost far fewer page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # cuDNN's attention builds a plan for each new shape, and nearly every batch has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)


def choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{i}" for i in range(count)]
    present = [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]
    if name == "cuda" or (gpus and not name):
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # torchrun numbers each machine's workers
    if name and name not in present:
        raise UserError(f"There is no device {name} here. Set --device to {' or '.join(present)}.")
    device = torch.device(name or present[0])
    if device.type == "cuda":
        try:
            torch.cuda.set_device(device)
            torch.ones(1, device=device).item()  # a build that lacks this card fails only here
        except RuntimeError as error:
            raise UserError(
                f"torch cannot use {device} ({cause(error)}). Install a build of torch that suits "
                "the card and its driver (CUDA 12.6 for a V100), or set --device cpu."
            ) from error
    return device


def native_precisions(device: torch.device) -> list[str]:
    """What the device computes in hardware, best first. Torch emulates the rest, slowly."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return ["bf16", "fp16", "fp32"]
        return ["fp16", "fp32"] if torch.cuda.get_device_capability(device) >= (7, 0) else ["fp32"]
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return ["bf16", "fp32"]
    return ["fp32"]


def choose_precision(name: str, device: torch.device, family: str) -> str:
    suitable = native_precisions(device)
    if family == "pegasus":  # its activations overflow in float16
        suitable = [precision for precision in suitable if precision != "fp16"]
    if name != "auto" and name not in suitable:
        note(f"Warning: {name} may be very slow or overflow here. {suitable[0]} suits this better.")
    return suitable[0] if name == "auto" else name


def bytes_per_token(config: Config, dtype: torch.dtype) -> int:
    """An upper estimate of the GPU memory that one token of a micro-batch's budget takes."""
    size = dtype.itemsize
    layer = (12 * size + 16) * config.width + (2 * size + 1) * config.ff_width
    source = max(config.encoder_layers, config.decoder_layers) * layer
    view = config.decoder_layers * layer + 24 * config.vocab_size  # the loss keeps float32 copies
    return max(source, view // 2)  # a target token has two views and counts as four


def token_budget(model: Transformer, dtype: torch.dtype, memory: int) -> int:
    """The largest micro-batch that a GPU with `memory` free bytes can train on."""
    per_weight = 16 + (2 if dtype != torch.float32 else 0)  # weight, gradient, two moments; a cast
    per_weight += 4 if WORLD_SIZE > 1 else 0  # the exchange buffers
    spare = 0.9 * memory - per_weight * sum(p.numel() for p in model.parameters())
    return max(1, int(spare / bytes_per_token(model.config, dtype)))


def documents_that_fit(config: Config, settings: Settings, memory: int) -> int:
    """How many documents to search at once: the cache is what takes the memory."""
    entries = settings.max_source_len + settings.beam_size * settings.max_len
    cache = config.decoder_layers * 2 * entries * config.width
    size = DTYPES[settings.precision].itemsize
    return max(1, memory // (size * cache + 16 * settings.beam_size * config.vocab_size))


def fit(settings: Settings, model: Transformer, device: torch.device) -> Settings:
    """Fill in the settings that depend on the machine."""
    precision = choose_precision(settings.precision, device, model.config.family)
    settings = replace(settings, device=str(device), precision=precision)
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        tokens = token_budget(model, DTYPES[precision], free)
        documents = min(128, documents_that_fit(model.config, settings, free // 2))
    else:
        tokens = 2048 if model.config.width < 1024 else 1024
        documents = min(32, documents_that_fit(model.config, settings, 4 * 2**30))
    return replace(
        settings,
        max_tokens=settings.max_tokens or max(1, tokens // settings.encoder_passes),
        decode_batch=settings.decode_batch or documents,
    )


def release_memory() -> None:
    """Hand the heap's free pages back to the system.

    Every batch has another shape, so the holes that one leaves in glibc's heap seldom suit the
    next, and a run on a CPU would grow by gigabytes.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def ready_for_search(model: Transformer, settings: Settings) -> None:
    """Move the model to the device and precision in force. It can no longer be trained."""
    model.to(torch.device(settings.device), DTYPES[settings.precision]).eval()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else f"{name}, MPS"
