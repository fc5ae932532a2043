"""The proxy under load, with the real encoder, an external Postgres, and mocks as target and scorer.

python -m benchmarks.load [--scale 1] [--seconds 300] [--stub-encoder] [--isolation-only]
"""

import argparse
import asyncio
import io
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import aiohttp
import PIL.Image
import psutil

from benchmarks import large_requests
from tests.support import harness, outages, processes

API_KEY = "benchmark-key"
MIN_P99_SAMPLES = 1000
"""With fewer, the 99th percentile rests on fewer than ten requests."""
TEXT_REQUEST = harness.make_chat_request({"role": "user", "content": "Say hello."})


def create_image_url():
    """Return the data URL of a random image, so that every cache misses."""
    buffer = io.BytesIO()
    PIL.Image.frombytes("RGB", (4, 3), random.randbytes(36)).resize((640, 480)).save(buffer, "JPEG")
    return harness.make_data_url(buffer.getvalue(), "image/jpeg")


def create_image_request():
    return harness.make_chat_request(harness.make_user_message(url=create_image_url()))


def print_row(metric, result):
    print(f"| {metric} | {result} |", flush=True)


async def measure_streams(client: harness.ProxyClient, count):
    open_count = 0
    peak = 0

    async def read_stream():
        nonlocal open_count, peak
        options = {"json": TEXT_REQUEST | {"stream": True}, "headers": {"X-Chunks": "100", "X-Gap-Ms": "100"}}
        try:
            async with client.session.post(f"{client.url}/v1/chat/completions", **options) as response:
                peak = max(peak, open_count := open_count + 1)
                body = await response.read()
                open_count -= 1
        except aiohttp.ClientError:
            return False
        return body.count(b"word") == 100 and body.endswith(b"[DONE]\n\n")

    complete_count = sum(await asyncio.gather(*(read_stream() for _ in range(count))))
    print_row(f"{count} streams of 100 chunks", f"{peak} open at once, {count - complete_count} dropped")


