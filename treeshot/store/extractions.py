"""Track which passages are pending triple extraction, and store the extracted triples."""

from collections.abc import Sequence

from treeshot.store import triples
from treeshot.store.database import Database, execute_sql, force_index_scans
from treeshot.store.documents import Passage


def list_pending_keys(database: Database, collection: str) -> list[int]:
    sql = """SELECT key FROM treeshot.passages WHERE collection = :collection
        AND NOT EXISTS (SELECT FROM treeshot.extractions WHERE passage = key) ORDER BY key"""
    with database.connect() as connection:
        return list(execute_sql(connection, sql, collection=collection).scalars())


def get_pending_passage(database: Database, key: int) -> Passage | None:
    """Return the passage `key`, or None if it was deleted or has already been processed."""
    sql = """SELECT text, heading FROM treeshot.passages WHERE key = :key
        AND NOT EXISTS (SELECT FROM treeshot.extractions WHERE passage = key)"""
    with database.connect() as connection:
        row = execute_sql(connection, sql, key=key).first()
    return Passage(*row) if row else None


def save_extraction(
    database: Database,
    collection: str,
    key: int,
    extracted_triples: Sequence[triples.Triple],
    model_name: str,
) -> int | None:
    """Store `extracted_triples` and return the number of new ones.

    Return None if the passage `key` was deleted or processed concurrently.
    """
    with database.transaction() as connection:
        force_index_scans(connection)
        sql = """INSERT INTO treeshot.extractions
            SELECT key, :model FROM treeshot.passages WHERE key = :key FOR KEY SHARE ON CONFLICT DO NOTHING"""
        if not execute_sql(connection, sql, key=key, model=model_name).rowcount:
            return None
        execute_sql(connection, "DELETE FROM treeshot.edge_passages WHERE passage = :key", key=key)
        return triples.add_triples(connection, collection, extracted_triples, key)
