"""Print command results and errors, and prompt for confirmation."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import typer

from treeshot.errors import BadInput

MAX_LISTED_ITEMS = 10


def print_report(as_json: bool, data: Any, text: str) -> None:
    print(json.dumps(data, indent=2, default=str) if as_json else text)


def exit_on_errors(errors: Sequence[str]) -> None:
    """Print `errors` to standard error and exit with status 1, unless `errors` is empty."""
    if errors:
        print("\n".join(errors), file=sys.stderr)
        raise typer.Exit(1)


def format_counts(**counts: int) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "0 examples"


def confirm_deletion(description: str) -> None:
    if not sys.stdin.isatty():
        raise BadInput(f"this would delete {description}: add --yes to confirm")
    typer.confirm(f"Delete {description}?", abort=True, err=True)


def format_truncated_list(lines: Sequence[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:MAX_LISTED_ITEMS])
    if len(lines) > MAX_LISTED_ITEMS:
        yield f"  and {len(lines) - MAX_LISTED_ITEMS:,} more, which --json lists"
