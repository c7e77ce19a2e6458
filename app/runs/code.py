"""The code that trains a run: ours, and a method from the user's own file."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from pathlib import Path
from typing import Any

from ... import METHODS, Method
from ...support.leakage import digest
from ...support.messages import UserError
from ...support.settings import one_of

ROOT = Path(__file__).resolve().parents[2]
OURS = "rteafor.py model.py data.py beam.py convert_weights.py support/*.py app/runs/ablations.py"


def without_comments(file: Path) -> ast.Module:
    tree = ast.parse(file.read_bytes())
    node: Any
    for node in ast.walk(tree):
        has_body = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if has_body and ast.get_docstring(node):
            del node.body[0]
    return tree


def fingerprint(files: Iterable[Path]) -> str:
    """Comments, docstrings and layout do not change it."""
    return digest(ast.unparse(without_comments(file)) for file in files)


@cache  # here and below, so that it is of the code that was loaded, whatever is edited later
def our_code() -> str:
    return fingerprint(file for pattern in OURS.split() for file in sorted(ROOT.glob(pattern)))


@cache
def users_code(path: Path) -> tuple[Any, str]:
    """A file's module, and the fingerprint of all that trains with it."""
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    module = import_module(path.stem)
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise UserError(f"Python has loaded another {path.stem} already. Rename {path.name}.")
    return module, digest([our_code(), fingerprint(users_files(path.stem, set()))])


def method_of(name: str) -> tuple[str, Method, str]:
    """For a row of METHODS, or for FILE.py:FUNCTION: its name, its function and its code."""
    file, _, function = name.rpartition(":")
    if not file:
        name = one_of("method", name, [*METHODS, "FILE.py:FUNCTION"])
        return name, METHODS[name], our_code()
    path = Path(file).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py" or "." in path.stem:
        raise UserError(f"There is no Python file {file}. Write --method FILE.py:FUNCTION.")
    module, code = users_code(path)
    if not callable(method := getattr(module, function, None)):
        raise UserError(f"{file} has no function {function}. Write --method FILE.py:FUNCTION.")
    return f"{path.name}:{function}", method, code


def users_files(module: str, seen: set[Path]) -> Iterator[Path]:
    """A module's file and those that it imports, anywhere in it, unless they are a library's."""
    spec = None
    if module.partition(".")[0] not in {"rteafor", *sys.stdlib_module_names}:
        with suppress(ImportError, ValueError):  # it is a name in a module, or is not installed
            spec = find_spec(module)
    if not spec or (file := Path(spec.origin or "")).suffix != ".py" or file in seen:
        return
    if seen and {"site-packages", "dist-packages"} & set(file.parts):
        return
    seen.add(file)
    yield file
    for node in ast.walk(without_comments(file)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), spec.parent)
            names = [f"{base}.{alias.name}" for alias in node.names]
        for name in names:  # a.b.c imports a and a.b too
            for part in accumulate(name.split("."), "{}.{}".format):
                yield from users_files(part, seen)
