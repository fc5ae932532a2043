"""Write and delete a collection's documents. `passages` stores their vectors and retrieves them."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, func, select, tuple_

from treeshot.errors import BadInput
from treeshot.images import Image
from treeshot.store import image_storage, schema
from treeshot.store.database import Database, execute_sql, force_index_scans, sanitize_text
from treeshot.store.examples import WriteOutcome

MAX_HEADING_CHARACTERS = 200
MAX_URL_CHARACTERS = 2000

_IS_UNDESCRIBED = schema.passages.c.image.is_not(None) & schema.passages.c.described_by.is_(None)


@dataclass(frozen=True, slots=True)
class Passage:
    """A chunk of text, or an image with its caption."""

    text: str
    heading: str = ""
    page: int | None = None
    image: Image | None = None
    surroundings: str = ""
    original: bytes = field(default=b"", compare=False, repr=False)
    """The bytes from which `image` was decoded."""


@dataclass(frozen=True, slots=True)
class Document:
    name: str
    url: str = ""
    origin: str | None = None
    fingerprint: str | None = None


def list_documents(database: Database, collection: str) -> list[Document]:
    with database.connect() as connection:
        sql = "SELECT name, url, origin, fingerprint FROM treeshot.documents WHERE collection = :c ORDER BY name"
        return [Document(*row) for row in execute_sql(connection, sql, c=collection)]


def resolve_document_names(stored_documents: Sequence[Document], name_or_path: str) -> list[str]:
    """Return the names that match `name_or_path`: a document name, or else a file or directory.

    The file or directory does not have to exist.
    """
    if not name_or_path or any(document.name == name_or_path for document in stored_documents):
        return [name_or_path] if name_or_path else []
    prefix = name_or_path.rstrip("/") + "/"
    path = Path(os.path.realpath(name_or_path))
    by_name = [document.name for document in stored_documents if document.name.startswith(prefix)]
    return [
        document.name
        for document in stored_documents
        if document.origin and Path(document.origin).is_relative_to(path)
    ] or by_name


class PassageIdentity(NamedTuple):
    """The inputs from which a passage's description, vectors and triples are derived."""

    heading: str
    image: str | None
    text: str
    """For an image, its surroundings, which captioning does not change."""


StoredPassages = Sequence[tuple[int, PassageIdentity]]
"""The position and identity of each row of a document."""


def identify_passages(passages: Iterable[Passage]) -> set[PassageIdentity]:
    return {_identify_row(_build_row(passage, 0)) for passage in passages}


def compute_checksum(identities: Collection[PassageIdentity]) -> str:
    """Return a digest that is independent of order and repetition. Its values are stored."""
    return hashlib.sha256(b"".join(sorted(map(msgspec.json.encode, set(identities))))).hexdigest()


def save_document(
    database: Database,
    collection: str,
    document: Document,
    passages: Sequence[Passage],
    should_replace: Callable[[StoredPassages], bool] = lambda _: True,
) -> WriteOutcome:
    """Store `document` in one transaction. An unchanged passage keeps its key and all data derived from it.

    `should_replace` is called for an existing document while it is locked. If it returns False, the stored
    passages stay. Raise BadInput if the stored document of that name has another `origin`.
    """
    with database.transaction() as connection:
        force_index_scans(connection)
        key, is_new = execute_sql(
            connection,
            """INSERT INTO treeshot.documents AS d (collection, name, url, origin, fingerprint)
            VALUES (:collection, :name, :url, :origin, :fingerprint)
            ON CONFLICT (collection, name) DO UPDATE SET name = d.name WHERE false RETURNING key, true""",
            collection=collection,
            **msgspec.to_builtins(document),
        ).first() or (_lock_document(connection, collection, document), False)
        rows = (
            execute_sql(connection, "SELECT * FROM treeshot.passages WHERE document = :d", d=key)
            .mappings()
            .all()
        )
        changed = False
        if is_new:
            _delete_tombstones(connection, collection, [document.origin])
        if is_new or should_replace([(row["position"], _identify_row(row)) for row in rows]):
            changed = _replace_passages(connection, key, rows, passages)
        changed |= _update_document(connection, collection, document.name, document)
    return "added" if is_new else "updated" if changed else "unchanged"


