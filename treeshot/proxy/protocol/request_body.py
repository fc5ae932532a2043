"""Read and edit a request's JSON. Unedited bytes are preserved and are not copied."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from json import detect_encoding

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from treeshot.augmentation.api_formats import ApiFormat
from treeshot.augmentation.augmented_request import Augmentation
from treeshot.augmentation.question_location import QuestionLocation
from treeshot.errors import BadInput
from treeshot.isolation.payload import Payload, Segment
from treeshot.isolation.spool import Buffers
from treeshot.isolation.worker_processes import WorkerError, run_job
from treeshot.proxy.protocol.body_parsing import (
    BodyOutline,
    LocatedQuestion,
    locate_question,
    outline_body,
    outline_standard_body,
    scan_model_field,
    transcode_body,
)
from treeshot.proxy.protocol.request_options import MODEL_SUFFIX_MARKER
from treeshot.proxy.protocol.upstream import HTTPError

UPLOAD_IDLE_SECONDS = 60
MIN_UPLOAD_BYTES_PER_SECOND = 1024
"""An upload fails when it has fallen `UPLOAD_IDLE_SECONDS` behind this rate."""
_MAX_UNCOUNTED_BYTES = 64 * 1024
"""The HTTP server buffers this much for each connection in any case."""

_Edit = tuple[range, list[Segment]]


@dataclass(slots=True)
class RequestBody:
    source: Payload
    """The bytes that the spans in `outline` refer to."""
    outline: BodyOutline
    suffix: str = ""
    fallback: str = ""
    """The reason why the body was not parsed, or an empty string."""
    edits: list[_Edit] = field(default_factory=list)
    encoded_original: Payload | None = None
    """The request in the client's encoding, if that is not UTF-8."""
    _located_question: LocatedQuestion | None = None

    @property
    def api_format(self) -> ApiFormat:
        return self.outline.api_format

    @property
    def original(self) -> Payload:
        """The payload to forward if the request is not augmented."""
        return self.encoded_original or (self.apply_edits(self.edits) if self.edits else self.source)

    async def find_question(self, for_evidence: bool) -> QuestionLocation | None:
        self._located_question = await run_job(locate_question, self.source, self.outline, for_evidence)
        return self._located_question.question if self._located_question else None

    def build_augmented_payload(self, augmentation: Augmentation) -> Payload:
        assert self._located_question
        messages = list(_encode_value(augmentation.build_messages(self._located_question.messages)))
        return self.apply_edits([*self.edits, (self._located_question.conversation_span, messages)])

    def apply_edits(self, edits: list[_Edit]) -> Payload:
        segments: list[Segment] = []
        offset = self.outline.start
        for span, replacement in sorted(edits, key=lambda edit: edit[0].start):
            segments += [range(offset, span.start), *replacement]
            offset = span.stop
        return self.source.with_segments([*segments, range(offset, self.source.size)])


async def receive_body(
    receive: Receive, headers: Mapping[bytes, bytes], buffers: Buffers, max_body_mb: float
) -> Payload:
    message = await receive()
    data = message.get("body", b"")
    if (
        message["type"] == "http.request"
        and not message.get("more_body")
        and len(data) <= _MAX_UNCOUNTED_BYTES
    ):
        return Payload.from_bytes(data)

    async def iterate_chunks() -> AsyncIterator[bytes]:
        nonlocal message
        loop = asyncio.get_running_loop()
        timeout: float = UPLOAD_IDLE_SECONDS
        while message["type"] == "http.request":
            yield (chunk := message.get("body", b""))
            if not message.get("more_body"):
                return
            timeout = min(timeout + len(chunk) / MIN_UPLOAD_BYTES_PER_SECOND, UPLOAD_IDLE_SECONDS)
            deadline = loop.time() + timeout
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPError(
                    408, f"the request body arrived at less than {MIN_UPLOAD_BYTES_PER_SECOND} bytes a second"
                ) from None
            timeout = deadline - loop.time()
        raise ClientDisconnect

    max_size = int(headers.get(b"content-length", max_body_mb * 2**20))
    return await buffers.store_chunks(iterate_chunks(), max_size)


async def read_body(
    source: Payload,
    api_format: ApiFormat | None,
    default_model: str | None,
    buffers: Buffers,
    deadline: float | None = None,
) -> RequestBody:
    """Remove the options from the model's name. Raise BadInput for a body that no target would accept.

    If `deadline` (event-loop time) passes or a worker fails, the result has a `fallback` and can be forwarded.
    """
    if source.is_small:
        try:
            return _create_body(source, outline_standard_body(source.read_bytes(), api_format), default_model)
        except BadInput:
            pass  # it may be nonstandard JSON, which is slower to read
    try:
        async with asyncio.timeout_at(deadline):
            return await _parse_in_worker(source, api_format, default_model, buffers)
    except TimeoutError:
        cause = "timed out"
    except WorkerError as error:
        cause = str(error)
    api_format = api_format or "chat"
    outline = await asyncio.to_thread(scan_model_field, source, api_format)
    body = (
        _create_body(source, outline, default_model)
        if outline
        else RequestBody(source, BodyOutline(api_format))
    )
    body.fallback = cause
    return body


def _create_body(source: Payload, outline: BodyOutline, default_model: str | None) -> RequestBody:
    name, _, suffix = (outline.model or "").partition(MODEL_SUFFIX_MARKER)
    body = RequestBody(source, outline, suffix)
    model = name or default_model or outline.model
    if model != outline.model:
        value = msgspec.json.encode(model)
        if outline.model_span:
            body.edits.append((outline.model_span, [value]))
        else:
            member = b'"model":%b%b' % (value, b"" if outline.is_empty else b",")
            body.edits.append((range(outline.start + 1, outline.start + 1), [member]))
    return body


async def _parse_in_worker(
    source: Payload, api_format: ApiFormat | None, default_model: str | None, buffers: Buffers
) -> RequestBody:
    encoding = detect_encoding(await source.with_segments([range(min(4, source.size))]).load_bytes())
    if encoding.startswith("utf-8"):
        return _create_body(source, await run_job(outline_body, source, api_format), default_model)
    transcoded = await buffers.store_bytes(await run_job(transcode_body, source, encoding, "utf-8"))
    body = _create_body(transcoded, await run_job(outline_body, transcoded, api_format), default_model)
    if body.edits:
        source = await buffers.store_bytes(await run_job(transcode_body, body.original, "utf-8", encoding))
    body.encoded_original = source
    body.fallback = "the request body is not UTF-8"
    return body


def _encode_value(value: object) -> Iterator[Segment]:
    """Encode as JSON. A `range` stands for those bytes of the request."""
    if isinstance(value, range):
        yield value
    elif isinstance(value, dict):
        yield b"{"
        for index, (name, member) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"", msgspec.json.encode(name))
            yield from _encode_value(member)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from _encode_value(item)
        yield b"]"
    else:
        yield msgspec.json.encode(value)
