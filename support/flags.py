"""The command line. Every flag is a field of one of the classes that `flag_fields` names."""

import argparse
import io
import os
import re
import sys
import textwrap
from argparse import SUPPRESS, ArgumentTypeError
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, fields, replace
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, get_args

from ..beam import Search
from ..model import Config
from .devices import Machine
from .messages import UserError, flag, notice, print_status
from .methods import AnyMethod, with_own_arguments
from .settings import (
    AnyRecipe,
    Settings,
    choose,
    names,
    omit,
    one_of,
    pick,
    setting,
)
from .summarizer import SEARCH, Summarizer

Flags = dict[str, Any]  # what was typed, by the flags' names
Methods = Mapping[str, AnyMethod]
Split = Literal["train", "validation", "test", "all"]
Fields = dict[str, Field[Any]]  # the settings' declarations, by the same names


@dataclass(frozen=True)
class Reading:
    """How to read a user's files. A column that is not named is looked for by its usual names."""

    source_column: str = setting("", "the documents' column (default: found by name)")
    target_column: str = setting("", "the summaries' column; repeat it for several")
    summary_list: Literal["sentences", "alternatives"] | None = setting(None, "what a list holds")
    encoding: str = setting("utf-8-sig", "the encoding of text files")


@dataclass(frozen=True)
class Variant:
    """The paper's ablations, which are in extras/ablations.py."""

    augment: Literal["mask", "random", "model"] = setting("mask", "what replaces a token, Table 2")
    rate: float = setting(1.0, "the share of summaries that the second view augments", 0, 1)
    first_rate: float = setting(0.0, "and the first view; 1 if --first-beta is typed", 0, 1)
    first_beta: float | None = setting(None, "the first view's beta (default: --beta)", 0, 1)
    encoder_passes: int = setting(1, "2 gives each view a pass of its own", 1, 2)


@dataclass(frozen=True)
class Options:
    """What a command is to work on, and where."""

    dataset: str = setting("", "xsum, cnndm, headlines, demo, a path, or a Hub name[:config]")
    model: str = setting("facebook/bart-large", "a Hub name, a model's or run's folder, or tiny")
    out: str | None = setting(None, "the run's folder (default: one under runs/)")
    preset: str | None = setting(None, "xsum or cnndm: the paper's settings, on any data")
    split: Split = setting(
        "test", "the split to decode; `evaluate` takes all of a single file unless this is typed"
    )
    limit: int | None = setting(None, "decode only the first LIMIT rows", low=1)
    plain_search: bool = setting(False, "search without those of the model's settings that we lack")
    train_limit: int | None = setting(None, "train on only so many rows, the first", low=1)
    resume: bool | None = setting(None, "my edit changes no result, so keep what other code made")
    tensorboard: bool = setting(False, "write the log's figures for TensorBoard too")

    # The rest are no flags of their own, but are worked out from the flags.
    reading: Reading = Reading()
    variant: Variant = Variant()
    scratch: Config | None = None  # the config of a model that is trained from scratch
    method_name: str = ""
    method_file: Path | None = None  # if the method is the user's own
    unused_settings: tuple[str, ...] = ()  # those that make no difference to this method
    began: float = 0  # when the command did, by time.monotonic
    code: str = ""  # the fingerprint of the code that runs
    is_papers_recipe: bool = False  # no flag departs from it, so the paper's scores compare

    @property
    def is_ablation(self) -> bool:
        return self.variant != Variant()


def flag_fields(recipe: type[AnyRecipe]) -> Fields:
    """Every flag. A field that is added to one of these classes needs no other line."""
    found = {}
    for group in Options, recipe, Variant, Search, Reading, Machine:
        for one in fields(group):
            if one.metadata or group is recipe:  # a learner's plain field of Recipe is a flag too
                found[one.name] = one
    return found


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
DOCUMENTS = ["source_column", "encoding"]
READING = [*DOCUMENTS, "target_column", "summary_list"]
SEARCHING = ["model", "preset", *SEARCH, "plain_search", "device", "precision", "decode_batch"]
# Each command's settings. `train` has all but plain_search.
NAMES = {
    "evaluate": ["dataset", "out", "split", "limit", *SEARCHING, *READING],
    "summarize": [*SEARCHING, *DOCUMENTS],
    "explain": [*SEARCH, "plain_search", "alpha", "beta", "seed", "device", *DOCUMENTS],
    "score": READING,
}
OPTION_FLAGS = [x.name for x in fields(Options) if x.metadata and x.name != "plain_search"]
MACHINE_FLAGS = [x.name for x in fields(Machine) if x.metadata]
# These may change while a run stays the same run, so that it can move to another machine.
RUNTIME_SETTINGS = {"out", "resume", "tensorboard", *MACHINE_FLAGS}


