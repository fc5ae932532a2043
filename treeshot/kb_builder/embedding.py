"""Compute missing embeddings and refit stale calibrations."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from treeshot.encoder import Encoder
from treeshot.kb_builder.progress import ProgressCallback, ignore_progress
from treeshot.ranking import calibration
from treeshot.settings.storage import RetrievalSettings
from treeshot.store import embedding_queue, passages, spaces
from treeshot.store.database import Database
from treeshot.store.embedding_queue import EmbeddingBatch
from treeshot.store.retrieval import ExampleIndex
from treeshot.store.spaces import CollectionState, Space
from treeshot.types import Problem

EXAMPLE_BATCH_SIZE = 32
PASSAGE_BATCH_SIZE = 128  # the encoder sorts by length, so a larger batch needs less padding
_BACKGROUND_BATCH_SIZE = 4  # small, because requests share the encoder
_BACKGROUND_SLICE_SECONDS = 2
_RECALIBRATE_FRACTION = 0.02
_RECALIBRATE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class EmbeddingResult:
    example_count: int
    """The number of examples that this call embedded."""
    errors: dict[str, str]
    """The error of each example in the collection that cannot be embedded, by id."""
    passage_count: int = 0
    """The number of passages that this call embedded."""


def embed_collection(
    database: Database,
    encoder: Encoder,
    collection: str,
    settings: RetrievalSettings,
    advance: ProgressCallback = ignore_progress,
    *,
    ids: Collection[str] | None = None,
    recalibrate: bool = True,
    new_encoder: bool = False,
) -> EmbeddingResult:
    """Embed all pending examples and passages, or only the examples in `ids`.

    Also wait for the items that other workers have claimed. Unless `new_encoder` is set, reject a collection
    that has only another encoder's vectors.
    """
    state = spaces.get_state(database, collection)
    if not new_encoder:
        state.require_encoder(encoder.name)
    space = _get_or_create_space(database, encoder, state)
    example_count = passage_count = completed_count = 0
    pending_count = embedding_queue.count_queued(database, space, ids)
    counted_at = time.monotonic()
    total_count = pending_count
    while pending_count:
        advance(completed_count, total_count)
        embedded_count, claimed_count = _embed_batch(database, encoder, space, EXAMPLE_BATCH_SIZE, ids)
        if not claimed_count and ids is None:
            claimed_count = _embed_passages(database, encoder, space, PASSAGE_BATCH_SIZE)
            passage_count += claimed_count
        example_count = example_count + embedded_count
        pending_count = pending_count - claimed_count
        if not claimed_count:
            time.sleep(0.1)  # other workers hold the remaining claims, and may exit without completing them
        if pending_count <= 0 or not claimed_count or time.monotonic() - counted_at > 5:
            pending_count = embedding_queue.count_queued(database, space, ids)
            counted_at = time.monotonic()
        completed_count = max(completed_count + claimed_count, total_count - pending_count)
        total_count = completed_count + pending_count
    if total_count:
        advance(total_count, total_count)
    if ids is None:
        passages.create_indexes(database, space)
    embedding_queue.mark_finished(database, space)
    if recalibrate and (state.drift != space.calibrated_drift or calibration.is_outdated(space.calibration)):
        calibrate_collection(database, encoder.name, collection, settings)
    return EmbeddingResult(example_count, embedding_queue.get_errors(database, space), passage_count)


def embed_pending(database: Database, encoder: Encoder, settings: RetrievalSettings) -> int:
    """Embed and recalibrate each collection for a few seconds, and return the number of items claimed.

    Call it again immediately unless the result is 0. If nothing is stale, it costs one query. A collection
    that has only another encoder's vectors is skipped.
    """
    with database.connect() as connection:
        states = [state for state in spaces.fetch_states(connection) if state.accepts_encoder(encoder.name)]
    return sum(_embed_pending_in_collection(database, encoder, state, settings) for state in states)


def calibrate_collection(
    database: Database, encoder_name: str, collection: str, settings: RetrievalSettings
) -> None:
    state = spaces.get_state(database, collection)
    space = state.spaces[encoder_name]
    probes = list(
        ExampleIndex(database, encoder_name).sample_neighbours(space, calibration.PROBE_COUNT, settings)
    )
    drift = space.calibrated_drift if space.waiting else state.drift  # a partial fit stays stale
    spaces.save_calibration(
        database, space, calibration.fit_calibration(probes).model_dump(mode="json"), drift
    )


def _embed_pending_in_collection(
    database: Database, encoder: Encoder, state: CollectionState, settings: RetrievalSettings
) -> int:
    space = _get_or_create_space(database, encoder, state)
    processed_count = 0
    deadline = time.monotonic() + _BACKGROUND_SLICE_SECONDS
    while space.waiting and (
        claimed_count := _embed_batch(database, encoder, space, _BACKGROUND_BATCH_SIZE)[1]
        or _embed_passages(database, encoder, space, _BACKGROUND_BATCH_SIZE)
    ):
        processed_count += claimed_count
        if time.monotonic() > deadline:
            return processed_count
    if space.waiting and embedding_queue.count_queued(database, space):
        return processed_count
    if space.waiting:
        passages.create_indexes(database, space)
    if not space.finished:
        embedding_queue.mark_finished(database, space)
    # Rate-limit calibration, so that frequent small changes to a large collection do not repeat it constantly.
    drift_count = state.drift - space.calibrated_drift
    is_due = space.calibrated_seconds_ago > _RECALIBRATE_SECONDS
    is_stale = drift_count and (is_due or drift_count >= _RECALIBRATE_FRACTION * space.calibrated_size)
    if is_stale or calibration.is_outdated(space.calibration):
        calibrate_collection(database, encoder.name, state.name, settings)
    return processed_count


def _get_or_create_space(database: Database, encoder: Encoder, state: CollectionState) -> Space:
    if encoder.name in state.spaces:
        return state.spaces[encoder.name]
    [sample] = encoder.encode([Problem("How wide are this encoder's vectors?")])
    return spaces.create_space(database, state.name, encoder.name, len(sample.get_pooled_vector()))


def _embed_batch(
    database: Database, encoder: Encoder, space: Space, batch_size: int, ids: Collection[str] | None = None
) -> tuple[int, int]:
    """Embed up to `batch_size` queued examples. Return `(embedded_count, claimed_count)`."""
    with embedding_queue.claim_examples(database, space, batch_size, ids) as batch:
        _encode_batch(encoder, batch)
    return len(batch.embeddings), len(batch)


def _embed_passages(database: Database, encoder: Encoder, space: Space, batch_size: int) -> int:
    with passages.claim_passages(database, space, batch_size) as batch:
        _encode_batch(encoder, batch)
    return len(batch)


def _encode_batch(encoder: Encoder, batch: EmbeddingBatch) -> None:
    if batch.problems:
        embeddings = encoder.encode(list(batch.problems.values()))
        batch.embeddings.update(zip(batch.problems, embeddings, strict=True))
