"""A long search writes down each batch, so that it can go on after a stop."""

import json
from contextlib import suppress
from pathlib import Path

from ..beam import Hypothesis
from .files import writing

Pools = dict[int, list[Hypothesis]]  # by the document's row number


def append_batch(path: Path, batch: Pools) -> None:
    best = [[row, pool[0].ids, pool[0].score] for row, pool in batch.items()]
    with writing(path.parent), path.open("a") as file:
        file.write(f"\n{json.dumps(best)}")  # on a new line, even if a kill has torn the last


def read_batches(path: Path) -> Pools:
    """Batches are kept whole, so those that remain are the same as if nothing had stopped."""
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    pools: Pools = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError):  # the batch of a torn line is searched again
            pools |= {row: [Hypothesis(ids, score)] for row, ids, score in json.loads(line)}
    return pools
