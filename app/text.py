"""Text files, as lines or whole. They are opened with --encoding, and nothing is guessed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import IO

from .console import UserError

MAX_CHARACTERS = 20_000_000  # in a document, or in a line of a file. War and Peace has 3 million


def too_long(where: str) -> UserError:
    return UserError(f"{where} is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")


@contextmanager
def opened(path: Path, encoding: str, newline: str | None = "\n") -> Iterator[IO[str]]:
    """The file, or standard input for "-". By default only a line feed ends a line."""
    try:
        source = sys.stdin.fileno() if str(path) == "-" else path
        with open(source, encoding=encoding, newline=newline, closefd=source is path) as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text. Name its encoding with --encoding, such as cp1252 or "
            "utf-16, or save it as UTF-8."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def lines(path: Path, encoding: str, newline: str = "\n") -> Iterator[str]:
    """Each line with its ending. One that is too long is refused without being read to its end."""
    with opened(path, encoding, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise too_long(f"{path}, line {number},")
            yield line


def aligned_lines(first: Path, second: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """The lines of two files, in pairs. Either file may have spare blank lines at its end."""
    pairs, blank = zip_longest(lines(first, encoding), lines(second, encoding)), 0
    for number, (left, right) in enumerate(pairs, 1):
        if left is not None and right is not None:
            if left.strip() or right.strip():
                yield from [("", "")] * blank  # so that a row's number stays its line's
                yield left.rstrip("\r\n"), right.rstrip("\r\n")
                blank = 0
            else:
                blank += 1
        elif (left or right).strip():
            longer, shorter = (first, second) if left else (second, first)
            raise UserError(
                f"{longer} has a line {number}, but {shorter} has ended. The two files must match "
                "line for line."
            )


def read_document(name: str, encoding: str) -> str:
    with opened(Path(name), encoding, newline=None) as file:
        document = file.read(MAX_CHARACTERS + 1)
    if len(document) > MAX_CHARACTERS:
        raise too_long(name)
    return document.strip()
