"""Atomic file writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def atomic_write(path: Path) -> Iterator[TextIO]:
    """Yield a temporary text file that replaces `path` only if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("w", encoding="utf-8", newline="\n") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
