"""Assemble the commands into the `treeshot` application."""

import sys

import typer

from treeshot.cli import database, evaluate, serve
from treeshot.cli.demo import demo_command
from treeshot.cli.doctor import doctor_command
from treeshot.cli.kb import build, delete, documents, examples, history, stats, triples
from treeshot.errors import TreeshotError

_kb_app = typer.Typer(help="Build and manage the knowledge base.", no_args_is_help=True)
for module in (examples, documents, triples, build, stats, delete, history):
    _kb_app.add_typer(module.app)

app = typer.Typer(
    help="Improve a vision-language model's accuracy by adding solved examples to its prompts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (demo_command, serve, database, doctor_command, evaluate):
    app.add_typer(module.app)
app.add_typer(_kb_app, name="kb")


def main() -> None:
    try:
        app(prog_name="treeshot")
    except TreeshotError as error:
        from treeshot.models.contract import ModelError

        # The operator runs commands, so the model server's error text may be shown.
        sys.exit(f"treeshot: {error.detail if isinstance(error, ModelError) else error}")