def own_flags(words: list[str], recipe: type[AnyRecipe], methods: Methods) -> Fields:
    """The arguments of the methods that these words name, as far as they are no flags already."""
    first_look = Parser(add_help=False)
    first_look.add_argument("--method", nargs="*", action="extend", default=[])
    taken = flag_fields(recipe)
    found: Fields = {}
    for name in first_look.parse_known_args(words)[0].method:
        method = method_named(name, methods).function
        found |= omit(taken, flag_fields(with_own_arguments(recipe, method, taken)))
    return found


def read_flags(
    argv: list[str] | None, recipe: type[AnyRecipe], methods: Methods
) -> tuple[str, Flags]:
    """The command, and the flags that were typed. Those that were not typed are left out."""
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0].startswith("-"):
        words = ["train", *words]
    command, *words = words
    if command not in COMMANDS:
        Parser().error(f"{command!r} is not a command; choose from {', '.join(COMMANDS)}")
    parser = parser_for(command, flag_fields(recipe) | own_flags(words, recipe, methods))
    flags = parser.typed(words)
    if missing := [name for name in REQUIRED.get(command, []) if name not in flags]:
        parser.error(f"--{missing[0]} is required")
    return command, flags


def fields_of(command: str, declared: Fields) -> Fields:
    if command == "train":
        return omit(["plain_search"], declared)
    return {name: declared[name] for name in NAMES[command]}


def parser_for(command: str, declared: Fields) -> "Parser":
    prog = f"{Parser().prog} {command}"
    required = REQUIRED.get(command, [])
    others = "\n".join(f"  {name:<11}{about}" for name, about in COMMANDS.items())
    parser = Parser(
        prog=prog,
        usage=" ".join([prog, *(f"--{name} {name.upper()}" for name in required), "..."]),
        description=f"R-TeaFor: {COMMANDS[command]}.",
        epilog=f"commands, each with its own --help:\n{others}",
    )
    parser.add_settings(fields_of(command, declared))
    add = parser.add_argument
    if command == "summarize":
        add("files", nargs="+", metavar="FILE", help="a document or a table; - is standard input")
        about = "write the rows, with a prediction column, as .csv, .jsonl or .xlsx"
        add("--output", metavar="FILE", type=path_name, help=about)
    if command == "explain":
        add("--model", type=path_name, action="append", default=SUPPRESS, help="it may be repeated")
        add("file", metavar="FILE", help="a document; - is standard input")
        add("--summary", metavar="TEXT", help="its summary (default: the first model's own)")
        add("--output", type=path_name, default="page.html", help="the page (default: page.html)")
    if command == "score":
        add("predictions", help="a run, a table with a prediction column, or a summary a line")
        add("references", nargs="*", default=[], help="tables, or files of a reference a line")
        about = "other predictions in the same form: print the difference and its 95%% interval"
        add("--against", metavar="OTHER", help=about)
        add("--json", action="store_true", help="print JSON in place of a table")
    return parser


# ---- From the flags to the settings in force. ----------------------------------------------------


def choose_options(flags: Flags, presets: Mapping[str, Settings]) -> tuple[Options, Settings]:
    """The options, and the values of the preset. A data set's name may bring one, and a model."""
    if flags.get("tensorboard") and not find_spec("tensorboard"):
        raise UserError("--tensorboard needs that package. Run: pip install tensorboard")
    options = replace(
        choose(Options(), flags),
        reading=choose(Reading(), flags),
        is_papers_recipe=follows_the_paper(flags),
    )
    preset = presets.get(options.dataset, {})
    if options.preset:
        preset = presets[one_of("preset", options.preset, presets)]
    if options.dataset in ("demo", "headlines") or options.model == "tiny":
        from ..extras.small_runs import with_their_defaults

        return with_their_defaults(options, preset, is_model_named="model" in flags)
    return options, preset


def choose_split(command: str, flags: Flags) -> Split:
    """One file has no splits of its own. A typed one is cut from it, as training cuts it."""
    path = Path(flags["dataset"]).expanduser()
    is_one_file = path.is_file() or (path / "state.json").exists()  # as save_to_disk writes one
    can_be_whole = command == "evaluate" and is_one_file
    if flags.get("split") == "all" and not can_be_whole:
        raise UserError("--split all is for `evaluate` on one file. Name another split.")
    return flags.get("split", "all" if can_be_whole else "test")


def follows_the_paper(flags: Flags) -> bool:
    return flags.keys() <= {"dataset", "model", "method", "seed", *RUNTIME_SETTINGS}


class NamedMethod(NamedTuple):
    name: str
    function: AnyMethod
    file: Path | None = None  # if it is the user's own


def method_named(name: str, methods: Methods) -> NamedMethod:
    """One of the methods, or FILE.py:FUNCTION."""
    file, _, function_name = name.rpartition(":")
    if not file:
        name = one_of("method", name, [*methods, "FILE.py:FUNCTION"])
        return NamedMethod(name, methods[name])
    path = Path(file).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py" or "." in path.stem:
        raise UserError(f"There is no Python file {file}. Write --method FILE.py:FUNCTION.")
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    module = import_module(path.stem)
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise UserError(f"Python has loaded another {path.stem} already. Rename {path.name}.")
    function = getattr(module, function_name, None)
    if not callable(function):
        problem = f"{file} has no function {function_name}"
        raise UserError(f"{problem}. Write --method FILE.py:FUNCTION.")
    return NamedMethod(f"{path.name}:{function_name}", function, path)


