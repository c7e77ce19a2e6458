"""What a program may rely on: the five files' public names and arguments, and the flags.

python tests/surface.py > tests/stored/surface.json     in a checkout of a release
"""

import ast
import json
import sys
from importlib import import_module
from inspect import getsource, isclass, isfunction, ismethod, signature

FIVE = ["rteafor", "model", "data", "beam", "convert_weights"]


def arguments(function):
    """Each by name: "*" marks one that is a keyword only, and "=" one that has a default."""
    return " ".join(
        "*" * (p.kind is p.KEYWORD_ONLY) + name + "=" * (p.default is not p.empty)
        for name, p in signature(function).parameters.items()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    )


def defined_in(module):
    nodes = ast.parse(getsource(module)).body
    names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    for node in nodes:
        for target in getattr(node, "targets", [getattr(node, "target", None)]):
            names += [x.id for x in ast.walk(target) if isinstance(x, ast.Name)] if target else []
    return [name for name in names if not name.startswith("_")]


def surface():
    found = {}
    for module in map(import_module, FIVE):
        for name in defined_in(module):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = arguments(value) if isfunction(value) or isclass(value) else ""
            for member in vars(value) if isclass(value) else []:
                if not member.startswith("_"):
                    is_method = isfunction(it := getattr(value, member)) or ismethod(it)
                    found[f"{path}.{member}"] = arguments(it) if is_method else ""
    cli = import_module("app.cli")
    for command in cli.COMMANDS:
        flags = [flag for x in cli.parser_for(command)._actions for flag in x.option_strings]
        found[f"command {command}"] = " ".join(f"*{flag}=" for flag in flags)
    return found


if __name__ == "__main__":
    sys.path.insert(0, ".")
    print(json.dumps(surface(), indent=0))
