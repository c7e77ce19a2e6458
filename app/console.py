"""Talking to the user. Results go to standard output; everything here goes to standard error."""

import os
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm


class UserError(Exception):
    """A fault that the user can mend. Its message names the cause and the remedy."""


def silence(stream: TextIO) -> None:
    """Send what is left for a broken stream to nowhere, or Python would try again as it exits."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Log:
    """Standard error, for a run that must reach its save though its reader (say, tee) has gone."""

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=sys.stderr, flush=True)
        except OSError:
            silence(sys.stderr)


def note(message: str) -> None:
    # On a terminal, step around a bar that is being drawn.
    with tqdm.external_write_mode(sys.stderr) if sys.stderr.isatty() else nullcontext():
        Log().write(message + "\n")


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


@contextmanager
def explained() -> Iterator[None]:
    """Pass on the five files' objections to a setting, with `its_name` spelled as a flag."""

    def respelled(message: object) -> str:
        return re.sub(r"`(\w+)`", lambda name: spelled(name[1]), str(message))

    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = lambda message, *_: note(f"Warning: {respelled(message)}")
        try:
            yield
        except (ValueError, FloatingPointError) as error:
            if respelled(error) == str(error):
                raise
            raise UserError(respelled(error)) from error


def progress(name: str, total: int, unit: str, done: int = 0) -> Any:
    """A bar with the time left. In a log file, it is a line every half minute."""
    in_log = {"file": Log(), "bar_format": "{l_bar}{r_bar}\n", "mininterval": 30, "maxinterval": 60}
    style = {} if sys.stderr.isatty() else in_log
    return tqdm(desc=name, total=total, initial=done, unit=unit, smoothing=0.05, **style)


def one_line(text: str, width: int | None = None) -> str:
    """Text that is safe to print: no line breaks, and no control codes for a terminal to obey."""
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
    return text if width is None or len(text) <= width else text[: width - 3] + "..."


def aligned(rows: list[list[str]]) -> str:
    """A table, with its labels to the left and its figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])] for label, *cells in rows]
    return "\n".join("   ".join(line).rstrip() for line in lines)


def side_by_side(texts: dict[str, str]) -> str:
    """Texts to be compared, one below the other, each beside its label."""
    width = max(map(len, texts)) + 2
    indent, lines = "\n" + " " * width, (one_line(text, 400) for text in texts.values())
    wrapped = (indent.join(textwrap.wrap(line, max(40, 100 - width))) for line in lines)
    return "\n".join(f"{x + ':':<{width}}{text}" for x, text in zip(texts, wrapped, strict=True))


def cause(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return one_line(str(error) or type(error).__name__, 200).rstrip(".").replace("`", "")


def is_out_of_memory(error: BaseException) -> bool:
    """Only its words tell it on every device: the CPU and MPS raise a plain RuntimeError."""
    words = "out of memory|allocate memory|not enough memory|ALLOC_FAILED"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error)))
