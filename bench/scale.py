"""Time and memory to the first update, on generated files of CNN/DailyMail's size.

python -m bench.scale
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from app.files import demo

# The user's own command, up to the end of its first update.
FIRST_UPDATE = """
import sys
from app import cli
from app.runs import folder
from bench.contest import resident_peak
def stop(*_):
    print(resident_peak())
    sys.exit()
folder.Run.append_log = stop
cli.main()
"""


def records(count: int) -> Iterator[dict[str, str]]:
    """About 4 kB a row. Each has curly quotes, as real articles do, so none is plain ASCII."""
    rng, stories = random.Random(0), demo.corpus()["train"]
    for number in range(count):
        chosen = rng.sample(stories, rng.randint(4, 38))
        article = f"“Story {number}.” " + " ".join(row.document.decode() for row in chosen)
        highlights = "\n".join(row.summary.decode() for row in chosen[:4])
        yield {"id": str(number), "article": article, "highlights": highlights}


def write(path: Path, count: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in records(count))
        else:
            table = csv.DictWriter(file, ["id", "article", "highlights"])
            table.writeheader()
            table.writerows(records(count))


def measure(scratch: Path, suffix: str, count: int) -> tuple[int, float, float]:
    """The file's bytes, and the seconds and peak bytes that the first update takes to reach."""
    path = scratch / f"pairs.{suffix}"
    write(path, count)
    flags = (
        f"--dataset={path}",
        f"--model={scratch / 'model'}",
        f"--out={scratch / f'{suffix}{count}'}",
    )
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", FIRST_UPDATE, *flags], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return path.stat().st_size, time.perf_counter() - start, float(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs=2, default=[30_000, 300_000])
    counts = parser.parse_args().rows
    print("| File | Rows | GB | Seconds | Peak GB | Memory added per byte added |")
    print("|---|---|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        # A tiny model, so that the data is what is measured.
        demo.untrained(demo.corpus()["train"], seed=0).save(Path(scratch, "model"))
        for suffix in "jsonl", "csv":
            small, large = (measure(Path(scratch), suffix, count) for count in counts)
            added = f"{(large[2] - small[2]) / (large[0] - small[0]):.2f}"
            for count, (size, seconds, peak), last in (
                (counts[0], small, ""),
                (counts[1], large, added),
            ):
                cells = f"{count:,} | {size / 1e9:.2f} | {seconds:.1f} | {peak / 1e9:.2f} | {last}"
                print(f"| .{suffix} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
