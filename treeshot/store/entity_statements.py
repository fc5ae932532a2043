"""The statements that `entities` runs. Each takes the parameters `collection` and `items`, a JSON array.

Lookups are scalar or lateral, and `+ 0` hides the broad indexes, so that no plan grows with the graph.
Each statement is built once, because building it takes longer than running it.
"""

from functools import cache
from typing import Any

import sqlalchemy
from sqlalchemy import (
    CTE,
    ColumnElement,
    FromClause,
    Integer,
    Select,
    Text,
    bindparam,
    case,
    cast,
    column,
    func,
    literal,
    or_,
    select,
    true,
    union,
    union_all,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, aggregate_order_by, array

from treeshot.store.schema import documents, edge_passages, edges, graphs, names, passages, terms
from treeshot.store.subqueries import prevent_flattening, select_correlated

OPAQUE_TERM_PATTERN = (
    r"^<blank:|/statement/|[/#:]([mg][./][0-9][0-9a-z_]*|(cvt|node|stmt|statement|mediator)[_.-]?[0-9]+)>$"
)
"""Matches the terms that are mediator nodes unless they have a label."""
MAX_HOMONYMS = 10
MAX_PREDICATES = 200
"""The maximum number of predicates listed for one node in one direction."""
_MAX_COMPARED_HOMONYMS = 200
"""The maximum number of homonyms whose degrees are compared."""

type _Statement = Select[*tuple[Any, ...]]
type _Expression = ColumnElement[Any]

_GRAPH_ID = select(graphs.c.id).where(graphs.c.collection == bindparam("collection")).scalar_subquery()
_ITEMS = (
    func.jsonb_array_elements_text(cast(bindparam("items", type_=Text), JSONB))
    .table_valued(column("text", Text), with_ordinality="n")
    .render_derived("items")
)
_LIMIT = bindparam("limit", type_=Integer)
_PREDICATE_TERM = bindparam("predicate", type_=Text)

# An n-gram is extended only while it is a prefix of a name, so the cost is linear in the word count.
_WORD_RUNS = """WITH RECURSIVE input AS MATERIALIZED (
        SELECT array_agg(treeshot.words(text) ORDER BY n) AS tokens
        FROM jsonb_array_elements_text(CAST(:items AS jsonb)) WITH ORDINALITY items (text, n)
    ), prefixes (first, last, run) AS (
        SELECT n, n, tokens[n] COLLATE "C" FROM input, generate_subscripts(tokens, 1) n WHERE tokens[n] <> ''
        UNION ALL SELECT first, last + 1, rtrim(run || ' ' || tokens[last + 1]) FROM prefixes, input
        WHERE last < cardinality(tokens) AND starts_with((SELECT words FROM treeshot.names
            WHERE graph = (SELECT id FROM treeshot.graphs WHERE collection = :collection) AND words > run || ' '
            ORDER BY words LIMIT 1), run || ' ')
    ) SELECT * FROM prefixes"""
_WORD_PROBES = """SELECT word, array_to_string(tokens[index : 400], ' ') AS suffix,
        reverse(array_to_string(tokens[1 : index], ' ')) AS reversed_prefix
    FROM jsonb_array_elements_text(CAST(:items AS jsonb)) text, string_to_array(treeshot.words(text), ' ') tokens,
        unnest(tokens) WITH ORDINALITY indexed (word, index)"""


@cache
def select_exact_names() -> _Statement:
    """Columns: start index, stop index, name, node. Among homonyms the highest degree comes first."""
    runs = sqlalchemy.text(_WORD_RUNS).columns(first=Integer, last=Integer, run=Text).cte("runs")
    distinct_runs = select(runs.c.run).distinct().subquery()
    candidates = (
        select_correlated(names, names.c.entity, names.c.name, names.c.rank)
        .where(names.c.graph == _GRAPH_ID, names.c.words == distinct_runs.c.run)
        .order_by(names.c.rank)
        .limit(_MAX_COMPARED_HOMONYMS)
        .subquery()
    )
    degree = _count_edges(candidates.c.entity).label("degree")
    homonyms = (
        select(candidates, degree)
        .order_by(degree.desc(), candidates.c.entity)
        .limit(2 * MAX_HOMONYMS)
        .lateral()
    )
    matches = _materialize_cte(
        select(distinct_runs, homonyms).select_from(_cross_join(distinct_runs, homonyms))
    )
    node = _select_node(matches.c.entity)
    return (
        select(runs.c.first - 1, runs.c.last, matches.c.name, node)
        .select_from(_cross_join(matches.join(runs, matches.c.run == runs.c.run), node))
        .where(_is_not_predicate(node))
        .order_by(runs.c.first, runs.c.last, matches.c.degree.desc(), matches.c.rank, matches.c.entity)
    )


@cache
def select_similar_names() -> _Statement:
    """Columns: name, node. Parameter: `max_frequency`.

    One typo leaves at least half of a name intact, so the name sorts next to it from one end or the other.
    """
    max_frequency = bindparam("max_frequency", type_=Integer)
    probes = _materialize_cte(
        sqlalchemy.text(_WORD_PROBES).columns(word=Text, suffix=Text, reversed_prefix=Text)
    )
    entity_names = select_correlated(names, names.c.name, names.c.entity)
    neighbours = union_all(
        *(
            entity_names.where(names.c.graph == _GRAPH_ID, condition).order_by(order).limit(3)
            for key, probe in (
                (names.c.words, probes.c.suffix.collate("C")),
                (func.reverse(names.c.words), probes.c.reversed_prefix.collate("C")),
            )
            for condition, order in ((key > probe, key.asc()), (key <= probe, key.desc()))
        )
    ).lateral()
    words = select(probes.c.word).where(func.length(probes.c.word) > 2).distinct().subquery()
    has_word = func.string_to_array(names.c.words, " ").bool_op("@>")(array([words.c.word.collate("C")]))
    with_word = (
        entity_names.where(names.c.graph + 0 == _GRAPH_ID, has_word).limit(max_frequency + 1).subquery()
    )
    counted = select(with_word, func.count().over().label("frequency")).lateral()
    matches = union(
        select(neighbours).select_from(_cross_join(probes, neighbours)),
        select(counted.c.name, counted.c.entity)
        .select_from(_cross_join(words, counted))
        .where(counted.c.frequency <= max_frequency),
    ).subquery()
    node = _select_node(matches.c.entity)
    return (
        select(matches.c.name, node)
        .select_from(_cross_join(matches, node))
        .where(_is_not_predicate(node))
        .order_by(matches.c.entity)
    )


@cache
def select_values() -> _Statement:
    """Columns: item, node."""
    term = select(func.treeshot.term(_ITEMS.c.text, "object")).correlate(_ITEMS).scalar_subquery()
    node = _select_node(_find_key(term))
    return select(_ITEMS.c.text, node).select_from(_cross_join(_ITEMS, node))


@cache
def select_nodes() -> _Statement:
    key = func.coalesce(_find_key(_ITEMS.c.text, is_predicate=True), _find_key(_ITEMS.c.text))
    keys = prevent_flattening(select(key.label("key"))).lateral()
    node = _select_node(keys.c.key)
    return select(node).select_from(_cross_join(_ITEMS, keys, node))


@cache
def select_case_variants() -> _Statement:
    """Columns: item, its only stored variant. Parameter: `folded`, a JSON object of each item in lower case."""
    folded_term = cast(bindparam("folded", type_=Text), JSONB).op("->>", return_type=Text)(_ITEMS.c.text)
    folded = prevent_flattening(select(folded_term.label("term")).correlate(_ITEMS)).lateral()
    graph_terms = select_correlated(terms, terms.c.term).where(terms.c.graph + 0 == _GRAPH_ID)
    variants = union(
        graph_terms.where(terms.c.term == _ITEMS.c.text.collate("C")),
        graph_terms.where(terms.c.term == folded.c.term.collate("C")),
        graph_terms.where(terms.c.folded_term == folded.c.term.collate("C")).limit(3),
    ).lateral()
    return (
        select(_ITEMS.c.text, func.min(variants.c.term))
        .select_from(_cross_join(_ITEMS, folded, variants))
        .group_by(_ITEMS.c.text)
        .having(func.count() == 1)
    )


@cache
def select_descriptions() -> _Statement:
    """Columns: item, description. One in English or without a language is preferred."""
    predicate = terms.alias()
    objects = (
        select_correlated(edges, edges.c.object)
        .where(edges.c.subject == _find_key(_ITEMS.c.text), edges.c.predicate == predicate.c.key)
        .limit(300)
        .lateral()
    )
    value = prevent_flattening(
        select_correlated(terms, terms.c.term, terms.c.name).where(terms.c.key == objects.c.object)
    ).lateral()
    description = (
        select(value.c.name)
        .select_from(_cross_join(predicate, objects, value))
        .where(
            predicate.c.graph == _GRAPH_ID, predicate.c.kind == "predicate", predicate.c.role == "description"
        )
        .order_by(value.c.term.bool_op("~")('"(@en(-.*)?)?$').desc(), objects.c.object)
        .limit(1)
        .lateral()
    )
    return select(_ITEMS.c.text, description).select_from(_cross_join(_ITEMS, description))


@cache
def select_edges(only_forward: bool | None) -> _Statement:
    """Columns: item, predicate's node, is forward, end's node. Parameter: `width`.

    Unless `only_forward` is None, it selects only that direction of the parameter `predicate`.
    """
    width = bindparam("width", type_=Integer)
    origins = _materialize_cte(select(_ITEMS.c.n, _ITEMS.c.text, _find_key(_ITEMS.c.text).label("key")))
    branches = []
    for forward in (True, False) if only_forward is None else (only_forward,):
        source, target = (edges.c.subject, edges.c.object) if forward else (edges.c.object, edges.c.subject)
        is_at_origin = source == origins.c.key
        predicates = (
            _select_distinct_predicates(is_at_origin)
            if only_forward is None
            else select(_find_key(_PREDICATE_TERM, is_predicate=True).label("predicate"))
        ).lateral()
        targets = (
            select_correlated(edges, target.label("target"))
            .where(is_at_origin, edges.c.predicate == predicates.c.predicate)
            .order_by(target)
            .limit(width)
            .lateral()
        )
        branch = select(origins.c.n, origins.c.text, predicates, literal(forward).label("forward"), targets)
        branches.append(branch.select_from(_cross_join(origins, predicates, targets)))
    all_edges = union_all(*branches).subquery()
    identity = all_edges.c["predicate", "forward", "target"]
    # `distinct_on` needs SQLAlchemy 2.1, which LiteLLM's gateway excludes.
    distinct_edges = select(all_edges).prefix_with("DISTINCT ON (predicate, forward, target)")
    edge = distinct_edges.order_by(*identity, all_edges.c.n).subquery().c
    role = select_correlated(terms, func.treeshot.edge_role(terms.c.role, func.min(edge.text)))
    first_values = (
        func.array_agg(aggregate_order_by(value, edge.n, edge.target), type_=ARRAY(value.type))[
            1:width
        ].label(name)
        for name, value in (("origins", edge.text), ("targets", edge.target))
    )
    steps = _materialize_cte(
        select(edge.predicate, edge.forward, *first_values)
        .group_by(edge.predicate, edge.forward)
        .having(role.where(terms.c.key == edge.predicate).scalar_subquery().is_distinct_from("name"))
    )
    predicate = _select_node(steps.c.predicate)
    ends = func.unnest(steps.c.origins, steps.c.targets).table_valued("origin", "target", with_ordinality="n")
    ends = ends.render_derived()
    node = _select_node(ends.c.target)
    return (
        select(ends.c.origin, predicate, steps.c.forward, node)
        .select_from(_cross_join(steps, predicate, ends, node))
        .order_by(steps.c.forward.desc(), predicate.c.term, ends.c.n)
    )


@cache
def select_predicates() -> _Statement:
    """Parameter: `limit`."""
    keys = (
        select(terms.c.key)
        .where(terms.c.graph == _GRAPH_ID, terms.c.kind == "predicate", terms.c.role.is_distinct_from("name"))
        .order_by(terms.c.key + 0)
        .limit(_LIMIT)
        .subquery()
    )
    node = _select_node(keys.c.key)
    return select(node).select_from(_cross_join(keys, node)).order_by(keys.c.key)


@cache
def select_pairs() -> _Statement:
    """Columns: subject's node, object's node. Parameters: `predicate`, `limit`."""
    pairs = (
        select(edges.c.subject, edges.c.object)
        .where(edges.c.graph == _GRAPH_ID, edges.c.predicate == _find_key(_PREDICATE_TERM, is_predicate=True))
        .limit(_LIMIT)
        .subquery()
    )
    nodes = [_select_node(key) for key in pairs.c]
    return select(*nodes).select_from(_cross_join(pairs, *nodes))


@cache
def select_passage_keys() -> _Statement:
    """Columns: item number, passage key. Each item is a triple of terms."""
    triple = cast(_ITEMS.c.text, JSONB)
    edge_key = select_correlated(edges, edges.c.key).where(
        edges.c.subject == _find_key(triple.op("->>")(0)),
        edges.c.predicate == _find_key(triple.op("->>")(1), is_predicate=True),
        edges.c.object == _find_key(triple.op("->>")(2)),
    )
    links = (
        select_correlated(edge_passages, edge_passages.c.passage)
        .where(edge_passages.c.edge == edge_key.scalar_subquery())
        .order_by(edge_passages.c.passage)
        .limit(3)
        .lateral()
    )
    return (
        select(_ITEMS.c.n, links)
        .select_from(_cross_join(_ITEMS, links))
        .order_by(_ITEMS.c.n, links.c.passage)
    )


@cache
def select_citations() -> _Statement:
    """Columns: item number, document name, page, URL."""
    links = select_passage_keys().order_by(None).subquery()
    return (
        select(links.c.n, documents.c.name, passages.c.page, documents.c.url)
        .join_from(links, passages, passages.c.key == links.c.passage)
        .join(documents, documents.c.key == passages.c.document)
        .distinct()
        .order_by(links.c.n, documents.c.name, passages.c.page)
    )


def _cross_join(source: FromClause, *others: FromClause) -> FromClause:
    for other in others:
        source = source.join(other, true())
    return source


def _materialize_cte(statement: sqlalchemy.SelectBase) -> CTE:
    return statement.cte().prefix_with("MATERIALIZED")


def _find_key(term: _Expression, *, is_predicate: bool = False) -> _Expression:
    row = terms.alias()
    has_kind = row.c.kind == "predicate" if is_predicate else row.c.kind != "predicate"
    return (
        select_correlated(row, row.c.key)
        .where(row.c.term == cast(term, Text).collate("C"), row.c.graph + 0 == _GRAPH_ID, has_kind)
        .limit(1)
        .scalar_subquery()
    )


def _select_node(key: _Expression) -> FromClause:
    """Return a lateral row with the fields of a `GraphNode`. A predicate uses the labels of the entity with
    its IRI.
    """
    row = terms.alias()
    entity = case(
        (row.c.kind != "predicate", row.c.key),
        (or_(row.c.term.not_like("<kb:%"), func.treeshot.is_id(row.c.term)), _find_key(row.c.term)),
    )
    best_name = (
        select_correlated(names, names.c.name)
        .where(names.c.rank < 3, names.c.entity == entity)
        .order_by(names.c.rank, names.c.edge)
        .limit(1)
    )
    labels = prevent_flattening(select(best_name.scalar_subquery().label("label"))).lateral()
    spelling = case(((row.c.name == "") & (row.c.kind != "value"), row.c.term), else_=row.c.name)
    is_opaque = (
        (row.c.kind == "entity") & labels.c.label.is_(None) & row.c.term.bool_op("~*")(OPAQUE_TERM_PATTERN)
    )
    return prevent_flattening(
        select(row.c.term, func.coalesce(labels.c.label, spelling).label("name"), is_opaque.label("opaque"))
        .select_from(_cross_join(row, labels))
        .where(row.c.key == key)
        .correlate_except(row, labels)
    ).lateral()


def _count_edges(key: _Expression) -> _Expression:
    """Return the degree of the node `key`, capped at 200."""
    directions = (
        select_correlated(edges, true()).where(end == key) for end in (edges.c.subject, edges.c.object)
    )
    return select(func.count()).select_from(union_all(*directions).limit(200).subquery()).scalar_subquery()


def _is_not_predicate(node: FromClause) -> ColumnElement[bool]:
    """Detect terms used as predicates: a schema labels them, but they must not be linked as entities."""
    return node.c.term.like("<kb:%") | _find_key(node.c.term, is_predicate=True).is_(None)


def _select_distinct_predicates(condition: ColumnElement[bool]) -> _Statement:
    """List predicates with an index skip scan, so that the cost does not depend on the node's degree."""
    first = select_correlated(edges, edges.c.predicate).where(condition).order_by(edges.c.predicate).limit(1)
    scan = select(first.scalar_subquery().label("predicate")).cte(recursive=True, nesting=True)
    following = first.where(edges.c.predicate > scan.c.predicate).scalar_subquery()
    scan = scan.union_all(select(following).select_from(scan).where(scan.c.predicate.is_not(None)))
    return select(scan.c.predicate).where(scan.c.predicate.is_not(None)).limit(MAX_PREDICATES)
