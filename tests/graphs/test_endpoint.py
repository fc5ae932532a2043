import asyncio

import pyoxigraph
import pytest
from aiohttp import web

from tests.support.graph_helpers import list_names
from treeshot.errors import TreeshotError
from treeshot.graphs.types import GraphPath

GRAPH = "http://example.org/films"
TURTLE = """
@prefix : <http://example.org/> .
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
@prefix skos: <http://www.w3.org/2004/02/skos/core#> .
:Q1 rdfs:label "The Lord of the Rings"@en, "Der Herr der Ringe"@de ; skos:altLabel "LOTR"@en ;
    rdfs:comment "A long film."@en ; :P57 :Q2 ; :year 2001 ;
    :cast [ :actor :Elijah_Wood ; :role "Frodo" ], [ :actor :Sean_Astin ] .
:Q2 rdfs:label "Peter Jackson" ; :gender :male .
:Q3 rdfs:label "Peter Jackson" .
:Q4 rdfs:label "姚明" ; :gender :male .
:P57 rdfs:label "director"@en .
"""


@pytest.fixture
def open_endpoint_graph(create_registry, endpoint):
    endpoint.store.load(TURTLE, pyoxigraph.RdfFormat.TURTLE, to_graph=pyoxigraph.NamedNode(GRAPH))
    endpoint.store.load("<urn:a> <urn:secret> <urn:b> .", pyoxigraph.RdfFormat.TURTLE)

    def open_endpoint_graph(timeout_s=30, **overrides):
        endpoint_settings = {
            "url": endpoint.url,
            "graph": GRAPH,
            "headers": {"Authorization": "Bearer hush"},
        } | overrides
        return create_registry(
            endpoints={"default": endpoint_settings}, timeout_s=timeout_s, max_rows=100
        ).get_graph("default")

    return open_endpoint_graph


async def test_link_endpoint_labels_and_aliases_finds_entities(open_endpoint_graph):
    graph = open_endpoint_graph(namespace="http://example.org/")
    for question, term in {
        "who is the director of the lord of the rings?": "Q1",
        "Who made lotr?": "Q1",
        "Where was peter_jackson's mother born?": "Q2",
        "姚明的妻子是谁？": "Q4",
        'Did "Elijah Wood" act? } \\': "Elijah_Wood",
    }.items():
        assert (await graph.link_entities(question))[0].node.term == f"<http://example.org/{term}>"
    assert await graph.link_entities("Who is the director?") == []
    assert await graph.link_entities("Where was Jackson born?") == []
    search_graph = open_endpoint_graph(
        search="?e <http://www.w3.org/2000/01/rdf-schema#label> ?l FILTER(CONTAINS(LCASE(?l), {word}))"
    )
    assert (
        list_names(mention.node for mention in await search_graph.link_entities("Where was Jackson born?"))
        == ["Peter Jackson"] * 2
    )


async def test_extend_blank_nodes_are_traversed(open_endpoint_graph):
    graph = open_endpoint_graph()
    [film] = await graph.link_entities("LOTR")
    paths = {path.steps[0].predicate.name: path for path in await graph.extend_path(GraphPath(film.node))}
    assert list_names(paths["director"].end_nodes) == ["Peter Jackson"]
    assert "label" not in paths
    assert paths["cast"].end_nodes[0].is_opaque
    actors, *_ = await graph.extend_path(paths["cast"])
    assert list_names((await graph.complete_path(actors)).end_nodes) == ["Elijah_Wood", "Sean_Astin"]
    assert await graph.follow_steps(film.node, actors.steps) == actors
    assert len(await graph.list_path_facts(actors)) == 3
    [inverse_path] = await graph.extend_path(paths["year"])
    assert inverse_path.end_nodes == (film.node,)
    assert "director" in list_names(await graph.list_predicates())
    assert len(await graph.list_predicate_facts(paths["director"].steps[0].predicate)) == 1


async def test_extend_high_degree_node_keeps_other_predicates(open_endpoint_graph, endpoint):
    hub_triples = "".join(
        f"<urn:p{index}> <http://example.org/gender> <http://example.org/male> .\n" for index in range(2500)
    )
    triple_template = "<urn:x> <urn:%s> <http://example.org/male> .\n"
    text = triple_template % "first" + hub_triples + triple_template % "last"
    endpoint.store.load(text, pyoxigraph.RdfFormat.N_TRIPLES, to_graph=pyoxigraph.NamedNode(GRAPH))
    graph = open_endpoint_graph(namespace="http://example.org/")
    [male] = await graph.link_entities("male")
    paths = await graph.extend_path(GraphPath(male.node))
    assert [(len(path.end_nodes), path.is_complete) for path in paths] == [(50, False), (1, True), (1, True)]
    assert len((await graph.complete_path(paths[0])).end_nodes) == 100


async def test_tools_named_graph_hides_other_graphs(open_endpoint_graph, endpoint):
    graph = open_endpoint_graph()
    assert "(The Lord of the Rings): A long film." in (await graph.search_nodes("lotr")).text
    assert "(director)" in (await graph.search_patterns("?e rdfs:label 'Peter Jackson'", "director")).text
    query = "SELECT ?d { ?f <http://example.org/P57> ?d }"
    assert list_names((await graph.execute_query(query)).results) == ["Peter Jackson"]
    assert [fact.predicate.name for fact in await graph.find_supporting_facts(query)] == ["director"]
    assert not (await graph.execute_query("SELECT * { ?s <urn:secret> ?o }")).results
    assert "HTTP 400" in (await graph.execute_query("SELECT ?s { ?s }")).text
    assert all(headers["Authorization"] == "Bearer hush" for headers, _ in endpoint.requests)


@pytest.mark.parametrize("status", [400, 500, 503])
async def test_link_endpoint_echoes_query_error_omits_question(open_endpoint_graph, endpoint, status):
    async def echo_query(_request):
        return web.Response(status=status, text="cannot parse 'Zanzibar' with Bearer hush")

    endpoint.handler_override = echo_query
    with pytest.raises(TreeshotError) as raised:
        await open_endpoint_graph().link_entities("Where is Zanzibar?")
    assert str(raised.value) == f"the SPARQL endpoint answered HTTP {status}"
    if status != 503:
        assert (await open_endpoint_graph().execute_query("ASK {}")).text.endswith(
            "cannot parse 'Zanzibar' with ..."
        )


async def test_client_endpoint_failure_is_reported_without_secrets(open_endpoint_graph, endpoint):
    def build_handler(**response_options):
        async def handle_request(request):
            await asyncio.sleep(response_options.pop("delay_s", 0))
            return web.Response(**response_options)

        return handle_request

    endpoint.handler_override = build_handler(delay_s=1)
    assert "ended after" in (await open_endpoint_graph(timeout_s=0.1).execute_query("ASK {}")).text
    for response_options, message_pattern in [
        ({"status": 503, "text": f"Bearer hush at {endpoint.url}"}, r"HTTP 503$"),
        ({"text": "<html>"}, "JSON"),
        ({"status": 307, "headers": {"Location": endpoint.url}}, "HTTP 307"),
    ]:
        endpoint.handler_override = build_handler(**response_options)
        with pytest.raises(TreeshotError, match=message_pattern):
            await open_endpoint_graph().link_entities("LOTR")
