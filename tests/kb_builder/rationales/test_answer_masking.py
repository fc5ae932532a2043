"""Removing and masking the answer in a rationale."""

import pytest

from tests.support.fakes import make_example
from treeshot.kb_builder.rationales import answer_masking


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("The answer is dog because it barks.", "It barks."),
        ("It barks, so the answer is B.", "It barks."),
        ("1. Add 2.5 and 3.\n2. That gives 5.5.\n**Answer:** 5.5", "1. Add 2.5 and 3.\n2. That gives 5.5."),
    ],
)
def test_extract_steps_answer_statement_is_removed(reply, expected):
    assert answer_masking.extract_steps(reply) == expected


@pytest.mark.parametrize(
    ("answer", "text", "expected"),
    [
        ("15", "14, 15, 16: 14 + 15 + 16 = 45; 45 ÷ 3 = 15.", "14, 15, 16: 14 + 15 + 16 = 45; 45 ÷ 3 = ___."),
        ("3", "There are three, not 30 or 3.5.", "There are ___, not 30 or 3.5."),
        ("$1200.50", "It costs $1,200.5.", "It costs $___."),
        ("Bean Rust", "Like bean-rust, it is rusty.", "Like ___, it is rusty."),
        ("Satsumas", "A satsuma is small.", "A ___ is small."),
        ("A", "Only A has a hole.", "Only ___ has a hole."),
    ],
)
def test_mask_answer_mention_in_any_form_is_masked(answer, text, expected):
    assert answer_masking.mask_answer(text, make_example("x", answer=answer)) == expected
