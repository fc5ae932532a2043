"""Parse a request's JSON. Large inputs are parsed in a worker process, and large values become byte spans."""

import ctypes
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from treeshot.augmentation.additions import InsertionPoint
from treeshot.augmentation.api_formats import ApiFormat, get_conversation_field
from treeshot.augmentation.content_parts import ImageReference
from treeshot.augmentation.question_location import QuestionLocation, find_question
from treeshot.errors import BadInput
from treeshot.isolation.payload import Payload

_MAX_MODEL_BYTES = 8192
_MAX_COPIED_CHARACTERS = 64 * 1024
"""A longer image source is returned as a span of the body."""
_MAX_MESSAGE_FIELDS = 100
_MAX_SOURCE_DEPTH = 6
"""In a message, as in `content[0].content[0].source.data`."""
MAX_JSON_VALUES = 1_000_000
_SCAN_WINDOW_BYTES = 256 * 1024
_MODEL_MEMBER = re.compile(rb'"model"\s*+:\s*+("[^"]{0,%d}+"|null)' % _MAX_MODEL_BYTES)
_EMPTY_OBJECT = re.compile(rb"\{\s*\}")
_BOM = b"\xef\xbb\xbf"
_NONSTANDARD_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)|NaN|Infinity', re.DOTALL)
_ESCAPE = re.compile(rb"(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})|\\\\")
_BufferView = ctypes.c_void_p * 16
"""Large enough for a `Py_buffer`, whose first member is the address."""


class _JsonObject(Struct, gc=False):
    """Any JSON object. The decoder skips its members, which is much faster than decoding them."""


class _ChatSchema(Struct, gc=False):
    messages: list[_JsonObject]
    model: Raw = Raw()


class _ResponsesSchema(Struct, gc=False):
    input: str | list[_JsonObject] | None = None
    model: Raw = Raw()


class _InputFieldSchema(Struct, gc=False):
    input: Raw = Raw()


_SCHEMAS: dict[ApiFormat, type[_ChatSchema | _ResponsesSchema]] = {
    "chat": _ChatSchema,
    "anthropic": _ChatSchema,
    "responses": _ResponsesSchema,
}


class BodyOutline(Struct, frozen=True):
    """The properties of a body that the proxy needs for every request."""

    api_format: ApiFormat
    model: str | None = None
    model_span: range | None = None
    """None if there is no `model` field, or if it is a name that cannot have a suffix."""
    start: int = 0
    """The offset of the opening brace."""
    may_have_images: bool = False
    is_standard: bool = True
    """False for JSON that only lenient servers accept: a byte-order mark, NaN or an unpaired surrogate."""
    is_empty: bool = False


@dataclass(frozen=True, slots=True)
class LocatedQuestion:
    question: QuestionLocation
    """Its long image sources, and the non-text values in its insertion points, are spans of the body."""
    conversation_span: range
    messages: list[range] | str


def outline_body(data: bytes | bytearray, api_format: ApiFormat | None) -> BodyOutline:
    """Return the outline of `data`, or raise BadInput if no target would accept it.

    If `api_format` is None, it is inferred from the fields.
    """
    try:
        return outline_standard_body(data, api_format)
    except BadInput:
        return msgspec.structs.replace(
            outline_standard_body(_standardise_json(data), api_format), is_standard=False
        )


