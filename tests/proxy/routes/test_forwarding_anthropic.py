"""Anthropic's Messages API through the proxy, with the official client."""

import json

import anthropic
import pytest

from tests.support import anthropic_api, processes
from tests.support.anthropic_api import create_client, make_request, make_text_block
from tests.support.harness import RED_IDS
from tests.support.sources import FACT, MAP, install_sources, make_constant_source


@pytest.fixture(autouse=True)
def install_mocks(target, monkeypatch):
    install_sources(monkeypatch, facts=make_constant_source(FACT, MAP))
    target.handler = anthropic_api.handle_messages


async def test_messages_image_request_gets_shots_and_evidence(proxy, target):
    request = make_request()
    async with create_client(proxy) as client:
        response = await client.messages.with_raw_response.create(
            **request, extra_headers={"x-treeshot-sources": "examples,facts"}
        )
    [recorded] = target.requests
    *shots, question = recorded.json["messages"]
    assert sorted(response.headers["x-treeshot-examples"].split(",")) == RED_IDS
    assert [message["content"] for message in shots[1::2]] == ["scarlet"] * 3
    assert "> Zorb is the capital" in question["content"][0]["text"]
    assert question["content"][-2:] == request["messages"][0]["content"]
    assert recorded.headers["authorization"] == "Bearer client-key"


async def test_messages_system_blocks_and_output_format_reach_the_question(proxy):
    request = make_request(system=[make_text_block("x" * 100_001)])
    assert "system prompt has more than" in (await proxy.post(request, "/v1/messages")).fallback
    request = make_request(
        output_config={"format": {"type": "json_schema", "schema": {"title": "x" * 100_001}}}
    )
    assert "output schema has more than" in (await proxy.post(request, "/v1/messages")).fallback


async def test_messages_rejected_stream_is_retried_without_shots(proxy, target):
    target.handler = anthropic_api.reject_shots
    async with create_client(proxy) as client, client.messages.stream(**make_request()) as stream:
        assert await stream.get_final_text() == "ok"
        assert "sent the original" in stream.response.headers["x-treeshot-fallback"]
        assert stream.response.headers["x-treeshot-added-tokens"] == "0"
    assert [len(recorded.json["messages"]) for recorded in target.requests] == [7, 1]


async def test_messages_operator_key_replaces_client_key(serve, target):
    proxy = await serve(api_key="treeshot-key", target_api_key="operator-key")
    headers = {"x-treeshot-key": "treeshot-key", "x-api-key": "client-key"}
    await proxy.post(make_request(), "/v1/messages", headers)
    async with create_client(proxy, "treeshot-key") as client:
        await client.messages.create(**make_request())
    await proxy.post(headers={"x-treeshot-key": "treeshot-key"})
    keys = [recorded.headers.getall("x-api-key", []) for recorded in target.requests]
    assert keys == [["operator-key"], ["operator-key"], []]
    assert {recorded.headers["authorization"] for recorded in target.requests} == {"Bearer operator-key"}


async def test_messages_proxy_error_has_anthropic_shape(serve):
    proxy = await serve(api_key="treeshot-key", target=f"http://127.0.0.1:{processes.find_free_port()}/v1")
    for key, fields, status, error_type in (
        ("wrong", {}, 401, "authentication_error"),
        ("treeshot-key", {"messages": []}, 400, "invalid_request_error"),
        ("treeshot-key", {}, 502, "api_error"),
    ):
        async with create_client(proxy, key) as client:
            with pytest.raises(anthropic.APIStatusError) as raised:
                await client.messages.create(**make_request() | fields)
        body = raised.value.body
        assert (raised.value.status_code, body["type"], body["error"]["type"]) == (
            status,
            "error",
            error_type,
        )


async def test_messages_provider_target_is_augmented_streamed_and_retried(serve, target, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_BASE", target.url)
    proxy = await serve(target="anthropic/chosen", target_api_key="provider-key")
    async with create_client(proxy) as client:
        message = await client.messages.create(**make_request(), extra_body={"mock_response": "fake"})
        target.handler = anthropic_api.reject_shots
        async with client.messages.stream(**make_request()) as stream:
            assert (message.content[0].text, await stream.get_final_text()) == ("ok", "ok")
    assert [len(recorded.json["messages"]) for recorded in target.requests] == [7, 7, 1]
    assert {recorded.headers["x-api-key"] for recorded in target.requests} == {"provider-key"}
    assert (await proxy.post(make_request(max_tokens=None), "/v1/messages")).status == 400


async def test_explain_anthropic_version_header_selects_the_format(proxy):
    response = await proxy.post(make_request(), "/treeshot/explain", {"anthropic-version": "2023-06-01"})
    assert response.example_ids == RED_IDS
    assert "image_url" not in json.dumps(response.json["request"])
