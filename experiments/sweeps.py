"""compare's rows: each chosen method under each value of the swept settings, and their baselines.

--method teacher-forcing rteafor --alpha 0.04 1    teacher forcing
                                                   R-TeaFor, alpha 0.04
                                                   R-TeaFor, alpha 1
"""

import re
from collections.abc import Collection
from inspect import signature
from itertools import product, takewhile

from . import app, rteafor
from .runner import Flags, Pair

LABELS = {"teacher-forcing": "teacher forcing", "rteafor": "R-TeaFor"}
SWEPT = [*vars(rteafor.Recipe()), *vars(app.settings.Variant())]
SWEPT.remove("seed")  # that is what --seeds is for
# The Trainer reads these under every method, whether or not the method asks for them too.
TRAINERS = {"steps", "epochs", "batch_size", "lr", "warmup", "weight_decay", "dropout", "seed"}
TRAINERS |= {"max_target_len", *app.settings.SEARCH}
Sweeps = dict[str, list[str]]  # each setting's values, as they were typed


def parsed(words: str) -> Flags:
    parser = app.flags.Parser(prog="python -m experiments")
    app.flags.add_settings(parser, "train")
    return vars(parser.parse_args(app.flags.switched(words.split())))


def taken_out(words: list[str], recipes: Collection[str]) -> tuple[list[str], Sweeps]:
    """The command line without its methods and its settings of several values, and then those."""
    names = {app.console.spelled(name): name for name in SWEPT} | {"--methods": "method"}
    words, sweeps = list(words), Sweeps()
    for place in reversed(range(len(words))):
        flag, _, first = words[place].partition("=")
        more = list(takewhile(lambda x: x[:2] != "--" and x not in recipes, words[place + 1 :]))
        values = [x for word in (first, *more) for x in word.split(",") if x]
        if flag in names and len(values) > (names[flag] != "method"):
            sweeps = {names[flag]: values} | sweeps
            del words[place : place + 1 + len(more)]
    return words, sweeps


def unread(method: str) -> list[str]:
    """The settings that make no difference to a method, a user's own fields among them."""
    asked = {name: signature(function).parameters for name, function in rteafor.METHODS.items()}
    others = {name for names in asked.values() for name in names} - TRAINERS
    return [*app.settings.unused(method), *(others.intersection(SWEPT) - {*asked[method]})]


def rows(methods: list[str], sweeps: Sweeps) -> dict[str, str]:
    """Each row's label and flags. A method has no rows for a setting that it never reads."""
    found = {}
    for method in methods:
        read = {name: values for name, values in sweeps.items() if name not in unread(method)}
        for values in product(*read.values()):
            named = [f"{app.console.spelled(x)} {y}" for x, y in zip(read, values, strict=True)]
            label = ", ".join([LABELS.get(method, method), *(words[2:] for words in named)])
            found[label] = " ".join([f"--method {method}", *named])
    return found


def plain(label: str) -> str:
    return re.sub(r"[\s,=_-]+", "", label).casefold()


def pairs(runs: dict[str, str], baselines: list[str]) -> list[Pair]:
    """A baseline is a row, or a method. Of a method's rows, the one with like settings is taken."""
    words = {label: set(flags.split("--")[1:]) for label, flags in runs.items()}
    words = {label: set(map(str.strip, flags)) for label, flags in words.items()}
    found = []
    for name in baselines:
        own = [x for x in runs if plain(name) in (plain(x), plain(x.partition(",")[0]))]
        if not own:
            rows = "; ".join(runs)
            raise app.console.UserError(f"--baseline {name} is no row. Choose from: {rows}.")
        own = own[:1] if len(own) == len(runs) else own
        for label in [label for label in runs if label not in own]:
            alike = {other: len(words[other] & words[label]) for other in own}
            found.append((label, max(alike, key=alike.__getitem__)))
    return [pair for place, pair in enumerate(found) if pair[::-1] not in found[:place]]
