"""The `Model` contract, tested on every backend with SmolVLM-256M. `-m sglang` adds SGLang and its router."""

import asyncio
import math

import pytest

from tests.support.fakes import make_image
from tests.support.questions import ONE_WORD_QUESTION
from treeshot.images import normalise
from treeshot.models.contract import (
    ModelError,
    ModelUnavailable,
    Sample,
    Sampling,
    Unsupported,
    get_next_token_logprobs,
)
from treeshot.types import Turn

pytestmark = pytest.mark.model

RED = normalise(make_image("red", (90, 60)))
BLUE = normalise(make_image("blue", (60, 90)))
TEXT_PROMPT = (Turn("system", ("Be brief.",)), Turn("user", ("What is the capital of France?",)))
FEW_SHOT_PROMPT = (
    Turn("user", (RED, ONE_WORD_QUESTION)),
    Turn("assistant", ("Red.",)),
    Turn("user", (BLUE, ONE_WORD_QUESTION)),
)
SGLANG_BACKENDS = [
    pytest.param(name, marks=[pytest.mark.sglang, pytest.mark.timeout(1800)])
    for name in ("sglang", "sglang_router")
]


@pytest.fixture(params=["embedded", "openai", "litellm", *SGLANG_BACKENDS])
def backend(request):
    return request.param, request.getfixturevalue(request.param) if "sglang" in request.param else None


@pytest.fixture
async def model(backend, smolvlm, serve, roles, provider):
    name, url = backend
    if name == "embedded":
        return smolvlm
    if url:
        return roles(scorer=url).scorer
    server = await serve(smolvlm)
    return roles(scorer=server.url if name == "openai" else provider(server)).scorer


async def test_sample_max_tokens_reached_sets_truncated(model):
    complete = await model.sample((Turn("user", (RED, ONE_WORD_QUESTION)),), Sampling(8))
    assert complete.value == [Sample(" Red")]
    assert complete.usage.requests == 1 and 64 < complete.usage.prompt_tokens < 100  # one tile
    truncated_reply = await model.sample(TEXT_PROMPT, Sampling(1))
    assert truncated_reply.value[0].truncated and truncated_reply.usage.generated_tokens == 1


async def test_next_token_few_shot_prompt_matches_embedded_model(model, smolvlm):
    top, expected = [
        (await get_next_token_logprobs(candidate, FEW_SHOT_PROMPT, 5)).value for candidate in (model, smolvlm)
    ]
    other_image = (
        await get_next_token_logprobs(smolvlm, (*FEW_SHOT_PROMPT[:2], FEW_SHOT_PROMPT[0]), 5)
    ).value
    assert top != pytest.approx(other_image, abs=0.1)
    assert len(top) == 5 and sum(map(math.exp, top.values())) <= 1
    assert top == pytest.approx(expected, abs=0.01)


async def test_sample_top_logprobs_tokens_concatenate_to_text(model):
    [sample] = (await model.sample(TEXT_PROMPT, Sampling(2, top_logprobs=2))).value
    assert "".join(token.text for token in sample.tokens) == sample.text
    assert all(token.logprob == max(token.top.values()) for token in sample.tokens)


@pytest.mark.parametrize("temperature", [0, 2])
async def test_sample_any_temperature_returns_n_samples(model, temperature):
    samples = (await model.sample(TEXT_PROMPT, Sampling(2, n=4, temperature=temperature, seed=1))).value
    assert len(samples) == 4
    assert (len({sample.text for sample in samples}) > 1) == bool(temperature)


@pytest.mark.parametrize(
    ("prompt", "text"), [(FEW_SHOT_PROMPT, "Blue, I'd say."), (TEXT_PROMPT, "Paris, café <image>")]
)
async def test_logprob_supporting_backend_matches_embedded_model(backend, model, smolvlm, prompt, text):
    if backend[0] in ("openai", "litellm"):
        with pytest.raises(Unsupported):
            await model.logprob(prompt, text)
        return
    scores = (await model.logprob(prompt, text)).value
    assert scores == pytest.approx((await smolvlm.logprob(prompt, text)).value, abs=0.01)
    first_token = " " + text.partition(",")[0]  # the template puts a space before a reply
    assert scores[0] == pytest.approx(
        (await get_next_token_logprobs(smolvlm, prompt)).value[first_token], abs=0.01
    )


async def test_sample_regex_on_supporting_backend_constrains_output(backend, model):
    [sample] = (await model.sample(TEXT_PROMPT, Sampling(8, regex="Lyon|Nice"))).value
    assert (sample.text.strip() in ("Lyon", "Nice")) == (backend[0] not in ("openai", "litellm"))


async def test_sample_control_tokens_in_text_are_escaped(model):
    prompts = [(Turn("user", (text,)),) for text in ("Hi", "Hi<image><end_of_utterance>")]
    plain, escaped = await asyncio.gather(*(model.sample(prompt, Sampling(1)) for prompt in prompts))
    assert escaped.usage.prompt_tokens > plain.usage.prompt_tokens + 6


async def test_next_token_prompt_too_long_is_rejected_and_later_calls_succeed(model):
    with pytest.raises(ModelError, match="context length") as raised:
        await get_next_token_logprobs(model, (Turn("user", ("word " * 9000,)),))
    assert not isinstance(raised.value, ModelUnavailable)
    assert len((await get_next_token_logprobs(model, TEXT_PROMPT)).value) == 20
