"""Embed, caption and extract triples from a collection's pending passages. Each step is resumable."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from treeshot.encoder import Encoder
from treeshot.errors import TreeshotError
from treeshot.kb_builder import embedding
from treeshot.kb_builder.documents import captioning
from treeshot.kb_builder.progress import ProgressCallback
from treeshot.kb_builder.readers.source import RowError
from treeshot.kb_builder.triples import extraction
from treeshot.models.contract import Model
from treeshot.settings import Settings
from treeshot.store import passages
from treeshot.store.database import Database

ProgressFactory = Callable[[str], AbstractContextManager[ProgressCallback]]


@dataclass(slots=True)
class IndexingResult:
    embedded: int = 0
    described: int = 0
    extracted: int = 0
    triples: int = 0
    faults: list[RowError] = field(default_factory=list)


async def index_documents(
    database: Database,
    encoder: Encoder,
    scorer: Model,
    settings: Settings,
    progress: ProgressFactory,
    *,
    describe: bool = True,
    graph: bool = True,
) -> IndexingResult:
    """Run the cheapest steps first, so that documents are searchable early. Scorer errors go in the result."""
    collection = settings.collection
    result = IndexingResult()

    def embed_passages() -> None:
        with progress("Embedding") as advance:
            result.embedded += embedding.embed_collection(
                database, encoder, collection, settings.retrieval, advance
            ).passage_count

    embed_passages()
    try:
        if describe:
            with progress("Describing images") as advance:
                captioning_result = await captioning.describe_images(
                    database, scorer, collection, settings.documents, advance, settings.scorer_concurrency
                )
            result.described = captioning_result.image_count
            result.faults += _describe_errors(
                database, captioning_result.errors, "an image was not described"
            )
            if captioning_result.image_count:
                embed_passages()
        if graph:
            with progress("Extracting the graph") as advance:
                extraction_result = await extraction.extract_triples(
                    database, scorer, collection, settings, advance
                )
            result.extracted = extraction_result.passage_count
            result.triples = extraction_result.triple_count
            result.faults += _describe_errors(
                database, extraction_result.errors, "a passage is not in the graph"
            )
    except TreeshotError as error:
        result.faults.append(RowError("stopped", str(error)))
        embed_passages()
    return result


def _describe_errors(database: Database, errors_by_key: dict[int, str], outcome: str) -> list[RowError]:
    evidence_items = passages.load_evidence(database, errors_by_key).items()
    return [
        RowError(item.citations[0].document, f"{outcome}: {errors_by_key[key]}")
        for key, item in evidence_items
    ]
