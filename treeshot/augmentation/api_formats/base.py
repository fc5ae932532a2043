"""The interface that each API format implements."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from treeshot.images import Image
from treeshot.text.control_tokens import escape_control_tokens
from treeshot.types import Turn

ApiFormat = Literal["chat", "responses", "anthropic"]

TOOL_RESULT_TEXT = "OK"
TOOL_ACKNOWLEDGEMENT_TEXT = "Done."
"""The assistant's message after a shot's tool result, for APIs in which a user message cannot follow one."""


class MessageSerializer(ABC):
    conversation_field = "messages"

    def serialize_content(self, turn: Turn, image_detail: str) -> str | list[dict[str, Any]]:
        """Return the `content` of `turn`, with control tokens escaped: a string unless it has images."""
        if not turn.images:
            return escape_control_tokens(turn.text)
        return [
            self.create_image_part(part, image_detail)
            if isinstance(part, Image)
            else self.create_text_part(escape_control_tokens(part))
            for part in turn.parts
            if isinstance(part, Image) or part.strip()  # Anthropic rejects a blank text block
        ]

    def create_text_part(self, text: str) -> dict[str, Any]:
        return {"type": "text", "text": text}

    @abstractmethod
    def create_image_part(self, image: Image, detail: str) -> dict[str, Any]:
        """`detail` is that of the query image, or an empty string."""

    @abstractmethod
    def create_tool_messages(self, call_id: str, tool_name: str, arguments: str) -> list[dict[str, Any]]:
        """Return a call with the JSON text `arguments` and its result, which a user message may follow."""
