import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from tests.support.store import (
    ENCODER,
    get_example_ids,
    insert_examples,
    make_colour_examples,
    search_nearest,
)
from treeshot.errors import BadInput, TreeshotError
from treeshot.migrations import runner
from treeshot.settings.storage import StorageSettings
from treeshot.store import collections
from treeshot.store.database import Database
from treeshot.store.embedded_postgres.server import get_executable_path
from treeshot.store.retrieval import ExampleIndex

BUILTIN_MIGRATIONS = runner.list_migration_files(Path(runner.__file__).parent)
INSERT_SQL = "INSERT INTO treeshot.examples (id, question, answer) VALUES ('a', '100%:x% -- ;', '1');\n"
UPDATE_SQL = "UPDATE treeshot.examples SET answer = answer || '+';\n"
SELF_RECORDING_SCRIPTS = {
    "transaction": f"BEGIN;\nCALL treeshot.begin_migration('2_grow');\n{UPDATE_SQL}COMMIT;\n",
    "block": f"DO $$ BEGIN IF treeshot.record_migration('2_grow') THEN {UPDATE_SQL} END IF; END $$;\n",
}


@pytest.fixture
def empty_database_url(postgres):
    with postgres.create_database("template0") as url:
        yield url


def open_database(url):
    return Database(StorageSettings(database=url))


def run_psql_file(url, file):
    return subprocess.run(
        [get_executable_path("psql"), url, "-Xq", "-f", file], capture_output=True, text=True
    ).stderr


def apply_directory(database, directory):
    with database.connect_unchecked() as connection:
        return list(runner.apply_team_migrations(connection, directory))


def fetch_answers(sql):
    return [answer for (answer,) in sql("SELECT answer FROM treeshot.examples")]


def test_builtin_migrations_applied_twice_by_psql_succeed(empty_database_url):
    assert [run_psql_file(empty_database_url, file) for file in BUILTIN_MIGRATIONS * 2] == [""] * 2 * len(
        BUILTIN_MIGRATIONS
    )
    with open_database(empty_database_url) as database, database.connect_unchecked() as connection:
        assert runner.apply_builtin_migrations(connection) == []
        assert insert_examples(database, make_colour_examples(2)).example_count == 2


def test_empty_database_with_concurrent_connections_is_migrated_once(empty_database_url):
    def list_collections(_):
        with open_database(empty_database_url) as database:
            return collections.list_names(database)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(list_collections, range(4))) == [[]] * 4


def test_migration_with_extension_in_other_schema_needs_no_superuser(postgres, empty_database_url):
    role = f"role_{uuid.uuid4().hex}"
    postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'x'")
    with open_database(f"{empty_database_url}?user={role}&password=x") as database:
        with pytest.raises(TreeshotError, match="a superuser must have run CREATE EXTENSION vector"):
            collections.list_names(database)
        with psycopg.connect(empty_database_url) as admin:
            admin.execute(
                f"""CREATE SCHEMA extensions; CREATE EXTENSION vector SCHEMA extensions;
                GRANT USAGE ON SCHEMA extensions TO {role}; CREATE SCHEMA treeshot AUTHORIZATION {role}"""
            )
        insert_examples(database, rows := make_colour_examples(3))
        assert get_example_ids(search_nearest(ExampleIndex(database, ENCODER.name), rows[0].problem)) == [
            "e0",
            "e1",
            "e2",
        ]
        collections.delete_collection(database, "default")


def test_editor_role_with_only_examples_and_images_grants_can_write(database, postgres, sql):
    insert_examples(database, make_colour_examples(2))
    postgres.execute(f"CREATE ROLE {(role := f'role_{uuid.uuid4().hex}')}")
    sql(
        f"""GRANT USAGE ON SCHEMA treeshot TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON treeshot.examples, treeshot.images TO {role}; SET ROLE {role}"""
    )
    sql(f"{INSERT_SQL} UPDATE treeshot.examples SET images = ARRAY[treeshot.image('x')]")
    sql("DELETE FROM treeshot.examples WHERE id <> 'a'")
    sql("INSERT INTO treeshot.examples (question, answer) VALUES ('No id?', '2')")
    assert sorted(fetch_answers(sql)) == ["1", "2"]
    sql("RESET ROLE")
    assert sql("SELECT count(*) FROM treeshot.example_history WHERE operation = 'delete'") == [(2,)]


def test_database_with_newer_schema_is_rejected(database, sql):
    sql("INSERT INTO treeshot.schema_migrations VALUES ('9999_future')")
    with pytest.raises(TreeshotError, match=r"newer than this treeshot .*9999_future.*upgrade"):
        collections.list_names(database)


