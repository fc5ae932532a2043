"""OpenAI's chat completions API."""

from typing import Any, override

from treeshot.augmentation.api_formats.base import (
    TOOL_ACKNOWLEDGEMENT_TEXT,
    TOOL_RESULT_TEXT,
    MessageSerializer,
)
from treeshot.images import Image


class ChatSerializer(MessageSerializer):
    @override
    def create_image_part(self, image: Image, detail: str) -> dict[str, Any]:
        image_url = {"url": image.to_data_url()} | ({"detail": detail} if detail else {})
        return {"type": "image_url", "image_url": image_url}

    @override
    def create_tool_messages(self, call_id: str, tool_name: str, arguments: str) -> list[dict[str, Any]]:
        call = {"id": call_id, "type": "function", "function": {"name": tool_name, "arguments": arguments}}
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": TOOL_RESULT_TEXT},
            {"role": "assistant", "content": TOOL_ACKNOWLEDGEMENT_TEXT},  # required by Mistral's templates
        ]
