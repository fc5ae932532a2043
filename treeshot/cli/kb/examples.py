"""The `kb import` and `kb export` commands."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from treeshot.cli.options import JsonFlag, with_settings
from treeshot.cli.progress import show_progress
from treeshot.cli.reader_options import SourceOpener, with_source_opener
from treeshot.cli.reporting import exit_on_errors, format_counts, format_truncated_list, print_report
from treeshot.errors import BadInput

if TYPE_CHECKING:
    from treeshot.kb_builder.examples.importing import ImportResult
    from treeshot.settings import Settings
    from treeshot.store.database import Database
    from treeshot.store.examples import ExampleRecord

app = typer.Typer()

_OUTCOMES = ("added", "updated", "unchanged", "kept", "kept_deleted", "repeated", "failed")


@app.command("import")
@with_settings("collection")
@with_source_opener
def import_examples(
    settings: Settings,
    open_source: SourceOpener,
    source: Annotated[
        str, Argument(metavar="source", help="A file, a directory, or a Hugging Face data set's owner/name.")
    ],
    embed: Annotated[
        bool, Option("--embed/--no-embed", help="Embed now, or leave it to `kb embed` or a running proxy.")
    ] = True,
    dry_run: Annotated[bool, Option("--dry-run", help="Report the changes without applying them.")] = False,
    replace: Annotated[
        bool,
        Option("--replace", help="Overwrite stored examples and corrections, and add deleted ones again."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Store and embed solved examples from JSONL, JSON, CSV, TSV, xlsx, Parquet, a directory or the hub.

    Invalid rows are reported and skipped; the exit status is then 1.
    """
    from treeshot.kb_builder.examples import importing
    from treeshot.kb_builder.examples.merging import ImportMerger, build_origin_name
    from treeshot.kb_builder.export.directory import is_export, read_exported_defaults
    from treeshot.store.database import Database

    example_source = open_source(source)
    defaults = read_exported_defaults(Path(source))
    origin = build_origin_name(source, open_source.options)
    if not 1 <= len(settings.collection) <= 200:
        raise BadInput(f"a collection's name must have 1 to 200 characters, got {len(settings.collection)}")
    with Database(settings) as database:
        merger = ImportMerger(
            database, settings.collection, origin, replace, dry_run, is_export(Path(source))
        )
        is_blank = dry_run and _is_database_uninitialised(database, settings)
        with show_progress("Checking" if dry_run else "Storing") as on_progress:
            result = importing.import_source(
                example_source,
                (lambda batch: ["added"] * len(batch)) if is_blank else merger.write_batch,
                on_progress,
                lambda row_error: print(row_error, file=sys.stderr),
                merger.write_deferred,
            )
        embedded_count = 0
        if result.counts.total() > result.counts["failed"] and not dry_run:
            if defaults:
                _import_defaults(database, settings.collection, defaults, replace)
            embedded_count = embed_with_progress(database, settings) if embed else 0
    data = {name: result.counts[name] for name in _OUTCOMES} | {
        "collection": settings.collection,
        "dry_run": dry_run,
        "embedded": embedded_count,
        "kept_ids": result.kept_ids,
        "faults": [asdict(row_error) for row_error in result.errors],
    }
    print_report(
        as_json,
        data | ({"samples": result.samples} if dry_run else {}),
        _format_import_summary(result, settings, dry_run),
    )
    if result.errors:
        raise typer.Exit(1)


def _is_database_uninitialised(database: Database, settings: Settings) -> bool:
    """Return whether the database has no schema, without creating the database or the schema."""
    from treeshot.migrations import runner

    if database.embedded_server and not any(settings.data_dir.expanduser().glob("*")):
        return True
    with database.connect_unchecked() as connection:
        return runner.is_uninitialized(connection)


def _import_defaults(database: Database, collection: str, defaults: dict[str, Any], replace: bool) -> None:
    from treeshot.settings.selection import parse_source_names
    from treeshot.store import collections

    # Listing `web` permits sending questions to a search service, which is the importing operator's decision.
    if "web" in (sources := parse_source_names(defaults.get("sources")) or ()):
        defaults = defaults | {"sources": [name for name in sources if name != "web"]}
        print("web was omitted from the default sources; add it with `treeshot defaults`", file=sys.stderr)
    stored_defaults = collections.get_defaults(database, collection)
    if replace or not stored_defaults:
        collections.set_defaults(database, collection, defaults)
    elif stored_defaults != defaults:
        print(f"kept the defaults of {collection!r}; --replace sets them to {defaults}", file=sys.stderr)


