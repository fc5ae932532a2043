"""List and delete collections, and read and write their default request options."""

import json
from collections.abc import Mapping
from typing import Any

from treeshot.errors import TreeshotError
from treeshot.store import examples, image_storage
from treeshot.store.database import Database, execute_sql


class UnknownCollectionError(TreeshotError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"there is no collection named {name!r}: `treeshot kb import`, `add-documents` or `add-triples` creates one"
        )


def list_names(database: Database) -> list[str]:
    with database.connect() as connection:
        return list(execute_sql(connection, "SELECT name FROM treeshot.collections ORDER BY name").scalars())


def get_defaults(database: Database, name: str) -> dict[str, Any]:
    with database.connect() as connection:
        sql = "SELECT defaults FROM treeshot.collections WHERE name = :name"
        if (stored_defaults := execute_sql(connection, sql, name=name).scalar()) is None:
            raise UnknownCollectionError(name)
        return dict(stored_defaults)


def require_collection(database: Database, name: str) -> None:
    """Raise UnknownCollectionError if no collection is named `name`."""
    get_defaults(database, name)


def set_defaults(database: Database, name: str, defaults: Mapping[str, Any]) -> None:
    """Replace the options that apply when neither a request nor the settings specify them."""
    with database.connect() as connection:
        sql = "UPDATE treeshot.collections SET defaults = CAST(:defaults AS jsonb) WHERE name = :name"
        if not execute_sql(connection, sql, name=name, defaults=json.dumps(dict(defaults))).rowcount:
            raise UnknownCollectionError(name)


def update_defaults(database: Database, name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` into the defaults, removing keys whose value is None, and return the result."""
    with database.connect() as connection:
        sql = """UPDATE treeshot.collections SET defaults = jsonb_strip_nulls(defaults || CAST(:changes AS jsonb))
            WHERE name = :name RETURNING defaults"""
        if (
            merged_defaults := execute_sql(
                connection, sql, name=name, changes=json.dumps(dict(changes))
            ).scalar()
        ) is None:
            raise UnknownCollectionError(name)
        return dict(merged_defaults)


def get_default_sources(database: Database) -> dict[str, Any]:
    """Return the default sources by collection name, for the collections that have any."""
    with database.connect() as connection:
        sql = "SELECT name, defaults -> 'sources' FROM treeshot.collections WHERE defaults ? 'sources'"
        return {row[0]: row[1] for row in execute_sql(connection, sql)}


def delete_collection(database: Database, name: str) -> None:
    """Delete the collection with its examples, documents, graph, vectors and unused images. Keep its history."""
    with database.transaction() as connection:
        examples.set_change_source(connection, "kb delete")
        # Lock the examples first, as every writer does, so that this waits for workers and cannot deadlock.
        execute_sql(connection, "DELETE FROM treeshot.examples WHERE collection = :name", name=name)
        execute_sql(connection, "DELETE FROM treeshot.documents WHERE collection = :name", name=name)
    with database.transaction() as connection:
        if not execute_sql(
            connection, "DELETE FROM treeshot.collections WHERE name = :name", name=name
        ).rowcount:
            raise UnknownCollectionError(name)
        execute_sql(connection, "DELETE FROM treeshot.reasoning_queue WHERE collection = :name", name=name)
    with database.transaction() as connection:
        image_storage.delete_unreferenced(connection)
