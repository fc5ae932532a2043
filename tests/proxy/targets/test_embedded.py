"""The embedded model as the target."""

import pytest

from tests.support import harness
from tests.support.fakes import ScriptedModel
from tests.support.harness import make_chat_request, make_user_message
from tests.support.openai_client import create_client
from treeshot.models.contract import ModelError, Token, Usage
from treeshot.models.embedded.stream_chunks import StreamChunk
from treeshot.models.roles import Models
from treeshot.settings import Settings


class FixedOutputModel:
    """A fake embedded model that accepts at most four images and always generates the same text."""

    name = "fixed-output"

    def __init__(self):
        self.prompts = []
        self.schemas = []

    async def stream(self, prompt, sampling):
        self.prompts.append(prompt)
        self.schemas.append(sampling.json_schema)
        if sum(len(turn.images) for turn in prompt) > 4:
            raise ModelError("the prompt is too long")
        for token_count, text in enumerate(["It", " is", " re", "d.", " E", "ND", " more"], 1):
            for index in range(sampling.n):
                token = Token(text, -0.5, {text: -0.5, "x": -2.0}) if sampling.top_logprobs else None
                yield StreamChunk(
                    index, text, token, "length" if token_count == 7 else None, Usage(1, 10, token_count)
                )

    async def aclose(self):
        pass


@pytest.fixture
async def embedded(serve):
    scripted_model = ScriptedModel(lambda *_: "scarlet")
    models = Models(Settings(), scorer=scripted_model, target=scripted_model)
    models.embedded = FixedOutputModel()
    return await serve(target=None, models=models)


async def test_embedded_target_chat_request_returns_completion_or_stream(embedded):
    async with create_client(embedded) as client:
        completion = await client.chat.completions.create(
            **make_chat_request(n=2, logprobs=True, top_logprobs=2)
        )
        assert [(choice.message.content, choice.finish_reason) for choice in completion.choices] == [
            ("It is red. END more", "length")
        ] * 2
        assert [top.token for top in completion.choices[1].logprobs.content[0].top_logprobs] == ["It", "x"]
        assert (completion.usage.total_tokens, len(embedded.runtime.models.embedded.prompts[0])) == (17, 7)
        request = make_chat_request(stream=True, stop=["rex", "END"], stream_options={"include_usage": True})
        *chunks, last_chunk = [chunk async for chunk in await client.chat.completions.create(**request)]
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "It is red. "
        assert (
            chunks[-1].choices[0].finish_reason,
            last_chunk.choices,
            last_chunk.usage.completion_tokens,
        ) == (
            "stop",
            [],
            6,
        )
        assert (await client.models.retrieve("fixed-output")).id == "fixed-output"


async def test_embedded_target_response_format_sets_json_schema(embedded):
    for response_format in (
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"required": ["a"]}}},
    ):
        await embedded.post(make_chat_request(response_format=response_format), shots=0)
    assert embedded.runtime.models.embedded.schemas == [None, '{"type": "object"}', '{"required": ["a"]}']


async def test_embedded_target_unsupported_request_returns_400_with_cause(embedded):
    cases = {
        "tools": make_chat_request(tools=[{"type": "function"}]),
        "response_format": make_chat_request(response_format={"type": "xml"}),
        "max_tokens": make_chat_request(max_tokens=0),
        "not an image": make_chat_request(make_user_message(url=harness.make_data_url(b"no"))),
        "only text and image": make_chat_request({"role": "user", "content": [{"type": "input_audio"}]}),
    }
    for cause, request in cases.items():
        proxy_response = await embedded.post(request)
        assert (proxy_response.status, cause in proxy_response.error_message) == (400, True)
    proxy_response = await embedded.post(shots=5)
    assert (
        proxy_response.status,
        proxy_response.example_ids,
        "sent the original" in proxy_response.fallback,
    ) == (200, [], True)
