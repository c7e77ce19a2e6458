"""The device, precision and batch sizes that suit a model, and whether the machine will do at all.

The sizes come from estimates of memory, which need nothing but the model's configuration.

Shapes: S source tokens, T target tokens, K beams, D the model's width, F its feed-forward width.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from ..beam import Search
from ..data import Pair, cost
from ..model import Config
from .devices import DTYPES, Machine, autocast
from .messages import IN_COMMAND, UserError, cause, named, notice
from .settings import AnyRecipe, Settings, choose, one_of

CPU_SEARCH_BYTES = 8e9  # what a search may take of a CPU's memory


def choose_machine(
    config: Config, search: Search, chosen: Settings, encoder_passes: int = 1
) -> Machine:
    """What was chosen, and for the rest what suits the device and fills it."""
    wanted = choose(Machine(), chosen)
    device = choose_device(wanted.device)
    precision, search_precision = choose_precisions(wanted.precision, device, config.family)
    max_tokens = max(1, tokens_that_fit(config, device, precision) // encoder_passes)
    decode_batch = documents_that_fit(config, device, search_precision, search)
    return Machine(
        device=device,
        precision=precision,
        max_tokens=wanted.max_tokens or max_tokens,
        decode_batch=wanted.decode_batch or decode_batch,
        compile=wanted.compile,
        search_precision=search_precision,
        is_device_named=wanted.device is not None,
    )


def choose_precisions(wanted: str, device: str, family: str) -> tuple[str, str]:
    """That of training, and that of the search."""
    wanted = one_of("precision", wanted, ["auto", *DTYPES])
    fast = fast_precisions(device, family)
    if wanted == "auto":
        # A search has no gradients that need bfloat16's range, and float16 rounds far less.
        return fast[0], "fp16" if "fp16" in fast else fast[0]
    if wanted not in fast:
        notice(f"{wanted} may be very slow or overflow here. {fast[0]} suits this better.")
    return wanted, wanted


def tokens_that_fit(config: Config, device: str, precision: str) -> int:
    """The size of a micro-batch."""
    if config.from_scratch:  # cutting up so small a model's updates would only slow them
        modest = 8192
    elif config.width < 1024:
        modest = 2048
    else:
        modest = 1024
    free = free_memory(device)
    if free is None:
        return modest
    fitting = token_budget(config, precision, free)
    # A Mac shares this memory with everything else, so there it can only lower the size.
    return min(modest, fitting) if device == "mps" else fitting


def documents_that_fit(config: Config, device: str, precision: str, search: Search) -> int:
    """The size of a batch in the search."""
    free = free_memory(device)
    room = CPU_SEARCH_BYTES if free is None else 0.8 * free
    documents = 128 if device.startswith("cuda") else 32
    while documents > 1 and search_bytes(config, precision, search, documents) > room:
        documents -= 1
    return documents


# ---- The estimates. ------------------------------------------------------------------------------


def weights(config: Config) -> int:
    """Near enough: the embedding, the positions and the layers' matrices."""
    D, F = config.width, config.ff_width
    tables = (config.vocab_size + 2 * config.max_positions) * D
    encoder = config.encoder_layers * (4 * D * D + 2 * D * F)
    decoder = config.decoder_layers * (8 * D * D + 2 * D * F)
    return tables + encoder + decoder


def forward_flops(config: Config, S: float, T: float, rows: int) -> float:
    """The products that `rows` summaries of one document need, without padding."""
    D, F = config.width, config.ff_width
    encoder = config.encoder_layers * (4 * D * D + 2 * D * F + 2 * S * D)
    keys_and_values = config.decoder_layers * 2 * D * D
    decoder = config.decoder_layers * (6 * D * D + 2 * D * F + (2 * S + T) * D)
    head = D * config.vocab_size
    return 2 * (S * (encoder + keys_and_values) + rows * T * (decoder + head))


