import pytest

from tests.support.graph_helpers import is_error, list_names

FILMS = """Alien|directed by|Ridley Scott
Alien|released|1979
Alien|description|A crew meets a creature.
Aliens|directed by|James Cameron
Aliens|released|1986
Aliens|sequel of|Alien
Alien Nation|released|1988
m.0br|type.object.name|Blade Runner
m.0br|directed by|Ridley Scott
m.0br|released|1982
Ridley Scott|people.person.place_of_birth|South Shields""".splitlines()


@pytest.fixture(autouse=True)
def stored_triples(add_triples):
    add_triples(*FILMS)
    add_triples("Solaris|directed by|Tarkovsky", collection="other")


async def test_search_nodes_exact_name_ranks_first_with_description(graph):
    lines = (await graph.search_nodes("alien")).text.splitlines()
    assert lines == ["kb:alien: A crew meets a creature.", "kb:aliens", "kb:alien_nation"]
    assert (await graph.search_nodes("blade runer")).text == "kb:m.0br (Blade Runner)"
    assert list_names((await graph.search_nodes("Scott")).results) == ["Ridley Scott"]
    for text in ("Solaris", "", '"} #'):
        observation = await graph.search_nodes(text)
        assert (observation.results, is_error(observation)) == ((), False)


async def test_search_patterns_with_hint_ranks_one_triple_per_predicate(graph):
    for binding in (
        "SELECT ?e WHERE { kb:alien kb:directed_by ?e }",
        "SELECT ?film { VALUES ?film { kb:alien } ?film kb:directed_by ?e }",
        "kb:alien kb:directed_by ?e .",
        "kb:Ridley_Scott",
    ):
        assert (await graph.search_patterns(binding, "directed")).text.splitlines() == [
            "kb:alien kb:directed_by ?e",
            "?e kb:people.person.place_of_birth kb:south_shields",
        ]
    assert "birth" in (await graph.search_patterns("kb:ridley_scott", "place of birth")).text.splitlines()[0]
    assert is_error(await graph.search_patterns("?a ?b ?c"))


@pytest.mark.parametrize(
    ("query", "answers", "facts"),
    [
        (
            "select ?f {?f kb:directed_by kb:ridley_scott; kb:released ?y FILTER(?y>1980)}",
            ["Blade Runner"],
            2,
        ),
        ("SELECT ?f WHERE { ?f :released ?y } ORDER BY DESC(?y) LIMIT 1", ["Alien Nation"], 1),
        ("SELECT (COUNT(?f) AS ?n) { ?f kb:directed_by kb:ridley_scott }", ["2"], 2),
        (
            "SELECT ?d { ?f kb:directed_by ?d } GROUP BY ?d ORDER BY DESC(COUNT(?f)) LIMIT 1",
            ["Ridley Scott"],
            2,
        ),
        ("SELECT ?d { kb:alien ^kb:sequel_of/kb:directed_by ?d }", ["James Cameron"], 2),
        ("SELECT ?x { {kb:alien kb:released ?x} UNION {kb:aliens kb:released ?x} }", ["1979", "1986"], 2),
        ("PREFIX my: <kb:> # why not\nASK { my:alien my:released 1979 }", ["true"], 1),
        ("SELECT ?d { kb:solaris kb:directed_by ?d }", [], 0),
    ],
)
async def test_execute_valid_query_returns_names_and_supporting_facts(graph, query, answers, facts):
    observation = await graph.execute_query(query)
    assert (list_names(observation.results), is_error(observation)) == (answers, False)
    support = await graph.find_supporting_facts(query)
    stored_lines = {line.replace("m.0br", "Blade Runner") for line in FILMS}
    assert len(support) == facts
    assert {
        f"{fact.subject.name}|{fact.predicate.name}|{fact.object.name}" for fact in support
    } <= stored_lines
    assert await graph.execute_query(await graph.expand_query(query)) == observation


async def test_execute_invalid_query_returns_error_observation(graph):
    for query, expected_message in {
        "": "SELECT",
        "SELECT ?x { ?x directed_by ?y }": "unknown word 'directed_by'",
        "SELECT ?x { ?x ex:p ?y }": "prefix ex:",
        "SELECT ?x { ?x kb:p ?y ": "} is missing",
        "SELECT ?x { ?x kb:released }": "syntax error near `?x { ?x <kb:released> }`",
        "SELECT ?x { ?x ?p 'open }": "syntax error at",
        "SELECT ?x { ?x ?p ?o } LIMIT ?x": "LIMIT",
        "SELECT ?x { ?x ?p <http://a/%zz> }": "IRI",
        "ASK { }" + " " * 10_000: "longer than",
    }.items():
        observation = await graph.execute_query(query)
        assert is_error(observation)
        assert expected_message in observation.text


async def test_execute_large_result_is_truncated(create_registry):
    observation = (
        await create_registry(max_rows=200)
        .get_graph("default")
        .execute_query("SELECT * { ?a ?b ?c . ?d ?e ?f . ?g ?h ?i } LIMIT 999")
    )
    assert observation.text.startswith("The first 200 results:")
    assert len(observation.text) == 2000
