"""The `kb stats` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treeshot.cli.options import JsonFlag, with_settings
from treeshot.cli.reporting import MAX_LISTED_ITEMS, format_counts, format_truncated_list, print_report

if TYPE_CHECKING:
    from treeshot.settings import Settings

app = typer.Typer()


@app.command("stats")
@with_settings("collection")
def show_stats(
    settings: Settings,
    sample: Annotated[
        int,
        typer.Option("--sample", min=0, help="Number of examples to check for near-identical neighbours."),
    ] = 2000,
    as_json: JsonFlag = False,
) -> None:
    """Show a collection's counts, duplicates, and near-identical examples whose answers conflict."""
    from treeshot.store import collections, statistics
    from treeshot.store.database import Database

    with Database(settings) as database:
        names = collections.list_names(database)
        if settings.collection not in (*names, "default"):
            raise collections.UnknownCollectionError(settings.collection)
        data = statistics.describe_collection(database, settings.collection, sample) | {"collections": names}
    print_report(as_json, data, "\n".join(_format_stats(data)))


def _format_stats(data: dict[str, Any]) -> Iterator[str]:
    yield f"Collection {data['collection']!r}: {data['examples']:,} examples, {data['images']:,} images"
    reasoning_counts = (f"{count:,} {kind.replace('_', ' ')}" for kind, count in data["reasoning"].items())
    yield f"Reasoning: {', '.join(reasoning_counts)}"
    if data["documents"]:
        yield (
            f"Documents: {data['documents']:,}, with {data['passages']:,} passages and {data['pictures']:,} "
            f"images, of which {data['undescribed']:,} have no description yet"
        )
    if data["graph"]["triples"]:
        yield f"Graph: {format_counts(**data['graph'])}"
    if (data["examples"] or data["passages"]) and not data["encoders"]:
        yield "Not embedded: run `treeshot kb embed`"
    for space in data["encoders"]:
        yield (
            f"{space['encoder']}: {space['embedded']:,} embedded, {space['waiting']:,} waiting, "
            f"{len(space['faults']):,} broken, calibration {'current' if space['calibrated'] else 'stale'}"
        )
        if data["passages"]:
            yield f"  passages: {space['passages_embedded']:,} embedded, {space['passages_waiting']:,} waiting"
        yield from format_truncated_list([f"{id!r}: {cause}" for id, cause in space["faults"].items()])
    yield f"Groups of duplicates: {len(data['duplicates']):,}"
    yield from format_truncated_list(
        [", ".join(map(repr, ids[:MAX_LISTED_ITEMS])) for ids in data["duplicates"]]
    )
    checked_count = data["checked_for_near_identical"]
    yield (
        f"Pairs with conflicting answers: {len(data['conflicts']):,} "
        f"({checked_count:,} examples checked for near-duplicates)"
    )
    pairs = (zip(pair["ids"], pair["answers"], strict=True) for pair in data["conflicts"])
    yield from format_truncated_list(
        [" but ".join(f"{id!r} says {answer!r}" for id, answer in pair) for pair in pairs]
    )
    if other_collections := [name for name in data["collections"] if name != data["collection"]]:
        yield f"Other collections: {', '.join(map(repr, other_collections))}"
