"""`kb add-documents` and `kb documents`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from treeshot.cli.options import MODEL_FLAGS, JsonFlag, with_settings
from treeshot.cli.progress import show_progress
from treeshot.cli.reporting import exit_on_errors, format_truncated_list, print_report
from treeshot.errors import BadInput

if TYPE_CHECKING:
    from treeshot.settings import Settings

app = typer.Typer()

_OUTCOMES = ("added", "updated", "unchanged")


@app.command("add-documents")
@with_settings("collection", *MODEL_FLAGS)
async def add_documents(
    settings: Settings,
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="paths", help="Files and directories. If omitted, resume pending indexing."),
    ] = None,
    graph: Annotated[
        bool, Option("--graph/--no-graph", help="Extract entities and relations now, or in a later run.")
    ] = True,
    describe: Annotated[
        bool, Option("--describe/--no-describe", help="Describe images now, or in a later run.")
    ] = True,
    prune: Annotated[
        bool, Option("--prune", help="Delete the documents whose file is no longer in these directories.")
    ] = False,
    replace: Annotated[
        bool, Option("--replace", help="Restore deleted documents, and overwrite changes made by SQL.")
    ] = False,
    base_url: Annotated[
        str | None, Option("--base-url", help="The URL at which the files are published, for citations.")
    ] = None,
    encoding: Annotated[
        str | None, Option("--encoding", help="The encoding of the new text files, if not UTF-8.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Add or update text, Markdown, HTML, PDF and image files as documents.

    The command can be interrupted and resumed. An invalid file is reported, the other files are added, and
    the exit status is 1.
    """
    from treeshot.kb_builder.documents import indexing, ingestion
    from treeshot.runtime import Runtime
    from treeshot.store import collections, documents, spaces

    if prune and not any(path.expanduser().is_dir() for path in paths or ()):
        raise BadInput("--prune needs a directory; for a removed one, use `treeshot kb delete --document`")
    collection = settings.collection
    ingestion_result = ingestion.IngestionResult()
    indexing_result = indexing.IndexingResult()
    async with Runtime(settings) as runtime:
        database = runtime.database
        encoder = runtime.encoder
        if not paths or collection in collections.list_names(database):
            spaces.get_state(database, collection).require_encoder(encoder.name)
        if paths:
            with show_progress("Reading") as advance:
                options = ingestion.IngestionOptions(prune, base_url, encoding, replace)
                ingestion_result = ingestion.ingest_documents(
                    database, collection, paths, settings.documents, options, advance
                )
        for line in format_truncated_list([f"skipped {error}" for error in ingestion_result.skipped_files]):
            print(line.strip(), file=sys.stderr)
        if ingestion_result.outcome_counts or not paths:
            scorer = runtime.models.scorer
            indexing_result = await indexing.index_documents(
                database, encoder, scorer, settings, show_progress, describe=describe, graph=graph
            )
        counts = documents.get_document_counts(database, collection)
    errors = ingestion_result.errors + indexing_result.faults
    data = {
        "collection": collection,
        **{outcome: ingestion_result.outcome_counts[outcome] for outcome in _OUTCOMES},
        "failed": len(ingestion_result.errors),
        **asdict(indexing_result),
        **counts,
        "vanished": ingestion_result.missing_names,
        "pruned": ingestion_result.pruned_names,
        "skipped": [asdict(error) for error in ingestion_result.skipped_files],
        "faults": [asdict(error) for error in errors],
    }
    print_report(as_json, data, _format_summary(data))
    exit_on_errors([str(error) for error in errors])


@app.command("documents")
@with_settings("collection")
def list_documents(settings: Settings, as_json: JsonFlag = False) -> None:
    """List a collection's documents by the names that citations and `kb delete --document` use."""
    from treeshot.store import collections, documents
    from treeshot.store.database import Database

    with Database(settings) as database:
        collections.require_collection(database, settings.collection)
        stored_documents = documents.list_documents(database, settings.collection)
    data = [
        {"name": document.name, "url": document.url, "file": document.origin} for document in stored_documents
    ]
    print_report(
        as_json,
        {"documents": data},
        "\n".join(document.name for document in stored_documents) or "No documents.",
    )


def _format_summary(data: dict[str, Any]) -> str:
    outcome_summary = ", ".join(f"{data[name]:,} {name}" for name in (*_OUTCOMES, "failed") if data[name])
    lines = [
        f"Collection {data['collection']!r}: {outcome_summary or 'no files read'}. "
        f"It has {data['documents']:,} documents with {data['passages']:,} passages and {data['pictures']:,} images.",
        f"This run embedded {data['embedded']:,} passages, described {data['described']:,} images "
        f"and found {data['triples']:,} new triples in {data['extracted']:,} passages.",
    ]
    if data["added"]:
        lines.append(
            "Requests use documents with `X-Treeshot-Sources: vector` or `hmrag`, or `serve --sources`."
        )
    if data["pruned"]:
        lines += ["Deleted, because their files are missing:", *format_truncated_list(data["pruned"])]
    if data["vanished"]:
        lines += [
            "Kept, though their files are missing; --prune deletes them:",
            *format_truncated_list(data["vanished"]),
        ]
    return "\n".join(lines)
