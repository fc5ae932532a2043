"""Find a query's nearest examples: a shortlist by pooled vector in Postgres, then late interaction here.

Only immutable data is cached, keyed by content hash. Example rows are read for every query, so a deletion
or an update takes effect as soon as it commits.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from cachetools import LRUCache
from pgvector import HalfVector
from sqlalchemy import Connection, Row

from treeshot.encoder import Embedding
from treeshot.errors import TreeshotError
from treeshot.images import Image
from treeshot.ranking import knn_vote
from treeshot.ranking.tasks import MIN_RECURRENCE, get_task_key
from treeshot.settings.storage import RetrievalSettings
from treeshot.store import examples, image_storage, spaces, vectors
from treeshot.store.collections import UnknownCollectionError
from treeshot.store.database import Database, execute_sql, fetch_binary
from treeshot.store.spaces import CollectionState, Space
from treeshot.types import Example, Hit, Problem, Similarity

VECTOR_CACHE_BYTES = 256 << 20
IMAGE_CACHE_BYTES = 128 << 20
_MAX_DUPLICATE_ROUNDS = 5
_MISSING_REVISION = -1
_PLACEHOLDER_IMAGE = Image("", b"", "", (0, 0))
_CHOICE_SEPARATOR = "\x1f"
"""A shortlist's choices are fetched as one string, which is parsed much faster than an array."""


@dataclass(frozen=True, slots=True)
class Neighbourhood:
    """Both lists are ordered best first."""

    hits: list[Hit]
    shortlist: Sequence[Hit] = ()
    """Every example that voted. Its images are placeholders, and it has no reasoning and no metadata."""


