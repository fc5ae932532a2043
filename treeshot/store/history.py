"""List, restore and purge the versions of examples that the database's triggers record."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import batched
from typing import Any

from sqlalchemy import ColumnElement, Text, any_, case, delete, func, literal, select
from sqlalchemy.dialects.postgresql import ARRAY

from treeshot.store import examples, schema
from treeshot.store.database import Database, execute_sql

_RESTORE_BATCH_ROWS = 256
_HISTORY = schema.example_history.c


@dataclass(frozen=True, slots=True)
class ExampleChange:
    change: int
    id: str
    operation: str
    changed_at: datetime
    source: str
    role: str
    before: dict[str, Any] | None
    """The example's columns. None for an insert."""
    after: dict[str, Any] | None
    """None for a delete."""


def list_changes(
    database: Database, collection: str, ids: Collection[str], limit: int
) -> list[ExampleChange]:
    """Return the latest `limit` changes, newest first. Empty `ids` selects every example."""
    changes = (
        select(schema.example_history)
        .where(_match_examples(collection, ids))
        .order_by(_HISTORY.change.desc())
        .limit(limit)
        .subquery()
        .c
    )
    # `+ 0` keeps the planner from scanning the primary key in place of the index on (collection, id).
    next_version = (
        select(_HISTORY.previous)
        .where(
            _HISTORY.collection == changes.collection,
            _HISTORY.id == changes.id,
            _HISTORY.change > changes.change,
        )
        .order_by(_HISTORY.change + 0)
        .limit(1)
    )
    stored_version = select(
        func.to_jsonb(schema.examples.table_valued()).op("-")(literal("key", Text))
    ).where(schema.examples.c.collection == changes.collection, schema.examples.c.id == changes.id)
    after = func.coalesce(next_version.scalar_subquery(), stored_version.scalar_subquery())
    statement = select(
        *changes["change", "id", "operation", "changed_at", "source", "role"],
        changes.previous.label("before"),
        case((changes.operation != "delete", after)).label("after"),
    ).order_by(changes.change.desc())
    with database.connect() as connection:
        return [ExampleChange(**row._mapping) for row in connection.execute(statement)]


def restore_versions(
    database: Database,
    collection: str,
    ids: Collection[str],
    *,
    change: int | None = None,
    since: datetime | None = None,
) -> list[str]:
    """Write earlier versions back in one transaction, and return their ids. No example is deleted.

    Each example gets the version that `change` replaced, or the one that it had at the time `since`,
    or else the one before its latest update or deletion. Empty `ids` selects every example.
    """
    has_version = _HISTORY.previous.is_not(None)
    statement = (
        select(_HISTORY.id, _HISTORY.change, has_version.label("has_version"))
        .where(_match_examples(collection, ids))
        .prefix_with(
            "DISTINCT ON (id)"
        )  # `distinct_on` needs SQLAlchemy 2.1, which LiteLLM's gateway excludes
        .order_by(_HISTORY.id)
    )
    if since:
        statement = statement.where(_HISTORY.changed_at >= since).order_by(_HISTORY.change)
    elif change is not None:
        statement = statement.where(_HISTORY.change == change)
    else:
        statement = statement.where(has_version).order_by(_HISTORY.change.desc())
    write_sql = """SELECT treeshot.put_examples(jsonb_agg(previous))
        FROM treeshot.example_history WHERE change = ANY(:changes)"""
    with examples.begin_write(database, collection, "kb restore") as connection:
        versions = [row for row in connection.execute(statement) if row.has_version]
        for batch in batched(versions, _RESTORE_BATCH_ROWS, strict=False):
            execute_sql(connection, write_sql, changes=[row.change for row in batch])
    return [row.id for row in versions]


def purge_changes(
    database: Database,
    collection: str,
    ids: Collection[str],
    until: datetime | None,
    *,
    dry_run: bool = False,
) -> int:
    """Delete the changes made before `until`, or all, with the images that only they use. Return their count."""
    condition = _match_examples(collection, ids)
    if until:
        condition &= _HISTORY.changed_at < until
    with database.connect() as connection:
        if dry_run:
            return connection.execute(select(func.count(_HISTORY.change)).where(condition)).scalar_one()
        return connection.execute(delete(schema.example_history).where(condition)).rowcount


def has_recorded_insert(database: Database, collection: str, id: str) -> bool:
    """Return whether the history has an insert of `id`. It has none if purged, or older than the history."""
    sql = """SELECT EXISTS (
        SELECT FROM treeshot.example_history WHERE collection = :collection AND id = :id AND operation = 'insert')"""
    with database.connect() as connection:
        return bool(execute_sql(connection, sql, collection=collection, id=id).scalar_one())


def count_missing(
    database: Database, collection: str, versions: Sequence[examples.ExampleRecord]
) -> tuple[int, int]:
    """Count the `versions` whose id is not stored, and those that are neither stored nor in the history."""
    sql = """SELECT stored IS NOT NULL AS is_stored, content, contents, content = ANY(contents) AS is_known
        FROM jsonb_array_elements(CAST(:rows AS jsonb)) given LEFT JOIN LATERAL (
            SELECT to_jsonb(e) AS stored FROM treeshot.examples e
            WHERE collection = :collection AND id = given ->> 'id' OFFSET 0
        ) e ON true, treeshot.get_content(given) content, array_append(ARRAY(
            SELECT treeshot.get_content(previous) FROM treeshot.example_history
            WHERE collection = :collection AND id = given ->> 'id' AND previous IS NOT NULL OFFSET 0
        ), treeshot.get_content(stored)) contents"""
    deleted_count = 0
    unknown_count = 0
    with database.connect() as connection:
        for row in execute_sql(
            connection, sql, collection=collection, rows=examples.encode_records(versions)
        ):
            deleted_count += not row.is_stored
            # An export rounds numbers to floats, as the driver has just done to `contents`.
            is_known = row.is_known or json.dumps(row.content) in map(json.dumps, row.contents)
            unknown_count += not is_known
    return deleted_count, unknown_count


def _match_examples(collection: str, ids: Collection[str]) -> ColumnElement[bool]:
    """Return a condition on history rows. Empty `ids` matches every example of `collection`."""
    condition = _HISTORY.collection == collection
    return condition & (_HISTORY.id == any_(literal(list(ids), ARRAY(Text)))) if ids else condition
