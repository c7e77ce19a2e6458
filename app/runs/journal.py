"""A search writes down each batch as it ends, so that a stopped search can go on."""

import json
from pathlib import Path

from ...beam import Hypothesis
from ...support.atomic import writing
from ...support.summarizer import Pools


class Journal:
    """A file with a line for each batch. It has each document's best summary, as token ids.

    Batches are kept whole, so those that remain are the same as in a search that never stopped.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Pools:
        """A line that a kill or a full disk has torn is cut off, and its batch is searched anew."""
        pools: Pools = {}
        with writing(self.path.parent):
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab+") as file:
                file.seek(0)
                whole_bytes = 0
                for line in file.readlines():
                    batch = parse(line)
                    if batch is None:
                        break
                    pools |= batch
                    whole_bytes += len(line)
                file.truncate(whole_bytes)
        return pools

    def append(self, batch: Pools) -> None:
        best = [[row, pool[0].ids, pool[0].score] for row, pool in batch.items()]
        with writing(self.path.parent), self.path.open("a") as file:
            file.write(json.dumps(best) + "\n")


def parse(line: bytes) -> Pools | None:
    if not line.endswith(b"\n"):
        return None
    try:
        return {row: [Hypothesis(ids, score)] for row, ids, score in json.loads(line)}
    except (ValueError, TypeError):
        return None
