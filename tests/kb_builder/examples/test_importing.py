"""`kb import` against a real database."""

from tests.support.example_queries import SELECT_EXAMPLES
from tests.support.fakes import make_image


def test_import_repeated_adds_no_duplicates_and_updates_changed_rows(kb, write_jsonl, sql):
    rows = [{"id": "a", "answer": "x"}, {"image": "blue.png", "answer": "y"}]
    assert kb("import", write_jsonl(*rows)).counts == {"added": 2, "embedded": 2}
    sql("UPDATE treeshot.examples SET reasoning = 'Why.', reasoning_model = 'm', reasoning_score = 0.9")
    assert kb("import", write_jsonl(*rows)).counts == {"unchanged": 2}
    assert kb("import", write_jsonl(rows[0] | {"level": 1}, rows[1] | {"answer": "z"})).counts == {
        "updated": 2
    }
    assert sql("SELECT answer, reasoning FROM treeshot.examples ORDER BY answer") == [
        ("x", "Why."),
        ("z", ""),
    ]
    assert kb("import", write_jsonl(rows[0] | {"question": "Other?"})).counts == {"updated": 1, "embedded": 1}


def test_import_invalid_and_conflicting_rows_fail_individually(kb, write_jsonl, sql):
    sql("ALTER TABLE treeshot.examples ADD CONSTRAINT ours CHECK (answer <> 'banned')")
    row_with_id = {"id": "a", "answer": "x"}
    row_without_id = {"image": "blue.png", "answer": "y"}
    conflicting_rows = row_with_id | {"answer": "other"}, row_without_id | {"answer": "other"}
    result = kb(
        "import",
        write_jsonl(
            row_with_id,
            row_without_id,
            row_with_id,
            *conflicting_rows,
            "oops",
            {"id": "b", "answer": "banned"},
        ),
    )
    assert (result.status, result.counts) == (1, {"added": 2, "repeated": 1, "failed": 4, "embedded": 2})
    assert [error["place"] for error in result.json["faults"]] == ["line 4", "line 5", "line 6", "line 7"]
    assert "line 4: the id 'a' belongs to a different example at line 1" in result.err
    assert sql("SELECT answer FROM treeshot.examples ORDER BY 1") == [("x",), ("y",)]


def test_import_dry_run_reports_outcomes_without_writing(kb, write_jsonl, sql, tmp_path, monkeypatch):
    kb("import", write_jsonl({"id": "a", "answer": "x"}))
    original_rows = sql(SELECT_EXAMPLES)
    path = write_jsonl({"id": "a", "answer": "y"}, {"id": "b", "choices": "p|q", "answer": "B"})
    result = kb("import", path, "--dry-run")
    assert result.counts == {"added": 1, "updated": 1} and result.json["samples"][1]["answer"] == "q"
    assert sql(SELECT_EXAMPLES) == original_rows
    monkeypatch.delenv("TREESHOT_DATABASE")
    assert kb("import", path, "--dry-run", "--data-dir", tmp_path / "new").counts == {"added": 2}
    assert not (tmp_path / "new").exists()


def test_import_row_violating_custom_unique_index_fails_individually(kb, write_jsonl, sql):
    sql("CREATE UNIQUE INDEX ON treeshot.examples ((metadata ->> 'sku'))")
    path = write_jsonl(*({"id": index, "answer": "a", "sku": sku} for index, sku in enumerate("aab")))
    assert kb("import", path, "--no-embed").counts == {"added": 2, "failed": 1}


def test_import_row_without_id_updates_matching_sql_row_only_with_replace(
    kb, write_jsonl, sql, image_directory
):
    insert = """INSERT INTO treeshot.examples (images, question, choices, answer)
        VALUES (ARRAY[treeshot.image(%s)], %s, '{a,b}', 'a') RETURNING id"""
    [(matching_id,)], [(edited_id,)] = (
        sql(insert, make_image("red"), question) for question in ('Où "é"?', "Edited?")
    )
    sql("UPDATE treeshot.examples SET question = 'Since edited?' WHERE id = %s", edited_id)
    path = write_jsonl(
        *({"question": question, "choices": ["a", "b"], "answer": "b"} for question in ('Où "é"?', "Edited?"))
    )
    assert kb("import", path, "--dry-run").counts == {"added": 1, "kept": 1}
    for flag in ("--dry-run", "--no-embed"):
        assert kb("import", path, flag, "--replace").counts == {"added": 1, "updated": 1}
    answers = dict(sql("SELECT id, answer FROM treeshot.examples"))
    assert (len(answers), answers[matching_id], answers[edited_id]) == (3, "b", "a")
