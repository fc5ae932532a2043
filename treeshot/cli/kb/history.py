"""The `kb history`, `kb restore` and `kb purge` commands."""

from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from treeshot.cli.options import JsonFlag, with_settings
from treeshot.cli.reporting import confirm_deletion, exit_on_errors, print_report
from treeshot.errors import BadInput

if TYPE_CHECKING:
    from treeshot.settings import Settings
    from treeshot.store.history import ExampleChange

app = typer.Typer()

IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="ids", help="Ids of examples.")]
_LISTED_FIELDS = (
    "images",
    "question",
    "choices",
    "hint",
    "system",
    "schema",
    "answers",
    "reasoning",
    "metadata",
)


def _parse_time(text: str) -> datetime:
    """Parse an ISO 8601 timestamp, as local time if it has no offset."""
    return datetime.fromisoformat(text).astimezone()


@app.command("history")
@with_settings("collection")
def list_history(
    settings: Settings,
    ids: IdsArgument = None,
    limit: Annotated[
        int, typer.Option("--limit", min=1, max=10**9, help="Maximum number of changes to list.")
    ] = 50,
    as_json: JsonFlag = False,
) -> None:
    """List the changes to a collection's examples, or to those in ids, newest first."""
    from treeshot.store import history
    from treeshot.store.database import Database

    with Database(settings) as database:
        changes = history.list_changes(database, settings.collection, ids or (), limit + 1)
    has_more = len(changes) > limit
    lines = [_format_change(change) for change in changes[:limit]]
    if has_more:
        lines.append("There are earlier changes; a larger --limit lists them.")
    data = {"changes": [asdict(change) for change in changes[:limit]], "has_more": has_more}
    print_report(as_json, data, "\n".join(lines) or f"No changes are recorded in {settings.collection!r}.")


def _format_change(change: ExampleChange) -> str:
    from treeshot.kb_builder.examples.columns import format_value

    time = change.changed_at.astimezone().strftime("%Y-%m-%dT%H:%M:%S")
    lines = [f"{change.change}  {time}  {change.operation}  {change.id!r}  by {change.source}"]
    if change.before and change.after:
        # A version may be older than these columns.
        before, after = ({"system": "", "schema": ""} | row for row in (change.before, change.after))
        lines += [
            f"    {name}: {format_value(before[name])} -> {format_value(after[name])}"
            for name in _LISTED_FIELDS
            if before[name] != after[name]
        ]
    elif version := change.before or change.after:
        lines.append(f"    {format_value(version['question'])}: {format_value(version['answer'])}")
    return "\n".join(lines)


@app.command("restore")
@with_settings("collection")
def restore_examples(
    settings: Settings,
    ids: IdsArgument = None,
    change: Annotated[
        int | None,
        typer.Option("--change", help="Restore the version that this change of `kb history` replaced."),
    ] = None,
    since: Annotated[
        datetime | None,
        typer.Option(
            "--since", parser=_parse_time, metavar="TIME", help="Undo the updates and deletions since TIME."
        ),
    ] = None,
    embed: Annotated[
        bool,
        typer.Option("--embed/--no-embed", help="Embed now, or leave it to `kb embed` or a running proxy."),
    ] = True,
    as_json: JsonFlag = False,
) -> None:
    """Undo the latest update or deletion of the examples in ids, or restore earlier versions."""
    from treeshot.cli.kb.examples import embed_with_progress
    from treeshot.store import history
    from treeshot.store.database import Database

    if change is not None and since:
        raise BadInput("give either --change or --since, not both")
    if not ids and change is None and not since:
        raise BadInput(
            "give the ids of examples, --change or --since; `treeshot kb history` lists the changes"
        )
    collection = settings.collection
    with Database(settings) as database:
        restored_ids = history.restore_versions(database, collection, ids or (), change=change, since=since)
        embedded_count = embed_with_progress(database, settings) if restored_ids and embed else 0
    missing_ids = sorted(set(ids or ()) - set(restored_ids))
    data = {"restored": restored_ids, "missing": missing_ids, "embedded": embedded_count}
    print_report(as_json, data, f"Restored {len(restored_ids):,} examples in {collection!r}.")
    exit_on_errors(
        [f"the history of {collection!r} has no such earlier version of {id!r}" for id in missing_ids]
    )
    if not restored_ids:
        exit_on_errors(
            [f"the history of {collection!r} has no update or deletion that matches --change or --since"]
        )


@app.command("purge")
@with_settings("collection")
def purge_history(
    settings: Settings,
    ids: IdsArgument = None,
    purge_all: Annotated[bool, typer.Option("--all", help="Purge the whole collection's history.")] = False,
    until: Annotated[
        datetime | None,
        typer.Option(
            "--until", parser=_parse_time, metavar="TIME", help="Purge only the changes made before TIME."
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation prompt.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Permanently delete earlier and deleted versions of examples, and the images that only they use."""
    from treeshot.store import history
    from treeshot.store.database import Database

    if (ids and purge_all) or not (ids or purge_all or until):
        raise BadInput("give either the ids of examples, or --all or --until for the whole collection")
    collection = settings.collection
    with Database(settings) as database:
        change_count = history.purge_changes(database, collection, ids or (), until, dry_run=True)
        if change_count and not yes:
            confirm_deletion(f"{change_count:,} changes from the history of {collection!r}, permanently")
        purged_count = history.purge_changes(database, collection, ids or (), until)
    print_report(as_json, {"purged": purged_count}, f"Purged {purged_count:,} changes of {collection!r}.")
    if ids and not purged_count:
        exit_on_errors(
            [f"the history of {collection!r} has no matching change of {', '.join(map(repr, ids))}"]
        )
