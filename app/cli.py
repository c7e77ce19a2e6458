"""The command line: flags in, and a short message out when something is wrong."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable
from dataclasses import Field, fields
from difflib import get_close_matches
from math import inf, isfinite
from typing import Any, NoReturn

from . import commands, corpus, hardware
from .console import UserError, cause, is_out_of_memory, note, silence
from .settings import SEARCH, Settings, spelled

COMMANDS = {
    "train": "fine-tune, decode the test split and print ROUGE (the default command)",
    "evaluate": "decode and score only",
    "summarize": "print a summary of each file, one a line",
    "score": "ROUGE of two text files, or of one predictions.jsonl",
}
REQUIRED = {"train": ["dataset"], "evaluate": ["dataset", "model"], "summarize": ["model"]}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def number(kind: type, low: float, high: float) -> Callable[[str], Any]:
    wanted = "a whole number" if kind is int else "a number"
    wanted += f" of at least {low}" if high == inf else f" from {low} to {high}"

    def parse(text: str) -> Any:
        try:
            if low <= (value := kind(text)) <= high and isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


def encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(
            f"{name!r} is no text encoding; try utf-8 or cp1252"
        ) from None
    return name


def model_name(name: str) -> str:
    if not name:
        raise argparse.ArgumentTypeError("the name is empty")
    return name.rstrip("/" + os.sep) or name  # a shell completes a folder's name with a slash


def dataset_name(name: str) -> str:
    if name.lower() in corpus.ALIASES:
        return corpus.ALIASES[name.lower()]
    name = model_name(name)
    return f"./{name}" if name in corpus.ALIASES else name  # xsum/ is the user's own folder


def options(setting: Field[Any], command: str) -> dict[str, Any]:
    """The arguments of add_argument for one field of Settings."""
    help, (low, high) = setting.metadata["help"], setting.metadata["within"]
    if setting.type is bool:
        return {"help": help, "action": "store_true"}
    if setting.type is not str:
        parse = number(int if setting.type is int else float, low, high)
        has_default = setting.default is not None and setting.default >= low
    else:
        special = {"encoding": encoding, "model": model_name, "dataset": dataset_name}
        parse = special.get(setting.name, str.lower if setting.metadata["choices"] else str)
        has_default = bool(setting.default)
    if has_default:
        owner = "the preset's, else " if setting.name in SEARCH else ""
        owner += "the model's, else " if owner and command != "train" else ""
        help += f" (default: {owner}{setting.default})"
    return {"help": help, "type": parse, "choices": setting.metadata["choices"]}


def add_settings(parser: Parser, command: str) -> None:
    length = parser.add_mutually_exclusive_group() if command == "train" else parser
    for setting in fields(Settings):
        if command in setting.metadata["commands"]:
            (length if setting.name in ("steps", "epochs") else parser).add_argument(
                spelled(setting.name),
                default=argparse.SUPPRESS,  # so that the result holds only what was typed
                **options(setting, command),
            )


def parser_for(command: str) -> Parser:
    prog = f"{Parser().prog} {command}"
    others = "\n".join(f"  {name:<11}{about}" for name, about in COMMANDS.items())
    parser = Parser(
        prog=prog,
        usage=f"{prog} {' '.join(f'--{n} {n.upper()}' for n in REQUIRED.get(command, []))} ...",
        description=f"R-TeaFor: {COMMANDS[command]}.",
        epilog=f"commands, each with its own --help:\n{others}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_settings(parser, command)
    if command == "summarize":
        parser.add_argument(
            "files", nargs="+", metavar="FILE", help="a document; - is standard input"
        )
    if command == "score":
        parser.usage = None
        parser.add_argument("predictions", help="a summary a line, or a run's predictions.jsonl")
        parser.add_argument("references", nargs="?", help="a reference a line")
        parser.add_argument(
            "--against",
            metavar="OTHER",
            help="other predictions in the same form: print the difference and its 95%% interval",
        )
        parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
        parser.add_argument("--encoding", type=encoding, default=Settings.encoding)
    return parser


def understood(parser: Parser, words: list[str]) -> dict[str, Any]:
    typed, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        flags = re.findall(r"^ +(--[\w-]+)", parser.format_help(), re.MULTILINE)
        close = get_close_matches(unknown[0].partition("=")[0], flags, n=2, cutoff=0.75)
        hint = f"; try {' or '.join(close)}" if close else ""
        parser.error(f"{unknown[0]} is not understood{hint}")
    return vars(typed)


def parse(command: str, words: list[str]) -> dict[str, Any]:
    parser = parser_for(command)
    typed = understood(parser, words)
    if missing := [name for name in REQUIRED.get(command, []) if name not in typed]:
        parser.error(f"{spelled(missing[0])} is required")
    return typed


def execute(command: Callable[[dict[str, Any]], object], typed: dict[str, Any]) -> None:
    hardware.prepare()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has every character
    try:
        command(typed)
        sys.stdout.flush()
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        advice = " The same command continues the run from its last save."
        note("Stopped." + advice * (command is commands.train))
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
        if not is_out_of_memory(error):
            if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                sys.exit(f"error: torch.compile failed ({cause(error)}). Leave out --compile.")
            raise
        sys.exit(
            "error: Out of memory. Lower --max-tokens if it was training, or --decode-batch if it "
            "was decoding. Either way, the run will continue from its last save."
        )


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0].startswith("-"):
        argv = ["train", *argv]
    if argv[0] not in COMMANDS:
        Parser().error(f"{argv[0]!r} is not a command; choose from {', '.join(COMMANDS)}")
    execute(getattr(commands, argv[0]), parse(argv[0], argv[1:]))


def convert_main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Convert a BART or PEGASUS checkpoint to our format, or back.")
    parser.add_argument("source", type=model_name, help="a Hub name, or a model's or run's folder")
    parser.add_argument("dest", help="the folder to write, which must be new or empty")
    parser.add_argument("--to-hf", action="store_true", help="write Hugging Face's format")
    execute(commands.convert, vars(parser.parse_args(argv)))
