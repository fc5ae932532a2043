"""The graph backend for a remote endpoint. It uses only standard SPARQL."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any
from urllib.parse import quote, unquote

from treeshot.concurrency import gather_or_cancel
from treeshot.evidence import Citation
from treeshot.graphs.contract import GraphHost, Span
from treeshot.graphs.linking import find_word_spans, normalize_text
from treeshot.graphs.sparql.client import SparqlClient
from treeshot.graphs.sparql.terms import (
    BLANK_PREFIX,
    build_unlabelled_node,
    format_iri,
    format_literal,
    get_lexical_form,
    is_value,
    validate_term,
)
from treeshot.graphs.types import ResultTable
from treeshot.settings.graphs import EndpointSettings
from treeshot.store.entities import Edge, EntityName, GraphNode, GraphStep
from treeshot.store.entity_statements import MAX_PREDICATES
from treeshot.store.triples import Triple
from treeshot.text.stop_words import ENTITY_STOP_WORDS

_MAX_WORDS = 60
_MAX_NAME_WORDS = 12
_MAX_VALUES_TERMS = 500
"""Maximum number of terms in one VALUES clause."""
_MAX_ROWS = 2000
_BLANK_PATH_PREFIX = f"{BLANK_PREFIX}way/"
"""A later query cannot reference a blank node, so its term encodes the path to it and its siblings."""


class EndpointBackend:
    """Per-request access to `endpoint` through the shared `client`."""

    def __init__(self, host: GraphHost, endpoint: EndpointSettings, client: SparqlClient) -> None:
        self._host = host
        self._endpoint = endpoint
        self._client = client
        self._timeout_s = host.settings.sparql.timeout_s
        self._semaphore = asyncio.Semaphore(max(1, host.settings.sparql.workers // 2))
        self._label_predicates = [format_iri(label) for label in endpoint.labels]
        self._name_predicates = self._label_predicates + [format_iri(alias) for alias in endpoint.aliases]

    async def is_empty(self) -> bool:
        return False

    async def get_version(self) -> Hashable:
        return None

    async def resolve_terms(self, terms: Sequence[str]) -> dict[str, str]:
        return {}

    async def find_exact_names(self, text: str, words: Sequence[Span]) -> list[tuple[Span, EntityName]]:
        """Look up common spellings of each n-gram, because endpoint indexes match only exact literals."""
        namespace = self._endpoint.namespace
        spans_by_spelling = await self._host.call(_index_spellings, text, words[-_MAX_WORDS:])
        labels = (
            format_literal(name, language)
            for name in spans_by_spelling
            for language in ("", self._endpoint.language)
        )
        rows = await self._select_with_values(
            "?name", labels, "?e ?name", _build_any_predicate_pattern("?e", self._name_predicates, "?name")
        )
        matches = [(get_lexical_form(name), term) for term, name in rows]
        if namespace:
            names_by_iri = {
                format_iri(namespace + name.replace(" ", "_")): name for name in spans_by_spelling
            }
            existence_filter = "FILTER(EXISTS { ?e ?p ?x } || EXISTS { ?x ?p ?e })"
            matches += [
                (names_by_iri[term], term)
                for (term,) in await self._select_with_values("?e", names_by_iri, "?e", existence_filter)
            ]
        entity_names = await self._rank_names(matches)
        return [
            (span, entity_name)
            for entity_name in entity_names
            for span in spans_by_spelling.get(entity_name.name, ())
        ]

    async def find_similar_names(self, text: str, max_frequency: int) -> list[EntityName]:
        if not (search := self._endpoint.search):
            return []
        words = {text[start:end].lower() for start, end in find_word_spans(text)} - ENTITY_STOP_WORDS
        branches = [
            f"{{ SELECT DISTINCT ?e {{ {search.replace('{word}', format_literal(word))} }} "
            f"LIMIT {10 * max_frequency} }}"
            for word in sorted(words, key=lambda word: (-len(word), word))[:8]
        ]
        rows = (
            await self._select_rows(f"SELECT DISTINCT ?e {{ {' UNION '.join(branches)} }}")
            if branches
            else []
        )
        return [
            EntityName(node.name, node)
            for node in (await self.get_nodes([term for (term,) in rows])).values()
        ]

    async def get_nodes(self, terms: Sequence[str]) -> dict[str, GraphNode]:
        labels = await self._fetch_literals(terms, self._label_predicates)
        return await self._host.call(
            lambda: {
                term: GraphNode(term, labels[term]) if term in labels else build_unlabelled_node(term)
                for term in terms
            }
        )

    async def get_descriptions(self, terms: Sequence[str]) -> dict[str, str]:
        return await self._fetch_literals(
            terms, [format_iri(predicate) for predicate in self._endpoint.descriptions]
        )

    async def list_edges(
        self, terms: Sequence[str], width: int, step_filter: GraphStep | None = None
    ) -> list[Edge]:
        directions = [step_filter.is_forward] if step_filter else [True, False]
        row_lists = await asyncio.gather(
            *(self._fetch_directed_edges(terms, width, is_forward, step_filter) for is_forward in directions)
        )
        ends = await self._host.call(_group_ends, dict(zip(directions, row_lists, strict=True)), width)
        nodes = await self.get_nodes([*{predicate for _, predicate in ends}, *chain(*ends.values())])
        edges = (
            Edge(origin, GraphStep(nodes[predicate], is_forward), nodes[end])
            for (is_forward, predicate), origins in ends.items()
            for end, origin in origins.items()
        )
        return await self._host.call(lambda: list(edges))

    async def list_predicates(self, limit: int) -> list[GraphNode]:
        """Return the predicates of the first 100,000 triples, to avoid a full scan."""
        rows = await self._select_rows(
            f"SELECT DISTINCT ?p {{ SELECT ?p {{ ?s ?p ?o }} LIMIT 100000 }} LIMIT {limit}"
        )
        return list(
            (await self.get_nodes([term for (term,) in rows if term not in self._label_predicates])).values()
        )

    async def list_pairs(self, predicate: str, limit: int) -> list[tuple[GraphNode, GraphNode]]:
        rows = await self._select_rows(f"SELECT ?s ?o {{ ?s {validate_term(predicate)} ?o }} LIMIT {limit}")
        nodes = await self.get_nodes([*chain(*rows)])
        return [(nodes[s], nodes[o]) for s, o in rows]

    async def list_citations(self, triples: Sequence[Triple]) -> list[tuple[Citation, ...]]:
        return [() for _ in triples]

    async def run_select(self, sparql: str, timeout_s: float, *, wait_for_load: bool = True) -> ResultTable:
        async with self._semaphore:
            return await self._client.run_select(self._host, sparql, timeout_s)

    async def load_graph(self) -> None:
        pass

    async def _fetch_directed_edges(
        self, terms: Sequence[str], width: int, is_forward: bool, step_filter: GraphStep | None
    ) -> list[list[str]]:
        """Return `[origin, predicate, end]` rows. For high-degree nodes, sample each predicate separately."""
        if not (terms := [term for term in terms if not (is_forward and is_value(term))]):
            return []

        def build_pattern(predicate: str) -> str:
            return " UNION ".join(
                f"{{ {_build_edge_pattern(term, predicate, is_forward)} }}" for term in terms
            )

        if step_filter:
            predicates = [step_filter.predicate.term]
        else:
            label_filter = f"FILTER(?p NOT IN ({', '.join(self._label_predicates)}))"
            rows = await self._select_rows(
                f"SELECT ?from ?p ?to {{ {build_pattern('?p')} {label_filter} }} LIMIT {_MAX_ROWS}"
            )
            if len(rows) < _MAX_ROWS:
                return rows
            rows = await self._select_rows(
                f"SELECT DISTINCT ?p {{ {build_pattern('?p')} {label_filter} }} LIMIT {MAX_PREDICATES}"
            )
            predicates = [predicate for (predicate,) in rows]
        # Scale the limit so that end nodes shared by several origins do not exhaust the sample.
        queries = (
            f"SELECT ?from ?to {{ {build_pattern(validate_term(p))} }} LIMIT {width * len(terms)}"
            for p in predicates
        )
        row_lists = await gather_or_cancel(
            map(self._select_rows, await self._host.call(lambda: list(queries)))
        )
        return await self._host.call(
            lambda: [
                [origin, p, end]
                for p, rows in zip(predicates, row_lists, strict=True)
                for origin, end in rows
            ]
        )

    async def _rank_names(self, matches: Sequence[tuple[str, str]]) -> list[EntityName]:
        """Rank `(name, term)` pairs by descending degree, excluding terms that are used as predicates."""
        terms = list(dict.fromkeys(term for _, term in matches if not term.startswith(BLANK_PREFIX)))[
            :MAX_PREDICATES
        ]
        branches = (
            f"{{ SELECT ({term} AS ?e) (COUNT(*) AS ?n) "
            f"{{ SELECT ?p {{ {{ {term} ?p ?x }} UNION {{ ?x ?p {term} }} }} LIMIT 200 }} }}"
            for term in terms
        )
        degree_query = f"SELECT ?e ?n {{ {' UNION '.join(branches)} FILTER NOT EXISTS {{ ?s ?e ?o }} }}"
        degrees = (
            {term: int(get_lexical_form(degree)) for term, degree in await self._select_rows(degree_query)}
            if terms
            else {}
        )
        nodes = await self.get_nodes(list(degrees))
        ranked_matches = sorted(
            (pair for pair in matches if pair[1] in degrees), key=lambda pair: (-degrees[pair[1]], pair)
        )
        return [EntityName(name, nodes[term]) for name, term in ranked_matches]

    async def _fetch_literals(self, terms: Sequence[str], predicates: Sequence[str]) -> dict[str, str]:
        """Map `terms` to a literal of `predicates` that is untagged or in the endpoint's language."""
        language = format_literal(self._endpoint.language)
        pattern = _build_any_predicate_pattern("?e", predicates, "?text")
        pattern += f" FILTER(LANG(?text) = '' || LANGMATCHES(LANG(?text), {language}))"
        entities = [term for term in terms if not is_value(term) and not term.startswith(BLANK_PREFIX)]
        rows = await self._select_with_values("?e", entities if predicates else [], "?e ?text", pattern)
        return await self._host.call(
            lambda: {term: get_lexical_form(text) for term, text in sorted(rows, reverse=True)}
        )

    async def _select_with_values(
        self, variable: str, terms: Iterable[str], columns: str, pattern: str
    ) -> list[list[str]]:
        unique_terms = await self._host.call(lambda: [validate_term(term) for term in dict.fromkeys(terms)])
        queries = (
            f"SELECT {columns} {{ VALUES {variable} "
            f"{{ {' '.join(unique_terms[offset : offset + _MAX_VALUES_TERMS])} }} "
            f"{pattern} }} LIMIT {_MAX_ROWS}"
            for offset in range(0, len(unique_terms), _MAX_VALUES_TERMS)
        )
        return list(chain(*await gather_or_cancel(map(self._select_rows, queries))))

    async def _select_rows(self, sparql: str) -> list[list[str]]:
        rows = (await self.run_select(sparql, self._timeout_s)).rows
        return await self._host.call(lambda: [[term for term in row if term] for row in rows if all(row)])


