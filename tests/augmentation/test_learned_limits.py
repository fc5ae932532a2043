import aiohttp
import pytest

from tests.support import harness
from tests.support.harness import RED_IDS, build_bearer_header, make_chat_request, make_user_message
from tests.support.target_failures import fail_when, has_several_images
from treeshot.augmentation import learned_limits

KEYS = [{"key": "reader-key", "read": ["default"]}, {"key": "other-key", "read": ["default"]}]


@pytest.mark.parametrize(
    "large_request",
    [
        make_chat_request({"role": "system", "content": "LARGE " * 5000}, make_user_message()),
        make_chat_request(max_tokens=9000, stop="LARGE"),
    ],
)
async def test_learned_limits_large_requests_do_not_affect_small_ones(proxy, target, large_request):
    fail_when(target, lambda body: b"LARGE" in body and has_several_images(body), 400)
    for _ in range(6):
        assert (await proxy.post(large_request)).status == 200
    response = await proxy.post()
    assert (response.example_ids, response.fallback) == (RED_IDS, "")


@pytest.mark.parametrize(("predicate", "status"), [(has_several_images, 400), (lambda body: True, 500)])
async def test_learned_limits_one_key_does_not_affect_another(serve, target, predicate, status):
    proxy = await serve(keys=KEYS)
    fail_when(target, predicate, status)
    for _ in range(6):
        await proxy.post(headers=build_bearer_header("reader-key"))
    target.handler = harness.handle_default
    response = await proxy.post(headers=build_bearer_header("other-key"))
    assert (response.example_ids, response.fallback) == (RED_IDS, "")


@pytest.mark.parametrize(("predicate", "status"), [(has_several_images, 400), (lambda body: True, 500)])
async def test_learned_limits_one_address_does_not_affect_another(proxy, target, predicate, status):
    fail_when(target, predicate, status)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=("127.0.0.2", 0))) as session:
        for _ in range(6):
            await harness.ProxyClient(proxy.url, session).post()
    target.handler = harness.handle_default
    response = await proxy.post()
    assert (response.example_ids, response.fallback) == (RED_IDS, "")


@pytest.mark.parametrize(("predicate", "status"), [(has_several_images, 400), (lambda body: True, 500)])
async def test_learned_limits_probe_accepted_clears_them(proxy, target, monkeypatch, predicate, status):
    fail_when(target, predicate, status)
    for _ in range(6):
        await proxy.post()
    target.handler = harness.handle_default
    for interval in 0, 3600:
        monkeypatch.setattr(learned_limits, "PROBE_INTERVAL_SECONDS", interval)
        response = await proxy.post()
        assert (response.example_ids, response.fallback) == (RED_IDS, "")


async def test_learned_limits_probe_rejected_sends_the_reduced_prompt(proxy, target, monkeypatch):
    fail_when(target, has_several_images, 400)
    for _ in range(6):
        await proxy.post()
    target.requests.clear()
    monkeypatch.setattr(learned_limits, "PROBE_INTERVAL_SECONDS", 0)
    response = await proxy.post()
    assert (response.example_ids, response.fallback) == (
        RED_IDS,
        "budget: 3 of 3 shots fit, without their images",
    )
    assert [request.body.count(b"data:image") for request in target.requests] == [4, 1]