def test_external_database_with_pending_migration_upgrades_only_on_request(database, tmp_path, monkeypatch):
    for file in BUILTIN_MIGRATIONS:
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "9000_next.sql").write_text("INSERT INTO treeshot.schema_migrations VALUES ('9000_next')")
    monkeypatch.setattr(runner, "_MIGRATIONS_DIRECTORY", tmp_path)
    with pytest.raises(TreeshotError, match="run `treeshot migrate`"):
        collections.list_names(database)
    with database.connect_unchecked() as connection:
        assert runner.apply_builtin_migrations(connection) == ["9000_next.sql"]
    assert collections.list_names(database) == []


def test_team_migrations_with_concurrent_runners_apply_once_in_numeric_order(database, sql, tmp_path):
    (tmp_path / "9_add.sql").write_text(INSERT_SQL, encoding="utf-8-sig")
    (tmp_path / "10_grow.sql").write_text(UPDATE_SQL)
    (tmp_path / "11_empty.sql").write_text("-- nothing yet")
    with ThreadPoolExecutor() as pool:
        runs = sorted(pool.map(lambda _: apply_directory(database, tmp_path), range(3)))
    assert runs == [[], [], ["9_add.sql", "10_grow.sql", "11_empty.sql"]]
    assert sql("SELECT question, answer FROM treeshot.examples") == [("100%:x% -- ;", "1+")]


@pytest.mark.parametrize("form", SELF_RECORDING_SCRIPTS)
@pytest.mark.parametrize("order", ["psql psql runner", "runner psql runner"])
def test_team_migrations_by_psql_or_runner_are_recorded_alike(
    database, database_url, sql, tmp_path, form, order
):
    sql(INSERT_SQL)
    (file := tmp_path / "2_grow.sql").write_text(SELF_RECORDING_SCRIPTS[form])
    for tool in order.split():
        run_psql_file(database_url, file) if tool == "psql" else apply_directory(database, tmp_path)
        assert fetch_answers(sql) == ["1+"]
    file.write_text(SELF_RECORDING_SCRIPTS[form] + UPDATE_SQL)
    with pytest.raises(BadInput, match="has changed since it was applied"):
        apply_directory(database, tmp_path)


def test_checksum_with_windows_line_endings_is_unchanged(database, tmp_path):
    (tmp_path / "1.sql").write_text(INSERT_SQL)
    apply_directory(database, tmp_path)
    (tmp_path / "1.sql").write_text(INSERT_SQL, newline="\r\n")
    assert apply_directory(database, tmp_path) == []


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{INSERT_SQL}\nSELEC 1;", r"1\.sql, line 3: syntax error.*None of it"),
        (f"BEGIN; {INSERT_SQL}{INSERT_SQL} COMMIT;", "duplicate key.*None of it"),
        (f"{INSERT_SQL}\\echo hello", "line 2: backslash commands"),
        (f"{INSERT_SQL}\0{UPDATE_SQL}", "NUL"),
        (SELF_RECORDING_SCRIPTS["transaction"], 'records itself as "2_grow", but its name is "1"'),
    ],
    ids=["syntax", "duplicate", "backslash", "nul", "misnamed"],
)
def test_team_migration_on_error_rolls_back_and_can_be_fixed(database, sql, tmp_path, script, message):
    (tmp_path / "1.sql").write_text(script)
    with pytest.raises(BadInput, match=message):
        apply_directory(database, tmp_path)
    assert fetch_answers(sql) == []
    (tmp_path / "1.sql").write_text(INSERT_SQL)
    assert apply_directory(database, tmp_path) == ["1.sql"]


def test_team_migration_without_number_is_rejected(database, tmp_path):
    (tmp_path / "fix.sql").write_text(INSERT_SQL)
    with pytest.raises(BadInput, match="begin its name with a number"):
        apply_directory(database, tmp_path)


def test_team_migration_when_renamed_is_not_reapplied(database, sql, tmp_path):
    sql(INSERT_SQL)
    (tmp_path / "1_grow.sql").write_text(UPDATE_SQL)
    apply_directory(database, tmp_path)
    (tmp_path / "1_grow.sql").rename(tmp_path / "0001_grow.sql")
    with pytest.raises(BadInput, match="was applied as 1_grow"):
        apply_directory(database, tmp_path)
    assert fetch_answers(sql) == ["1+"]


def test_team_migration_with_down_suffix_is_skipped(database, tmp_path):
    (tmp_path / "1.up.sql").write_text(INSERT_SQL)
    (tmp_path / "1.down.sql").write_text("DELETE FROM treeshot.examples")
    assert apply_directory(database, tmp_path) == ["1.up.sql"]


def test_team_migration_after_another_starts_with_reset_session(database, tmp_path):
    for name in ("1.sql", "2.sql"):
        (tmp_path / name).write_text("CREATE TEMP TABLE staging (id text); SET ROLE pg_monitor;")
    assert apply_directory(database, tmp_path) == ["1.sql", "2.sql"]
