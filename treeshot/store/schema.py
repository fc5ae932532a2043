"""SQLAlchemy Core definitions of the tables and views in the `treeshot` schema.

They exist to build statements, not to create the schema: `treeshot/migrations/*.sql` owns the DDL, including
defaults, constraints, indexes and triggers. Pass a statement to `execute_sql` or `Connection.execute`.
"""

from pgvector.sqlalchemy import HALFVEC
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    Identity,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    Uuid,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

METADATA = MetaData(schema="treeshot")

schema_migrations = Table(
    "schema_migrations",
    METADATA,
    Column("name", Text, primary_key=True),
    Column("applied_at", DateTime(timezone=True)),
)

migrations = Table(
    "migrations",
    METADATA,
    Column("name", Text, primary_key=True),
    Column("checksum", Text),
    Column("applied_at", DateTime(timezone=True)),
)

collections = Table(
    "collections",
    METADATA,
    Column("name", Text, primary_key=True),
    Column("defaults", JSONB),
)

images = Table(
    "images",
    METADATA,
    Column("digest", Text, primary_key=True),
    Column("original", LargeBinary),
    Column("normalised", LargeBinary),
    Column("mime", Text),
    Column("width", Integer),
    Column("height", Integer),
)

examples = Table(
    "examples",
    METADATA,
    Column("collection", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("images", ARRAY(Text)),
    Column("question", Text),
    Column("choices", ARRAY(Text)),
    Column("hint", Text),
    Column("answer", Text),
    Column("answers", ARRAY(Text)),
    Column("reasoning", Text),
    Column("reasoning_model", Text),
    Column("reasoning_score", Double),
    Column("metadata", JSONB),
    Column("key", BigInteger, Identity(always=True)),
    Column("reasoning_stale", Boolean),
    Column("system", Text),
    Column("schema", Text),
)

example_images = Table(
    "example_images",
    METADATA,
    Column("example", BigInteger, primary_key=True),
    Column("digest", Text, primary_key=True),
)

changes = Table(
    "changes",
    METADATA,
    Column("collection", Text),
    Column("revision", BigInteger),
    Column("drift", BigInteger),
)

spaces = Table(
    "spaces",
    METADATA,
    Column("id", Integer, Identity(always=True), primary_key=True),
    Column("collection", Text),
    Column("encoder", Text),
    Column("dimensions", Integer),
    Column("finished", Boolean),
    Column("calibration", JSONB),
    Column("calibrated_drift", BigInteger),
    Column("calibrated_size", BigInteger),
    Column("calibrated_at", DateTime(timezone=True)),
)

embeddings = Table(
    "embeddings",
    METADATA,
    Column("space", Integer, primary_key=True),
    Column("example", BigInteger, primary_key=True),
    Column("stamp", BigInteger),
    Column("pooled", HALFVEC),
    Column("vectors", LargeBinary),
)

embedding_queue = Table(
    "embedding_queue",
    METADATA,
    Column("space", Integer, primary_key=True),
    Column("example", BigInteger, primary_key=True),
    Column("fault", Text),
)

reasoning_queue = Table(
    "reasoning_queue",
    METADATA,
    Column("collection", Text, primary_key=True),
    Column("example", BigInteger, primary_key=True),
)

revisions = Table(  # view
    "revisions",
    METADATA,
    Column("collection", Text),
    Column("revision", BigInteger),
    Column("drift", BigInteger),
)

documents = Table(
    "documents",
    METADATA,
    Column("collection", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("url", Text),
    Column("origin", Text),
    Column("fingerprint", Text),
    Column("key", BigInteger, Identity(always=True)),
)

passages = Table(
    "passages",
    METADATA,
    Column("key", BigInteger, Identity(always=True), primary_key=True),
    Column("document", BigInteger),
    Column("collection", Text),
    Column("position", Integer),
    Column("page", Integer),
    Column("heading", Text),
    Column("text", Text),
    Column("image", Text),
    Column("surroundings", Text),
    Column("described_by", Text),
    Column("pairs", ARRAY(Text)),
)

passage_vectors = Table(
    "passage_vectors",
    METADATA,
    Column("space", Integer, primary_key=True),
    Column("passage", BigInteger, primary_key=True),
    Column("text", HALFVEC),
    Column("image", HALFVEC),
)

passage_queue = Table(
    "passage_queue",
    METADATA,
    Column("space", Integer, primary_key=True),
    Column("passage", BigInteger, primary_key=True),
)

image_uses = Table(  # view
    "image_uses",
    METADATA,
    Column("digest", Text),
)

graphs = Table(
    "graphs",
    METADATA,
    Column("id", Integer, Identity(always=True), primary_key=True),
    Column("collection", Text),
    Column("revision", BigInteger),
    Column("stamp", Uuid),
    Column("size", BigInteger),
)

terms = Table(
    "terms",
    METADATA,
    Column("key", BigInteger, Identity(always=True), primary_key=True),
    Column("graph", Integer),
    Column("kind", Text),
    Column("term", Text),
    Column("name", Text),
    Column("role", Text),
    Column("folded_term", Text),
)

edges = Table(
    "edges",
    METADATA,
    Column("key", BigInteger, Identity(always=True)),
    Column("subject", BigInteger, primary_key=True),
    Column("predicate", BigInteger, primary_key=True),
    Column("object", BigInteger, primary_key=True),
    Column("graph", Integer),
    Column("stated", Boolean),
    Column("origin", Text),
)

edge_passages = Table(
    "edge_passages",
    METADATA,
    Column("edge", BigInteger, primary_key=True),
    Column("passage", BigInteger, primary_key=True),
)

names = Table(
    "names",
    METADATA,
    Column("entity", BigInteger, primary_key=True),
    Column("edge", BigInteger, primary_key=True),
    Column("graph", Integer),
    Column("rank", Integer),
    Column("name", Text),
    Column("words", Text),
)

graph_changes = Table(
    "graph_changes",
    METADATA,
    Column("graph", Integer, primary_key=True),
    Column("revision", BigInteger, primary_key=True),
    Column("former", Uuid),
    Column("size", Integer),
    Column("removed", Text),
    Column("added", ARRAY(BigInteger)),
)

triples = Table(  # view
    "triples",
    METADATA,
    Column("collection", Text),
    Column("subject", Text),
    Column("predicate", Text),
    Column("object", Text),
    Column("subject_term", Text),
    Column("predicate_term", Text),
    Column("object_term", Text),
    Column("stated", Boolean),
    Column("key", BigInteger),
)

extractions = Table(
    "extractions",
    METADATA,
    Column("passage", BigInteger, primary_key=True),
    Column("model", Text),
)

example_origins = Table(
    "example_origins",
    METADATA,
    Column("collection", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("origin", Text),
    Column("origin_hash", BigInteger, primary_key=True),
    Column("content_hash", Uuid),
    Column("problem_hash", Uuid),
    Column("images_hash", Uuid),
    Column("answers_hash", Uuid),
    Column("is_exclusive", Boolean),
    Column("is_partial", Boolean),
)

example_history = Table(
    "example_history",
    METADATA,
    Column("change", BigInteger, Identity(always=True), primary_key=True),
    Column("collection", Text),
    Column("id", Text),
    Column("operation", Text),
    Column("previous", JSONB),
    Column("source", Text),
    Column("role", Text),
    Column("changed_at", DateTime(timezone=True)),
    Column("transaction_id"),  # xid8, which SQLAlchemy has no type for
)

example_history_images = Table(
    "example_history_images",
    METADATA,
    Column("change", BigInteger, primary_key=True),
    Column("digest", Text, primary_key=True),
)

triple_files = Table(
    "triple_files",
    METADATA,
    Column("id", BigInteger, Identity(always=True), primary_key=True),
    Column("graph", Integer),
    Column("name", Text),
    Column("columns", ARRAY(Text)),
    Column("digest", Text),
)

edge_files = Table(
    "edge_files",
    METADATA,
    Column("edge", BigInteger, primary_key=True),
    Column("file", BigInteger, primary_key=True),
)

deleted_triples = Table(
    "deleted_triples",
    METADATA,
    Column("graph", Integer),
    Column("digest", LargeBinary),
    Column("subject", Text),
    Column("predicate", Text),
    Column("object", Text),
)

deleted_documents = Table(
    "deleted_documents",
    METADATA,
    Column("collection", Text),
    Column("origin", Text),
)
