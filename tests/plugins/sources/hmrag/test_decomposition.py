import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fakes import ScriptedModel
from treeshot.plugins.sources.hmrag import decomposition
from treeshot.text import segmentation

QUESTION = "Where was the founder of Acme born?"
STEPS = ["Who founded Acme?", "Where was #1 born?"]


@pytest.mark.parametrize(
    "reply",
    [
        "1. Who founded Acme?\n2. Where was #1 born?",
        "Sure! Two steps:\n\n**1.** Who founded Acme?\n**2.** Where was #1 born?\n",
        "<think>1. hmm</think>1) Who founded Acme?\n2) Where was #1 born?",
    ],
)
def test_parse_loosely_formatted_reply_returns_steps(reply):
    assert decomposition.parse_sub_questions(QUESTION, reply) == STEPS


@pytest.mark.parametrize(
    "reply",
    [
        "single",
        "1. Who founded Acme?",
        "1. Who founded Globex?\n2. Where was #1 born?",
        "1. Where was #2 born?\n2. Who founded Acme?",
        "1. Who founded Acme?\n2. Where was #2 born?",
        f"1. {QUESTION}\n2. Where was #1 born?",
        "1. Who founded Acme?\n2. What is #1?",
        "1. Who founded Acme?\n2. Who founded Acme?",
    ],
)
def test_parse_invalid_split_returns_empty_list(reply):
    assert decomposition.parse_sub_questions(QUESTION, reply) == []


def test_parse_chinese_question_returns_steps():
    steps = ["蓝鲸公司的创办人是谁？", "#1出生在哪里？"]
    assert (
        decomposition.parse_sub_questions("蓝鲸公司的创办人出生在哪里？", "1. {}\n2. {}".format(*steps))
        == steps
    )
    assert decomposition.substitute_answers(steps[1], {1: "李明"}) == "李明出生在哪里？"


def test_generate_splits_nested_phrases_starts_with_innermost():
    splits = list(decomposition.generate_splits("What is the mascot of the team that Ada Byron plays for?"))
    assert ("What is the team that Ada Byron plays for?", "What is the mascot of #1?") in splits
    assert all("mascot" in remainder for _, remainder in splits)


def test_substitute_answers_full_name_drops_honorific():
    assert decomposition.substitute_answers("Where is #1?", {1: "Dr. Ada Byron"}) == "Where is Ada Byron?"
    assert decomposition.substitute_answers("Who makes #1?", {1: "Dr Pepper"}) == "Who makes Dr Pepper?"


def test_generate_splits_only_multi_hop_question_yields_candidates():
    assert ("Who is the founder of Acme?", "Where was #1 born?") in decomposition.generate_splits(QUESTION)
    assert ("Who is Acme's owner?", "How old is #1?") in decomposition.generate_splits(
        "How old is Acme's owner?"
    )
    for single_intent_question in (
        "Who is the founder of Acme?",
        "When did the Treaty of Rome lapse?",
        "Where was Ada born?",
    ):
        assert not list(decomposition.generate_splits(single_intent_question))


@pytest.mark.parametrize(
    "question",
    ["Who is the founder of Acme, and where is Globex based?", "Is the owner of Acme older than Ada?"],
)
async def test_decompose_conjunction_or_comparison_allows_free_form(question):
    model = ScriptedModel(lambda *_: "single")
    await decomposition.decompose_question(model, question)
    assert re.fullmatch(model.calls[0][1].regex, "1. a?\n2. b?\n3. c?")


async def test_decompose_question_with_number_sign_returns_empty_list():
    model = ScriptedModel(lambda *_: "1. Who is the owner of Acme?\n2. Did #1 buy pump #1?")
    assert await decomposition.decompose_question(model, "Did the owner of Acme buy pump #1?") == []


def test_subject_matter_format_instruction_is_removed():
    assert segmentation.strip_reply_instructions(f"I run Acme. {QUESTION}\nAnswer in one word.") == [
        "I run Acme.",
        QUESTION,
    ]
    assert segmentation.strip_reply_instructions("Answer me this: who runs Acme?") == [
        "Answer me this: who runs Acme?"
    ]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(
        st.sampled_from(["the", "of", "Acme", "Ada's", "who", "owner", "born", "?", "(", "中"]), max_size=10
    )
)
def test_generate_splits_any_question_round_trips(words):
    question = " ".join(words)
    for first, second in decomposition.generate_splits(question):
        assert decomposition.substitute_answers(second, {1: first.partition(" is ")[2][:-1]}) == question
