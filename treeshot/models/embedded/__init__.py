"""In-process inference with a Transformers model. PyTorch is imported on first use."""

from treeshot.models.embedded.model import EmbeddedModel

__all__ = ["EmbeddedModel"]