def _index_spellings(text: str, words: Sequence[Span]) -> dict[str, list[Span]]:
    """Map each candidate spelling to the spans of the n-grams of `words` that produce it."""
    spans_by_spelling: dict[str, list[Span]] = defaultdict(list)
    for first, (start, _) in enumerate(words):
        for _, end in words[first : first + _MAX_NAME_WORDS]:
            for spelling in _generate_spellings(text[start:end], text[end : end + 1]):
                spans_by_spelling[spelling].append((start, end))
    return spans_by_spelling


def _group_ends(
    rows_by_direction: Mapping[bool, list[list[str]]], width: int
) -> dict[tuple[bool, str], dict[str, str]]:
    """Map `(is_forward, predicate)` to at most `width` end terms, each with one origin."""
    ends: dict[tuple[bool, str], dict[str, str]] = defaultdict(dict)
    for is_forward, rows in rows_by_direction.items():
        for origin, predicate, end in sorted(rows, key=lambda row: row[1:]):
            if end.startswith(BLANK_PREFIX):
                blank_path = json.dumps([*_decode_blank_path(origin), [predicate, is_forward]])
                end = f"{_BLANK_PATH_PREFIX}{quote(blank_path, safe='')}>"
            if len(ends[is_forward, predicate]) < width:
                ends[is_forward, predicate].setdefault(end, origin)
    return ends


