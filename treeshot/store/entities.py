"""Indexed lookups in a collection's graph: entities by name, and their adjacent edges."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Executable

from treeshot.evidence import Citation
from treeshot.store import entity_statements as statements
from treeshot.store.database import Database, execute_sql, force_index_scans
from treeshot.store.triples import Triple, encode_json


@dataclass(frozen=True, slots=True)
class GraphNode:
    """An entity, a predicate or a value."""

    term: str
    """The term in SPARQL syntax."""
    name: str
    """The label, or else the stored spelling, including underscores."""
    is_opaque: bool = False
    """Whether the node has an ID but no name, such as a mediator node."""


class EntityName(NamedTuple):
    """A node's stored spelling, label or alias."""

    name: str
    node: GraphNode


@dataclass(frozen=True, slots=True)
class GraphStep:
    predicate: GraphNode
    is_forward: bool = True
    """Whether the step goes from subject to object."""


class Edge(NamedTuple):
    origin: str
    step: GraphStep
    end: GraphNode


def _fetch_rows(
    database: Database, statement: Executable, collection: str, items: Sequence[Any], **parameters: Any
) -> list[Any]:
    with database.transaction() as connection:
        force_index_scans(connection)
        return list(
            execute_sql(connection, statement, collection=collection, items=encode_json(items), **parameters)
        )


def find_exact_names(
    database: Database, collection: str, words: Sequence[str]
) -> list[tuple[int, int, EntityName]]:
    """Return the slices of `words` that equal a name, ignoring case, accents and punctuation."""
    rows = _fetch_rows(database, statements.select_exact_names(), collection, words)
    return [(start, stop, EntityName(name, GraphNode(*node))) for start, stop, name, *node in rows]


def find_values(database: Database, collection: str, texts: Sequence[str]) -> dict[str, GraphNode]:
    """Return the nodes of those `texts` that are stored numbers or dates."""
    return {
        text: GraphNode(*node)
        for text, *node in _fetch_rows(database, statements.select_values(), collection, texts)
    }


def find_similar_names(
    database: Database, collection: str, text: str, max_frequency: int
) -> list[EntityName]:
    """Return names that begin or end like a part of `text`, or share a word that at most `max_frequency` names have."""
    rows = _fetch_rows(
        database, statements.select_similar_names(), collection, [text], max_frequency=max_frequency
    )
    return [EntityName(name, GraphNode(*node)) for name, *node in rows]


def get_nodes(database: Database, collection: str, terms: Sequence[str]) -> dict[str, GraphNode]:
    """Map `terms` to nodes, omitting terms that are not in the graph."""
    return {
        row.term: GraphNode(*row)
        for row in _fetch_rows(database, statements.select_nodes(), collection, terms)
    }


def resolve_terms(database: Database, collection: str, terms: Sequence[str]) -> dict[str, str]:
    """Map each `kb:` term that is not stored to the stored term that differs from it only in case, if just one does."""
    folded = {term: re.sub("%[0-9a-f]{2}", lambda escape: escape[0].upper(), term.lower()) for term in terms}
    return dict(
        _fetch_rows(database, statements.select_case_variants(), collection, terms, folded=json.dumps(folded))
    )


def get_descriptions(database: Database, collection: str, terms: Sequence[str]) -> dict[str, str]:
    return dict(_fetch_rows(database, statements.select_descriptions(), collection, terms))


def list_edges(
    database: Database,
    collection: str,
    terms: Sequence[str],
    width: int,
    step_filter: GraphStep | None = None,
) -> list[Edge]:
    """For each predicate and direction at `terms`, return one edge to each of at most `width` other ends.

    Labels are omitted.
    """
    statement = statements.select_edges(step_filter.is_forward if step_filter else None)
    rows = _fetch_rows(
        database,
        statement,
        collection,
        terms,
        width=width,
        predicate=step_filter and step_filter.predicate.term,
    )
    return [Edge(row[0], GraphStep(GraphNode(*row[1:4]), row[4]), GraphNode(*row[5:])) for row in rows]


def list_predicates(database: Database, collection: str, limit: int) -> list[GraphNode]:
    """Return the predicates that do not give a name, oldest first."""
    return [
        GraphNode(*row)
        for row in _fetch_rows(database, statements.select_predicates(), collection, [], limit=limit)
    ]


def list_pairs(
    database: Database, collection: str, predicate: str, limit: int
) -> list[tuple[GraphNode, GraphNode]]:
    """Return the subjects and objects of at most `limit` triples with `predicate`."""
    rows = _fetch_rows(database, statements.select_pairs(), collection, [], predicate=predicate, limit=limit)
    return [(GraphNode(*row[:3]), GraphNode(*row[3:])) for row in rows]


def list_passage_keys(database: Database, collection: str, triples: Sequence[Triple]) -> list[list[int]]:
    """For each triple of terms, return the keys of at most 3 passages that it was extracted from."""
    rows = _fetch_rows(database, statements.select_passage_keys(), collection, triples)
    return [
        [passage for item_number, passage in rows if item_number == index]
        for index in range(1, len(triples) + 1)
    ]


def list_citations(
    database: Database, collection: str, triples: Sequence[Triple]
) -> list[tuple[Citation, ...]]:
    """For each triple of terms, return the citations of at most 3 passages that it was extracted from."""
    rows = _fetch_rows(database, statements.select_citations(), collection, triples)
    return [
        tuple(Citation(*row[1:]) for row in rows if row[0] == item_number)
        for item_number in range(1, len(triples) + 1)
    ]
