"""The real app under uvicorn, and a mock target that records requests. Both listen only on loopback."""

import asyncio
import base64
import json
import socket
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

import aiohttp
import uvicorn
from aiohttp import web

from tests.support.fakes import ColourEncoder, ScriptedModel, make_example, make_image
from treeshot.kb_builder.embedding import embed_collection
from treeshot.models.roles import Models
from treeshot.proxy.app import create_app
from treeshot.proxy.server import create_server_config
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.store import examples
from treeshot.store.database import Database

QUESTION = "What colour is this?"
RED_IDS = ["red-0", "red-1", "red-2"]
BLUE_IDS = ["blue-0", "blue-1", "blue-2"]
# Settings under which the shots are exactly the nearest examples, with no scorer call.
RETRIEVAL_ONLY = {"rerank": "off", "floor": False}
COMPLETION = {
    "id": "c1",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6},
}
RESPONSE = {
    "id": "resp_1",
    "object": "response",
    "created_at": 1,
    "model": "m",
    "status": "completed",
    "output": [
        {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": "ok", "annotations": []}],
        }
    ],
}


def populate_collection(url, collection="default", rows=None):
    reds = [make_example(id, (255 - 9 * index, 0, 0), "scarlet") for index, id in enumerate(RED_IDS)]
    blues = [make_example(id, (0, 0, 255 - 9 * index), "navy") for index, id in enumerate(BLUE_IDS)]
    settings = Settings(database=url)
    with Database(settings) as database:
        examples.upsert_examples(database, collection, rows or reds + blues)
        embed_collection(database, ColourEncoder(), collection, settings.retrieval)


def build_bearer_header(key):
    return {"Authorization": f"Bearer {key}"}


def make_data_url(data, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def make_image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def make_user_message(colour="red", text=QUESTION, url=None):
    content = [make_image_part(url or make_data_url(make_image(colour))), {"type": "text", "text": text}]
    return {"role": "user", "content": content}


def make_chat_request(*messages, **fields):
    return {"model": "m", "messages": list(messages or [make_user_message()]), **fields}


def make_stream_chunk(delta, finish=None):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices}


def encode_sse(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


STREAM = (
    encode_sse(
        make_stream_chunk({"role": "assistant", "content": "o"}),
        make_stream_chunk({"content": "k"}),
        make_stream_chunk({}, "stop"),
    )
    + encode_sse(make_stream_chunk({}) | {"choices": [], "usage": COMPLETION["usage"]})
    + b"data: [DONE]\n\n"
)


async def wait_until(condition):
    """Poll `condition`, which may be asynchronous, and return its first truthy value."""
    async with asyncio.timeout(120):
        while True:
            value = condition()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(0.05)


@dataclass
class RecordedMessage:
    """A request received by the target, or a response received by the client."""

    headers: object
    body: bytes
    status: int = 0
    request_line: str = ""

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def example_ids(self):
        return sorted(filter(None, self.headers["x-treeshot-examples"].split(",")))

    @property
    def fallback(self):
        return self.headers.get("x-treeshot-fallback", "")

    @property
    def error_message(self):
        return self.json["error"]["message"]


async def handle_default(request, recorded):
    if not request.path.endswith(("/chat/completions", "/responses")):
        return web.json_response({"object": "list", "data": [{"id": "m", "object": "model"}]})
    if b'"stream":true' in recorded.body.replace(b" ", b""):
        return web.Response(body=STREAM, content_type="text/event-stream")
    return web.json_response(RESPONSE if request.path.endswith("/responses") else COMPLETION)


def install_rejecting_handler(target, should_reject):
    async def handle_request(request, recorded):
        if should_reject(recorded.body):
            return web.json_response({"error": {"message": "no"}}, status=400)
        return await handle_default(request, recorded)

    target.handler = handle_request


class MockUpstream:
    """A mock target. Set `handler(request, recorded)` to change its responses."""

    def __init__(self):
        self.requests = []
        self.handler = handle_default
        self.url = None

    async def handle_request(self, request):
        line = f"{request.method} {request.raw_path}"
        self.requests.append(
            recorded := RecordedMessage(request.headers, await request.read(), request_line=line)
        )
        return await self.handler(request, recorded)


@asynccontextmanager
async def run_upstream(host="127.0.0.1", port=0):
    server = MockUpstream()
    app = web.Application(client_max_size=2**28)
    app.router.add_route("*", "/{path:.*}", server.handle_request)
    runner = web.AppRunner(
        app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None, auto_decompress=False
    )
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=1024).start()
    server.port = runner.addresses[0][1]
    server.url = f"http://{host}:{server.port}"
    try:
        yield server
    finally:
        await runner.cleanup()


class ProxyClient:
    def __init__(self, url, session):
        self.url = url
        self.session = session

    async def send_request(self, method, path, **options):
        url = aiohttp.client.URL(self.url + path, encoded=True)
        async with self.session.request(method, url, allow_redirects=False, **options) as response:
            return RecordedMessage(response.headers, await response.read(), response.status)

    async def post(self, body=None, path="/v1/chat/completions", headers=(), **options):
        """POST `body`. Each keyword in `options` becomes an X-Treeshot header."""
        option_headers = {
            f"x-treeshot-{name.replace('_', '-')}": str(value) for name, value in options.items()
        }
        data = (
            body
            if isinstance(body, bytes)
            else json.dumps(make_chat_request() if body is None else body).encode()
        )
        headers = {"content-type": "application/json", **dict(headers), **option_headers}
        return await self.send_request("POST", path, data=data, headers=headers)

    async def is_ready(self):
        try:
            return (await self.send_request("GET", "/ready")).status == 200
        except aiohttp.ClientError:
            return False


def create_client_session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), auto_decompress=False, skip_auto_headers=["Accept-Encoding"]
    )


class _InProcessServer(uvicorn.Server):
    capture_signals = nullcontext


@asynccontextmanager
async def run_proxy(*, encoder=None, scorer=None, models=None, wait=True, **values):
    settings = Settings(**values)
    models = models or Models(settings, scorer=scorer or ScriptedModel(lambda *_: "scarlet"))
    runtime = Runtime(settings, encoder=encoder or ColourEncoder(), models=models)
    server = _InProcessServer(
        create_server_config(create_app(runtime, close_runtime=True), settings, log_config=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            async with create_client_session() as session:
                client = ProxyClient(url, session)
                client.runtime = runtime
                client.server = server
                if wait:
                    await wait_until(client.is_ready)
                yield client
        finally:
            server.should_exit = True
            await server_task
