"""Generating and verifying rationales with scripted models."""

import math

import pytest

from tests.support.fakes import ScriptedModel, make_example
from tests.support.rationales import INFORMATIVE, IRRELEVANT, is_generation_prompt, make_scorer
from treeshot.kb_builder.rationales.generation import RationaleGenerator
from treeshot.models.contract import Sample, Token
from treeshot.settings.reasoning import ReasoningSettings

SETTINGS = ReasoningSettings()
PET = make_example("pet", answer="dog", question="Which pet?", choices=["cat", "dog"])


async def generate_rationale(scorer):
    return await RationaleGenerator(scorer, PET, SETTINGS).generate_verified()


async def test_generate_verified_several_candidates_stops_at_first_verified():
    scorer = make_scorer(IRRELEVANT, f"{INFORMATIVE} The answer is dog.", "never asked for")
    result = await generate_rationale(scorer)
    assert (result.text, result.score) == (INFORMATIVE, 1.0)
    assert sum(is_generation_prompt(prompt) for prompt, _ in scorer.calls) == 2


@pytest.mark.parametrize(
    "rationale",
    [
        "The answer is dog.",
        "Looking at the image, we can clearly see that this pet is a dog.",
        "It has floppy ears and a long muzzle, which is option B.",
        "It has floppy ears and a long muzzle. So it is not a dog.",
        "It has floppy ears and a long muzzle. So it is a cat.",
    ],
)
async def test_generate_verified_uninformative_rationale_fails_without_verification_call(rationale):
    scorer = make_scorer(rationale, is_correct=lambda prompt: True)
    assert await generate_rationale(scorer) is None
    assert all(is_generation_prompt(prompt) for prompt, _ in scorer.calls)


async def test_generate_verified_irrelevant_rationale_naming_answer_fails():
    scorer = make_scorer(IRRELEVANT)
    assert await generate_rationale(scorer) is None
    assert sum(sampling.n for prompt, sampling in scorer.calls if not is_generation_prompt(prompt)) == 1


async def test_generate_verified_model_correct_without_rationale_verifies_without_images():
    result = await generate_rationale(
        make_scorer(IRRELEVANT, INFORMATIVE, is_correct=lambda prompt: bool(prompt[0].images))
    )
    assert result.text == INFORMATIVE


@pytest.mark.parametrize(("correct_count", "score"), [(6, None), (7, 0.7), (9, 0.9)])
async def test_verify_rationale_sampled_answers_score_is_correct_fraction(correct_count, score):
    replies = iter(["dog"] + ["cat"] * (10 - correct_count) + ["dog"] * correct_count)
    scorer = ScriptedModel(lambda prompt, _: next(replies) if "Reasoning:" in prompt[0].text else "cat")
    assert await RationaleGenerator(scorer, PET, SETTINGS).verify_rationale(INFORMATIVE) == score


@pytest.mark.parametrize(("probability", "score", "sample_count"), [(0.75, 0.85, 1), (0.5, 1.0, 11)])
async def test_verify_rationale_confident_greedy_answer_skips_sampling(probability, score, sample_count):
    top_logprobs = {"Dog": math.log(0.1), "cat": math.log(0.1)}
    greedy_sample = Sample("dog.", (Token("dog", math.log(probability), top_logprobs), Token(".", -2, {})))
    scorer = ScriptedModel(lambda prompt, _: greedy_sample if "Reasoning:" in prompt[0].text else "cat")
    assert await RationaleGenerator(scorer, PET, SETTINGS).verify_rationale(INFORMATIVE) == score
    assert (
        sum(sampling.n for prompt, sampling in scorer.calls if "Reasoning:" in prompt[0].text) == sample_count
    )


async def test_generate_verified_truncated_rationale_drops_last_sentence():
    assert (
        await generate_rationale(make_scorer(Sample(f"{INFORMATIVE} {INFORMATIVE} And the", truncated=True)))
    ).text == INFORMATIVE
