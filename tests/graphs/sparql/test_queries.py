"""Queries are read-only and confined to their collection, and text cannot inject SPARQL."""

import json
from contextlib import suppress

import pyoxigraph
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.graph_helpers import is_error, list_names
from treeshot.graphs.sparql import patterns, queries, terms
from treeshot.graphs.sparql.engines import SparqlEnginePool
from treeshot.graphs.sparql.queries import SparqlQuery
from treeshot.graphs.sparql.terms import SparqlQueryError
from treeshot.graphs.types import GraphPath
from treeshot.plugins.services import Services
from treeshot.settings import Settings
from treeshot.store.database import sanitize_text

property_settings = settings(max_examples=300, deadline=None, derandomize=True, database=None)
FRAGMENTS = [
    *"\"'\\<>{}()#.;,?$@^ \n\r\t\0%:_é姚",
    "\\u0022",
    "\\u005c",
    '"""',
    "\\U0000003E",
    "SERVICE",
    "a",
    "\x7f",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.characters(), max_size=10).map("".join)


VALID_QUERIES = r"""SELECT (CONCAT(STR(?s), "-", 'x') AS ?c) (COALESCE(?no, -1.5e0) AS ?d) { ?s kb:n ?o }
SELECT ?s { ?s kb:n ?n FILTER(?n<3&&?n>1||?n=-4) }
SELECT ?s { ?s kb:n ?n FILTER(?n-1 = 1 && ?n NOT IN (5, 6) && !isIRI(?n) && ?n IN (2)) }
SELECT $s { $s (kb:p|^kb:q)+/kb:n? ?o } ORDER BY ASC($s) DESC(?o) OFFSET 1 LIMIT 2
SELECT ?o { kb:a (kb:p|kb:q)* ?o ; !(kb:p|a) [] . }
SELECT ?s { ?s kb:p [ kb:n 2 ] , _:x . FILTER NOT EXISTS { ?s a kb:t } MINUS { ?s kb:n 9 } }
SELECT ?s (GROUP_CONCAT(DISTINCT STR(?o); separator=", ") AS ?g) { ?s kb:n ?o } GROUP BY ?s HAVING (SUM(?o) > 1)
SELECT (COUNT(DISTINCT *) AS ?n) (MAX(xsd:integer("7"^^xsd:string)) AS ?m) { ?s ?p ?o }
SELECT ?s ?v { VALUES (?s ?v) { (kb:a true) (kb:b UNDEF) } OPTIONAL { ?s kb:n ?v } }
SELECT ?s { { SELECT ?s { ?s kb:n ?n } ORDER BY ?n LIMIT 1 } } VALUES ?s { kb:a kb:b }
SELECT ?s { ?s rdfs:label "Caf\u00e9 #1"@en-GB FILTER REGEX(STR(?s), "^KB:\\w", "i") }
SELECT (IF(LANGMATCHES(LANG(?l), "en"), REPLACE(SUBSTR(?l, 2), '''a''', "'"), 0) AS ?x) { ?s rdfs:label ?l }"""


@pytest.mark.parametrize("query", VALID_QUERIES.splitlines())
def test_query_serialized_returns_same_results(query):
    store = pyoxigraph.Store()
    prefixes = terms.PREFIXES
    label = f'<{prefixes["rdfs"]}label> "Café #1"@en-gb'
    turtle = f"<kb:a> <kb:p> <kb:b> ; <kb:n> 1 ; {label} . <kb:b> <kb:n> 2 ; <kb:q> <kb:c> ."
    store.load(turtle, pyoxigraph.RdfFormat.TURTLE)
    expected = sorted(map(str, store.query(query, prefixes=prefixes)))
    assert expected
    parsed_query = SparqlQuery(queries.tokenize_query(query, prefixes))
    for serialized in (parsed_query.apply_limit(100).engine_text, str(parsed_query)):
        assert sorted(map(str, store.query(serialized))) == expected


