"""A short hash of the code that makes a run. Comments, layout and libraries are no part of it."""

import ast
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from .files import digest


@cache  # so that a file which is edited during a run does not rename it
def code_fingerprint(program: Path, method_file: Path | None = None) -> str:
    """As the files were when this process first asked."""
    return fingerprint_now(program, method_file)


def fingerprint_now(program: Path, method_file: Path | None) -> str:
    """Of these files and all that they import, at any depth."""
    codes: dict[Path, str] = {}
    for script in filter(None, [program, method_file]):
        waiting = [script]
        while waiting:
            file = waiting.pop()
            if file not in codes:
                tree = ast.parse(file.read_bytes())
                codes[file] = spelled(tree)
                waiting += imported_files(tree, file, program, home=script.parent)
    return digest(sorted(codes.values()))


def spelled(node: object) -> str:
    """A syntax tree as text that every Python agrees on, which ast.dump and ast.unparse are not.

    A later Python adds fields that older syntax leaves empty, so what is empty is left out.
    """
    if isinstance(node, list):
        return ",".join(filter(None, map(spelled, node)))
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return ""
    if isinstance(node, ast.JoinedStr):  # Python 3.12 puts empty strings into some f-strings
        return f"f({spelled([x for x in node.values if getattr(x, 'value', None) != ''])})"
    fields = [(name, x) for name, x in ast.iter_fields(node) if x not in (None, [])]
    return f"{type(node).__name__}({','.join(f'{name}=[{spelled(x)}]' for name, x in fields)})"


def imported_files(tree: ast.Module, file: Path, program: Path, home: Path) -> Iterator[Path]:
    """Imports within functions count too. Importing a.b.c imports a and a.b as well."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if level := getattr(node, "level", 0):  # a relative import
                yield from files_along(file.parents[level - 1], parts)
            elif parts[0] == "rteafor":
                yield from files_along(program.parent, parts[1:])
            elif beside_the_script := list(files_along(home, parts)):
                yield from beside_the_script
            else:
                for folder in folders_with(parts[0]):
                    if not holds_libraries(folder):
                        yield from files_along(folder, parts)


def folders_with(module: str) -> list[Path]:
    """Where Python finds a module or a package. One that is built in lies nowhere."""
    try:
        spec = find_spec(module)
    except ValueError:  # it was made in memory, as __main__ is
        return []
    if spec is None:
        return []
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations
    paths = [Path(place).resolve() for place in places or [] if place]
    return [path.parents[1] if path.name == "__init__.py" else path.parent for path in paths]


@cache
def holds_libraries(folder: Path) -> bool:
    """It is Python's own, or an installer has put packages there, as pip's --target does."""
    if folder == Path(sysconfig.get_path("stdlib")).resolve():
        return True
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def files_along(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(Path.is_file, [folder / f"{part}.py", folder / part / "__init__.py"])
        folder /= part
