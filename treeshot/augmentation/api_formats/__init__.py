"""How each supported API encodes the content that treeshot adds."""

from treeshot.augmentation.api_formats.base import ApiFormat, MessageSerializer
from treeshot.augmentation.api_formats.registry import SERIALIZERS, get_conversation_field

__all__ = ["SERIALIZERS", "ApiFormat", "MessageSerializer", "get_conversation_field"]
