"""Track the source file of each triple, so that reloading a file replaces only that file's triples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    any_,
    delete,
    func,
    insert,
    literal,
    select,
    update,
)
from sqlalchemy.dialects.postgresql import ARRAY

from treeshot.store.database import execute_sql, force_index_scans
from treeshot.store.schema import edge_files, edge_passages, edges, terms
from treeshot.store.subqueries import has_row
from treeshot.store.triples import Triple, encode_json


class TripleFile(NamedTuple):
    """One load. `name` and `columns` identify it."""

    id: int
    name: str
    columns: list[str]
    digest: str


class TripleConflict(NamedTuple):
    """A stored triple that a file contradicts or no longer contains, but that may have another origin."""

    key: int
    origin: str
    triple: Triple


_HAS_CLAIMABLE_ORIGIN = edges.c.origin.in_(["unknown", "correction"])
_IS_IN_FILE = has_row(edge_files, edge_files.c.edge == edges.c.key)
_IS_IN_PASSAGE = has_row(edge_passages, edge_passages.c.edge == edges.c.key)


@dataclass(frozen=True, slots=True)
class TripleFileStore:
    """The files of one graph, within a transaction that holds the graph's lock.

    Lookups are lateral, with OFFSET 0, so that their cost depends on the file's size and not on the graph's.
    """

    connection: Connection
    graph_id: int

    @classmethod
    def lock_graph(cls, connection: Connection, collection: str) -> TripleFileStore:
        force_index_scans(connection)
        graph_id = execute_sql(connection, "SELECT treeshot.lock_graph(:name)", name=collection).scalar_one()
        return cls(connection, graph_id)

    def list_files(self) -> list[TripleFile]:
        sql = "SELECT id, name, columns, digest FROM treeshot.triple_files WHERE graph = :graph ORDER BY id"
        return [TripleFile(*row) for row in execute_sql(self.connection, sql, graph=self.graph_id)]

    def create_file(self, name: str, columns: Sequence[str], digest: str) -> int:
        sql = """INSERT INTO treeshot.triple_files (graph, name, columns, digest)
            VALUES (:graph, :name, CAST(:columns AS text[]), :digest) RETURNING id"""
        result = execute_sql(
            self.connection, sql, graph=self.graph_id, name=name, columns=columns, digest=digest
        )
        return int(result.scalar_one())

    def add_triples(self, file_id: int, triples: Sequence[Triple], *, restore: bool) -> tuple[int, int]:
        """Return the counts of new triples and of triples skipped for a tombstone. `restore` skips none."""
        sql = """SELECT * FROM treeshot.store_edges(
            :graph, CAST(:triples AS jsonb), file_id => :file, restore => :restore)"""
        added_count, skipped_count = execute_sql(
            self.connection,
            sql,
            graph=self.graph_id,
            triples=encode_json(triples),
            file=file_id,
            restore=restore,
        ).one()
        return added_count, skipped_count

    def count_pairs(self, previous_id: int, file_id: int) -> tuple[int, int]:
        """Count the (subject, predicate) pairs of the load `previous_id`, and those that `file_id` has too."""
        sql = """SELECT count(*), count(*) FILTER (WHERE is_shared) FROM (
            SELECT bool_or(file = :file) AS is_shared FROM treeshot.edge_files link,
                LATERAL (SELECT subject, predicate FROM treeshot.edges WHERE key = link.edge OFFSET 0) e
            WHERE file IN (:previous, :file) GROUP BY subject, predicate HAVING bool_or(file = :previous)
        ) pairs"""
        previous_count, shared_count = execute_sql(
            self.connection, sql, previous=previous_id, file=file_id
        ).one()
        return previous_count, shared_count

    def list_stale_edges(self, previous_id: int, file_id: int) -> list[int]:
        """Return the keys of the edges that are in the load `previous_id` but not in the load `file_id`."""
        sql = """SELECT edge FROM treeshot.edge_files WHERE file = :previous
            EXCEPT SELECT edge FROM treeshot.edge_files WHERE file = :file"""
        return list(execute_sql(self.connection, sql, previous=previous_id, file=file_id).scalars())

    def list_conflicting_edges(self, file_id: int) -> list[int]:
        """Return the keys of other edges that share a subject and predicate with the load `file_id`."""
        sql = """SELECT other.key FROM (
                SELECT DISTINCT subject, predicate FROM treeshot.edge_files link,
                    LATERAL (SELECT * FROM treeshot.edges WHERE key = link.edge OFFSET 0) e
                WHERE link.file = :file
            ) pair, LATERAL (SELECT key FROM treeshot.edges
                WHERE subject = pair.subject AND predicate = pair.predicate OFFSET 0) other
            EXCEPT SELECT edge FROM treeshot.edge_files WHERE file = :file"""
        return list(execute_sql(self.connection, sql, file=file_id).scalars())

    def find_file_ids(self, keys: Sequence[int]) -> set[int]:
        """Return the ids of the loads that have any of the edges `keys`."""
        statement = select(edge_files.c.file).where(edge_files.c.edge == any_(_bind_keys(keys))).distinct()
        return set(self.connection.scalars(statement))

    def find_conflicts(self, keys: Sequence[int], previous_id: int | None) -> list[TripleConflict]:
        """Return the corrections and unknown-origin edges in `keys` that no other file or passage has."""
        names = (
            select(terms.c.name).where(terms.c.key == edges.c[position]).scalar_subquery()
            for position in Triple._fields
        )
        is_in_other_file = has_row(
            edge_files, edge_files.c.edge == edges.c.key, edge_files.c.file.is_distinct_from(previous_id)
        )
        rows = self.connection.execute(
            select(edges.c.key, edges.c.origin, *names)
            .where(edges.c.key == any_(_bind_keys(keys)), _HAS_CLAIMABLE_ORIGIN)
            .where(~_IS_IN_PASSAGE, ~is_in_other_file)
            .order_by(edges.c.key)
        )
        return [TripleConflict(row.key, row.origin, Triple(*row[2:])) for row in rows]

    def link_edges(self, file_id: int, keys: Sequence[int]) -> None:
        links = select(func.unnest(_bind_keys(keys)), literal(file_id))
        self.connection.execute(insert(edge_files).from_select(["edge", "file"], links))

    def claim_edges(self, file_id: int, keys: Sequence[int] = ()) -> None:
        """Clear the "unknown" and "correction" origins of the file's edges and of `keys`."""
        file_keys = func.array(
            select(edge_files.c.edge).where(edge_files.c.file == file_id).scalar_subquery()
        )
        is_claimed = edges.c.key == any_(func.array_cat(_bind_keys(keys), file_keys))
        self.connection.execute(update(edges).where(_HAS_CLAIMABLE_ORIGIN, is_claimed).values(origin=None))

    def list_edges(self, file_id: int) -> list[int]:
        sql = "SELECT edge FROM treeshot.edge_files WHERE file = :file"
        return list(execute_sql(self.connection, sql, file=file_id).scalars())

    def delete_file(self, file_id: int) -> None:
        """Delete the load `file_id`. Its edges remain until `delete_unsupported_edges` is called."""
        execute_sql(self.connection, "DELETE FROM treeshot.edge_files WHERE file = :file", file=file_id)
        execute_sql(self.connection, "DELETE FROM treeshot.triple_files WHERE id = :file", file=file_id)

    def delete_unsupported_edges(self, keys: Sequence[int]) -> int:
        """Delete those of `keys` that no file, SQL statement or passage supports, and return their number."""
        is_unstated = (edges.c.key == any_(_bind_keys(keys))) & edges.c.origin.is_(None) & ~_IS_IN_FILE
        deleted_count = self.connection.execute(delete(edges).where(is_unstated, ~_IS_IN_PASSAGE)).rowcount
        self.connection.execute(update(edges).where(is_unstated).values(stated=False))
        return deleted_count


def _bind_keys(keys: Sequence[int]) -> ColumnElement[Any]:
    return literal(list(keys), ARRAY(BigInteger))
