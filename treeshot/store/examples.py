"""Write, read and delete a collection's examples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Row,
    Select,
    Text,
    all_,
    and_,
    case,
    cast,
    column,
    func,
    literal,
    select,
    tuple_,
    update,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, array, insert
from sqlalchemy.sql import ColumnCollection

from treeshot.images import Image
from treeshot.store import image_storage, schema
from treeshot.store.database import Database, execute_sql, force_index_scans, sanitize_text
from treeshot.types import Example, Problem

WriteOutcome = Literal["added", "updated", "unchanged"]

_Columns = ColumnCollection[str, Any]

_LIKE_ESCAPES = str.maketrans({character: f"\\{character}" for character in "\\%_"})
_CONTENT_COLUMNS = ("images", "question", "choices", "hint", "system", "schema", "answers", "metadata")
_REASONING_COLUMNS = ("reasoning", "reasoning_model", "reasoning_score")
_RECORD_COLUMNS = ("id", *_CONTENT_COLUMNS, *_REASONING_COLUMNS, "reasoning_stale")
_STORED = schema.examples.c
_JSON_ENCODER = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
# Versions before 0.3.0 stored a system prompt as metadata, and recorded no origins.
_SELECT_EARLIER_IDS = """SELECT given ->> 'id' AS id, array_agg(candidate ORDER BY position) AS earlier_ids
    FROM unnest(CAST(:rows AS jsonb[])) given, LATERAL unnest(
        ARRAY[treeshot.derive_id(given)] || ARRAY(SELECT jsonb_array_elements_text(given -> 'fallback_ids'))
        || CASE WHEN given -> 'fallback_ids' <> '[]' THEN ARRAY[treeshot.derive_id(given - 'system'),
            treeshot.derive_id(given - 'schema'), treeshot.derive_id(given - 'system' - 'schema')] END
    ) WITH ORDINALITY candidates (candidate, position)
    LEFT JOIN LATERAL (
        SELECT to_jsonb(e) AS stored FROM treeshot.examples e WHERE collection = :collection AND id = candidate OFFSET 0
    ) e ON true
    CROSS JOIN LATERAL (
        SELECT bool_or(content_hash = treeshot.hash_json(treeshot.get_content(given))) AS had_content,
            bool_or(answers_hash = treeshot.hash_json(given -> 'answers')) AS had_answers
        FROM treeshot.example_origins WHERE collection = :collection AND id = candidate
    ) origins
    WHERE NOT EXISTS (SELECT FROM treeshot.examples WHERE collection = :collection AND id = given ->> 'id' OFFSET 0)
        AND (position > 1 AND had_content OR treeshot.get_problem(stored) = treeshot.get_problem(given) AND (
            position = 1 OR treeshot.get_task(stored) = treeshot.get_task(given)
            OR treeshot.extends_task(given, stored) AND (
                stored -> 'answers' = given -> 'answers' OR had_answers
                OR stored -> 'metadata' -> 'system' = given -> 'system'))
            OR position > 1 AND stored IS NULL AND had_answers)
    GROUP BY 1"""


@dataclass(frozen=True, slots=True)
class ExampleRecord:
    """An example with its original images and the provenance of its reasoning."""

    example: Example
    originals: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The original bytes of each image, by digest."""
    reasoning_model: str | None = None
    """None for human reasoning. If the reasoning is empty, the model whose rationales failed verification."""
    reasoning_score: float | None = None
    has_explicit_id: bool = True
    """False if the id was derived from a hash of the problem."""
    stale_reasoning: str = ""
    """Human reasoning that was written for another answer. `example.reasoning` is then empty."""
    content_hash: str | None = None
    """Identifies the stored version that the record was read from. An export carries it as its merge base."""
    fallback_ids: tuple[str, ...] = ()
    """The ids that would be derived without the system prompt, the schema or both; see `resolve_ids`."""
    request: Mapping[str, Any] | None = field(default=None, repr=False)
    """The chat completion request of a chat or log row, without image data. It is not stored."""


def upsert_examples(
    database: Database, collection: str, batch: Sequence[Example | ExampleRecord], source: str = "api"
) -> list[WriteOutcome]:
    """Insert or overwrite `batch` in one transaction and return each outcome. The last duplicate of an id wins."""
    records = resolve_ids(database, collection, batch)
    with begin_write(database, collection, source) as connection:
        return write_records(connection, collection, records)


