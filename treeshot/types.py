"""Immutable value types shared by all packages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from treeshot.images import Image
from treeshot.text.control_tokens import escape_control_tokens

Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True, slots=True)
class Turn:
    """A chat message. It is hashable, so that a prompt can be a cache key."""

    role: Role
    parts: tuple[str | Image, ...]
    tool_name: str = ""
    """If set, the target receives this assistant turn as a call to that tool, with `text` as its arguments."""

    def __post_init__(self) -> None:
        # Chat templates concatenate adjacent text parts, which could form a control token, so join with newlines.
        parts: list[str | Image] = []
        for is_text, group in groupby(self.parts, lambda part: isinstance(part, str)):
            adjacent_parts = list(group)
            parts += ["\n".join(map(str, adjacent_parts))] if is_text else adjacent_parts
        object.__setattr__(self, "parts", tuple(parts))

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(part for part in self.parts if isinstance(part, Image))

    def to_openai(self) -> dict[str, Any]:
        """Return the OpenAI chat message, with control tokens escaped."""
        if not self.images:
            return {"role": self.role, "content": escape_control_tokens(self.text)}
        content = [
            {"type": "text", "text": escape_control_tokens(part)}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": part.to_data_url()}}
            for part in self.parts
        ]
        return {"role": self.role, "content": content}


Prompt = tuple[Turn, ...]


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """The structured reply that a request asks for."""

    schema: str = ""
    """A JSON Schema as JSON text. Empty if any JSON object is accepted."""
    tool_name: str = ""
    """The tool whose arguments are the answer. Empty if the answer is the message's content."""


@dataclass(frozen=True, slots=True)
class Problem:
    """A question without its answer. `system` and `schema` identify its task, and are not embedded."""

    question: str
    images: tuple[Image, ...] = ()
    choices: tuple[str, ...] = ()
    hint: str = ""
    system: str = ""
    """The system prompt, or an empty string if it is absent or unknown."""
    schema: str = ""
    """The JSON Schema of the answer as JSON text, or an empty string if it is absent or unknown."""

    @property
    def stem(self) -> str:
        return f"{self.hint}\n{self.question}".strip()

    def is_duplicate_of(self, other: Problem) -> bool:
        """Return whether `other` has the same images, stem and choices, ignoring the order of choices."""
        return (
            self.images == other.images
            and self.stem.casefold().split() == other.stem.casefold().split()
            and sorted(self.choices) == sorted(other.choices)
        )


@dataclass(frozen=True, slots=True)
class Example:
    """A solved problem. `answers` contains answer texts, never choice labels; prompts use the first.

    A structured answer is a JSON object as text; see `text.json_answers`.
    """

    id: str
    problem: Problem
    answers: tuple[str, ...]
    reasoning: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def answer(self) -> str:
        return self.answers[0]


@dataclass(frozen=True, slots=True)
class Similarity:
    """The similarity of two problems. `image` and `text` are pooled cosines; `score` is the ranking key."""

    score: float
    image: float
    text: float
    support: float = 0.0
    """The fraction of the kNN vote that this example's answer received."""


@dataclass(frozen=True, slots=True)
class Hit:
    example: Example
    similarity: Similarity
    serial: int = 0
    """The insertion order: larger for an example that was added later."""
    stressed: bool = False
    """If true for every shot, the prompt states that their answer is probably also the query's."""
    visible_fields: tuple[tuple[str, ...], ...] | None = None
    """The paths of the structured answer's fields that a prompt may show. None means all."""
