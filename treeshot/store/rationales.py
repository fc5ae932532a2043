"""Distribute the examples that lack reasoning among the workers of `kb reason`.

A claim locks queue rows, not examples, so an update to an example never waits for a model. The locks are
released with the connection, so a killed worker's claims are available again at once.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import and_, any_, bindparam, func, select, update
from sqlalchemy.dialects.postgresql import insert

from treeshot.store import examples, image_storage, schema
from treeshot.store.database import Database, execute_sql
from treeshot.store.queues import build_claim
from treeshot.types import Example

_COLUMNS = schema.examples.c
_QUEUE = schema.reasoning_queue
_IS_PENDING = and_(
    _COLUMNS.collection == bindparam("collection_name"),
    _COLUMNS.reasoning == "",
    _COLUMNS.reasoning_model.is_(None),
)
_ENQUEUE = (
    insert(_QUEUE)
    .from_select(
        ["collection", "example"],
        select(_COLUMNS.collection, _COLUMNS.key).where(_IS_PENDING).order_by(_COLUMNS.key),
    )
    .on_conflict_do_nothing()
)
_COUNT_PENDING = select(func.count()).where(_IS_PENDING)
_SELECT_PENDING = (
    select(schema.examples).where(_IS_PENDING, _COLUMNS.key == any_(bindparam("keys"))).order_by(_COLUMNS.key)
)
_CLAIM = build_claim(
    select(_QUEUE.c.example).where(
        _QUEUE.c.collection == bindparam("collection_name"), _QUEUE.c.example > bindparam("last_key")
    ),
    _QUEUE.c.example,
)


def enqueue_examples(database: Database, collection: str, retry: bool = False) -> int:
    """Queue and count the examples that lack reasoning. `retry` includes those whose verification failed."""
    with database.connect() as connection:
        if retry:
            execute_sql(
                connection,
                """UPDATE treeshot.examples SET reasoning_model = NULL, reasoning_score = NULL
                WHERE collection = :collection AND reasoning = '' AND reasoning_model IS NOT NULL""",
                collection=collection,
            )
        execute_sql(connection, _ENQUEUE, collection_name=collection)
    return count_pending(database, collection)


def count_pending(database: Database, collection: str) -> int:
    with database.connect() as connection:
        return int(execute_sql(connection, _COUNT_PENDING, collection_name=collection).scalar_one())


@contextmanager
def claim_examples(database: Database, collection: str, limit: int = 1) -> Iterator[list[Example]]:
    """Yield up to `limit` queued examples that no other worker has claimed, or none if the queue is empty.

    They are dequeued unless the block raises. An example with an undecodable image is skipped.
    """
    with database.transaction() as connection:
        claimed_examples: list[Example] = []
        keys: list[int] = []
        while not claimed_examples:
            rows = execute_sql(
                connection, _CLAIM, collection_name=collection, last_key=max(keys, default=0), limit=limit
            )
            if not (new_keys := list(rows.scalars())):
                break
            keys += new_keys
            claimed_examples = _load_pending(database, collection, new_keys)
        yield claimed_examples
        sql = "DELETE FROM treeshot.reasoning_queue WHERE collection = :collection AND example = ANY(:keys)"
        execute_sql(connection, sql, collection=collection, keys=keys)


def save_rationale(
    database: Database, collection: str, example: Example, reasoning: str, model: str, score: float | None
) -> bool:
    """Commit a rationale, and return False instead if the example has changed since it was claimed.

    An empty `reasoning` records that no rationale passed verification.
    """
    problem = example.problem
    statement = (
        update(schema.examples)
        .where(
            _IS_PENDING,
            _COLUMNS.id == example.id,
            _COLUMNS.images == [image.digest for image in problem.images],
            _COLUMNS.question == problem.question,
            _COLUMNS.choices == list(problem.choices),
            _COLUMNS.hint == problem.hint,
            _COLUMNS.answers == list(example.answers),
        )
        .values(reasoning=reasoning, reasoning_model=model, reasoning_score=score)
    )
    with database.connect() as connection:
        return execute_sql(connection, statement, collection_name=collection).rowcount == 1


def _load_pending(database: Database, collection: str, keys: list[int]) -> list[Example]:
    with database.connect() as connection:
        rows = execute_sql(connection, _SELECT_PENDING, collection_name=collection, keys=keys).all()
        images, _ = image_storage.decode_images(connection, examples.collect_digests(rows))
    return [examples.example_from_row(row, images) for row in rows if images.keys() >= set(row.images)]
