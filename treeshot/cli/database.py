"""The `migrate` and `psql` commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from treeshot.cli.options import JsonFlag, with_settings
from treeshot.cli.progress import show_progress
from treeshot.cli.reporting import exit_on_errors, print_report

if TYPE_CHECKING:
    from treeshot.settings import Settings
    from treeshot.store.database import Database

app = typer.Typer()


@app.command("migrate")
@with_settings()
def run_migrations(
    settings: Settings,
    directory: Annotated[
        Path | None, typer.Option("--dir", help="Directory of numbered .sql files to apply as well.")
    ] = None,
    embed: Annotated[
        bool, typer.Option("--embed/--no-embed", help="After --dir, embed new and changed content.")
    ] = True,
    as_json: JsonFlag = False,
) -> None:
    """Apply the pending schema migrations, and optionally your SQL migrations."""
    from treeshot.migrations import runner
    from treeshot.store.database import Database

    with Database(settings) as database:
        with database.connect_unchecked() as connection:
            applied_names = runner.apply_builtin_migrations(connection)
            for name in runner.apply_team_migrations(connection, directory) if directory else ():
                print(f"applied {name}", file=sys.stderr)  # immediately, because the next migration may fail
                applied_names.append(name)
        embedded_count, notes, errors = (
            _embed_stale_collections(settings, database, embed) if directory else (0, [], [])
        )
    lines = [f"The database is up to date. Migrations applied: {len(applied_names)}.", *notes]
    print_report(
        as_json, {"applied": applied_names, "embedded": embedded_count, "notes": notes}, "\n".join(lines)
    )
    exit_on_errors(errors)


@app.command("psql", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@with_settings()
def open_psql(settings: Settings, context: typer.Context) -> None:
    """Open psql on the database. Other arguments go to psql, such as -c SQL or -f FILE."""
    from treeshot.store import psql
    from treeshot.store.database import Database

    with Database(settings) as database:
        exit_status = psql.run_psql(database, context.args)
    raise typer.Exit(exit_status)


def _embed_stale_collections(
    settings: Settings, database: Database, embed: bool
) -> tuple[int, list[str], list[str]]:
    """Return `(embedded_count, notes, errors)`, with one note for each stale collection."""
    from treeshot.encoder import TransformerEncoder
    from treeshot.kb_builder import embedding
    from treeshot.store import spaces

    encoder = TransformerEncoder(settings.encoder, settings.device)
    with database.connect() as connection:
        stale_states = [state for state in spaces.fetch_states(connection) if state.is_stale(encoder.name)]
    embedded_count = 0
    notes = []
    errors = []
    for state in stale_states:
        if not embed or not state.accepts_encoder(encoder.name):
            notes.append(f"Collection {state.name!r} is left for `treeshot kb embed` or a running proxy.")
            continue
        with show_progress(f"embedding {state.name}") as on_progress:
            result = embedding.embed_collection(
                database, encoder, state.name, settings.retrieval, on_progress
            )
        embedded_count += result.example_count
        notes.append(
            f"Collection {state.name!r}: embedded {result.example_count:,} examples and recalibrated."
        )
        errors += [
            f"{id!r} in {state.name!r} cannot be embedded: {message}" for id, message in result.errors.items()
        ]
    return embedded_count, notes, errors
