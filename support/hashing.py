"""One short hash, for texts, weights and code alike."""

import hashlib
from collections.abc import Iterable


def digest(parts: Iterable[str | bytes | memoryview]) -> str:
    sha256 = hashlib.sha256()
    for part in parts:
        sha256.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return sha256.hexdigest()[:16]