class ExampleIndex:
    """Nearest-example search with one encoder's vectors. Thread-safe. Every method blocks."""

    def __init__(self, database: Database, encoder_name: str) -> None:
        self._database = database
        self._encoder_name = encoder_name
        self._vector_cache: _ByteLimitedCache[int, bytes] = _ByteLimitedCache(VECTOR_CACHE_BYTES, len)
        self._image_cache: _ByteLimitedCache[str, Image] = _ByteLimitedCache(
            IMAGE_CACHE_BYTES, lambda image: len(image.data)
        )

    def get_state(self, name: str) -> CollectionState:
        """Return the collection's state. A collection that does not exist has revision -1."""
        try:
            return spaces.get_state(self._database, name)
        except UnknownCollectionError:  # the web source and SPARQL endpoints need no collection
            return CollectionState(name, {}, _MISSING_REVISION, 0, {})

    def get_space(self, state: CollectionState) -> Space:
        """Return the serving space. Raise TreeshotError if the collection is unknown or lacks this encoder."""
        require_collection(state)
        return state.get_serving_space(self._encoder_name)

    def get_space_by_name(self, name: str) -> Space:
        return self.get_space(self.get_state(name))

    def find_nearest(
        self,
        collection: str | Space,
        embedding: Embedding,
        settings: RetrievalSettings,
        exclude_ids: Collection[str] = frozenset(),
        exclude_copies_of: Problem | None = None,
    ) -> list[Hit]:
        """Return the best `settings.candidates` examples, best first. Excluded examples do not vote."""
        space = self.get_space_by_name(collection) if isinstance(collection, str) else collection
        return self.find_neighbourhood(space, embedding, settings, exclude_ids, exclude_copies_of).hits

    def find_neighbourhood(
        self,
        space: Space,
        embedding: Embedding,
        settings: RetrievalSettings,
        exclude_ids: Collection[str] = frozenset(),
        exclude_copies_of: Problem | None = None,
        allowed_keys: Collection[int] | None = None,
    ) -> Neighbourhood:
        """Like `find_nearest`. With `allowed_keys`, only those examples of the shortlist are ranked and vote."""
        with self._database.connect() as connection:
            search = partial(
                self._search_examples,
                connection,
                space,
                embedding,
                settings,
                partial(image_storage.load_images, connection),
                allowed_keys,
            )
            result = _search_without_duplicates(search, exclude_ids, exclude_copies_of)
        # An example's image may have been deleted with it since the row was read.
        return replace(
            result,
            hits=[hit for hit in result.hits if all(image.data for image in hit.example.problem.images)],
        )

    def sample_neighbours(
        self, space: Space, size: int, settings: RetrievalSettings
    ) -> Iterator[tuple[Example, list[Hit]]]:
        """Yield a deterministic sample of examples with their neighbours, from stored vectors and without images.

        If an example's task recurs among its neighbours, other tasks are excluded, as they are for a request.
        """
        with self._database.connect() as connection:
            for row in spaces.sample_examples(connection, space, size):
                for packed in _fetch_vectors(connection, space, [row.key]).values():
                    search = partial(
                        self._search_examples,
                        connection,
                        space,
                        vectors.unpack_embedding(packed),
                        settings,
                        lambda _: {},
                    )
                    example = examples.example_from_row(row, {})
                    result = _search_without_duplicates(partial(search, None), [row.id], example.problem)
                    task_key = get_task_key(example)
                    keys = {hit.serial for hit in result.shortlist if get_task_key(hit.example) == task_key}
                    if MIN_RECURRENCE <= len(keys) < len(result.shortlist):
                        result = _search_without_duplicates(partial(search, keys), [row.id], example.problem)
                    yield example, result.hits

    def _search_examples(
        self,
        connection: Connection,
        space: Space,
        embedding: Embedding,
        settings: RetrievalSettings,
        load_images: Callable[[list[str]], Mapping[str, Image]],
        allowed_keys: Collection[int] | None,
        excluded_ids: Collection[str],
    ) -> Neighbourhood:
        shortlist = self._rank_shortlist(connection, space, embedding, settings, allowed_keys, excluded_ids)
        candidates = list(shortlist)[: settings.candidates]
        rows = execute_sql(
            connection,
            """SELECT e.*, v.stamp FROM treeshot.examples e JOIN treeshot.embeddings v ON v.example = e.key
            WHERE v.space = :space AND v.example = ANY(:keys) AND e.key = ANY(:keys)""",
            space=space.id,
            keys=[key for key, _ in candidates],
        ).all()
        images = self._image_cache.get_many(examples.collect_digests(rows), load_images)
        current_examples = {(row.key, row.stamp): examples.example_from_row(row, images) for row in rows}
        hits = [
            replace(shortlist[version], example=current_examples[version])
            for version in candidates
            if version in current_examples
        ]
        return Neighbourhood(hits, list(shortlist.values()))

    def _rank_shortlist(
        self,
        connection: Connection,
        space: Space,
        embedding: Embedding,
        settings: RetrievalSettings,
        allowed_keys: Collection[int] | None,
        excluded_ids: Collection[str],
    ) -> dict[tuple[int, int], Hit]:
        """Return the shortlist by `(key, stamp)`, best first. All of it votes."""
        rows = fetch_shortlist(connection, space, embedding, settings, excluded_ids)
        keys = {row.stamp: key for key, row in rows.items()}
        packed_by_stamp = self._vector_cache.get_many(
            keys,
            lambda missing_keys: _fetch_vectors(connection, space, [keys[stamp] for stamp in missing_keys]),
        )
        # Ties go to the older example. An example that changed after the shortlist query has no vectors.
        versions = sorted(
            (key, row.stamp)
            for key, row in rows.items()
            if row.stamp in packed_by_stamp and (allowed_keys is None or key in allowed_keys)
        )
        if not versions:
            return {}
        scores = vectors.score_embeddings(
            embedding, [packed_by_stamp[stamp] for _, stamp in versions], settings.token_weight
        )
        support = knn_vote.compute_support(
            embedding.get_pooled_vector(), scores.pooled, [rows[key].answer for key, _ in versions]
        )
        hits = [
            Hit(_build_partial_example(rows[key]), Similarity(*similarity), key)
            for (key, _), *similarity in zip(
                versions,
                scores.combined.tolist(),
                scores.image.tolist(),
                scores.text.tolist(),
                support,
                strict=True,
            )
        ]
        return {versions[index]: hits[index] for index in np.argsort(-scores.combined, kind="stable")}


