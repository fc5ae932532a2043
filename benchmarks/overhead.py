"""Measure the CPU time of a pass-through request in treeshot and in a LiteLLM gateway, with one mock target.

    python -m benchmarks.overhead [--scale 1]

Each proxy is one process with default logging and API key authentication. They alternate over three rounds of
8 concurrent clients, and the table reports the median round.
"""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support import harness, processes

CLIENT_COUNT = 8
ROUND_COUNT = 3
HELLO_MESSAGE = {"role": "user", "content": "Say hello."}
CASES = {  # Values are (request, requests per round, target ratio of LiteLLM's CPU time to treeshot's).
    "small": (harness.make_chat_request(HELLO_MESSAGE), 1000, 10),
    "500 KB image": (
        harness.make_chat_request(
            harness.make_user_message(url=harness.make_data_url(os.urandom(500_000), "image/jpeg"))
        ),
        300,
        5,
    ),
    "200-chunk stream": (harness.make_chat_request(HELLO_MESSAGE, stream=True), 48, 5),
}


async def measure_cpu_ms(server, request, count):
    body = json.dumps(request).encode()
    request_indexes = iter(range(count))
    process = psutil.Process(server.process.pid)

    async def send_requests(client: harness.ProxyClient):
        for _ in request_indexes:
            response = await client.post(
                body, headers={"Authorization": f"Bearer {processes.MASTER_KEY}"}, shots=0
            )
            if response.status != 200 or (request.get("stream") and b"word199" not in response.body):
                raise RuntimeError(f"{server.url} answered {response.status}: {response.body[:300]}")

    start_cpu_seconds = sum(process.cpu_times()[:2])
    async with harness.create_client_session() as session:
        await asyncio.gather(
            *(send_requests(harness.ProxyClient(server.url, session)) for _ in range(CLIENT_COUNT))
        )
    await asyncio.sleep(0.3)  # both log after they reply
    return (sum(process.cpu_times()[:2]) - start_cpu_seconds) * 1000 / count


async def compare_servers(servers, scale):
    print("| CPU ms a request | treeshot | LiteLLM | ratio | target |\n|---|---|---|---|---|")
    for name, (request, count, target_ratio) in CASES.items():
        for server in servers:
            await measure_cpu_ms(server, request, CLIENT_COUNT)
        count = max(CLIENT_COUNT, round(count * scale))
        rounds = [
            [await measure_cpu_ms(server, request, count) for server in servers] for _ in range(ROUND_COUNT)
        ]
        treeshot_ms, litellm_ms = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {name} | {treeshot_ms:.2f} | {litellm_ms:.2f} | 1/{litellm_ms / treeshot_ms:.1f} | 1/{target_ratio} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of requests")
    scale = parser.parse_args().scale
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        target = stack.enter_context(processes.run_mock_model(directory / "mock.log"))
        deployment = {"model": "openai/m", "api_base": f"{target.url}/v1", "api_key": "k"}
        config = {"model_list": [{"model_name": "m", "litellm_params": deployment}]}
        gateway = stack.enter_context(processes.run_gateway(directory, config))
        flags = "--target", target.url, "--scorer", target.url, "--data-dir", directory
        # Pass-through never touches the encoder, so the stub avoids loading a model.
        proxy = stack.enter_context(
            processes.run_treeshot(directory / "proxy.log", *flags, api_key=processes.MASTER_KEY)
        )
        asyncio.run(
            compare_servers(
                [proxy.wait_until_ready("/ready"), gateway.wait_until_ready("/health/liveliness")], scale
            )
        )


if __name__ == "__main__":
    main()