@contextmanager
def begin_write(database: Database, collection: str, source: str) -> Iterator[Connection]:
    """Yield a transaction that holds the collection's write lock. The history attributes its changes to `source`."""
    with database.transaction() as connection:
        force_index_scans(connection)
        set_change_source(connection, source)
        # Serialize writers of a collection, because they could lock shared rows in different orders and deadlock.
        sql = "SELECT pg_advisory_xact_lock(hashtext('treeshot.upsert'), hashtext(:c))"
        execute_sql(connection, sql, c=collection)
        yield connection


def set_change_source(connection: Connection, source: str) -> None:
    execute_sql(connection, "SELECT set_config('treeshot.source', :source, true)", source=source)


def write_records(
    connection: Connection, collection: str, records: Sequence[ExampleRecord]
) -> list[WriteOutcome]:
    """Upsert `records` in a `begin_write` transaction. Their ids must come from `resolve_ids`."""
    outcomes = predict_outcomes(connection, collection, records)
    if changed_records := _deduplicate_by_id(
        [record for record, outcome in zip(records, outcomes, strict=True) if outcome != "unchanged"]
    ):
        images = {image for record in changed_records for image in record.example.problem.images}
        originals = {digest: data for record in changed_records for digest, data in record.originals.items()}
        image_storage.save_images(connection, images, originals)
        _upsert_rows(connection, collection, changed_records)
    return outcomes


def resolve_ids(
    database: Database,
    collection: str,
    batch: Sequence[Example | ExampleRecord],
    reserved_ids: Collection[str] = (),
) -> list[ExampleRecord]:
    """Return `batch` as records. One whose derived id is not stored takes the id of an earlier version, if any.

    That is the id that SQL derives from the same problem and task, or an id derived without the system prompt
    or schema. The latter must have had the same answers, or it belongs to another task. The ids in
    `reserved_ids` and in `batch` belong to other rows, and are not taken.
    """
    records = [item if isinstance(item, ExampleRecord) else ExampleRecord(item) for item in batch]
    rows = [
        encode_record(record, fallback_ids=record.fallback_ids)
        for record in records
        if not record.has_explicit_id
    ]
    if not rows:
        return records
    with database.transaction() as connection:
        force_index_scans(connection)
        earlier_ids = {
            row.id: row.earlier_ids
            for row in execute_sql(connection, _SELECT_EARLIER_IDS, rows=rows, collection=collection)
        }
    batch_ids = {record.example.id for record in records}
    for index, record in enumerate(records):
        for id in () if record.has_explicit_id else earlier_ids.get(record.example.id, ()):
            if id not in batch_ids and id not in reserved_ids:
                batch_ids.add(id)
                records[index] = replace(record, example=replace(record.example, id=id), has_explicit_id=True)
                break
    return records


def get_example(database: Database, collection: str, id: str) -> ExampleRecord | None:
    with database.connect() as connection:
        rows = connection.execute(_select_examples(collection).where(_STORED.id == id)).all()
        return next(_load_records(connection, rows), None)


def list_examples(
    database: Database, collection: str, after: str = "", limit: int = 100, search: str = ""
) -> list[ExampleRecord]:
    """Return up to `limit` records with an id greater than `after` that contain every word of `search`.

    The records are ordered by id. Their images are placeholders with only a digest.
    """
    with database.connect() as connection:
        rows = _fetch_page(connection, collection, after, limit, search)
    return [_build_record(row, {}, {}) for row in rows]


def iterate_examples(database: Database, collection: str) -> Iterator[ExampleRecord]:
    """Yield every record with its images, ordered by id, from one snapshot and in constant memory."""
    with database.transaction("REPEATABLE READ") as connection:
        after = ""
        while rows := _fetch_page(connection, collection, after, 16):
            yield from _load_records(connection, rows)
            after = rows[-1].id


@contextmanager
def lock_example(database: Database, collection: str, id: str) -> Iterator[None]:
    """Serialize corrections of the example `id`, so that a concurrent correction is not overwritten."""
    with database.transaction() as connection:
        execute_sql(
            connection, "SELECT pg_advisory_xact_lock(hashtext(:c), hashtext(:id))", c=collection, id=id
        )
        yield


