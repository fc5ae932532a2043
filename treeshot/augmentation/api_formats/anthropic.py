"""Anthropic's Messages API."""

import base64
import json
from typing import Any, override

from treeshot.augmentation.api_formats.base import (
    TOOL_ACKNOWLEDGEMENT_TEXT,
    TOOL_RESULT_TEXT,
    MessageSerializer,
)
from treeshot.images import Image


class AnthropicSerializer(MessageSerializer):
    @override
    def create_image_part(self, image: Image, detail: str) -> dict[str, Any]:
        source = {"type": "base64", "media_type": image.mime, "data": base64.b64encode(image.data).decode()}
        return {"type": "image", "source": source}

    @override
    def create_tool_messages(self, call_id: str, tool_name: str, arguments: str) -> list[dict[str, Any]]:
        call = {"type": "tool_use", "id": call_id, "name": tool_name, "input": json.loads(arguments)}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": TOOL_RESULT_TEXT}
        return [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
            {"role": "assistant", "content": TOOL_ACKNOWLEDGEMENT_TEXT},  # roles must alternate
        ]
