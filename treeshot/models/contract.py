"""The interface that every model backend implements, with its value and error types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from treeshot.errors import TreeshotError
from treeshot.types import Prompt


class ModelError(TreeshotError):
    """The model rejected this call, for example because the prompt is too long."""

    def __init__(self, message: str, *, detail: str | None = None) -> None:
        super().__init__(message)
        self.detail = detail or message
        """The message with the server's error text, which may quote a prompt. Never log it or send it to a client."""


class ModelUnavailable(ModelError):
    """The model is unreachable, failing or overloaded."""


class Unsupported(ModelError):
    """The backend lacks the requested feature. Callers are expected to fall back."""


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int
    n: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    top_logprobs: int = 0
    regex: str | None = None
    """A pattern for the stripped reply. Backends without constrained decoding ignore it, so validate the reply."""
    json_schema: str | None = None
    """A JSON Schema for the reply, as JSON text. Like `regex`, some backends ignore it."""

    @property
    def pattern(self) -> str | None:
        """`regex`, preceded by the optional space with which many models begin a reply."""
        return None if self.regex is None else f" ?({self.regex})"


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    logprob: float
    top: Mapping[str, float]
    """The most probable tokens at this position, with their logprobs."""


@dataclass(frozen=True, slots=True)
class Sample:
    text: str
    tokens: tuple[Token, ...] = ()
    """Empty unless `top_logprobs` was requested and the backend supports it."""
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class Usage:
    """Billable usage: every request counts its entire prompt, including images and cached tokens."""

    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.generated_tokens + other.generated_tokens,
            self.cached_tokens + other.cached_tokens,
        )


@dataclass(frozen=True, slots=True)
class ModelResult[T]:
    value: T
    usage: Usage


class Model(Protocol):
    """Calls may run concurrently, and cancelling one stops its work."""

    @property
    def name(self) -> str: ...

    async def sample(self, prompt: Prompt, sampling: Sampling) -> ModelResult[Sequence[Sample]]:
        """Return exactly `sampling.n` assistant replies."""

    async def logprob(self, prompt: Prompt, text: str) -> ModelResult[Sequence[float]]:
        """Return the logprob of each token of `text` as the start of the assistant's reply.

        `text` is positioned as the chat template would position it. Raise Unsupported if the
        backend does not provide prompt logprobs.
        """

    async def aclose(self) -> None: ...


async def get_next_token_logprobs(
    model: Model, prompt: Prompt, top: int = 20
) -> ModelResult[Mapping[str, float]]:
    """Return up to `top` most probable first tokens with their logprobs, or raise Unsupported."""
    reply = await model.sample(prompt, Sampling(max_tokens=1, top_logprobs=top))
    if not reply.value[0].tokens:
        raise Unsupported(f"{model.name} does not provide log-probabilities")
    return ModelResult(reply.value[0].tokens[0].top, reply.usage)
