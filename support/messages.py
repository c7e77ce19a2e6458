"""How the program speaks to its user. Results go to standard output, and all else to stderr."""

import io
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TextIO, cast
from warnings import catch_warnings, warn

from tqdm import tqdm

IN_COMMAND = ContextVar("in_command", default=False)  # as against a script or a notebook
BUGS = NameError, AttributeError, ImportError, AssertionError  # these are never a file's fault


class UserError(ValueError):
    """A fault that the user can mend. Its message names the cause and the remedy."""

    exit_code = 1


def notice(message: str) -> None:
    """A fact that the user should know. A script gets it as a warning."""
    warn(message, stacklevel=3)


def print_status(message: str) -> None:
    """Progress, which only a command reports."""
    # On a terminal, step around a bar that is being drawn.
    with tqdm.external_write_mode(sys.stderr) if sys.stderr.isatty() else nullcontext():
        print(message, file=sys.stderr)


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
    return one_line(str(error).rstrip(". \n") or type(error).__name__, 160)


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


def side_by_side(texts: dict[str, str]) -> str:
    """Texts to be compared, one below the other, each beside its label."""
    width = max(map(len, texts)) + 2
    indent = "\n" + " " * width
    rows = []
    for label, text in texts.items():
        lines = textwrap.wrap(one_line(text[:4000], 400), max(40, 100 - width))
        rows.append(f"{label}:".ljust(width) + indent.join(lines))
    return "\n".join(rows)


# ---- A command's errors and exit codes. ----------------------------------------------------------


def silence(stream: TextIO) -> None:
    """Send what is left for a broken stream to nowhere, or Python would try again as it exits."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Log:
    """Standard error that survives the loss of its reader, such as tee, so that a run can save."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=self.stream, flush=True)
        except OSError:
            silence(self.stream)


@contextmanager
def as_command() -> Iterator[None]:
    """The one place where an error becomes a message and an exit code. A notice is said once."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has every character
    before = IN_COMMAND.set(True)
    print_once = cache(print_status)
    log = cast(TextIO, Log(sys.stderr))
    try:
        with warnings.catch_warnings(action="always", category=UserWarning), redirect_stderr(log):
            warnings.showwarning = lambda message, *_: print_once(f"Note: {message}")
            yield
        sys.stdout.flush()
    except UserError as error:
        if isinstance(error.__cause__, OSError):
            # On a full disk, a library's clean-up fails as well, and would print its traceback.
            sys.unraisablehook = lambda _: None
        log.write(f"error: {error}\n")
        sys.exit(error.exit_code)
    except ModuleNotFoundError as error:
        if error.name != "rteafor.extras":
            raise
        sys.exit("error: This needs the folder extras/ of R-TeaFor. Copy it beside support/.")
    except KeyboardInterrupt:
        log.write("Stopped. The same command goes on from whatever was saved.\n")
        sys.exit(130)
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:
            silence(sys.stdout)
        if isinstance(error, BrokenPipeError):  # the reader, such as head, has seen enough
            sys.exit(141)
        sys.exit(f"error: {cause(error)}. Check the path, its permissions and the disk's space.")
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            sys.exit(
                "error: Out of memory. Lower --max-tokens if it was training, or --decode-batch if "
                "it was decoding: the run will continue from its last save. If one example is "
                "already too much, lower --max-source-len or choose a smaller --model."
            )
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            sys.exit(f"error: torch.compile failed ({cause(error)}). Leave out --compile.")
        raise
    finally:
        IN_COMMAND.reset(before)