def update_document(database: Database, collection: str, name: str, document: Document) -> None:
    """Set the name, URL, origin and fingerprint of the document `name` to those of `document`."""
    with database.connect() as connection:
        _update_document(connection, collection, name, document)


def delete_documents(
    database: Database, collection: str, names: Collection[str], *, keep_tombstones: bool = True
) -> list[str]:
    """Return those of `names` that were stored. A trigger writes a tombstone for each one's `origin`."""
    with database.transaction() as connection:
        sql = "DELETE FROM treeshot.documents WHERE collection = :c AND name = ANY(:names) RETURNING name, origin"
        rows = execute_sql(connection, sql, c=collection, names=list(names)).all()
        if not keep_tombstones:
            _delete_tombstones(connection, collection, [row.origin for row in rows])
    return sorted(row.name for row in rows)


def list_deleted_origins(database: Database, collection: str) -> set[str]:
    """Return the paths of the documents that a user has deleted and not added again."""
    with database.connect() as connection:
        sql = "SELECT origin FROM treeshot.deleted_documents WHERE collection = :collection"
        return set(execute_sql(connection, sql, collection=collection).scalars())


def get_document_counts(database: Database, collection: str) -> dict[str, int]:
    passage = schema.passages.c
    document_count = select(func.count()).where(schema.documents.c.collection == collection)
    image_count = func.count(tuple_(passage.document, passage.image).distinct())
    statement = select(
        document_count.scalar_subquery().label("documents"),
        func.count().label("passages"),
        image_count.filter(passage.image.is_not(None)).label("pictures"),
        func.count().filter(_IS_UNDESCRIBED).label("undescribed"),
    ).where(passage.collection == collection)
    with database.connect() as connection:
        return connection.execute(statement).one()._asdict()


def list_undescribed_keys(database: Database, collection: str) -> list[int]:
    passage = schema.passages.c
    statement = select(passage.key).where(passage.collection == collection, _IS_UNDESCRIBED)
    with database.connect() as connection:
        return list(connection.scalars(statement.order_by(passage.key)))


def get_image_passage(database: Database, key: int) -> Passage | None:
    """Return the passage `key`, or None if it does not exist. Its `image` is None if decoding fails."""
    with database.connect() as connection:
        if not (
            row := execute_sql(
                connection, "SELECT * FROM treeshot.passages WHERE key = :key", key=key
            ).first()
        ):
            return None
        image = image_storage.decode_images(connection, [row.image])[0].get(row.image)
    return Passage(row.text, row.heading[:MAX_HEADING_CHARACTERS], row.page, image, row.surroundings)


def save_description(database: Database, key: int, texts: Sequence[str], model: str) -> bool:
    """Replace the undescribed image passage `key` with one per text. Return False if it no longer exists."""
    with database.transaction() as connection:
        # Lock the document first, in the same order as `save_document` and deletion.
        execute_sql(
            connection,
            """SELECT FROM treeshot.documents
            WHERE key = (SELECT document FROM treeshot.passages WHERE key = :key) FOR SHARE""",
            key=key,
        )
        inserted = execute_sql(
            connection,
            """WITH waiting AS (DELETE FROM treeshot.passages WHERE key = :key RETURNING *)
            INSERT INTO treeshot.passages
                (document, position, page, heading, text, image, surroundings, described_by)
            SELECT document, position, page, heading, written, image, surroundings, :model
            FROM waiting, unnest(CAST(:texts AS text[])) written""",
            key=key,
            texts=list(texts),
            model=model,
        )
        return bool(inserted.rowcount)


def _delete_tombstones(connection: Connection, collection: str, origins: list[str | None]) -> None:
    sql = """DELETE FROM treeshot.deleted_documents
        WHERE collection = :collection AND origin = ANY (CAST(:origins AS text[]))"""
    execute_sql(connection, sql, collection=collection, origins=origins)


