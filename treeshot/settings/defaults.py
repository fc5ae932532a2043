"""The values that apply when neither the request, the settings nor the collection has one."""

from treeshot.settings.selection import ShotFormat

DEFAULT_RERANKER = "mcts"
DEFAULT_SHOTS = 3
DEFAULT_SHOT_FORMAT: ShotFormat = "reasoned"
EXAMPLES_SOURCE = "examples"
"""The default source. It is the only one that needs an image in the request."""
NO_RERANKER = "off"
"""The reranker that keeps similarity order."""
