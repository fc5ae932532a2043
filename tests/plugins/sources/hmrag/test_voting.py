import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.plugins.sources.hmrag import voting
from treeshot.settings.sources import HmragSettings
from treeshot.types import Problem

DEFAULTS = HmragSettings()
ANSWERS = st.text(st.sampled_from(list("ab 1.北京-")), min_size=1, max_size=12)


def run_vote(answers, question="Well?", choices=()):
    return voting.rank_answers(answers, Problem(question, choices=choices), DEFAULTS)


@pytest.mark.parametrize(
    "pair",
    [
        ("Paris", "paris."),
        ("the oboe", "Oboe"),
        ("two", "2"),
        ("1,200", "1200"),
        ("北京", "北京。"),
        ("他出生在北京", "出生在北京"),
        ("because the seal had worn out", "because the rubber seal had worn out"),
    ],
)
def test_vote_equivalent_answers_reach_threshold(pair):
    assert run_vote(pair)[0] >= DEFAULTS.threshold


@pytest.mark.parametrize(
    "pair",
    [
        ("Paris", "London"),
        ("yes", "no"),
        ("北京", "南京"),
        ("Marie Curie", "Pierre Curie"),
        ("it opened to the public in 1887", "it opened to the public in 1878"),
        ("the water there is safe to drink", "the water there is not safe to drink"),
        ("这里的水可以喝", "这里的水不可以喝"),
        ("after the filter is changed", "before the filter is changed"),
        ("because the seal had worn out", "because the belt had worn out"),
        ("-5", "5"),
        ("+", "?"),
    ],
)
def test_vote_conflicting_answers_stay_below_threshold(pair):
    assert run_vote(pair)[0] < DEFAULTS.threshold


def test_similarity_extreme_weights_equal_rouge_and_bleu():
    answer = "red fox jumps high"
    other_answer = "red fox jumps low"
    assert voting.compute_similarity(answer, other_answer, 1) == 3 / 4
    assert voting.compute_similarity(answer, other_answer, 0) == pytest.approx(
        (3 / 4 * 2 / 3 * 1 / 2 * 1 / 2) ** 0.25
    )


def test_vote_options_differing_by_one_word_conflict():
    options = ["The force is much stronger in the left pair.", "The force is much weaker in the left pair."]
    assert run_vote(options, choices=tuple(options)) == (0, options)


def test_vote_one_dissenter_conflicts_with_majority_first():
    answers = ["Lyon", "Paris", "paris"]
    assert run_vote(answers) == (0, ["Paris", "Lyon"])


def test_vote_full_sentences_ignores_question_words():
    question = "Which instrument does Ada Byron play in the evenings?"
    assert run_vote(["Ada Byron plays the oboe in the evenings", "Oboe"], question)[0] == 1
    assert (
        run_vote(
            ["Ada Byron plays the oboe in the evenings", "Ada Byron plays the harp in the evenings"], question
        )[0]
        == 0
    )
    assert run_vote(["Oslo is the older", "Bergen is the older"], "Which is older, Oslo or Bergen?")[0] == 0
    assert run_vote(["李明出生在苏州", "苏州"], "李明出生在哪里？")[0] == 1
    assert run_vote(["李明出生在苏州", "李明出生在杭州"], "李明出生在哪里？")[0] < DEFAULTS.threshold


@settings(derandomize=True, max_examples=200, deadline=None)
@given(ANSWERS, ANSWERS)
def test_similarity_any_pair_is_symmetric_and_bounded(answer, other_answer):
    assert (
        0
        <= voting.compute_similarity(answer, other_answer, 0.5)
        == voting.compute_similarity(other_answer, answer, 0.5)
        <= 1
    )
    assert voting.compute_similarity(answer, answer, 0.5) == 1
