"""Handle a /v1 request: select shots and evidence, call the target, and relay the response."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from treeshot.augmentation.api_formats import ApiFormat
from treeshot.augmentation.augmented_request import Augmentation, TargetAttempt
from treeshot.augmentation.augmenter import Augmenter, RequestView
from treeshot.augmentation.image_loader import SingleUseLinks
from treeshot.errors import BadInput, TreeshotError
from treeshot.isolation.payload import Payload
from treeshot.isolation.spool import Buffers
from treeshot.isolation.worker_processes import current_client
from treeshot.proxy.auth import Authenticator, Permissions
from treeshot.proxy.protocol.link_inlining import inline_files
from treeshot.proxy.protocol.rejections import detect_rejection
from treeshot.proxy.protocol.request_body import RequestBody, read_body, receive_body
from treeshot.proxy.protocol.request_options import read_options
from treeshot.proxy.protocol.response_headers import build_response_headers
from treeshot.proxy.protocol.upstream import (
    HTTPError,
    Target,
    UpstreamRequest,
    UpstreamResponse,
    create_error_response,
    is_anthropic_request,
)
from treeshot.proxy.telemetry import RequestRecord, Telemetry
from treeshot.runtime import Runtime

log = logging.getLogger(__name__)

API_FORMAT_BY_PATH: Mapping[str, ApiFormat] = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "anthropic",
}
_PREFLIGHT_HEADERS = b"access-control-request-method", b"access-control-request-headers", b"origin"
_DOT_SEGMENT = re.compile(r"[/\\]\s*\.\.?\s*(?:[/\\;?#\0]|$)")


class Forwarder:
    """An ASGI app for the hot path, which bypasses Starlette's request object and routing."""

    def __init__(
        self,
        runtime: Runtime,
        authenticator: Authenticator,
        augmenter: Augmenter,
        target: Target,
        telemetry: Telemetry,
    ) -> None:
        self._runtime = runtime
        self._authenticator = authenticator
        self._augmenter = augmenter
        self._target = target
        self._telemetry = telemetry

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["raw_path"][3:].decode("latin-1")
        record = self._telemetry.start_request(
            path[1:] if path in API_FORMAT_BY_PATH or path == "/models" else "other"
        )
        buffers = Buffers(self._augmenter.spool)
        try:
            headers = dict(scope["headers"])
            # A CORS preflight cannot carry a key, so only its CORS headers are forwarded.
            is_preflight = (
                scope["method"] == "OPTIONS"
                and self._authenticator.has_keys
                and _PREFLIGHT_HEADERS[0] in headers
            )
            permissions = Permissions() if is_preflight else self._authenticator.authenticate_request(headers)
            record.key_name = permissions.name
            _require_within_v1(path)
            if not is_preflight:
                self._authenticator.require_target_route(permissions, scope["method"], path)
            query = scope["query_string"].decode("latin-1")
            forwarded_headers = self._authenticator.remove_key_headers(scope["headers"])
            if is_preflight:
                query = ""
                forwarded_headers = [
                    header for header in forwarded_headers if header[0] in _PREFLIGHT_HEADERS
                ]
            data = await (
                _discard_body(receive) if is_preflight else self.receive_payload(receive, headers, buffers)
            )
            call = UpstreamRequest(scope["method"], path, query, forwarded_headers, data)
            async with CancelOnDisconnect(receive):
                await self._forward_request(call, headers, permissions, record, buffers, send)
        except TreeshotError as error:
            is_anthropic = is_anthropic_request(path, scope["headers"])
            await _send_response(create_error_response(error, is_anthropic=is_anthropic), record, send)
        except ClientDisconnect:
            pass
        except Exception:
            record.status = 500
            raise
        finally:
            buffers.release_all()
            self._telemetry.finish_request(record)

    async def receive_payload(
        self, receive: Receive, headers: Mapping[bytes, bytes], buffers: Buffers
    ) -> Payload:
        return await receive_body(receive, headers, buffers, self._runtime.settings.max_body_mb)

    async def augment_payload(
        self,
        payload: Payload,
        api_format: ApiFormat | None,
        headers: Mapping[bytes, bytes],
        permissions: Permissions,
        buffers: Buffers,
        links: SingleUseLinks,
        *,
        bypass_cache: bool = False,
    ) -> tuple[RequestBody, Augmentation, str]:
        """Return the parsed body, its augmentation and its collection. The deadline runs from this call."""
        settings = self._runtime.settings
        started_at = asyncio.get_running_loop().time()
        options = read_options(self._runtime, headers)
        deadline = started_at + options.get_timeout(settings.deadline_ms)
        body = await read_body(payload, api_format, settings.target_model, buffers, deadline)
        if body.suffix:
            options = read_options(self._runtime, headers, body.suffix)
        options = permissions.restrict_options(options, settings.collection)
        augmentation = Augmentation()
        if body.fallback:
            augmentation.trace.add_fallback("parse", body.fallback)
        elif self._augmenter.may_augment(options, body.outline.may_have_images):
            augmentation = await self._augmenter.augment_request(
                RequestView(body.find_question, links, body.source),
                replace(options, started_at=started_at, client=current_client.get()),
                bypass_cache=bypass_cache,
            )
        return body, augmentation, options.collection or settings.collection

    async def _forward_request(
        self,
        call: UpstreamRequest,
        headers: Mapping[bytes, bytes],
        permissions: Permissions,
        record: RequestRecord,
        buffers: Buffers,
        send: Send,
    ) -> None:
        api_format = API_FORMAT_BY_PATH.get(call.path) if call.method == "POST" else None
        body = None
        with SingleUseLinks(self._augmenter.spool) as links:
            if api_format and headers.get(b"content-encoding", b"identity") != b"identity":
                record.augmentation.trace.add_fallback("parse", "the request body is compressed")
            elif api_format:
                body, record.augmentation, record.collection = await self.augment_payload(
                    call.body, api_format, headers, permissions, buffers, links
                )
            augmentation = record.augmentation

            async def call_target() -> TargetAttempt[tuple[UpstreamResponse, _Upload]]:
                upload = _Upload(await _render_body(body, augmentation, links) if body else call.body)
                request_headers = call.headers
                if augmentation.has_additions:  # an error response must be readable
                    request_headers = [header for header in call.headers if header[0] != b"accept-encoding"]
                request = UpstreamRequest(call.method, call.path, call.query, request_headers, upload)
                try:
                    response = await stack.enter_async_context(self._target(request))
                    rejection = await detect_rejection(response) if augmentation.question else ""
                except TreeshotError as error:
                    is_anthropic = is_anthropic_request(call.path, call.headers)
                    response = create_error_response(error, is_anthropic=is_anthropic)
                    rejection = await detect_rejection(response)
                if rejection and augmentation.has_additions:
                    await stack.aclose()
                return TargetAttempt((response, upload), response.status, rejection)

            async with AsyncExitStack() as stack:
                response, upload = await augmentation.send_with_retries(call_target)
                # A streamed response can last long, and the request will not be sent again.
                upload.release_when_sent(buffers, links.buffers)
                await _send_response(response, record, send)


