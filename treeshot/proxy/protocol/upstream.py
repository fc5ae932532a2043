"""Upstream requests and responses, and errors in OpenAI's or Anthropic's format."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import msgspec
from starlette.types import Send

from treeshot.errors import BadInput, TreeshotError
from treeshot.isolation.payload import Payload
from treeshot.isolation.worker_processes import ResourceLimitExceeded, WorkerError, run_job
from treeshot.proxy.protocol.body_parsing import decode_json

_MAX_INLINE_DECODE_BYTES = 64 * 1024

RawHeaders = list[tuple[bytes, bytes]]
"""Headers in ASGI's format, with lower-case names."""

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = _ERROR_TYPES | {404: "not_found_error", 413: "request_too_large"}


class HTTPError(TreeshotError):
    """An error with an explicit HTTP status."""

    def __init__(self, status: int, message: str, retry_after: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


@dataclass(frozen=True, slots=True)
class UpstreamRequest:
    method: str
    path: str
    """The percent-encoded path after /v1."""
    query: str
    headers: RawHeaders
    body: Payload


@dataclass(slots=True)
class UpstreamResponse:
    status: int
    headers: RawHeaders
    body: bytes = b""
    remaining_chunks: AsyncIterator[bytes] | None = None
    """The chunks after `body`, or None if it is complete. Iteration raises HTTPError if they are truncated."""

    async def send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})
        if self.remaining_chunks is None:
            await send({"type": "http.response.body", "body": self.body})
            return
        if self.body:
            await send({"type": "http.response.body", "body": self.body, "more_body": True})
        async for chunk in self.remaining_chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


Target = Callable[[UpstreamRequest], AbstractAsyncContextManager[UpstreamResponse]]
"""Exiting the context cancels any work that is still in progress for the request."""


async def decode_payload[T](body: Payload, schema: type[T]) -> T:
    """Decode all of `body` as `schema`. Raise BadInput if it does not match.

    A worker process parses a large body. A thread then unpickles the result from a socket, which releases the
    GIL between reads.
    """
    try:
        if body.size <= _MAX_INLINE_DECODE_BYTES:
            return msgspec.convert(decode_json(await body.load_bytes()), schema)
        try:
            document = await run_job(decode_json, body)
        except ResourceLimitExceeded as error:
            raise HTTPError(413, str(error)) from None
        except WorkerError:
            document = await asyncio.to_thread(lambda: decode_json(body.read_bytes()))
        return await asyncio.to_thread(msgspec.convert, document, schema)
    except (msgspec.ValidationError, RecursionError) as error:
        raise BadInput(f"malformed request: {error}") from None


def create_models_response(request: UpstreamRequest, name: str) -> UpstreamResponse | None:
    """Return the /v1/models response of a target that serves only the model `name`, or None for other requests."""
    model_entry = {"id": name, "object": "model", "created": 0, "owned_by": "treeshot"}
    bodies_by_path = {"/models": {"object": "list", "data": [model_entry]}, f"/models/{name}": model_entry}
    body = bodies_by_path.get(unquote(request.path)) if request.method == "GET" else None
    return create_json_response(body) if body else None


def create_json_response(data: Any, status: int = 200) -> UpstreamResponse:
    body = msgspec.json.encode(data)
    return UpstreamResponse(
        status, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))], body
    )


def create_stream_response(events: AsyncIterator[bytes]) -> UpstreamResponse:
    return UpstreamResponse(
        200,
        [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")],
        remaining_chunks=events,
    )


def encode_event(data: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


DONE_EVENT = b"data: [DONE]\n\n"


def get_error_status(error: TreeshotError) -> int:
    return error.status if isinstance(error, HTTPError) else 400 if isinstance(error, BadInput) else 503


def is_anthropic_request(path: str, headers: RawHeaders) -> bool:
    """Return whether a request to `path`, relative to /v1, uses Anthropic's API, which shares /models."""
    return f"{path}/".startswith("/messages/") or any(name == b"anthropic-version" for name, _ in headers)


def create_error_body(error: TreeshotError, *, is_anthropic: bool = False) -> dict[str, Any]:
    status = get_error_status(error)
    message = str(error).encode(errors="replace").decode()
    if is_anthropic:
        error_type = _ANTHROPIC_ERROR_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": error_type, "message": message}}
    error_type = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": error_type, "param": None, "code": None}}


def create_error_response(error: TreeshotError, *, is_anthropic: bool = False) -> UpstreamResponse:
    response = create_json_response(
        create_error_body(error, is_anthropic=is_anthropic), get_error_status(error)
    )
    if response.status == 401:
        response.headers.append((b"www-authenticate", b"Bearer"))
    if isinstance(error, HTTPError) and error.retry_after:
        response.headers.append((b"retry-after", error.retry_after.encode()))
    return response
