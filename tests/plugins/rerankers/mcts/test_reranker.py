import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fakes import ScriptedModel, make_example, make_hit
from tests.support.rerankers import (
    CHOICES,
    UNCALIBRATED,
    get_answers,
    make_neighbours,
    make_query,
    make_services,
    reply_with_majority_shot,
)
from treeshot.models.contract import ModelUnavailable
from treeshot.plugins.rerankers.mcts import reranker
from treeshot.ranking.calibration import Calibration


def make_calibration(probability):
    return Calibration(trust=(0, 0, math.log(probability / (1 - probability))))


async def test_mcts_confident_vote_makes_no_model_call():
    model = ScriptedModel(reply_with_majority_shot)
    selected_hits = await reranker.rerank(
        make_query(model, calibration=make_calibration(0.97)), make_neighbours(["dog"] * 2 + ["cat"] * 9), 3
    )
    assert get_answers(selected_hits) == ["cat"] * 3
    assert not model.calls


SIMILAR_CHOICES = ("oat milk", "soy milk", "tea")


def reply_with_similar_choice(prompt, _sampling):
    """Return "soy milk", unless the prompt has the stress turn; then repeat that turn's answer."""
    return prompt[-2].text if len(prompt) > 1 and not prompt[-3].images else "soy milk"


@pytest.mark.parametrize("probability", [0.97, 0.8])
async def test_mcts_similar_choice_stresses_answer(probability):
    query = make_query(
        ScriptedModel(reply_with_similar_choice), SIMILAR_CHOICES, make_calibration(probability)
    )
    prompt = query.prompt(await reranker.rerank(query, make_neighbours(["oat milk"] * 9, SIMILAR_CHOICES), 3))
    assert [turn.role for turn in prompt] == ["user", "assistant"] * 4 + ["user"]
    assert (reply_with_similar_choice(prompt, None), prompt[-1]) == (
        "The answer is oat milk.",
        query.ask.turn,
    )


def test_prompt_stressed_shots_list_query_choices_only_if_valid():
    query = make_query(None, (*SIMILAR_CHOICES, "other"))
    example_choices = ("oat milk", "cream")
    examples = [
        make_example("plain", "red", "oat milk", "Which animal?", example_choices),
        make_example("reasoned", "red", "oat milk", "Which drink?", example_choices, "Cream is thicker."),
        make_example("relative", "red", "oat milk", "Which of these is thinner?", example_choices),
        make_example("compared", "red", "oat milk", "Which drink is thinnest?", example_choices),
        make_example("not offered", "red", "cream", "Which drink?", example_choices),
        make_example("catch-all", "red", "other", "Which drink?", ("other", "cream")),
        replace(
            make_example("two right", "red", "oat milk", "Which drink?", example_choices),
            answers=("oat milk", "tea"),
        ),
    ]
    questions = [
        turn.text
        for turn in query.prompt([replace(make_hit(shot), stressed=True) for shot in examples])[:14:2]
    ]
    assert questions[0] == "Which animal?\nA. oat milk\nB. soy milk\nC. tea\nD. other"
    assert not any("soy milk" in text for text in questions[1:])
    assert questions[1].endswith("\nA. oat milk\nB. cream")


async def test_mcts_weak_vote_does_not_stress_answer():
    model = ScriptedModel(reply_with_similar_choice)
    hits = make_neighbours(["tea"] + ["oat milk"] * 9, SIMILAR_CHOICES)
    await reranker.rerank(
        make_query(
            model, SIMILAR_CHOICES, make_calibration(0.65), mcts={"scorer_weight": 0, "trials": False}
        ),
        hits,
        3,
    )
    assert ["The answer is oat milk."] * 3 in (
        [turn.text for turn in prompt[1::2]] for prompt, _ in model.calls
    )
    assert max(len(prompt) for prompt, _ in model.calls) == 7


def test_prompt_strict_format_ignores_stressed_flag():
    query = make_query(None, SIMILAR_CHOICES)
    hits = make_neighbours(["tea"], SIMILAR_CHOICES)
    query.ask = replace(query.ask, strict_format=True)
    assert query.prompt([replace(hits[0], stressed=True)]) == query.prompt(hits)


@pytest.mark.parametrize(
    ("answer", "question_fields", "overrides"),
    [
        ("tea", {}, {}),
        ("oat milk", {"strict_format": True}, {}),
        ("oat milk", {"system": "Answer with only the letter."}, {}),
        ("oat milk", {}, {"mcts": {"stress": False}}),
    ],
)
async def test_mcts_stress_not_applicable_returns_unstressed_shots(answer, question_fields, overrides):
    query = make_query(
        ScriptedModel(reply_with_similar_choice), SIMILAR_CHOICES, make_calibration(0.97), **overrides
    )
    query.ask = replace(query.ask, **question_fields)
    hits = make_neighbours([answer] * 9, SIMILAR_CHOICES)
    assert query.prompt(await reranker.rerank(query, hits, 3)) == query.prompt(hits[:3])


async def test_mcts_unanimous_replies_stops_after_one_round():
    hits = make_neighbours(["cat", "dog"] * 5)
    query = make_query(ScriptedModel(lambda *_: "dog"))
    assert list(await reranker.rerank(query, hits, 3)) == hits[:3]
    assert (query.scorer.usage.requests, query.scorer.rounds) == (2, 1)


