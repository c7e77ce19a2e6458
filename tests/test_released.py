"""A program that was written against a release still runs."""

import json

import pages
import surface

import rteafor

RELEASED = json.loads(pages.read("tests/stored/surface.json"))


def accepts(now, before):
    """Whether every call that the old arguments allowed is a call that the new ones allow."""
    now, before = now.split(), before.split()
    names = [argument.strip("*=") for argument in now]
    for place, argument in enumerate(before):
        name = argument.strip("*=")
        if name not in names or argument.endswith("=") > now[names.index(name)].endswith("="):
            return False
        if argument[0] != "*" and now[place].rstrip("=") != name:
            return False
    old = {argument.strip("*=") for argument in before}
    return all(x.endswith("=") or name in old for name, x in zip(names, now, strict=True))


def test_what_counts_as_a_break():
    assert accepts("a b= c= *d=", "a b=") and accepts("a b=", "a *b")
    assert not any(accepts(now, "a b=") for now in ("a", "a b", "a c= b=", "a *b=", "a b= *c"))


def test_every_released_name_argument_and_flag_is_still_there():
    now = surface.surface()
    assert [name for name in RELEASED if name not in now] == []
    assert [name for name in RELEASED if not accepts(now[name], RELEASED[name])] == []
    assert all(hasattr(rteafor, name) for name in ("load", "Search", "Summarizer", "Batch"))
