"""Upgrading a database that has only the first migration. test_releases.py covers every released schema."""

import json
import uuid
from pathlib import Path

import psycopg
import pytest
from typer.testing import CliRunner

from tests.support.store import ENCODER, SETTINGS, get_example_ids, make_colour_examples, search_nearest
from treeshot.cli import app
from treeshot.errors import TreeshotError
from treeshot.kb_builder.embedding import embed_collection
from treeshot.settings.storage import StorageSettings
from treeshot.store import collections, documents, statistics, triples
from treeshot.store.database import Database
from treeshot.store.documents import Document, Passage
from treeshot.store.embedded_postgres.server import EmbeddedPostgres
from treeshot.store.retrieval import ExampleIndex
from treeshot.store.triples import Triple

DUMP = (Path(__file__).parent / "releases" / "7204a23.sql").read_text()
TABLES = ("collections", "examples", "images", "spaces", "embeddings", "migrations")
UPDATE_SQL = "UPDATE treeshot.examples SET answer = answer || '!' WHERE id = 'e0';\n"


@pytest.fixture
def database_url(postgres):
    """Yield a database whose schema is owned by a non-superuser role, as in docs/guides/postgres.md."""
    role = f"role_{uuid.uuid4().hex}"
    postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'x'")
    with postgres.create_database("template0") as url:
        with psycopg.connect(url) as admin:
            admin.execute(
                f"CREATE EXTENSION vector; CREATE SCHEMA treeshot AUTHORIZATION {role}; SET ROLE {role}"
            )
            admin.execute(
                "".join(
                    line
                    for line in DUMP.splitlines(True)
                    if not line.startswith(("CREATE SCHEMA", "CREATE EXT"))
                )
            )
        yield f"{url}?user={role}&password=x"


def run_migrate(url, *arguments):
    return CliRunner().invoke(app, ["migrate", "--json", "--database", url, *map(str, arguments)])


def read_tables(sql):
    return [
        sql(
            f"SELECT to_jsonb(t) - 'reasoning_stale' - 'system' - 'schema' FROM treeshot.{table} t ORDER BY 1"
        )
        for table in TABLES
    ]


def assert_data_intact(database):
    hits = search_nearest(ExampleIndex(database, ENCODER.name), make_colour_examples(3)[0].problem)
    assert get_example_ids(hits) == ["e0", "e1", "e2"]
    assert (hits[1].example.reasoning, hits[1].example.problem.images[0].size) == ("It is dark.", (32, 32))
    assert collections.get_defaults(database, "default") == {"shots": 2}
    documents.save_document(database, "default", Document("notes"), [Passage("Prime the pump.")])
    with database.transaction() as connection:
        triples.add_triples(connection, "default", [Triple("pump", "needs", "priming")])
    result = embed_collection(database, ENCODER, "default", SETTINGS)
    assert (
        result.example_count,
        result.passage_count,
        embed_collection(database, ENCODER, "waiting", SETTINGS).example_count,
    ) == (0, 1, 1)
    assert statistics.describe_collection(database, "default", 3)["graph"]["triples"] == 1


def test_embedded_database_with_old_schema_upgrades_automatically(tmp_path):
    server = EmbeddedPostgres(tmp_path)
    try:
        with psycopg.connect(**server.get_connection_parameters()) as connection:
            connection.execute(DUMP)
        with Database(StorageSettings(data_dir=tmp_path)) as database:
            assert_data_intact(database)
    finally:
        server.close()


@pytest.mark.parametrize("role_type", ["owner", "superuser"])
def test_external_database_with_old_schema_requires_migrate_and_keeps_data(
    database, database_url, sql, role_type
):
    expected_tables = read_tables(sql)
    with pytest.raises(TreeshotError, match=r"lacks 0002_documents\.sql: run `treeshot migrate`"):
        collections.list_names(database)
    report = json.loads(
        run_migrate(database_url if role_type == "owner" else database_url.partition("?")[0]).stdout
    )
    assert report["applied"][:2] == ["0002_documents.sql", "0003_graph.sql"]
    assert read_tables(sql) == expected_tables
    assert len(sql("SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'treeshot'")) == 1
    assert_data_intact(database)


def test_team_migrations_named_like_builtin_ones_do_not_conflict(database, database_url, sql, tmp_path):
    (tmp_path / "0002_documents.sql").write_text(UPDATE_SQL)
    (tmp_path / "0003_graph.sql").write_text(UPDATE_SQL.replace("!", "?"))
    assert run_migrate(database_url, "--dir", tmp_path, "--no-embed").exit_code == 0
    assert sql("SELECT answer FROM treeshot.examples WHERE key = 1") == [("blue!?",)]
    assert_data_intact(database)


def test_upgrade_with_conflicting_team_table_fails_and_keeps_it(database, database_url, sql):
    sql("CREATE TABLE treeshot.passages AS SELECT 'ours' AS note")
    assert 'relation "passages" already exists' in str(run_migrate(database_url).exception)
    assert sql("SELECT name FROM treeshot.schema_migrations") == [("0001_knowledge_base",)]
    sql("ALTER TABLE treeshot.passages RENAME TO our_passages")
    assert run_migrate(database_url).exit_code == 0
    assert sql("SELECT note FROM treeshot.our_passages") == [("ours",)]