class _Upload(Payload):
    """A payload that tracks its transfer, because a target may respond before it has read the whole body."""

    def __init__(self, payload: Payload) -> None:
        super().__init__(payload.storage, payload.segments)
        self._is_streaming = False
        self._buffers: tuple[Buffers, ...] = ()

    def stream_chunks(self) -> AsyncIterator[bytes | memoryview]:
        self._is_streaming = True
        return self._track_chunks(super().stream_chunks())

    def release_when_sent(self, *buffers: Buffers) -> None:
        self._buffers = buffers
        if not self._is_streaming:
            for item in buffers:
                item.release_all()

    async def _track_chunks(
        self, chunks: AsyncIterator[bytes | memoryview]
    ) -> AsyncIterator[bytes | memoryview]:
        async for chunk in chunks:
            yield chunk
        self._is_streaming = False
        self.release_when_sent(*self._buffers)


async def _render_body(body: RequestBody, augmentation: Augmentation, links: SingleUseLinks) -> Payload:
    payload = body.build_augmented_payload(augmentation) if augmentation.has_additions else body.original
    return await inline_files(payload, body.api_format, links) if links.files else payload


class CancelOnDisconnect:
    """Cancel the enclosed block and raise ClientDisconnect when the client disconnects."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._watcher = asyncio.create_task(self._wait_for_disconnect())

    async def __aexit__(self, error_type: type[BaseException] | None, *error: Any) -> None:
        self._watcher.cancel()
        try:
            await self._timeout.__aexit__(error_type, *error)
        except TimeoutError:
            raise ClientDisconnect from None

    async def _wait_for_disconnect(self) -> None:
        await self._receive()  # the body has been read, so only a disconnect can come
        self._timeout.reschedule(0)


async def _discard_body(receive: Receive) -> Payload:
    """For a request without a key, which must not use the spool."""
    while (message := await receive())["type"] == "http.request":
        if not message.get("more_body"):
            return Payload.from_bytes(b"")
    raise ClientDisconnect


async def _send_response(response: UpstreamResponse, record: RequestRecord, send: Send) -> None:
    record.status = response.status
    response.headers += [
        (name.encode(), value.encode()) for name, value in build_response_headers(record.augmentation).items()
    ]
    try:
        await response.send(send)
    except HTTPError as error:
        # The server closes an unfinished response's connection, so the client detects the truncation.
        log.warning("%s", error)


def _require_within_v1(path: str) -> None:
    """Reject dot segments in `path`, which the target or an intermediary may decode more than once."""
    for _ in range(4):
        if _DOT_SEGMENT.search(path):
            break
        if path == (path := unquote(path)):
            return
    raise BadInput("the path must stay within /v1")
