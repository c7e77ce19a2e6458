"""Which column holds the documents, which the summaries, and which the ids.

Names are always matched through `plain`. Two columns that match the same name are refused.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from ...support.flags import Reading
from ...support.messages import UserError, one_line

SOURCES = {"document", "article", "text", "dialogue", "source", "src", "input", "body", "content"}
TARGETS = {"summary", "highlights", "target", "tgt", "output", "abstract", "tldr", "reference"}


def plain(name: str) -> str:
    """Without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold()


def unnumbered(name: str) -> str:
    return plain(name).rstrip("0123456789")


def column_named(name: str, header: Sequence[str], where: str) -> str | None:
    """The one column that has this name, however it is spelled."""
    found = [column for column in header if plain(column) == name]
    if len(found) > 1:
        raise UserError(f"{where}: {listed(found)} could each be the {name}. Rename all but one.")
    return found[0] if found else None


class Layout(NamedTuple):
    """The names of one table's columns."""

    source: str | None
    targets: list[str]
    id: str | None


@dataclass(frozen=True)
class Columns(Reading):
    """The flags for reading, what a command wants of a table, and the names that they match."""

    needs_documents: bool = True
    reads_summaries: bool = True
    shows_guess: bool = False  # whether to print the columns that were found by name

    def sources(self, header: Sequence[str]) -> list[str]:
        typed = self.source_column
        if typed and typed in header:
            return [name for name in header if name == typed]
        wanted = {plain(typed)} if typed else SOURCES - {plain(self.target_column)}
        return [name for name in header if plain(name) in wanted]

    def targets(self, header: Sequence[str]) -> list[str]:
        """One split's `summary` may be another's `summary1`, `summary2` and `summary3`."""
        typed = self.target_column
        if typed and typed in header:
            return [name for name in header if name == typed]
        if typed:
            wanted = {plain(typed), *map(plain, typed.split(","))}
        else:
            wanted = TARGETS - {plain(self.source_column)}
        by_number = sorted(header, key=lambda name: (len(plain(name)), plain(name)))  # 9, then 10
        exact = [name for name in by_number if plain(name) in wanted]
        with_numbers = [name for name in by_number if unnumbered(name) in wanted]
        stems = set(map(unnumbered, wanted)) - {""}
        without_number = [name for name in by_number if plain(name) in stems]
        return exact or with_numbers or without_number

    def known(self, header: Sequence[str]) -> int:
        """How many kinds of column it names: documents, summaries, ids and predictions."""
        others = {"id", "prediction"}.intersection(map(plain, header))
        return bool(self.sources(header)) + bool(self.targets(header)) + len(others)

    def find(self, header: Sequence[str], where: str) -> Layout:
        sources = self.sources(header)
        if len(sources) != 1 and self.needs_documents:
            raise unclear(where, "document", sources, header)
        source = sources[0] if len(sources) == 1 else None
        targets = self.find_targets(header, where) if self.reads_summaries else []
        if source in targets:
            raise UserError(f"{source!r} is named as both columns. Change --target-column.")
        return Layout(source, targets, column_named("id", header, where))

    def find_targets(self, header: Sequence[str], where: str) -> list[str]:
        targets = self.targets(header)
        found = set(map(plain, targets))
        typed = []  # the names, where a repeated --target-column has been joined by commas
        if self.target_column and self.target_column not in header:
            typed = self.target_column.split(",")

        are_some_missing = len(targets) < len(typed) and not found.isdisjoint(map(plain, typed))
        if self.target_column and (not targets or are_some_missing):
            raise unclear(where, "summary", [], header)
        belong_together = len(set(map(unnumbered, targets))) <= 1 or len(targets) == len(typed)
        has_clash = len(found) < len(targets)
        if has_clash or not belong_together:
            raise unclear(where, "summary", targets, header)
        return targets


def listed(header: Sequence[str]) -> str:
    return one_line(", ".join(map(repr, header)), 300)


def unclear(where: str, what: str, found: Sequence[str], header: Sequence[str]) -> UserError:
    problem = f"{' or '.join(found)} could be the {what}" if found else f"no {what} column is found"
    return UserError(
        f"{where}: {problem}. The columns are {listed(header)}. Name the two to use with "
        "--source-column and --target-column. If those are no names, put a header in the first row."
    )


def pair_in(cells: Mapping[Any, object], name: str) -> tuple[object, object]:
    """The document and the summary in a row that a script gives, by the names that files use."""
    document, summary = pair_columns(tuple(map(str, cells)), name)
    return cells[document], cells[summary]


@cache
def pair_columns(header: tuple[str, ...], name: str) -> tuple[str, str]:
    with suppress(UserError):  # its remedy is a flag, and a script has none
        layout = Columns().find(header, name)
        if layout.source and layout.targets:
            return layout.source, layout.targets[0]
    remedy = "Rename the two to use as 'document' and 'summary'."
    raise UserError(f"`{name}` has the columns {listed(header)}. {remedy}")
