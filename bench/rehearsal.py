"""The real command at bart-large's size, with random weights, before a long run is trusted to it.

    python -m bench.rehearsal

It trains with --hours on documents of many lengths, validates, is stopped, goes on and searches. It
needs no download, but 13 GB in the temporary folder. Without a GPU the model is tiny, which shows
only that this check works.
"""

import json
import random
import string
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import ByteLevelBPETokenizer, Tokenizer

import rteafor
from rteafor.beam import Search
from rteafor.model import Config, Transformer
from rteafor.support import sizing
from rteafor.support.flags import Parser
from rteafor.support.messages import as_command, print_status
from rteafor.support.settings import pick
from rteafor.support.tokenizer import BartTokenizer

from .workload import BART, shrunk

ROOT = Path(__file__).resolve().parents[1]
UPDATES = 150  # over an epoch, so that training goes on after a validation
STOP_AFTER = 5  # updates
HOURS = 1  # so that its trial is rehearsed. Even a slow disk leaves time for all the updates
RNG = random.Random(0)
WORDS = ["".join(RNG.choices(string.ascii_lowercase, k=6)) for _ in range(400)]  # a token each


def random_text(fewest: int, most: int) -> str:
    return " ".join(RNG.choices(WORDS, k=RNG.randint(fewest, most)))


def write_data(folder: Path, sizes: dict[str, int]) -> None:
    """Lengths vary on both sides, so that batches are padded, and some documents are cut."""
    folder.mkdir()
    for split, size in sizes.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for _ in range(size):
                row = {"document": random_text(80, 600), "summary": random_text(8, 60)}
                print(json.dumps(row), file=file)


def write_model(folder: Path, config: Config) -> None:
    bpe = ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    text = " ".join(2 * WORDS)
    bpe.train_from_iterator([text], 2000, special_tokens=special, show_progress=False)
    tokenizer = BartTokenizer(Tokenizer.from_str(bpe.to_str()))
    config = replace(config, vocab_size=max(config.vocab_size, tokenizer.size))
    rteafor.Summarizer(Transformer(config), tokenizer, Search()).save(folder)


def failure(what: str, output: Path) -> rteafor.UserError:
    """The command's own output is shown only then, since a random model writes gibberish."""
    return rteafor.UserError(f"The command {what}:\n{output.read_text(errors='replace')[-2000:]}")


def stop_in_training(command: list[str], log: Path, output: Path) -> None:
    with output.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        while not log.exists() or log.read_bytes().count(b"\n") < STOP_AFTER:
            if process.poll() is not None:
                raise failure("ended early", output)
            time.sleep(0.05)
        process.terminate()


def rehearse(device: str, folder: Path) -> str:
    is_gpu = device.startswith("cuda")
    write_model(folder / "model", BART if is_gpu else shrunk(BART))
    rows = 256 if is_gpu else 8  # two of the largest batches that the search can be given
    write_data(folder / "data", {"train": 8 * rows, "validation": rows, "test": rows})
    run = folder / "run"
    command = [sys.executable, str(ROOT / "rteafor.py"), "--preset", "xsum", "--device", device]
    command += ["--dataset", str(folder / "data"), "--model", str(folder / "model")]
    command += ["--steps", str(UPDATES), "--hours", str(HOURS), "--out", str(run)]
    if not is_gpu:
        command += ["--batch-size", "2"]

    output = folder / "output.txt"
    print_status(f"Rehearsing a run of {UPDATES} updates, with random weights.")
    stop_in_training(command, run / "log.jsonl", output)
    stopped_at = json.loads((run / "run.json").read_bytes()).get("saved_step")
    with output.open("w") as file:
        if subprocess.run(command, stdout=file, stderr=file).returncode:
            raise failure("failed to go on", output)

    record = json.loads((run / "run.json").read_bytes())
    log = [json.loads(line) for line in (run / "log.jsonl").read_bytes().splitlines()]
    validations = sum("validation_loss" in line for line in log)
    return (
        f"The command made {len(log)} updates and {validations} validations. It was stopped at "
        f"update {stopped_at}, went on, and searched {rows} documents in "
        f"{record['search_precision']}. That took {record['seconds']:.0f} seconds."
    )


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_settings(pick(["device"], rteafor.FLAGS))
    with as_command(), TemporaryDirectory() as folder:
        device = sizing.choose_device(parser.typed(argv).get("device"))
        print(rehearse(device, Path(folder)))


if __name__ == "__main__":
    main()
