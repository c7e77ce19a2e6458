"""A run's code is the code that can change its weights: ours, and a method from the user's file.

Its fingerprint helps to name the run. Comments, layout and our messages are no part of it.
"""

import ast
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ... import METHODS, Method
from ...support.hashing import digest
from ...support.messages import UserError
from ...support.settings import one_of

ROOT = Path(__file__).resolve().parents[2]
# The files that make the updates, or choose among the weights. The others only read the data, the
# starting model and the settings, and what they have read names the run by itself.
OUR_FILES = [
    "rteafor.py",
    "model.py",
    "data.py",
    "beam.py",  # validation searches and scores, to choose the weights that are kept
    "support/devices.py",
    "support/leakage.py",
    "support/methods.py",
    "support/saving.py",
    "support/scores.py",
    "support/summarizer.py",
    "support/time_budget.py",
    "support/tiny.py",
    "support/tokenizer.py",
    "support/validation.py",
    "app/files/demo.py",
    "app/machine/processes.py",
    "app/runs/ablations.py",
    "app/runs/checkpointing.py",
    "app/runs/training.py",
]
# In those files, a message is written in one of these calls or given one of these names.
MESSAGE_CALLS = {"UserError", "notice", "note"}
MESSAGE_NAMES = {"problem", "remedy"}
WITH_DOCSTRINGS = ast.Module, ast.ClassDef, ast.FunctionDef


class NamedMethod(NamedTuple):
    name: str
    function: Method
    code: str  # the fingerprint of all the code that trains with it


def method_named(name: str) -> NamedMethod:
    """A row of METHODS, or FILE.py:FUNCTION."""
    file, _, function_name = name.rpartition(":")
    if not file:
        name = one_of("method", name, [*METHODS, "FILE.py:FUNCTION"])
        return NamedMethod(name, METHODS[name], our_code())
    path = Path(file).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py" or "." in path.stem:
        raise UserError(f"There is no Python file {file}. Write --method FILE.py:FUNCTION.")
    module, code = users_code(path)
    function = getattr(module, function_name, None)
    if not callable(function):
        problem = f"{file} has no function {function_name}"
        raise UserError(f"{problem}. Write --method FILE.py:FUNCTION.")
    return NamedMethod(f"{path.name}:{function_name}", function, code)


# ---- Fingerprints. They are cached, so that a file edited during a run does not rename it. -------


@cache
def our_code() -> str:
    trees = [without_messages(parse(ROOT / name)) for name in OUR_FILES]
    return digest(map(ast.unparse, trees))


@cache
def users_code(path: Path) -> tuple[ModuleType, str]:
    """A file's module, and the fingerprint of that file, of its imports and of our code."""
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    module = import_module(path.stem)
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise UserError(f"Python has loaded another {path.stem} already. Rename {path.name}.")
    return module, digest([our_code(), fingerprint(users_files(path.stem, seen=set()))])


def fingerprint(files: Iterable[Path]) -> str:
    return digest(ast.unparse(parse(file)) for file in files)


def parse(file: Path) -> ast.Module:
    """A file's syntax tree, which has no comments or layout. We drop its docstrings too."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, WITH_DOCSTRINGS) and ast.get_docstring(node):
            del node.body[0]
    return tree


def without_messages(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id=name)) if name in MESSAGE_CALLS:
                node.args = []
            case ast.Call(func=ast.Name(id="setting")):
                del node.args[1:2]  # its help
            case ast.Assign(targets=[ast.Name(id=name)]) if name in MESSAGE_NAMES:
                node.value = ast.Constant("")
    return tree


# ---- The user's own files. -----------------------------------------------------------------------


def users_files(module: str, seen: set[Path]) -> Iterator[Path]:
    """A module's file and those that it imports, anywhere in it, unless they are a library's."""
    spec = spec_of(module)
    if spec is None:
        return
    file = Path(spec.origin or "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    is_first = not seen  # the method's own file counts wherever it lies
    if file.suffix != ".py" or file in seen or (is_installed and not is_first):
        return
    seen.add(file)
    yield file
    for name in imported_names(parse(file), package=spec.parent):
        parts = name.split(".")
        for count in range(1, len(parts) + 1):  # importing a.b.c imports a and a.b too
            yield from users_files(".".join(parts[:count]), seen)


def spec_of(module: str) -> ModuleSpec | None:
    if module.partition(".")[0] in {"rteafor", *sys.stdlib_module_names}:
        return None
    try:
        return find_spec(module)
    except (ImportError, ValueError):  # it is a name within a module, or is not installed
        return None


def imported_names(tree: ast.Module, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or node.level == 0):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
