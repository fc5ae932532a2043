import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.text import answer_matching

LEAF_CHOICES = ("angular leaf spot", "bean rust", "healthy")


@pytest.mark.parametrize(
    ("reply", "expected_index"),
    [
        ("B", 1),
        ("b.", 1),
        ("(C)", 2),
        ("Answer: B", 1),
        ("**Answer:** C", 2),
        ("B. bean rust", 1),
        ("Bean rust.", 1),
        ("Option A", 0),
        ("A leaf with bean rust.", 1),
        ("It is not healthy, and has pustules.\nThe answer is B. bean rust", 1),
        ("The correct answer is:\n\n**C. healthy**", 2),
        ("C\n\nNo bean rust or angular leaf spot shows.", 2),
        ("So we get \\boxed{A}", 0),
        ("Either bean rust or healthy.", None),
        ("The leaf is not healthy.", None),
        ("A, B or C", None),
        ("B. bean rust\n\nWhy not the others:\nC. healthy leaves have no spots.", 1),
        ("The answer is B because of the pustules", 1),
        ("The correct option is B.", 1),
        ("<answer>B</answer>", 1),
        ('{"answer": "B"}', 1),
        ("\\boxed{\\text{B}}", 1),
        ("Answer: $B$", 1),
        ("D", None),
        ("", None),
    ],
)
def test_match_choice_label_or_text_returns_index(reply, expected_index):
    assert answer_matching.match_choice(reply, LEAF_CHOICES) == expected_index


def test_match_choice_substring_choice_prefers_longest():
    assert answer_matching.match_choice("It is a red apple, I think", ("apple", "red apple")) == 1


def test_match_choice_letter_choices_treats_single_letter_as_label():
    replies = "B", "B. A", "The answer is A."
    assert [answer_matching.match_choice(reply, ("C", "A", "B", "D")) for reply in replies] == [1, 1, 1]


def test_match_choice_case_or_sign_difference_is_distinguished():
    assert answer_matching.match_choice("bb", ("Bb", "bb", "BB")) == 1
    assert answer_matching.match_choice("-3", ("3", "-3")) == 1


@pytest.mark.parametrize(
    ("reply", "expected", "is_correct"),
    [
        ("65.", "65", True),
        ("There are 7 races.", "7", True),
        ("The answer is $1,250.00", "1250", True),
        ("14 + 16 = 30", "30", True),
        ("The mean of the 8 numbers is 15.", "15", True),
        ("two", "2", True),
        ("0.33", "1/3", True),
        ("0.3", "1/3", False),
        ("0.5", "1/2", True),
        ("-4", "4", False),
        ("The change from 2013 to 2014 was - 1 kilograms a year.", "-1", True),
        ("The answer is - 1.", "-1", True),
        ("The change was - 1.", "1", False),
        ("- 4", "4", True),
        ("new_york", "New York", True),
        ("1001", "1000", False),
        ("3 or 4", "4", False),
        ("It is not 4", "4", False),
        ("2:15 P.M.", "2:15 p.m.", True),
        ("2:15", "2", False),
        ("The dog.", "dog", True),
        ("Yes, it does.", "yes", True),
        ("\\boxed{\\frac{\\sqrt{2}}{2}}", "1/\\sqrt{2}", True),
        ("\\boxed{2\\pi}", "$\\pi$", False),
        ("\\boxed{9^{9^{9^9}}}", "3", False),
        ("__import__('os').getpid()", "3", False),
        ("猫", "猫", True),
        ("狗", "猫", False),
        ("2024-01-05", "2024-05-01", False),
        ("10-20", "20-30", False),
        ("-$5", "$5", False),
        (".5", "5", False),
        ("A-", "A", False),
        ("C#", "C", False),
        ("दिल", "दाल", False),
        ("3 million", "3", False),
        ("12\n\nI counted each row.", "12", True),
        ("**Final Answer:**\n\\[\n12\n\\]", "12", True),
        ("The answer is 12. There are 3 rows of 4.", "12", True),
        ("12 cm^2", "12", True),
        ("2:30 PM", "2:30 P.M.", True),
        ("Yes it is.", "yes", True),
        ("\\boxed{2^3}", "8", True),
        ("9^{99 \\cdot 99 \\cdot 99 \\cdot 99}", "12", False),
        ("", "0", False),
    ],
)
def test_score_reply_open_answer_returns_expected_score(reply, expected, is_correct):
    assert answer_matching.score_reply(reply, [expected]) == is_correct


