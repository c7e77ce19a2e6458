"""Text files, as lines or whole. They are opened with --encoding, and nothing is guessed."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ...support.messages import UserError, cause

MAX_CHARACTERS = 20_000_000  # in a document, or in a line of a file. War and Peace has 3 million
# How files begin that hold no plain text. In some encodings they would pass for text.
BINARY = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive, as a .docx, an .xlsx and a file from torch.save are",
    b"\xd0\xcf\x11\xe0": "an old Word or Excel file",
    b"{\\rtf": "an RTF document",
    b"\x1f\x8b": "compressed by gzip, without the suffix .gz",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"\x80\x04\x95": "a Python pickle",
    b"\x80\x05\x95": "a Python pickle",
    b"PAR1\x15": "a Parquet file, without the suffix .parquet",
}


def check_not_binary(path: Path, opening: bytes | None = None) -> None:
    if opening is None:
        with path.open("rb") as file:
            opening = file.read(8)
    for signature, kind in BINARY.items():
        if opening.startswith(signature):
            remedy = "Save its text as .txt, or its table as .csv or .jsonl."
            raise UserError(f"{path} is not plain text: it is {kind}. {remedy}")


def too_long(where: str) -> UserError:
    return UserError(f"{where} is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")


def unpacked_limit(path: Path) -> int:
    """In bytes. Real text packs to about a third of its size, and hardly ever to a twentieth."""
    return max(100_000_000, 100 * path.stat().st_size)


def check_unpacked(path: Path, size: int) -> None:
    if size > unpacked_limit(path):
        problem = "unpacks to over 100 MB and over 100 times its size, which is the limit"
        raise UserError(f"{path} {problem}. If that is right, save it as plain JSON Lines.")


def suffix(path: Path) -> str:
    """What a file holds, whether or not it is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> io.BufferedReader | gzip.GzipFile:
    if str(path) == "-":
        return open(sys.stdin.fileno(), "rb", closefd=False)
    if path.suffix.lower() != ".gz":
        return path.open("rb")
    if path.is_file():
        with gzip.open(path) as packed:  # seeking keeps nothing, and stops at the end
            check_unpacked(path, packed.seek(unpacked_limit(path) + 1))
    return gzip.GzipFile(path)


@contextmanager
def opened(path: Path, encoding: str, newline: str | None = "\n") -> Iterator[IO[str]]:
    """The file, or standard input for "-". By default only a line feed ends a line."""
    try:
        with open_bytes(path) as raw:
            check_not_binary(path, raw.peek(8))
            with io.TextIOWrapper(raw, encoding, newline=newline) as file:
                yield file
    except UnicodeError as error:
        remedy = "Name its encoding with --encoding, such as cp1252 or utf-16, or save it as UTF-8."
        raise UserError(f"{path} is not {encoding} text. {remedy}") from error
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not whole gzip ({cause(error)}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def lines(path: Path, encoding: str, newline: str = "\n") -> Iterator[str]:
    """Each line with its ending. One that is too long is refused without being read to its end."""
    with opened(path, encoding, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise too_long(f"{path}, line {number},")
            yield line


def whole_lines(path: Path, encoding: str) -> list[str]:
    return [line.rstrip("\r\n") for line in lines(path, encoding)]


def common_length(paths: Sequence[Path], files: Sequence[Sequence[object]]) -> int:
    """Of files that must match row for row. Any may have spare blank lines at its end."""
    ends = [last_filled(file) for file in files]
    length = max(ends)
    for path, file in zip(paths, files, strict=True):
        if len(file) < length:
            problem = f"{paths[ends.index(length)]} has {length} rows, and {path} {len(file)}"
            raise UserError(f"{problem}. The files must match row for row.")
    return length


def last_filled(cells: Sequence[object]) -> int:
    """The number of the last one that is not blank, counting from 1."""
    return max((number for number, cell in enumerate(cells, 1) if str(cell).strip()), default=0)


def read_document(name: str, encoding: str) -> str:
    with opened(Path(name), encoding, newline=None) as file:
        document = file.read(MAX_CHARACTERS + 1)
    if len(document) > MAX_CHARACTERS:
        raise too_long(name)
    return document.strip()
