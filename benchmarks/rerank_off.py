"""Compare the latency that `X-Treeshot-Rerank: off` adds with the encoder's latency, using a mock target.

    python -m benchmarks.rerank_off --cache DIR [--examples 1000] [--queries 15]

The proxy is a process with the real encoder and the embedded Postgres. Every query is a new image, sent to an
in-process encoder, directly to the target, and then to the proxy. The table reports medians.
"""

import argparse
import asyncio
import io
import json
import random
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import PIL.Image

from tests.support import harness, processes
from treeshot.encoder import Encoder, TransformerEncoder
from treeshot.images import normalise
from treeshot.kb_builder.embedding import embed_collection
from treeshot.settings import Settings
from treeshot.store import examples
from treeshot.store.database import Database
from treeshot.types import Example, Problem

IMAGE_SIZES = (640, 480), (1600, 1200), (2048, 1536), (4032, 3024)
STORED_IMAGE_COUNT = 50
CLIENT_COUNT = 8
TARGET_RATIO = 1.3


def create_photo(size, rng):
    """Return a JPEG with added noise, so that its file size is close to a camera photo's."""
    background = PIL.Image.frombytes("RGB", (8, 6), rng.randbytes(144)).resize(size)
    buffer = io.BytesIO()
    PIL.Image.blend(background, PIL.Image.effect_noise(size, 40).convert("RGB"), 0.15).save(
        buffer, "JPEG", quality=85
    )
    return buffer.getvalue()


def fill_examples(database: Database, encoder: Encoder, settings: Settings, count):
    """Store and embed `count` examples. They share `STORED_IMAGE_COUNT` images, to reduce encoding time."""
    if examples.count_by_collection(database).get(settings.collection) != count:
        rng = random.Random(0)
        images = [normalise(create_photo(IMAGE_SIZES[0], rng)) for _ in range(STORED_IMAGE_COUNT)]
        problems = (Problem(f"{harness.QUESTION} ({n})", (rng.choice(images),)) for n in range(count))
        rows = [Example(str(n), problem, (f"colour {n % 9}",)) for n, problem in enumerate(problems)]
        examples.upsert_examples(database, settings.collection, rows)
    embed_collection(database, encoder, settings.collection, settings.retrieval)


def build_request_body(data):
    return json.dumps(
        harness.make_chat_request(harness.make_user_message(url=harness.make_data_url(data, "image/jpeg")))
    ).encode()


async def send_augmented_request(proxy: harness.ProxyClient, body):
    response = await proxy.post(body, rerank="off")
    if response.status != 200 or len(response.example_ids) != 3:
        raise RuntimeError(f"the proxy answered {response.status}: {response.fallback}")


async def time_query(data, encoder: Encoder, target: harness.ProxyClient, proxy: harness.ProxyClient):
    body = build_request_body(data)
    timestamps = [time.perf_counter()]
    image = normalise(data)
    timestamps.append(time.perf_counter())
    encoder.encode([Problem(harness.QUESTION, (image,))])
    timestamps.append(time.perf_counter())
    await target.post(body)
    timestamps.append(time.perf_counter())
    await send_augmented_request(proxy, body)
    timestamps.append(time.perf_counter())
    decode_ms, encoder_ms, direct_ms, proxied_ms = (
        1000 * (timestamps[i + 1] - timestamps[i]) for i in range(4)
    )
    return decode_ms, encoder_ms, proxied_ms - direct_ms


async def measure_overhead(encoder: Encoder, target_url, proxy_url, query_count):
    rng = random.Random(1)
    print("| image | decoding, ms | bare encoder, ms | added, ms | added ÷ encoder | added ÷ both | target |")
    print("|---|---|---|---|---|---|---|")
    async with harness.create_client_session() as session:
        target = harness.ProxyClient(target_url, session)
        proxy = harness.ProxyClient(proxy_url, session)
        for size in IMAGE_SIZES:
            rows = [
                await time_query(create_photo(size, rng), encoder, target, proxy)
                for _ in range(3 + query_count)
            ]
            decode_ms, encoder_ms, overhead_ms = map(statistics.median, zip(*rows[3:], strict=True))
            ratios = f"{overhead_ms / encoder_ms:.2f} | {overhead_ms / (decode_ms + encoder_ms):.2f} | {TARGET_RATIO}"
            print(
                f"| {size[0]}×{size[1]} | {decode_ms:.0f} | {encoder_ms:.0f} | {overhead_ms:.0f} | {ratios} |",
                flush=True,
            )
        for client_count in 1, CLIENT_COUNT:
            bodies = iter([build_request_body(create_photo(IMAGE_SIZES[0], rng)) for _ in range(query_count)])
            start_time = time.perf_counter()
            await asyncio.gather(*(send_requests(proxy, bodies) for _ in range(client_count)))
            print(
                f"{client_count} at once: {query_count / (time.perf_counter() - start_time):.1f} requests a second"
            )


async def send_requests(proxy: harness.ProxyClient, bodies):
    for body in bodies:
        await send_augmented_request(proxy, body)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cache", type=Path, required=True, help="directory that stores the collection between runs"
    )
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--queries", type=int, default=15)
    args = parser.parse_args()
    settings = Settings(data_dir=args.cache, collection=f"photos-{args.examples}")
    encoder = TransformerEncoder(settings.encoder)
    with ExitStack() as stack:
        fill_examples(stack.enter_context(Database(settings)), encoder, settings, args.examples)
        target = stack.enter_context(processes.run_mock_model(args.cache / "mock.log")).wait_until_ready(
            "/v1/models"
        )
        flags = "--target", target.url, "--scorer", target.url, "--data-dir", args.cache
        proxy_service = processes.run_treeshot(
            args.cache / "proxy.log", *flags, real_encoder=True, collection=settings.collection, floor=False
        )
        proxy = stack.enter_context(proxy_service).wait_until_ready("/ready")
        asyncio.run(measure_overhead(encoder, target.url, proxy.url, args.queries))


if __name__ == "__main__":
    main()
