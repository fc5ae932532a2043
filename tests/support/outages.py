"""Kill and restart Postgres, then the scorer, under load. Used by a test and a benchmark."""

import asyncio
import time
from contextlib import ExitStack

from tests.support import processes
from tests.support.harness import wait_until


async def run_outage_scenario(clients, build_request, postgres, scorer, rerank):
    """Return the seconds until every replica reached each phase, and all responses.

    `build_request()` returns a request body.
    """
    responses = []
    latest_responses = {}
    phase_seconds = {}

    async def send_requests_forever(client):
        while True:
            latest_responses[client] = response = await client.post(build_request(), rerank=rerank)
            responses.append(response)

    async def wait_for_phase(name, condition):
        started_at = time.monotonic()
        latest_responses.clear()
        for client in clients:
            await wait_until(
                lambda client=client: client in latest_responses and condition(latest_responses[client])
            )
        phase_seconds[name] = time.monotonic() - started_at

    def is_fully_augmented(response):
        return (
            response.example_ids and response.headers["x-treeshot-rerank"] == rerank and not response.fallback
        )

    async with asyncio.TaskGroup() as group:
        load_tasks = [group.create_task(send_requests_forever(client)) for client in clients * 2]
        await wait_for_phase("started", is_fully_augmented)
        postgres.kill()
        await wait_for_phase(
            "Postgres killed", lambda response: not response.example_ids and "database" in response.fallback
        )
        await asyncio.to_thread(postgres.start)
        await wait_for_phase("Postgres back", is_fully_augmented)
        scorer.process.kill()
        scorer.process.wait()
        await wait_for_phase(
            "scorer killed", lambda response: response.example_ids and "scorer is down" in response.fallback
        )
        with ExitStack() as stack:
            stack.enter_context(processes.run_mock_model(scorer.log, scorer.port))
            await wait_for_phase("scorer back", is_fully_augmented)
            for task in load_tasks:
                task.cancel()
    return phase_seconds, responses
