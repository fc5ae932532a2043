"""Generate reasoning for a collection's examples that lack it. Workers may run concurrently."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field

from treeshot.kb_builder.progress import ProgressCallback, ignore_progress
from treeshot.kb_builder.rationales.generation import RationaleGenerator
from treeshot.kb_builder.worker_pool import process_concurrently
from treeshot.models.contract import Model, ModelError, ModelUnavailable
from treeshot.settings.reasoning import ReasoningSettings
from treeshot.store import rationales
from treeshot.store.database import Database
from treeshot.types import Example


@dataclass(slots=True)
class BackfillResult:
    verified: int = 0
    unverified: int = 0
    refused: dict[str, str] = field(default_factory=dict)
    """The model's rejection messages, by example id. The next run retries these examples."""
    remaining: int = 0


async def backfill_rationales(
    database: Database,
    model: Model,
    collection: str,
    settings: ReasoningSettings,
    advance: ProgressCallback = ignore_progress,
    *,
    limit: int | None = None,
    retry: bool = False,
    seed: int = 0,
) -> BackfillResult:
    """Generate rationales for up to `limit` examples of `collection`, committing each result separately.

    If `model` becomes unavailable, raise TreeshotError and leave the unfinished examples pending. `retry`
    also processes, with a new seed, the examples for which no rationale was verified before.
    """
    pending_count = await asyncio.to_thread(rationales.enqueue_examples, database, collection, retry)
    total_count = pending_count if limit is None else min(pending_count, limit)
    seed = secrets.randbits(31) if retry else seed
    run = _BackfillRun(database, model, collection, settings, seed, limit, total_count, advance)
    advance(0, total_count)
    await process_concurrently(
        range(total_count), run.process_next_example, settings.concurrency, run.report_progress
    )
    run.result.remaining = await asyncio.to_thread(rationales.count_pending, database, collection)
    return run.result


@dataclass(slots=True)
class _BackfillRun:
    database: Database
    model: Model
    collection: str
    settings: ReasoningSettings
    seed: int
    limit: int | None
    total: int
    advance: ProgressCallback
    result: BackfillResult = field(default_factory=BackfillResult)
    _is_queue_empty: bool = False
    _completed_elsewhere_count: int = 0
    _counted_at: float = field(default_factory=time.monotonic)

    async def process_next_example(self, _: int) -> None:
        if self._is_queue_empty:
            return
        rejection = None
        # Claim on the event loop, not in a thread, so that a cancelled worker can never leave a claim open.
        with rationales.claim_examples(self.database, self.collection) as claimed_examples:
            if not claimed_examples:
                self._is_queue_empty = True
                return
            try:
                await self._generate_rationale(claimed_examples[0])
            except ModelUnavailable:
                raise
            except ModelError as error:
                self.result.refused[claimed_examples[0].id] = error.detail
                rejection = error
        # Raised after the claim commits, or the next worker would claim the same example.
        if rejection:
            raise rejection

    async def _generate_rationale(self, example: Example) -> None:
        rationale = await RationaleGenerator(
            self.model, example, self.settings, self.seed
        ).generate_verified()
        text, score = (rationale.text, rationale.score) if rationale else ("", None)
        if rationales.save_rationale(self.database, self.collection, example, text, self.model.name, score):
            self.result.verified += bool(rationale)
            self.result.unverified += not rationale

    def report_progress(self, completed_count: int, _: int | None) -> None:
        """Include the examples that other processes completed, so that the time estimate covers the whole job."""
        if self._is_queue_empty and completed_count < self.total:
            return
        if self.limit is None and time.monotonic() - self._counted_at > 5:
            remaining_count = rationales.count_pending(self.database, self.collection)
            self._completed_elsewhere_count = max(0, self.total - remaining_count - completed_count)
            self._counted_at = time.monotonic()
        self.advance(min(completed_count + self._completed_elsewhere_count, self.total), self.total)