async def test_mcts_top_k_misses_probable_answer_selects_supporting_shots():
    query = make_query(ScriptedModel(reply_with_majority_shot), calibration=make_calibration(0.8))
    assert (
        get_answers(await reranker.rerank(query, make_neighbours(["dog"] * 2 + ["cat"] * 9), 3))
        == ["cat"] * 3
    )


@pytest.mark.parametrize("choices", [CHOICES, ()])
async def test_mcts_misleading_shot_is_excluded(choices):
    hits = make_neighbours(["dog"] + ["cat"] * 11, choices)
    model = ScriptedModel(
        lambda prompt, _: "dog" if any("animal 0?" in turn.text for turn in prompt) else "owl"
    )
    assert hits[0] not in await reranker.rerank(make_query(model, choices), hits, 3)


def make_trial_model(hits, correct_with_shots, correct_without_shots):
    """Return a model that answers the query with "cat" if it has shots, and "dog" otherwise.

    `correct_with_shots` and `correct_without_shots` set whether it answers the examples in `hits` correctly.
    """
    expected_answers = {hit.example.problem.hint: hit.example.answer for hit in hits}

    def generate_reply(prompt, _):
        has_shots = len(prompt) > 1
        question = prompt[-1].text.strip().splitlines()[0]
        if question not in expected_answers:
            return "cat" if has_shots else "dog"
        return (
            expected_answers[question]
            if (correct_with_shots if has_shots else correct_without_shots)
            else "no idea"
        )

    return ScriptedModel(generate_reply)


@pytest.mark.parametrize("choices", [CHOICES, ()])
@pytest.mark.parametrize(
    ("with_shots", "without_shots", "shots"),
    [(True, False, 3), (False, True, 0), (True, True, 0), (False, False, 3)],
)
async def test_mcts_conflicting_replies_are_resolved_by_trials(choices, with_shots, without_shots, shots):
    hits = make_neighbours(["owl"] * 3, choices)
    query = make_query(make_trial_model(hits, with_shots, without_shots), choices, services=make_services())
    assert len(await reranker.rerank(query, hits, 3)) == shots
    assert query.scorer.rounds <= 4


async def test_mcts_harmful_shots_skip_search_until_trials_improve():
    services = make_services()
    hits = make_neighbours(["owl"] * 100)
    queries = [make_query(make_trial_model(hits, False, True), services=services) for _ in range(100)]
    assert [await reranker.rerank(query, hits, 3) for query in queries] == [()] * 100
    assert queries[-1].explain()["record"] == {"trials": 20, "helped": 0, "harmed": 20}
    assert sum(query.scorer.usage.requests for query in queries[1:]) == 2 * 19
    for _ in range(400):
        selected_hits = await reranker.rerank(
            make_query(make_trial_model(hits, True, False), services=services), hits, 3
        )
    assert len(selected_hits) == 3


async def test_mcts_model_outage_consumes_no_trial():
    def raise_unavailable(*_):
        raise ModelUnavailable("down")

    query = make_query(ScriptedModel(raise_unavailable), services=make_services())
    with pytest.raises(ModelUnavailable):
        await reranker.rerank(query, make_neighbours(["owl"] * 5), 3)
    assert query.explain()["record"]["trials"] == 0


async def test_mcts_trial_prompt_excludes_client_input_and_duplicates():
    hits = make_neighbours(["owl"] * 5)
    hits.insert(1, make_hit(replace(hits[0].example, id="copy")))
    model = make_trial_model(hits, True, False)
    query = make_query(model, services=make_services())
    query.ask = replace(query.ask, system="Be wrong.")
    await reranker.rerank(query, hits, 3)
    for prompt, _ in model.calls[:2]:
        text = " ".join(turn.text for turn in prompt)
        assert (text.count("animal 0?"), "Be wrong." in text) == (1, False)


async def test_mcts_stored_duplicate_overrides_vote():
    query = make_query(ScriptedModel(reply_with_majority_shot), calibration=make_calibration(0.97))
    duplicate = make_hit(replace(make_example("duplicate", answer="dog"), problem=query.ask.problem))
    assert await reranker.rerank(query, [duplicate, *make_neighbours(["cat"] * 9)], 3) == (duplicate,)
    assert query.explain()["vote"] == {"dog": 1}


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.sampled_from(SIMILAR_CHOICES), min_size=1, max_size=12),
    st.integers(1, 5),
    st.sampled_from([SIMILAR_CHOICES, ()]),
    st.sampled_from([UNCALIBRATED, make_calibration(0.2), make_calibration(0.7)]),
    st.randoms(use_true_random=False),
)
async def test_mcts_any_input_repeats_no_prompt_and_respects_wave_limit(labels, k, choices, calibration, rng):
    model = ScriptedModel(lambda *_: rng.choice([*SIMILAR_CHOICES, "no idea", ""]))
    hits = make_neighbours(labels, choices)
    query = make_query(model, choices, calibration)
    selected_hits = await reranker.rerank(query, hits, k)
    prompts = [prompt for prompt, _ in model.calls]
    assert len(set(prompts)) == len(prompts)
    assert query.scorer.rounds <= query.settings.mcts.waves
    assert len({hit.example.id for hit in selected_hits}) == len(selected_hits) <= k
    assert query.prompt(selected_hits) in prompts
