"""The command line: flags in, and a short message out when something is wrong."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NoReturn

from . import commands
from .console import UserError, cause, is_out_of_memory, note, silence, spelled
from .core import beam, model, rteafor
from .files import corpus
from .machine import hardware
from .settings import DEFAULTS, LIMITS, NAMES, SEARCH, Flags

COMMANDS = {
    "train": "fine-tune, decode the test split and print ROUGE (the default command)",
    "evaluate": "decode and score only",
    "summarize": "print a summary of each file, or of each row of a table",
    "score": "ROUGE of text files, or of one predictions.jsonl",
}
REQUIRED = {"train": ["dataset"], "evaluate": ["dataset", "model"], "summarize": ["model"]}
CHOICES: dict[str, Any] = {
    "preset": list(rteafor.PRESETS),
    "method": rteafor.METHODS,
    "augment": ["mask", "random", "model"],
    "split": corpus.SPLITS,
    "summary_list": ["sentences", "alternatives"],
    "precision": ["auto", *model.DTYPES],
}
HELP = {
    "dataset": "xsum, cnndm, demo, a folder of splits, one file, or a Hub name[:config]",
    "model": "a Hub name, or a Hugging Face, converted or run folder",
    "out": "the run's folder (default: one under runs/)",
    "preset": "the paper's settings, on any data",
    "method": "pairwise has two true views; augmentation has no KL term",
    "alpha": "the weight of the KL term, Eq. 5",
    "beta": "the chance that a token is masked, Eq. 2",
    "augment": "what replaces a token, Table 2",
    "rate": "the share of summaries that the second view augments",
    "first_rate": "and the first view; 1 if --first-beta is typed",
    "first_beta": "the first view's beta (default: --beta)",
    "encoder_passes": "2 gives each view a pass of its own",
    "steps": "how many updates to make",
    "epochs": "or how many passes over the data",
    "batch_size": "examples per update",
    "lr": f"the peak learning rate; {rteafor.PEGASUS_LR} for PEGASUS",
    "warmup": f"updates of warm-up (default: {rteafor.WARMUP}, at most a tenth of the run)",
    "weight_decay": "AdamW's weight decay",
    "label_smoothing": "the share of each label spread over all words",
    "dropout": "every dropout rate (default: the model's)",
    "max_source_len": "tokens read of a document",
    "max_target_len": "tokens learned of a summary",
    "seed": "seeds the order of rows, the masks and dropout",
    "beam_size": "1 is greedy search",
    "min_len": "the shortest summary, in tokens",
    "max_len": "the longest summary, in tokens with the start token",
    "length_penalty": "higher favours longer summaries",
    "no_repeat_ngram": "never repeat a run of this many tokens; 0 is off",
    "split": "the split to decode",
    "limit": "decode only the first LIMIT rows",
    "source_column": "the documents' column (default: found by name)",
    "target_column": "the summaries' column (default: found by name); repeat it for several",
    "summary_list": "what a summary that is a list holds",
    "encoding": "the encoding of text files",
    "device": "such as cpu or cuda:1 (default: CUDA, else MPS, else CPU)",
    "precision": "auto suits the device",
    "max_tokens": "tokens per micro-batch (default: what fits)",
    "decode_batch": "documents searched at once (default: what fits)",
    "save_every": "updates between validations and saves (default: at most 1000)",
    "compile": "train through torch.compile",
    "tensorboard": "write the log's figures for TensorBoard too",
    "keep_last": "save the last weights in last/, beside the best in model/",
}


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
            raise argparse.ArgumentTypeError(cause(error).replace("`", "")) from None

    return parse


def encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(
            f"{name!r} is no text encoding; try utf-8 or cp1252"
        ) from None
    return name


def folder_name(name: str) -> str | None:
    if name != name.encode(errors="replace").decode():  # safetensors could not write in it
        raise argparse.ArgumentTypeError("this name is not UTF-8; choose another")
    return name or None


def model_name(name: str) -> str:
    if not name:
        raise argparse.ArgumentTypeError("the name is empty")
    return name.rstrip("/" + os.sep) or name  # a shell completes a folder's name with a slash


def dataset_name(name: str) -> str:
    if name.lower() in corpus.ALIASES:
        return corpus.ALIASES[name.lower()]
    name = model_name(name)
    return f"./{name}" if name in corpus.ALIASES else name  # xsum/ is the user's own folder


def reader(name: str) -> Callable[[str], Any]:
    """How a flag's text becomes its value. A field that is added to Recipe needs no line here."""
    if name in LIMITS:
        return number(*LIMITS[name])
    if name in CHOICES:
        return lambda text: text if text in CHOICES[name] else text.lower()
    special = {
        "encoding": encoding,
        "model": model_name,
        "dataset": dataset_name,
        "out": folder_name,
    }
    if name in special:
        return special[name]
    return (lambda text: text or None) if DEFAULTS[name] is None else type(DEFAULTS[name])


def add_settings(parser: Parser, command: str) -> None:
    length = parser.add_mutually_exclusive_group() if command == "train" else parser
    for name in filter(NAMES[command].__contains__, HELP | DEFAULTS):
        help, default = HELP.get(name, ""), DEFAULTS[name]
        kind: dict[str, Any] = {"type": reader(name), "choices": CHOICES.get(name)}
        if name == "target_column":
            kind = {"action": Joined}
        elif default is False:
            kind = {"action": "store_true"}
        elif default is not None and name not in REQUIRED[command]:
            owners = "the preset's, else " if name in (*SEARCH, "max_target_len") else ""
            owners += "the model's, else " if owners and command != "train" else ""
            help += f" (default: {owners}{default})"
        group = length if name in ("steps", "epochs") else parser
        # With no default, the result holds only what was typed.
        group.add_argument(spelled(name), default=argparse.SUPPRESS, help=help, **kind)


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
        add_settings(parser, command)
    if command == "summarize":
        parser.add_argument(
            "files", nargs="+", metavar="FILE", help="a document or a table; - is standard input"
        )
        about = "write the rows, with a prediction column, as .csv, .jsonl or .xlsx"
        parser.add_argument("--output", metavar="FILE", help=about)
    if command == "score":
        parser.usage = None
        parser.add_argument("predictions", help="a summary a line, or a run's predictions.jsonl")
        parser.add_argument("references", nargs="*", default=[], help="files of a reference a line")
        parser.add_argument(
            "--against",
            metavar="OTHER",
            help="other predictions in the same form: print the difference and its 95%% interval",
        )
        parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
        parser.add_argument("--encoding", type=encoding, default=DEFAULTS["encoding"])
    return parser


def understood(parser: Parser, words: list[str]) -> Flags:
    typed, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        flags = re.findall(r"^ +(--[\w-]+)", parser.format_help(), re.MULTILINE)
        close = get_close_matches(unknown[0].partition("=")[0], flags, n=2, cutoff=0.75)
        hint = f"; try {' or '.join(close)}" if close else ""
        parser.error(f"{unknown[0]} is not understood{hint}")
    return vars(typed)


def parse(command: str, words: list[str]) -> Flags:
    parser = parser_for(command)
    typed = understood(parser, words)
    if missing := [name for name in REQUIRED.get(command, []) if name not in typed]:
        parser.error(f"{spelled(missing[0])} is required")
    return typed


def execute(command: Callable[[Flags], object], typed: Flags) -> None:
    hardware.prepare()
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
    parser.add_argument(
        "dest", type=folder_name, help="the folder to write, which must be new or empty"
    )
    parser.add_argument("--to-hf", action="store_true", help="write Hugging Face's format")
    execute(commands.convert, vars(parser.parse_args(argv)))
