"""The embedded model as the target: a small OpenAI chat server."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from treeshot.augmentation.content_parts import MAX_PARTS, extract_parts, filter_images
from treeshot.augmentation.image_loader import ImageLoader
from treeshot.errors import BadInput, TreeshotError
from treeshot.models.contract import ModelError, ModelUnavailable, Sampling, Token, Usage
from treeshot.models.embedded import EmbeddedModel
from treeshot.models.embedded.stream_chunks import StreamChunk
from treeshot.proxy.protocol.upstream import (
    DONE_EVENT,
    HTTPError,
    UpstreamRequest,
    UpstreamResponse,
    create_error_body,
    create_json_response,
    create_models_response,
    create_stream_response,
    decode_payload,
    encode_event,
)
from treeshot.types import Prompt, Role

DEFAULT_MAX_TOKENS = 512
MAX_IMAGES = 32

_PositiveInt = Annotated[int, Meta(ge=1)]


class _ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]] | None = None


class _JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def get_schema(self) -> str | None:
        """Return the reply's JSON Schema as text, or None for a text reply."""
        if self.type == "text":
            return None
        return json.dumps((self.json_schema and self.json_schema.schema) or {"type": "object"})


class _ChatRequest(Struct):
    messages: list[_ChatMessage]
    max_tokens: _PositiveInt | None = None
    max_completion_tokens: _PositiveInt | None = None
    n: Annotated[int, Meta(ge=1, le=16)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: str | Annotated[list[str], Meta(max_length=16)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: _ResponseFormat | None = None
    tools: list[Any] | None = None
    functions: list[Any] | None = None
    tool_choice: Any = None

    def get_sampling(self) -> Sampling:
        """Return the sampling parameters. The default is greedy, which is most accurate for a small model."""
        max_tokens = self.max_completion_tokens or self.max_tokens or DEFAULT_MAX_TOKENS
        top_logprobs = max(self.top_logprobs or 0, 1) if self.logprobs else 0
        return Sampling(
            max_tokens,
            self.n or 1,
            self.temperature or 0,
            self.top_p or 1,
            self.seed,
            top_logprobs,
            json_schema=self.response_format.get_schema() if self.response_format else None,
        )

    def get_stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))


class EmbeddedTarget:
    def __init__(self, model: EmbeddedModel, image_loader: ImageLoader, ready: asyncio.Event) -> None:
        self._model = model
        self._image_loader = image_loader
        self._ready = ready

    @asynccontextmanager
    async def __call__(self, request: UpstreamRequest) -> AsyncIterator[UpstreamResponse]:
        await self._ready.wait()
        if (models_response := create_models_response(request, self._model.name)) is not None:
            yield models_response
            return
        if (request.method, request.path) != ("POST", "/chat/completions"):
            raise HTTPError(
                404, "the embedded model serves /v1/chat/completions and /v1/models; set --target"
            )
        chat_request = await decode_payload(request.body, _ChatRequest)
        prompt = await self._build_prompt(chat_request)
        sampling = chat_request.get_sampling()
        async with aclosing(self._model.stream(prompt, sampling)) as stream:
            chunks = _truncate_at_stop(stream, chat_request.get_stop_strings(), sampling.n)
            try:
                first_chunk = await anext(chunks)
            except ModelError as error:
                raise HTTPError(503 if isinstance(error, ModelUnavailable) else 400, str(error)) from None
            metadata = {
                "id": f"chatcmpl-{uuid.uuid4().hex}",
                "created": int(time.time()),
                "model": self._model.name,
            }
            if chat_request.stream:
                yield create_stream_response(_stream_events(chat_request, metadata, first_chunk, chunks))
            else:
                yield create_json_response(
                    metadata
                    | _build_completion(
                        chat_request, [first_chunk, *[stream_chunk async for stream_chunk in chunks]]
                    )
                )

    async def _build_prompt(self, chat_request: _ChatRequest) -> Prompt:
        if (chat_request.tools or chat_request.functions) and chat_request.tool_choice != "none":
            raise BadInput("the embedded model cannot call tools; set --target to a model that can")
        if (
            len(chat_request.messages) > MAX_PARTS
            or sum(
                len(message.content) for message in chat_request.messages if isinstance(message.content, list)
            )
            > MAX_PARTS
        ):
            raise BadInput(f"the embedded model takes at most {MAX_PARTS:,} messages or content parts")
        messages = [
            (message, extract_parts({"content": message.content})) for message in chat_request.messages
        ]
        if sum(len(filter_images(parts)) for _, parts in messages) > MAX_IMAGES:
            raise BadInput(f"the embedded model takes at most {MAX_IMAGES} images a request")
        turns = []
        for message, parts in messages:
            if isinstance(message.content, list) and len(parts) < sum(
                part.get("text") != "" for part in message.content
            ):
                raise BadInput("the embedded model reads only text and image parts")
            role: Role = "system" if message.role == "developer" else message.role
            turns.append(await self._image_loader.load_turn(role, parts))
        return tuple(turns)


