"""The graph API for sources: entity linking, traversal, SPARQL queries and citations."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from treeshot.graphs import linking, tools
from treeshot.graphs.contract import GraphBackend, GraphHost
from treeshot.graphs.endpoint import EndpointBackend
from treeshot.graphs.limited_host import LimitedHost
from treeshot.graphs.sparql import patterns, queries, terms
from treeshot.graphs.sparql.client import SparqlClient
from treeshot.graphs.sparql.engines import SparqlEnginePool
from treeshot.graphs.sparql.queries import SparqlQuery, Tokens
from treeshot.graphs.sparql.terms import SparqlQueryError
from treeshot.graphs.stored import PostgresBackend
from treeshot.graphs.types import Fact, GraphNode, GraphPath, GraphStep, Mention, Observation, ResultTable
from treeshot.store import triples
from treeshot.store.entities import Edge
from treeshot.store.triples import Triple

_FAST_QUERY_TIMEOUT_S = 0.25
"""Timeout in seconds for a query that can fall back to a traversal."""


class GraphRegistry:
    """Shared engines and clients. Usage: `query.services.shared(GraphRegistry).get_graph(query.collection)`."""

    def __init__(self, host: GraphHost) -> None:
        self._host = host
        self._engines = SparqlEnginePool(host)
        settings = host.settings.sparql
        self._clients = {
            name: SparqlClient(endpoint, settings.workers) for name, endpoint in settings.endpoints.items()
        }

    def get_graph(self, collection: str) -> Graph:
        """Return a graph for one request, with a limited share of the threads and of `sparql.workers`."""
        host = LimitedHost(self._host)
        if client := self._clients.get(collection):
            return Graph(host, EndpointBackend(host, host.settings.sparql.endpoints[collection], client))
        return Graph(host, PostgresBackend(host, self._engines, collection))

    async def warm_up(self) -> None:
        """Preload the engines if the model writes queries, the default collection's last."""
        host = self._host
        settings = self._host.settings
        if settings.kbqa.actions == "written":
            collection_names = await host.call(
                triples.list_graph_collections, host.database, settings.sparql.max_triples
            )
            for name in sorted(collection_names, key=settings.collection.__eq__)[
                -settings.sparql.max_graphs :
            ]:
                await self.get_graph(name).load_graph()

    async def aclose(self) -> None:
        await self._engines.aclose()
        for client in self._clients.values():
            await client.aclose()


