"""Read the text, images and tool results of a client's message, and inline its image links.

Parts are recognised by their shape, because gateways accept one API's parts in another's request.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = Mapping[str, Any]

MAX_PARTS = 10_000
"""Content parts in the whole conversation. A message without a list of parts counts as one."""
_MAX_DETAIL_CHARACTERS = 32


@dataclass(frozen=True, slots=True)
class ImageReference:
    """An image as it appears in the client's request."""

    source: str | range
    """A link, a data URL or bare base64, or the span of that JSON string in the request's body.

    Empty for an image that only the target can reach.
    """
    detail: str = field(default="", compare=False)


ContentPart = str | ImageReference


@dataclass(frozen=True, slots=True)
class InlineImage:
    media_type: str
    data: str
    """In base64."""

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


def list_messages(items: Sequence[Any]) -> list[Any]:
    """Return a new list of the messages in `items`, which may be a string in a Responses request."""
    return [{"role": "user", "content": items}] if isinstance(items, str) else list(items)


def list_blocks(content: object) -> Sequence[Any]:
    """Return the unparsed parts of `content`, which is a list of parts or a single one."""
    return content if isinstance(content, list | tuple) else [content]


def extract_parts(message: Message) -> list[ContentPart]:
    """Return the texts and images of `message`. Other parts, such as `tool_result` blocks, are omitted."""
    return _parse_blocks(list_blocks(message.get("content")))


def extract_tool_result_parts(message: Message) -> list[ContentPart]:
    """Return the texts and images of the tool results in `message`."""
    return extract_parts(message) if message.get("role") == "tool" else _parse_blocks(_list_nested(message))


def filter_images(parts: Sequence[ContentPart]) -> list[ImageReference]:
    return [part for part in parts if isinstance(part, ImageReference)]


def is_tool_result_block(block: object) -> bool:
    return isinstance(block, Mapping) and block.get("type") == "tool_result"


def has_tool_result(message: Message) -> bool:
    return (
        message.get("role") == "tool"
        or _is_output_item(message)
        or any(map(is_tool_result_block, list_blocks(message.get("content"))))
    )


def is_cache_breakpoint(value: object) -> bool:
    """Return whether `value`, a message or a part, ends a prefix that the client asks the target to cache."""
    return isinstance(value, Mapping) and bool(
        value.get("cache_control") or value.get("prompt_cache_breakpoint")
    )


def has_cache_breakpoint(message: Message) -> bool:
    values = [message, *list_blocks(message.get("content")), *_list_nested(message)]
    return any(map(is_cache_breakpoint, values))


def count_parts(message: object) -> int:
    if not isinstance(message, Mapping):
        return 1
    block_count = max(len(list_blocks(message.get("content"))), 1)
    return block_count if block_count > MAX_PARTS else max(block_count, len(_list_nested(message)))


def inline_links(messages: Sequence[Any], images: Mapping[str, InlineImage]) -> list[Any]:
    """Return a copy of `messages` in which each link in `images` is replaced by its data.

    Only the first use of a link is replaced, so that repeating it cannot multiply the request's size.
    """
    remaining = dict(images)

    def inline_part(part: Any, is_nested: bool) -> Any:
        if not is_nested and is_tool_result_block(part):
            return inline_field(part, "content", is_nested=True)
        reference = _parse_part(part)
        if not isinstance(reference, ImageReference) or reference.source not in remaining:
            return part
        url = str(reference.source)
        image = remaining.pop(url)
        match part:
            case {"image_url": {"url": str()} as value}:
                return {**part, "image_url": {**value, "url": image.data_url}}
            case {"source": {"url": str()}}:
                return {
                    **part,
                    "source": {"type": "base64", "media_type": image.media_type, "data": image.data},
                }
        return {name: image.data_url if value == url else value for name, value in part.items()}

    def inline_field(container: Message, name: str, is_nested: bool = False) -> Message:
        if not (content := container.get(name)):
            return container
        parts = [inline_part(part, is_nested) for part in list_blocks(content)]
        return {**container, name: parts if isinstance(content, list | tuple) else parts[0]}

    return [
        inline_field(message, "output" if _is_output_item(message) else "content")
        if isinstance(message, Mapping)
        else message
        for message in messages
    ]


def _is_output_item(message: Message) -> bool:
    """Return whether `message` is a Responses item such as `function_call_output` or `computer_call_output`."""
    item_type = message.get("type")
    return isinstance(item_type, str) and item_type.endswith("_output")


def _list_nested(message: Message) -> Sequence[Any]:
    """Return the unparsed parts inside a Responses output item, or inside Anthropic's `tool_result` blocks."""
    if _is_output_item(message):
        return list_blocks(message.get("output"))
    results = filter(is_tool_result_block, list_blocks(message.get("content")))
    return [block for result in results for block in list_blocks(result.get("content"))]


def _parse_blocks(blocks: Sequence[object]) -> list[ContentPart]:
    return [part for part in map(_parse_part, blocks) if part is not None]


def _parse_part(part: object) -> ContentPart | None:
    match part:
        case str(text) | {"text": str(text)} if text:
            # JSON can carry half a surrogate pair.
            return text if text.isascii() else text.encode(errors="replace").decode()
        case {"image_url": str(source) | {"url": str(source)}} | {"image": str(source)}:
            return ImageReference(source, _get_detail(part))
        case {"type": "image", "source": {"data": str(source)} | {"url": str(source)}}:
            return ImageReference(source)
        case {"type": "image", "url": str(source)}:
            return ImageReference(source)
        case {"file": {"file_data": str(source)}} | {"file_data": str(source)} if (
            source[:11] == "data:image/"
        ):
            return ImageReference(source)
        case {"type": "image_url" | "input_image" | "image" | "computer_screenshot"}:
            return ImageReference("")
    return None


def _get_detail(part: object) -> str:
    match part:
        case {"image_url": {"detail": str(detail)}} | {"detail": str(detail)} if (
            len(detail) <= _MAX_DETAIL_CHARACTERS and detail.isascii()
        ):
            return detail
    return ""