def scan_model_field(source: Payload, api_format: ApiFormat) -> BodyOutline | None:
    """Find the top-level `model` without parsing or validating, for a body that no worker has parsed.

    It runs in a thread. It reads a window at a time, so it needs little memory and releases the GIL often.
    Return None if `source` does not begin a JSON object in UTF-8.
    """

    def read_window(start: int, size: int) -> bytes:
        return bytes(source.with_segments([range(start, min(start + size, source.size))]).read_bytes())

    prefix = read_window(0, _SCAN_WINDOW_BYTES)
    if not prefix.removeprefix(_BOM).lstrip().startswith(b"{") or b"\0" in prefix:
        return None
    start = offset = prefix.index(b"{")
    depth = 0
    quote_count = 0

    def advance_scan(text: bytes) -> None:
        nonlocal depth, quote_count
        parts = text.split(b'"')
        syntax = b"".join(parts[quote_count % 2 :: 2])
        depth += syntax.count(b"{") - syntax.count(b"}")
        quote_count += len(parts) - 1

    while offset < source.size:
        raw_window = read_window(offset, _SCAN_WINDOW_BYTES + 2 * _MAX_MODEL_BYTES)
        window = raw_window.replace(b"\\\\", b"\1\2").replace(b'\\"', b"\1\2")
        end = _SCAN_WINDOW_BYTES + window.startswith(b"\2", _SCAN_WINDOW_BYTES)  # never inside an escape
        position = 0
        for member in _MODEL_MEMBER.finditer(window):
            if member.start() >= end:
                break
            advance_scan(window[position : member.start()])
            position = member.start()
            if depth == 1:
                model = _decode_as(raw_window[member.start(1) : member.end(1)], str | None, " in `model`")
                return BodyOutline(
                    api_format, model, range(offset + member.start(1), offset + member.end(1)), start
                )
        advance_scan(window[position:end])
        offset += end
    return BodyOutline(api_format, start=start, is_empty=_EMPTY_OBJECT.match(prefix, start) is not None)


def decode_json(data: bytes | bytearray) -> Any:
    """Decode all of `data`. `MAX_JSON_VALUES` bounds the memory of the result."""
    try:
        document = msgspec.json.decode(memoryview(data)[len(_BOM) if data.startswith(_BOM) else 0 :])
    except (ValueError, RecursionError) as error:
        raise BadInput(f"malformed request: the body is not valid JSON: {error}") from None
    values = [document]
    for value in values:
        if isinstance(value, dict | list):
            if len(values) + len(value) > MAX_JSON_VALUES:
                raise BadInput(f"the request body has more than {MAX_JSON_VALUES:,} JSON values")
            values += value.values() if isinstance(value, dict) else value
    return document


def transcode_body(data: bytes | bytearray, source_encoding: str, target_encoding: str) -> bytes:
    try:
        return data.decode(source_encoding).encode(target_encoding)
    except UnicodeError as error:
        raise BadInput(f"malformed request: {error}") from None


def locate_question(
    data: bytes | bytearray, outline: BodyOutline, for_evidence: bool
) -> LocatedQuestion | None:
    data = data if outline.is_standard else _standardise_json(data)
    question = find_question(_decode_as(data, dict[str, Any]), outline.api_format, for_evidence)
    if question is None:
        return None
    conversation = _decode_as(data, dict[str, Raw])[get_conversation_field(outline.api_format)]
    conversation_span = _get_span(conversation, data)
    messages = _decode_as(conversation, list[Raw] | str)
    if isinstance(messages, str):
        return LocatedQuestion(question, conversation_span, messages)
    spans: dict[str, range] = {}

    def locate_source(source: str) -> range | str:
        if span := _find_unescaped_string(source, data):
            return span
        if not spans:
            for message in messages[question.start : question.end]:
                _collect_long_strings(message, data, spans, _MAX_SOURCE_DEPTH)
        return spans.get(source, "")

    parts = tuple(
        ImageReference(locate_source(part.source)) if _is_long_image(part) else part  # type: ignore[union-attr,arg-type]
        for part in question.parts
    )

    def convert_to_spans(point: InsertionPoint) -> InsertionPoint:
        if point.message is None:
            return point
        return replace(point, message=_get_message_spans(messages[point.message_index], data))

    last_turn = question.last_turn
    evidence_point = (
        convert_to_spans(last_turn.evidence_point)
        if for_evidence
        else replace(last_turn.evidence_point, message=None)
    )
    question_with_spans = replace(
        question,
        parts=parts,
        shot_point=convert_to_spans(question.shot_point),
        last_turn=replace(last_turn, evidence_point=evidence_point),
    )
    return LocatedQuestion(
        question_with_spans, conversation_span, [_get_span(message, data) for message in messages]
    )


