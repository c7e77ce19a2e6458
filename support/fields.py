"""How a setting is declared. The command's flags and the checks of keywords are made from this."""

from dataclasses import field
from math import inf
from typing import Any


def setting(default: Any, about: str, low: float | None = None, high: float = inf) -> Any:
    """A dataclass's field that users may choose: its default, its help and its limits."""
    return field(default=default, metadata={"about": about, "low": low, "high": high})
