"""Each way of calling us, on a small and a large input, against a plain script with Transformers.

    python -m bench.calls                  every row
    python -m bench.calls warm score       some of them

All run on the CPU, with the same allocator. Apart from `warm`, a row times whole processes.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

import rteafor
from rteafor.support.cpu import keep_freed_memory
from rteafor.support.files import locate
from rteafor.support.flags import Parser
from rteafor.support.messages import UserError, as_command, suppress_notices
from rteafor.support.sizing import describe

from . import peer
from .workload import test_pairs

ROOT = Path(__file__).resolve().parents[1]
LARGE, BASE = "facebook/bart-large-cnn", "facebook/bart-base"
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(10**11)}  # our command's own
FIRST = 300  # the rows before this one are those that we profile with
Job = Callable[[], object]
Race = tuple[str, list[Job], int]  # its name, our job and perhaps the peer's, and its rounds


def process(script: str, *words: object, until: str = "") -> None:
    """Run one of our scripts to its end, or until it prints something."""
    command = [sys.executable, str(ROOT / script), *map(str, words)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | ALLOCATOR, text=True, **pipes) as child:  # type: ignore[call-overload]
        line = ""
        for line in child.stderr:
            if until and until in line:
                child.kill()
                return
    if child.returncode:
        raise UserError(f"{script} failed: {line}")


ours = partial(process, "rteafor.py")
theirs = partial(process, "bench/peer.py")


def write_pairs(name: str, pairs: list[tuple[str, str]]) -> str:
    with Path(name).open("w", encoding="utf-8") as file:
        for document, summary in pairs:
            print(json.dumps({"document": document, "summary": summary}), file=file)
    return name


def warm() -> Iterator[Race]:
    summarizer = rteafor.load(LARGE)
    generate = partial(peer.generate, *peer.load(LARGE))
    articles = [document for document, _ in test_pairs("cnndm")[FIRST : FIRST + 3]]
    paragraphs = [" ".join(article.split()[:60]) for article in articles]

    def our_calls(texts: list[str]) -> None:
        for text in texts:
            summarizer.summarize([text], min_len=0, max_len=20, device="cpu")

    def their_calls(texts: list[str]) -> None:
        for text in texts:
            generate([text], 1024, min_length=0, max_length=20)

    for kind, texts in {"paragraph": paragraphs, "article": articles}.items():
        name = f"`summarize([{kind}])`, warm, at most 20 tokens, three calls"
        our_calls(texts[:1])
        their_calls(texts[:1])
        yield name, [partial(our_calls, texts), partial(their_calls, texts)], 3


def article() -> Iterator[Race]:
    model = locate(LARGE)
    file = write_pairs("one.jsonl", test_pairs("cnndm")[FIRST : FIRST + 1])
    our_job = partial(ours, "summarize", "--model", model, "--device=cpu", file)
    yield "`summarize`, one article", [our_job, partial(theirs, "summarize", model, file)], 3


def articles() -> Iterator[Race]:
    model = locate(LARGE)
    file = write_pairs("many.jsonl", test_pairs("xsum")[FIRST : FIRST + 96])
    our_job = partial(ours, "summarize", "--model", model, "--device=cpu", "--preset=xsum", file)
    their_job = partial(theirs, "summarize", model, file, 5, 512, 64)
    yield "`summarize --preset xsum`, 96 articles", [our_job, their_job], 1


def score() -> Iterator[Race]:
    """The predictions are the articles' first words."""
    pairs = test_pairs("cnndm")
    for count, rounds in (100, 3), (10_000, 1):
        rows = [(pairs[n % len(pairs)], n // len(pairs)) for n in range(count)]
        predictions = [" ".join(document.split()[n : n + 55]) for (document, _), n in rows]
        references = [" ".join(summary.split()) for (_, summary), _ in rows]
        Path("p.txt").write_text("\n".join(predictions), encoding="utf-8")
        Path("r.txt").write_text("\n".join(references), encoding="utf-8")
        jobs: list[Job] = [partial(who, "score", "p.txt", "r.txt") for who in (ours, theirs)]
        yield f"`score`, {count:,} rows", jobs, rounds


def convert() -> Iterator[Race]:
    def afresh(*words: object) -> None:
        process(*map(str, words), "converted")
        shutil.rmtree("converted")

    for name in BASE, LARGE:
        our_job = partial(afresh, "convert_weights.py", locate(name))
        their_job = partial(afresh, "bench/peer.py", "convert", locate(name))
        yield f"`convert_weights.py`, {name.partition('/')[2]}", [our_job, their_job], 3


def explain() -> Iterator[Race]:
    document, summary = test_pairs("xsum")[FIRST]
    for kind, words in {"a paragraph": 60, "an article": None}.items():
        Path("story.txt").write_text(" ".join(document.split()[:words]), encoding="utf-8")
        flags = "--model", locate(BASE), "--summary", summary, "--device=cpu"
        yield f"`explain`, bart-base, {kind}", [partial(ours, "explain", "story.txt", *flags)], 1


def start() -> Iterator[Race]:
    pairs = test_pairs("xsum")
    for count in 2_000, 200_000:
        rows = (pairs[n % len(pairs)] for n in range(count))
        numbered = [(f"{n}. {text}", f"{n}. {summary}") for n, (text, summary) in enumerate(rows)]
        flags = "--dataset", write_pairs("pairs.jsonl", numbered), "--model", locate(BASE)
        job = partial(ours, *flags, "--preset=xsum", "--device=cpu", until="training:")
        yield f"the start of a run of bart-base, on one file of {count:,} rows", [job], 1


GROUPS = {job.__name__: job for job in (warm, article, articles, score, convert, explain, start)}


def seconds(job: Job) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def run(name: str, jobs: list[Job], rounds: int) -> None:
    """The contestants take turns, and each one's median counts."""
    turns = [[seconds(job) for job in jobs] for _ in range(rounds)]
    our_time, *their_times = map(median, zip(*turns, strict=True))
    cells = [f"{x:.1f} | {x / our_time:.2f}" for x in their_times] or [" | "]
    print(f"| {name} | {our_time:.1f} | {cells[0]} |", flush=True)


@as_command()
def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    groups = parser.typed(None)["groups"] or list(GROUPS)
    if unknown := set(groups) - GROUPS.keys():
        raise UserError(f"There is no row {min(unknown)}. Choose from {', '.join(GROUPS)}.")
    keep_freed_memory()
    print(f"{describe('cpu')}, torch {torch.__version__}\n")
    print("| Call | Our seconds | The peer's | Ratio |\n|---|---|---|---|")
    if data := os.environ.get("RTEAFOR_DATA"):
        os.environ["RTEAFOR_DATA"] = str(Path(data).resolve())
    with TemporaryDirectory() as folder, chdir(folder), suppress_notices():
        for group in groups:
            for race in GROUPS[group]():
                run(*race)


if __name__ == "__main__":
    main()
