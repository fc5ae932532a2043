"""Send a chat request through the proxy's own target classes, and extract the reply."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import msgspec

from treeshot.augmentation.image_loader import ImageLoader
from treeshot.errors import TreeshotError
from treeshot.isolation.payload import Payload
from treeshot.models.contract import ModelError, ModelUnavailable
from treeshot.models.embedded import EmbeddedModel
from treeshot.models.remote.client import REJECTION_STATUSES, build_model_error
from treeshot.models.remote.completions import PROBE_GREETING, decode_response
from treeshot.models.remote.openai_compatible import OpenAICompatibleModel
from treeshot.proxy.protocol.upstream import Target, UpstreamRequest, get_error_status
from treeshot.proxy.targets.embedded import EmbeddedTarget
from treeshot.proxy.targets.provider import ProviderTarget
from treeshot.proxy.targets.relay import RelayTarget
from treeshot.proxy.targets.target_kind import get_target_kind
from treeshot.runtime import Runtime
from treeshot.text.control_tokens import strip_thinking

_LENGTH_FIELDS = "max_tokens", "max_completion_tokens"
_REJECTED_PARAMETER = re.compile(r'"param":\s*"(\w{1,60})"')


@dataclass(frozen=True, slots=True)
class TargetReply:
    text: str = ""
    """The arguments of the first tool call, or else the content without its thinking block."""
    token_count: int = 0
    is_truncated: bool = False
    has_thinking: bool = False


class _FunctionCall(msgspec.Struct):
    arguments: str | dict[str, Any] = ""


class _ToolCall(msgspec.Struct):
    function: _FunctionCall | None = None


class _ReplyMessage(msgspec.Struct):
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _FunctionCall | None = None


class _ReplyChoice(msgspec.Struct):
    message: _ReplyMessage
    finish_reason: str | None = None


class _TokenDetails(msgspec.Struct):
    reasoning_tokens: int | None = None


class _ReplyUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: _TokenDetails | None = None


class _ReplyBody(msgspec.Struct):
    choices: list[_ReplyChoice]
    usage: _ReplyUsage | None = None


class TargetClient:
    """An async context manager. Calls raise ModelError for a rejection, and ModelUnavailable for an outage."""

    def __init__(self, runtime: Runtime, image_loader: ImageLoader) -> None:
        self._settings = runtime.settings
        self._model = runtime.models.target
        self._target = _create_target(runtime, image_loader)
        self._is_remote = not isinstance(self._target, EmbeddedTarget)
        self._default_fields: dict[str, Any] = {"max_tokens": self._settings.reply_tokens, "temperature": 0}
        self._is_probed = not self._is_remote
        self._probe_lock = asyncio.Lock()
        self._is_reasoning_model = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if isinstance(self._target, RelayTarget):
            await self._target.aclose()

    async def send_request(self, body: Mapping[str, Any]) -> TargetReply:
        """Send `body` unchanged, except that a missing `model` is read from the server."""
        if not body.get("model") and isinstance(self._model, OpenAICompatibleModel):
            body = {**body, "model": await self._model.resolve_model_name()}
        return _parse_reply(await self._post_json(msgspec.json.encode(body)))

    async def send_with_defaults(self, body: Mapping[str, Any]) -> TargetReply:
        """Send `body` with temperature 0 and a limit of `reply_tokens`, as far as the target accepts them.

        A reasoning model gets no limit, because its thinking counts against it.
        """
        fields = self._get_default_fields()
        try:
            reply = await self.send_request({**body, **fields})
        except ModelUnavailable:
            raise
        except ModelError:
            await self._probe_default_fields(body.get("model"))
            if fields == self._get_default_fields():
                raise
            return await self.send_with_defaults(body)
        if self._is_remote and (reply.has_thinking or (reply.is_truncated and not reply.text)):
            self._is_reasoning_model = True
        if reply.is_truncated and fields != self._get_default_fields():
            return await self.send_with_defaults(body)
        return reply

    def _get_default_fields(self) -> dict[str, Any]:
        excluded_names = _LENGTH_FIELDS if self._is_reasoning_model else ()
        return {name: value for name, value in self._default_fields.items() if name not in excluded_names}

    async def _probe_default_fields(self, model: str | None) -> None:
        """Find the accepted fields with a minimal prompt, so that a rejected prompt does not change them."""
        greeting = {"model": model, "messages": [turn.to_openai() for turn in PROBE_GREETING]}
        limits = [{name: self._settings.reply_tokens} for name in _LENGTH_FIELDS]
        candidates = [limit | sampling for limit in (*limits, {}) for sampling in ({"temperature": 0}, {})]
        async with self._probe_lock:
            if self._is_probed:
                return
            for fields in candidates:
                try:
                    await self.send_request(greeting | fields)
                except ModelUnavailable:
                    raise
                except ModelError:
                    continue
                self._default_fields = fields
                break
            self._is_probed = True

    async def _post_json(self, data: bytes) -> bytes:
        headers = [(b"content-type", b"application/json")]
        request = UpstreamRequest("POST", "/chat/completions", "", headers, Payload.from_bytes(data))
        timeout = self._settings.model_timeout_ms / 1000 if self._is_remote else None
        try:
            async with asyncio.timeout(timeout), self._target(request) as response:
                chunks = [response.body]
                if response.remaining_chunks is not None:
                    chunks += [chunk async for chunk in response.remaining_chunks]
        except TimeoutError:
            raise ModelUnavailable(
                f"the target did not respond within model_timeout_ms ({self._settings.model_timeout_ms})"
            ) from None
        except TreeshotError as error:
            status = get_error_status(error)
            if isinstance(self._target, ProviderTarget):  # the provider's message may quote the prompt
                raise build_model_error("target", status, str(error)) from None
            raise (ModelError if status in REJECTION_STATUSES else ModelUnavailable)(str(error)) from None
        response_body = b"".join(chunks)
        if response.status != 200:
            raise _build_response_error(response.status, response_body.decode(errors="replace"))
        return response_body


def _create_target(runtime: Runtime, image_loader: ImageLoader) -> Target:
    settings = runtime.settings
    match get_target_kind(settings):
        case "url":
            return RelayTarget(str(settings.target), settings.target_api_key)
        case "provider":
            return ProviderTarget(str(settings.target), settings.target_api_key)
        case "embedded":
            ready = asyncio.Event()
            ready.set()
            return EmbeddedTarget(cast(EmbeddedModel, runtime.models.target), image_loader, ready)


def _build_response_error(status: int, message: str) -> ModelError:
    error = build_model_error("target", status, message)
    parameter = _REJECTED_PARAMETER.search(message)
    return type(error)(f"{error}, for the parameter {parameter[1]}" if parameter else str(error))


def _parse_reply(response_body: bytes) -> TargetReply:
    completion = decode_response("target", response_body, _ReplyBody)
    if not completion.choices:
        raise ModelError("the target returned no choices")
    choice = completion.choices[0]
    message = choice.message
    usage = completion.usage or _ReplyUsage()
    content = message.content or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if part.get("type") == "text")
    text = strip_thinking(content)
    reasoning_tokens = (usage.completion_tokens_details or _TokenDetails()).reasoning_tokens
    has_thinking = bool(text != content or message.reasoning_content or message.reasoning or reasoning_tokens)
    if call := (message.tool_calls[0].function if message.tool_calls else message.function_call):
        text = (
            call.arguments
            if isinstance(call.arguments, str)
            else msgspec.json.encode(call.arguments).decode()
        )
    token_count = (usage.prompt_tokens or 0) + (usage.completion_tokens or 0)
    return TargetReply(text.strip(), token_count, choice.finish_reason == "length", has_thinking)
