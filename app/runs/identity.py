"""What makes a run the run it is: its settings, its inputs and its code."""

import ast
import re
from functools import cache
from inspect import getsource
from pathlib import Path
from types import ModuleType
from typing import Any

from ..console import spelled
from ..core import FIVE, rteafor
from ..scoring.paper import PEGASUS, TABLE_1
from ..settings import DEFAULTS, MACHINE, Flags
from ..storage import destination, digest, hashed_folder
from . import ablations

# Part of the stored format: what run.json holds for a setting that nobody chose. These stay out of
# a folder's hash. They never follow the defaults, so an edited default starts a run of its own.
UNCHOSEN: Flags = DEFAULTS | {
    **dict.fromkeys(["dataset", "model", "out", "preset", "source_column", "target_column"], ""),
    **{"method": "rteafor", "alpha": 0.04, "beta": 0.4, "label_smoothing": 0.1, "dropout": None},
    **{"steps": 0, "epochs": 3, "batch_size": 16, "lr": 3e-5, "warmup": -1, "weight_decay": 0.01},
    **{"max_source_len": 512, "max_target_len": 128, "seed": 0, "limit": 0},
    **{"beam_size": 4, "min_len": 0, "max_len": 128, "length_penalty": 1.0, "no_repeat_ngram": 3},
}


def as_stored(settings: Flags) -> Flags:
    return {name: UNCHOSEN[name] if value is None else value for name, value in settings.items()}


def defining(command: str, settings: Flags) -> Flags:
    """The settings that cannot change within a run. An evaluation rests on its precision too."""
    movable = MACHINE if command == "train" else MACHINE - {"precision"}
    return {name: value for name, value in as_stored(settings).items() if name not in movable}


def chosen(command: str, settings: Flags) -> Flags:
    return {name: x for name, x in defining(command, settings).items() if x != UNCHOSEN[name]}


def folder_for(command: str, settings: Flags) -> Path:
    if settings["out"]:
        return destination(settings["out"])
    data = re.sub(r"[^\w-]+", "-", Path(settings["dataset"]).stem).strip("-") or "data"
    name = f"{data}-{settings.get('method', command)}"
    return hashed_folder(name, sorted(chosen(command, settings).items()))


def differences(
    record: dict[str, Any], command: str, settings: Flags, inputs: dict[str, str]
) -> list[str]:
    """Between the run that a run.json tells of, and this one."""
    if record["command"] != command:
        return [f"it was made by `{record['command']}`"]
    before, fingerprints = UNCHOSEN | record["settings"], dict(record["fingerprints"])
    changed = [name for name in inputs if not inputs[name].startswith(fingerprints.get(name, "-"))]
    return [f"the {name} differs" for name in changed] + [
        f"{spelled(name)} was {before[name]!r} and is now {now!r}"
        for name, now in defining(command, settings).items()
        # Files may be moved, and by now epochs have become steps.
        if now != before[name] and name not in ("dataset", "model", "epochs")
    ]


def without_comments(source: str) -> str:
    tree = ast.parse(source)
    node: Any
    for node in ast.walk(tree):
        has_body = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if has_body and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)


@cache
def code(*more: ModuleType) -> str:
    """A fingerprint of the code that trains. Comments, docstrings and layout do not change it."""
    modules = *FIVE, ablations, *more
    return digest(without_comments(getsource(module)).encode() for module in modules)


def published_scores(settings: Flags) -> dict[str, float] | None:
    """The paper's scores, if the data, the model and every setting are the paper's."""
    row = dataset, model, _ = settings["dataset"], settings["model"], settings.get("method", "")
    if row not in TABLE_1:
        return None
    paper = {name: settings[name] for name in ("dataset", "model", "method", "seed")}
    paper |= {"preset": dataset, "warmup": rteafor.WARMUP, **rteafor.PRESETS[dataset]}
    paper |= {"lr": rteafor.PEGASUS_LR} if model == PEGASUS else {}
    if chosen("train", settings) != chosen("train", paper):
        return None
    longest = "rougeLsum" if dataset == "cnndm" else "rougeL"  # CNN/DM's is split into sentences
    return dict(zip(("rouge1", "rouge2", longest), TABLE_1[row], strict=True))
