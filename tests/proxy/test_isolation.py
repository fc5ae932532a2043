"""One client's large or slow request does not delay another's, and in-flight work is bounded."""

import asyncio
import io
import json
import pickle
import random
import threading
from contextlib import asynccontextmanager, contextmanager

import numpy as np
import PIL.Image
import pytest
from aiohttp import web

from tests.support import harness
from tests.support.fakes import ColourEncoder, make_image
from tests.support.harness import (
    QUESTION,
    RED_IDS,
    make_chat_request,
    make_data_url,
    make_image_part,
    make_user_message,
    wait_until,
)
from tests.support.images import create_images
from treeshot.augmentation import augmenter
from treeshot.errors import TreeshotError
from treeshot.isolation import worker_processes
from treeshot.isolation.payload import Payload
from treeshot.isolation.spool import Buffers, Spool
from treeshot.plugins import batching
from treeshot.plugins.batching import EncoderBatcher
from treeshot.plugins.services import Services
from treeshot.proxy.protocol import request_body
from treeshot.proxy.routes import examples as examples_route
from treeshot.types import Problem

MB = 2**20
TEXT = make_chat_request({"role": "user", "content": "Hello"})


@pytest.fixture
def spools(monkeypatch):
    """The spool of each proxy that the test starts."""
    created = []
    monkeypatch.setattr(augmenter, "Spool", lambda *limits: created.append(Spool(*limits)) or created[-1])
    return created


@contextmanager
def block_tiers(*names):
    """Occupy every process of these tiers, as a long job would. Yields their pools."""
    pools = [pool for pool in worker_processes._pools if pool.tier.name in names]
    for pool in pools:
        with pool._lock:
            pool._thread_count += pool.tier.process_count
    try:
        yield pools
    finally:
        for pool in pools:
            for _ in range(pool.tier.process_count):
                threading.Thread(target=pool._drain_queues).start()


def count_queued_jobs(pool):
    return sum(map(len, list(pool._queues.values())))


def pad_image(size):
    return make_data_url(make_image() + bytes(size))


def create_transparent_png(edge):
    buffer = io.BytesIO()
    PIL.Image.new("1", (edge, edge)).save(buffer, "PNG", transparency=0)
    return buffer.getvalue()


@asynccontextmanager
async def start_upload(proxy, declared_size, sent_size):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(proxy.url.rpartition(":")[2]))
    writer.write(b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % declared_size)
    writer.write(bytes(sent_size))
    try:
        yield reader
    finally:
        writer.transport.abort()


async def test_proxy_large_image_and_body_are_queued_ordinary_request_is_answered(proxy):
    large_image = make_chat_request(make_user_message(url=make_data_url(create_transparent_png(10_900))))
    with block_tiers("medium", "large") as [pool, _]:
        pending = [
            asyncio.create_task(proxy.post(body))
            for body in (large_image, make_chat_request(make_user_message(url=pad_image(9 * MB))))
        ]
        await wait_until(lambda: count_queued_jobs(pool) == 2)
        assert (await proxy.post()).example_ids == RED_IDS
        assert not any(task.done() for task in pending)
    assert [len(proxy_response.example_ids) for proxy_response in await asyncio.gather(*pending)] == [3, 3]


async def test_proxy_webp_header_exceeds_small_tier_memory_is_decoded_in_a_higher_tier(proxy):
    buffer = io.BytesIO()
    PIL.Image.new("RGB", (3200, 3000), "red").save(buffer, "WEBP", method=0)
    assert (
        await proxy.post(make_chat_request(make_user_message(url=make_data_url(buffer.getvalue()))))
    ).example_ids == RED_IDS


async def test_proxy_deadline_passes_in_decode_queue_forwards_original(proxy, target):
    body = json.dumps(
        make_chat_request(make_user_message(url=make_data_url(create_transparent_png(5000))))
    ).encode()
    await proxy.post()
    with block_tiers("medium", "large"):
        proxy_response = await proxy.post(body, deadline_ms=1500)
    assert (proxy_response.status, proxy_response.fallback, target.requests[-1].body) == (
        200,
        "image: timed out",
        body,
    )


async def test_proxy_deadline_passes_in_encoder_forwards_original(serve):
    released = threading.Event()

    class BlockedEncoder(ColourEncoder):
        def encode(self, problems):
            if problems[0].question == QUESTION:
                released.wait()
            return super().encode(problems)

    proxy = await serve(encoder=BlockedEncoder(), retrieval_timeout_ms=10**7)
    try:
        proxy_response = await asyncio.wait_for(proxy.post(deadline_ms=2000), 60)
    finally:
        released.set()
    assert (proxy_response.status, proxy_response.fallback) == (200, "retrieve: timed out")


