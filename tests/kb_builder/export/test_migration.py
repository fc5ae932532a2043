"""`kb export --sql`."""

import psycopg
import pytest

from tests.support.example_queries import SELECT_ANSWERS, SELECT_EXAMPLES
from treeshot.errors import BadInput
from treeshot.kb_builder.export import migration
from treeshot.migrations import runner
from treeshot.settings.storage import StorageSettings
from treeshot.store import collections, psql
from treeshot.store.database import Database


@pytest.mark.parametrize("tool", ["migrate", "psql"])
def test_sql_export_applied_to_empty_database_rebuilds_collection(
    kb, stored_rows, postgres, tmp_path, monkeypatch, tool
):
    (tmp_path / "sql").mkdir()
    (tmp_path / "sql" / "0007_ours.sql").write_text("SELECT 1")
    monkeypatch.setattr(migration, "MAX_SQL_FILE_BYTES", 1000)
    files = kb("export", tmp_path / "sql", "--sql").json["files"]
    assert files[0].endswith("0008_default.sql") and len(files) > 1
    with postgres.create_database() as url, Database(StorageSettings(database=url)) as target_database:
        for file in files if tool == "psql" else ():
            assert psql.run_psql(target_database, ["-q", "-v", "ON_ERROR_STOP=1", "-f", file]) == 0
        with target_database.connect_unchecked() as connection:
            applied_migrations = list(runner.apply_team_migrations(connection, tmp_path / "sql"))
            assert len(applied_migrations) == (1 if tool == "psql" else 1 + len(files))
            assert connection.execute(SELECT_EXAMPLES).fetchall() == stored_rows
        assert collections.get_defaults(target_database, "default") == {"shots": 2}
    assert "exists" in kb("export", files[0], "--sql").err


def test_sql_export_without_reasoning_keeps_generated_reasoning(
    kb, run_import, make_rows, database, sql, image_directory
):
    run_import(make_rows())
    kb("export", image_directory / "sql", "--sql")
    sql("UPDATE treeshot.examples SET reasoning = 'Why.', reasoning_model = 'm', reasoning_score = 1")
    with database.connect_unchecked() as connection:
        assert len(list(runner.apply_team_migrations(connection, image_directory / "sql"))) == 1
    assert sql("SELECT DISTINCT reasoning, reasoning_model FROM treeshot.examples") == [("Why.", "m")]


def test_sql_export_keeps_the_target_databases_changes_unless_replace(
    kb, run_import, make_rows, postgres, image_directory, caplog
):

    def deploy_rows(rows, *flags):
        run_import(rows, "--replace")
        kb("export", image_directory / "sql", "--sql", *flags)
        list(runner.apply_team_migrations(target, image_directory / "sql"))
        return [answer for (answer,) in target.execute(SELECT_ANSWERS)]

    with postgres.create_database() as url, psycopg.connect(url, autocommit=True) as target:
        deploy_rows(make_rows())
        target.execute("UPDATE treeshot.examples SET answer = 'corrected' WHERE id = '0'")
        target.execute("DELETE FROM treeshot.examples WHERE id = '1'")
        assert deploy_rows(make_rows(answer="y")) == ["corrected", "y", "y"]
        assert 'example "0" is kept' in caplog.text and 'example "1" stays deleted' in caplog.text
        assert deploy_rows(make_rows(answer="z"), "--replace") == ["z"] * 4
        with pytest.raises(BadInput, match=r"with other images.*--replace"):
            deploy_rows(make_rows(9))