def embed_with_progress(database: Database, settings: Settings) -> int:
    from treeshot.encoder import TransformerEncoder
    from treeshot.kb_builder import embedding

    encoder = TransformerEncoder(settings.encoder, settings.device)
    with show_progress("Embedding") as on_progress:
        return embedding.embed_collection(
            database, encoder, settings.collection, settings.retrieval, on_progress
        ).example_count


def _format_import_summary(result: ImportResult, settings: Settings, dry_run: bool) -> str:
    counts = ", ".join(
        f"{result.counts[name]} {name.replace('_', ' ')}" for name in _OUTCOMES if result.counts[name]
    )
    summary = f"Collection {settings.collection!r}: {counts or 'no examples'}."
    if result.kept_ids:
        summary += (
            " Kept rows were changed or deleted in the collection, or stored by something other than this file."
            " --replace overwrites them:\n"
            + "\n".join(format_truncated_list([repr(id) for id in result.kept_ids]))
        )
    if not dry_run:
        return summary
    formatted_samples = [_format_sample(sample) for sample in result.samples[:3]]
    return "\n\n".join([*formatted_samples, f"Dry run; nothing was changed. {summary}"])


def _format_sample(sample: dict[str, Any]) -> str:
    from treeshot.kb_builder.examples.columns import format_value

    fields = sample | {"images": len(sample["images"]), "metadata": list(sample["metadata"])}
    return "\n".join(
        f"{name:>10}  {format_value(value)}"
        for name, value in fields.items()
        if value and name not in ("answer", "answer_object")
    )


@app.command("export")
@with_settings("collection")
def export_examples(
    settings: Settings,
    path: Annotated[Path, Argument(metavar="path", help="Output directory; with --sql, also a .sql file.")],
    sql: Annotated[
        bool, Option("--sql", help="Write a migration for `treeshot migrate --dir` or psql.")
    ] = False,
    examples_only: Annotated[
        bool, Option("--examples-only", help="Exit with status 0 even if documents or triples are omitted.")
    ] = False,
    replace: Annotated[
        bool,
        Option(
            "--replace",
            help="Overwrite an earlier export unconditionally. With --sql, the file overwrites stored examples.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Export a collection's examples, but not its documents or triples, to a directory for `kb import`.

    The exit status is 1 if documents or triples are omitted, unless --examples-only is set.
    """
    from treeshot.kb_builder.export.directory import export_to_directory, require_replaceable
    from treeshot.kb_builder.export.migration import export_to_sql
    from treeshot.store import collections, documents, examples, triples
    from treeshot.store.database import Database

    collection = settings.collection
    exported_count = 0
    with Database(settings) as database, show_progress("Exporting") as on_progress:
        defaults = collections.get_defaults(database, collection)
        total_count = examples.count_examples(database, collection)

        def iterate_records() -> Iterator[ExampleRecord]:
            nonlocal exported_count
            for exported_count, record in enumerate(examples.iterate_examples(database, collection), 1):
                yield record
                on_progress(exported_count, total_count)

        try:
            if sql:
                files = export_to_sql(iterate_records(), defaults, collection, path, replace=replace)
            else:
                if not replace:
                    require_replaceable(database, collection, path)
                files = export_to_directory(iterate_records(), defaults, collection, path)
        except OSError as error:
            raise BadInput(f"cannot write to {path}: {error}") from None
        omitted_counts = {
            "documents": documents.get_document_counts(database, collection)["documents"],
            "triples": triples.get_triple_count(database, collection),
        }
    data = {"examples": exported_count, "files": files, "left_out": omitted_counts}
    print_report(as_json, data, f"Wrote {exported_count} examples to {', '.join(map(str, files))}.")
    if any(omitted_counts.values()) and not examples_only:
        backup_instruction = (
            "run pg_dump" if settings.database else f"copy {settings.data_dir} while no treeshot is running"
        )
        exit_on_errors(
            [
                f"This is NOT a backup of {collection!r}: it lacks {format_counts(**omitted_counts)}. "
                f"For a backup, {backup_instruction}.",
                "To export only the examples, pass --examples-only.",
            ]
        )
