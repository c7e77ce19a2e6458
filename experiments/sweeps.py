"""compare's rows: each chosen method under each value of the swept settings, and their baselines.

--method teacher-forcing rteafor --alpha 0.04 1    teacher forcing
                                                   R-TeaFor, alpha 0.04
                                                   R-TeaFor, alpha 1
"""

import re
from itertools import product

import rteafor
from rteafor.app.options import Flags
from rteafor.app.runs import ablations
from rteafor.app.runs.code import method_of
from rteafor.support.messages import UserError, flag

from .measures import Pair

LABELS = {"teacher-forcing": "teacher forcing", "rteafor": "R-TeaFor"}
RIVALS = {"pairwise", "augmentation", "scheduled-sampling"}  # rows only if they are asked for


def plain(label: str) -> str:
    return re.sub(r"[\s,=_-]+", "", label).casefold()


def unread(method: str) -> list[str]:
    _, function, _ = method_of(method)
    return [*rteafor.unused_settings(function), *ablations.unread(function)]


def rows(sweeps: Flags, baselines: list[str]) -> dict[str, Flags]:
    """Each row's label and flags. A method has no rows for a setting that it never reads."""
    usual = [*LABELS, *(name for name in rteafor.METHODS if name not in {*LABELS, *RIVALS})]
    methods = [x if ":" in x else method_of(x)[0] for x in sweeps.get("method", usual)]
    sweeps = {name: values for name, values in sweeps.items() if name != "method"}
    named = [name for name in rteafor.METHODS if plain(name) in map(plain, baselines)]
    if len(methods) == 1 and not sweeps and not named:
        named = ["teacher-forcing"]
    found = {}
    for method in dict.fromkeys([*(x for x in named if x not in methods), *methods]):
        read = {name: values for name, values in sweeps.items() if name not in unread(method)}
        for values in product(*read.values()):
            flags = dict(zip(read, values, strict=True))
            words = [f"{flag(x)[2:]} {str(flags[x]).removesuffix('.0')}" for x in flags]
            found[", ".join([LABELS.get(method, method), *words])] = {"method": method} | flags
    if idle := [name for name in sweeps if not any(name in row for row in found.values())]:
        raise UserError(f"None of these methods reads {flag(idle[0])}. Leave it out.")
    if len(found) < 2:
        raise UserError("That is one row. Name two methods, or two values of a flag.")
    return found


def pairs(rows: dict[str, Flags], baselines: list[str]) -> list[Pair]:
    """A baseline is a row, or a method. Of a method's rows, the one with like settings is taken."""
    methods, found = [row["method"] for row in rows.values()], []
    for name in baselines or ["teacher-forcing" if "teacher-forcing" in methods else methods[0]]:
        own = [x for x in rows if plain(name) in (plain(x), plain(rows[x]["method"]))]
        if not own:
            raise UserError(f"--baseline {name} is no row. Choose from: {'; '.join(rows)}.")
        own = own[:1] if len(own) == len(rows) else own
        for label in [label for label in rows if label not in own]:
            alike = {other: len(rows[other].items() & rows[label].items()) for other in own}
            found.append((label, max(alike, key=alike.__getitem__)))
    return [pair for place, pair in enumerate(found) if pair[::-1] not in found[:place]]
