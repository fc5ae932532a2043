"""Convert a chat row to question and answer fields, and to the request that it answers."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treeshot.errors import BadInput
from treeshot.kb_builder.examples.choices import get_question_without_choices
from treeshot.kb_builder.examples.columns import (
    RowFields,
    decode_json_object,
    format_json_object,
    format_value,
    is_blank,
    parse_list,
    parse_text,
)
from treeshot.kb_builder.examples.image_resolver import strip_image_markers
from treeshot.kb_builder.examples.log_rows import require_objects
from treeshot.prompts import question_parser
from treeshot.text import answer_matching
from treeshot.types import Turn

_REQUEST_FIELDS = (
    "response_format",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "functions",
    "function_call",
)
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "developer": "system", "function": "tool"}
_ANSWER_MARKER = re.compile(r"(?i)\\boxed|\banswer(?:\s+is\b|\**\s*:)")
_CODE_FENCE = re.compile(r"(?is)```(?:json)?(.*)```")


@dataclass(slots=True)
class _ChatRowMessage:
    role: str
    text: str = ""
    images: list[Any] = field(default_factory=list)
    tool_calls: list[Mapping[str, Any]] = field(default_factory=list)
    """The `function` object of each call."""
    request_message: dict[str, Any] = field(default_factory=dict)
    """The message in the chat completions format. Its image parts have no URL."""


def flatten_chat_row(fields: RowFields, logged_request: Mapping[str, Any] | None = None) -> RowFields:
    """Return the fields of the example formed by the last exchange of `logged_request` or the `messages` field.

    Earlier exchanges and tool results become the hint. The answer is the last assistant message's text, or
    the arguments of its tool call.
    """
    extra_fields = dict(fields.extra)
    request = dict(
        logged_request or _get_request_fields(extra_fields) | {"messages": fields.recognised["messages"]}
    )
    messages = [_parse_message(item) for item in parse_list(request["messages"])]
    reply_indexes = [
        index
        for index, message in enumerate(messages)
        if message.role == "assistant" and (message.text or message.tool_calls)
    ]
    if not reply_indexes or (logged_request and reply_indexes[-1] != len(messages) - 1):
        raise BadInput("the messages contain no assistant message with text or a tool call")
    reply = messages[reply_indexes[-1]]
    messages = messages[: reply_indexes[-1]]
    start = max((index + 1 for index in reply_indexes[:-1] if not messages[index].tool_calls), default=0)
    system_prompt = "\n".join(message.text for message in messages if message.role == "system")
    question = "\n".join(
        message.text for message in messages[start:] if message.role == "user" and message.text
    )
    recognised_fields = {
        name: value
        for name, value in fields.recognised.items()
        if name in ("id", "image", "reasoning", "system", "schema")
    }
    extra_fields |= {
        name: value
        for name, value in fields.recognised.items()
        if name not in (*recognised_fields, "messages")
    }
    parsed_fields = _parse_reply(question or system_prompt, reply, request) | {
        "image": [image for message in messages for image in message.images],
        "system": system_prompt,
        "hint": "\n".join(
            line
            for index, message in enumerate(messages)
            if message.role != "system" and (index < start or message.role != "user")
            for line in _format_hint_lines(message)
        ),
    }
    return RowFields(
        recognised_fields | {name: value for name, value in parsed_fields.items() if value},
        extra_fields | {"answer_form": "text"},
        request | {"messages": [message.request_message for message in messages]},
    )


def attach_images(request: Mapping[str, Any], urls: Sequence[str]) -> dict[str, Any]:
    """Return a copy of the `request` of `flatten_chat_row`, with `urls` in its image parts.

    If the images came from a column instead, they precede the text of the first user message.
    """
    request = copy.deepcopy(dict(request))
    messages = request["messages"]
    parts = [
        part for message in messages if isinstance(message["content"], list) for part in message["content"]
    ]
    image_parts = [part for part in parts if part["type"] == "image_url"]
    for part, url in zip(image_parts, urls, strict=False):
        part["image_url"]["url"] = url
    if urls and not image_parts:
        if not any(message["role"] == "user" for message in messages):
            messages.append({"role": "user", "content": ""})
        message = next(message for message in messages if message["role"] == "user")
        text = strip_image_markers(message["content"] or "", len(urls))
        message["content"] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        message["content"] += [{"type": "text", "text": text}] if text else []
    return request


def _get_request_fields(extra_fields: dict[str, Any]) -> dict[str, Any]:
    """Return the request's fields, decoding those that a table stores as JSON text."""
    values = {name: extra_fields.get(name) for name in _REQUEST_FIELDS}
    return {
        name: parse_list(value) if name in ("tools", "functions") else decode_json_object(value) or value
        for name, value in values.items()
        if not is_blank(value)
    }


