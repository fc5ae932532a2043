"""Extract triples from a collection's passages into its graph."""

import asyncio
from dataclasses import dataclass, field

from treeshot.kb_builder.progress import ProgressCallback, ignore_progress
from treeshot.kb_builder.triples import facts
from treeshot.kb_builder.worker_pool import process_concurrently
from treeshot.models.contract import Model
from treeshot.settings import Settings
from treeshot.store import extractions
from treeshot.store.database import Database


@dataclass(slots=True)
class ExtractionResult:
    passage_count: int = 0
    triple_count: int = 0
    errors: dict[int, str] = field(default_factory=dict)
    """Model rejection messages by passage key. The next run retries these passages."""


async def extract_triples(
    database: Database,
    model: Model,
    collection: str,
    settings: Settings,
    advance: ProgressCallback = ignore_progress,
) -> ExtractionResult:
    """Extract triples from the pending passages of `collection`, committing each passage separately.

    Model outages propagate; the next run resumes with the remaining passages.
    """
    keys = await asyncio.to_thread(extractions.list_pending_keys, database, collection)
    result = ExtractionResult()

    async def process_passage(key: int) -> None:
        if passage := await asyncio.to_thread(extractions.get_pending_passage, database, key):
            triples = await facts.extract_facts(model, passage)
            added_count = await asyncio.to_thread(
                extractions.save_extraction, database, collection, key, triples, model.name
            )
            result.passage_count += added_count is not None
            result.triple_count += added_count or 0

    result.errors = await process_concurrently(keys, process_passage, settings.scorer_concurrency, advance)
    return result
