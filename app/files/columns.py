"""Which column holds the documents, which the summaries, and which the ids."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..console import UserError, one_line

SOURCES = {"document", "article", "text", "dialogue", "source", "src", "input", "body", "content"}
TARGETS = {"summary", "highlights", "target", "tgt", "output", "abstract", "tldr", "reference"}


def plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold()


def unnumbered(name: str) -> str:
    return plain(name).rstrip("0123456789")


class Columns(NamedTuple):
    """What the user typed about them. A missing name is looked for among the usual ones."""

    source: str | None = None
    target: str | None = None  # one name, or several with commas between them
    summary_list: str | None = None  # what a summary that is a list holds
    has_summaries: bool = True  # false where only the documents are wanted

    def sources(self, header: Sequence[str]) -> list[str]:
        if self.source in header:
            return [name for name in header if name == self.source]
        wanted = {plain(self.source)} if self.source else SOURCES - {plain(self.target or "")}
        return [name for name in header if plain(name) in wanted]

    def targets(self, header: Sequence[str]) -> list[str]:
        """One split's `summary` may be another's `summary1`, `summary2` and `summary3`."""
        if self.target in header:
            return [name for name in header if name == self.target]
        wanted = TARGETS - {plain(self.source or "")}
        if self.target:
            wanted = {plain(name) for name in (self.target, *self.target.split(","))}
        header = sorted(header, key=lambda name: (len(plain(name)), plain(name)))  # by number
        return (
            [name for name in header if plain(name) in wanted]
            or [name for name in header if unnumbered(name) in wanted]
            or [name for name in header if plain(name) and plain(name) in map(unnumbered, wanted)]
        )

    def find(self, header: Sequence[str], where: str) -> tuple[str, list[str], str | None]:
        """The column of the documents, those of the summaries, and that of the ids if any."""
        sources, targets = self.sources(header), self.targets(header) if self.has_summaries else []
        if len(sources) != 1:
            raise unclear(where, "document", sources, header)
        typed = self.target.split(",") if self.target and self.target not in header else []
        is_one_set = len(set(map(unnumbered, targets))) <= 1 or len(targets) == len(typed)
        is_partial = len(targets) < len(typed) and set(map(plain, targets)) & set(map(plain, typed))
        is_missing = self.target and (is_partial or not targets)
        if is_missing or not is_one_set or len(set(map(plain, targets))) < len(targets):
            raise unclear(where, "summary", [] if is_missing else targets, header)
        if sources[0] in targets:
            raise UserError(f"{sources[0]!r} is named as both columns. Change --target-column.")
        return sources[0], targets, next((name for name in header if plain(name) == "id"), None)


def listed(header: Sequence[str]) -> str:
    return one_line(", ".join(map(repr, header)), 300)


def unclear(where: str, what: str, found: Sequence[str], header: Sequence[str]) -> UserError:
    problem = f"{' or '.join(found)} could be the {what}" if found else f"no {what} column is found"
    return UserError(
        f"{where}: {problem}. The columns are {listed(header)}. "
        "Name the two to use with --source-column and --target-column."
    )
