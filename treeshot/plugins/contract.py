"""The source and reranker signatures, the query that they receive, and their optional hooks."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from treeshot.errors import TreeshotError
from treeshot.evidence import Evidence
from treeshot.models.contract import Model, Sampling
from treeshot.plugins.services import Services
from treeshot.plugins.tree_search import Node
from treeshot.prompts import few_shot
from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.ranking.calibration import Calibration
from treeshot.ranking.task_match import TaskMatch
from treeshot.settings import Settings
from treeshot.settings.selection import ShotFormat
from treeshot.store.retrieval import require_collection
from treeshot.store.spaces import CollectionState, Space
from treeshot.types import Hit, Problem, Prompt, Turn

__all__ = [
    "EvidenceJudge",
    "Hit",
    "Hooks",
    "Neighbours",
    "Node",
    "Problem",
    "Query",
    "Reranker",
    "Sampling",
    "Source",
    "Turn",
]


class Neighbours(Protocol):
    async def __call__(self, problem: Problem | None = None, /) -> Sequence[Hit]:
        """Return the examples nearest to `problem` (default: the query), best first.

        Raise TreeshotError if `problem` is None and the collection has no vectors from the current encoder.
        """


class TaskSearch(Protocol):
    async def find_task_neighbours(self) -> TaskMatch:
        """Return the nearest examples of the query's task, best first. Only examples of that task vote."""

    async def predict_subject(self) -> str:
        """Return the label of the query's image if the query asks for advice or facts about it, or else ""."""


class NoExamplesError(TreeshotError):
    """Raised by the `examples` source with the reason for an empty result, which a retry would repeat."""


@dataclass(slots=True)
class Query:
    """A request and the resources available to the plugins that handle it."""

    ask: ParsedQuestion
    collection: str
    settings: Settings
    calibration: Calibration
    shot_format: ShotFormat
    scorer: Model
    surrogate: Model
    neighbours: Neighbours
    services: Services
    deadline: float
    """In event loop time. A source must return its partial results by then; it is cancelled shortly after."""
    stage: Callable[[str], AbstractContextManager[None]]
    """`with query.stage(name):` times a step. An exception is suppressed and reported as a fallback."""
    state: CollectionState = field(kw_only=True)
    """The collection's state at the start of the request."""
    task_search: TaskSearch | None = field(default=None, kw_only=True)
    """Always set by the pipeline."""

    best_so_far: Sequence[Hit] | None = None
    """The reranker's intermediate result; used if the deadline expires or a model call fails."""
    explain: Callable[[], Any] | None = None
    """Set by a reranker; returns its trace as JSON-serialisable data."""
    workings: dict[str, Any] = field(default_factory=dict)
    """JSON-serialisable traces, keyed by source name. Each source sets its entry."""

    def space(self) -> Space:
        """Return the collection's vector space for the current encoder.

        Raise TreeshotError if the collection is unknown or has no vectors from that encoder.
        """
        require_collection(self.state)
        return self.state.get_serving_space(self.services.encoder.name)

    def prompt(self, hits: Sequence[Hit]) -> Prompt:
        """Return the prompt that the target would receive with `hits` as shots."""
        return self.ask.build_prompt(few_shot.render_shots(hits, self.ask, self.shot_format))


Source = Callable[[Query], Awaitable[Sequence[Hit | Evidence]]]
Reranker = Callable[[Query, Sequence[Hit], int], Awaitable[Sequence[Hit]]]
"""Returns at most k hits, in prompt order."""
EvidenceJudge = Callable[[Query, Sequence[Evidence], int], Awaitable[Sequence[Evidence]]]
"""Returns at most k items, best first."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Hooks:
    """A plugin's optional capabilities. Decorate the plugin's function with an instance: `@Hooks(...)`."""

    judge_evidence: EvidenceJudge | None = None
    """For a reranker: filters and orders the evidence. If it raises or times out, all evidence is kept."""
    get_deadline_ms: Callable[[Settings], int] | None = None
    """For a reranker: replaces the `deadline_ms` setting while it reranks examples. A request can lower it."""
    warm_up: Callable[[Services], Awaitable[None]] | None = None
    """Called at start-up, outside any deadline, for every installed plugin. Errors are logged."""

    def __call__[F: Callable[..., Any]](self, plugin: F) -> F:
        vars(plugin)["treeshot_hooks"] = self
        return plugin