def count_examples(database: Database, collection: str) -> int:
    with database.connect() as connection:
        sql = "SELECT count(*) FROM treeshot.examples WHERE collection = :collection"
        return int(execute_sql(connection, sql, collection=collection).scalar_one())


def count_by_collection(database: Database) -> dict[str, int]:
    """Return the example count of every collection, by name."""
    with database.connect() as connection:
        sql = """SELECT name, (SELECT count(*) FROM treeshot.examples WHERE collection = name) AS size
            FROM treeshot.collections ORDER BY name"""
        return {row.name: row.size for row in execute_sql(connection, sql)}


def get_image(database: Database, collection: str, digest: str) -> Image | None:
    """Return the image, or None if no example of `collection` references `digest` or decoding fails."""
    with database.connect() as connection:
        sql = """SELECT used.digest FROM treeshot.example_images used JOIN treeshot.examples e ON e.key = used.example
            WHERE used.digest = :digest AND e.collection = :collection LIMIT 1"""
        referenced_digests = (
            execute_sql(connection, sql, digest=digest, collection=collection).scalars().all()
        )
        return image_storage.decode_images(connection, referenced_digests)[0].get(digest)


def delete_examples(
    database: Database, collection: str, ids: Collection[str], source: str = "api"
) -> list[str]:
    """Delete the examples in `ids` and return the ids that existed. The history attributes this to `source`."""
    with database.transaction() as connection:
        set_change_source(connection, source)
        sql = "DELETE FROM treeshot.examples WHERE collection = :collection AND id = ANY(:ids) RETURNING id"
        return list(execute_sql(connection, sql, collection=collection, ids=list(ids)).scalars())


def example_from_row(row: Row[Any], images: Mapping[str, Image]) -> Example:
    """Build an example from `row`, omitting stale reasoning. An image absent from `images` is a placeholder."""
    problem_images = tuple(
        images.get(digest) or image_storage.build_placeholder(digest) for digest in row.images
    )
    problem = Problem(row.question, problem_images, tuple(row.choices), row.hint, row.system, row.schema)
    reasoning = "" if row.reasoning_stale else row.reasoning
    return Example(row.id, problem, tuple(row.answers), reasoning, row.metadata)


def collect_digests(rows: Sequence[Row[Any]]) -> set[str]:
    return {digest for row in rows for digest in row.images}


def _deduplicate_by_id(records: Sequence[ExampleRecord]) -> list[ExampleRecord]:
    return list({sanitize_text(record.example.id): record for record in records}.values())


def encode_records(records: Sequence[ExampleRecord]) -> str:
    return f"[{','.join(map(encode_record, records))}]"


def encode_record(record: ExampleRecord, **extra_fields: object) -> str:
    return _JSON_ENCODER.encode(sanitize_text(get_columns(record) | extra_fields)).decode()


def get_columns(record: ExampleRecord) -> dict[str, Any]:
    """Return `record` as a row of treeshot.examples, without the collection column."""
    example = record.example
    problem = example.problem
    return {
        "id": example.id,
        "images": [image.digest for image in problem.images],
        "question": problem.question,
        "choices": problem.choices,
        "hint": problem.hint,
        "system": problem.system,
        "schema": problem.schema,
        "answers": example.answers,
        "reasoning": example.reasoning or record.stale_reasoning,
        "reasoning_stale": bool(record.stale_reasoning and not example.reasoning),
        "reasoning_model": record.reasoning_model,
        "reasoning_score": record.reasoning_score,
        "metadata": example.metadata,
    }


def predict_outcomes(
    connection: Connection, collection: str, records: Sequence[ExampleRecord]
) -> list[WriteOutcome]:
    incoming = _tabulate_records(_deduplicate_by_id(records)).c
    is_different = (
        (tuple_(*_STORED[_CONTENT_COLUMNS]) != tuple_(*incoming[_CONTENT_COLUMNS]))
        | (_STORED.reasoning_stale != incoming.reasoning_stale)
        | ((_STORED.reasoning != incoming.reasoning) & ~_keeps_generated_reasoning(incoming))
    )
    statement = select(incoming.id, is_different).where(
        _STORED.collection == collection, _STORED.id == incoming.id
    )
    outcomes_by_id: dict[str, WriteOutcome] = {
        id: "updated" if has_changed else "unchanged" for id, has_changed in connection.execute(statement)
    }
    return [outcomes_by_id.get(sanitize_text(record.example.id), "added") for record in records]


