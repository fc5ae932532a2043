"""The main request paths under the shipped settings, with the reranker and the relevance floor enabled."""

import pytest

from tests.support import harness
from tests.support.fakes import make_image
from tests.support.harness import QUESTION, RED_IDS, make_chat_request, make_data_url

RESPONSES_CONTENT = [
    {"type": "input_image", "image_url": make_data_url(make_image("red"))},
    {"type": "input_text", "text": QUESTION},
]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/chat/completions", make_chat_request(), "messages"),
        ("/v1/chat/completions", make_chat_request(stream=True), "messages"),
        ("/v1/responses", {"model": "m", "input": [{"role": "user", "content": RESPONSES_CONTENT}]}, "input"),
    ],
    ids=["chat", "stream", "responses"],
)
async def test_proxy_default_settings_adds_reranked_shots_and_relays_response(
    colours, target, path, body, field
):
    async with harness.run_proxy(database=colours, target=f"{target.url}/v1") as proxy:
        response = await proxy.post(body, path)
    assert (response.status, response.example_ids, response.fallback) == (200, RED_IDS, "")
    assert response.headers["x-treeshot-rerank"] == "mcts"
    [forwarded_request] = target.requests
    assert [turn["role"] for turn in forwarded_request.json[field]] == ["user", "assistant"] * 3 + ["user"]
    if body.get("stream"):
        assert response.body == harness.STREAM
    else:
        assert response.json == (harness.RESPONSE if field == "input" else harness.COMPLETION)
