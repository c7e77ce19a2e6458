"""Reads the docs, so that tests check the very figures that they print."""

import re

import tiny


def read(name):
    return (tiny.ROOT / name).read_text(encoding="utf-8")


def table(page, header):
    """The body of the table whose first line begins so, as rows of plain cells."""
    lines = page[page.index(header) :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip(" `*") for cell in line.split("|")[1:-1]] for line in lines]


def numbers(*cells):
    return [float(x.replace("−", "-")) for x in re.findall(r"−?\d+(?:\.\d+)?", " ".join(cells))]


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", read(name), re.DOTALL)