def _format_hint_lines(message: _ChatRowMessage) -> list[str]:
    calls = [f"{call.get('name')}({call.get('arguments')})" for call in message.tool_calls]
    return [f"{message.role.title()}: {text}" for text in (message.text, *calls) if text]


def _parse_reply(question: str, reply: _ChatRowMessage, request: Mapping[str, Any]) -> dict[str, Any]:
    if reply.tool_calls:
        return {"question": question} | _parse_tool_call(reply.tool_calls, request)
    response_format = decode_json_object(request.get("response_format")) or {}
    schema = (decode_json_object(response_format.get("json_schema")) or {}).get("schema")
    answer = match[1].strip() if (match := _CODE_FENCE.fullmatch(reply.text)) else reply.text
    if decode_json_object(answer) is not None:
        return {"question": question, "answer": answer, "schema": schema}
    if response_format.get("type") in ("json_schema", "json_object"):
        raise BadInput(
            f"the response_format requires a JSON object, but the answer is {format_value(reply.text)}"
        )
    return _parse_exchange(question, reply.text)


def _parse_tool_call(calls: Sequence[Mapping[str, Any]], request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of the only call in `calls` as the answer, and its tool's parameters as the schema."""
    if len(calls) > 1:
        raise BadInput(f"the last assistant message has {len(calls)} tool calls, but an answer is one call")
    [call] = calls
    if (arguments := decode_json_object(call.get("arguments"))) is None:
        raise BadInput(
            f"the tool call's arguments must be a JSON object, not {format_value(call.get('arguments'))}"
        )
    tools = require_objects(request.get("tools") or request.get("functions"), "tools")
    functions = [decode_json_object(tool.get("function")) or tool for tool in tools]
    function = next((function for function in functions if function.get("name") == call.get("name")), None)
    if tools and not function:
        raise BadInput(f"the called tool {format_value(call.get('name'))} is not among the request's tools")
    return {
        "answer": format_json_object(arguments, "answer"),
        "schema": function and function.get("parameters"),
    }


def _parse_exchange(question: str, reply: str) -> dict[str, Any]:
    parsed_question = question_parser.parse_question(Turn("user", (question,)))
    has_answer_marker = _ANSWER_MARKER.search(reply) and not reply.startswith(("{", "[", "```"))
    reasoning, stated_answer = answer_matching.split_reply(reply) if has_answer_marker else ("", reply)
    choices = parsed_question.problem.choices
    choice_index = (
        answer_matching.match_choice(reply, choices, parsed_question.layout.labels) if choices else None
    )
    if choice_index is None:
        return {
            "question": question,
            "answer": stated_answer.removesuffix(".") if has_answer_marker else reply,
            "reasoning": reasoning,
        }
    if not has_answer_marker and len(reply.split()) > len(choices[choice_index].split()) + 3:
        reasoning = reply
    return {
        "question": get_question_without_choices(parsed_question),
        "choices": list(choices),
        "answer": choices[choice_index],
        "reasoning": reasoning,
    }


def _parse_message(item: Any) -> _ChatRowMessage:
    if not isinstance(item, Mapping):
        raise BadInput(f"a message must be an object with a role and content, not {format_value(item)}")
    role = parse_text(item.get("role", item.get("from")), "role").lower()
    content = item.get("content", item.get("value"))
    message = _ChatRowMessage(_ROLE_ALIASES.get(role, role))
    if message.role not in ("system", "user", "assistant", "tool"):
        raise BadInput(
            f"a message has the role {format_value(role)}; expected system, user, assistant or tool"
        )
    parts: list[dict[str, Any]] = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, Mapping):
            part = {"text": part}
        if not is_blank(image := part.get("image_url") or part.get("image")):
            message.images.append(image)
            detail = (image if isinstance(image, Mapping) else part).get("detail")
            parts.append({"type": "image_url", "image_url": {"detail": detail} if detail else {}})
        elif part.get("type", "text") not in ("text", "input_text", "output_text", "image"):
            raise BadInput(
                f"a message contains a part of type {format_value(part['type'])}, which is not text or an image"
            )
        elif text := parse_text(part.get("text"), "message"):
            parts.append({"type": "text", "text": text})
    message.text = "\n".join(part["text"] for part in parts if "text" in part)
    calls = require_objects(item.get("tool_calls"), "tool_calls") or [item.get("function_call") or {}]
    message.tool_calls = [
        decode_json_object(call.get("function")) or call
        for call in calls
        if isinstance(call, Mapping) and call
    ]
    message.request_message = {
        "role": role if role in ("developer", "function") else message.role,
        "content": parts if message.images else message.text or (None if message.tool_calls else ""),
    } | {
        name: item[name] for name in ("name", "tool_calls", "tool_call_id", "function_call") if item.get(name)
    }
    return message
