"""A LiteLLM provider/model as the target."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import msgspec
from pydantic import SecretStr
from pydantic_core import to_json

from treeshot.models.remote.litellm_import import load_litellm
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

# LiteLLM honours arguments such as api_base and mock_response, so client fields are allowlisted.
_COMMON_FIELDS = """parallel_tool_calls prompt_cache_key safety_identifier service_tier store stream stream_options
    temperature tool_choice tools top_logprobs top_p user"""
_ROUTES = {
    "/chat/completions": (
        "acompletion",
        f"""{_COMMON_FIELDS} audio frequency_penalty function_call functions logit_bias logprobs
        max_completion_tokens max_tokens messages modalities n prediction presence_penalty reasoning_effort
        response_format seed stop thinking top_k verbosity web_search_options""",
    ),
    "/responses": (
        "aresponses",
        f"""{_COMMON_FIELDS} include input instructions max_output_tokens max_tool_calls previous_response_id
        reasoning text truncation""",
    ),
    "/messages": (
        "anthropic_messages",
        """cache_control max_tokens messages output_config output_format service_tier stop_sequences stream system
        temperature thinking tool_choice tools top_k top_p""",
    ),
}


class ProviderTarget:
    def __init__(self, model: str, api_key: SecretStr | None) -> None:
        self._model = model
        self._api_key = api_key.get_secret_value() if api_key else None
        self._litellm: Any = None

    @asynccontextmanager
    async def __call__(self, request: UpstreamRequest) -> AsyncIterator[UpstreamResponse]:
        if (models_response := create_models_response(request, self._model)) is not None:
            yield models_response
            return
        if request.method != "POST" or request.path not in _ROUTES:
            raise HTTPError(
                404,
                "a LiteLLM target serves /v1/chat/completions, /v1/responses, /v1/messages and /v1/models",
            )
        self._litellm = self._litellm or await asyncio.to_thread(load_litellm)
        function_name, field_names = _ROUTES[request.path]
        body = await decode_payload(request.body, dict[str, Any])
        fields = {name: body[name] for name in field_names.split() if body.get(name) is not None}
        _reject_gateway_tools(fields.get("tools"))
        if request.path == "/messages" and not {"max_tokens", "messages"} <= fields.keys():
            raise HTTPError(400, "`max_tokens` and `messages` are required")
        with self._translate_errors():
            result = await getattr(self._litellm, function_name)(
                model=self._model, api_key=self._api_key, num_retries=0, max_retries=0, **fields
            )
        if not hasattr(result, "__anext__"):
            yield create_json_response(_serialize_result(result))
            return
        try:
            with self._translate_errors():  # some providers connect only here, before the status is sent
                first_chunk = await anext(result, None)
            yield create_stream_response(self._stream_events(first_chunk, result, request.path))
        finally:
            if hasattr(result, "aclose"):
                await result.aclose()

    async def _stream_events(self, chunk: Any, chunks: AsyncIterator[Any], path: str) -> AsyncIterator[bytes]:
        is_anthropic = path == "/messages"
        try:
            while chunk is not None:
                yield _encode_chunk(chunk, path)
                with self._translate_errors():
                    chunk = await anext(chunks, None)
        except HTTPError as error:
            event = encode_event(create_error_body(error, is_anthropic=is_anthropic))
            yield b"event: error\n" + event if is_anthropic else event
        else:
            if not is_anthropic:
                yield DONE_EVENT

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        import openai  # every LiteLLM error is an OpenAIError

        try:
            yield
        except openai.OpenAIError as error:
            message = str(getattr(error, "message", error)).partition("\nTraceback")[0]
            message = message.replace(self._api_key, "***") if self._api_key else message
            status = getattr(error, "status_code", 502)
            retry_after = (getattr(error, "litellm_response_headers", None) or {}).get("retry-after")
            raise HTTPError(status if status >= 400 else 502, message, retry_after=retry_after) from None


def _encode_chunk(chunk: Any, path: str) -> bytes:
    if path == "/messages":  # LiteLLM yields encoded events
        return bytes(chunk)
    event = encode_event(_serialize_result(chunk, exclude_none=True))
    if path == "/responses":
        return b"event: %b\n%b" % (getattr(chunk.type, "value", chunk.type).encode(), event)
    return event


def _serialize_result(result: Any, **options: bool) -> msgspec.Raw:
    if isinstance(result, dict):  # an Anthropic message, to which LiteLLM adds private fields
        fields = {name: value for name, value in result.items() if not name.startswith("_")}
        return msgspec.Raw(to_json(fields))
    return msgspec.Raw(result.model_dump_json(warnings=False, **options).encode())


def _reject_gateway_tools(tools: object) -> None:
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and str(tool.get("server_url", "")).startswith("litellm_proxy"):
            raise HTTPError(400, "tools that a LiteLLM gateway runs are not available through treeshot")
