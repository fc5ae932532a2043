"""The `kb embed` and `kb reason` commands."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from treeshot.cli.options import MODEL_FLAGS, JsonFlag, with_settings
from treeshot.cli.progress import show_progress
from treeshot.cli.reporting import exit_on_errors, format_counts, print_report

if TYPE_CHECKING:
    from treeshot.settings import Settings

app = typer.Typer()


@app.command("embed")
@with_settings("collection")
def run_embedding(
    settings: Settings,
    drop_others: Annotated[
        bool, typer.Option("--drop-others", help="Afterwards, drop the vectors of every other encoder.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Embed new and changed content, or all content if the encoder is new, and recalibrate."""
    from treeshot.encoder import TransformerEncoder
    from treeshot.kb_builder import embedding
    from treeshot.store import spaces
    from treeshot.store.database import Database

    collection = settings.collection
    encoder = TransformerEncoder(settings.encoder, settings.device)
    with Database(settings) as database:
        with show_progress("embedding") as on_progress:
            result = embedding.embed_collection(
                database,
                encoder,
                collection,
                settings.retrieval,
                on_progress,
                recalibrate=False,
                new_encoder=True,
            )
        # Unconditional, because the retrieval settings that the calibration depends on may have changed.
        embedding.calibrate_collection(database, encoder.name, collection, settings.retrieval)
        dropped_encoders = spaces.drop_other_spaces(database, collection, encoder.name) if drop_others else []
        other_encoders = [
            encoder_name
            for encoder_name in spaces.get_state(database, collection).spaces
            if encoder_name != encoder.name
        ]
    lines = [
        f"Embedded {format_counts(examples=result.example_count, passages=result.passage_count)} "
        f"of {collection!r} with {encoder.name}.",
        *(f"Dropped the vectors of {encoder_name}." for encoder_name in dropped_encoders),
        *(
            f"Kept the vectors of {encoder_name}; --drop-others removes them."
            for encoder_name in other_encoders
        ),
    ]
    data = {
        "embedded": result.example_count,
        "encoder": encoder.name,
        "faults": result.errors,
        "dropped": dropped_encoders,
    }
    print_report(as_json, data | {"passages": result.passage_count}, "\n".join(lines))
    exit_on_errors([f"{id!r} cannot be embedded: {cause}" for id, cause in result.errors.items()])


@app.command("reason")
@with_settings("collection", *MODEL_FLAGS)
async def generate_reasoning(
    settings: Settings,
    limit: Annotated[
        int | None, typer.Option("--limit", min=0, help="Stop after this many examples.")
    ] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="Also retry examples whose reasoning failed verification.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Generate and verify reasoning with the scorer for the examples that have none.

    The command can be interrupted and resumed, and can run on several machines concurrently.
    """
    from treeshot.kb_builder.rationales import backfill
    from treeshot.runtime import Runtime
    from treeshot.store import collections

    collection = settings.collection
    async with Runtime(settings) as runtime:
        collections.require_collection(runtime.database, collection)
        with show_progress("Reasoning") as on_progress:
            result = await backfill.backfill_rationales(
                runtime.database,
                runtime.models.scorer,
                collection,
                settings.reasoning,
                on_progress,
                limit=limit,
                retry=retry,
                seed=settings.seed,
            )
    summary = (
        f"Collection {collection!r}: {result.verified} given verified reasoning, {result.unverified} left without "
        f"because none verified, {result.remaining} still to try."
    )
    print_report(as_json, asdict(result), summary)
    exit_on_errors([f"example {id!r}: {cause}" for id, cause in result.refused.items()])
