"""Construct the proxy's ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treeshot.augmentation.augmenter import Augmenter
from treeshot.errors import TreeshotError
from treeshot.isolation.image_decoding import load_decoders
from treeshot.isolation.worker_processes import current_client, start_workers
from treeshot.proxy.auth import Authenticator, identify_client
from treeshot.proxy.inspector import routes as inspector_routes
from treeshot.proxy.protocol.upstream import HTTPError, Target, create_error_response
from treeshot.proxy.routes import examples, explain
from treeshot.proxy.routes.forwarding import Forwarder
from treeshot.proxy.targets.embedded import EmbeddedTarget
from treeshot.proxy.targets.provider import ProviderTarget
from treeshot.proxy.targets.relay import RelayTarget
from treeshot.proxy.targets.target_kind import get_target_kind
from treeshot.proxy.telemetry import Telemetry
from treeshot.runtime import Runtime


def create_app(runtime: Runtime, *, close_runtime: bool = False) -> ASGIApp:
    """Return the application. It needs lifespan events, which start and stop the background tasks."""
    authenticator = Authenticator(runtime.settings)
    telemetry = Telemetry(runtime.models)
    augmenter = Augmenter(runtime)
    background_tasks = augmenter.background_tasks
    target = _create_target(runtime, augmenter)
    forwarder = Forwarder(runtime, authenticator, augmenter, target, telemetry)

    @asynccontextmanager
    async def manage_lifespan(_: Starlette) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if close_runtime:
                await stack.enter_async_context(runtime)
            if isinstance(target, RelayTarget):
                stack.push_async_callback(target.aclose)
            background_tasks.start()
            stack.push_async_callback(background_tasks.aclose)
            stack.push_async_callback(_cancel_task, asyncio.create_task(start_workers(load_decoders)))
            yield

    local_app = Starlette(
        routes=[
            *_build_status_routes(authenticator, background_tasks.ready, telemetry),
            explain.build_route(authenticator, forwarder, augmenter),
            *examples.create_routes(runtime, authenticator, augmenter.spool),
            *inspector_routes.create_routes(runtime, authenticator),
        ],
        exception_handlers=dict.fromkeys((TreeshotError, HTTPException, ClientDisconnect), _handle_error),
        lifespan=manage_lifespan,
    )
    limit_mb = runtime.settings.max_body_mb

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await local_app(scope, receive, send)
        handler = forwarder if scope["raw_path"].startswith(b"/v1/") else local_app
        address = scope["client"][0] if scope.get("client") else None
        with current_client.set(identify_client(dict(scope["headers"]), address)):
            return await handler(scope, _limit_body_size(scope, receive, limit_mb), send)

    return dispatch_request


def _create_target(runtime: Runtime, augmenter: Augmenter) -> Target:
    settings = runtime.settings
    match get_target_kind(settings):
        case "url":
            return RelayTarget(str(settings.target), settings.target_api_key)
        case "provider":
            return ProviderTarget(str(settings.target), settings.target_api_key)
        case "embedded":
            return EmbeddedTarget(
                runtime.models.embedded, augmenter.image_loader, augmenter.background_tasks.ready
            )


def _build_status_routes(
    authenticator: Authenticator, ready_event: asyncio.Event, telemetry: Telemetry
) -> list[Route]:
    async def get_health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def get_readiness(_: Request) -> Response:
        is_ready = ready_event.is_set()
        return JSONResponse({"status": "ready" if is_ready else "starting"}, 200 if is_ready else 503)

    async def get_metrics(request: Request) -> Response:
        if not authenticator.authenticate_request(dict(request.scope["headers"])).metrics:
            raise HTTPError(403, "this key may not read the metrics")
        return Response(telemetry.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    return [Route("/health", get_health), Route("/ready", get_readiness), Route("/metrics", get_metrics)]


async def _handle_error(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        hint = ": the OpenAI API is under /v1, and the inspector at /ui" if error.status_code == 404 else ""
        error = HTTPError(error.status_code, error.detail + hint)
    response = create_error_response(
        error if isinstance(error, TreeshotError) else HTTPError(499, "the client disconnected")
    )
    return Response(
        response.body, response.status, {name.decode(): value.decode() for name, value in response.headers}
    )


def _limit_body_size(scope: Scope, receive: Receive, limit_mb: float) -> Receive:
    """Wrap `receive` to raise a 413 once the declared or received body size exceeds `limit_mb`."""
    content_length = next((int(value) for name, value in scope["headers"] if name == b"content-length"), 0)
    max_bytes = limit_mb * 2**20
    received_bytes = 0
    if 0 < content_length <= max_bytes:
        return receive

    async def receive_within_limit() -> Message:
        nonlocal received_bytes
        if content_length <= max_bytes:
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes <= max_bytes:
                return message
        raise HTTPError(413, f"the request body is larger than {limit_mb:g} MB")

    return receive_within_limit


async def _cancel_task(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
