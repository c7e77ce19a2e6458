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
HALVES = "pairwise has no mask, and augmentation has no KL term"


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
    if name.lower() in ALIASES:
        return ALIASES[name.lower()]
    if name.lower() == "headlines" and not Path(name).exists():
        return "headlines"
    return f"./{path(name)}" if path(name) in ALIASES else path(name)  # xsum/ is the user's own


CONVERTERS = {"encoding": encoding, "model": path, "dataset": dataset, "out": path}


def help_for(name: str) -> str:
    field = FIELDS[name]
    about = field.metadata.get("about", "")
    if name == "method":
        return f"{', '.join(METHODS)}, or FILE.py:FUNCTION (default: rteafor). {HALVES}"
    if name in SEARCH:
        return f"{about} (default: the preset's, else the model's, else {field.default})"
    if field.default and not callable(field.default):
        return f"{about} (default: {field.default})"
    return about


def declared(name: str) -> dict[str, Any]:
    """argparse's arguments for a setting. Its limits are checked where it is chosen."""
    annotation = FIELDS[name].type
    types = [annotation, *get_args(annotation)]  # `float | None` gives float too
    choices = [x for kind in types[:2] for x in get_args(kind) if isinstance(x, str)]  # a Literal's
    arguments: dict[str, Any] = {"help": help_for(name).replace("%", "%%")}
    arguments["default"] = argparse.SUPPRESS  # so that the result holds only what was typed
    if bool in types:
        arguments["action"] = argparse.BooleanOptionalAction
    elif choices:
        arguments |= {"choices": choices, "type": str.lower}
    elif float in types:
        arguments["type"] = float
    elif int in types:
        arguments["type"] = int
    else:
        arguments["type"] = CONVERTERS.get(name, str)
    if name == "target_column":
        arguments["action"] = "append"
    return arguments


class Parser(argparse.ArgumentParser):
    def __init__(self, **about: Any) -> None:
        style = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=style, allow_abbrev=False, **about)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")

    def add_settings(self, names: Iterable[str], several: Collection[str] = ()) -> None:
        for name in names:
            arguments = declared(name)
            if name in several and "type" in arguments:  # a switch has no type, and takes no value
                arguments["nargs"] = "+"
            self.add_argument(flag(name), **arguments)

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
