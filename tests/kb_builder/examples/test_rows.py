"""Parsing raw rows into examples."""

import base64
import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fakes import make_image
from treeshot.errors import BadInput
from treeshot.kb_builder.examples import columns, rows
from treeshot.kb_builder.readers import ReadOptions, RowError, read_examples

RED = make_image("red")
BLUE = make_image("blue")
PETS = ["cat", "dog", "fish"]


def parse_example(**row):
    return rows.parse_record({"image": RED, "question": "Which?"} | row, rows.SourceConventions()).example


def read_answers(path, **options):
    items = read_examples(path, ReadOptions(**options))
    return [item.cause if isinstance(item, RowError) else item.answer for item in items]


def test_parse_record_conventional_names_match_in_any_case_and_others_become_metadata():
    row = {
        "Question_ID": 7,
        "IMG": RED,
        " Prompt ": "Which?",
        "Correct Answer": 2.0,
        "Solution": "So.",
        "Level": 3,
    }
    example = rows.parse_record(row, rows.SourceConventions()).example
    assert (example.id, example.problem.question, example.answers, example.reasoning) == (
        "7",
        "Which?",
        ("2",),
        "So.",
    )
    assert example.metadata == {"Level": 3}


def test_parse_record_empty_answer_is_not_filled_from_another_column():
    with pytest.raises(BadInput, match="answer is missing"):
        parse_example(answer="", label="easy")


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": PETS},
        {"options": '["cat", "dog", "fish"]'},
        {"options": "['cat', 'dog', 'fish']"},
        {"options": "['cat' 'dog' 'fish']"},
        {"choices": "cat | dog | fish"},
        {"choices": "cat; dog; fish"},
        {"choices": "cat,dog,fish"},
        {"choices": "A. cat\nB. dog\nC. fish"},
        {"choices": "(A) cat (B) dog (C) fish"},
        {"choices": {"B": "dog", "A": "cat", "C": "fish"}},
        {"choices": {"label": ["A", "B", "C"], "text": PETS}},
        {"A": "cat", "B": "dog", "C": "fish", "D": ""},
        {"Option 1": "cat", "Option 2": "dog", "Option 3": "fish"},
    ],
)
def test_parse_record_choices_in_any_supported_format_are_parsed(fields):
    example = parse_example(answer="B", **fields)
    assert (list(example.problem.choices), example.answer, example.metadata) == (PETS, "dog", {})


@pytest.mark.parametrize("answer", ["dog", "Dog.", "B", "b", "(B)", "B)", "B. dog", "Option B"])
def test_parse_record_answer_as_text_or_letter_resolves_to_choice(answer):
    assert parse_example(choices=PETS, answer=answer).answer == "dog"


@pytest.mark.parametrize("answer", ["bird", "D", "B. cat", 4, -1])
def test_parse_record_answer_outside_choices_is_rejected(answer):
    with pytest.raises(BadInput, match="none of the choices"):
        parse_example(choices=PETS, answer=answer)


def test_read_examples_index_answers_infer_base_from_all_rows(write_jsonl):
    def write_indexes(*numbers):
        return write_jsonl(*({"choices": PETS, "answer": number} for number in numbers))

    assert read_answers(write_indexes(1, 2, 0)) == ["dog", "fish", "cat"]
    assert read_answers(write_indexes(1, 2, 3)) == ["cat", "dog", "fish"]
    assert "ambiguous" in read_answers(write_indexes(1, 0, 3))[0]
    assert "'dog' as an index from 0, 'cat' as an index from 1" in read_answers(write_indexes(1, 2))[0]
    assert read_answers(write_indexes(1, 2), answer_form="index1") == ["cat", "dog"]


def test_read_examples_numeric_or_letter_choices_infer_form_from_other_rows(write_jsonl):
    numeric_row = {"choices": ["2", "1", "3"]}
    letter_row = {"choices": ["B", "A"], "answer": "A"}
    assert "--answer-form" in read_answers(write_jsonl(numeric_row | {"answer": 1}))[0]
    assert read_answers(write_jsonl(numeric_row | {"answer": "1"})) == ["1"]
    assert read_answers(write_jsonl(numeric_row | {"answer": "1"}, {"choices": PETS, "answer": "0"})) == [
        "1",
        "cat",
    ]
    assert read_answers(write_jsonl(numeric_row | {"answer": "2"}, {"choices": PETS, "answer": "0"})) == [
        "3",
        "cat",
    ]
    assert "ambiguous" in read_answers(write_jsonl(letter_row))[0]
    assert read_answers(write_jsonl(letter_row, {"choices": PETS, "answer": "C"}))[0] == "B"
    assert read_answers(write_jsonl(letter_row, {"choices": PETS, "answer": "dog"}))[0] == "A"


def test_read_examples_typo_among_numeric_answers_is_not_an_index(write_jsonl):
    results = read_answers(
        write_jsonl({"choices": [5, 7, 9], "answer": 7}, {"choices": [5, 7, 9], "answer": 3})
    )
    assert results[0] == "7" and "none of the choices" in results[1]


def test_parse_record_multiple_answers_keep_duplicates_with_most_frequent_first():
    assert parse_example(answers=[{"answer": answer} for answer in ("cat", "dog", "dog")]).answers == (
        "dog",
        "dog",
        "cat",
    )
    assert parse_example(answer="cat", answers="dog|cat").answers == ("cat", "dog")
    assert parse_example(answer="[0, 1]").answers == ("[0, 1]",)


