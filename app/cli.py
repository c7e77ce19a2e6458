"""The command line: which command to run, and with what."""

import sys
from argparse import SUPPRESS

from . import commands
from .console import as_command
from .flags import Parser, path
from .options import NAMES, Flags

COMMANDS = {
    "train": "fine-tune, decode the test split and print ROUGE (the default command)",
    "evaluate": "decode and score only",
    "summarize": "print a summary of each file, or of each row of a table",
    "explain": "write a page that shows exposure bias, the two views and the search on one text",
    "score": "ROUGE of a run, of tables or of text files",
}
REQUIRED = {
    "train": ["dataset"],
    "evaluate": ["dataset", "model"],
    "summarize": ["model"],
    "explain": ["model"],
}


def parse(command: str, words: list[str]) -> Flags:
    prog = f"{Parser().prog} {command}"
    required = REQUIRED.get(command, [])
    others = "\n".join(f"  {name:<11}{about}" for name, about in COMMANDS.items())
    parser = Parser(
        prog=prog,
        usage=" ".join([prog, *(f"--{name} {name.upper()}" for name in required), "..."]),
        description=f"R-TeaFor: {COMMANDS[command]}.",
        epilog=f"commands, each with its own --help:\n{others}",
    )
    parser.add_settings(NAMES[command])
    add = parser.add_argument
    if command == "summarize":
        add("files", nargs="+", metavar="FILE", help="a document or a table; - is standard input")
        about = "write the rows, with a prediction column, as .csv, .jsonl or .xlsx"
        add("--output", metavar="FILE", type=path, help=about)
    if command == "explain":
        add("--model", type=path, action="append", default=SUPPRESS, help="it may be repeated")
        add("file", metavar="FILE", help="a document; - is standard input")
        add("--summary", metavar="TEXT", help="its summary (default: the first model's own)")
        add("--output", type=path, default="page.html", help="the page (default: page.html)")
    if command == "score":
        add("predictions", help="a run, a table with a prediction column, or a summary a line")
        add("references", nargs="*", default=[], help="tables, or files of a reference a line")
        about = "other predictions in the same form: print the difference and its 95%% interval"
        add("--against", metavar="OTHER", help=about)
        add("--json", action="store_true", help="print JSON in place of a table")
    typed = parser.typed(words)
    if missing := [name for name in required if name not in typed]:
        parser.error(f"--{missing[0]} is required")
    return typed


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0].startswith("-"):
        argv = ["train", *argv]
    command, *words = argv
    if command not in COMMANDS:
        Parser().error(f"{command!r} is not a command; choose from {', '.join(COMMANDS)}")
    with as_command():
        getattr(commands, command)(parse(command, words))


def convert_main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Convert a BART or PEGASUS checkpoint to our format, or back.")
    parser.add_argument("source", type=path, help="a Hub name, or a model's or run's folder")
    parser.add_argument("dest", type=path, help="the folder to write: a new or empty one")
    parser.add_argument("--to-hf", action="store_true", help="write Hugging Face's format")
    with as_command():
        commands.convert(parser.typed(argv))