async def test_proxy_input_past_a_limit_is_forwarded_untouched(proxy, target):
    def create_request(*texts):
        content = [
            make_image_part(make_data_url(make_image())),
            *({"type": "text", "text": text} for text in texts),
        ]
        return json.dumps(make_chat_request({"role": "user", "content": content})).encode()

    def list_options(count):
        return "Which? Options: " + ", ".join(map(str, range(count)))

    for at_limit, past_limit, cause in [
        (["a"] * 9_999, ["a"] * 50_000, "10,000 content parts"),
        (["a" * 100_000], ["a" * 100_001], "100,000 characters"),
        ([list_options(1_000)], [list_options(3_000)], "1,000 options"),
    ]:
        assert (await proxy.post(create_request(*at_limit), rerank="mcts")).fallback == ""
        proxy_response = await proxy.post(create_request(*past_limit))
        assert (proxy_response.status, proxy_response.fallback[:6], cause in proxy_response.fallback) == (
            200,
            "parse:",
            True,
        )
        assert target.requests[-1].body == create_request(*past_limit)


@pytest.mark.parametrize("spool_memory_mb", [0, 48])
async def test_proxy_large_body_is_edited_and_keeps_its_other_bytes(serve, target, spool_memory_mb):
    proxy = await serve(spool_memory_mb=spool_memory_mb)
    message = make_user_message(
        text=f"{QUESTION} é", url=make_data_url(make_image() + random.randbytes(2 * MB))
    )
    encoded_message = json.dumps(message, ensure_ascii=False, indent=1).replace("/", r"\/").encode()
    body = b'{"x": NaN, "messages": [%b] , "model": "m@treeshot:shots=1" }' % encoded_message
    assert (await proxy.post(body)).example_ids == RED_IDS[:1]
    assert target.requests[-1].body.startswith(b'{"x": NaN, "messages": [')
    assert target.requests[-1].body.endswith(encoded_message + b'] , "model": "m" }')
    explanation = await proxy.post(body, "/treeshot/explain?images=full")
    assert explanation.json["request"]["messages"] == target.requests[-1].json["messages"]
    assert len((await proxy.post(body, "/treeshot/explain")).body) < MB


async def test_proxy_nonstandard_encoding_model_suffix_is_removed(proxy, target):
    text = json.dumps(TEXT | {"model": "m@treeshot:shots=0", "x": float("-inf"), "y": "\\ud83d NaN"})
    for encoding in "utf-8-sig", "utf-16", "utf-32-be":
        assert (await proxy.post(text.encode(encoding))).status == 200
        assert json.loads(target.requests[-1].body.decode(encoding)) == json.loads(text) | {"model": "m"}


async def test_proxy_utf16_body_is_forwarded_unchanged(proxy, target):
    for request in TEXT, make_chat_request(make_user_message()):
        body = json.dumps(request).encode("utf-16")
        proxy_response = await proxy.post(body)
        assert (proxy_response.status, proxy_response.fallback) == (
            200,
            "parse: the request body is not UTF-8",
        )
        assert target.requests[-1].body == body


async def test_proxy_disk_budget_exhausted_pauses_large_upload_and_not_small_one(serve, target, spools):
    proxy = await serve(spool_memory_mb=0, spool_disk_mb=24)
    large = json.dumps(TEXT | {"padding": "x" * 10 * MB}).encode()
    async with start_upload(proxy, 12 * MB, 9 * MB):
        await wait_until(lambda: spools[0].disk_bytes == 9 * MB)
        paused = asyncio.create_task(proxy.post(large))
        await wait_until(lambda: spools[0].memory_bytes)
        assert (
            await proxy.post(make_chat_request(make_user_message(url=pad_image(MB))))
        ).example_ids == RED_IDS
        assert (paused.done(), spools[0].disk_bytes) == (False, 9 * MB)
        assert spools[0].memory_bytes < MB
    assert ((await paused).status, target.requests[-1].body) == (200, large)
    assert spools[0].disk_bytes == spools[0].memory_bytes == 0


async def test_proxy_stalled_upload_gets_408_and_frees_its_budget(serve, spools, monkeypatch):
    monkeypatch.setattr(request_body, "UPLOAD_IDLE_SECONDS", 0.1)
    proxy = await serve()
    async with start_upload(proxy, 12 * MB, 2 * MB) as reader:
        assert b" 408 " in await reader.readline()
    await wait_until(lambda: spools[0].disk_bytes == spools[0].memory_bytes == 0)


@pytest.mark.parametrize("shots", [0, 3])
async def test_proxy_open_stream_holds_no_budget(serve, target, spools, shots):
    held_bytes = []

    async def start_stream(request, _):
        held_bytes.append(spools[0].memory_bytes + spools[0].disk_bytes)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(harness.encode_sse(harness.make_stream_chunk({"content": "o"})))
        await asyncio.Event().wait()

    proxy = await serve(shots=shots)
    target.handler = start_stream
    body = json.dumps(make_chat_request(make_user_message(url=pad_image(MB)), stream=True)).encode()
    async with proxy.session.post(f"{proxy.url}/v1/chat/completions", data=io.BytesIO(body)) as response:
        await response.content.readany()
        assert (held_bytes, spools[0].memory_bytes, spools[0].disk_bytes) == ([len(body)], 0, 0)


