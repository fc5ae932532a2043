import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.questions import parse_text
from treeshot.kb_builder.examples.rows import SourceConventions, parse_record
from treeshot.prompts.question_parser import build_question, parse_question
from treeshot.types import Problem


@pytest.mark.parametrize(
    "text",
    [
        "Which?\nA. red\nB. dark blue",
        "Which?\nOptions:\n(A) red\n(B) dark blue\nAnswer with the letter.",
        "Which? (a) red (b) dark blue",
        "Which? A) red, B) dark blue. Think first.",
        "Which?\r\nA: red\r\nB: dark blue\r\nThanks",
        "Which?\nChoices:\n1. red\n2. dark blue",
        "Which? Options: red, dark blue. Be brief.",
        "Which?\nOptions:\n- red\n- dark blue\nPick one.",
    ],
)
def test_parse_question_choice_layouts_round_trip(text):
    parsed_question = parse_text(text)
    assert (parsed_question.problem.question, parsed_question.problem.choices) == (
        "Which?",
        ("red", "dark blue"),
    )
    assert parsed_question.layout.format_problem(parsed_question.problem) == text


@pytest.mark.parametrize(
    "text", ["Do this:\n1. Look.\n2. Count the cats.", "Is it A. niger or B. cereus?", "", "What is it?"]
)
def test_parse_question_no_choices_returns_open_question(text):
    assert parse_text(text).problem == Problem(text)


@pytest.mark.parametrize(
    "text",
    [
        "Which? Choose one of: cat, dog or bird.",
        "Which? (A) cat (B) dog (C) bird Answer with the letter.",
        "Which? A) cat, B) dog, or C) bird?",
        "Which? Choices: ['cat', 'dog', 'bird']",
        "Which?\n- A. cat\n- B. dog\n- C. bird",
        "Options: cat, dog, bird\nWhich?",
    ],
)
def test_parse_question_irregular_layout_extracts_choices(text):
    assert parse_text(text).problem.choices == ("cat", "dog", "bird")
    assert parse_text(text).problem.question.startswith("Which?")


def test_build_question_over_26_choices_uses_numeric_labels():
    problem = Problem("Which?", (), tuple(f"kind {index * 7}" for index in range(30)))
    parsed_question = parse_question(build_question(problem).turn)
    assert (parsed_question.problem, parsed_question.extract_answer("28")) == (problem, "kind 189")


WORDS = st.text("abcxyz é猫", min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(WORDS, st.lists(WORDS, min_size=2, max_size=8).map(tuple))
def test_build_question_any_problem_round_trips(question, choices):
    assert parse_question(build_question(Problem(question, (), choices)).turn).problem == Problem(
        question, (), choices
    )


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from(["Vitamin", "Hepatitis", "Is plan", "Check zone"]), min_size=2, max_size=4),
    st.sampled_from(["{}:", "{})", "{}.", "({})"]),
    st.sampled_from([" ", "\n"]),
)
def test_parse_question_letters_in_names_returns_no_choices(names, marker, separator):
    text = separator.join(
        f"{name} {marker.format(label)} is it present?" for name, label in zip(names, "ABCD", strict=False)
    )
    assert parse_text(text).problem == Problem(text)


@pytest.mark.parametrize(
    "text",
    [
        "Compare image (a) with image (b) and describe the change.",
        "含有维生素A、维生素B、维生素C吗？",
        "如图，A、B两点在圆上，A、B、C三点共线吗？",
        "维生素A：有吗？维生素B：有吗？",
    ],
)
def test_parse_question_enumerated_names_returns_no_choices(text):
    assert parse_text(text).problem == Problem(text)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.text("猫狗鸟鱼", min_size=1, max_size=3), min_size=2, max_size=4, unique=True).map(tuple),
    st.sampled_from(["{}．", "{}、", "{}、 ", "{}：", "（{}）", "{}）", "{}.", "Option {}: "]),
    st.sampled_from(["ABCD", "ＡＢＣＤ"]),
    st.sampled_from(["\n", " ", "\u3000", "；"]),
    st.sampled_from(["", "\n", "\n选项："]),
)
def test_parse_question_cjk_or_prefixed_labels_round_trip(choices, marker, labels, separator, prefix):
    items = [marker.format(label) + choice for label, choice in zip(labels, choices, strict=False)]
    text = f"这是什么？{prefix}{separator.join(items)}"
    parsed_question = parse_text(text)
    assert parsed_question.problem == Problem("这是什么？", (), choices)
    assert parsed_question.layout.format_problem(parsed_question.problem) == text
    assert parsed_question.extract_answer("B") == parsed_question.extract_answer(items[1]) == choices[1]


@pytest.mark.parametrize("delimiter", "．、")
def test_parse_record_cjk_labels_resolves_answer_letter(delimiter):
    options = [f"A{delimiter}猫", f"B{delimiter}狗"]
    question = "\n".join(["这是什么？", *options])
    rows = [
        {"question": question, "answer": "B"},
        {"question": "这是什么？", "choices": options, "answer": "B"},
        {"question": "这是什么？", "choices": " ".join(options), "answer": options[1]},
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "B"}]},
    ]
    for row in rows:
        example = parse_record(row, SourceConventions(allow_no_image=True)).example
        assert (example.problem, example.answer) == (Problem("这是什么？", (), ("猫", "狗")), "狗")
