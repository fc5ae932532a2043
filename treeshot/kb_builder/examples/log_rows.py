"""Convert a logged request and its response, of the chat completions or Responses API, to a chat row."""

from collections.abc import Mapping
from typing import Any

from treeshot.errors import BadInput
from treeshot.kb_builder.examples.columns import decode_json_object, format_value

_RESPONSES_SHARED_FIELDS = ("model", "temperature", "top_p", "parallel_tool_calls")


def get_logged_request(row: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the request body if `row` is a log row, and otherwise None."""
    request = _unwrap_body(row.get("request"))
    return request if request and (request.get("messages") or request.get("input")) else None


def convert_log_row(row: Mapping[str, Any], request: Mapping[str, Any]) -> dict[str, Any]:
    """Return `request` as a chat completion request whose last message is the logged response.

    Raise BadInput with the cause if the response is an error, or is missing or incomplete.
    """
    response = _unwrap_body(row.get("response")) or {}
    if error := response.get("error") or row.get("error"):
        cause = error.get("message", error) if isinstance(error, Mapping) else error
        raise BadInput(f"the response is an error: {format_value(cause)}")
    if not request.get("messages"):
        request = _convert_responses_request(request)
    if response.get("choices"):
        reply = _get_chat_reply(response)
    elif response.get("output") or response.get("status"):
        reply = _get_responses_reply(response)
    else:
        raise BadInput(
            "the response must be a complete chat completion or Responses object, "
            f"not {format_value(row.get('response'))}"
        )
    if refusal := reply.get("refusal"):
        raise BadInput(f"the response is a refusal: {format_value(refusal)}")
    if not any(reply.get(name) for name in ("content", "tool_calls", "function_call")):
        raise BadInput("the response has neither text nor a tool call")
    messages = [*require_objects(request["messages"], "messages"), {**reply, "role": "assistant"}]
    return {**request, "messages": messages}


def require_objects(value: Any, field_name: str) -> list[Mapping[str, Any]]:
    """Return `value` as a list of objects, which is empty if `value` is None. Raise BadInput otherwise."""
    if value is None:
        return []
    if not isinstance(value, list | tuple) or not all(isinstance(item, Mapping) for item in value):
        raise BadInput(f"{field_name} must be a list of objects, not {format_value(value)}")
    return list(value)


def _unwrap_body(value: Any) -> Mapping[str, Any] | None:
    """Return the object in `value`, or its `body` if it has one, as in the Batch API's files."""
    envelope = decode_json_object(value)
    return envelope and (decode_json_object(envelope.get("body")) or envelope)


def _get_chat_reply(response: Mapping[str, Any]) -> Mapping[str, Any]:
    choice = require_objects(response["choices"], "the response's choices")[0]
    if choice.get("finish_reason") in ("length", "content_filter"):
        raise BadInput(f"the response is incomplete: its finish_reason is {choice['finish_reason']!r}")
    return decode_json_object(choice.get("message")) or {}


def _get_responses_reply(response: Mapping[str, Any]) -> Mapping[str, Any]:
    if (status := response.get("status")) not in (None, "completed"):
        details = format_value(response.get("incomplete_details"))
        raise BadInput(
            f"the response is incomplete: its status is {format_value(status)}, with details {details}"
        )
    items = require_objects(response.get("output"), "the response's output")
    messages = [item for item in items if item.get("type") == "message"]
    parts = require_objects(messages[-1].get("content"), "a message's content") if messages else []
    return {
        "content": parts,
        "refusal": next((part["refusal"] for part in parts if part.get("refusal")), None),
        "tool_calls": [_convert_tool_call(item) for item in items if item.get("type") == "function_call"],
    }


def _convert_responses_request(request: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("previous_response_id", "conversation", "prompt"):
        if request.get(name):
            raise BadInput(f"the request has `{name}`, so part of its input is not in the log")
    items = request["input"]
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    for item in (
        [{"role": "user", "content": items}] if isinstance(items, str) else require_objects(items, "input")
    ):
        match item.get("type") or "message":
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call":
                if not (messages and "tool_calls" in messages[-1]):
                    messages.append({"role": "assistant", "tool_calls": []})
                messages[-1]["tool_calls"].append(_convert_tool_call(item))
            case "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
                )
            case "reasoning":
                pass
            case item_type:
                raise BadInput(
                    f"the input has an item of type {format_value(item_type)}, which is not supported"
                )
    text_options = decode_json_object(request.get("text")) or {}
    converted_request = {name: request.get(name) for name in _RESPONSES_SHARED_FIELDS} | {
        "messages": messages,
        "max_completion_tokens": request.get("max_output_tokens"),
        "reasoning_effort": (decode_json_object(request.get("reasoning")) or {}).get("effort"),
        "response_format": _nest_fields(text_options.get("format"), "json_schema"),
        "tools": [_nest_fields(tool, "function") for tool in require_objects(request.get("tools"), "tools")]
        or None,
        "tool_choice": _nest_fields(request.get("tool_choice"), "function"),
    }
    return {name: value for name, value in converted_request.items() if value is not None}


def _convert_tool_call(item: Mapping[str, Any]) -> dict[str, Any]:
    function = {"name": item.get("name"), "arguments": item.get("arguments")}
    return {"id": item.get("call_id"), "type": "function", "function": function}


def _nest_fields(value: Any, type_name: str) -> Any:
    """Convert `{"type": type_name, ...}` to the chat completions form `{"type": type_name, type_name: {...}}`."""
    if not isinstance(value, Mapping) or value.get("type") != type_name:
        return value
    return {"type": type_name, type_name: {name: item for name, item in value.items() if name != "type"}}
