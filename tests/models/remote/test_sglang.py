"""End to end: the OpenAI client, the proxy, and a real SGLang server as both scorer and target."""

import openai
import pytest

from tests.support import harness
from tests.support.fakes import make_example
from tests.support.questions import ONE_WORD_QUESTION
from treeshot.cli.doctor import diagnostics
from treeshot.models.remote.client import ModelServerClient
from treeshot.models.roles import Models
from treeshot.settings import Settings

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1800)]

SMALL_SEARCH_SETTINGS = {
    "shots": 1,
    "reply_tokens": 6,
    "deadline_ms": 600_000,
    "scorer_probe_ms": 120_000,
    "mcts": {"sure": 2, "waves": 1, "width": 1, "rollouts": 1},
    "rcts": {"rollouts": 1, "self_samples": 1, "mutual_questions": 1, "early_stop": False},
}


@pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])
@pytest.mark.parametrize("rerank", ["off", "mcts", "rcts"])
async def test_proxy_sglang_target_and_scorer_returns_augmented_answer(
    sglang, database_url, monkeypatch, rerank, stream
):
    shades = {"red": "Red", "crimson": "Red", "orangered": "Orange"}
    harness.populate_collection(
        database_url,
        rows=[make_example(shade, shade, answer, ONE_WORD_QUESTION) for shade, answer in shades.items()],
    )
    scorer_requests = []
    post = ModelServerClient.post_json
    monkeypatch.setattr(
        ModelServerClient, "post_json", lambda self, *call: scorer_requests.append(call) or post(self, *call)
    )
    settings = {"database": database_url, "target": sglang, **SMALL_SEARCH_SETTINGS}
    async with (
        harness.run_proxy(models=Models(Settings(**settings)), **harness.RETRIEVAL_ONLY | settings) as proxy,
        openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0) as client,
    ):
        raw = await client.chat.completions.with_raw_response.create(
            model=(await client.models.list()).data[0].id,
            messages=[harness.make_user_message((250, 0, 0), ONE_WORD_QUESTION)],
            max_tokens=4,
            temperature=0,
            stream=stream,
            extra_headers={"X-Treeshot-Rerank": rerank},
        )
        if stream:
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in raw.parse()])
        else:
            text = raw.parse().choices[0].message.content
            assert raw.parse().usage.prompt_tokens > 2 * 64  # the shot's image and the query's
    assert "Red" in text
    assert (raw.headers["x-treeshot-rerank"], raw.headers.get("x-treeshot-fallback")) == (rerank, None)
    assert raw.headers["x-treeshot-examples"] in shades
    assert bool(scorer_requests) == (rerank != "off")


async def test_scorer_checks_sglang_detect_prefix_cache_and_vision(sglang, sglang_native, roles):
    async def get_statuses(url):
        return [check.status async for check in diagnostics.check_scorer("scorer", roles(scorer=url).scorer)]

    assert await get_statuses(sglang) == ["ok", "ok", "ok", "warning"]
    _, vision_status, _, cache_status = await get_statuses(sglang_native)
    assert (vision_status, cache_status) == ("failed", "ok")