def _tabulate_records(records: Sequence[ExampleRecord]) -> FromClause:
    """Return `records` as a table with `_RECORD_COLUMNS`, sent as one JSON parameter."""
    return (
        func.jsonb_to_recordset(cast(literal(encode_records(records), Text), JSONB))
        .table_valued(*(column(name, _STORED[name].type) for name in _RECORD_COLUMNS))
        .render_derived("given", with_types=True)
    )


def _keeps_generated_reasoning(incoming: _Columns) -> ColumnElement[bool]:
    """Match rows that keep their generated reasoning because `incoming` has none. A trigger clears it if stale."""
    return and_(
        incoming.reasoning == "", incoming.reasoning_model.is_(None), _STORED.reasoning_model.is_not(None)
    )


def _upsert_rows(connection: Connection, collection: str, records: Sequence[ExampleRecord]) -> None:
    incoming = _tabulate_records(records).c
    insertion = insert(schema.examples).from_select(
        ["collection", *_RECORD_COLUMNS], select(literal(collection, Text), *incoming)
    )
    excluded = insertion.excluded
    keeps_reasoning = _keeps_generated_reasoning(excluded) | (
        (_STORED.reasoning == excluded.reasoning) & excluded.reasoning_model.is_(None)
    )
    values: dict[str, ColumnElement[Any]] = {name: excluded[name] for name in _CONTENT_COLUMNS}
    for name in _REASONING_COLUMNS:
        values[name] = case((keeps_reasoning, _STORED[name]), else_=excluded[name])
    connection.execute(insertion.on_conflict_do_update(index_elements=["collection", "id"], set_=values))
    # The triggers treat new text with an unchanged model and score as human reasoning,
    # and unchanged text with a new answer as stale reasoning, so these columns are set again.
    connection.execute(
        update(schema.examples)
        .values({name: incoming[name] for name in ("reasoning_stale", "reasoning_model", "reasoning_score")})
        .where(
            _STORED.collection == collection,
            _STORED.id == incoming.id,
            _STORED.reasoning == incoming.reasoning,
            _STORED.reasoning != "",
            _STORED.reasoning_model.is_(None),
            incoming.reasoning_model.is_not(None) | (_STORED.reasoning_stale != incoming.reasoning_stale),
        )
    )


def _select_examples(collection: str) -> Select[*tuple[Any, ...]]:
    content_hash = func.treeshot.hash_json(
        func.treeshot.get_content(func.to_jsonb(schema.examples.table_valued()))
    )
    return select(schema.examples, cast(content_hash, Text).label("content_hash")).where(
        _STORED.collection == collection
    )


def _fetch_page(
    connection: Connection, collection: str, after: str, limit: int, search: str = ""
) -> Sequence[Row[Any]]:
    patterns = array([func.lower(f"%{word.translate(_LIKE_ESCAPES)}%") for word in search.split()])
    answers = func.array_to_string(_STORED.choices + _STORED.answers, " ")
    text = func.concat_ws(" ", *_STORED["id", "question", "hint", "system", "reasoning"], answers)
    # Not ILIKE, which folds a row's text again for each word.
    is_match = func.lower(text).like(all_(cast(patterns, ARRAY(Text))))
    statement = _select_examples(collection).where(_STORED.id > after, is_match)
    return connection.execute(statement.order_by(_STORED.id).limit(limit)).all()


def _load_records(connection: Connection, rows: Sequence[Row[Any]]) -> Iterator[ExampleRecord]:
    images = image_storage.load_images(connection, collect_digests(rows))
    originals = image_storage.load_originals(connection, collect_digests(rows))
    for row in rows:
        row_originals = {digest: originals[digest] for digest in row.images if digest in originals}
        yield _build_record(row, images, row_originals)


def _build_record(
    row: Row[Any], images: Mapping[str, Image], originals: Mapping[str, bytes]
) -> ExampleRecord:
    return ExampleRecord(
        example_from_row(row, images),
        originals,
        row.reasoning_model,
        row.reasoning_score,
        stale_reasoning=row.reasoning if row.reasoning_stale else "",
        content_hash=row.content_hash,
    )
