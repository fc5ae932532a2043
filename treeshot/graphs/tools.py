"""Render the observations of the SearchNodes, SearchGraphPatterns and ExecuteSPARQL tools."""

from collections.abc import Iterable, Mapping, Sequence

from rapidfuzz import fuzz

from treeshot.graphs import linking
from treeshot.graphs.contract import GraphBackend, GraphHost, Span
from treeshot.graphs.sparql import terms
from treeshot.graphs.types import Observation, ResultTable
from treeshot.store.entities import Edge, EntityName, GraphNode
from treeshot.text.stop_words import ENTITY_STOP_WORDS
from treeshot.types import Problem

MAX_RESULTS = 10
MAX_CHARACTERS = 2000
EMPTY_OBSERVATION = Observation("No results.")
_MAX_WORD_FREQUENCY = 100
_MIN_SIMILARITY = 70
_MAX_NAME_CHARACTERS = 200


def render_error(error: terms.SparqlQueryError) -> Observation:
    return Observation(_truncate_text(f"Error: {' '.join(error.detail.split())}"))


async def search_nodes(
    host: GraphHost, backend: GraphBackend, text: str, prefixes: Mapping[str, str]
) -> Observation:
    text = text[:_MAX_NAME_CHARACTERS]
    if not linking.normalize_text(text):
        return EMPTY_OBSERVATION
    exact_matches = await backend.find_exact_names(text, linking.find_word_spans(text))
    nodes = await host.call(
        _rank_nodes, text, exact_matches, await backend.find_similar_names(text, _MAX_WORD_FREQUENCY)
    )
    descriptions = await backend.get_descriptions([node.term for node in nodes])
    lines = (
        _format_node(node, prefixes)
        + (f": {_format_line(descriptions[node.term])}" if node.term in descriptions else "")
        for node in nodes
    )
    return await host.call(_build_observation, lines, nodes)


def _rank_nodes(
    text: str, exact_matches: Sequence[tuple[Span, EntityName]], similar_names: Sequence[EntityName]
) -> list[GraphNode]:
    """Rank exact matches first (same case before other cases), then the others by string similarity."""
    normalized_text = linking.normalize_text(text)
    words = linking.find_word_spans(text)
    stripped_text = text.strip()
    exact = [entity_name for span, entity_name in exact_matches if span == (words[0][0], words[-1][1])]
    exact.sort(
        key=lambda entity_name: (
            entity_name.name.casefold() != stripped_text.casefold(),
            entity_name.name != stripped_text,
        )
    )
    candidates = [*(entity_name for _, entity_name in exact_matches), *similar_names]
    scores = {
        entity_name: (fuzz.WRatio(normalized_text, name), fuzz.ratio(normalized_text, name))
        for entity_name in candidates
        if (name := linking.normalize_text(entity_name.name)) not in ENTITY_STOP_WORDS
    }
    ranked_names = sorted(
        (candidate for candidate in scores if scores[candidate][0] >= _MIN_SIMILARITY),
        key=scores.__getitem__,
        reverse=True,
    )
    return list(dict.fromkeys(entity_name.node for entity_name in exact + ranked_names))[:MAX_RESULTS]


async def render_edge_samples(
    host: GraphHost, edges: Sequence[Edge], hint: str, prefixes: Mapping[str, str]
) -> Observation:
    """Render the `edges` whose predicates are most similar to `hint` in embedding space."""
    if hint.strip() and len(edges) > 1:
        names = [
            hint[:_MAX_NAME_CHARACTERS],
            *(
                linking.normalize_text(edge.step.predicate.name)[:_MAX_NAME_CHARACTERS] or "?"
                for edge in edges
            ),
        ]
        hint_vector, *vectors = (
            embedding.text.pooled for embedding in await host.encode([Problem(name) for name in names])
        )
        edges = [
            edges[index]
            for index in sorted(range(len(edges)), key=lambda index: -float(vectors[index] @ hint_vector))
        ]
    lines = (
        "{1} {0} {2}".format(
            _format_node(edge.step.predicate, prefixes),
            *("?e", _format_node(edge.end, prefixes))[:: 1 if edge.step.is_forward else -1],
        )
        for edge in edges[:MAX_RESULTS]
    )
    return await host.call(_build_observation, lines, [edge.end for edge in edges[:MAX_RESULTS]])


def render_rows(
    table: ResultTable, nodes: Mapping[str, GraphNode], prefixes: Mapping[str, str]
) -> Observation:
    lines = [
        " | ".join(_format_node(nodes[term], prefixes) if term else "" for term in row) for row in table.rows
    ]
    if not table.is_complete:
        lines.insert(0, f"The first {len(lines):,} results:")
    first_terms = (next(filter(None, row), None) for row in table.rows)
    return _build_observation(lines, list(dict.fromkeys(nodes[term] for term in first_terms if term)))


def _build_observation(lines: Iterable[str], nodes: Sequence[GraphNode]) -> Observation:
    return Observation(_truncate_text("\n".join(lines)), tuple(nodes)) if nodes else EMPTY_OBSERVATION


def _format_node(node: GraphNode, prefixes: Mapping[str, str]) -> str:
    """Return the abbreviated term, followed by the node's name unless the term contains it."""
    abbreviation = terms.abbreviate_term(node.term, prefixes)
    omit_name = (
        node.is_opaque
        or terms.is_value(node.term)
        or linking.normalize_text(abbreviation).endswith(linking.normalize_text(node.name))
    )
    return abbreviation if omit_name else f"{abbreviation} ({_format_line(node.name)})"


def _format_line(text: str) -> str:
    return " ".join(text.split())[:_MAX_NAME_CHARACTERS]


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 3] + "..."
