import pytest

from tests.support.rerankers import CHOICES, make_token
from treeshot.models.contract import Sample
from treeshot.plugins.rerankers.mcts.answer_distribution import parse_distribution
from treeshot.prompts.question_parser import build_question, parse_question
from treeshot.types import Problem, Turn


def test_parse_distribution_label_returns_choice_probabilities():
    sample = Sample(
        "Answer: B", (make_token("Answer"), make_token(":"), make_token(" B", _B=0.6, _A=0.3, _the=0.1))
    )
    assert parse_distribution(
        sample, build_question(Problem("?", (), CHOICES))
    ).probabilities == pytest.approx({"dog": 0.6, "cat": 0.3})


def test_parse_distribution_shared_prefix_uses_following_tokens():
    parsed_question = parse_question(Turn("user", ("Which? Options: red apple, red onion, lime",)))
    sample = Sample(
        "red onion", (make_token("red", red=0.8, li=0.2), make_token(" onion", _onion=0.75, _apple=0.25))
    )
    assert parse_distribution(sample, parsed_question).probabilities == pytest.approx(
        {"red onion": 0.6, "red apple": 0.2, "lime": 0.2}
    )


def test_parse_distribution_first_letter_of_word_is_not_label():
    sample = Sample("Cantaloupe", (make_token("C", C=0.9, Lime=0.1), make_token("antaloupe")))
    probabilities = parse_distribution(
        sample, build_question(Problem("?", (), ("Lime", "Cantaloupe", "Fig")))
    ).probabilities
    assert probabilities == pytest.approx({"cantaloupe": 0.9, "lime": 0.1})
