"""Talking to the user. Results go to standard output, and all else to standard error."""

import io
import os
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from functools import cache
from pathlib import Path
from typing import TextIO, cast

from tqdm import tqdm

from ..support.memory import keep_freed_memory
from ..support.messages import IN_COMMAND, UserError, cause, is_out_of_memory, one_line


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


def note(message: str) -> None:
    # On a terminal, step around a bar that is being drawn.
    with tqdm.external_write_mode(sys.stderr) if sys.stderr.isatty() else nullcontext():
        print(message, file=sys.stderr)


@contextmanager
def as_command() -> Iterator[None]:
    """The one place where an error becomes a message and an exit code. A notice is said once."""
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has every character
    before = IN_COMMAND.set(True)
    note_once = cache(note)
    log = cast(TextIO, Log(sys.stderr))
    try:
        with warnings.catch_warnings(action="always", category=UserWarning), redirect_stderr(log):
            warnings.showwarning = lambda message, *_: note_once(f"Note: {message}")
            yield
        sys.stdout.flush()
    except UserError as error:
        if isinstance(error.__cause__, OSError):
            # On a full disk, a library's clean-up fails as well, and would print its traceback.
            sys.unraisablehook = lambda _: None
        sys.exit(f"error: {error}")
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


def side_by_side(texts: dict[str, str]) -> str:
    """Texts to be compared, one below the other, each beside its label."""
    width = max(map(len, texts)) + 2
    indent = "\n" + " " * width
    rows = []
    for label, text in texts.items():
        lines = textwrap.wrap(one_line(text[:4000], 400), max(40, 100 - width))
        rows.append(f"{label}:".ljust(width) + indent.join(lines))
    return "\n".join(rows)
