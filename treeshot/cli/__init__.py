"""The `treeshot` command. Each command imports its slow dependencies only when it runs."""

from treeshot.cli.application import app, main

__all__ = ["app", "main"]