class Graph:
    def __init__(self, host: GraphHost, backend: GraphBackend) -> None:
        self._host = host
        self._backend = backend
        self._settings = host.settings.sparql
        self._prefixes = terms.PREFIXES | self._settings.prefixes
        self.is_empty = backend.is_empty
        self.load_graph = backend.load_graph
        self.get_version = backend.get_version
        self.run_blocking = host.call
        """Runs blocking or CPU-bound work off the event loop, within this question's share of the threads."""

    async def link_entities(self, question: str, limit: int = 5) -> list[Mention]:
        """Return at most `limit` entity mentions in `question`, best first."""
        return await linking.link_entities(self._host, self._backend, question, limit)

    async def extend_path(self, path: GraphPath) -> list[GraphPath]:
        """Return every one-step extension of `path`, forward steps first."""
        return await self._take_step(path, self._settings.width)

    async def follow_steps(
        self, start: GraphNode, steps: Sequence[GraphStep], width: int | None = None
    ) -> GraphPath | None:
        path = GraphPath(start)
        for step in steps:
            if not (extensions := await self._take_step(path, width or self._settings.width, step)):
                return None
            [path] = extensions
        return path

    async def complete_path(self, path: GraphPath) -> GraphPath:
        """Return `path` with up to `max_rows` results of its query, known end nodes first.

        Fall back to a wider traversal if the engine is loading or slow. An end node that only the engine
        returned has a single-node trail and no facts.
        """
        if path.is_complete:
            return path
        try:
            query = SparqlQuery(await self.run_blocking(queries.tokenize_query, path.sparql, {}))
            table = await self._run_select(
                query, min(_FAST_QUERY_TIMEOUT_S, self._settings.timeout_s), wait_for_load=False
            )
        except SparqlQueryError:
            wider_path = await self.follow_steps(path.start, path.steps, self._settings.max_rows)
            return (
                await self.run_blocking(self._merge_trails, path, wider_path.trails, wider_path.is_complete)
                if wider_path
                else path
            )
        end_terms = [term for (term,) in table.rows if term]
        nodes = await self._resolve_nodes(end_terms)
        return await self.run_blocking(
            self._merge_trails, path, [(nodes[term],) for term in end_terms], table.is_complete
        )

    async def list_path_facts(self, path: GraphPath, limit: int = 20) -> list[Fact]:
        """Return the cited triples along the first trails of `path`."""
        facts: dict[Fact, None] = {}
        for trail in (trail for trail in path.trails if len(trail) == len(path.steps)):
            extended_facts = facts | dict.fromkeys(
                map(_build_fact, (path.start, *trail), path.steps, trail, strict=False)
            )
            if facts and len(extended_facts) > limit:
                break
            facts = extended_facts
        return await self.attach_citations(list(facts))

    async def list_adjacent_facts(self, nodes: Sequence[GraphNode], width: int = 10) -> list[Fact]:
        """Return the triples adjacent to `nodes`, at most `width` per node, predicate and direction."""
        edge_lists = await asyncio.gather(*(self._backend.list_edges([node.term], width) for node in nodes))
        facts = (
            _build_fact(node, edge.step, edge.end)
            for node, edges in zip(nodes, edge_lists, strict=True)
            for edge in edges
        )
        return await self.run_blocking(lambda: list(dict.fromkeys(facts)))

    async def find_links(
        self, nodes: Sequence[GraphNode], ends: Sequence[GraphNode], limit: int = 20
    ) -> list[Fact]:
        """Return at most `limit` cited triples that connect a node in `nodes` to a node in `ends`."""
        neighbourhood = await self.list_adjacent_facts(nodes, self._settings.width)

        def select_links() -> list[Fact]:
            end_set = set(ends) - set(nodes)
            return [fact for fact in neighbourhood if fact.subject in end_set or fact.object in end_set]

        return await self.attach_citations((await self.run_blocking(select_links))[:limit])

    async def list_predicates(self, limit: int = 1000) -> list[GraphNode]:
        return await self._backend.list_predicates(limit)

    async def list_predicate_facts(self, predicate: GraphNode, limit: int = 10) -> list[Fact]:
        return [Fact(s, predicate, o) for s, o in await self._backend.list_pairs(predicate.term, limit)]

    async def attach_citations(self, facts: Sequence[Fact]) -> list[Fact]:
        fact_triples = [Triple(fact.subject.term, fact.predicate.term, fact.object.term) for fact in facts]
        citations = await self._backend.list_citations(fact_triples)
        return [
            replace(fact, citations=fact_citations)
            for fact, fact_citations in zip(facts, citations, strict=True)
        ]

    async def search_nodes(self, text: str) -> Observation:
        try:
            return await tools.search_nodes(self._host, self._backend, text, self._prefixes)
        except SparqlQueryError as error:
            return tools.render_error(error)

    async def search_patterns(self, sparql: str, hint: str = "") -> Observation:
        """Sample the edges of `sparql`, which is an entity, or a query or pattern that binds ?e."""
        try:
            entity_terms: Sequence[str] = (tokens := await self._parse_query(sparql))
            if not (len(tokens) == 1 and terms.is_term(tokens[0])):
                table = await self._run_select(
                    patterns.build_entity_query(tokens).apply_limit(self._settings.width)
                )
                entity_terms = [term for (term,) in table.rows if term]
            return await tools.render_edge_samples(
                self._host, await self._backend.list_edges(entity_terms, 1), hint, self._prefixes
            )
        except SparqlQueryError as error:
            return tools.render_error(error)

    async def execute_query(self, sparql: str) -> Observation:
        try:
            table = await self._run_select(SparqlQuery(await self._parse_query(sparql)))
            nodes = await self._resolve_nodes(term for row in table.rows for term in row if term)
        except SparqlQueryError as error:
            return tools.render_error(error)
        return await self.run_blocking(tools.render_rows, table, nodes, self._prefixes)

    async def find_supporting_facts(self, sparql: str, limit: int = 20) -> list[Fact]:
        """Return the cited triples that `sparql` matched, or an empty list if they cannot be determined."""
        try:
            query, triple_patterns = await self.run_blocking(
                patterns.build_support_query, SparqlQuery(await self._parse_query(sparql))
            )
            table = await self._run_select(query.apply_limit(limit))
            candidates = (await self.run_blocking(patterns.bind_patterns, triple_patterns, table))[
                : 5 * limit
            ]
            if not candidates:
                return []
            existing = await self._backend.run_select(
                patterns.build_existence_query(candidates), self._settings.timeout_s
            )
            matched_triples = [
                candidates[index]
                for index in sorted(
                    {int(terms.get_lexical_form(index)) for (index,) in existing.rows if index}
                )
            ][:limit]
            nodes = await self._resolve_nodes(term for triple in matched_triples for term in triple)
        except SparqlQueryError:
            return []
        return await self.attach_citations(
            [Fact(nodes[s], nodes[p], nodes[o]) for s, p, o in matched_triples]
        )

    async def expand_query(self, sparql: str) -> str:
        """Return `sparql` as executed, with prefixes expanded. Raise SparqlQueryError if it is rejected."""
        return await self.run_blocking(str, SparqlQuery(await self._parse_query(sparql)))

    def abbreviate_term(self, term: str) -> str:
        return terms.abbreviate_term(term, self._prefixes)

    async def _parse_query(self, sparql: str) -> Tokens:
        """Tokenize `sparql`, replacing each `kb:` term with its unique case-insensitive match, if any."""
        tokens = await self.run_blocking(queries.tokenize_query, sparql, self._prefixes)
        names = list({token for token in tokens if token.startswith("<kb:")})
        resolved = await self._backend.resolve_terms(names) if names else {}
        return tuple(resolved.get(token, token) for token in tokens)

    async def _take_step(
        self, path: GraphPath, width: int, step_filter: GraphStep | None = None
    ) -> list[GraphPath]:
        edges = await self._backend.list_edges([end.term for end in path.end_nodes], width + 1, step_filter)
        return await self.run_blocking(_extend_path, path, edges, width)

    def _merge_trails(
        self, path: GraphPath, trails: Sequence[tuple[GraphNode, ...]], complete: bool
    ) -> GraphPath:
        """Merge `trails` into `path`, existing trails first. If `complete`, drop end nodes not in `trails`."""
        new_trails = {trail[-1].term: trail for trail in trails}
        existing_trails = {
            trail[-1].term: trail for trail in path.trails if not complete or trail[-1].term in new_trails
        }
        merged_trails = tuple((existing_trails | new_trails | existing_trails).values())[
            : self._settings.max_rows
        ]
        return replace(path, trails=merged_trails or path.trails, is_complete=complete)

    async def _run_select(
        self, query: SparqlQuery, timeout_s: float | None = None, *, wait_for_load: bool = True
    ) -> ResultTable:
        max_rows = self._settings.max_rows
        query = await self.run_blocking(query.apply_limit, max_rows + 1)
        text = await self.run_blocking(lambda: query.engine_text)
        try:
            table = await self._backend.run_select(
                text, timeout_s or self._settings.timeout_s, wait_for_load=wait_for_load
            )
        except SparqlQueryError as error:
            raise query.translate_error(error) from None
        return ResultTable(table.variables, table.rows[:max_rows], len(table.rows) <= max_rows)

    async def _resolve_nodes(self, requested_terms: Iterable[str]) -> dict[str, GraphNode]:
        unique_terms = await self.run_blocking(lambda: list(dict.fromkeys(requested_terms)))
        stored_nodes = await self._backend.get_nodes(
            [term for term in unique_terms if not terms.is_value(term)][:5000]
        )
        return await self.run_blocking(
            lambda: {
                term: stored_nodes.get(term) or terms.build_unlabelled_node(term) for term in unique_terms
            }
        )


def _extend_path(path: GraphPath, edges: Sequence[Edge], width: int) -> list[GraphPath]:
    trails = {end.term: trail for end, trail in zip(path.end_nodes, path.trails, strict=True)}
    extensions: dict[GraphStep, list[tuple[GraphNode, ...]]] = defaultdict(list)
    for edge in edges:
        extensions[edge.step].append((*trails[edge.origin], edge.end))
    return [
        GraphPath(
            path.start,
            (*path.steps, step),
            tuple(step_trails[:width]),
            path.is_complete and len(step_trails) <= width,
        )
        for step, step_trails in extensions.items()
    ]


def _build_fact(origin: GraphNode, step: GraphStep, target: GraphNode) -> Fact:
    return Fact(origin, step.predicate, target) if step.is_forward else Fact(target, step.predicate, origin)
