"""Talking to the user. Results go to standard output; everything here goes to standard error."""

import re
import sys
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """A fault that the user can mend. Its message names the cause and the remedy."""


def note(message: str) -> None:
    write = tqdm.write if sys.stderr.isatty() else print  # tqdm's steps around a bar being drawn
    write(message, file=sys.stderr)


def progress(name: str, total: int, unit: str, done: int = 0) -> Any:
    """A bar with the time left. In a log file, it is a line every half minute."""
    in_log = {"bar_format": "{l_bar}{r_bar}\n", "mininterval": 30, "maxinterval": 60}
    style = {} if sys.stderr.isatty() else in_log
    return tqdm(desc=name, total=total, initial=done, unit=unit, smoothing=0.05, **style)


def one_line(text: str, width: int | None = None) -> str:
    """Text that is safe to print: no line breaks, and no control codes for a terminal to obey."""
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
    return text if width is None or len(text) <= width else text[: width - 3] + "..."


def cause(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return one_line(str(error) or type(error).__name__, 200).rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Only its words tell it on every device: the CPU and MPS raise a plain RuntimeError."""
    return isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "allocate memory", "not enough memory")
    )
