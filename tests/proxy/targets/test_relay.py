import asyncio
import gzip
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.harness import (
    STREAM,
    encode_sse,
    make_chat_request,
    make_stream_chunk,
    make_user_message,
    wait_until,
)

TEXT_REQUEST = make_chat_request({"role": "user", "content": "hello"})


async def test_relay_text_or_zero_shot_request_is_forwarded_byte_for_byte(proxy, target):
    text_body = b'{ "model":"m",\n "messages":[{"role":"user","content":"an image \\u00e9"}], "n":1.50 }'
    image_body = json.dumps(make_chat_request(), indent=3).encode()
    proxy_responses = [await proxy.post(text_body), await proxy.post(image_body, shots=0)]
    assert [record.body for record in target.requests] == [text_body, image_body]
    for proxy_response in proxy_responses:
        assert (
            proxy_response.headers["x-treeshot-rerank"],
            proxy_response.example_ids,
            proxy_response.fallback,
        ) == ("off", [], "")
        assert proxy_response.headers["server-timing"].count("target;dur=") == 1


async def test_relay_end_to_end_headers_are_forwarded_and_none_added(proxy, target):
    body = gzip.compress(b'{"unknown": 1}')

    async def handle_request(request, record):
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip")]
        return web.Response(status=201, body=body, headers=[*headers, ("X-Treeshot-Examples", "forged")])

    target.handler = handle_request
    request_headers = {
        "Authorization": "Bearer client-key",
        "OpenAI-Beta": "x",
        "Connection": "keep-alive, x-hop",
        "X-Hop": "1",
    }
    for _ in range(2):
        proxy_response = await proxy.post(
            TEXT_REQUEST, "/v1/chat/completions?api-version=1%2F2", request_headers, shots=2
        )
    record = target.requests[1]
    assert record.request_line == "POST /v1/chat/completions?api-version=1%2F2"
    names = "host authorization openai-beta content-type content-length accept user-agent"
    assert {name.lower() for name in record.headers} == set(names.split())
    assert record.headers["authorization"] == "Bearer client-key"
    assert (proxy_response.status, proxy_response.body, proxy_response.example_ids) == (201, body, [])
    assert proxy_response.headers.getall("set-cookie") == ["a=1", "b=2"]
    assert len(proxy_response.headers.getall("date")) == len(proxy_response.headers.getall("server")) == 1


async def test_relay_error_or_redirect_is_returned_unchanged_without_retry(proxy, target):
    for status in 307, 401, 404, 429, 500, 503:

        async def handle_request(request, record, status=status):
            return web.Response(
                status=status, body=b"<no>", headers={"Retry-After": "7", "Location": "/v1/x"}
            )

        target.handler = handle_request
        target.requests = []
        for request in TEXT_REQUEST, make_chat_request():
            proxy_response = await proxy.post(request)
            assert (proxy_response.status, proxy_response.body, proxy_response.headers["retry-after"]) == (
                status,
                b"<no>",
                "7",
            )
        assert len(target.requests) == 2


@pytest.mark.parametrize("request_body", [TEXT_REQUEST, make_chat_request()], ids=["text", "image"])
async def test_relay_streamed_chunks_are_not_buffered(proxy, target, request_body):
    calls = [
        {"index": index, "id": f"call_{index}", "function": {"name": "f", "arguments": "{}"}}
        for index in (0, 1)
    ]
    chunks = [
        *(encode_sse(make_stream_chunk({"tool_calls": [call]})) for call in calls),
        b": ping\r\n\r\n",
        b"data: \xe2\x82",
        STREAM,
    ]
    chunk_received = asyncio.Semaphore(0)

    async def handle_request(request, record):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for data in chunks:
            await response.write(data)
            await chunk_received.acquire()
        return response

    target.handler = handle_request
    async with (
        asyncio.timeout(60),
        proxy.session.post(f"{proxy.url}/v1/chat/completions", json=request_body) as proxy_response,
    ):
        for data in chunks:
            assert await proxy_response.content.readexactly(len(data)) == data
            chunk_received.release()
        assert await proxy_response.read() == b""


async def test_relay_truncated_response_fails_at_client(proxy, target):
    async def handle_request(request, record):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        request.transport.close()
        return response

    target.handler = handle_request
    with pytest.raises(aiohttp.ClientPayloadError):
        await proxy.post(TEXT_REQUEST)
    assert len(target.requests) == 1


async def test_relay_dropped_connection_gives_502_and_retries_only_an_augmented_request(proxy, target):
    async def handle_request(request, record):
        request.transport.close()
        return web.Response()

    target.handler = handle_request
    proxy_responses = [await proxy.post(TEXT_REQUEST), await proxy.post()]
    assert [
        (proxy_response.status, proxy_response.json["error"]["type"]) for proxy_response in proxy_responses
    ] == [(502, "server_error")] * 2
    assert [record.body.count(b"data:image") for record in target.requests] == [0, 4, 1]


