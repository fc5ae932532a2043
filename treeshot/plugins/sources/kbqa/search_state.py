"""The search state, and the protocol for proposing actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from treeshot.graphs.types import Fact, GraphNode
from treeshot.types import Prompt

DONE = "Done"
_MAX_PREVIEW_NAMES = 3
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True, eq=False, kw_only=True)
class SearchState:
    """An action with its observation and the history of preceding actions."""

    action: str = ""
    observation: str = ""
    question: str = ""
    """The text whose likelihood the scorer computes."""
    history: str = ""
    """The actions so far, without any text that could leak the question."""
    prior: float = 0.0
    """The proposer's prior score, in nats."""
    step_count: int = 0
    """The number of relations in `history`, if it is a path."""
    follows_failure: bool = False
    """Whether the action follows an error or an empty result."""
    results: tuple[GraphNode, ...] = ()
    """Empty unless the action is Done."""


@dataclass(frozen=True, slots=True)
class KbqaResult:
    results: Sequence[GraphNode]
    is_complete: bool
    sparql: str
    facts: Sequence[Fact]


class Proposer[M: SearchState](Protocol):
    @property
    def root(self) -> M: ...

    def build_reconstruction_prompt(self, history: str) -> Prompt:
        """Return a prompt that asks for the question that `history` answers."""

    async def propose_states(self, state: M) -> Sequence[M]:
        """Return the successors of `state`, or an empty sequence if every attempted action failed."""

    async def sample_next_state(self, state: M) -> M | None:
        """Return one successor of `state`, chosen by the model."""

    def get_terminal_state(self, state: M) -> M | None:
        """Return the most likely terminal state reachable from `state` without a model call, or None."""

    async def build_result(self, terminal_state: M) -> KbqaResult: ...


def format_name(node: GraphNode) -> str:
    """Return the name of `node` on one line, truncated to `_MAX_NAME_LENGTH`."""
    return " ".join(node.name[: 10 * _MAX_NAME_LENGTH].split())[:_MAX_NAME_LENGTH]


def preview_names(nodes: Sequence[GraphNode]) -> str:
    return ", ".join([*map(format_name, nodes[:_MAX_PREVIEW_NAMES]), "..."][: len(nodes)])
