"""Protocols for graph backends: PostgreSQL with an embedded SPARQL engine, or a remote endpoint."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Protocol

from treeshot.encoder import Embedding
from treeshot.evidence import Citation
from treeshot.graphs.types import ResultTable
from treeshot.settings import Settings
from treeshot.store.database import Database
from treeshot.store.entities import Edge, EntityName, GraphNode, GraphStep
from treeshot.store.triples import Triple
from treeshot.types import Problem

Span = tuple[int, int]


class GraphHost(Protocol):
    """The subset of the plugin `Services` interface that graphs use."""

    settings: Settings
    database: Database

    def encode(self, problems: Sequence[Problem]) -> Awaitable[list[Embedding]]: ...

    async def call[**P, T](self, blocking: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


class GraphBackend(Protocol):
    async def is_empty(self) -> bool: ...

    async def get_version(self) -> Hashable:
        """Return a value that changes with the triples, if the backend can detect changes."""

    async def resolve_terms(self, terms: Sequence[str]) -> dict[str, str]:
        """Map each `kb:` term with exactly one case-insensitive match to its stored spelling."""

    async def find_exact_names(self, text: str, words: Sequence[Span]) -> list[tuple[Span, EntityName]]:
        """Return the n-grams of `words` that are entity names, homonyms by descending degree."""

    async def find_similar_names(self, text: str, max_frequency: int) -> list[EntityName]:
        """Return fuzzy name candidates for `text`, at most about `max_frequency` per word."""

    async def get_nodes(self, terms: Sequence[str]) -> dict[str, GraphNode]:
        """Map `terms` to nodes. Terms that are not in the graph may be omitted."""

    async def get_descriptions(self, terms: Sequence[str]) -> dict[str, str]: ...

    async def list_edges(
        self, terms: Sequence[str], width: int, step_filter: GraphStep | None = None
    ) -> list[Edge]:
        """Return edges from `terms` to at most `width` end nodes per step, forward steps first."""

    async def list_predicates(self, limit: int) -> list[GraphNode]: ...

    async def list_pairs(self, predicate: str, limit: int) -> list[tuple[GraphNode, GraphNode]]: ...

    async def list_citations(self, triples: Sequence[Triple]) -> list[tuple[Citation, ...]]: ...

    async def run_select(self, sparql: str, timeout_s: float, *, wait_for_load: bool = True) -> ResultTable:
        """Run a query serialized by `SparqlQuery.engine_text`.

        Raise SparqlQueryError if it is malformed or exceeds a limit, or if `wait_for_load` is false and the
        engine of a large graph is still loading.
        """

    async def load_graph(self) -> None:
        """Load the graph so that the first query does not block on loading."""
