"""Which device there is, what it computes well, and what to do if torch cannot use it."""

import os
import platform
import re
import shlex
import subprocess
import sys
import time

import torch

from .messages import IN_COMMAND, UserError, cause, named, notice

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


def product_rate(device: str, dtype: torch.dtype, size: int, tries: int) -> float:
    """FLOP/s of the best of several matrix products."""
    x = torch.ones(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(tries):
        start = time.perf_counter()
        (x @ x.T)[0, 0].item()  # reading the result waits for a GPU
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


def how_to_install() -> str:
    """CUDA 13 needs driver 580 and drops cards before the T4. CUDA 12.6 lacks the RTX 50."""
    is_new_driver = version_of("driver_version") >= 580
    capability = version_of("compute_cap")
    needs_cuda_13 = capability >= 10
    allows_cuda_13 = is_new_driver and capability >= 7.5
    build = "cu130" if needs_cuda_13 or allows_cuda_13 else "cu126"
    pip = f"{shlex.quote(sys.executable)} -m pip"
    command = f"{pip} install torch=={TESTED_TORCH}+{build} --index-url {TORCH_INDEX}/{build}"
    if needs_cuda_13 and not is_new_driver:
        return f"Update the driver to 580, then run: {command}"
    return f"Run: {command}"
