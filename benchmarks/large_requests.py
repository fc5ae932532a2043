"""The clients that send the largest requests in `benchmarks.load`, and a target that accepts them.

Each runs in its own process, so that its work does not count towards the ordinary requests' latency.
"""

import asyncio
import base64
import io
import json
import os
import random
import struct
import sys
import zlib
from collections import Counter, defaultdict
from contextlib import suppress

import aiohttp
import PIL.Image
import uvloop
from aiohttp import web

from tests.support import mock_model

EDGE_PIXELS = 10_900
PAUSE_SECONDS = 2
"""The delay between a response and the next request of the same client."""
_NONCE = "@" * 16
"""Replaced in each request with random base64, so that every cache misses."""


def create_photo(size):
    coarse = PIL.Image.frombytes("RGB", (160, 120), random.randbytes(160 * 120 * 3))
    buffer = io.BytesIO()
    coarse.resize(size).save(buffer, "JPEG")
    return buffer.getvalue()


def create_transparent_png(is_rgba):
    """Return a PNG of `EDGE_PIXELS`² pixels, written by row because Pillow would hold the entire image in memory."""

    def encode_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    compressor = zlib.compressobj(1 if is_rgba else 9)
    scanline = bytes(1 + (4 * EDGE_PIXELS if is_rgba else (EDGE_PIXELS + 7) // 8))
    pixels = b"".join(compressor.compress(scanline) for _ in range(EDGE_PIXELS)) + compressor.flush()
    header = struct.pack(">IIBBBBB", EDGE_PIXELS, EDGE_PIXELS, *((8, 6) if is_rgba else (1, 3)), 0, 0, 0)
    palette = [] if is_rgba else [(b"PLTE", bytes(6)), (b"tRNS", b"\0")]
    chunks = [(b"IHDR", header), *palette, (b"IDAT", pixels), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)


def create_body(images, texts=("What colour is this?",)):
    """Return the body's segments, which nonces will separate. Decoders ignore bytes after an image's end."""
    urls = [
        f"data:;base64,{base64.b64encode(image + bytes(-len(image) % 3)).decode()}{_NONCE}"
        for image in images
    ]
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    content += [{"type": "text", "text": text} for text in texts]
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": content}]})
    return [memoryview(segment) for segment in body.encode().split(_NONCE.encode())]


def create_example_body(image):
    url = f"data:;base64,{base64.b64encode(image + bytes(-len(image) % 3)).decode()}{_NONCE}"
    body = json.dumps({"id": "large", "image": url, "question": "What colour is this?", "answer": "none"})
    return [memoryview(segment) for segment in body.encode().split(_NONCE.encode())]


def create_workloads():
    """Return `(client_count, path, body)` by name."""
    photo = create_photo((1600, 1200))

    def build_option_question(count):
        return ["Which? Options: " + ", ".join(f"{index:04}" for index in range(count))]

    def pad_photo(megabytes):
        return photo + bytes(int(megabytes * 2**20 * 3 / 4) - len(photo))

    chat_workloads = {
        "8 transparent 1-bit PNGs of 10,900² pixels": (1, create_body([create_transparent_png(False)] * 8)),
        "an RGBA PNG of 10,900² pixels": (1, create_body([create_transparent_png(True)])),
        "8 photos of 12 megapixels": (1, create_body([create_photo((4000, 3000))] * 8)),
        "10,000 parts, 100,000 characters": (1, create_body([photo], ["some words"] * 9_999)),
        "50,000 parts": (1, create_body([photo], ["word"] * 50_000)),
        "1,000 options": (1, create_body([photo], build_option_question(1_000))),
        "3,000 options": (1, create_body([photo], build_option_question(3_000))),
        "16 clients with 19 MB bodies": (16, create_body([pad_photo(19)])),
        "a 63.9 MB body": (1, create_body([pad_photo(63.9)])),
    }
    examples = {
        "an example with an RGBA PNG of 10,900² pixels": create_transparent_png(True),
        "an example in a 63.9 MB body": pad_photo(63.9),
    }
    return {name: (count, "/v1/chat/completions", body) for name, (count, body) in chat_workloads.items()} | {
        name: (1, "/treeshot/examples?collection=large&replace=true", create_example_body(image))
        for name, image in examples.items()
    }


async def send_body(session, url, segments):
    """Post `segments` to `url` and return a description of the outcome."""

    async def iterate_chunks():
        for index, segment in enumerate(segments):
            if index:
                yield base64.b64encode(random.randbytes(12))
            for start in range(0, len(segment), 2**18):
                yield segment[start : start + 2**18]

    size = sum(map(len, segments)) + len(_NONCE) * (len(segments) - 1)
    try:
        async with session.post(
            url, data=iterate_chunks(), headers={"content-length": str(size)}
        ) as response:
            await response.read()
    except aiohttp.ClientError as error:
        return f"FAILED ({type(error).__name__})"
    if response.status not in (200, 201):
        return f"FAILED ({response.status})"
    if "/examples" in url:
        return "stored"
    fallback = response.headers.get("x-treeshot-fallback")
    return f"answered ({fallback})" if fallback else "augmented"


async def run_clients(url, key):
    """Start at the first line of standard input. At the second, finish and print the outcomes as JSON."""
    workloads = create_workloads()
    outcomes = defaultdict(Counter)
    stopped = asyncio.Event()
    print("ready", flush=True)
    if not sys.stdin.readline():
        return

    async def run_client(session, name, path, segments):
        while not stopped.is_set():
            outcome = await send_body(session, url + path, segments)
            outcomes[name][outcome] += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(stopped.wait(), PAUSE_SECONDS)

    async with (
        aiohttp.ClientSession(headers={"x-treeshot-key": key}) as session,
        asyncio.TaskGroup() as tasks,
    ):
        for name, (client_count, path, segments) in workloads.items():
            for _ in range(client_count):
                tasks.create_task(run_client(session, name, path, segments))
        await asyncio.to_thread(sys.stdin.readline)
        stopped.set()
    print(json.dumps({name: outcomes[name] for name in workloads}))


async def complete_chat(request):
    """Return a mock completion. A large body is not parsed, so that it does not delay other clients."""
    if (request.content_length or 0) < 2**16:
        return await mock_model.handle_completion(request)
    while await request.content.readany():
        pass
    return web.json_response(
        mock_model.COMPLETION_FIELDS | {"object": "chat.completion", "choices": [mock_model.CHOICE]}
    )


def run_target(port):
    app = web.Application()
    app.add_routes(
        [
            web.post("/v1/chat/completions", complete_chat),
            web.get("/{owner:(?:vllm/)?}v1/models", mock_model.list_models),
        ]
    )
    options = {"access_log": None, "backlog": 2048, "shutdown_timeout": 1, "loop": uvloop.new_event_loop()}
    web.run_app(app, host="127.0.0.1", port=port, **options)


if __name__ == "__main__":
    if sys.argv[1] == "target":
        run_target(int(sys.argv[-1]))
    else:
        os.nice(10)  # real clients do not use the proxy's CPU
        uvloop.run(run_clients(*sys.argv[2:]))
