"""A space's queue of items to embed: count them, claim a batch, and store its vectors."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from pgvector import HalfVector
from sqlalchemy import Connection, Executable, Row, any_, bindparam, func, select, update

from treeshot.encoder import Embedding
from treeshot.store import examples, image_storage, schema, vectors
from treeshot.store.database import Database, execute_sql, force_index_scans
from treeshot.store.queues import build_claim
from treeshot.store.spaces import Space
from treeshot.types import Problem

_QUEUE = schema.embedding_queue
_PENDING_EXAMPLES = (
    select(schema.examples)
    .join(_QUEUE, _QUEUE.c.example == schema.examples.c.key)
    .where(_QUEUE.c.space == bindparam("space_id"), _QUEUE.c.fault.is_(None))
)
_PENDING_EXAMPLES_BY_ID = _PENDING_EXAMPLES.where(
    schema.examples.c.collection == bindparam("collection"), schema.examples.c.id == any_(bindparam("ids"))
)
_PENDING_PASSAGES = select(schema.passage_queue).where(schema.passage_queue.c.space == bindparam("space_id"))

_CLAIM = build_claim(_PENDING_EXAMPLES, _QUEUE.c.example, schema.examples)
_CLAIM_BY_ID = build_claim(_PENDING_EXAMPLES_BY_ID, _QUEUE.c.example, schema.examples)
_COUNT = select(
    _PENDING_EXAMPLES.with_only_columns(func.count()).scalar_subquery()
    + _PENDING_PASSAGES.with_only_columns(func.count()).scalar_subquery()
)
_COUNT_BY_ID = _PENDING_EXAMPLES_BY_ID.with_only_columns(func.count())
_MARK_FINISHED = (
    update(schema.spaces)
    .where(schema.spaces.c.id == bindparam("space_id"), ~schema.spaces.c.finished)
    .where(~_PENDING_EXAMPLES.exists(), ~_PENDING_PASSAGES.exists())
    .values(finished=True)
)


@dataclass(frozen=True, slots=True)
class EmbeddingBatch:
    """Claimed examples or passages, by key."""

    problems: dict[int, Problem]
    errors: dict[int, str]
    """The error message of each item that cannot be encoded."""
    embeddings: dict[int, Embedding]
    """Initially empty. The caller adds the embeddings of `problems`."""

    def __len__(self) -> int:
        return len(self.problems.keys() | self.errors.keys())


def claim_examples(
    database: Database, space: Space, limit: int, ids: Collection[str] | None = None
) -> AbstractContextManager[EmbeddingBatch]:
    """Claim up to `limit` queued examples, optionally only those in `ids`. See `claim_batch`."""
    statement = _CLAIM if ids is None else _CLAIM_BY_ID
    statement = statement.params(limit=limit, **_build_parameters(space, ids))
    return claim_batch(database, space, statement, _read_batch, _save_batch)


@contextmanager
def claim_batch(
    database: Database,
    space: Space,
    statement: Executable,
    read_batch: Callable[[Connection, Sequence[Row[Any]]], EmbeddingBatch],
    save_batch: Callable[[Connection, Space, EmbeddingBatch], None],
) -> Iterator[EmbeddingBatch]:
    """Lock the queue rows that `statement` selects, yield them as a batch, and save it when the block ends.

    Until then, deleting an item or changing its problem blocks, so a vector is never saved for an old problem.
    """
    with database.transaction() as connection:
        force_index_scans(connection)
        # Saving needs this lock. Acquiring it only then could deadlock with a transaction that drops the space.
        execute_sql(connection, "SELECT FROM treeshot.spaces WHERE id = :space FOR KEY SHARE", space=space.id)
        rows = execute_sql(connection, statement).all()
        # A separate connection, so that the locks on newly decoded images are released before encoding.
        with database.connect() as image_connection:
            batch = read_batch(image_connection, rows)
        yield batch
        if batch.embeddings or batch.errors:
            save_batch(connection, space, batch)
            execute_sql(
                connection, "SELECT treeshot.count_change(:name, :n, 0)", name=space.collection, n=len(batch)
            )


def count_queued(database: Database, space: Space, ids: Collection[str] | None = None) -> int:
    """Count the queued examples and passages, or only the queued examples in `ids`."""
    with database.connect() as connection:
        statement = _COUNT if ids is None else _COUNT_BY_ID
        return int(execute_sql(connection, statement, **_build_parameters(space, ids)).scalar_one())


def mark_finished(database: Database, space: Space) -> None:
    """Mark the space as finished, so that it can serve queries, if its queues are empty."""
    with database.connect() as connection:
        execute_sql(connection, _MARK_FINISHED, space_id=space.id)


def get_errors(database: Database, space: Space) -> dict[str, str]:
    """Return the error message of each example that cannot be embedded, by id."""
    with database.connect() as connection:
        rows = execute_sql(
            connection,
            """SELECT e.id, q.fault FROM treeshot.embedding_queue q JOIN treeshot.examples e ON e.key = q.example
            WHERE q.space = :space AND q.fault IS NOT NULL ORDER BY e.id""",
            space=space.id,
        )
        return {row.id: row.fault for row in rows}


def _build_parameters(space: Space, ids: Collection[str] | None) -> dict[str, Any]:
    return {"space_id": space.id, "collection": space.collection, "ids": list(ids or ())}


def _read_batch(connection: Connection, rows: Sequence[Row[Any]]) -> EmbeddingBatch:
    batch = EmbeddingBatch({}, {}, {})
    images, errors = image_storage.decode_images(connection, examples.collect_digests(rows))
    for row in rows:
        if messages := [errors[digest] for digest in row.images if digest in errors]:
            batch.errors[row.key] = messages[0]
        else:
            batch.problems[row.key] = examples.example_from_row(row, images).problem
    return batch


def _save_batch(connection: Connection, space: Space, batch: EmbeddingBatch) -> None:
    for key, embedding in batch.embeddings.items():
        packed = vectors.pack_embedding(embedding)
        execute_sql(
            connection,
            """WITH done AS (DELETE FROM treeshot.embedding_queue WHERE space = :space AND example = :key)
            INSERT INTO treeshot.embeddings VALUES (:space, :key, :stamp, :pooled, :packed)""",
            space=space.id,
            key=key,
            stamp=vectors.compute_stamp(packed),
            pooled=HalfVector(vectors.perturb_vector(embedding.get_pooled_vector(), key)),
            packed=packed,
        )
    for key, message in batch.errors.items():
        sql = "UPDATE treeshot.embedding_queue SET fault = :message WHERE space = :space AND example = :key"
        execute_sql(connection, sql, message=message, space=space.id, key=key)