@pytest.mark.parametrize(("match_count", "expected_score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1)])
def test_score_reply_ten_answers_returns_vqa_soft_accuracy(match_count, expected_score):
    assert answer_matching.score_reply(
        "A cat", ["cat"] * match_count + ["dog"] * (10 - match_count)
    ) == pytest.approx(expected_score)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(max_size=60))
def test_answer_matching_any_text_is_parsed_and_equals_itself(text):
    assert answer_matching.is_same_answer(text, text)
    assert answer_matching.match_choice(text, LEAF_CHOICES) in (None, 0, 1, 2)
    assert answer_matching.score_reply(text, ["12"]) in (0, 1)


@pytest.mark.parametrize(
    ("reply", "expected", "is_correct"),
    [
        ("Count by fives. There are 15 belts on 3 shelves.", "15", True),
        ("Count by fives. There are 15 belts on 3 shelves.", "3", False),
        ("There are 15 or 20 belts on 3 shelves.", "15", False),
        ("15 belts hang on more than 3 shelves.", "15", True),
        ("More than 15 belts are on 3 shelves.", "15", False),
        ("15 or 3", "15", False),
        ("15 - 3", "15", False),
        ("3 1/2", "1/2", False),
        ("There are more than 15.", "15", False),
        ("There are not 15 belts on 3 shelves.", "15", False),
        ("The answer is 3. The chart has 15 rows.", "15", False),
    ],
)
def test_score_reply_number_from_question_is_ignored(reply, expected, is_correct):
    assert (
        answer_matching.score_reply(reply, [expected], question="How many belts are on 3 shelves?")
        == is_correct
    )


ANIMALS = ("cat", "dog", "red fox")
NEGATED_REPLIES = [
    "I don't think it is a {}.",
    "I do not believe that this is a {}",
    "I don’t think the answer is {}.",
    "It doesn't look like a {}.",
    "I doubt it is a {}.",
    "This cannot be a {}.",
    "It is definitely not a {}.",
    "I'm not sure it is a {}.",
    "There is no {} here.",
]
AFFIRMED_REPLIES = [
    "I think it is a {}.",
    "I am not sure, but it is a {}.",
    "It does not fly, so it is a {}.",
    "The animal that is not moving is a {}.",
    "No doubt it is a {}.",
    "Since it can't fly the answer is {}.",
    "It doesn't look wild and is a {}.",
]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.sampled_from(NEGATED_REPLIES + AFFIRMED_REPLIES),
    st.sampled_from(ANIMALS),
    st.sampled_from([(), ANIMALS]),
)
def test_score_reply_answer_counts_only_if_not_negated(template, answer, choices):
    score = answer_matching.score_reply(template.format(answer), [answer], choices)
    assert score == (template in AFFIRMED_REPLIES)


@pytest.mark.parametrize(
    ("reply", "choices", "expected_index"),
    [
        ("I don't think it is a cat; it looks like a dog.", ANIMALS, 1),
        ("It is neither a cat nor a dog.", ANIMALS, None),
        ("A dog rather than a cat", ANIMALS, 1),
        ("The fruit is not ripe yet.", ("ripe", "not ripe"), 1),
        ("It was taken in Paris, France, I think.", ("Paris, France", "Rome"), 0),
        *((reply, ANIMALS, 1) for reply in ("B．", "B、狗", "（B）", "Ｂ．dog", "B。", "B.狗")),
        ("A、B", ANIMALS, None),
        ('{"reasoning": "A cat would be smaller", "label": "dog"}', ANIMALS, 1),
    ],
)
def test_match_choice_negation_or_cjk_label_or_json_returns_index(reply, choices, expected_index):
    assert answer_matching.match_choice(reply, choices) == expected_index


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=4), values, max_size=3),
    max_leaves=6,
)
JSON_OBJECTS = st.dictionaries(st.text(max_size=6), JSON_VALUES, min_size=1, max_size=4)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(JSON_OBJECTS, st.sampled_from(["{}", "```json\n{}\n```", "Here it is:\n{}\nDone."]))
def test_score_reply_json_equal_to_pretty_printed_label_returns_one(answer, template):
    label = json.dumps(answer, indent=2, ensure_ascii=False)
    reordered = json.dumps(dict(reversed(answer.items())), separators=(",", ":"))
    assert answer_matching.normalise_answer(label) == answer_matching.normalise_answer(reordered)
    assert answer_matching.score_reply(label, [label]) == 1
    assert answer_matching.score_reply(template.format(reordered), [label]) == 1
    changed = json.dumps(answer | {next(iter(answer)): "a different value"})
    assert answer_matching.normalise_answer(label) != answer_matching.normalise_answer(changed)
    assert answer_matching.score_reply(template.format(changed), [label]) == 0


@pytest.mark.parametrize(
    ("actual", "expected", "is_equal"),
    [
        (18, "18.00", True),
        ("$1,250.5", 1250.50, True),
        ("No. 53, Jalan Besar", "NO.53,JALAN  BESAR", True),
        ("18.01", "18.00", False),
        ("-18", "18", False),
        ("7", "007", False),
        ("Block", "Block A", False),
        ("01/02/2018", "02/01/2018", False),
        (1, True, False),
        ([1, 2], [2, 1], False),
        ("", None, False),
    ],
)
def test_match_fields_value_pair_compares_as_json(actual, expected, is_equal):
    reply = json.dumps({"outer": {"value": actual}, "extra": 1})
    assert answer_matching.match_fields(reply, {"outer": {"value": expected}, "omitted": None}) == {
        ("outer", "value"): is_equal,
        ("omitted",): True,
    }


@pytest.mark.parametrize("reply", ["", '{"outer": {"a": null}, "b": "cut', '{"a":' * 5000 + "1" + "}" * 5000])
def test_match_fields_missing_truncated_or_too_deep_json_matches_nothing(reply):
    assert answer_matching.match_fields(reply, {"a": None}) == {("a",): False}
    assert isinstance(answer_matching.normalise_answer(reply), str)
