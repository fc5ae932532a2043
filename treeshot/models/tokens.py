"""Align the tokens of a reply with those of its prompt."""

from collections.abc import Hashable, Sequence

from treeshot.types import Turn

PROBE_PROMPT = (Turn("user", ("question",)),)
PROBE_CONVERSATION = (*PROBE_PROMPT, Turn("assistant", ("ANSWER",)), *PROBE_PROMPT)


def get_reply_prefix(rendered_prompt: str, rendered_conversation: str) -> str:
    """Return the text that a chat template puts between its generation prompt and a reply (SmolVLM: a space).

    The arguments are PROBE_PROMPT and PROBE_CONVERSATION as rendered by the template.
    """
    before_reply = rendered_conversation.rpartition("ANSWER")[0]
    return before_reply.removeprefix(rendered_prompt) if before_reply.startswith(rendered_prompt) else ""


def common_prefix_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    differences = (
        index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right
    )
    return next(differences, min(len(first), len(second)))
