"""Value types for entity mentions, graph paths and query results."""

from dataclasses import dataclass

from treeshot.evidence import Citation
from treeshot.graphs.sparql.terms import validate_term
from treeshot.store.entities import GraphNode, GraphStep

__all__ = ["Fact", "GraphNode", "GraphPath", "GraphStep", "Mention", "Observation", "ResultTable"]


@dataclass(frozen=True, slots=True)
class Mention:
    node: GraphNode
    start: int
    end: int
    """The span in the question, in characters."""
    similarity: float = 1.0
    """1 if the span equals one of the node's names, ignoring case, accents and punctuation."""


@dataclass(frozen=True, slots=True)
class GraphPath:
    """A sequence of steps from `start`. Use `Graph.extend_path` or `Graph.follow_steps` to add steps."""

    start: GraphNode
    steps: tuple[GraphStep, ...] = ()
    trails: tuple[tuple[GraphNode, ...], ...] = ((),)
    """One route per end node, listing the node after each step."""
    is_complete: bool = True
    """False if a high-degree node was pruned, so that `end_nodes` is a subset of the query results."""

    @property
    def end_nodes(self) -> tuple[GraphNode, ...]:
        return tuple(trail[-1] if trail else self.start for trail in self.trails)

    @property
    def node_terms(self) -> list[str]:
        """The term of `start`, followed by one variable per step."""
        return [
            validate_term(self.start.term),
            *(f"?x{index}" for index in range(1, len(self.steps))),
            "?answer",
        ]

    @property
    def pattern(self) -> str:
        nodes = self.node_terms
        return " ".join(
            "{1} {0} {2} .".format(
                validate_term(step.predicate.term), *nodes[index : index + 2][:: 1 if step.is_forward else -1]
            )
            for index, step in enumerate(self.steps)
        )

    @property
    def sparql(self) -> str:
        """A prefix-free SELECT query for the end nodes that runs on any SPARQL engine."""
        return f"SELECT DISTINCT ?answer WHERE {{ {self.pattern} }}"


@dataclass(frozen=True, slots=True)
class Fact:
    subject: GraphNode
    predicate: GraphNode
    object: GraphNode
    citations: tuple[Citation, ...] = ()


@dataclass(frozen=True, slots=True)
class ResultTable:
    """A query's results as terms. An ASK query gives one row."""

    variables: list[str]
    rows: list[list[str | None]]
    is_complete: bool = True


@dataclass(frozen=True, slots=True)
class Observation:
    text: str
    """The text sent to the model."""
    results: tuple[GraphNode, ...] = ()
    """The result nodes: for a query, the distinct values of its first column. Empty on error."""