async def measure_memory(client: harness.ProxyClient, process, count):
    async def send_requests(request_indexes):
        return sum([(await client.post(TEXT_REQUEST)).status != 200 for _ in request_indexes])

    sizes = [process.memory_info().rss]
    failure_count = 0
    for _ in range(4):
        request_indexes = iter(range(count // 4))
        failure_count += sum(await asyncio.gather(*(send_requests(request_indexes) for _ in range(16))))
        sizes.append(process.memory_info().rss)
    megabytes = ", ".join(f"{size / 2**20:.1f}" for size in sizes)
    print_row(
        f"resident MB before and after each quarter of {count:,} requests",
        f"{megabytes}; {failure_count} failed",
    )


async def measure_latency(client: harness.ProxyClient, count, search_client_count):
    search_responses = []
    times = []

    async def send_searches():
        while True:
            search_responses.append(await client.post(create_image_request(), rerank="mcts"))

    search_tasks = [asyncio.create_task(send_searches()) for _ in range(search_client_count)]
    for _ in range(count):
        await asyncio.sleep(0.02)
        start_time = time.perf_counter()
        await client.post(TEXT_REQUEST)
        times.append((time.perf_counter() - start_time) * 1000)
    for task in search_tasks:
        task.cancel()
    percentiles = statistics.quantiles(times, n=100, method="inclusive")
    augmented_count = sum(bool(response.example_ids) for response in search_responses)
    augmented = f"; {augmented_count} of their {len(search_responses)} got shots"
    result = (
        f"median {percentiles[49]:.1f}, p99 {percentiles[98]:.1f}{augmented if search_client_count else ''}"
    )
    print_row(f"pass-through ms while {search_client_count} clients embed and search", result)


async def measure_ordinary_requests(client: harness.ProxyClient, seconds):
    """Return the milliseconds of photo and of text-only requests, one client for each, and the replies."""
    photo = large_requests.create_photo((1600, 1200))
    times = {"photo": [], "text": []}
    responses = {"photo": [], "text": []}
    deadline = time.monotonic() + seconds

    async def send_requests(kind):
        while time.monotonic() < deadline:
            # Bytes after the end of the JPEG change its digest, so every cache misses.
            url = (
                harness.make_data_url(photo + random.randbytes(12), "image/jpeg") if kind == "photo" else None
            )
            body = json.dumps(
                harness.make_chat_request(harness.make_user_message(url=url)) if url else TEXT_REQUEST
            ).encode()
            start_time = time.perf_counter()
            responses[kind].append(await client.post(body))
            times[kind].append((time.perf_counter() - start_time) * 1000)
            await asyncio.sleep(0.05)

    await asyncio.gather(*map(send_requests, times))
    return times, responses


def get_resident_bytes(process_tree):
    total = 0
    for process in process_tree:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@contextmanager
def sample_memory(process):
    """Yield a list that receives the resident bytes of `process` and its children every 20 ms."""
    samples = []
    stopped = threading.Event()

    def take_samples():
        while not stopped.is_set():
            process_tree = [process, *process.children(recursive=True)]
            for _ in range(5):
                samples.append(get_resident_bytes(process_tree))
                stopped.wait(0.02)

    thread = threading.Thread(target=take_samples)
    thread.start()
    try:
        yield samples
    finally:
        stopped.set()
        thread.join()


async def measure_isolation(client: harness.ProxyClient, process, seconds):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    command = sys.executable, "-m", large_requests.__name__, "clients", client.url, API_KEY
    clients = await asyncio.create_subprocess_exec(*command, **pipes)
    await clients.stdout.readline()  # the bodies have been generated
    await measure_ordinary_requests(client, min(seconds, 2))
    idle_bytes = get_resident_bytes([process, *process.children(recursive=True)])
    baseline_times, _ = await measure_ordinary_requests(client, seconds)
    with sample_memory(process) as samples:
        clients.stdin.write(b"start\n")
        loaded_times, responses = await measure_ordinary_requests(client, seconds)
        output, _ = await clients.communicate(b"stop\n")
    for kind, name in ("photo", "a photo with a question"), ("text", "text-only pass-through"):
        baseline_percentiles, loaded_percentiles = (
            statistics.quantiles(times[kind], n=100, method="inclusive")
            for times in (baseline_times, loaded_times)
        )
        print_row(
            f"{name}: ms alone",
            f"median {baseline_percentiles[49]:.1f}, p99 {baseline_percentiles[98]:.1f}, "
            f"of {len(baseline_times[kind])}",
        )
        print_row(
            f"{name}: ms beside the largest requests",
            f"median {loaded_percentiles[49]:.1f}, p99 {loaded_percentiles[98]:.1f} "
            f"({loaded_percentiles[98] / baseline_percentiles[98]:.1f} times), "
            f"of {len(loaded_times[kind])}; {sum(response.status != 200 for response in responses[kind])} failed, "
            f"{sum(bool(response.fallback) for response in responses[kind])} had a fallback",
        )
        if (sample_count := min(len(baseline_times[kind]), len(loaded_times[kind]))) < MIN_P99_SAMPLES:
            print_row(
                f"{name}: p99 is unreliable", f"{sample_count} of {MIN_P99_SAMPLES} samples; raise --seconds"
            )
    for name, outcomes in json.loads(output).items():
        print_row(name, ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    print_row(
        "resident MB of all treeshot processes",
        f"{idle_bytes / 2**20:.0f} idle, at most {(max(samples) - idle_bytes) / 2**20:.0f} more",
    )


async def run_benchmarks(proxy, postgres, scorer, scale, seconds, isolation_only):
    async with harness.create_client_session() as session:
        session.headers["X-Treeshot-Key"] = API_KEY
        client = harness.ProxyClient(proxy.url, session)
        for number in range(max(4, round(40 * scale))):
            example = {
                "image": create_image_url(),
                "question": harness.QUESTION,
                "answer": f"kind {number % 4}",
            }
            if (response := await client.post(example, "/treeshot/examples")).status != 201:
                raise RuntimeError(response.error_message)
        print("| measure | result |\n|---|---|")
        await measure_isolation(client, psutil.Process(proxy.process.pid), seconds)
        if isolation_only:
            return
        await measure_streams(client, round(500 * scale))
        await measure_memory(client, psutil.Process(proxy.process.pid), round(20_000 * scale))
        for search_client_count in 0, 4:
            await measure_latency(client, round(400 * scale), search_client_count)
        phases, responses = await outages.run_outage_scenario(
            [client] * 4, create_image_request, postgres, scorer, "utility"
        )
        for name in "Postgres back", "scorer back":
            print_row(f"seconds from {name} to full augmentation", f"{phases[name]:.1f}")
        print_row(
            "requests during the two kills",
            f"{len(responses)}, {sum(response.status != 200 for response in responses)} failed",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of requests")
    parser.add_argument(
        "--seconds", type=float, help="duration of each of the two isolation phases (default: 300 * scale)"
    )
    parser.add_argument("--stub-encoder", action="store_true", help="for a smoke run")
    parser.add_argument("--isolation-only", action="store_true", help="only the largest requests")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [sys.executable, "-m", large_requests.__name__, "target"]
        target = stack.enter_context(processes.run_service(command, directory / "mock.log")).wait_until_ready(
            "/v1/models"
        )
        scorer = stack.enter_context(processes.run_mock_model(directory / "mock.log"))
        postgres = stack.enter_context(processes.ExternalPostgres(directory))
        flags = "--target", target.url, "--scorer", scorer.url, "--database", postgres.url
        settings = {"real_encoder": not arguments.stub_encoder, "api_key": API_KEY, "floor": False}
        proxy = stack.enter_context(processes.run_treeshot(directory / "proxy.log", *flags, **settings))
        seconds = arguments.seconds or 300 * arguments.scale
        proxy.wait_until_ready("/ready")
        asyncio.run(
            run_benchmarks(proxy, postgres, scorer, arguments.scale, seconds, arguments.isolation_only)
        )


if __name__ == "__main__":
    main()