async def test_relay_path_outside_v1_is_not_forwarded(proxy, target):
    forwarded_requests = [
        ("GET", "/v1/models"),
        ("GET", "/v1/models/org%2Fm.v2"),
        ("DELETE", "/v1/files/f"),
        ("HEAD", "/v1/x"),
    ]
    for method, path in forwarded_requests:
        assert (await proxy.send_request(method, path)).status == 200
    await proxy.post(b"\xff\x00 not JSON", "/v1/audio/transcriptions")
    assert [record.request_line for record in target.requests[:-1]] == [
        " ".join(request) for request in forwarded_requests
    ]
    assert target.requests[-1].body == b"\xff\x00 not JSON"

    target.requests.clear()
    unrouted_paths = (
        "/ /flush_cache /v1 /v1x/y /v2/models //v1/models /%76%31/models /v1%2f..%2fx /health/../x"
    )
    for path in unrouted_paths.split():
        proxy_response = await proxy.send_request("GET", path)
        assert (proxy_response.status, bool(proxy_response.error_message)) == (404, True), path
    assert "under /v1" in (await proxy.post(path="/chat/completions")).error_message
    traversal_paths = (
        r"../x a/../../x %2e%2e/x .%2E/x ..%2fx %252e%252e/x %25252525252e./x ..;/x ..%5cx ..\x .. ..%3fx"
    )
    for path in traversal_paths.split():
        assert (await proxy.send_request("GET", f"/v1/{path}")).status == 400, path
    assert not target.requests


async def test_relay_target_prefix_and_key_replace_those_of_client(serve, target):
    for url_suffix, expected_line in (
        ("", "/v1/models?a=1"),
        ("/v1beta/openai/?v=2", "/v1beta/openai/models?v=2&a=1"),
    ):
        proxy = await serve(target=target.url + url_suffix, target_api_key="target-key")
        await proxy.send_request("GET", "/v1/models?a=1", headers={"Authorization": "Bearer client-key"})
        assert target.requests[-1].request_line == f"GET {expected_line}"
        assert target.requests[-1].headers.getall("authorization") == ["Bearer target-key"]


async def test_proxy_malformed_request_returns_400_with_cause(proxy, target):
    cases = [
        (b"", {}, "truncated"),
        (b'{"messages": [{}] oops', {}, "malformed"),
        (b"[]", {}, "Expected `object`"),
        (b'{"model": "m"}', {}, "messages"),
        (b'{"messages": []}', {}, "empty"),
        (b'{"messages": "hi"}', {}, "$.messages"),
        (b'{"messages": [3]}', {}, "$.messages[0]"),
        (b'{"messages": [{}], "x": ' + b"[" * 100_000, {}, "malformed"),
        (make_chat_request(), {"rerank": "best"}, "mcts"),
        (make_chat_request(), {"sources": "examples,x"}, "unknown source 'x'"),
        (make_chat_request(), {"shots": "-1"}, "whole number"),
        (make_chat_request(), {"shots": "99"}, "between 0 and max_shots (8), got 99"),
        (make_chat_request(), {"deadline_ms": "soon"}, "deadline-ms"),
        (make_chat_request(), {"shot_format": "x"}, "reasoned"),
        (make_chat_request(model="m@treeshot:colour=red"), {}, "colour=red"),
    ]
    for body, options, cause in cases:
        proxy_response = await proxy.post(body, **options)
        assert (proxy_response.status, proxy_response.json["error"]["type"]) == (400, "invalid_request_error")
        assert cause in proxy_response.error_message
    assert not target.requests


async def test_proxy_nonstandard_request_is_forwarded(proxy, target):
    standard_body = json.dumps(make_chat_request(make_user_message(text="Half an emoji: HALF"))).encode()
    for body in (
        b"\xef\xbb\xbf" + standard_body,
        standard_body.replace(b"HALF", rb"\ud83d"),
        standard_body[:-1] + b', "x": NaN}',
    ):
        assert (await proxy.post(body)).status == 200
        assert (await proxy.post(body, shots=0)).status == 200
        assert target.requests[-1].body == body
    for message in (
        {"role": "robot", "content": 7},
        {"content": [None, {"type": "image_url", "image_url": 3}]},
    ):
        assert (await proxy.post(make_chat_request(message, message | {"role": "user"}))).status == 200
    latin1_body = standard_body.replace(b"HALF", b"\xe9")
    assert ((await proxy.post(latin1_body)).fallback[:6], target.requests[-1].body) == ("parse:", latin1_body)
    proxy_response = await proxy.post(gzip.compress(standard_body), headers={"Content-Encoding": "gzip"})
    assert "compressed" in proxy_response.fallback
    assert gzip.decompress(target.requests[-1].body) == standard_body


async def test_proxy_oversized_body_returns_413_before_upload_completes(serve, target):
    proxy = await serve(max_body_mb=0.01)
    for path in "/v1/chat/completions", "/v1/files", "/treeshot/explain":
        for framing in (
            b"Content-Length: 999999999\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\nffff\r\n" + b"x" * 20_000,
        ):
            reader, writer = await asyncio.open_connection("127.0.0.1", int(proxy.url.rpartition(":")[2]))
            writer.write(b"POST %b HTTP/1.1\r\nHost: localhost\r\n%b" % (path.encode(), framing))
            assert b" 413 " in await asyncio.wait_for(reader.readline(), 60)
            writer.close()
    assert "0.01 MB" in (await proxy.post(b" " * 20_000)).error_message
    assert not target.requests


@pytest.mark.parametrize("streaming", [False, True])
async def test_relay_client_disconnect_cancels_upstream_request(proxy, target, streaming):
    handler_cancelled = asyncio.Event()

    async def handle_request(request, record):
        if streaming:
            await web.StreamResponse().prepare(request)
        try:
            await asyncio.Future()
        finally:
            handler_cancelled.set()

    target.handler = handle_request
    call = asyncio.create_task(proxy.post(TEXT_REQUEST))
    await wait_until(lambda: target.requests)
    call.cancel()
    await asyncio.wait_for(handler_cancelled.wait(), 60)
