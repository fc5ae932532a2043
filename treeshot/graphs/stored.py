"""The PostgreSQL graph backend. Lookups and traversals use indexes; SPARQL runs in the engine."""

import asyncio
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Concatenate

from treeshot.evidence import Citation
from treeshot.graphs.contract import GraphHost, Span
from treeshot.graphs.sparql import results
from treeshot.graphs.sparql.engines import SparqlEnginePool
from treeshot.graphs.types import ResultTable
from treeshot.store import entities, triples, triples_feed
from treeshot.store.database import Database
from treeshot.store.entities import Edge, EntityName, GraphNode, GraphStep
from treeshot.store.triples import Triple

_VALUE_PATTERN = re.compile(r"(?<![0-9A-Za-z_.-])(?:\d{4}-\d\d-\d\d|\d+(?:\.\d+)?)(?![0-9A-Za-z_])")


class PostgresBackend:
    def __init__(self, host: GraphHost, engines: SparqlEnginePool, collection: str) -> None:
        self._host = host
        self._engines = engines
        self._collection = collection
        self._query_lock = asyncio.Lock()  # one question must not occupy all of `sparql.workers`

    async def is_empty(self) -> bool:
        return not await self._query_store(triples.get_triple_count)

    async def get_version(self) -> Hashable:
        return await self._query_store(triples_feed.get_version)

    async def resolve_terms(self, terms: Sequence[str]) -> dict[str, str]:
        return await self._query_store(entities.resolve_terms, terms)

    async def find_exact_names(self, text: str, words: Sequence[Span]) -> list[tuple[Span, EntityName]]:
        ngrams = await self._query_store(entities.find_exact_names, [text[start:end] for start, end in words])
        matches = [
            ((words[start][0], words[stop - 1][1]), entity_name) for start, stop, entity_name in ngrams
        ]
        if numbers := list(_VALUE_PATTERN.finditer(text))[: len(words)]:
            values = await self._query_store(entities.find_values, [number[0] for number in numbers])
            matches += [
                (match.span(), EntityName(match[0], values[match[0]]))
                for match in numbers
                if match[0] in values
            ]
        return matches

    async def find_similar_names(self, text: str, max_frequency: int) -> list[EntityName]:
        return await self._query_store(entities.find_similar_names, text, max_frequency)

    async def get_nodes(self, terms: Sequence[str]) -> dict[str, GraphNode]:
        return await self._query_store(entities.get_nodes, terms)

    async def get_descriptions(self, terms: Sequence[str]) -> dict[str, str]:
        return await self._query_store(entities.get_descriptions, terms)

    async def list_edges(
        self, terms: Sequence[str], width: int, step_filter: GraphStep | None = None
    ) -> list[Edge]:
        return await self._query_store(entities.list_edges, terms, width, step_filter)

    async def list_predicates(self, limit: int) -> list[GraphNode]:
        return await self._query_store(entities.list_predicates, limit)

    async def list_pairs(self, predicate: str, limit: int) -> list[tuple[GraphNode, GraphNode]]:
        return await self._query_store(entities.list_pairs, predicate, limit)

    async def list_citations(self, triples: Sequence[Triple]) -> list[tuple[Citation, ...]]:
        return await self._query_store(entities.list_citations, triples)

    async def run_select(self, sparql: str, timeout_s: float, *, wait_for_load: bool = True) -> ResultTable:
        async with self._query_lock:
            response = await self._engines.run_select(
                self._collection, sparql, timeout_s, wait_for_load=wait_for_load
            )
        return await self._host.call(results.parse_results, response)

    async def load_graph(self) -> None:
        await self._engines.load_graph(self._collection)

    async def _query_store[**P, T](
        self, read: Callable[Concatenate[Database, str, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._host.call(read, self._host.database, self._collection, *args, **kwargs)
