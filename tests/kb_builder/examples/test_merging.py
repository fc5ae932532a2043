"""An import overwrites a stored example only if the merge rules or `--replace` allow it."""

import openpyxl
import pytest

from tests.support.example_queries import SELECT_ANSWERS
from treeshot.store import collections

SELECT_QUESTIONS = "SELECT question FROM treeshot.examples ORDER BY id"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("b.jsonl", {"shade": 9}),
        ("a.jsonl", {"shade": 9}),
        ("b.jsonl", {"question": "How many?"}),
    ],
)
def test_import_of_other_problems_with_known_ids_fails_unless_replace(
    run_import, make_rows, sql, name, changes
):
    run_import(make_rows())
    stored_rows = sql("SELECT * FROM treeshot.examples ORDER BY id")
    for flags in ((), ("--dry-run",)):
        result = run_import(make_rows(**changes), *flags, name=name)
        assert (result.status, result.counts) == (1, {"failed": 4}) and "--replace" in result.err
    assert sql("SELECT * FROM treeshot.examples ORDER BY id") == stored_rows
    assert run_import(make_rows(**changes), "--replace", name=name).counts == {"updated": 4}


def test_import_of_a_copy_with_another_image_under_one_id_fails(run_import, make_rows):
    run_import(make_rows())
    rows = make_rows(9)[:1] + make_rows()[1:]
    assert run_import(rows, name="b.jsonl").counts == {"unchanged": 3, "failed": 1}
    assert run_import(rows).counts == {"unchanged": 3, "updated": 1}


def test_import_of_another_sheet_with_known_ids_fails(kb, image_directory):

    workbook = openpyxl.Workbook()
    for name in ("first", "second"):
        sheet = workbook.create_sheet(name)
        sheet.append(["id", "image", "question", "answer"])
        sheet.append(["1", "red.png", f"The {name}?", "x"])
    workbook.save(path := image_directory / "a.xlsx")
    assert kb("import", path, "--sheet", "first", "--no-embed").counts == {"added": 1}
    assert kb("import", path, "--sheet", "second", "--no-embed").counts == {"failed": 1}


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("image", [{}, {"image": None}])
def test_reimport_of_an_edited_file_updates_untouched_rows(
    run_import, make_rows, image_directory, sql, is_moved, image
):
    run_import(make_rows(**image), "--allow-no-image")
    name = (image_directory / "a.jsonl").rename(image_directory / "b.jsonl").name if is_moved else "a.jsonl"
    for edit in (
        {"question": "Reworded?"},
        {"question": "Reworded?", "answer": "y"},
        {"question": "Reworded?"},
    ):
        assert run_import(make_rows(**image, **edit), "--allow-no-image", name=name).counts == {"updated": 4}
    assert (sql(SELECT_QUESTIONS), sql(SELECT_ANSWERS)) == ([("Reworded?",)] * 4, [("x",)] * 4)


def test_reimport_of_an_edited_copy_updates_its_reworded_row(run_import, make_rows):
    run_import(make_rows())
    rows = make_rows(question="Reworded?")[:1] + make_rows()[1:]
    assert run_import(rows, name="b.jsonl").counts == {"unchanged": 3, "updated": 1}


@pytest.mark.parametrize("name", ["a.jsonl", "copy.jsonl"])
def test_reimport_after_corrections_and_deletions_keeps_them(run_import, make_rows, sql, name):
    run_import(make_rows())
    sql("UPDATE treeshot.examples SET answer = 'corrected', reasoning = 'Why.' WHERE id = '0'")
    sql("UPDATE treeshot.examples SET question = 'Corrected?' WHERE id = '1'")
    sql("DELETE FROM treeshot.examples WHERE id = '2'")
    for answer, outcome in (("x", "unchanged"), ("edited", "updated")):
        result = run_import(make_rows(answer=answer), name=name)
        assert (result.status, result.counts) == (0, {"kept": 2, "kept_deleted": 1, outcome: 1})
        assert result.json["kept_ids"] == ["0", "1", "2"]
    assert sql(SELECT_ANSWERS) == [("corrected",), ("x",), ("edited",)]
    assert run_import(make_rows(), "--replace", name=name).counts == {"updated": 3, "added": 1}


def test_reimport_after_a_file_of_corrections_keeps_them(run_import, make_rows):
    run_import(make_rows())
    assert run_import(make_rows(answer="y")[:1], name="fixes.jsonl").counts == {"updated": 1}
    assert run_import(make_rows()).counts == {"kept": 1, "unchanged": 3}


