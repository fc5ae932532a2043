"""`kb delete`."""

from typing import TYPE_CHECKING, Annotated

import typer

from treeshot.cli.options import JsonFlag, with_settings
from treeshot.cli.reporting import confirm_deletion, exit_on_errors, format_counts, print_report
from treeshot.errors import BadInput

if TYPE_CHECKING:
    from treeshot.settings import Settings

app = typer.Typer()


@app.command("delete")
@with_settings("collection")
def delete_content(
    settings: Settings,
    ids: Annotated[list[str] | None, typer.Argument(metavar="ids", help="The examples to delete.")] = None,
    document_names: Annotated[
        list[str] | None,
        typer.Option("--document", help="A document to delete, by name, file path or directory path."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Delete the whole collection.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not prompt before deleting a collection or a directory.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete examples by id, documents, or a whole collection."""
    from treeshot.store import collections, documents, examples, spaces, triples
    from treeshot.store.database import Database

    if bool(ids or document_names) == everything:
        raise BadInput("give either the ids of examples or --document, or --all for the whole collection")
    with Database(settings) as database:
        collection = spaces.get_state(database, settings.collection).name
        stored_documents = documents.list_documents(database, collection)
        triple_count = triples.get_triple_count(database, collection)
        matches_by_argument = {
            argument: documents.resolve_document_names(stored_documents, argument)
            for argument in document_names or ()
        }
        if everything:
            counts = {
                "examples": examples.count_examples(database, collection),
                "documents": len(stored_documents),
                "triples": triple_count,
            }
            if not yes:
                confirm_deletion(f"collection {collection!r} and its {format_counts(**counts)}")
            collections.delete_collection(database, collection)
            deleted_ids = set()
        else:
            names_to_delete = {document for matches in matches_by_argument.values() for document in matches}
            if not yes and any(len(matches) > 1 for matches in matches_by_argument.values()):
                confirm_deletion(f"{len(names_to_delete):,} documents")
            deleted_ids = set(examples.delete_examples(database, collection, ids or (), "kb delete"))
            counts = {
                "examples": len(deleted_ids),
                "documents": len(documents.delete_documents(database, collection, names_to_delete)),
            }
            counts["triples"] = max(0, triple_count - triples.get_triple_count(database, collection))
    missing_ids = [example_id for example_id in ids or () if example_id not in deleted_ids]
    unknown_documents = [argument for argument, matches in matches_by_argument.items() if not matches]
    data = {"deleted": counts["examples"], "missing": missing_ids + unknown_documents}
    data |= {kind: counts[kind] for kind in ("documents", "triples") if counts[kind]}
    summary = f"Deleted {format_counts(**counts)} from {collection!r}."
    if counts["examples"]:
        summary += " The examples stay in its history, for `kb restore`, until `kb purge`."
    print_report(as_json, data, summary)
    exit_on_errors(
        [
            f"{collection!r} has no example {example_id!r}"
            + ("; a document needs --document" if stored_documents else "")
            for example_id in missing_ids
        ]
        + [
            f"{collection!r} has no document {argument!r}: `treeshot kb documents` lists them"
            for argument in unknown_documents
        ]
    )
