"""An example's system prompt and schema in ids, re-imports, history, exports and SQL."""

import json

import psycopg
import pytest

from tests.support.example_queries import SELECT_EXAMPLES
from treeshot.kb_builder.examples import importing, rows
from treeshot.migrations import runner
from treeshot.store import examples
from treeshot.types import Problem

SCHEMA = '{"type": "object", "required": ["b"]}'
ROW = {"answer": {"b": 1, "a": "é"}}
TASK_FLAGS = ("--system", "S", "--schema", SCHEMA)
SELECT_TASKS = "SELECT system, schema FROM treeshot.examples ORDER BY system"


def test_ids_and_content_hash_without_task_match_earlier_versions(sql):
    assert rows.compute_content_id(Problem("q")) == "814e42c71a69512c"
    assert sql(
        """INSERT INTO treeshot.examples AS e (question, answer, system) VALUES ('q', 'a', NULL)
        RETURNING id, treeshot.get_content(to_jsonb(e))"""
    ) == [("40f7fac939f53b3a", [[[], "q", [], ""], ["a"], {}, ""])]


@pytest.mark.parametrize("id_field", [{}, {"id": "a"}])
def test_reimport_adding_task_updates_without_embedding(kb, write_jsonl, sql, id_field, tmp_path):
    path = write_jsonl(ROW | id_field)
    (tmp_path / "schema.json").write_text(SCHEMA)
    assert kb("import", path).counts == {"added": 1, "embedded": 1}
    [(drift,)] = sql("SELECT drift FROM treeshot.revisions")
    assert kb("import", path, "--system", "S").counts == {"updated": 1}
    assert kb("import", path, "--system", "S", "--schema", tmp_path / "schema.json").counts == {"updated": 1}
    assert kb("import", path, *TASK_FLAGS).counts == {"unchanged": 1}
    assert sql(SELECT_TASKS) == [("S", SCHEMA)]
    assert sql("SELECT drift FROM treeshot.revisions") == [(drift + 2,)]
    assert kb("import", write_jsonl({"answer": {"b": 2}} | id_field), *TASK_FLAGS).counts == {"updated": 1}


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("""UPDATE treeshot.examples SET answer = '{"b": 3}'""", "kept"),
        ("DELETE FROM treeshot.examples", "kept_deleted"),
    ],
)
@pytest.mark.parametrize("is_task_stored", [False, True])
def test_reimport_with_task_keeps_correction(run_import, sql, statement, outcome, is_task_stored):
    run_import([ROW])
    if is_task_stored:
        run_import([ROW], *TASK_FLAGS)
    sql(statement)
    assert run_import([ROW], *TASK_FLAGS).counts == {outcome: 1}


def test_reimport_of_chat_row_stored_by_earlier_version_moves_system_prompt(run_import, sql):
    run_import([ROW | {"metadata": {"system": "S"}, "reasoning": "Why."}])
    sql("DELETE FROM treeshot.example_origins; DELETE FROM treeshot.example_history")
    assert run_import([ROW | {"system": "S"}]).counts == {"updated": 1}
    assert sql("SELECT system, reasoning FROM treeshot.examples") == [("S", "Why.")]


@pytest.mark.parametrize("batch_rows", [1, 128])
def test_import_of_several_tasks_for_one_image_stores_each(run_import, kb, sql, monkeypatch, batch_rows):
    monkeypatch.setattr(importing, "BATCH_ROWS", batch_rows)
    task_rows = [{"answer": "yes", "system": system} for system in ("", "A", "B")]
    assert run_import(task_rows).counts == {"added": 3}
    assert run_import(task_rows).counts == {"unchanged": 3}
    assert run_import([{"answer": "no", "system": "C"}], name="b.jsonl").counts == {"added": 1}
    kb("embed")
    statistics = kb("stats").json
    assert statistics["duplicates"] == statistics["conflicts"] == []


def test_import_of_two_tasks_over_stored_example_updates_one_and_adds_one(run_import, sql):
    run_import([{"answer": "yes"}])
    assert run_import([{"answer": "yes", "system": system} for system in "AB"]).counts == {
        "updated": 1,
        "added": 1,
    }
    assert sql(SELECT_TASKS) == [("A", ""), ("B", "")]


def test_import_from_another_file_keeps_the_stored_task(run_import, sql):
    run_import([ROW | {"id": "a"}], *TASK_FLAGS)
    assert run_import([{"id": "a", "answer": "x", "system": "Other"}], name="b.jsonl").counts == {"failed": 1}
    assert "'b' is a required" in run_import([{"id": "a", "answer": {"c": 1}}], name="c.jsonl").err
    assert run_import([{"id": "a", "answer": {"b": 2}}], name="d.jsonl").counts == {"updated": 1}
    assert sql(SELECT_TASKS) == [("S", SCHEMA)]


def test_restore_after_task_change_returns_earlier_task(kb, run_import, sql):
    run_import([ROW | {"id": "a"}], *TASK_FLAGS)
    sql("UPDATE treeshot.examples SET system = 'T', schema = NULL")
    kb("restore", "a", "--no-embed")
    assert sql(SELECT_TASKS) == [("S", SCHEMA)]
    sql("UPDATE treeshot.example_history SET previous = previous - 'system' - 'schema'")
    assert kb("history").status == kb("restore", "a", "--no-embed").status == 0
    assert sql(SELECT_TASKS) == [("", "")]


def test_sql_insert_with_jsonb_answer_has_one_id_per_task(sql, database):
    statement = """INSERT INTO treeshot.examples (question, answer, system, schema)
        VALUES ('q', jsonb_build_object('b', 1)::text, %s, %s) RETURNING id"""
    sql(statement, "", "")
    [(id,)] = sql(statement, "S", SCHEMA)
    example = examples.get_example(database, "default", id).example
    assert (example.problem, example.answer) == (Problem("q", system="S", schema=SCHEMA), '{"b": 1}')
    with pytest.raises(psycopg.errors.UniqueViolation):
        sql(statement, "S", SCHEMA)
    with pytest.raises(psycopg.errors.CheckViolation):
        sql(statement, "S", "[]")


def test_both_exports_with_task_round_trip(kb, run_import, sql, postgres, tmp_path):
    run_import([{"answers": [ROW["answer"], {"b": "|"}]}], *TASK_FLAGS)
    sql("UPDATE treeshot.examples SET system = ' S ', schema = ' ' || schema")
    expected = sql(SELECT_EXAMPLES)
    assert kb("export", tmp_path / "export").status == kb("export", tmp_path / "export").status == 0
    kb("export", tmp_path / "sql", "--sql")
    with postgres.create_database() as url, psycopg.connect(url, autocommit=True) as connection:
        list(runner.apply_team_migrations(connection, tmp_path / "sql"))
        assert connection.execute(SELECT_EXAMPLES).fetchall() == expected
    sql("TRUNCATE treeshot.examples CASCADE")
    assert kb("import", tmp_path / "export", "--no-embed").counts == {"added": 1}
    assert sql(SELECT_EXAMPLES) == expected
    assert json.loads(expected[0][5][0]) == ROW["answer"]