def _generate_spellings(ngram: str, next_character: str) -> set[str]:
    words = ngram.replace("_", " ").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split()
    phrase = " ".join(words)
    if all(word in ENTITY_STOP_WORDS for word in normalize_text(phrase).split()) and phrase.islower():
        return set()
    # Short words inside a name, such as "of" or "van", often keep their lower case.
    title_variants = [
        " ".join(word if index and len(word) <= size else word.title() for index, word in enumerate(words))
        for size in (2, 3)
    ]
    headline = " ".join(
        word if index and word in ENTITY_STOP_WORDS else word.title() for index, word in enumerate(words)
    )
    forms = {ngram, phrase, phrase.lower(), phrase.title(), phrase.capitalize(), headline, *title_variants}
    return forms | ({phrase.upper()} if len(phrase) <= 6 else set()) | {phrase + next_character.strip("?, ")}


def _build_any_predicate_pattern(subject: str, predicates: Sequence[str], text: str) -> str:
    return f"VALUES ?by {{ {' '.join(predicates)} }} {subject} ?by {text} ."


def _decode_blank_path(term: str) -> list[Any]:
    """Return the start term encoded in `term`, followed by its `[predicate, is_forward]` steps."""
    return (
        list(json.loads(unquote(term[len(_BLANK_PATH_PREFIX) : -1])))
        if term.startswith(_BLANK_PATH_PREFIX)
        else [term]
    )


def _build_edge_pattern(term: str, predicate: str, is_forward: bool) -> str:
    start, *steps = _decode_blank_path(term)
    origin_term = validate_term(start)
    parts = []
    for index, (step_predicate, is_step_forward) in enumerate(steps):
        parts.append(
            f"{_format_triple(origin_term, validate_term(step_predicate), f'?b{index}', is_step_forward)} "
            f"FILTER(ISBLANK(?b{index}))"
        )
        origin_term = f"?b{index}"
    last_step = _format_triple(origin_term, predicate, "?to", is_forward)
    return f"{' '.join(parts)} {last_step} BIND({validate_term(term)} AS ?from)"


def _format_triple(origin_term: str, predicate: str, target_term: str, is_forward: bool) -> str:
    return (
        f"{origin_term} {predicate} {target_term} ."
        if is_forward
        else f"{target_term} {predicate} {origin_term} ."
    )