async def _truncate_at_stop(
    chunks: AsyncIterator[StreamChunk], stop_strings: Sequence[str], choice_count: int
) -> AsyncIterator[StreamChunk]:
    """End each choice before its first stop string, buffering text that may be a prefix of one."""
    buffered_text = dict.fromkeys(range(choice_count), "")
    async for stream_chunk in chunks:
        if stream_chunk.index not in buffered_text:
            continue
        text = buffered_text[stream_chunk.index] + stream_chunk.text
        finish = stream_chunk.finish_reason
        if stop_offsets := [text.find(stop) for stop in stop_strings if stop in text]:
            text = text[: min(stop_offsets)]
            finish = "stop"
        prefix_offsets = (
            offset
            for offset in range(len(text))
            if any(stop.startswith(text[offset:]) for stop in stop_strings)
        )
        end_offset = len(text) if finish else next(prefix_offsets, len(text))
        buffered_text[stream_chunk.index] = text[end_offset:]
        if finish:
            del buffered_text[stream_chunk.index]
        yield replace(stream_chunk, text=text[:end_offset], finish_reason=finish)
        if not buffered_text:
            return


def _build_completion(chat_request: _ChatRequest, chunks: Sequence[StreamChunk]) -> dict[str, Any]:
    choices = []
    for index in range(chat_request.n or 1):
        choice_chunks = [stream_chunk for stream_chunk in chunks if stream_chunk.index == index]
        message = {
            "role": "assistant",
            "content": "".join(stream_chunk.text for stream_chunk in choice_chunks),
        }
        choices.append({"message": message, **_build_choice(chat_request, choice_chunks)})
    return {"object": "chat.completion", "choices": choices, "usage": _build_usage(chunks[-1].usage)}


async def _stream_events(
    chat_request: _ChatRequest,
    metadata: dict[str, Any],
    first_chunk: StreamChunk,
    remaining_chunks: AsyncIterator[StreamChunk],
) -> AsyncIterator[bytes]:
    metadata = metadata | {"object": "chat.completion.chunk"}
    started_indices: set[int] = set()

    def encode_chunk(stream_chunk: StreamChunk) -> bytes:
        delta = ({} if stream_chunk.index in started_indices else {"role": "assistant"}) | {
            "content": stream_chunk.text
        }
        started_indices.add(stream_chunk.index)
        return encode_event(
            metadata | {"choices": [{"delta": delta, **_build_choice(chat_request, [stream_chunk])}]}
        )

    yield encode_chunk(last_chunk := first_chunk)
    try:
        async for last_chunk in remaining_chunks:
            yield encode_chunk(last_chunk)
    except TreeshotError as error:
        yield encode_event(create_error_body(error))
        return
    if (chat_request.stream_options or {}).get("include_usage"):
        yield encode_event(metadata | {"choices": [], "usage": _build_usage(last_chunk.usage)})
    yield DONE_EVENT


def _build_choice(chat_request: _ChatRequest, chunks: Sequence[StreamChunk]) -> dict[str, Any]:
    tokens = [
        _build_token_logprobs(stream_chunk.token, chat_request.top_logprobs or 0)
        for stream_chunk in chunks
        if stream_chunk.token
    ]
    logprobs = {"content": tokens} if chat_request.logprobs else None
    return {"index": chunks[-1].index, "logprobs": logprobs, "finish_reason": chunks[-1].finish_reason}


def _build_token_logprobs(token: Token, top_logprobs: int) -> dict[str, Any]:
    def build_entry(text: str, logprob: float) -> dict[str, Any]:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    top_tokens = sorted(token.top.items(), key=lambda item: -item[1])[:top_logprobs]
    return build_entry(token.text, token.logprob) | {
        "top_logprobs": [build_entry(*item) for item in top_tokens]
    }


def _build_usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
