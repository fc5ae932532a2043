import re

import llguidance
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.text import segmentation

TEXTS = st.text(st.sampled_from(list("aB c.,|(\\*$'\n中。é-1")), max_size=40) | st.text(max_size=40)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. J. Smith paid $3.50. He left.", ["Dr. J. Smith paid $3.50.", "He left."]),
        ("It boils at 100 °C. Take care.", ["It boils at 100 °C.", "Take care."]),
        (
            "A line that was\nwrapped.\nWeight: 3 kg\nSize: 2 m",
            ["A line that was wrapped.", "Weight: 3 kg", "Size: 2 m"],
        ),
        ("北京是首都。上海很大！", ["北京是首都。", "上海很大！"]),
        ("...\n\n", []),
    ],
)
def test_split_sentences_mixed_text_returns_expected_sentences(text, expected):
    assert segmentation.split_sentences(text) == expected


def test_find_entity_phrases_multiword_name_is_not_split_or_extended():
    phrases = segmentation.find_entity_phrases(
        "The Bank of Japan lent the ship Mary Rose vitamin C for Apollo 11.", 4
    )
    assert {"Bank of Japan", "Mary Rose", "ship", "vitamin C", "Apollo 11"} <= set(phrases)
    assert not {"Japan", "Rose", "ship Mary Rose", "The Bank of Japan", "lent the"} & set(phrases)


def test_contains_phrase_partial_word_does_not_match():
    assert segmentation.contains_phrase("She plays the OBOE, badly.", "oboe badly")
    assert segmentation.contains_phrase("他出生在北京市", "北京")
    assert not segmentation.contains_phrase("Romeo", "Rome")
    assert not segmentation.contains_phrase("It is -5 degrees", "5 degrees")
    assert not segmentation.contains_phrase("C++", "C")
    assert not segmentation.contains_phrase("anything", "?")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(TEXTS)
def test_segmentation_any_text_keeps_words_and_builds_valid_pattern(text):
    assert [
        word for sentence in segmentation.split_sentences(text) for word in segmentation.split_words(sentence)
    ] == segmentation.split_words(text)
    for sentence in segmentation.split_sentences(text):
        if phrases := segmentation.find_entity_phrases(sentence, 3):
            pattern = segmentation.build_alternation(phrases)
            assert all(phrase in sentence and re.fullmatch(pattern, phrase) for phrase in phrases)
            assert not llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_regex(pattern))


def test_split_verbatim_mixed_scripts_keeps_whitespace():
    assert segmentation.split_verbatim("A cat. 猫。1.5 kg\nEnd") == ["A cat.", " 猫。", "1.5 kg\n", "End"]


def test_split_rationale_numbered_steps_keeps_step_numbers():
    assert segmentation.split_rationale("1. Add 2. Stop.\n2. Done") == ["1. Add 2.", "Stop.", "2. Done"]