def outline_standard_body(data: bytes | bytearray, api_format: ApiFormat | None) -> BodyOutline:
    api_format = api_format or ("responses" if _decode_as(data, _InputFieldSchema).input else "chat")
    request = _decode_as(data, _SCHEMAS[api_format])
    if isinstance(request, _ChatSchema) and not request.messages:
        raise BadInput("malformed request: `messages` is empty")
    if len(request.model) > _MAX_MODEL_BYTES:
        raise BadInput(f"malformed request: `model` is longer than {_MAX_MODEL_BYTES:,} bytes")
    start = data.index(b"{")
    if not request.model:
        is_empty = _EMPTY_OBJECT.match(data, start) is not None
        return BodyOutline(api_format, None, None, start, b"image" in data, is_empty=is_empty)
    model = _decode_as(request.model, str | None, " in `model`")
    may_be_edited = not model or "@" in model
    return BodyOutline(
        api_format, model, _get_span(request.model, data) if may_be_edited else None, start, b"image" in data
    )


def _decode_as(data: bytes | bytearray | Raw, schema: Any, location: str = "") -> Any:
    try:
        return _get_decoder(schema).decode(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"malformed request: {error}{location}") from None


@cache
def _get_decoder(schema: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(schema, float_hook=float)  # with the hook, 1e999 is infinity and not an error


def _standardise_json(data: bytes | bytearray) -> bytes:
    """Return a copy for reading in which each nonstandard token is a standard one of the same length."""

    def replace_token(token: re.Match[bytes]) -> bytes:
        if not token[0].startswith(b'"'):
            return b"0e".ljust(len(token[0]), b"0")
        return _ESCAPE.sub(lambda escape: rb"\u003f" if escape[1] else escape[0], token[0])

    return _NONSTANDARD_TOKEN.sub(replace_token, b"   " + data[3:] if data.startswith(_BOM) else data)


def _get_span(value: Raw, data: bytes | bytearray) -> range:
    """Return the span of `value` in `data`. A `Raw` is a view of its source buffer, so addresses give the offset."""
    start = _get_address(value) - _get_address(data)
    assert 0 <= start <= len(data) - len(value)
    return range(start, start + len(value))


def _get_address(buffer: Raw | bytes | bytearray) -> int:
    view = _BufferView()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), view, 0)
    address = view[0] or 0
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def _get_first_byte(value: Raw) -> bytes:
    return bytes(memoryview(value)[:1])


def _is_long_image(part: str | ImageReference) -> bool:
    return isinstance(part, ImageReference) and len(part.source) > _MAX_COPIED_CHARACTERS


def _find_unescaped_string(text: str, data: bytes | bytearray) -> range | None:
    """Return the span of `text` with its quotes, if it was written without escapes, as most clients do."""
    if "\\" in text or '"' in text:
        return None
    encoded = text.encode()
    start = data.find(b'"' + encoded[:1024])
    end = start + 1 + len(encoded)
    is_match = start >= 0 and data.startswith(encoded, start + 1) and data.startswith(b'"', end)
    return range(start, end + 1) if is_match else None


def _collect_long_strings(value: Raw, data: bytes | bytearray, spans: dict[str, range], depth: int) -> None:
    if len(value) <= _MAX_COPIED_CHARACTERS:
        return
    first_byte = _get_first_byte(value)
    if first_byte == b'"':
        spans[_decode_as(value, str)] = _get_span(value, data)
    elif depth and first_byte in (b"[", b"{"):
        children = _decode_as(value, list[Raw] | dict[str, Raw])
        for child in children.values() if isinstance(children, dict) else children:
            _collect_long_strings(child, data, spans, depth - 1)


def _get_message_spans(message: Raw, data: bytes | bytearray) -> dict[str, Any]:
    """Return `message` with spans as its values, in a form into which content can be inserted."""
    fields = _decode_as(message, dict[str, Raw])
    if len(fields) > _MAX_MESSAGE_FIELDS or sum(map(len, fields)) > _MAX_COPIED_CHARACTERS:
        raise BadInput(f"the last user message has more than {_MAX_MESSAGE_FIELDS} fields, or too long names")
    references: dict[str, Any] = {name: _get_span(value, data) for name, value in fields.items()}
    content = fields.get("content", Raw(b"null"))
    if _get_first_byte(content) == b"[":
        references["content"] = [_get_span(part, data) for part in _decode_as(content, list[Raw])]
    elif _get_first_byte(content) in (b'"', b"n"):
        references["content"] = _decode_as(content, str | None)
    return references
