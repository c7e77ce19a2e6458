"""compare's rows: each chosen method under each value of the swept settings, and their baselines.

--method teacher-forcing rteafor --alpha 0.04 1    teacher forcing
                                                   R-TeaFor, alpha 0.04
                                                   R-TeaFor, alpha 1
"""

import re
from itertools import product

import rteafor
from rteafor.extras import ablations
from rteafor.support import methods
from rteafor.support.flags import Flags, method_named
from rteafor.support.messages import UserError, flag
from rteafor.support.methods import arguments
from rteafor.support.settings import omit

from .results import Comparison

LABELS = {"teacher-forcing": "teacher forcing", "rteafor": "R-TeaFor"}
RIVALS = {"pairwise", "augmentation", "scheduled-sampling"}  # rows only if they are asked for


def plain(label: str) -> str:
    return re.sub(r"[\s,=_-]+", "", label).casefold()


def unused_settings(method: str, flags: Flags) -> list[str]:
    function = method_named(method, rteafor.METHODS).function
    of_recipe = methods.unused_settings(function, rteafor.METHODS.values(), rteafor.Recipe)
    of_other_methods = omit([*rteafor.FLAGS, *arguments(function)], flags)
    return [*of_recipe, *ablations.unused_settings(function), *of_other_methods]


def chosen_methods(sweeps: Flags, baselines: list[str]) -> list[str]:
    """Those that were typed, or else the usual ones, after any that only --baseline names."""
    learners_own = [name for name in rteafor.METHODS if name not in {*LABELS, *RIVALS}]
    typed = sweeps.get("method", [*LABELS, *learners_own])
    chosen = [name if ":" in name else method_named(name, rteafor.METHODS).name for name in typed]
    named = [name for name in rteafor.METHODS if plain(name) in map(plain, baselines)]
    if len(chosen) == 1 and sweeps.keys() == {"method"} and not named:
        named = ["teacher-forcing"]  # one method alone needs something to be compared with
    missing = [name for name in named if name not in chosen]
    return list(dict.fromkeys(missing + chosen))


def label_of(method: str, flags: Flags) -> str:
    parts = [LABELS.get(method, method)]
    for name, value in flags.items():
        parts.append(f"{flag(name).removeprefix('--')} {str(value).removesuffix('.0')}")
    return ", ".join(parts)


def rows(sweeps: Flags, baselines: list[str]) -> dict[str, Flags]:
    """Each row's label and flags. A method has no rows for a setting that it never reads."""
    settings = omit(["method"], sweeps)
    found = {}
    for method in chosen_methods(sweeps, baselines):
        read = omit(unused_settings(method, settings), settings)
        for values in product(*read.values()):
            flags = dict(zip(read, values, strict=True))
            found[label_of(method, flags)] = {"method": method} | flags
    if idle := [name for name in settings if not any(name in row for row in found.values())]:
        raise UserError(f"None of these methods reads {flag(idle[0])}. Leave it out.")
    if len(found) < 2:
        raise UserError("That is one row. Name two methods, or two values of a flag.")
    return found


def comparisons(rows: dict[str, Flags], baselines: list[str]) -> list[Comparison]:
    """A baseline is a row, or a method. Of a method's rows, the one with like settings is taken."""
    if not baselines:
        row_methods = [row["method"] for row in rows.values()]
        baselines = ["teacher-forcing" if "teacher-forcing" in row_methods else row_methods[0]]
    found: list[Comparison] = []
    for name in baselines:
        candidates = rows_named(name, rows)
        for label in omit(candidates, rows):
            shared = [len(rows[other].items() & rows[label].items()) for other in candidates]
            baseline = candidates[shared.index(max(shared))]
            if (baseline, label) not in found:
                found.append((label, baseline))
    return found


def rows_named(name: str, rows: dict[str, Flags]) -> list[str]:
    labels = [x for x, row in rows.items() if plain(name) in (plain(x), plain(row["method"]))]
    if not labels:
        raise UserError(f"--baseline {name} is no row. Choose from: {'; '.join(rows)}.")
    is_only_method = len(labels) == len(rows)  # then its first row is the others' baseline
    return labels[:1] if is_only_method else labels
