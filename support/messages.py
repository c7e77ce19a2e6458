"""How the program speaks to its user: one kind of error, notices, and progress bars."""

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from warnings import catch_warnings, warn

from tqdm import tqdm

IN_COMMAND = ContextVar("in_command", default=False)  # as against a script or a notebook
BUGS = NameError, AttributeError, ImportError, AssertionError  # these are never a file's fault


class UserError(ValueError):
    """A fault that the user can mend. Its message names the cause and the remedy."""


def notice(message: str) -> None:
    """A fact that the user should know. A script gets it as a warning."""
    warn(message, stacklevel=3)


def suppress_notices() -> AbstractContextManager[object]:
    """For work that is done in passing, whose notices would only confuse."""
    return catch_warnings(action="ignore")


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def named(setting: str) -> str:
    """A setting as this user types it: a flag, or a keyword."""
    return flag(setting) if IN_COMMAND.get() else f"`{setting}`"


def one_line(text: str, width: int | None = None) -> str:
    """Text that is safe to print: no line breaks, and no control codes for a terminal to obey."""
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
    return text if width is None or len(text) <= width else text[: width - 3] + "..."


def aligned(rows: list[list[str]]) -> str:
    """A table, with its labels to the left and its figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *figures in rows:
        cells = [label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        lines.append("   ".join(cells).rstrip())
    return "\n".join(lines)


def cause(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return one_line(str(error) or type(error).__name__, 160).rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU and MPS raise a plain RuntimeError, so we go by the error's words."""
    words = "out of memory|allocate memory|not enough memory|ALLOC_FAILED"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error)))


@contextmanager
def reading(what: object, remedy: str = "Restore it from a copy") -> Iterator[None]:
    """The one rule for a damaged file: whatever goes wrong while it is read and checked."""
    try:
        yield
    except Exception as error:  # the tokenizers library raises nothing more specific
        if isinstance(error, (UserError, PermissionError, *BUGS)) or is_out_of_memory(error):
            raise
        detail = f"it has no {error}" if type(error) is KeyError else cause(error)
        raise UserError(f"{what} is missing, truncated or damaged ({detail}). {remedy}.") from error


def progress_bar(name: str, total: int, show: bool = True, **style: object) -> tqdm:
    """A bar with the time left. In a command's log file, it is a line every half minute."""
    if IN_COMMAND.get() and not sys.stderr.isatty():
        style |= {"bar_format": "{l_bar}{r_bar}\n", "mininterval": 30, "maxinterval": 60}
    return tqdm(desc=name, total=total, disable=not show, smoothing=0.05, **style)
