"""A mock of Anthropic's Messages API that validates each request, and request builders for the official client."""

import base64
import io
import json
import re
from typing import Literal

import anthropic
import PIL.Image
from aiohttp import web
from pydantic import BaseModel, Field

from tests.support import harness
from tests.support.fakes import make_image

MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "m",
    "content": [{"type": "text", "text": "ok"}],
    "stop_reason": "end_turn",
    "stop_sequence": None,
    "usage": {"input_tokens": 5, "output_tokens": 1},
}
EVENTS = [
    {"type": "message_start", "message": MESSAGE | {"content": [], "stop_reason": None}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "ok"}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
    {"type": "message_stop"},
]


class _Block(BaseModel, extra="forbid", strict=True):
    cache_control: dict | None = None


class _TextBlock(_Block):
    type: Literal["text"]
    text: str = Field(pattern=r"\S")


class _ImageSource(BaseModel, extra="forbid"):
    type: Literal["base64"]
    media_type: str
    data: str

    def model_post_init(self, _):
        assert (
            PIL.Image.open(io.BytesIO(base64.b64decode(self.data))).get_format_mimetype() == self.media_type
        )


class _ImageBlock(_Block):
    type: Literal["image"]
    source: _ImageSource


class _ToolUseBlock(_Block):
    type: Literal["tool_use"]
    id: str = Field(pattern=re.compile(r"^[\w-]+$", re.ASCII))
    name: str
    input: dict


class _ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[_TextBlock | _ImageBlock]


class _Message(BaseModel, extra="forbid"):
    role: Literal["user", "assistant"]
    content: str | list[_TextBlock | _ImageBlock | _ToolUseBlock | _ToolResultBlock] = Field(min_length=1)


def validate_messages(messages):
    """Raise unless every block is valid, roles alternate, and each tool call is directly followed by its result."""
    pending_ids = []
    all_ids = []
    for index, message in enumerate(map(_Message.model_validate, messages)):
        assert message.role == ("user", "assistant")[index % 2], f"messages.{index}: roles must alternate"
        blocks = [] if isinstance(message.content, str) else message.content
        result_ids = [getattr(block, "tool_use_id", None) for block in blocks]
        assert result_ids[: len(pending_ids)] == pending_ids, f"messages.{index}: missing tool_result"
        assert not any(result_ids[len(pending_ids) :]), f"messages.{index}: unexpected tool_result"
        pending_ids = [block.id for block in blocks if block.type == "tool_use"]
        all_ids += pending_ids
    assert len(set(all_ids)) == len(all_ids), "tool_use ids must be unique"


def create_error(message):
    error = {"type": "invalid_request_error", "message": message}
    return web.json_response({"type": "error", "error": error}, status=400)


async def handle_messages(request, recorded):
    if request.path != "/v1/messages":
        return await harness.handle_default(request, recorded)
    try:
        validate_messages(recorded.json["messages"])
    except (AssertionError, ValueError) as error:
        return create_error(str(error))
    if not recorded.json.get("stream"):
        return web.json_response(MESSAGE)
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in EVENTS)
    return web.Response(text=body, content_type="text/event-stream")


async def reject_shots(request, recorded):
    if len(recorded.json["messages"]) > 1:
        return create_error("prompt is too long")
    return await handle_messages(request, recorded)


def create_client(server, api_key="client-key"):
    http_client = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    return anthropic.AsyncAnthropic(
        base_url=server.url, api_key=api_key, max_retries=0, http_client=http_client
    )


def make_image_block(data=None):
    encoded = base64.b64encode(data or make_image()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}


def make_text_block(text=harness.QUESTION, **fields):
    return {"type": "text", "text": text, **fields}


def make_request(*messages, **fields):
    question = {"role": "user", "content": [make_image_block(), make_text_block()]}
    return {"model": "m", "max_tokens": 100, "messages": list(messages or [question]), **fields}
