"""The options of a request, before and after the settings and the collection's defaults are applied."""

import asyncio
from dataclasses import dataclass, field, replace

from treeshot.settings import Settings
from treeshot.settings.defaults import DEFAULT_RERANKER, DEFAULT_SHOT_FORMAT, DEFAULT_SHOTS, EXAMPLES_SOURCE
from treeshot.settings.selection import ShotFormat, parse_source_names
from treeshot.store.spaces import CollectionState
from treeshot.types import Problem


@dataclass(frozen=True, slots=True)
class HeldOut:
    """What retrieval excludes in an evaluation: duplicates of `query`, and the examples with these `ids`."""

    query: Problem
    ids: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class RequestOptions:
    """What one request specified. None defers to the settings, and then to the collection."""

    collection: str | None = None
    rerank: str | None = None
    """`on` is an alias of the default reranker."""
    shots: int | None = None
    shot_format: ShotFormat | None = None
    sources: tuple[str, ...] | None = None
    deadline_ms: int | None = None
    held_out: HeldOut | None = None
    requires_image: bool = field(default=True, repr=False)
    """Whether a request without an image is left unchanged if it has no evidence source."""
    client: str = field(default="", repr=False)
    """Limits learned from one client's rejections do not apply to another."""
    started_at: float | None = field(default=None, repr=False, compare=False)
    """When the request's deadline began to run, on the event loop's clock."""

    def __post_init__(self) -> None:
        if self.rerank == "on":
            object.__setattr__(self, "rerank", DEFAULT_RERANKER)

    def start_clock(self) -> RequestOptions:
        """Return these options with `started_at` set to now, unless it is already set."""
        if self.started_at is not None:
            return self
        return replace(self, started_at=asyncio.get_running_loop().time())

    def get_timeout(self, limit_ms: int) -> float:
        """Return the request's time limit in seconds. A request can only lower the server's `limit_ms`."""
        return min(limit_ms, _get_first_not_none(self.deadline_ms, limit_ms)) / 1000

    def get_deadline(self, limit_ms: int) -> float:
        """Return the time at which `get_timeout` expires, on the event loop's clock."""
        assert self.started_at is not None
        return self.started_at + self.get_timeout(limit_ms)


@dataclass(frozen=True, slots=True)
class ResolvedOptions:
    rerank: str
    shots: int
    shot_format: ShotFormat
    sources: tuple[str, ...]
    """Empty when there is nothing to retrieve."""
    state: CollectionState
    """The collection as it was when the request began."""
    requested: RequestOptions
    uses_examples: bool = False
    """Whether the request's sources include examples. It stays set if `sources` is narrowed for one turn."""

    @property
    def evidence_sources(self) -> tuple[str, ...]:
        return tuple(name for name in self.sources if name != EXAMPLES_SOURCE)


def resolve_options(options: RequestOptions, settings: Settings, state: CollectionState) -> ResolvedOptions:
    """Take each value from the request, else from the settings, else from the collection.

    A request with `shots=0` gets nothing. A 0 from the settings or the collection still allows evidence.
    """
    defaults = state.defaults
    shots = _get_first_not_none(options.shots, settings.shots, defaults.get("shots"), DEFAULT_SHOTS)
    shots = min(shots, settings.max_shots)
    sources = (
        options.sources
        or settings.sources
        or parse_source_names(defaults.get("sources"))
        or (EXAMPLES_SOURCE,)
    )
    return ResolvedOptions(
        _get_first_not_none(options.rerank, settings.rerank, defaults.get("rerank"), DEFAULT_RERANKER),
        shots,
        _get_first_not_none(
            options.shot_format, settings.shot_format, defaults.get("shot_format"), DEFAULT_SHOT_FORMAT
        ),
        () if options.shots == 0 else tuple(name for name in sources if shots or name != EXAMPLES_SOURCE),
        state,
        options,
        EXAMPLES_SOURCE in sources,
    )


def _get_first_not_none[T](*values: T | None) -> T:
    return next(value for value in values if value is not None)