def _lock_document(connection: Connection, collection: str, document: Document) -> int:
    """Return its key. FOR UPDATE also blocks inserts of its passages until the transaction ends."""
    sql = "SELECT key, origin FROM treeshot.documents WHERE collection = :collection AND name = :name FOR UPDATE"
    key, origin = execute_sql(connection, sql, collection=collection, name=document.name).one()
    if origin != document.origin:
        raise BadInput(f"another document was just stored as {document.name!r}: run the command again")
    return int(key)


def _update_document(connection: Connection, collection: str, previous_name: str, document: Document) -> bool:
    """Return whether anything changed besides the part of `fingerprint` after its first line."""
    changed = execute_sql(
        connection,
        """WITH previous AS (
            SELECT key, name, url, origin, fingerprint FROM treeshot.documents
            WHERE collection = :collection AND name = :former
        )
        UPDATE treeshot.documents d SET name = :name, url = :url, origin = :origin, fingerprint = :fingerprint
        FROM previous p WHERE d.key = p.key
            AND (d.name, d.url, d.origin, d.fingerprint) IS DISTINCT FROM (:name, :url, :origin, :fingerprint)
        RETURNING (p.name, p.url, p.origin, split_part(p.fingerprint, chr(10), 1))
            IS DISTINCT FROM (d.name, d.url, d.origin, split_part(d.fingerprint, chr(10), 1))""",
        collection=collection,
        former=previous_name,
        **msgspec.to_builtins(document),
    )
    return bool(changed.scalar())


def _replace_passages(
    connection: Connection, document: int, rows: Iterable[Any], passages: Sequence[Passage]
) -> bool:
    columns_by_identity: dict[PassageIdentity, dict[str, Any]] = {}
    for position, passage in enumerate(passages):
        columns = _build_row(passage, position)
        columns_by_identity.setdefault(_identify_row(columns), columns)
    rows_by_identity = defaultdict(list)
    for row in rows:
        rows_by_identity[_identify_row(row)].append(row)
    removed_keys = [
        row["key"]
        for identity in rows_by_identity.keys() - columns_by_identity.keys()
        for row in rows_by_identity[identity]
    ]
    new_rows = [
        columns for identity, columns in columns_by_identity.items() if identity not in rows_by_identity
    ]
    moved_rows = [
        {"key": row["key"], "position": columns["position"], "page": columns["page"]}
        for identity, columns in columns_by_identity.items()
        for row in rows_by_identity.get(identity, ())
        if (row["position"], row["page"]) != (columns["position"], columns["page"])
    ]
    if new_rows:
        originals = {
            passage.image: passage.original or passage.image.data for passage in passages if passage.image
        }
        image_storage.save_images(
            connection, originals, {image.digest: data for image, data in originals.items()}
        )
        execute_sql(
            connection,
            """INSERT INTO treeshot.passages (document, position, page, heading, text, image, surroundings)
            SELECT :document, given.* FROM jsonb_to_recordset(CAST(:rows AS jsonb))
                AS given(position int, page int, heading text, text text, image text, surroundings text)""",
            document=document,
            rows=msgspec.json.encode(new_rows).decode(),
        )
    if moved_rows:
        execute_sql(
            connection,
            """UPDATE treeshot.passages p SET position = given.position, page = given.page
            FROM jsonb_to_recordset(CAST(:rows AS jsonb)) AS given(key bigint, position int, page int)
            WHERE p.key = given.key""",
            rows=msgspec.json.encode(moved_rows).decode(),
        )
    if removed_keys:
        execute_sql(connection, "DELETE FROM treeshot.passages WHERE key = ANY(:keys)", keys=removed_keys)
    return bool(new_rows or moved_rows or removed_keys)


def _build_row(passage: Passage, position: int) -> dict[str, Any]:
    text_columns = {"heading": passage.heading, "text": passage.text, "surroundings": passage.surroundings}
    image = passage.image.digest if passage.image else None
    return {**sanitize_text(text_columns), "position": position, "page": passage.page, "image": image}


def _identify_row(columns: Any) -> PassageIdentity:
    text = columns["surroundings" if columns["image"] else "text"]
    return PassageIdentity(columns["heading"], columns["image"], text)
