"""--tensorboard: the log's figures, as TensorBoard's events."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter


class Board(SummaryWriter):
    """The events are made anew from the log at each start, so a resumed run has no point twice."""

    def __init__(self, run_folder: Path) -> None:
        shutil.rmtree(run_folder / "tensorboard", ignore_errors=True)
        super().__init__(run_folder / "tensorboard", flush_secs=30)
        for line in (run_folder / "log.jsonl").read_bytes().splitlines():
            self.add(json.loads(line))

    def add(self, line: Mapping[str, float | None]) -> None:
        for name, value in line.items():
            if name != "step" and value is not None:
                self.add_scalar(name, value, line["step"])