def test_import_of_the_original_after_an_export_keeps_its_corrections(
    kb, run_import, make_rows, sql, image_directory
):
    run_import(make_rows())
    sql("UPDATE treeshot.examples SET answer = 'corrected' WHERE id = '0'")
    kb("export", image_directory / "out")
    kb("import", image_directory / "out", "--collection", "copy", "--no-embed")
    assert run_import(make_rows(), "--collection", "copy").counts == {"kept": 1, "unchanged": 3}


def test_import_of_other_columns_of_one_file_fails(run_import, make_rows, sql):
    rows = make_rows(question="", answer=None, colour="red", count="3")
    assert run_import(rows, "--question", "Colour?", "--column", "answer=colour").counts == {"added": 4}
    assert run_import(rows, "--question", "How many?", "--column", "answer=count").counts == {"failed": 4}
    assert sql(SELECT_ANSWERS) == [("red",)] * 4


def test_import_of_other_questions_and_answers_after_the_first_file_is_deleted_fails(
    run_import, make_rows, image_directory
):
    run_import(make_rows())
    (image_directory / "a.jsonl").unlink()
    rows = make_rows(question="How many?", answer="3")
    rows[0]["answer"] = "x"
    assert run_import(rows, name="b.jsonl").counts == {"failed": 4}


@pytest.mark.parametrize("row_count", [1, 4])
def test_reimport_with_an_edited_question_and_answer_updates_the_row(run_import, make_rows, row_count):
    rows = make_rows()[:row_count]
    run_import(rows)
    rows[0] |= {"question": "Reworded?", "answer": "y"}
    result = run_import(rows)
    assert (result.status, result.json["updated"]) == (0, 1)


def test_import_of_an_old_export_or_copy_keeps_corrections_made_by_file(
    kb, run_import, make_rows, image_directory, sql
):
    run_import(make_rows())
    kb("export", image_directory / "out")
    run_import(make_rows(answer="y", reasoning="Why."))
    assert kb("import", image_directory / "out", "--no-embed").counts == {"kept": 4}
    assert run_import(make_rows(), name="copy.jsonl").counts == {"kept": 4}
    assert run_import(make_rows(tag="new"), name="tagged.jsonl").counts == {"kept": 4}
    assert sql(SELECT_ANSWERS) == [("y",)] * 4


def test_import_without_reasoning_or_metadata_clears_them_only_for_their_origin(run_import, make_rows, sql):
    query = "SELECT DISTINCT reasoning, metadata FROM treeshot.examples"
    run_import(make_rows(reasoning="Why.", tag="t"))
    for _ in range(2):
        assert run_import(make_rows(), name="b.jsonl").counts == {"unchanged": 4}
    assert sql(query) == [("Why.", {"tag": "t"})]
    assert run_import(make_rows()).counts == {"updated": 4}
    assert sql(query) == [("", {})]


def test_import_of_an_edited_export_updates_rows_unchanged_since_the_export(
    kb, run_import, make_rows, sql, image_directory
):
    run_import(make_rows())
    sql("UPDATE treeshot.examples SET answer = 'y'")
    sql("DELETE FROM treeshot.example_origins WHERE id = '1'")  # as for a row stored before the upgrade
    kb("export", image_directory / "out")
    sql("UPDATE treeshot.examples SET answer = 'corrected' WHERE id = '0'")
    path = image_directory / "out" / "examples.jsonl"
    for old_answer, new_answer in (("y", "z"), ("z", "w")):
        path.write_text(path.read_text().replace(f'"{old_answer}"', f'"{new_answer}"'))
        assert kb("import", image_directory / "out", "--no-embed").counts == {"kept": 1, "updated": 3}
    assert sql(SELECT_ANSWERS) == [("corrected",), ("w",), ("w",), ("w",)]


def test_import_of_a_new_problem_under_a_deleted_id_adds_it(kb, run_import, make_rows):
    run_import(make_rows())
    kb("delete", "0", "1", "2", "3")
    assert run_import(make_rows(9), name="b.jsonl").counts == {"added": 4}


def test_import_of_an_export_keeps_tuned_defaults(kb, run_import, make_rows, database, image_directory):
    run_import(make_rows())
    collections.set_defaults(database, "default", {"shots": 1})
    kb("export", image_directory / "out")
    collections.set_defaults(database, "default", {"shots": 5})
    for flags, expected in (((), 5), (("--replace",), 1)):
        kb("import", image_directory / "out", "--no-embed", *flags)
        assert collections.get_defaults(database, "default") == {"shots": expected}
