"""From a setting's declaration to its flag."""

import argparse
import io
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn, get_args

from .. import METHODS
from ..support.messages import flag
from ..support.settings import SEARCH
from .options import FIELDS, Flags

ALIASES = {"xsum": "xsum", "cnndm": "cnndm", "cnn_dailymail": "cnndm", "demo": "demo"}


def encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ArgumentTypeError(f"{name!r} is no text encoding; try utf-8 or cp1252") from None
    return name


def path(name: str) -> str:
    if not name or name != name.encode(errors="replace").decode():  # safetensors needs UTF-8
        raise ArgumentTypeError("this name is empty or not UTF-8; choose another")
    name = name.rstrip("/" + os.sep) or name  # a shell completes a folder's name with a slash
    # While sub does not exist, sub/../x would not be seen to be x.
    return os.path.realpath(name) if ".." in Path(name).parts[1:] else name


def dataset(name: str) -> str:
    if name.lower() in ALIASES or (name.lower() == "headlines" and not Path(name).exists()):
        return ALIASES.get(name.lower(), "headlines")
    return f"./{path(name)}" if path(name) in ALIASES else path(name)  # xsum/ is the user's own


def declared(name: str) -> dict[str, Any]:
    """argparse's arguments for a setting. Its limits are checked where it is chosen."""
    field = FIELDS[name]
    types = [field.type, *get_args(field.type)]
    about, default = field.metadata.get("about", ""), field.default
    if name == "method":
        about = f"{', '.join(METHODS)}, or FILE.py:FUNCTION; {about} (default: rteafor)"
    elif name in SEARCH:
        about += f" (default: the preset's, else the model's, else {default})"
    elif default and not callable(default):
        about += f" (default: {default})"
    found = {"help": about.replace("%", "%%"), "default": argparse.SUPPRESS}  # only what is typed
    if bool in types:
        return found | {"action": argparse.BooleanOptionalAction}
    if choices := [x for kind in types[:2] for x in get_args(kind) if isinstance(x, str)]:
        return found | {"choices": choices, "type": str.lower}
    own = {"encoding": encoding, "model": path, "dataset": dataset, "out": path}
    found["type"] = own.get(name, float if float in types else int if int in types else str)
    return found | ({"action": "append"} if name == "target_column" else {})


class Parser(argparse.ArgumentParser):
    def __init__(self, **about: Any) -> None:
        style = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=style, allow_abbrev=False, **about)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")

    def add_settings(self, names: Iterable[str], several: Collection[str] = ()) -> None:
        for name in names:
            how = declared(name)
            many: Flags = {"nargs": "+"} if name in several and "type" in how else {}
            self.add_argument(flag(name), **how | many)

    def typed(self, words: list[str] | None) -> Flags:
        typed, unknown = self.parse_known_intermixed_args(words)
        if unknown:
            flags = re.findall(r"^ +(--[\w-]+)", self.format_help(), re.MULTILINE)
            close = get_close_matches(unknown[0].partition("=")[0], flags, n=2, cutoff=0.75)
            hint = f"; try {' or '.join(close)}" if close else ""
            self.error(f"{unknown[0]} is not understood{hint}")
        if "target_column" in typed:
            typed.target_column = ",".join(typed.target_column)
        return vars(typed)
