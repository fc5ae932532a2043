"""Report progress on standard error: a bar on a terminal, otherwise a line every 10 seconds."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from treeshot.kb_builder.progress import ProgressCallback


@contextmanager
def show_progress(label: str) -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, disable=not console.is_terminal, speed_estimate_period=300
    ) as bar:
        task = bar.add_task(label, total=None)
        last_logged_at = 0.0

        def update_progress(completed: int, total: int | None) -> None:
            nonlocal last_logged_at
            bar.update(task, completed=completed, total=total)
            if not console.is_terminal and (time.monotonic() - last_logged_at > 10 or completed == total):
                last_logged_at = time.monotonic()
                remaining_seconds = bar.tasks[0].time_remaining
                total_suffix = "" if total is None else f"/{total}"
                print(
                    f"{label}: {completed}{total_suffix}"
                    + (f", {timedelta(seconds=remaining_seconds)} left" if remaining_seconds else ""),
                    file=sys.stderr,
                )

        yield update_progress
