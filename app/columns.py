"""Which column holds the documents, which the summaries, and which the ids."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .console import UserError, one_line

SOURCE_NAMES = {
    "document",
    "article",
    "text",
    "dialogue",
    "source",
    "src",
    "input",
    "body",
    "content",
}
TARGET_NAMES = {"summary", "highlights", "target", "tgt", "output", "abstract", "tldr", "reference"}


def plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold()


class Columns(NamedTuple):
    """The names that the user typed. A missing one is looked for among the usual names."""

    source: str | None = None
    target: str | None = None

    def candidates(self, header: Sequence[str]) -> tuple[list[str], list[str]]:
        """The columns that could be the documents, and those that could be the summaries."""

        def matches(typed: str | None, usual: set[str], taken: str | None) -> list[str]:
            if typed and typed in header:
                return [name for name in header if name == typed]
            wanted = {plain(typed)} if typed else usual - {plain(taken or "")}
            return [name for name in header if plain(name) in wanted]

        sources = matches(self.source, SOURCE_NAMES, self.target)
        return sources, matches(self.target, TARGET_NAMES, self.source)

    def find(self, header: Sequence[str], where: str) -> tuple[str, str | None, str | None]:
        """The names of the document, summary and id columns. The last two may be absent."""
        sources, targets = self.candidates(header)
        if len(sources) != 1:
            raise unclear(where, "document", sources, header)
        if len(targets) > 1 or (self.target and not targets):
            raise unclear(where, "summary", targets, header)
        if sources == targets:
            raise UserError(f"{sources[0]!r} is named as both columns. Change --target-column.")
        ids = [name for name in header if plain(name) == "id"]
        return sources[0], next(iter(targets), None), next(iter(ids), None)


def listed(header: Sequence[str]) -> str:
    return one_line(", ".join(map(repr, header)), 300)


def unclear(where: str, what: str, found: Sequence[str], header: Sequence[str]) -> UserError:
    problem = f"{' or '.join(found)} could be the {what}" if found else f"no {what} column is found"
    return UserError(
        f"{where}: {problem}. The columns are {listed(header)}. "
        "Name the two to use with --source-column and --target-column."
    )