@pytest.mark.parametrize(
    ("original_question", "images", "expected"),
    [
        ("How many?\n<image1>", [RED], "How many?"),
        ("<image>\nHow many?", [RED], "How many?"),
        ("<image 1> How many? <image 1>", [RED], "How many?"),
        ("One piece:\n<image1>\nThe other?\n<image2>", [RED], "One piece:\nThe other?"),
        ("Is <image 1> like <image 2>?", [RED, BLUE], "Is (image 1) like (image 2)?"),
        ("What does the <image> tag do?", [RED], "What does the <image> tag do?"),
    ],
)
def test_parse_record_image_markers_are_normalised_and_original_is_saved(original_question, images, expected):
    example = parse_example(question=original_question, image=images, answer="x")
    assert example.problem.question == expected
    assert example.metadata.get("as_published", {"question": expected})["question"] == original_question


def test_parse_record_marker_only_choices_stay_distinct():
    example = parse_example(choices=["<image1>", "<image2>"], answer="B")
    assert (example.problem.choices, example.answer) == (("(image 1)", "(image 2)"), "(image 2)")


def test_parse_record_without_id_derives_id_from_problem_only():
    assert parse_example(answer="a").id == parse_example(answer="b", level=2).id
    distinct_examples = (
        parse_example(answer="a", image=BLUE),
        parse_example(answer="a", question="Why?"),
        parse_example(answer="a"),
    )
    assert len({item.id for item in distinct_examples}) == 3


def test_parse_record_embedded_image_retains_original_bytes():
    bitmap = make_image("red", format="BMP")
    record = rows.parse_record(
        {"image": {"bytes": bitmap}, "question": "?", "answer": "a"}, rows.SourceConventions()
    )
    assert record.originals == {hashlib.sha256(bitmap).hexdigest(): bitmap}
    assert (
        parse_example(image=base64.b64encode(RED).decode(), answer="a").problem
        == parse_example(answer="a").problem
    )


def parse_chat(*turns):
    image_parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(RED).decode()}"}}
    ]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": image_parts}]
    messages += [
        {"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(turns)
    ]
    return rows.parse_record({"messages": messages}, rows.SourceConventions()).example


def test_parse_record_chat_row_uses_last_exchange():
    example = parse_chat("Which?\nA. cat\nB. dog\nReply with a letter.", "It barks. The answer is B.")
    assert (example.problem.question, example.problem.choices) == ("Which?", ("cat", "dog"))
    assert (example.answer, example.reasoning, example.problem.system) == ("dog", "It barks.", "Be brief.")
    assert len(example.problem.images) == 1
    assert parse_chat("Transcribe.", "line one\nline two").answer == "line one\nline two"
    assert parse_chat("As JSON.", '{"answer": 2}').answer == '{"answer": 2}'
    multi_turn_example = parse_chat("What is it?", "A dog.", "Its colour?", "Red.")
    assert (multi_turn_example.problem.hint, multi_turn_example.answer) == (
        "User: What is it?\nAssistant: A dog.",
        "Red.",
    )


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just(RED)
EXTRA_FIELD_NAMES = (
    "A B verbatim answer_form metadata reasoning_model reasoning_score role content text type url bytes"
)
FIELD_NAMES = st.sampled_from([*columns.COLUMN_NAMES, *EXTRA_FIELD_NAMES.split()])
VALUES = st.recursive(
    LEAVES | st.sampled_from(["user", "assistant", "A", "0", "a|b", "[1, 2]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELD_NAMES, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.dictionaries(FIELD_NAMES, VALUES, max_size=3), st.sampled_from([{}, {"question": "?", "answer": "A"}])
)
def test_parse_record_arbitrary_row_returns_example_or_raises_bad_input(fields, base_fields):
    try:
        example = rows.parse_record({"image": RED} | base_fields | fields, rows.SourceConventions()).example
    except BadInput:
        return
    assert example.id and example.answer.strip()
    assert not example.problem.choices or example.answer in example.problem.choices


@pytest.mark.parametrize(
    "question",
    [
        "Which?\nOptions: A: cat, B: dog, C: fish",
        "Which?\nA. cat\nB. dog\nC. fish\nAnswer with the letter only.",
        "<image>\nWhich?\n(A) cat\n(B) dog\n(C) fish",
    ],
)
def test_parse_record_letter_answer_resolves_to_inline_choice(question):
    example = parse_example(question=question, answer="B")
    assert (example.problem.question, list(example.problem.choices), example.answers) == (
        "Which?",
        PETS,
        ("dog",),
    )
    assert example.metadata == {"as_published": {"question": question, "answer": "B"}}


def test_parse_record_letters_inside_sentence_are_not_choices():
    example = parse_example(question="Is (A) or (B) larger?", answer="A")
    assert (example.problem.question, example.answers) == ("Is (A) or (B) larger?", ("A",))


def test_parse_record_gap_in_choice_labels_is_rejected():
    with pytest.raises(BadInput, match="labelled A, C, D"):
        parse_example(choices=dict(zip("ACD", PETS, strict=True)), answer="C")


def test_parse_record_chat_row_retains_other_fields():
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "cat"}]
    row = {"image": RED, "messages": messages, "rationale": "Whiskers.", "label": 3}
    example = rows.parse_record(row, rows.SourceConventions()).example
    assert (example.answer, example.reasoning, example.metadata) == ("cat", "Whiskers.", {"answer": 3})
