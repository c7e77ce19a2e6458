"""From a setting's declaration to its flag: its type, limits, choices and help."""

import argparse
import io
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from .console import cause, spelled
from .core import beam, model, rteafor
from .settings import DEFAULTS, KINDS, NAMES, SEARCH, Flags

ALIASES = {"xsum": "xsum", "cnndm": "cnndm", "cnn_dailymail": "cnndm", "demo": "demo"}
TABLES: Flags = {"method": rteafor.METHODS, "preset": rteafor.PRESETS}
TABLES["precision"] = ["auto", *model.DTYPES]
SWITCH = {"true": "--", "yes": "--", "1": "--", "false": "--no-", "no": "--no-", "0": "--no-"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


class Joined(argparse.Action):
    def __call__(self, parser: Any, typed: Any, value: Any, flag: Any = None) -> None:
        names = filter(None, [getattr(typed, self.dest, None), value])
        setattr(typed, self.dest, ",".join(names) or None)


def number(low: float, high: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value: Any = text
        with suppress(ValueError):
            value = type(low)(text)
        try:
            return beam.check_number("it", value, low, high)
        except ValueError as error:
            raise ArgumentTypeError(cause(error)) from None

    return parse


def encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ArgumentTypeError(f"{name!r} is no text encoding; try utf-8 or cp1252") from None
    return name


def folder_name(name: str) -> str | None:
    if name != name.encode(errors="replace").decode():  # safetensors could not write in it
        raise ArgumentTypeError("this name is not UTF-8; choose another")
    return name or None


def model_name(name: str) -> str:
    if not name:
        raise ArgumentTypeError("the name is empty")
    return name.rstrip("/" + os.sep) or name  # a shell completes a folder's name with a slash


def dataset_name(name: str) -> str:
    if name.lower() in ALIASES or (name.lower() == "headlines" and not Path(name).exists()):
        return ALIASES.get(name.lower(), "headlines")
    name = model_name(name)
    return f"./{name}" if name in ALIASES else name  # xsum/ is the user's own folder


def declared(name: str) -> dict[str, Any]:
    """argparse's arguments for a setting. A field that is added to Recipe needs no line here."""
    owner = beam.Search if name in SEARCH else next(x for x in KINDS if name in vars(x()))
    about = next(field.metadata for field in fields(owner) if field.name == name)
    hint, found = get_type_hints(owner)[name], {"help": about.get("about", "")}
    types = [hint] if get_origin(hint) in (None, Literal) else get_args(hint)  # a union's members
    named = {"encoding": encoding, "model": model_name, "dataset": dataset_name, "out": folder_name}
    if choices := TABLES.get(name) or get_origin(types[0]) is Literal and get_args(types[0]):
        return found | {"choices": choices, "type": lambda x: x if x in choices else x.lower()}
    if bool in types:
        return found | {"action": argparse.BooleanOptionalAction}
    if float in types or int in types:
        limits = beam.limits_of(owner).get(name)
        return found | {"type": number(*limits) if limits else float if float in types else int}
    if name == "target_column":
        return found | {"action": Joined}
    plain = str if DEFAULTS[name] else lambda text: text or None
    return found | {"type": named.get(name, plain if str in types else unreadable)}


def unreadable(text: str) -> NoReturn:
    raise ArgumentTypeError("only a str, int, float or bool can be typed; use finetune")


def add_settings(parser: Parser, command: str, required: Sequence[str] = ("dataset",)) -> None:
    length = parser.add_mutually_exclusive_group() if command == "train" else parser
    for name in filter(NAMES[command].__contains__, DEFAULTS):
        flag, default = declared(name), DEFAULTS[name]
        if default is not None and default is not False and name not in required:
            owners = "the preset's, else " if name in (*SEARCH, "max_target_len") else ""
            owners += "the model's, else " if owners and command != "train" else ""
            flag["help"] += f" (default: {owners}{default})"
        flag["help"] = flag["help"].replace("%", "%%")
        group = length if name in ("steps", "epochs") else parser
        # With no default, the result holds only what was typed.
        group.add_argument(spelled(name), default=argparse.SUPPRESS, **flag)


def switched(words: list[str]) -> list[str]:
    """--freeze false and --freeze=false, as argparse's --no-freeze."""
    actions = {spelled(name): declared(name).get("action") for name in DEFAULTS}
    switches = [flag for flag in actions if actions[flag] is argparse.BooleanOptionalAction]
    result: list[str] = []
    for word in words:
        flag, _, value = word.partition("=")
        if result and result[-1] in switches and word.lower() in SWITCH:
            flag, value = result.pop(), word
        is_switch = flag in switches and value.lower() in SWITCH
        result.append(SWITCH[value.lower()] + flag[2:] if is_switch else word)
    return result


def understood(parser: Parser, words: list[str]) -> Flags:
    typed, unknown = parser.parse_known_intermixed_args(switched(words))
    if unknown:
        flags = re.findall(r"^ +(--[\w-]+)", parser.format_help(), re.MULTILINE)
        close = get_close_matches(unknown[0].partition("=")[0], flags, n=2, cutoff=0.75)
        hint = f"; try {' or '.join(close)}" if close else ""
        parser.error(f"{unknown[0]} is not understood{hint}")
    return vars(typed)
