"""Add, count and delete the triples of a collection's graph."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Text, any_, cast, func, literal, select, true
from sqlalchemy.dialects.postgresql import JSONB, array

from treeshot.store.database import Database, execute_sql, force_index_scans, sanitize_text
from treeshot.store.schema import edge_files, edge_passages, edges
from treeshot.store.subqueries import has_row, prevent_flattening, select_correlated


class Triple(NamedTuple):
    """Each part is a plain name or an N-Triples term. An object that is a number or an ISO date is a value."""

    subject: str
    predicate: str
    object: str


@dataclass(frozen=True, slots=True)
class GraphCounts:
    triples: int = 0
    entities: int = 0
    predicates: int = 0


def add_triples(
    connection: Connection, collection: str, triples: Iterable[Triple], passage: int | None = None
) -> int:
    """Insert `triples` in the current transaction and return the number of new ones.

    Other writers of the graph block until the transaction ends. If `passage` is set, the triples persist only
    while a passage supports them, and nothing is inserted if that passage no longer exists.
    """
    sql = "SELECT treeshot.store_triples(:collection, CAST(:triples AS jsonb), CAST(:passage AS bigint))"
    return int(
        execute_sql(
            connection, sql, collection=collection, triples=encode_json(triples), passage=passage
        ).scalar_one()
    )


def remove_triples(connection: Connection, collection: str, triples: Iterable[Triple]) -> int:
    """Delete `triples` regardless of origin and return the number deleted.

    A triple from a loaded file or a passage leaves a tombstone, so that its source does not restore it.
    """
    graph_id = _lock_graph(connection, collection)
    rows = func.jsonb_array_elements(cast(literal(encode_json(triples), Text), JSONB)).table_valued("value")
    conditions = (
        _match_cell(graph_id, position, rows.c.value.op("->>")(index))
        for index, position in enumerate(Triple._fields)
    )
    has_source = has_row(edge_files, edge_files.c.edge == edges.c.key) | has_row(
        edge_passages, edge_passages.c.edge == edges.c.key
    )
    matches = prevent_flattening(
        select_correlated(edges, edges.c.key, has_source.label("has_source")).where(*conditions)
    ).lateral()
    matched_rows = connection.execute(
        select(matches).select_from(rows.join(matches, true())).distinct()
    ).all()
    sql = "SELECT treeshot.delete_with_tombstones(CAST(:keys AS bigint[]))"
    execute_sql(connection, sql, keys=[row.key for row in matched_rows if row.has_source])
    sql = "DELETE FROM treeshot.edges WHERE key = ANY (CAST(:keys AS bigint[]))"
    execute_sql(connection, sql, keys=[row.key for row in matched_rows if not row.has_source])
    return len(matched_rows)


def encode_json(items: Iterable[object]) -> str:
    encoded = json.dumps(list(items), ensure_ascii=False)
    return json.dumps(sanitize_text(json.loads(encoded))) if "\\u0000" in encoded else encoded


def get_triple_count(database: Database, collection: str) -> int:
    """Return the stored triple count of `collection`, without scanning its edges."""
    with database.connect() as connection:
        sql = "SELECT size FROM treeshot.graphs WHERE collection = :collection"
        return execute_sql(connection, sql, collection=collection).scalar() or 0


def list_graph_collections(database: Database, max_triples: int) -> list[str]:
    """Return the collections that have between 1 and `max_triples` triples, smallest first."""
    with database.connect() as connection:
        sql = "SELECT collection FROM treeshot.graphs WHERE size BETWEEN 1 AND :max_triples ORDER BY size"
        return list(execute_sql(connection, sql, max_triples=max_triples).scalars())


def get_graph_counts(database: Database, collection: str) -> GraphCounts:
    sql = """SELECT size,
        (SELECT count(*) FROM treeshot.terms WHERE graph = id AND kind = 'entity'),
        (SELECT count(*) FROM treeshot.terms WHERE graph = id AND kind = 'predicate')
        FROM treeshot.graphs WHERE collection = :collection"""
    with database.connect() as connection:
        return GraphCounts(*execute_sql(connection, sql, collection=collection).first() or ())


def delete_matching_triples(
    database: Database,
    collection: str,
    subject: str | None = None,
    predicate: str | None = None,
    object: str | None = None,
) -> int:
    """Delete the triples, including extracted ones, that match every non-None part. Return their count.

    Each leaves a tombstone, so that neither loading a file nor extraction restores it.
    """
    cells = zip(Triple._fields, (subject, predicate, object), strict=True)
    with database.transaction() as connection:
        graph_id = _lock_graph(connection, collection)
        conditions = (
            _match_cell(graph_id, position, literal(cell, Text))
            for position, cell in cells
            if cell is not None
        )
        keys = select(edges.c.key).where(edges.c.graph == graph_id, *conditions).scalar_subquery()
        statement = select(func.treeshot.delete_with_tombstones(func.array(keys)))
        return int(connection.execute(statement).scalar_one())


def delete_stated_triples(database: Database, collection: str) -> int:
    """Delete the triples that no passage supports and return their count.

    The remaining triples are then deleted together with their passages.
    """
    with database.transaction() as connection:
        graph_id = _lock_graph(connection, collection)
        sql = """DELETE FROM treeshot.edges e
            WHERE graph = :graph AND NOT EXISTS (SELECT FROM treeshot.edge_passages WHERE edge = e.key)"""
        removed_count = execute_sql(connection, sql, graph=graph_id).rowcount
        for sql in (
            "UPDATE treeshot.edges SET stated = false, origin = NULL WHERE graph = :graph AND stated",
            """DELETE FROM treeshot.edge_files
                WHERE file = ANY (ARRAY(SELECT id FROM treeshot.triple_files WHERE graph = :graph))""",
            "DELETE FROM treeshot.triple_files WHERE graph = :graph",
            "DELETE FROM treeshot.deleted_triples WHERE graph = :graph",
        ):
            execute_sql(connection, sql, graph=graph_id)
        return removed_count


def analyze_tables(database: Database) -> None:
    """Vacuum and analyze the graph tables, to enable index-only scans and update planner statistics."""
    with database.connect() as connection:
        execute_sql(
            connection, "VACUUM (ANALYZE, SKIP_LOCKED) treeshot.edges, treeshot.terms, treeshot.names"
        )


def _lock_graph(connection: Connection, collection: str) -> int | None:
    force_index_scans(connection)
    sql = "SELECT id FROM treeshot.graphs WHERE collection = :collection FOR NO KEY UPDATE"
    return execute_sql(connection, sql, collection=collection).scalar()


def _match_cell(graph_id: int | None, position: str, cell: ColumnElement[Any]) -> ColumnElement[bool]:
    """Return the condition that an edge has `cell` at `position`. An object may be an entity, value or label."""
    roles = ("subject", "object", "text") if position == "object" else (position,)
    keys = [
        func.treeshot.find_term(graph_id, func.treeshot.term(cell, role), cell, position == "predicate")
        for role in roles
    ]
    # As a subquery, the array is computed once even where the condition is not an index condition.
    candidates = select(func.unnest(array(keys))).correlate_except(None).scalar_subquery()
    return edges.c[position] == any_(func.array(candidates))
