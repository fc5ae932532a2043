"""Partial failures: targets with limits, a database that hangs, and unusual clients."""

import asyncio
import gzip
import json
import re

import psycopg
from aiohttp import web

from tests.support import harness
from tests.support.blocking_encoder import BlockingEncoder
from tests.support.harness import (
    RED_IDS,
    install_rejecting_handler,
    make_chat_request,
    make_user_message,
    wait_until,
)


async def test_learned_limits_single_image_target_gets_text_shots_in_one_call(proxy, target):
    install_rejecting_handler(target, lambda body: b'"one"' in body and body.count(b"data:image") > 1)
    responses = [
        await proxy.post(make_chat_request(make_user_message(text=f"Colour {index}?"), model="one"))
        for index in range(7)
    ]
    assert [(response.status, response.example_ids) for response in responses] == [(200, [])] * 4 + [
        (200, RED_IDS)
    ] * 3
    assert len(target.requests) == 4 * 2 + 3
    assert responses[-1].fallback == "budget: 3 of 3 shots fit, without their images"
    assert (await proxy.post(make_chat_request(model="other"))).fallback == ""


async def test_learned_limits_invalid_or_long_request_does_not_affect_other_users(proxy, target):
    install_rejecting_handler(
        target, lambda body: b"bad" in body[-99:] or (b"long" in body[-99:] and b"scarlet" in body)
    )
    for users in ["bad", "bad", "long"], ["long", "long"]:
        for user in users:
            response = await proxy.post(make_chat_request(user=user))
            assert (response.status, "sent the original" in response.fallback) == (
                400 if user == "bad" else 200,
                True,
            )
        assert (await proxy.post()).fallback == ""


async def test_retry_compressing_target_rejection_is_detected(proxy, target):
    async def handle_request(request, recorded):
        if recorded.body.count(b"data:image") == 1:
            return await harness.handle_default(request, recorded)
        body = b'{"error": "%b"}' % (b"too many images " * 9)
        if "gzip" in recorded.headers.get("accept-encoding", ""):
            return web.Response(status=500, body=gzip.compress(body), headers={"Content-Encoding": "gzip"})
        return web.Response(status=500, body=body)

    target.handler = handle_request
    assert (await proxy.post(headers={"Accept-Encoding": "gzip"})).status == 200


async def test_lookup_database_hangs_later_requests_fail_immediately(serve, database_url):
    harness.populate_collection(database_url)
    proxy = await serve(database=database_url, retrieval_timeout_ms=1500)
    with psycopg.connect(database_url) as connection:
        connection.execute("LOCK treeshot.collections")
        assert (await proxy.post()).fallback == "lookup: timed out"
        for _ in range(3):
            response = await proxy.post()
            assert (response.status, response.fallback) == (200, "lookup: the database is not answering")

    async def has_recovered():
        return (await proxy.post()).example_ids == RED_IDS

    await wait_until(has_recovered)


async def test_startup_hangs_only_first_request_waits(serve):
    encoder = BlockingEncoder()
    proxy = await serve(encoder=encoder, wait=False, startup_wait_ms=2000)
    try:
        first = await proxy.post()
        second = await proxy.post()
    finally:
        encoder.released.set()
    assert first.fallback == second.fallback == "startup: timed out"
    assert float(re.search(r"startup;dur=([\d.]+)", second.headers["server-timing"])[1]) < 2000


async def test_server_http2_upgrade_offer_is_served_over_http1(proxy, target):
    """Java's HttpClient offers an h2c upgrade on every plaintext connection."""
    body = json.dumps(make_chat_request()).encode()
    upgrade_headers = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    request_head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n%bContent-Length: %d\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", int(proxy.url.rpartition(":")[2]))
    writer.write(request_head % (upgrade_headers, len(body)) + body)
    assert b" 200 " in await asyncio.wait_for(reader.readline(), 60)
    writer.close()
    assert target.requests[0].json["messages"][-1] == make_user_message()


async def test_target_key_trailing_newline_is_stripped(serve, target):
    proxy = await serve(target_api_key="target-key\n")
    assert (await proxy.post()).status == 200
    assert target.requests[0].headers["authorization"] == "Bearer target-key"


async def test_preflight_without_key_forwards_only_cors_headers(serve, target):
    proxy = await serve(api_key="admin-key", target=f"{target.url}/v1?key=ours")
    headers = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST", "X-Other": "1"}
    await proxy.send_request("OPTIONS", "/v1/chat/completions", headers=headers, json=make_chat_request())
    [recorded] = target.requests
    assert (recorded.request_line, recorded.body, "x-other" in recorded.headers) == (
        "OPTIONS /v1/chat/completions",
        b"",
        False,
    )
    assert recorded.headers["origin"] == "https://app.example"
