"""Insert shots and evidence into a client's messages."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treeshot.augmentation.api_formats import MessageSerializer
from treeshot.augmentation.content_parts import Message, list_blocks, list_messages
from treeshot.images import Image
from treeshot.types import Role, Turn

_CALL_ID_LENGTH = 9
"""Mistral accepts only nine alphanumeric characters."""
_TRANSCRIPT_HEADER = "Solved examples for reference. Their images are not part of this conversation."
_TRANSCRIPT_FOOTER = "End of the examples."


@dataclass(frozen=True, slots=True)
class InsertionPoint:
    message_index: int
    part_index: int | None = None
    """The index in a user message's content. If None, additions are messages of their own."""
    message: Message | None = None
    """The client's message that `part_index` refers to. If None, a user message is created."""


@dataclass(frozen=True, slots=True)
class Addition:
    """One turn in the request's format."""

    point: InsertionPoint
    role: Role
    content: Any
    """A string or a list of parts. With `tool_name`, the arguments as JSON text."""
    tool_name: str = ""


def merge_shot_turns(turns: Sequence[Turn]) -> Turn:
    """Return `turns` as one user turn, for a point at which no assistant message can be inserted."""
    parts: list[str | Image] = [_TRANSCRIPT_HEADER]
    for turn in turns:
        label = f"Assistant, calling {turn.tool_name}" if turn.tool_name else turn.role.capitalize()
        parts += [f"{label}:", *turn.parts]
    return Turn("user", (*parts, _TRANSCRIPT_FOOTER))


def insert_additions(
    client_messages: Sequence[Any], additions: Sequence[Addition], serializer: MessageSerializer
) -> list[Any]:
    """Return a new list of `client_messages` with `additions`. Those at one point keep their order."""
    messages = list_messages(client_messages)
    edited_messages: dict[int, Message] = {}
    new_messages: dict[int, list[Message]] = {}
    for number, addition in reversed(list(enumerate(additions))):
        point = addition.point
        index = point.message_index
        if point.part_index is None:
            new_messages.setdefault(index, [])[:0] = _serialize_addition(addition, number, serializer)
        elif point.message is None:
            [message] = new_messages.get(index, [{"role": "user"}])
            new_messages[index] = [_insert_content(message, 0, addition.content, serializer)]
        else:
            message = edited_messages.get(index, point.message)
            edited_messages[index] = _insert_content(message, point.part_index, addition.content, serializer)
    for index, message in edited_messages.items():
        messages[index] = message
    for index in sorted(new_messages, reverse=True):
        messages[index:index] = new_messages[index]
    return messages


def _serialize_addition(
    addition: Addition, number: int, serializer: MessageSerializer
) -> Sequence[dict[str, Any]]:
    if not addition.tool_name:
        return [{"role": addition.role, "content": addition.content}]
    # The id is deterministic, so that the same shots are the same prefix for the target's cache.
    digest = hashlib.sha256(ascii((number, addition.tool_name, addition.content)).encode()).hexdigest()
    return serializer.create_tool_messages(digest[:_CALL_ID_LENGTH], addition.tool_name, addition.content)


def _insert_content(
    message: Message, part_index: int, added_content: Any, serializer: MessageSerializer
) -> Message:
    """Extend `message`, because many chat templates reject consecutive user messages."""

    def convert_to_parts(value: object) -> Sequence[object]:
        return [serializer.create_text_part(value)] if isinstance(value, str) else list_blocks(value)

    content = message.get("content")
    if not content:
        return {**message, "content": added_content}
    if isinstance(added_content, str) and isinstance(content, str):
        return {**message, "content": f"{added_content}\n{content}"}
    parts = list(convert_to_parts(content))
    parts[part_index:part_index] = convert_to_parts(added_content)
    return {**message, "content": parts}
