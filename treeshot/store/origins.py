"""Track the version that each origin, such as a file, last stored under an id, and compare batches with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from sqlalchemy import Connection, select

from treeshot.store import examples, schema
from treeshot.store.database import execute_sql, sanitize_text
from treeshot.store.examples import ExampleRecord


@dataclass(frozen=True, slots=True)
class MergeBase:
    """The version that `origin` last stored. `same_*` compare it with the incoming record."""

    origin: str
    """Empty for the version that was last deleted."""
    is_exclusive: bool
    """The version may include corrections, so no other origin may update it."""
    is_partial: bool
    """The version includes stored fields that the origin omitted."""
    has_stored_answers: bool
    is_current: bool
    """The stored example still has this content."""
    same_content: bool
    same_problem: bool
    same_images: bool
    same_answers: bool


@dataclass(frozen=True, slots=True)
class StoredFields:
    """The stored values that an incoming record may inherit."""

    answer: str
    system: str
    schema: str
    reasoning: str
    reasoning_model: str | None
    reasoning_stale: bool
    metadata_json: str
    """Text, because a JSON number can have more digits than a float."""


@dataclass(frozen=True, slots=True)
class RecordComparison:
    """`same_*` compare the incoming record with the stored example, and are false if there is none."""

    stored: StoredFields | None
    same_content: bool
    same_problem: bool
    """False also if both have a system prompt, or both have a schema, and these differ."""
    same_images: bool
    same_answers: bool
    only_adds_task: bool
    """The record adds a system prompt or schema, and replaces nothing."""
    is_based_on_stored: bool
    """The record's `content_hash` identifies the stored version."""
    is_superseded: bool
    """The history shows that the record's content, answers, reasoning or `content_hash` was replaced."""
    bases: list[MergeBase]

    def get_base(self, origin: str) -> MergeBase | None:
        return next((base for base in self.bases if base.origin == origin), None)


def compare_records(
    connection: Connection, collection: str, records: Sequence[ExampleRecord], *, lock: bool
) -> list[RecordComparison]:
    """Return a comparison for each record. `lock` blocks changes to the stored examples until the commit."""
    if lock:
        columns = schema.examples.c
        ids = [record.example.id for record in records]
        statement = select(columns.id).where(columns.collection == collection, columns.id.in_(ids))
        connection.execute(statement.with_for_update(key_share=True))
    sql = """SELECT stored || jsonb_build_object('metadata_json', stored ->> 'metadata') AS stored,
            (base_hash = CAST(treeshot.hash_json(treeshot.get_content(stored)) AS text)) IS TRUE AS is_based_on_stored,
            EXISTS (
                SELECT FROM treeshot.example_history, treeshot.get_content(previous) content
                WHERE collection = :collection AND id = given ->> 'id' AND previous IS NOT NULL
                    AND content <> treeshot.get_content(stored)
                    AND (content = treeshot.get_content(given) OR base_hash = CAST(treeshot.hash_json(content) AS text)
                        OR treeshot.get_problem(previous) = treeshot.get_problem(given) AND (
                            previous -> 'answers' = given -> 'answers' AND stored -> 'answers' <> given -> 'answers'
                            OR previous ->> 'reasoning' = given ->> 'reasoning'
                                AND given ->> 'reasoning' NOT IN ('', stored ->> 'reasoning')))
                OFFSET 0
            ) AS is_superseded,
            treeshot.get_content(stored) = treeshot.get_content(given) AS same_content,
            treeshot.get_problem(stored) = treeshot.get_problem(given)
                AND (stored ->> 'system' IN ('', given ->> 'system') OR given ->> 'system' = '')
                AND (stored ->> 'schema' IN ('', given ->> 'schema') OR given ->> 'schema' = '') AS same_problem,
            (treeshot.get_task(stored) <> treeshot.get_task(given) AND treeshot.extends_task(given, stored)
                AND treeshot.get_problem(stored) = treeshot.get_problem(given)
                AND stored -> 'answers' = given -> 'answers' AND given ->> 'reasoning' IN ('', stored ->> 'reasoning')
                AND given -> 'metadata' IN ('{}', stored -> 'metadata', (stored -> 'metadata') - 'system')
            ) IS TRUE AS only_adds_task,
            (stored -> 'images' = given -> 'images') IS TRUE AS same_images,
            (stored -> 'answers' = given -> 'answers') IS TRUE AS same_answers,
            ARRAY(
                SELECT jsonb_build_object('origin', origin, 'is_exclusive', is_exclusive, 'is_partial', is_partial,
                    'has_stored_answers', (answers_hash = treeshot.hash_json(stored -> 'answers')) IS TRUE,
                    'same_answers', answers_hash = treeshot.hash_json(given -> 'answers'),
                    'is_current', content_hash = treeshot.hash_json(treeshot.get_content(stored)),
                    'same_content', content_hash = treeshot.hash_json(treeshot.get_content(given)),
                    'same_problem', problem_hash = treeshot.hash_json(treeshot.get_problem(given)),
                    'same_images', images_hash = treeshot.hash_json(given -> 'images'))
                FROM treeshot.example_origins WHERE collection = :collection AND id = given ->> 'id' ORDER BY origin
            ) AS bases
        FROM ROWS FROM (jsonb_array_elements(CAST(:rows AS jsonb)), unnest(CAST(:base_hashes AS text[])))
            WITH ORDINALITY batch (given, base_hash, position)
        LEFT JOIN LATERAL (
            SELECT to_jsonb(e) AS stored FROM treeshot.examples e
            WHERE collection = :collection AND id = given ->> 'id' OFFSET 0
        ) e ON true ORDER BY position"""
    base_hashes = [record.content_hash for record in records]
    rows = execute_sql(
        connection, sql, rows=examples.encode_records(records), base_hashes=base_hashes, collection=collection
    )
    return [msgspec.convert(dict(row._mapping), RecordComparison) for row in rows]


def record_origin(
    connection: Connection,
    collection: str,
    origin: str,
    records: Sequence[ExampleRecord],
    *,
    is_exclusive: bool,
    is_partial: bool = False,
) -> None:
    """Make `records` the base of `origin`. A base with the same content keeps its `is_exclusive`."""
    flags = {"is_partial": True} if is_partial else {}
    if records:
        execute_sql(
            connection,
            "CALL treeshot.record_origin(:collection, :origin, CAST(:rows AS jsonb[]), :is_exclusive)",
            collection=collection,
            origin=origin,
            rows=list(
                {
                    sanitize_text(record.example.id): examples.encode_record(record, **flags)
                    for record in records
                }.values()
            ),
            is_exclusive=is_exclusive,
        )
