"""The official OpenAI clients, with only their base URL changed."""

import asyncio
import json
import shutil
from pathlib import Path

import openai
import pytest

from tests.support.fakes import make_image
from tests.support.harness import QUESTION, RED_IDS, make_chat_request, make_data_url

NODE_DIRECTORY = Path(__file__).with_name("node")


async def test_proxy_openai_python_client_receives_augmented_responses(proxy):
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="client-key", max_retries=0) as client:
        raw_response = await client.chat.completions.with_raw_response.create(**make_chat_request())
        assert (
            raw_response.parse().choices[0].message.content,
            raw_response.headers["x-treeshot-examples"],
        ) == (
            "ok",
            ",".join(RED_IDS),
        )
        *chunks, last_chunk = [
            chunk async for chunk in await client.chat.completions.create(**make_chat_request(stream=True))
        ]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ok"
        assert (last_chunk.choices, last_chunk.usage.total_tokens) == ([], 6)
        content = [
            {"type": "input_image", "image_url": make_data_url(make_image())},
            {"type": "input_text", "text": QUESTION},
        ]
        response = await client.responses.create(model="m", input=[{"role": "user", "content": content}])
        assert response.output_text == "ok"
        assert [model.id async for model in client.models.list()] == ["m"]
        with pytest.raises(openai.BadRequestError, match="unknown reranker"):
            await client.chat.completions.create(
                **make_chat_request(), extra_headers={"X-Treeshot-Rerank": "best"}
            )


@pytest.mark.skipif(
    not (shutil.which("node") and (NODE_DIRECTORY / "node_modules").exists()),
    reason="run: npm install --no-package-lock --prefix tests/proxy/node",
)
async def test_proxy_openai_node_client_receives_augmented_responses(proxy, target):
    node = await asyncio.create_subprocess_exec(
        "node",
        NODE_DIRECTORY / "client.js",
        f"{proxy.url}/v1",
        make_data_url(make_image()),
        stdout=asyncio.subprocess.PIPE,
    )
    assert json.loads((await node.communicate())[0]) == {
        "content": "ok",
        "examples": ",".join(RED_IDS),
        "streamed": ["ok", 6],
        "response": "ok",
        "models": ["m"],
        "error": [400, "invalid_request_error"],
    }
    assert [request.body.count(b"data:image") for request in target.requests] == [4, 4, 4, 0]
