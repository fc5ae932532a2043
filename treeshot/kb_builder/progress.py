"""The progress callback of long-running operations."""

from collections.abc import Callable

ProgressCallback = Callable[[int, int | None], None]
"""Called with `(completed_count, total_count)`. `total_count` is None if it is unknown."""


def ignore_progress(completed_count: int, total_count: int | None) -> None:
    pass
