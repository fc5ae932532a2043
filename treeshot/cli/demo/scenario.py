"""Build a small knowledge base, start the proxy on it, and ask the same questions without and with shots."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvicorn

from treeshot.cli.demo import tags
from treeshot.errors import TreeshotError
from treeshot.kb_builder.embedding import embed_collection
from treeshot.prompts.question_parser import build_question
from treeshot.proxy.app import create_app
from treeshot.proxy.server import create_server_config
from treeshot.runtime import Runtime
from treeshot.store import examples
from treeshot.text import answer_matching
from treeshot.types import Example

EXAMPLE_COUNT = 40


@dataclass(frozen=True, slots=True)
class DemoAnswer:
    reply: str
    right: bool
    seconds: float
    shots: list[str]
    fallback: str | None


@dataclass(frozen=True, slots=True)
class DemoTrial:
    tag: str
    expected: str
    without: DemoAnswer
    with_treeshot: DemoAnswer


async def run_trials(
    runtime: Runtime, query_count: int, output_directory: Path, log: Callable[[str], None]
) -> AsyncIterator[DemoTrial]:
    settings = runtime.settings
    solved_tags, query_tags = tags.generate_tags(settings.seed, EXAMPLE_COUNT, query_count)
    _save_images(output_directory, [*solved_tags, *query_tags])
    log(
        f"Generated {len(solved_tags)} solved parcel tags and {len(query_tags)} query tags in {output_directory}"
    )
    log("Storing and embedding the solved tags (the first run downloads the encoders)")
    await asyncio.to_thread(examples.upsert_examples, runtime.database, settings.collection, solved_tags)
    await asyncio.to_thread(
        embed_collection, runtime.database, runtime.encoder, settings.collection, settings.retrieval
    )
    log("Starting the proxy (the first run downloads the model)")
    await runtime.warm_up()
    async with _serve_proxy(runtime) as url, aiohttp.ClientSession(url) as client:
        model = settings.target_model or await _fetch_first_model(client)
        log(f"Asking {model}: {tags.QUESTION}\n")
        for query in query_tags:
            baseline = await _send_query(client, model, query, {"X-Treeshot-Shots": "0"})
            yield DemoTrial(query.id, query.answer, baseline, await _send_query(client, model, query, {}))


def _save_images(output_directory: Path, tag_examples: list[Example]) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for tag in tag_examples:
        (output_directory / f"{tag.id}.png").write_bytes(tag.problem.images[0].data)


@asynccontextmanager
async def _serve_proxy(runtime: Runtime) -> AsyncIterator[str]:
    server = uvicorn.Server(create_server_config(create_app(runtime), runtime.settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await server_task


async def _fetch_first_model(client: aiohttp.ClientSession) -> str:
    async with client.get("/v1/models") as response:
        if not response.ok:
            raise TreeshotError(
                f"the target lists no models, so name one with --target-model (HTTP {response.status})"
            )
        return str((await response.json())["data"][0]["id"])


async def _send_query(
    client: aiohttp.ClientSession, model: str, query: Example, headers: dict[str, str]
) -> DemoAnswer:
    request = {"model": model, "messages": [build_question(query.problem).turn.to_openai()], "temperature": 0}
    start_time = time.perf_counter()
    async with client.post("/v1/chat/completions", json=request, headers=headers) as response:
        if not response.ok:
            raise TreeshotError(f"the target returned HTTP {response.status}: {await response.text()}")
        reply = (await response.json())["choices"][0]["message"]["content"].strip()
    return DemoAnswer(
        reply,
        bool(answer_matching.score_reply(reply, query.answers, query.problem.choices)),
        time.perf_counter() - start_time,
        [id for id in response.headers.get("X-Treeshot-Examples", "").split(",") if id],
        response.headers.get("X-Treeshot-Fallback"),
    )
