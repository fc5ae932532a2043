"""The change feed that synchronizes a replica of a collection's graph with the tables."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from uuid import UUID

from sqlalchemy import Connection

from treeshot.store.database import Database, execute_sql, force_index_scans

_BATCH_SIZE = 20_000


class GraphVersion(NamedTuple):
    """Identifies a graph state: equal versions have equal triples. The default means no graph."""

    graph: int = 0
    revision: int = 0
    stamp: UUID | None = None
    size: int = 0


CommandSender = Callable[[Literal["clear", "add", "remove"], str], None]
"""A callback that takes a command and N-Triples text."""


def get_version(database: Database, collection: str) -> GraphVersion:
    with database.connect() as connection:
        return _read_version(connection, collection)


def catch_up(
    database: Database, collection: str, loaded_version: GraphVersion | None, send: CommandSender
) -> GraphVersion:
    """Send the changes since `loaded_version`, or else a snapshot, and return the version sent.

    All data is read from one REPEATABLE READ transaction.
    """
    with database.transaction("REPEATABLE READ") as connection:
        current_version = _read_version(connection, collection)
        if loaded_version and _can_replay_changes(connection, loaded_version, current_version):
            _send_changes(connection, loaded_version, send)
        elif loaded_version != current_version:
            _send_snapshot(connection, current_version.graph, send)
        return current_version


def _read_version(connection: Connection, collection: str) -> GraphVersion:
    sql = "SELECT id, revision, stamp, size FROM treeshot.graphs WHERE collection = :collection"
    return GraphVersion(*execute_sql(connection, sql, collection=collection).first() or ())


def _can_replay_changes(
    connection: Connection, loaded_version: GraphVersion, current_version: GraphVersion
) -> bool:
    sql = """SELECT count(*), sum(size), bool_or(former = :stamp)
        FROM treeshot.graph_changes WHERE graph = :graph AND revision > :revision"""
    revision_count, changed_count, is_successor = execute_sql(
        connection,
        sql,
        graph=current_version.graph,
        revision=loaded_version.revision,
        stamp=loaded_version.stamp,
    ).one()
    return bool(
        is_successor
        and revision_count == current_version.revision - loaded_version.revision
        and changed_count <= max(_BATCH_SIZE, current_version.size // 5)
    )


def _send_changes(connection: Connection, loaded_version: GraphVersion, send: CommandSender) -> None:
    force_index_scans(connection)
    sql = """WITH since AS (SELECT * FROM treeshot.graph_changes WHERE graph = :graph AND revision > :revision)
        SELECT (SELECT string_agg(removed, '') FROM since), (
            SELECT string_agg(treeshot.statement(subject, predicate, object), '') FROM treeshot.edges
            WHERE key = ANY (ARRAY(SELECT unnest(added) FROM since))
        )"""
    removed, added = execute_sql(
        connection, sql, graph=loaded_version.graph, revision=loaded_version.revision
    ).one()
    send("remove", removed)
    send("add", added or "")


def _send_snapshot(connection: Connection, graph_id: int, send: CommandSender) -> None:
    """Send all triples. PostgreSQL formats the N-Triples, to minimize CPU use in the serving process."""
    send("clear", "")
    execute_sql(
        connection, "SET LOCAL jit = off; SET LOCAL work_mem = '64MB'; SET LOCAL cursor_tuple_fraction = 1"
    )
    execute_sql(connection, "SET LOCAL enable_nestloop = off")
    sql = """SELECT s.term || ' ' || p.term || ' ' || o.term || E' .\\n' FROM treeshot.edges e
        JOIN treeshot.terms s ON s.key = e.subject AND s.graph = e.graph
        JOIN treeshot.terms p ON p.key = e.predicate AND p.graph = e.graph AND p.kind = 'predicate'
        JOIN treeshot.terms o ON o.key = e.object AND o.graph = e.graph WHERE e.graph = %s"""
    driver: Any = connection.connection.driver_connection
    with driver.cursor("triples", binary=True) as cursor:
        cursor.execute(sql, [graph_id])
        while rows := cursor.fetchmany(_BATCH_SIZE):
            send("add", "".join([line for (line,) in rows]))
