"""OpenAI's Responses API."""

from typing import Any, override

from treeshot.augmentation.api_formats.base import TOOL_RESULT_TEXT, MessageSerializer
from treeshot.images import Image


class ResponsesSerializer(MessageSerializer):
    conversation_field = "input"

    @override
    def create_text_part(self, text: str) -> dict[str, Any]:
        return {"type": "input_text", "text": text}

    @override
    def create_image_part(self, image: Image, detail: str) -> dict[str, Any]:
        return {"type": "input_image", "image_url": image.to_data_url(), "detail": detail or "auto"}

    @override
    def create_tool_messages(self, call_id: str, tool_name: str, arguments: str) -> list[dict[str, Any]]:
        # An item with an `id` would need the reasoning item that produced it.
        return [
            {"type": "function_call", "call_id": call_id, "name": tool_name, "arguments": arguments},
            {"type": "function_call_output", "call_id": call_id, "output": TOOL_RESULT_TEXT},
        ]
