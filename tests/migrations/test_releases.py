"""A database written by a released version upgrades without data loss.

releases/COMMIT.sql is a dump of such a database. releases/COMMIT.jsonl has queries, with the candidates that
the code of that commit retrieved from it.
"""

import json
from pathlib import Path

import psycopg
import pytest
from typer.testing import CliRunner

from tests.support.fakes import make_example
from tests.support.store import ENCODER, SETTINGS
from treeshot.cli import app
from treeshot.kb_builder.examples.image_resolver import ImageResolver
from treeshot.kb_builder.examples.service import ExampleConflict, ExampleService
from treeshot.migrations import runner
from treeshot.store import examples, passages
from treeshot.store.retrieval import ExampleIndex

DUMPS = sorted((Path(__file__).parent / "releases").glob("*.sql"))


@pytest.fixture(params=DUMPS, ids=lambda path: path.stem)
def dump_path(request):
    return request.param


@pytest.fixture
def database_url(postgres, dump_path):
    with postgres.create_database("template0") as url:
        with psycopg.connect(url) as connection:
            connection.execute(dump_path.read_bytes())
        yield url


def upgrade_database(database):
    with database.connect_unchecked() as connection:
        assert "0005_example_history.sql" in runner.apply_builtin_migrations(connection)


def test_upgrade_of_a_released_database_keeps_every_row(database, sql):
    tables = sql(
        """SELECT table_name, string_agg(quote_ident(column_name), ', ') FROM information_schema.columns
        WHERE table_schema = 'treeshot' AND table_name <> 'schema_migrations' GROUP BY table_name"""
    )

    def read_tables():
        return {
            name: sql(f"SELECT ROW({columns})::text FROM treeshot.{name} ORDER BY 1")
            for name, columns in tables
        }

    expected = read_tables()
    assert expected["examples"] and expected["embeddings"]
    upgrade_database(database)
    assert read_tables() == expected


def test_retrieval_after_an_upgrade_gives_the_released_candidates(database, dump_path):
    upgrade_database(database)
    index = ExampleIndex(database, ENCODER.name)
    for query in map(json.loads, dump_path.with_suffix(".jsonl").read_text().splitlines()):
        [embedding] = ENCODER.encode(
            [make_example("query", query["colour"], question=query["question"]).problem]
        )
        hits = index.find_nearest("default", embedding, SETTINGS)
        assert [
            [hit.example.id, hit.example.answer, hit.example.reasoning, hit.similarity.score] for hit in hits
        ] == [[*fields, pytest.approx(score, abs=1e-3)] for *fields, score in query["examples"]]
        matches = passages.find_nearest(database, index.get_space_by_name("default"), embedding, 10, 40)
        assert {match.key: match.text_similarity for match in matches} == pytest.approx(
            dict(query["passages"]), abs=1e-3
        )


def test_import_after_an_upgrade_keeps_earlier_corrections(database, database_url, sql, tmp_path):
    """In each dump, the answer of e0 was corrected from "blue"."""
    upgrade_database(database)
    for id, answer in (("e0", "blue"), ("e2", "red")):
        [original] = examples.get_example(database, "default", id).originals.values()
        (tmp_path / f"{answer}.png").write_bytes(original)
    rows = [
        {"id": id, "image": f"{answer}.png", "question": "What colour is this?", "answer": answer}
        for id, answer in (("e0", "blue"), ("e2", "red"))
    ]

    def import_rows():
        (path := tmp_path / "rows.json").write_text(json.dumps(rows))
        arguments = ["kb", "import", str(path), "--no-embed", "--json", "--database", database_url]
        counts = json.loads(CliRunner().invoke(app, arguments).stdout)
        return counts["kept"], counts["unchanged"], counts["updated"]

    assert import_rows() == (1, 1, 0)
    rows[1]["answer"] = "scarlet"
    assert import_rows() == (1, 0, 1)
    with pytest.raises(ExampleConflict, match="may be a correction"):
        ExampleService(database, ENCODER, SETTINGS, ImageResolver(tmp_path)).add_examples("default", rows[:1])
    assert sql(
        "SELECT answer <> 'blue' FROM treeshot.examples WHERE collection = 'default' AND id = 'e0'"
    ) == [(True,)]
