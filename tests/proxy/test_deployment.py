"""`treeshot serve` as real processes: two replicas, one of them with two workers, on an external Postgres."""

import asyncio
import itertools
import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support import harness, processes
from tests.support.fakes import make_example
from tests.support.harness import RED_IDS, ProxyClient, make_chat_request, make_user_message
from tests.support.outages import run_outage_scenario


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deployment")
    with ExitStack() as stack:
        target, scorer = (
            stack.enter_context(processes.run_mock_model(directory / "mock.log")) for _ in range(2)
        )
        postgres = stack.enter_context(processes.ExternalPostgres(directory))
        flags = "--target", target.url, "--scorer", scorer.url, "--database", postgres.url, "--rerank", "off"
        replicas = [
            stack.enter_context(
                processes.run_treeshot(
                    directory / f"{worker_count}.log", *flags, "--workers", worker_count, floor=False
                )
            )
            for worker_count in (1, 2)
        ]
        harness.populate_collection(postgres.url)
        for replica in replicas:
            replica.wait_until_ready("/ready")
        yield SimpleNamespace(postgres=postgres, scorer=scorer, replicas=replicas)


@pytest.fixture
async def clients(deployment):
    async with harness.create_client_session() as session:
        yield [ProxyClient(replica.url, session) for replica in deployment.replicas]


async def test_serve_replicas_select_same_examples_after_changes(deployment, clients):
    assert [(await client.post()).example_ids for client in clients] == [RED_IDS, RED_IDS]
    harness.populate_collection(deployment.postgres.url, rows=[make_example("green-0", "green")])
    assert [
        (await client.post(make_chat_request(make_user_message("green")), shots=1)).example_ids
        for client in clients
    ] == [["green-0"]] * 2


async def test_metrics_several_workers_are_summed(clients):
    await asyncio.gather(*(clients[1].send_request("GET", "/v1/models") for _ in range(40)))

    async def has_expected_count():
        return b'route="models",status="200"} 40.0' in (await clients[1].send_request("GET", "/metrics")).body

    assert await harness.wait_until(has_expected_count)


async def test_serve_postgres_and_scorer_outages_fail_no_request(deployment, clients):
    numbers = itertools.count()
    _, responses = await run_outage_scenario(
        clients,
        lambda: make_chat_request(make_user_message(text=f"Colour {next(numbers)}?")),
        deployment.postgres,
        deployment.scorer,
        "utility",
    )
    assert {response.status for response in responses} == {200}


async def test_serve_sigterm_drains_streams_and_logs_json(deployment, clients):
    options = {"json": make_chat_request(stream=True), "headers": {"X-Chunks": "20", "X-Gap-Ms": "100"}}
    streams = [
        await client.session.post(f"{client.url}/v1/chat/completions", **options) for client in clients
    ]
    for replica in deployment.replicas:
        replica.process.terminate()
    for stream, replica in zip(streams, deployment.replicas, strict=True):
        body = await stream.read()
        assert (body.count(b"word"), body.endswith(b"[DONE]\n\n")) == (20, True)
        await asyncio.to_thread(replica.process.wait, 60)
        lines = [json.loads(line) for line in replica.log.read_text().splitlines()]
        assert any(line.get("examples") == RED_IDS for line in lines)
        assert [line for line in lines if line["level"] == "error"] == []
