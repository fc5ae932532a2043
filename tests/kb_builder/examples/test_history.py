"""`kb history`, `kb restore` and `kb purge`."""

import pytest
from typer.testing import CliRunner

from treeshot.cli import app

SELECT_EXAMPLES = """SELECT to_jsonb(e) - 'key', ARRAY(SELECT original FROM treeshot.images WHERE digest = ANY(images))
    FROM treeshot.examples e WHERE collection = 'default' ORDER BY id"""


@pytest.fixture(autouse=True)
def imported_path(kb, write_jsonl, sql):
    path = write_jsonl(
        {"id": "a", "answer": "x", "reasoning": "Why."}, {"id": "b", "image": "blue.png", "answer": "y"}
    )
    kb("import", path, "--no-embed")
    sql("UPDATE treeshot.examples SET reasoning = 'Generated.', reasoning_model = 'm' WHERE id = 'b'")
    return path


def test_history_after_changes_lists_each_with_its_source_and_versions(kb, sql, imported_path):
    sql("UPDATE treeshot.examples SET answer = 'z' WHERE id = 'a'")
    sql("UPDATE treeshot.examples SET hint = hint")
    kb("delete", "a")
    assert [
        (
            change["operation"],
            change["source"],
            change["before"] and change["before"]["answer"],
            change["after"] and change["after"]["answer"],
        )
        for change in kb("history", "a").json["changes"]
    ] == [
        ("delete", "kb delete", "z", None),
        ("update", "sql", "x", "z"),
        ("insert", f"kb import {imported_path}", None, "x"),
    ]
    assert [kb("history", "--limit", limit).json["has_more"] for limit in (3, 4)] == [True, False]
    assert "answers: ['x'] -> ['z']" in CliRunner().invoke(app, ["kb", "history"]).stdout
    assert kb("history", "--collection", "other").json["changes"] == []


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE treeshot.examples SET answer = 'z'",
        "UPDATE treeshot.examples SET images = '{}'",
        "UPDATE treeshot.examples SET reasoning = 'Other.'",
        "UPDATE treeshot.examples SET reasoning = 'Other.', reasoning_model = 'm'",
        "UPDATE treeshot.examples SET collection = 'other'",
        "DELETE FROM treeshot.examples",
        "DELETE FROM treeshot.collections",
        "TRUNCATE treeshot.examples CASCADE",
        "TRUNCATE treeshot.collections CASCADE",
    ],
)
def test_restore_after_sql_returns_every_field_and_image(kb, sql, statement):
    expected = sql(SELECT_EXAMPLES)
    sql(statement)
    assert sql(SELECT_EXAMPLES) != expected
    assert kb("restore", "a", "b").json == {"restored": ["a", "b"], "missing": [], "embedded": 2}
    assert sql(SELECT_EXAMPLES) == expected


def test_restore_since_a_time_undoes_several_changes_and_deletes_nothing(kb, sql):
    expected = sql(SELECT_EXAMPLES)
    [(timestamp,)] = sql("SELECT now()")
    sql("UPDATE treeshot.examples SET answer = 'z'")
    kb("delete", "--all", "--yes")
    sql("INSERT INTO treeshot.examples (id, question, answer) VALUES ('c', '?', 'new')")
    assert kb("restore", "--since", timestamp.isoformat()).json["restored"] == ["a", "b"]
    assert sql(SELECT_EXAMPLES)[:-1] == expected


def test_restore_of_a_change_number_returns_that_version_and_can_be_undone(kb, sql):
    for answer in ("second", "third"):
        sql("UPDATE treeshot.examples SET answer = %s WHERE id = 'a'", answer)
    query = "SELECT answer, reasoning_stale FROM treeshot.examples WHERE id = 'a'"
    kb("restore", "--change", kb("history", "a").json["changes"][1]["change"])
    assert sql(query) == [("x", False)]
    kb("restore", "a")
    assert sql(query) == [("third", True)]


def test_restore_without_a_matching_version_fails(kb):
    for arguments in [
        (),
        ("a",),
        ("absent",),
        ("--change", 999),
        ("--since", "2999-01-01"),
        ("--since", "soon"),
    ]:
        assert kb("restore", *arguments).status != 0


def test_purge_removes_versions_and_their_images_but_not_the_deletion(kb, sql, imported_path):
    kb("delete", "b")
    for arguments in [("--yes",), ("b",), ("b", "--all", "--yes"), ("typo", "--yes")]:
        assert kb("purge", *arguments).status == 1
    assert kb("purge", "--until", "2000-01-01", "--yes").json == {"purged": 0}
    assert kb("purge", "--all", "--yes", "--collection", "other").json == {"purged": 0}
    assert sql("SELECT count(*) FROM treeshot.images") == [(2,)]
    assert kb("purge", "b", "--yes").json == {"purged": 2}
    assert kb("restore", "b").status == 1
    assert kb("purge", "--all", "--yes").json == {"purged": 1}
    assert sql("SELECT count(*) FROM treeshot.images") == [(1,)]
    assert kb("import", imported_path, "--no-embed").counts == {"unchanged": 1, "kept_deleted": 1}