def build_forbidden_queries(url):
    pattern = "{ ?s ?p ?o }"
    return [
        f"SELECT * {{ SERVICE <{url}> {pattern} }}",
        f"SELECT * {{ sErViCe SILENT<{url}>{pattern} }}",
        f"SELECT * {{ \\u0053ERVICE <{url}> {pattern} }}",
        f"SELECT * {{ \\U00000053ERVICE <{url}> {pattern} }}",
        f"SELECT * {{ \u017fERVICE <{url}> {pattern} }}",
        f"SELECT * {{ # \rSERVICE <{url}> {pattern} }}",
        f"SELECT * {{ ?a ?b 1SERVICE<{url}>{pattern} }}",
        f"SELECT * {{ ?a ?b trueSERVICE<{url}>{pattern} }}",
        f"PREFIX : <{url}> SELECT * {{ SERVICE:{pattern} }}",
        f"PREFIX : <{url}> PREFIX SERVICE: <{url}> SELECT * {{ SERVICE:{pattern} }}",
        f"PREFIX : <{url}> SELECT * {{ FILTER(0<kb:x||true)SERVICE:#>\n{pattern} }}",
        f"PREFIX : <{url}> SELECT * {{ FILTER(!BOUND(?a)||0<kb:x)SERVICE:#>\n)}}",
        f"SELECT * FROM <{url}> {pattern}",
        f"SELECT * FROM NAMED <{url}> {{ GRAPH ?g {pattern} }}",
        f"LOAD <{url}>",
        f"ASK {{}} ; LOAD <{url}>",
        f"SELECT (<bif:http_get>('{url}') AS ?x) {{}}",
        f"SELECT * {{ BIND(<http://example.org/fetch>('{url}') AS ?x) }}",
        "DELETE WHERE { ?s ?p ?o }",
        "INSERT DATA { kb:a kb:b kb:c }",
    ]


async def test_execute_remote_access_or_update_is_rejected(add_triples, create_registry, endpoint):
    add_triples("a|p|b")
    postgres_graph = create_registry().get_graph("default")
    endpoint_graph = create_registry(endpoints={"default": {"url": endpoint.url}}).get_graph("default")
    for query in build_forbidden_queries(endpoint.url):
        assert is_error(await postgres_graph.execute_query(query)), query
        assert is_error(await postgres_graph.search_patterns(query.replace("?s", "?e"))), query
        assert await postgres_graph.find_supporting_facts(query) == []
    assert endpoint.requests == []
    for query in build_forbidden_queries(endpoint.url):
        assert is_error(await endpoint_graph.execute_query(query)), query
    assert not any("SERVICE" in form["query"].partition("\n")[2].upper() for _, form in endpoint.requests)
    assert list_names((await postgres_graph.execute_query("SELECT ?o { ?s ?p ?o }")).results) == ["b"]


async def test_engine_unvalidated_service_query_cannot_connect(database, endpoint):
    engines = SparqlEnginePool(Services(Settings(), database, None))
    with pytest.raises(SparqlQueryError, match="open files"):
        await engines.run_select("default", build_forbidden_queries(endpoint.url)[0], 30, wait_for_load=True)
    await engines.aclose()
    assert endpoint.requests == []


@property_settings
@given(texts)
def test_format_literal_any_text_round_trips(text):
    serialized = f"SELECT ?x {{ VALUES ?x {{ {terms.format_literal(text)} }} }}"
    for query in (serialized, SparqlQuery(queries.tokenize_query(serialized, {})).engine_text):
        assert [row["x"].value for row in pyoxigraph.Store().query(query)] == [sanitize_text(text)]


@property_settings
@given(texts)
def test_format_iri_any_text_is_one_token(text):
    assert len(queries.tokenize_query(terms.format_iri(f"http://example.org/{text}"), {})) == 1


@property_settings
@given(
    st.lists(st.sampled_from([*FRAGMENTS, *["?e", "kb:a", " 1", "/", " LIMIT ", "<kb:b>"] * 6]), max_size=12)
)
def test_tokenize_query_any_input_emits_no_forbidden_keyword(fragments):
    with suppress(SparqlQueryError):
        tokens = queries.tokenize_query("SELECT * {" + "".join(fragments) + "}", terms.PREFIXES)
        query = SparqlQuery(tokens).apply_limit(5)
        assert not any(
            "SERVICE" in line for line in query.engine_text.split("\n")[1:] if line[0] not in '"?_'
        )
        assert queries.tokenize_query(str(query), {}) == query.tokens
        patterns.build_support_query(query)
        patterns.build_entity_query(tokens)


async def test_graph_any_name_can_be_stored_and_queried(add_triples, graph):
    generated_names = set()

    @property_settings
    @given(texts)
    def collect_name(text):
        generated_names.add(f"x{sanitize_text(text)}x")

    collect_name()
    add_triples(
        *(("start", "to", name) for name in generated_names),
        *((name, name, json.dumps(name)) for name in generated_names),
    )
    [mention] = await graph.link_entities("start")
    [path] = await graph.extend_path(GraphPath(mention.node))
    complete_path = await graph.follow_steps(mention.node, path.steps, width=1000)
    term_list = " ".join(end.term for end in complete_path.end_nodes[:150])
    assert len(complete_path.end_nodes) > 150
    assert set((await graph.execute_query(path.sparql)).results) == set(complete_path.end_nodes)
    observation = await graph.execute_query(f"SELECT ?s {{ VALUES ?s {{ {term_list} }} ?s ?s ?text }}")
    assert {node.term for node in observation.results} == {end.term for end in complete_path.end_nodes[:150]}
