"""--tensorboard: the log's figures again, through torch's own writer."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .folder import Run


@contextmanager
def mirrored(run: Run) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that takes a line of the log. Without the flag it does nothing.

    The events are made anew from the log at each start, so a resumed run has no doubled points.
    """
    if not run.settings["tensorboard"]:
        yield lambda line: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def write(line: dict[str, Any]) -> None:
        for name, value in line.items():
            if name != "step" and value is not None:
                writer.add_scalar(name, value, line["step"])

    shutil.rmtree(run.folder / "tensorboard", ignore_errors=True)
    with SummaryWriter(run.folder / "tensorboard", flush_secs=30) as writer:
        for line in run.read_log():
            write(line)
        yield write
