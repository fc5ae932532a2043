"""The serializer of each API format."""

from collections.abc import Mapping

from treeshot.augmentation.api_formats.anthropic import AnthropicSerializer
from treeshot.augmentation.api_formats.base import ApiFormat, MessageSerializer
from treeshot.augmentation.api_formats.chat import ChatSerializer
from treeshot.augmentation.api_formats.responses import ResponsesSerializer

SERIALIZERS: Mapping[ApiFormat, MessageSerializer] = {
    "chat": ChatSerializer(),
    "responses": ResponsesSerializer(),
    "anthropic": AnthropicSerializer(),
}


def get_conversation_field(api_format: ApiFormat) -> str:
    """Return the name of the request field that holds the messages."""
    return SERIALIZERS[api_format].conversation_field