def _build_partial_example(row: Row[Any]) -> Example:
    images = (_PLACEHOLDER_IMAGE,) if row.has_images else ()
    choices = tuple(row.choices.split(_CHOICE_SEPARATOR)) if row.choices else ()
    return Example(
        row.id, Problem(row.question, images, choices, row.hint, row.system, row.schema), (row.answer,)
    )


def require_collection(state: CollectionState) -> None:
    if state.revision == _MISSING_REVISION:
        raise UnknownCollectionError(state.name)


def _search_without_duplicates(
    search: Callable[[Collection[str]], Neighbourhood], ids: Collection[str], problem: Problem | None
) -> Neighbourhood:
    excluded_ids = set(ids)
    result = search(excluded_ids)
    # Bounded, because a collection may hold thousands of copies of one problem.
    for _ in range(_MAX_DUPLICATE_ROUNDS):
        duplicate_ids = {
            hit.example.id for hit in result.hits if problem and hit.example.problem.is_duplicate_of(problem)
        }
        if not duplicate_ids:
            return result
        excluded_ids |= duplicate_ids
        result = search(excluded_ids)
    return Neighbourhood([])


def fetch_shortlist(
    connection: Connection,
    space: Space,
    embedding: Embedding,
    settings: RetrievalSettings,
    excluded_ids: Collection[str] = (),
) -> dict[int, Row[Any]]:
    """Return the stamp, task and answer by example key for the nearest examples by pooled vector."""
    if len(pooled := embedding.get_pooled_vector()) != space.dimensions:
        raise TreeshotError(
            f"encoder {space.encoder} returned {len(pooled)} dimensions, but returned {space.dimensions} "
            f"when collection {space.collection!r} was embedded"
        )
    rows = execute_sql(
        connection,
        """SELECT s.example, s.stamp, e.*
        FROM treeshot.shortlist(:space, CAST(:pooled AS text), :size, :breadth, :hidden) s, LATERAL (
            SELECT id, question, hint, system, schema, array_to_string(choices, :separator) AS choices,
                answers[1] AS answer, cardinality(images) > 0 AS has_images
            FROM treeshot.examples WHERE key = s.example OFFSET 0
        ) e""",
        separator=_CHOICE_SEPARATOR,
        space=space.id,
        pooled=HalfVector(pooled),
        size=max(settings.shortlist, settings.candidates),
        breadth=settings.ef_search,
        hidden=list(excluded_ids),
    )
    return {row.example: row for row in rows.all()}


def _fetch_vectors(connection: Connection, space: Space, keys: list[int]) -> dict[int, bytes]:
    sql = "SELECT stamp, vectors FROM treeshot.embeddings WHERE space = %s AND example = ANY(%s)"
    return dict(fetch_binary(connection, sql, space.id, keys))


class _ByteLimitedCache[K, V]:
    """An LRU cache bounded in bytes. Missing keys are fetched in one call, outside the lock."""

    def __init__(self, limit: int, size: Callable[[V], int]) -> None:
        self._items: LRUCache[K, V] = LRUCache(limit, lambda item: size(item) + 300)
        self._lock = threading.Lock()

    def get_many(self, keys: Collection[K], fetch: Callable[[list[K]], Mapping[K, V]]) -> dict[K, V]:
        with self._lock:
            items = {key: self._items[key] for key in keys if key in self._items}
        if missing_keys := [key for key in keys if key not in items]:
            items |= (fetched_items := fetch(missing_keys))
            with self._lock:
                for key, item in fetched_items.items():
                    with suppress(ValueError):  # larger than the whole cache
                        self._items[key] = item
        return items
