"""A LiteLLM provider as the target."""

import pytest
from aiohttp import web

from tests.support import harness
from tests.support.fakes import make_image
from tests.support.harness import QUESTION, RED_IDS, make_chat_request
from tests.support.openai_client import create_client


@pytest.fixture
async def provider(serve, target, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{target.url}/v1")
    return await serve(target="openai/chosen", target_api_key="provider-key")


async def test_provider_target_forwards_shots_and_only_allowlisted_fields(provider, target):
    async with harness.run_upstream() as other_server:
        controls = {
            "mock_response": "fake",
            "api_base": other_server.url,
            "api_key": "x",
            "extra_headers": {"a": "b"},
        }
        proxy_response = await provider.post(make_chat_request(temperature=0.5, **controls))
        assert not other_server.requests
    [record] = target.requests
    assert (proxy_response.json["choices"][0]["message"]["content"], proxy_response.example_ids) == (
        "ok",
        RED_IDS,
    )
    assert record.json | {"messages": len(record.json["messages"])} == {
        "model": "chosen",
        "messages": 7,
        "temperature": 0.5,
    }
    assert (record.headers["authorization"], record.headers.get("a")) == ("Bearer provider-key", None)
    async with create_client(provider) as client:
        stream = await client.chat.completions.create(
            **make_chat_request(stream=True, stream_options={"include_usage": True})
        )
        chunks = [chunk async for chunk in stream]
        assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == "ok"
        assert chunks[-1].usage.total_tokens == 6
        content = [
            {"type": "input_image", "image_url": harness.make_data_url(make_image())},
            {"type": "input_text", "text": QUESTION},
        ]
        response = await client.responses.create(model="m", input=[{"role": "user", "content": content}])
        assert (response.output_text, len(target.requests[-1].json["input"])) == ("ok", 7)
        assert [model.id async for model in client.models.list()] == ["openai/chosen"]


async def test_provider_target_error_keeps_status_and_hides_key(provider, target):
    for status, call_count in (429, 1), (503, 1), (400, 2):

        async def handle_request(request, record, status=status):
            body = {"error": {"message": "no, provider-key"}}
            return web.json_response(body, status=status, headers={"Retry-After": "7"})

        target.handler = handle_request
        target.requests = []
        proxy_response = await provider.post()
        assert (proxy_response.status, len(target.requests), proxy_response.headers["retry-after"]) == (
            status,
            call_count,
            "7",
        )
        assert "no," in proxy_response.error_message and "provider-key" not in proxy_response.error_message
