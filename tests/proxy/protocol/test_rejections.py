"""Target errors on augmented requests, rights on the target, and the size of response headers."""

import asyncio
import io
import urllib.parse

import pytest

from tests.support import harness
from tests.support.fakes import make_example
from tests.support.harness import RED_IDS, build_bearer_header
from tests.support.target_failures import fail_when, has_several_images

KEYS = [
    {"key": "reader-key", "read": ["default"]},
    {"key": "metrics-key", "metrics": True},
    {"key": "manager-key", "manage_target": True},
]


@pytest.mark.parametrize("status", [402, 403, 404, 500, 502, 503])
async def test_retry_bare_error_on_extra_images_succeeds(proxy, target, status):
    fail_when(target, has_several_images, status)
    responses = [await proxy.post() for _ in range(8)]
    assert [response.status for response in responses] == [200] * 8
    assert responses[-1].example_ids == RED_IDS
    assert len(target.requests) == 12


@pytest.mark.parametrize("status", [402, 503])
async def test_retry_target_down_makes_one_call_per_request_and_recovers(proxy, target, status):
    fail_when(target, lambda body: True, status)
    assert [(await proxy.post()).status for _ in range(10)] == [status] * 10
    assert len(target.requests) == 12
    target.handler = harness.handle_default
    first = await proxy.post()
    assert (first.status, first.example_ids) == (200, [])
    assert first.fallback.startswith("target: ")
    assert (await proxy.post()).example_ids == RED_IDS


@pytest.mark.parametrize(
    ("status", "headers"), [(429, {"Retry-After": "30"}), (429, {}), (503, {"Retry-After": "30"}), (401, {})]
)
async def test_retry_rate_limit_or_bad_credential_is_relayed(proxy, target, status, headers):
    fail_when(target, lambda body: True, status, text="Rate limit reached for images", headers=headers)
    response = await proxy.post()
    assert (response.status, response.headers.get("retry-after")) == (status, headers.get("Retry-After"))
    assert len(target.requests) == 1


async def test_target_routes_operator_credential_requires_manage_target(serve, target):
    proxy = await serve(keys=KEYS, target_api_key="target-key")
    account_routes = [
        ("DELETE", "/v1/files/f1"),
        ("GET", "/v1/chat/completions"),
        ("POST", "/v1/chat/completions/c1"),
        ("GET", "/v1/responses/r1/input_items"),
        ("DELETE", "/v1/models/m"),
    ]
    for method, path in account_routes:
        for key in "metrics-key", "reader-key":
            assert (await proxy.send_request(method, path, headers=build_bearer_header(key))).status == 403
    assert (await proxy.post(headers=build_bearer_header("metrics-key"))).status == 403
    assert not target.requests
    for method, path in account_routes:
        assert (
            await proxy.send_request(method, path, headers=build_bearer_header("manager-key"))
        ).status == 200
    for method, path in ("GET", "/v1/models"), ("POST", "/v1/embeddings"):
        assert (
            await proxy.send_request(method, path, headers=build_bearer_header("reader-key"))
        ).status == 200


async def test_target_routes_client_credential_is_relayed(serve, target):
    proxy = await serve(keys=KEYS)
    headers = {"X-Treeshot-Key": "reader-key", **build_bearer_header("client-credential")}
    assert (await proxy.send_request("DELETE", "/v1/files/f1", headers=headers)).status == 200


async def test_response_headers_long_ids_stay_under_4_kb(serve, database_url):
    ids = [f"{index}{'葉' * 310}" for index in range(3)]
    harness.populate_collection(
        database_url, rows=[make_example(id, (255 - index, 0, 0)) for index, id in enumerate(ids)]
    )
    response = await (await serve(database=database_url)).post()
    assert sum(len(name) + len(value) + 4 for name, value in response.headers.items()) < 4000
    [listed_id] = response.example_ids
    assert urllib.parse.unquote(listed_id) in ids
    assert response.headers["x-treeshot-examples-omitted"] == "2"


async def test_forwarding_target_responds_before_reading_receives_whole_body(serve):
    size = 20 * 2**20
    response_started = asyncio.Event()

    async def handle_connection(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n")
        await response_started.wait()
        await reader.readexactly(size)
        writer.write(b"1\r\nb\r\n0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server, asyncio.timeout(60):
        proxy = await serve(target=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
        url = f"{proxy.url}/v1/audio/transcriptions"
        async with proxy.session.post(url, data=io.BytesIO(bytes(size))) as response:
            response_started.set()
            assert await response.read() == b"ab"