def choose_variant(flags: Flags, method: AnyMethod) -> Variant:
    if flags.keys().isdisjoint(names(Variant)):
        return Variant()
    from ..extras.ablations import variant_of

    return variant_of(flags, method)


def choose_own_search(summarizer: Summarizer, preset: Settings, flags: Flags) -> Search:
    """For a model that is not being trained: what was typed, else the preset's, else its own."""
    own = vars(summarizer.search)
    preset = pick(SEARCH, preset)
    untyped = omit(flags, preset)
    if replaced := {name: own[name] for name, value in untyped.items() if value != own[name]}:
        notice(f"The preset replaces the model's own {' '.join(spelled(replaced))}.")
    summarizer = replace(summarizer, search=replace(summarizer.search, **preset))
    return summarizer.chosen_search(flags, flags.get("plain_search", False))


def search_settings(command: str, options: Options, search: Search, machine: Machine) -> Flags:
    """Those in force in a command that only searches."""
    settings = vars(options) | vars(search) | vars(options.reading) | vars(machine)
    settings["precision"] = machine.search_precision
    return pick(NAMES[command], settings)


def spelled(settings: Settings) -> list[str]:
    """As the words that would set them."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), str(value)]
    return words


def announce(settings: Settings) -> None:
    """Print those in force, but for the rarer ones that nobody has touched."""
    switches = {"plain_search": False, "tensorboard": False, "compile": False}
    untouched = switches | vars(Variant()) | vars(Reading())
    words = ["Settings:"]
    for name, value in settings.items():
        if value is not None and value != untouched.get(name):
            words.append("=".join(spelled({name: value})))
    print_status(
        textwrap.fill(" ".join(words), 100, subsequent_indent="  ", break_on_hyphens=False)
    )


# ---- From a setting's declaration to its flag. ---------------------------------------------------

ALIASES = {
    "xsum": "xsum",
    "edinburghnlp/xsum": "xsum",
    "edinburghnlp/xsum:default": "xsum",
    "cnndm": "cnndm",
    "cnn_dailymail": "cnndm",
    "cnn_dailymail:3.0.0": "cnndm",
    "abisee/cnn_dailymail": "cnndm",
    "abisee/cnn_dailymail:3.0.0": "cnndm",
    "demo": "demo",
}


def encoding_name(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ArgumentTypeError(f"{name!r} is no text encoding; try utf-8 or cp1252") from None
    return name


def path_name(name: str) -> str:
    if not name or name != name.encode(errors="replace").decode():  # safetensors needs UTF-8
        raise ArgumentTypeError("this name is empty or not UTF-8; choose another")
    name = name.rstrip("/" + os.sep) or name  # a shell completes a folder's name with a slash
    # While sub does not exist, sub/../x would not be seen to be x.
    return os.path.realpath(name) if ".." in Path(name).parts[1:] else name


def dataset_name(name: str) -> str:
    if name.lower() in ALIASES:
        return ALIASES[name.lower()]
    if name.lower() == "headlines" and not Path(name).exists():
        return "headlines"
    path = path_name(name)
    return f"./{path}" if path.lower() in ALIASES else path  # xsum/ is the user's own


CONVERTERS = {
    "encoding": encoding_name,
    "model": path_name,
    "dataset": dataset_name,
    "out": path_name,
}


def help_for(declared: Field[Any]) -> str:
    about = declared.metadata.get("about", "")
    if declared.name in SEARCH:
        return f"{about} (default: the preset's, else the model's, else {declared.default})"
    if declared.default and not callable(declared.default):
        return f"{about} (default: {declared.default})"
    return about


def arguments_for(declared: Field[Any]) -> dict[str, Any]:
    """argparse's arguments for a setting. Its limits are checked where it is chosen."""
    annotation = declared.type
    types = [annotation, *get_args(annotation)]  # `float | None` gives float too
    choices = [x for kind in types[:2] for x in get_args(kind) if isinstance(x, str)]  # a Literal's
    arguments: dict[str, Any] = {"help": help_for(declared).replace("%", "%%")}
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
        arguments["type"] = CONVERTERS.get(declared.name, str)
    if declared.name == "target_column":
        arguments["action"] = "append"
    return arguments


class Parser(argparse.ArgumentParser):
    def __init__(self, **about: Any) -> None:
        style = argparse.RawDescriptionHelpFormatter
        super().__init__(formatter_class=style, allow_abbrev=False, **about)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")

    def add_settings(self, declared: Fields, several: Collection[str] = ()) -> None:
        for name in declared:
            arguments = arguments_for(declared[name])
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
