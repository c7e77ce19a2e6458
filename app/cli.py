"""The command line: which command to run, and a short message when something is wrong."""

import argparse
import io
import sys
from collections.abc import Callable

from . import commands
from .console import UserError, cause, is_out_of_memory, note, silence, spelled
from .flags import Parser, add_settings, encoding, folder_name, model_name, understood
from .settings import DEFAULTS, NAMES, Flags

COMMANDS = {
    "train": "fine-tune, decode the test split and print ROUGE (the default command)",
    "evaluate": "decode and score only",
    "summarize": "print a summary of each file, or of each row of a table",
    "score": "ROUGE of text files, or of one predictions.jsonl",
}
REQUIRED = {"train": ["dataset"], "evaluate": ["dataset", "model"], "summarize": ["model"]}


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
    if command in NAMES:
        add_settings(parser, command, REQUIRED[command])
    if command == "summarize":
        about = "a document or a table; - is standard input"
        parser.add_argument("files", nargs="+", metavar="FILE", help=about)
        about = "write the rows, with a prediction column, as .csv, .jsonl or .xlsx"
        parser.add_argument("--output", metavar="FILE", help=about)
    if command == "score":
        parser.usage = None
        parser.add_argument("predictions", help="a summary a line, or a run's predictions.jsonl")
        parser.add_argument("references", nargs="*", default=[], help="files of a reference a line")
        about = "other predictions in the same form: print the difference and its 95%% interval"
        parser.add_argument("--against", metavar="OTHER", help=about)
        parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
        parser.add_argument("--encoding", type=encoding, default=DEFAULTS["encoding"])
    return parser


def parse(command: str, words: list[str]) -> Flags:
    parser = parser_for(command)
    typed = understood(parser, words)
    if missing := [name for name in REQUIRED.get(command, []) if name not in typed]:
        parser.error(f"{spelled(missing[0])} is required")
    return typed


def execute(command: Callable[[Flags], object], typed: Flags) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has every character
    try:
        command(typed)
        sys.stdout.flush()
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        note("Stopped.")
        if command is commands.train:
            note("The same command continues the run from its last save.")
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
            "was decoding: the run will continue from its last save. If one example is already too "
            "much, lower --max-source-len or choose a smaller --model."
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
    parser.add_argument("dest", type=folder_name, help="the folder to write: a new or empty one")
    parser.add_argument("--to-hf", action="store_true", help="write Hugging Face's format")
    execute(commands.convert, vars(parser.parse_args(argv)))
