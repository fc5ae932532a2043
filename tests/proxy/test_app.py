import asyncio
import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support import harness
from tests.support.blocking_encoder import BlockingEncoder
from tests.support.fakes import ColourEncoder, ScriptedModel, make_example, make_image
from tests.support.harness import QUESTION, RED_IDS, make_chat_request, make_user_message, wait_until
from treeshot.store import examples

TEXT_REQUEST = make_chat_request({"role": "user", "content": "hello"})


def record_encode_calls(proxy):
    """Return a list that gains an item whenever a request starts waiting for the encoder."""
    services = proxy.runtime.services
    calls = []
    encode = services.encode
    services.encode = lambda problems: calls.append(problems) or encode(problems)
    return calls


async def test_startup_in_progress_forwards_text_and_delays_images(serve):
    encoder = BlockingEncoder()
    proxy = await serve(encoder=encoder, wait=False, retrieval_timeout_ms=60_000)
    image_request = asyncio.create_task(proxy.post())
    assert [(await proxy.send_request("GET", path)).status for path in ("/health", "/ready")] == [200, 503]
    assert (await proxy.post(TEXT_REQUEST)).status == 200
    assert not image_request.done()
    encoder.released.set()
    assert ((await image_request).example_ids, await proxy.is_ready()) == (RED_IDS, True)


async def test_admission_overload_skips_augmentation_without_blocking_text(serve):
    encoder = BlockingEncoder()
    encoder.released.set()
    proxy = await serve(encoder=encoder, max_augmenting=2, retrieval_timeout_ms=60_000)
    encoder.released.clear()
    encode_calls = record_encode_calls(proxy)
    blocked_requests = [asyncio.create_task(proxy.post()) for _ in range(2)]
    await wait_until(lambda: len(encode_calls) == 2)
    overload_response = await proxy.post()
    assert (
        overload_response.status,
        overload_response.fallback[:9],
        (await proxy.post(TEXT_REQUEST)).fallback,
    ) == (200, "overload:", "")
    encoder.released.set()
    assert [response.example_ids for response in await asyncio.gather(*blocked_requests)] == [
        RED_IDS,
        RED_IDS,
    ]
    assert (await proxy.post()).example_ids == RED_IDS


async def test_encoder_blocked_leaves_default_executor_available(serve, target, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{target.url}/v1")
    encoder = BlockingEncoder()
    encoder.released.set()
    proxy = await serve(encoder=encoder, target="openai/m", target_api_key="k", retrieval_timeout_ms=60_000)
    encoder.released.clear()
    encode_calls = record_encode_calls(proxy)
    blocked_requests = [asyncio.create_task(proxy.post()) for _ in range(40)]
    await wait_until(lambda: len(encode_calls) == 40)
    for _ in range(5):
        assert (await proxy.post(TEXT_REQUEST)).status == 200
    assert not any(request.done() for request in blocked_requests)
    encoder.released.set()
    await asyncio.gather(*blocked_requests)


async def test_search_disconnect_or_server_deadline_cancels_it(serve, target):
    scorer = ScriptedModel(lambda *_: "scarlet", delay=600)
    proxy = await serve(scorer=scorer, rerank="rcts")
    scorer_tasks = []
    sample = scorer.sample
    scorer.sample = lambda *arguments: scorer_tasks.append(asyncio.current_task()) or sample(*arguments)
    call = asyncio.create_task(proxy.post())
    await wait_until(lambda: scorer.calls)
    state = proxy.runtime.models.get_breaker_states()["scorer"]
    search_tasks = list(scorer_tasks)  # the health probe that follows the cancellation stays blocked
    call.cancel()
    await wait_until(lambda: state.active_searches == 0 and all(task.done() for task in search_tasks))
    assert not target.requests
    short_deadline_proxy = await serve(scorer=scorer, rerank="utility", deadline_ms=2000)
    response = await asyncio.wait_for(short_deadline_proxy.post(deadline_ms=10**9), 60)
    assert (response.example_ids, response.headers["x-treeshot-rerank"]) == (RED_IDS, "off")
    assert "deadline" in response.fallback


async def test_retrieval_encoder_mismatch_reports_fallback(serve):
    response = await (await serve(encoder=ColourEncoder("newer"))).post()
    assert (response.status, response.example_ids) == (200, [])
    assert all(word in response.fallback for word in ("colours", "newer", "kb embed"))


async def test_explain_image_request_returns_exact_prompt_without_calling_target(serve, target):
    proxy = await serve(rerank="rcts")
    truncated = (await proxy.post(path="/treeshot/explain")).json
    full = (await proxy.post(path="/treeshot/explain?images=full")).json
    assert not target.requests
    assert [candidate["id"] for candidate in truncated["candidates"]][:3] == RED_IDS
    assert truncated["rerank"] == "rcts" and truncated["search"] and truncated["scorer"]["requests"]
    assert json.dumps(truncated["request"]).count("characters)") == 4
    await proxy.post()
    assert target.requests[0].json == full["request"]


async def test_metrics_mixed_requests_are_counted_with_bounded_labels(proxy):
    await proxy.post()
    await proxy.post(collection="none")
    await proxy.post(b"{")
    await proxy.send_request("GET", "/v1/files/abc")
    families = text_string_to_metric_families((await proxy.send_request("GET", "/metrics")).body.decode())
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        ("treeshot_requests_total", "chat/completions", "200"): 2,
        ("treeshot_requests_total", "chat/completions", "400"): 1,
        ("treeshot_requests_total", "other", "200"): 1,
        ("treeshot_shots_total",): 3,
        ("treeshot_fallbacks_total", "lookup"): 1,
        ("treeshot_stage_seconds_count", "retrieve"): 1,
        ("treeshot_open_requests",): 0,
        ("treeshot_model_down", "scorer"): 0,
    }
    assert {key: values.get(key) for key in expected} == expected


async def test_examples_added_by_api_or_database_are_selected(serve, database, database_url):
    proxy = await serve(database=database_url, refill_seconds=0.05, api_key="admin-key")
    key = {"Authorization": "Bearer admin-key"}
    examples.upsert_examples(database, "default", [make_example("stored")])

    async def is_example_selected():
        return (await proxy.post(headers=key)).example_ids == ["stored"]

    await wait_until(is_example_selected)
    row = {
        "id": "added",
        "image": harness.make_data_url(make_image("blue")),
        "question": QUESTION,
        "answer": "navy",
    }
    assert (await proxy.post(row, "/treeshot/examples")).status == 401
    assert (await proxy.post(row, "/treeshot/examples", key)).status == 201
    assert (
        await proxy.post(make_chat_request(make_user_message("blue")), headers=key, shots=1)
    ).example_ids == ["added"]
