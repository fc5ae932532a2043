"""The Python functions for examples, rationale claims and collection defaults."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.fakes import make_example, make_image
from tests.support.store import make_colour_examples
from treeshot.errors import BadInput
from treeshot.images import normalise
from treeshot.store import collections, examples, history, rationales
from treeshot.store.examples import ExampleRecord
from treeshot.types import Example, Problem


def test_upsert_with_existing_ids_updates_without_duplicating(database):
    first = [make_example("a"), make_example("b")]
    assert examples.upsert_examples(database, "c", first) == ["added", "added"]
    second = [make_example("a"), make_example("b", answer="crimson"), make_example("c")]
    assert examples.upsert_examples(database, "c", second) == ["unchanged", "updated", "added"]
    assert [record.example for record in examples.iterate_examples(database, "c")] == second


def test_upsert_with_duplicate_id_keeps_only_the_last_example_and_image(database, sql):
    examples.upsert_examples(database, "c", [make_example("a", "red"), make_example("a", "blue")])
    assert examples.get_example(database, "c", "a").example == make_example("a", "blue")
    assert sql("SELECT count(*) FROM treeshot.images") == [(1,)]


def test_upsert_with_shared_image_stores_original_and_normalised_once(database, sql):
    original = make_image("green", (3000, 1500), "JPEG")
    image = normalise(original)
    for name in ("one", "two"):
        examples.upsert_examples(
            database,
            name,
            [ExampleRecord(Example("a", Problem("?", (image,)), ("x",)), {image.digest: original})],
        )
    assert sql("SELECT digest FROM treeshot.images") == [(hashlib.sha256(original).hexdigest(),)]
    record = examples.get_example(database, "two", "a")
    assert record.originals == {image.digest: original}
    assert record.example.problem.images[0].open_pixels().size == (1024, 512)

    collections.delete_collection(database, "one")
    assert examples.get_example(database, "two", "a").originals == record.originals
    assert examples.delete_examples(database, "two", ["a", "absent"]) == ["a"]
    for name in ("one", "two"):
        assert sql("SELECT count(*) FROM treeshot.images") == [(1,)]
        history.purge_changes(database, name, (), None)
    assert sql("SELECT digest FROM treeshot.images") == []


def test_upsert_with_special_characters_round_trips(database):
    special_text = 'it\'s 100%s :name \\u0000 \\ "{a,b}" 猫 NULL'
    row = Example(
        "a\0",
        Problem(f"wh\0at \ud83d {special_text}", (), (special_text, "NULL"), "\0"),
        (special_text,),
        "\0",
        {"k\0": ["\0"]},
    )
    assert examples.upsert_examples(database, "c\0", [row]) == ["added"]
    assert examples.upsert_examples(database, "c\0", [row]) == ["unchanged"]
    stored_example = examples.get_example(database, "c\0", "a\0").example
    assert stored_example.problem == Problem(f"what ? {special_text}", (), (special_text, "NULL"))
    assert (stored_example.answer, stored_example.metadata) == (special_text, {"k": [""]})


def test_upsert_with_constraint_violation_raises_bad_input(database):
    with pytest.raises(BadInput, match='example "a" has no answer'):
        examples.upsert_examples(database, "c", [make_example("a", answer=" ")])


def test_list_examples_across_pages_returns_each_example_once(database):
    examples.upsert_examples(database, "c", make_colour_examples(40))
    first_page = examples.list_examples(database, "c", limit=25)
    second_page = examples.list_examples(database, "c", after=first_page[-1].example.id)
    assert (len(first_page), len(second_page)) == (25, 15)
    assert {record.example for record in first_page + second_page} == set(make_colour_examples(40))


def test_upsert_with_concurrent_identical_batches_succeeds(database):
    rows = make_colour_examples(60)
    jobs = [("a", rows), ("a", rows[::-1]), ("b", rows[::-1]), ("b", rows)]
    with ThreadPoolExecutor() as pool:
        outcomes = [
            outcome
            for batch in pool.map(lambda job: examples.upsert_examples(database, *job), jobs)
            for outcome in batch
        ]
    assert outcomes.count("added") == outcomes.count("unchanged") == 120


def test_upsert_without_reasoning_keeps_generated_reasoning_until_answer_changes(database):
    row = make_example("a")
    examples.upsert_examples(database, "c", [row])
    assert rationales.save_rationale(database, "c", row, "It glows.", "small", 0.9)
    assert examples.upsert_examples(database, "c", [row]) == ["unchanged"]
    examples.upsert_examples(database, "c", [replace(row, metadata={"tag": 1})])
    assert examples.get_example(database, "c", "a").example.reasoning == "It glows."

    examples.upsert_examples(
        database, "c", [ExampleRecord(replace(row, reasoning="It shines."), {}, "small", 0.9)]
    )
    record = examples.get_example(database, "c", "a")
    assert (record.example.reasoning, record.reasoning_model, record.reasoning_score) == (
        "It shines.",
        "small",
        0.9,
    )

    examples.upsert_examples(database, "c", [make_example("a", answer="blue")])
    record = examples.get_example(database, "c", "a")
    assert (record.example.reasoning, record.reasoning_model) == ("", None)


def test_claim_examples_with_concurrent_workers_is_disjoint_and_released_on_error(database):
    examples.upsert_examples(
        database, "c", [make_example("a"), make_example("b"), make_example("solved", reasoning="By hand.")]
    )
    assert rationales.enqueue_examples(database, "c") == 2
    with pytest.raises(KeyError), rationales.claim_examples(database, "c") as [first]:
        with rationales.claim_examples(database, "c", 5) as [second]:
            assert rationales.save_rationale(database, "c", second, "", "small", None)
        raise KeyError
    with rationales.claim_examples(database, "c", 5) as reclaimed_examples:
        assert reclaimed_examples == [first]
        assert reclaimed_examples[0].problem.images[0].data
    assert rationales.enqueue_examples(database, "c") == 1
    assert rationales.enqueue_examples(database, "c", retry=True) == 2


def test_save_rationale_after_correction_during_claim_is_discarded(database, sql):
    examples.upsert_examples(database, "c", [make_example("a")])
    rationales.enqueue_examples(database, "c")
    with rationales.claim_examples(database, "c") as [claimed_example]:
        sql("UPDATE treeshot.examples SET answer = 'crimson'")
        assert not rationales.save_rationale(database, "c", claimed_example, "So it is red.", "small", 1.0)
    assert sql("SELECT reasoning FROM treeshot.examples") == [("",)]


def test_set_defaults_with_unknown_collection_raises(database):
    examples.upsert_examples(database, "c", [make_example("a")])
    collections.set_defaults(database, "c", {"shots": 2})
    assert collections.get_defaults(database, "c") == {"shots": 2}
    with pytest.raises(collections.UnknownCollectionError):
        collections.set_defaults(database, "typo", {})