async def test_receive_body_upload_trickles_raises_408(monkeypatch):
    monkeypatch.setattr(request_body, "UPLOAD_IDLE_SECONDS", 0.2)

    async def receive_byte():
        await asyncio.sleep(0.02)
        return {"type": "http.request", "body": b"x", "more_body": True}

    with Buffers(Spool(1, 1)) as buffers, pytest.raises(TreeshotError, match="bytes a second"):
        await asyncio.wait_for(request_body.receive_body(receive_byte, {}, buffers, 1), 30)


async def test_run_job_one_client_floods_queue_other_client_runs_second():
    with block_tiers("large") as [pool]:
        results = []
        for client in "aaaab":
            header = pickle.dumps((eval, (), {}, len(expression := b"__import__('time').monotonic_ns()")))
            with worker_processes.current_client.set(client):
                results.append(pool.submit_job(worker_processes._Job(header, Payload.from_bytes(expression))))
    times = await asyncio.gather(*results)
    assert sorted(times).index(times[-1]) == 1


LARGE_TEXT = {"metadata": {"model": "x@treeshot:y"}} | make_chat_request(
    {"role": "user", "content": "x" * 9 * MB}
)


async def test_proxy_deadline_passes_in_parse_queue_forwards_original_without_suffix(serve, target):
    proxy = await serve(deadline_ms=200)
    with block_tiers("medium"):
        proxy_response = await asyncio.wait_for(proxy.post(LARGE_TEXT | {"model": "m@treeshot:shots=1"}), 20)
    assert (proxy_response.status, proxy_response.fallback) == (200, "parse: timed out")
    assert target.requests[-1].json == LARGE_TEXT | {"model": "m"}


async def test_proxy_worker_exits_while_parsing_forwards_original(proxy, target, monkeypatch):
    execute_job = worker_processes._WorkerProcess.execute_job

    def kill_and_execute(worker, job):
        if job.content.size > MB:
            worker.process.kill()
        return execute_job(worker, job)

    monkeypatch.setattr(worker_processes._WorkerProcess, "execute_job", kill_and_execute)
    body = json.dumps(LARGE_TEXT).encode()
    proxy_response = await proxy.post(body)
    assert (proxy_response.status, "exited" in proxy_response.fallback, target.requests[-1].body == body) == (
        200,
        True,
        True,
    )


async def test_examples_route_decodes_in_worker_and_enforces_limits(serve, database_url, monkeypatch):
    proxy = await serve(database=database_url, api_key="write-key")
    row = {"image": pad_image(MB), "question": QUESTION, "answer": "red"}

    def post_example(body):
        return proxy.post(body, "/treeshot/examples", headers={"x-treeshot-key": "write-key"})

    with block_tiers("small") as [pool]:
        pending = asyncio.create_task(post_example(row | {"image": make_data_url(make_image())}))
        await wait_until(
            lambda: any(b"decode_file" in job.header for jobs in pool._queues.values() for job in jobs)
        )
    assert (await pending).status == 201
    assert (
        "1,000,000 JSON values" in (await post_example(row | {"metadata": {"a": [0] * 10**6}})).error_message
    )
    monkeypatch.setattr(examples_route, "MAX_IMAGE_BYTES", 10)
    assert (await post_example(row)).status == 413


async def test_batcher_many_large_calls_small_call_waits_for_one_image():
    started = threading.Event()
    released = threading.Event()
    batches = []

    class BatchShapeEncoder(ColourEncoder):
        def encode(self, problems):
            batches.append([(problem.question, len(problem.images)) for problem in problems])
            started.set()
            released.wait(60)
            return super().encode(problems)

    batcher = EncoderBatcher(BatchShapeEncoder())
    large = Problem("large", create_images(8))
    tasks = [asyncio.create_task(batcher.encode([large])) for _ in range(3)]
    await asyncio.to_thread(started.wait, 60)
    tasks.append(asyncio.create_task(batcher.encode([Problem("small", create_images(1))])))
    await asyncio.sleep(0)
    released.set()
    [[embedding], *_] = await asyncio.gather(*tasks)
    assert batches[:2] == [[("large", 1)], [("small", 1)]]
    [expected] = ColourEncoder().encode([large])
    assert np.array_equal(embedding.image.tokens, expected.image.tokens)
    assert np.array_equal(embedding.text.pooled, expected.text.pooled)


async def test_proxy_large_body_with_one_image_is_scheduled_as_a_large_call(proxy, monkeypatch):
    classified = []
    is_small_call = batching._is_small_call
    monkeypatch.setattr(
        batching, "_is_small_call", lambda problems: classified.append(is_small_call(problems))
    )
    await proxy.post(make_chat_request(make_user_message(url=pad_image(9 * MB))))
    await proxy.post()
    assert classified == [False, True]


async def test_services_aclose_stops_its_threads():
    services = Services(None, None, ColourEncoder())
    earlier_threads = set(threading.enumerate())
    await services.encode([Problem("question")])
    await services.call(int)
    threads = set(threading.enumerate()) - earlier_threads
    assert {"treeshot-encode_0", "treeshot-query_0"} <= {thread.name for thread in threads}
    await services.aclose()
    await wait_until(lambda: not any(thread.is_alive() for thread in threads))
