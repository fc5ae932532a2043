"""Managing a knowledge base with plain SQL: the triggers and constraints that the migrations create."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.fakes import make_example, make_image
from tests.support.store import (
    ENCODER,
    SETTINGS,
    get_example_ids,
    insert_examples,
    make_colour_examples,
    search_nearest,
)
from treeshot.kb_builder.embedding import embed_pending
from treeshot.store import collections, history, spaces
from treeshot.store.retrieval import ExampleIndex

INSERT_SQL = """INSERT INTO treeshot.examples (id, images, question, answer)
VALUES (%s, ARRAY[treeshot.image(%s)], 'Colour?', %s)"""


def test_insert_with_plain_sql_is_embedded_and_retrieved(database, sql):
    sql(INSERT_SQL, "a", make_image("red", (1500, 1500)), "red")
    assert embed_pending(database, ENCODER, SETTINGS) == 1
    [hit] = search_nearest(ExampleIndex(database, ENCODER.name), make_example("q").problem)
    assert (hit.example.id, hit.example.answers) == ("a", ("red",))
    assert hit.example.problem.images[0].open_pixels().size == (1024, 1024)
    assert embed_pending(database, ENCODER, SETTINGS) == 0


def test_insert_without_id_of_a_stored_problem_conflicts_with_that_example(database, sql):
    insert_examples(database, [make_example("imported", question="Colour?")])
    insert_examples(database, [make_example("elsewhere", question="Hue?")], "other")
    insert = (
        "INSERT INTO treeshot.examples (images, question, answer) VALUES (ARRAY[treeshot.image(%s)], %s, 'x')"
    )
    with pytest.raises(psycopg.errors.UniqueViolation, match="imported"):
        sql(insert, make_image(), "Colour?")
    upsert = f"{insert} ON CONFLICT (collection, id) DO UPDATE SET answer = excluded.answer RETURNING id"
    assert sql(upsert, make_image(), "Colour?") == [("imported",)]
    assert sql(upsert, make_image(), "Hue?") != [("elsewhere",)]
    assert sql("SELECT count(*) FROM treeshot.examples WHERE collection = 'default'") == [(2,)]


def test_update_of_answer_or_answers_keeps_both_consistent(sql):
    def update_examples(assignment):
        return sql(f"UPDATE treeshot.examples SET {assignment} RETURNING answer, answers")

    assert sql(
        "INSERT INTO treeshot.examples (question, answers) VALUES ('?', '{a,b}') RETURNING answer"
    ) == [("a",)]
    assert update_examples("hint = NULL") == [("a", ["a", "b"])]
    assert update_examples("answer = 'c'") == [("c", ["c"])]
    assert update_examples("answers = '{d,e}'") == [("d", ["d", "e"])]
    assert update_examples("answer = 'f', answers = '{g,f}'") == [("f", ["f", "g"])]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("(question) VALUES ('?')", "has no answer"),
        ("(answer) VALUES ('a')", "neither a question nor an image"),
        ("(question, choices, answer) VALUES ('?', '{cat,dog}', 'B')", "not one of its choices"),
        ("(images, answer) VALUES ('{leaf.jpg}', 'a')", "an image that is not stored"),
    ],
)
def test_insert_with_invalid_row_names_the_violation(sql, statement, message):
    with pytest.raises(psycopg.IntegrityError, match=message):
        sql(f"INSERT INTO treeshot.examples {statement}")


@pytest.mark.parametrize(
    ("change", "embedded", "reasoning", "calibrated"),
    [
        ("metadata = '{\"tag\": 1}'", True, ("generated", "small"), True),
        ("question = question", True, ("generated", "small"), True),
        ("reasoning = 'mine'", True, ("mine", None), True),
        ("answer = 'pink'", True, ("", None), False),
        ("answer = 'pink', reasoning = 'mine'", True, ("mine", None), False),
        ("question = 'Which hue?'", False, ("", None), False),
        ("hint = 'Look closely.'", False, ("", None), False),
        ("choices = '{red,blue}'", False, ("", None), False),
        ("images = '{}'", False, ("", None), False),
    ],
)
def test_update_of_one_column_invalidates_only_dependent_data(
    database, sql, change, embedded, reasoning, calibrated
):
    insert_examples(database, [make_example("a")], recalibrate=True)
    sql(
        "UPDATE treeshot.examples SET reasoning = 'generated', reasoning_model = 'small', reasoning_score = 1"
    )
    state_before = spaces.get_state(database, "default")
    assert sql(f"UPDATE treeshot.examples SET {change} RETURNING reasoning, reasoning_model") == [reasoning]
    state_after = spaces.get_state(database, "default")
    assert state_after.revision > state_before.revision
    assert sql("SELECT count(*) FROM treeshot.embeddings") == [(embedded,)]
    assert state_after.is_stale(ENCODER.name) != calibrated
    assert embed_pending(database, ENCODER, SETTINGS) == (not embedded)
    assert not spaces.get_state(database, "default").is_stale(ENCODER.name)


def test_update_of_answer_and_question_keeps_human_reasoning(database, sql):
    insert_examples(database, [make_example("a", reasoning="By hand.")])
    assert sql("UPDATE treeshot.examples SET answer = 'x', question = 'y' RETURNING reasoning") == [
        ("By hand.",)
    ]


@pytest.mark.parametrize(
    ("later_change", "expected"),
    [
        ("hint = hint", ""),
        ("answer = 'ruby'", ""),
        ("reasoning = 'Rewritten.'", "Rewritten."),
        ("answer = 'ruby', reasoning = 'Rewritten.'", "Rewritten."),
        ("reasoning_stale = false", "It is red."),
    ],
)
def test_shots_after_an_answer_change_omit_human_reasoning_until_rewritten(
    database, sql, later_change, expected
):
    insert_examples(database, rows := [make_example("a", reasoning="It is red.")])
    sql("UPDATE treeshot.examples SET answer = 'pink'")
    sql(f"UPDATE treeshot.examples SET {later_change}")
    [hit] = search_nearest(ExampleIndex(database, ENCODER.name), rows[0].problem)
    assert hit.example.reasoning == expected
    assert sql("SELECT reasoning FROM treeshot.examples") == [(expected or "It is red.",)]


def test_index_with_warm_cache_reflects_deletes_and_updates(database, sql):
    insert_examples(database, rows := make_colour_examples(5))
    index = ExampleIndex(database, ENCODER.name)
    query = rows[0].problem
    assert get_example_ids(search_nearest(index, query)) == ["e0", "e1", "e2", "e3", "e4"]
    sql("DELETE FROM treeshot.examples WHERE id = 'e0'")
    sql("UPDATE treeshot.examples SET answer = 'violet' WHERE id = 'e1'")
    sql("UPDATE treeshot.examples SET images = ARRAY[treeshot.image(%s)] WHERE id = 'e4'", make_image("blue"))
    sql("UPDATE treeshot.examples SET collection = 'other' WHERE id = 'e3'")
    assert [(hit.example.id, hit.example.answer) for hit in search_nearest(index, query)] == [
        ("e1", "violet"),
        ("e2", "blue"),
    ]
    embed_pending(database, ENCODER, SETTINGS)
    assert get_example_ids(search_nearest(index, query)) == ["e4", "e1", "e2"]
    assert get_example_ids(search_nearest(index, query, "other")) == ["e3"]


def test_embed_with_undecodable_image_skips_it_until_replaced(database, sql):
    sql(INSERT_SQL, "broken", b"invalid bytes", "red")
    result = insert_examples(database, make_colour_examples(3))
    assert (result.example_count, list(result.errors)) == (3, ["broken"])
    assert "not an image" in result.errors["broken"]
    assert embed_pending(database, ENCODER, SETTINGS) == 0
    sql("UPDATE treeshot.examples SET images = ARRAY[treeshot.image(%s)] WHERE id = 'broken'", make_image())
    result = insert_examples(database, [])
    assert (result.example_count, result.errors) == (1, {})


def test_image_when_reassigned_within_a_transaction_is_retained(sql):
    sql(INSERT_SQL, "a", make_image(), "red")
    [(images,)] = sql("SELECT images FROM treeshot.examples")
    sql("BEGIN; DELETE FROM treeshot.examples")
    sql("INSERT INTO treeshot.examples (images, answer) VALUES (%s, 'red')", images)
    sql("COMMIT")
    assert sql("SELECT original FROM treeshot.images") == [(make_image(),)]


def test_upsert_during_another_open_transaction_does_not_block(database, sql):
    insert_examples(database, make_colour_examples(3))
    revision_before = spaces.get_state(database, "default").revision
    sql("BEGIN; UPDATE treeshot.examples SET answer = 'x' WHERE id = 'e0'")
    assert insert_examples(database, [make_example("new")]).example_count == 1
    revision_during = spaces.get_state(database, "default").revision
    sql("COMMIT")
    assert revision_before < revision_during < spaces.get_state(database, "default").revision


def test_truncate_of_examples_clears_images_and_search_results(database, sql):
    insert_examples(database, rows := make_colour_examples(3), recalibrate=True)
    sql("TRUNCATE treeshot.examples CASCADE")
    history.purge_changes(database, "default", (), None)
    assert sql("SELECT count(*) FROM treeshot.images") == [(0,)]
    assert spaces.get_state(database, "default").is_stale(ENCODER.name)
    assert search_nearest(ExampleIndex(database, ENCODER.name), rows[0].problem) == []


def test_writes_with_logical_replication_succeed(database, sql):
    sql("CREATE PUBLICATION everything FOR ALL TABLES")
    assert insert_examples(database, make_colour_examples(3), recalibrate=True).example_count == 3
    collections.delete_collection(database, "default")
    assert history.purge_changes(database, "default", (), None) == 6


def test_delete_collection_during_backup_does_not_block(database, database_url):
    insert_examples(database, make_colour_examples(2))
    with ThreadPoolExecutor() as pool, psycopg.connect(database_url) as backup:
        backup.execute("LOCK treeshot.embeddings IN ACCESS SHARE MODE")
        pool.submit(collections.delete_collection, database, "default").result(60)
    assert collections.list_names(database) == []
