"""Store and search passage vectors, and load passages as evidence."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from pgvector import HalfVector
from sqlalchemy import Connection, Row, any_, bindparam, case, func, select

from treeshot.encoder import Embedding, Vectors
from treeshot.evidence import Citation, Evidence
from treeshot.store import image_storage, schema, vectors
from treeshot.store.database import Database, execute_sql
from treeshot.store.documents import MAX_HEADING_CHARACTERS, MAX_URL_CHARACTERS
from treeshot.store.embedding_queue import EmbeddingBatch, claim_batch
from treeshot.store.queues import build_claim
from treeshot.store.spaces import Space
from treeshot.types import Problem

_PASSAGES = schema.passages
_DOCUMENTS = schema.documents
_QUEUE = schema.passage_queue
_SELECT_CONTENT = select(
    _PASSAGES.c.key,
    # The column has no length constraint, and every passage of a section repeats its value.
    func.left(_PASSAGES.c.heading, MAX_HEADING_CHARACTERS).label("heading"),
    _PASSAGES.c.text,
    _PASSAGES.c.image,
)
_SELECT_EVIDENCE = (
    _SELECT_CONTENT.add_columns(
        _PASSAGES.c.page,
        _DOCUMENTS.c.name,
        case((func.length(_DOCUMENTS.c.url) <= MAX_URL_CHARACTERS, _DOCUMENTS.c.url), else_="").label("url"),
    )
    .join_from(_PASSAGES, _DOCUMENTS, _DOCUMENTS.c.key == _PASSAGES.c.document)
    .where(_PASSAGES.c.key == any_(bindparam("keys")))
)
_SELECT_PENDING = _SELECT_CONTENT.join(_QUEUE, _QUEUE.c.passage == _PASSAGES.c.key).where(
    _QUEUE.c.space == bindparam("space_id")
)
_CLAIM = build_claim(_SELECT_PENDING, _QUEUE.c.passage, _PASSAGES)


@dataclass(frozen=True, slots=True)
class PassageMatch:
    """A passage's cosines with a query. A cosine is None if either side lacks that modality."""

    key: int
    text_similarity: float | None
    image_similarity: float | None
    bigram_overlap: float
    """The fraction of the query's Chinese, Japanese or Korean character bigrams that the passage contains."""


def load_evidence(database: Database, keys: Collection[int], source: str = "vector") -> dict[int, Evidence]:
    """Return evidence by passage key, in the order of `keys`, omitting deleted passages."""
    with database.connect() as connection:
        rows = execute_sql(connection, _SELECT_EVIDENCE, keys=list(keys)).all()
        digests = {row.image for row in rows if row.image}
        images = image_storage.load_images(connection, digests) if digests else {}
    evidence_by_key = {
        row.key: Evidence(
            source,
            _format_text(row),
            (images[row.image],) if row.image in images else (),
            (Citation(row.name, row.page, row.url),),
        )
        for row in rows
    }
    return {key: evidence_by_key[key] for key in keys if key in evidence_by_key}


def get_modalities(database: Database, space: Space) -> tuple[bool, bool]:
    """Return whether the space has any passage text vector, and whether it has any passage image vector."""
    with database.connect() as connection:
        text_passage, image_passage = execute_sql(
            connection,
            """SELECT (SELECT passage FROM treeshot.passage_vectors WHERE space = :space ORDER BY passage LIMIT 1),
                (SELECT passage FROM treeshot.passage_vectors WHERE space = :space AND image IS NOT NULL
                ORDER BY passage LIMIT 1)""",
            space=space.id,
        ).one()
    return text_passage is not None, image_passage is not None


def find_nearest(
    database: Database, space: Space, query: Embedding, size: int, breadth: int, question: str = ""
) -> list[PassageMatch]:
    """Return the `size` best matches by text, by image and by bigrams shared with `question`, unordered."""
    with database.connect() as connection:
        rows = execute_sql(
            connection,
            """SELECT * FROM treeshot.match_passages(
                :space, CAST(:text AS text), CAST(:image AS text), :question, :size, :breadth)""",
            space=space.id,
            size=size,
            breadth=breadth,
            text=_to_halfvec(query.text),
            image=_to_halfvec(query.image),
            question=question,
        )
        return [PassageMatch(*row) for row in rows]


def claim_passages(database: Database, space: Space, limit: int) -> AbstractContextManager[EmbeddingBatch]:
    """Claim up to `limit` queued passages. See `claim_batch`."""
    statement = _CLAIM.params(space_id=space.id, limit=limit)
    return claim_batch(database, space, statement, _read_batch, _save_batch)


def create_indexes(database: Database, space: Space) -> None:
    """Create the space's HNSW passage indexes if there are too many passages for an exact scan."""
    with database.connect() as connection:
        for modality in ("text", "image"):
            execute_sql(connection, "SELECT treeshot.index_passages(:space, :m)", space=space.id, m=modality)


def _read_batch(connection: Connection, rows: Sequence[Row[Any]]) -> EmbeddingBatch:
    images, _ = image_storage.decode_images(connection, {row.image for row in rows if row.image})
    problems = {
        row.key: Problem(_format_text(row), (images[row.image],) if row.image in images else ())
        for row in rows
    }
    return EmbeddingBatch(problems, {}, {})


def _save_batch(connection: Connection, space: Space, batch: EmbeddingBatch) -> None:
    execute_sql(
        connection,
        "DELETE FROM treeshot.passage_queue WHERE space = :space AND passage = ANY(:keys)",
        space=space.id,
        keys=list(batch.embeddings),
    )
    driver: Any = connection.connection.driver_connection
    with driver.cursor().copy("COPY treeshot.passage_vectors FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types(["int4", "int8", "halfvec", "halfvec"])
        for key, embedding in batch.embeddings.items():
            copy.write_row(
                (space.id, key, _to_halfvec(embedding.text, key), _to_halfvec(embedding.image, key))
            )


def _to_halfvec(modality: Vectors, key: int | None = None) -> HalfVector | None:
    """Return None for an absent modality. With a passage's `key`, return the perturbed vector to index."""
    if not modality.pooled.any():
        return None
    return HalfVector(modality.pooled if key is None else vectors.perturb_vector(modality.pooled, key))


def _format_text(row: Row[Any]) -> str:
    return f"{row.heading}\n{row.text}".strip()
