"""The chunks that the embedded model streams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from treeshot.models.contract import ModelResult, Sample, Token, Usage


@dataclass(frozen=True, slots=True)
class StreamChunk:
    """One token of one of the `n` replies."""

    index: int
    text: str
    """Empty for a control token, and while a character is incomplete."""
    token: Token | None
    """None unless `top_logprobs` was requested."""
    finish_reason: Literal["stop", "length"] | None
    """The finish reason, set on the last chunk of a reply."""
    usage: Usage
    """The cumulative usage of the call."""


def merge_chunks(chunks: Sequence[StreamChunk], sample_count: int) -> ModelResult[Sequence[Sample]]:
    """Assemble the `chunks` of one call into `sample_count` samples."""
    replies: list[list[StreamChunk]] = [[] for _ in range(sample_count)]
    for chunk in chunks:
        replies[chunk.index].append(chunk)
    samples = [
        Sample(
            "".join(chunk.text for chunk in reply),
            tuple(chunk.token for chunk in reply if chunk.token),
            truncated=reply[-1].finish_reason == "length",
        )
        for reply in replies
    ]
    return ModelResult(samples, chunks[-1].usage)
