"""`kb add-triples` and `kb remove-triples`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from treeshot.cli.options import JsonFlag, with_settings
from treeshot.cli.progress import show_progress
from treeshot.cli.reporting import confirm_deletion, exit_on_errors, format_truncated_list, print_report
from treeshot.errors import BadInput

if TYPE_CHECKING:
    from treeshot.kb_builder.triples.loading import TripleLoadResult
    from treeshot.settings import Settings
    from treeshot.store.triples import GraphCounts

app = typer.Typer()

ColumnsOption = Annotated[
    str | None,
    Option(
        "--columns",
        metavar="S,P,O",
        help="A table's subject, predicate and object columns, by name or by number.",
    ),
]
EncodingOption = Annotated[
    str | None, Option("--encoding", help="File encoding if not UTF-8, such as cp1252.")
]


@app.command("add-triples")
@with_settings("collection")
def add_triples(
    settings: Settings,
    path: Annotated[Path, Argument(metavar="path", help="A .tsv, .csv, .txt, .nt or .ttl file.")],
    name: Annotated[
        str | None,
        Option("--name", help="Identifies the file across loads. The default is its absolute path."),
    ] = None,
    replace: Annotated[
        bool, Option("--replace", help="Also override deletions, corrections and triples of unknown origin.")
    ] = False,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Load a file's triples into a collection's graph, replacing those of its previous load.

    An interrupted load changes nothing. Invalid rows are reported and skipped, and the exit status is then 1.
    """
    from treeshot.kb_builder.triples.loading import load_file
    from treeshot.store import triples
    from treeshot.store.database import Database

    with Database(settings) as database:
        with show_progress("triples") as advance:
            result = load_file(
                database,
                settings.collection,
                path,
                name=name,
                replace=replace,
                columns=_split_columns(columns),
                encoding=encoding,
                advance=advance,
            )
        counts = triples.get_graph_counts(database, settings.collection)
    details = {
        "reloaded": result.is_reload,
        "removed": result.removed_count,
        "retained": result.retained_count,
        "skipped": result.skipped_count,
        "conflicts": [conflict.triple for conflict in result.conflicts],
        "conflicting_files": [file.name for file in result.conflicting_files],
    }
    _report_file(settings, result, counts, "added", details, _describe_load(result), as_json)


@app.command("remove-triples")
@with_settings("collection")
def remove_triples(
    settings: Settings,
    path: Annotated[
        Path | None,
        Argument(metavar="path", help="A loaded file or its --name, or any file of triples to remove."),
    ] = None,
    subject: Annotated[str | None, Option("--subject", help="Remove the triples with this subject.")] = None,
    predicate: Annotated[
        str | None, Option("--predicate", help="Remove the triples with this predicate.")
    ] = None,
    object: Annotated[str | None, Option("--object", help="Remove the triples with this object.")] = None,
    everything: Annotated[
        bool, Option("--all", help="Remove all added triples, except those that documents support.")
    ] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Skip the confirmation prompt for --all.")] = False,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove the triples of a file, or those that match all of --subject, --predicate and --object."""
    from treeshot.kb_builder.triples.loading import remove_file_triples
    from treeshot.store import collections, triples
    from treeshot.store.database import Database

    if bool(path) + bool(subject or predicate or object) + everything != 1:
        raise BadInput("give either a file, or any of --subject, --predicate and --object, or --all")
    name = settings.collection
    with Database(settings) as database:
        collections.require_collection(database, name)
        if path:
            with show_progress("triples") as advance:
                result = remove_file_triples(
                    database, name, path, columns=_split_columns(columns), encoding=encoding, advance=advance
                )
            return _report_file(
                settings, result, triples.get_graph_counts(database, name), "removed", {}, [], as_json
            )
        if everything:
            if not yes:
                confirm_deletion(f"every triple that was added to {name!r}")
            removed_count = triples.delete_stated_triples(database, name)
        else:
            removed_count = triples.delete_matching_triples(database, name, subject, predicate, object)
        remaining_count = triples.get_triple_count(database, name)
    text = f"Removed {removed_count:,} triples from {name!r}, which has {remaining_count:,} left."
    return print_report(
        as_json, {"collection": name, "removed": removed_count, "triples": remaining_count}, text
    )


def _split_columns(columns: str | None) -> list[str]:
    return [column.strip() for column in columns.split(",")] if columns else []


def _describe_load(result: TripleLoadResult) -> list[str]:
    lines = []
    if result.is_reload:
        lines.append(f"This replaces the file's previous load: removed {result.removed_count:,} triples.")
    elif result.removed_count:
        lines.append(f"Removed {result.removed_count:,} triples that conflict with the file.")
    if result.retained_count:
        lines.append(
            f"Kept {result.retained_count:,} triples of the previous load, which may be in the failed rows."
        )
    if result.skipped_count:
        lines.append(
            f"Skipped {result.skipped_count:,} triples that were deleted or corrected. --replace restores them."
        )
    if result.conflicts:
        lines.append(
            f"Kept {len(result.conflicts):,} triples that are not in the file, although it has their subject and "
            "predicate or once had them. --replace removes them:"
        )
        labels = {"correction": "corrected in SQL", "unknown": "origin unknown"}
        lines += format_truncated_list(
            [f"{' | '.join(conflict.triple)} ({labels[conflict.origin]})" for conflict in result.conflicts]
        )
    if result.conflicting_files:
        lines.append(
            "These earlier loads give other objects for the same subjects and predicates, and were kept. "
            "If this file supersedes one, pass it to `treeshot kb remove-triples`:"
        )
        lines += format_truncated_list(
            [
                f"{file.name} --columns {','.join(file.columns)}" if file.columns else file.name
                for file in result.conflicting_files
            ]
        )
    if result.untyped_object:
        lines.append(
            f"Objects such as {result.untyped_object!r} are kept as names. For queries to compare them, "
            "write numbers as 1200.5 and dates as 1979-05-25."
        )
    return lines


def _report_file(
    settings: Settings,
    result: TripleLoadResult,
    counts: GraphCounts,
    verb: str,
    details: dict[str, Any],
    detail_lines: list[str],
    as_json: bool,
) -> None:
    name = settings.collection
    data = {
        "collection": name,
        "read": result.read_count,
        verb: result.changed_count,
        **details,
        "failed": result.failed_count,
        "first": result.first_triple,
        "untyped": result.untyped_object,
        **asdict(counts),
        "faults": [asdict(error) for error in result.errors],
    }
    lines = [
        f"Read {result.read_count:,} triples and {verb} {result.changed_count:,}. "
        f"The first was {tuple(result.first_triple)}."
        if result.first_triple
        else f"{verb.capitalize()} {result.changed_count:,} triples.",
        *detail_lines,
        f"Collection {name!r} has {counts.triples:,} triples, {counts.entities:,} entities "
        f"and {counts.predicates:,} predicates.",
    ]
    if name in settings.sparql.endpoints:
        lines.append("Its questions go to the endpoint in the settings, which does not see these triples.")
    print_report(as_json, data, "\n".join(lines))
    if result.failed_count:
        exit_on_errors(
            [
                f"{result.failed_count:,} rows could not be used:",
                *format_truncated_list([str(error) for error in result.errors]),
            ]
        )
