"""A fair race: each contestant has a process of its own, is warmed up, and takes its turn."""

import multiprocessing
import re
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from statistics import median

import torch

from rteafor.support.cpu import keep_freed_memory
from rteafor.support.messages import print_status

from .contestants import Ids, Job

JOBS: list[Job] = []  # in a contestant's process, its one job


@dataclass
class Entry:
    name: str
    load: Callable[[], Job]
    sizes: Sequence[int] = (0,)  # the batch sizes to try; the fastest is kept
    size: int = 0
    seconds: list[float] = field(default_factory=list)
    memory: float = 0  # the peak, in bytes
    result: Ids | None = None

    @property
    def median(self) -> float:
        return median(self.seconds)


def resident_peak() -> float:
    """This process's peak memory in bytes. Only Linux tells it this way."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else float("nan")


def load(entry: Entry) -> None:
    keep_freed_memory()  # so that all have the same allocator
    warnings.simplefilter("ignore")
    JOBS.append(entry.load())


def take_turn(size: int, device: str) -> tuple[float, float, Ids | None]:
    """The job's seconds, peak memory and result. Every job ends by reading from the device."""
    on_gpu = device.startswith("cuda")
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    start = time.perf_counter()
    try:
        result = JOBS[0](size)
    except torch.OutOfMemoryError:
        return inf, inf, None
    seconds = time.perf_counter() - start
    memory = torch.cuda.max_memory_allocated() if on_gpu else resident_peak()
    torch.cuda.empty_cache()  # the others share the card
    return seconds, memory, result


def race(entries: Sequence[Entry], device: str, rounds: int) -> None:
    """Fill in each entry's results."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in entries]
        for entry, worker in zip(entries, workers, strict=True):
            worker.submit(load, entry).result()
            trials = {n: worker.submit(take_turn, n, device).result()[0] for n in entry.sizes}
            entry.size = min(trials, key=trials.__getitem__)
            print_status(
                f"Warm-up, {entry.name}: " + ", ".join(f"{trials[n]:.1f} s at {n}" for n in trials)
            )
        for number in range(1, rounds + 1):
            for one, worker in zip(entries, workers, strict=True):
                seconds, memory, one.result = worker.submit(take_turn, one.size, device).result()
                one.seconds.append(seconds)
                one.memory = max(one.memory, memory)
            print_status(
                f"Round {number}: " + ", ".join(f"{entry.seconds[-1]:.1f} s" for entry in entries)
            )