def training_bytes(config: Config, precision: str, tokens: int) -> int:
    """An upper estimate of a GPU's memory in use, with micro-batches of so many tokens."""
    size = DTYPES[precision].itemsize
    per_weight = 16  # the weight, its gradient and Adam's two moments
    if precision != "fp32":
        per_weight += size  # and its copy in the lower precision
    layer = (16 * size + 16) * config.width + (2 * size + 1) * config.ff_width
    source = max(config.encoder_layers, config.decoder_layers) * layer
    view = config.decoder_layers * layer + 24 * config.vocab_size  # the loss keeps float32 copies
    per_token = max(source, view // 2)  # a target token has two views and counts as four
    return per_weight * weights(config) + per_token * tokens


def token_budget(config: Config, precision: str, free: float) -> int:
    """The micro-batch with which training fills nine tenths of the free bytes."""
    fixed = training_bytes(config, precision, tokens=0)
    per_token = training_bytes(config, precision, tokens=1) - fixed
    return max(1, int((0.9 * free - fixed) / per_token))


def search_bytes(config: Config, precision: str, search: Search, documents: int) -> int:
    """The weights, the cache and the logits, and what the encoder holds while it reads."""
    size = DTYPES[precision].itemsize
    S, K = search.max_source_len, search.beam_size
    position = config.decoder_layers * 2 * config.width  # its keys and values in all the layers
    cache = size * position * (S + K * search.max_len)
    logits = 16 * K * config.vocab_size
    encoder = size * S * (position + 8 * config.width + 2 * config.ff_width)
    return size * weights(config) + documents * (cache + logits) + min(documents, 32) * encoder


# ---- Which device there is, and what it computes well. -------------------------------------------

TORCH_INDEX = "https://download.pytorch.org/whl"
TESTED_TORCH = "2.13.0"  # it has builds for both CUDA 12.6 and 13, which later versions do not


def choose_device(name: str | torch.device | None) -> str:
    """The device that was named, or else the best that there is."""
    name = str(name) if name else None
    if name in (None, "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # torchrun numbers each machine's workers
    fault = None if name == "cpu" else idle_card()
    if fault and name:
        raise UserError(fault)
    if fault:
        notice(f"Using the CPU. {fault}")

    present = present_devices()
    device = name or present[0]
    if device not in present:
        remedy = f"Set {named('device')} to {' or '.join(present)}."
        raise UserError(f"There is no device {device} here. {remedy}")
    if device.startswith("cuda"):
        try_card(device)
    return device


def present_devices() -> list[str]:
    """The best comes first."""
    devices = []
    if torch.cuda.is_available():
        devices += [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        devices.append("mps")
    return [*devices, "cpu"]


def try_card(device: str) -> None:
    """A build of torch that lacks a card fails only when it first computes on it."""
    try:
        if IN_COMMAND.get():  # a script's current device is the script's own business
            torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        remedy = f"Set {named('device')} cpu, or install a build for the card. {how_to_install()}"
        raise UserError(f"torch cannot use {device} ({cause(error)}). {remedy}") from error


def fast_precisions(device: str, family: str) -> list[str]:
    """Those that the device computes in hardware and the model bears. The best to train is first.

    bfloat16 has float32's range, so it never overflows. PEGASUS does overflow in float16.
    """
    if device.startswith("cuda"):
        capability = torch.cuda.get_device_capability(device)
        has_bf16 = capability >= (8, 0)  # older cards claim to have it, but emulate it
        has_fp16 = capability >= (7, 0)
    else:
        has_bf16 = device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        has_fp16 = False
    precisions = []
    if has_bf16:
        precisions.append("bf16")
    if has_fp16 and family == "bart":
        precisions.append("fp16")
    return [*precisions, "fp32"]


def free_memory(device: str) -> float | None:
    """The bytes that a GPU has to spare. The CPU's are not counted."""
    if device == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    if not device.startswith("cuda"):
        return None
    free, _ = torch.cuda.mem_get_info(device)
    # torch keeps what earlier work has freed. The driver counts that as used, but it is ours.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + cached


def product_rate(machine: Machine, size: int, tries: int) -> float:
    """FLOP/s of the best of several matrix products."""
    x = torch.ones(size, size, device=machine.device, dtype=DTYPES[machine.precision])
    seconds = []
    for _ in range(tries):
        start = time.perf_counter()
        with autocast(machine):
            product = torch.nn.functional.linear(x, x, None)
        product[0, 0].item()  # reading the result waits for a GPU
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def describe(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads" if device == "cpu" else f"{name}, MPS"


# ---- An NVIDIA card that torch does not see. -----------------------------------------------------


def idle_card() -> str | None:
    """If this machine has such a card: why torch does not see it, and the remedy."""
    card = None if torch.cuda.is_available() else ask_driver("name")
    if card is None:
        return None
    driver = version_of("driver_version")
    if not driver:
        return "NVIDIA's driver is installed but reports no card. Restart, or reinstall the driver."
    found = f"This machine has an NVIDIA card ({card}, driver {int(driver)}), but"
    if driver < 525:
        return f"{found} that driver is too old for CUDA 12. Update it."
    cuda = torch.version.cuda
    if cuda is None:
        return f"{found} this build of torch has no CUDA. {how_to_install()}"
    if driver < 580 and not cuda.startswith("12."):
        return f"{found} torch is built for CUDA {cuda}, too new for it. {how_to_install()}"
    return f"{found} torch does not see it. Check CUDA_VISIBLE_DEVICES, and that nvidia-smi works."


def ask_driver(field: str) -> str | None:
    """What NVIDIA's driver says of the first card. None if there is no driver."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.partition("\n")[0].strip()


def version_of(field: str) -> float:
    found = re.match(r"\d+\.\d+", ask_driver(field) or "")
    return float(found[0]) if found else 0


def this_python() -> str:
    """As a shell takes it. Windows has no single quotes, and PowerShell runs no quoted path."""
    path = Path(sys.executable)
    if path.parent.is_relative_to(Path.cwd()) and path.parent != Path.cwd():
        path = path.relative_to(Path.cwd())  # such as .venv/bin/python, which has no spaces
    return f'"{path}"' if " " in str(path) else str(path)


def how_to_install() -> str:
    """CUDA 13 needs driver 580 and drops cards before the T4. CUDA 12.6 lacks the RTX 50."""
    is_new_driver = version_of("driver_version") >= 580
    capability = version_of("compute_cap")
    needs_cuda_13 = capability >= 10
    allows_cuda_13 = is_new_driver and capability >= 7.5
    build = "cu130" if needs_cuda_13 or allows_cuda_13 else "cu126"
    pip = f"{this_python()} -m pip"
    command = f"{pip} install torch=={TESTED_TORCH}+{build} --index-url {TORCH_INDEX}/{build}"
    if needs_cuda_13 and not is_new_driver:
        return f"Update the driver to 580, then run: {command}"
    return f"Run: {command}"


# ---- Before a run begins: whether the GPU's memory, the disk and the CPU's speed will do. --------

WORKSPACE = 0.5e9  # bytes of a GPU that go to its kernels
SHARE_OF_PEAK = 0.4  # of a CPU's best matrix product, that training reaches
CHARACTERS_PER_TOKEN = 4


def as_bart_base(config: Config) -> Config:
    config = replace(config, vocab_size=50265, width=768, heads=12, ff_width=3072)
    return replace(config, encoder_layers=6, decoder_layers=6)


def check_gpu_memory(name: str, config: Config, recipe: AnyRecipe, machine: Machine) -> None:
    """Refuse a GPU that cannot hold the model's training with one example at a time."""
    free = free_memory(machine.device)
    if free is None:
        return

    def needed(config: Config, tokens: int) -> float:
        return training_bytes(config, machine.precision, tokens) + WORKSPACE

    longest = cost(recipe.max_source_len, recipe.max_target_len)
    # Real examples may be shorter than the limits, so one that nearly fits is let through.
    if needed(config, longest * 3 // 4) > free:
        base = needed(as_bart_base(config), longest)
        remedy = "--device cpu"
        if base <= free:
            remedy = f"--model facebook/bart-base, which needs {base / 1e9:.1f} GB"
        raise UserError(
            f"Training {name} needs about {needed(config, longest) / 1e9:.1f} GB of GPU memory, "
            f"and {free / 1e9:.1f} GB are free. Free the card or use a larger one, or try {remedy}."
        )
    if needed(config, longest) > free:
        notice("The longest examples may not fit this GPU. If not, lower --max-source-len.")


def check_disk(folder: Path, config: Config) -> None:
    """A run holds its model and a checkpoint of thrice that size, and two while it writes one."""
    model_bytes = 4 * weights(config)
    needed = (1 + 2 * 3) * model_bytes
    held = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    room = shutil.disk_usage(existing).free + held
    if needed > room:
        raise UserError(
            f"This run needs {needed / 1e9:.3g} GB in {folder}, and the disk has "
            f"{room / 1e9:.3g} GB for it. Make room, or name another disk with --out."
        )


def check_cpu_time(
    config: Config, recipe: AnyRecipe, machine: Machine, pairs: Sequence[Pair]
) -> None:
    """Say how long a long run will take. Stop one that is on the CPU only because a GPU failed."""
    if machine.device != "cpu" or recipe.hours is not None:
        return
    flops = training_flops(config, recipe.for_rows(len(pairs)), pairs)
    if flops < 1e14:  # minutes, on any CPU
        return
    rate = product_rate(machine, size=1024, tries=5)
    hours = flops / (SHARE_OF_PEAK * rate) / 3600
    duration = f"{hours / 24:.0f} days" if hours >= 48 else f"{hours:.1f} hours"
    outlook = f"On this CPU, training will take roughly {duration}."
    if hours >= 24 and not machine.is_device_named and idle_card():
        raise UserError(f"{outlook} Mend the GPU as above, or type --device cpu to go on.")
    if hours >= 1:
        quicker = "--hours, --dataset demo or headlines, or --model facebook/bart-base"
        notice(f"{outlook} For a quicker run, try {quicker}.")


def training_flops(config: Config, recipe: AnyRecipe, pairs: Sequence[Pair]) -> float:
    def mean_tokens(texts: Sequence[str], limit: int) -> float:
        return fmean(min(len(text) / CHARACTERS_PER_TOKEN, limit) for text in texts)

    S = mean_tokens([document for document, _ in pairs], recipe.max_source_len)
    T = mean_tokens([summary for _, summary in pairs], recipe.max_target_len)
    rows = recipe.steps * min(recipe.batch_size, len(pairs))
    forward = rows * forward_flops(config, S, T, rows=2)
    return 3 * forward  # the backward pass takes twice as much as the forward one
