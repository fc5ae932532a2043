import random

from tests.support.graph_helpers import is_error, list_names
from treeshot.graphs.types import GraphPath, GraphStep
from treeshot.store.entities import GraphNode

NS = "http://rdf.freebase.com/ns/"


def build_node(name):
    return GraphNode(f"<kb:{name}>", name)


def map_steps_to_names(paths):
    return {
        ("" if path.steps[-1].is_forward else "^") + path.steps[-1].predicate.name: list_names(path.end_nodes)
        for path in paths
    }


async def test_extend_both_directions_omits_labels(add_triples, graph):
    add_triples(
        "ann|parent|bo", "ann|parent|cy", "di|spouse|ann", "ann|name|Ann Lee", "ann|born|1950", "ed|born|1950"
    )
    add_triples("ann|parent|stranger", collection="other")
    paths = await graph.extend_path(GraphPath(build_node("ann")))
    assert map_steps_to_names(paths) == {"born": ["1950"], "parent": ["bo", "cy"], "^spouse": ["di"]}
    assert map_steps_to_names(await graph.extend_path(paths[0])) == {"^born": ["Ann Lee", "ed"]}


async def test_extend_high_degree_node_keeps_other_predicates(add_triples, create_registry):
    add_triples(*(f"p{index}|gender|male" for index in range(30)), "male|opposite|female", "zeus|sex|male")
    graph = create_registry(width=5).get_graph("default")
    opposite, gender, sex = await graph.extend_path(GraphPath(build_node("male")))
    assert (len(gender.end_nodes), gender.is_complete, sex.is_complete, opposite.is_complete) == (
        5,
        False,
        True,
        True,
    )
    assert not (await graph.extend_path(gender))[0].is_complete
    complete_path = await graph.complete_path(gender)
    assert (len(complete_path.end_nodes), complete_path.is_complete, complete_path.end_nodes[:5]) == (
        30,
        True,
        gender.end_nodes,
    )
    for registry in (
        create_registry(width=5, max_rows=20),
        create_registry(width=5, max_rows=20, max_triples=1),
    ):
        truncated_path = await registry.get_graph("default").complete_path(gender)
        assert (len(truncated_path.end_nodes), truncated_path.is_complete) == (20, False)


async def test_facts_mediator_node_is_opaque_and_traversed(add_triples, graph):
    add_triples(
        f'<{NS}m.01>|<{NS}type.object.name>|"Ann"@en',
        f"<{NS}m.01>|<{NS}people.person.spouse_s>|<{NS}m.02>",
        f"<{NS}m.02>|<{NS}people.marriage.spouse>|<{NS}m.03>",
        f'<{NS}m.03>|<{NS}type.object.name>|"Bo"@en',
    )
    [mention] = await graph.link_entities("Who did Ann marry?")
    [marriage] = await graph.extend_path(GraphPath(mention.node))
    assert marriage.end_nodes[0].is_opaque
    facts = await graph.list_path_facts((await graph.extend_path(marriage))[0])
    assert [(fact.subject.name, fact.predicate.name, fact.object.name) for fact in facts] == [
        ("Ann", "people.person.spouse_s", "m.02"),
        ("m.02", "people.marriage.spouse", "Bo"),
    ]


async def test_extend_name_with_number_is_not_opaque(add_triples, graph):
    add_triples("a|p|Boeing 747", "a|p|iso_9001", "a|p|Q4", "a|p|cvt_12", "a|p|/m/0abc")
    [path] = await graph.extend_path(GraphPath(build_node("a")))
    assert list_names(end for end in path.end_nodes if end.is_opaque) == ["/m/0abc", "cvt_12"]


async def test_list_facts_by_node_or_predicate_omits_labels(add_triples, graph):
    assert await graph.is_empty()
    add_triples("a|likes|b", "c|likes|a", "a|name|Ann", "c|owns|d")
    assert not await graph.is_empty()
    likes, _ = relations = await graph.list_predicates()
    assert list_names(relations) == ["likes", "owns"]
    for facts in (
        await graph.list_adjacent_facts([GraphNode("<kb:a>", "Ann")]),
        await graph.list_predicate_facts(likes),
    ):
        assert {(fact.subject.name, fact.object.name) for fact in facts} == {("Ann", "b"), ("c", "Ann")}


async def test_follow_random_steps_matches_sparql_results(add_triples, graph):
    rng = random.Random(0)
    add_triples(*(f"n{rng.randrange(25)}|r{rng.randrange(3)}|n{rng.randrange(25)}" for _ in range(60)))
    nonempty_count = 0
    for _ in range(40):
        steps = tuple(
            GraphStep(build_node(f"r{rng.randrange(3)}"), rng.random() < 0.5)
            for _ in range(rng.randint(1, 3))
        )
        start = build_node(f"n{rng.randrange(25)}")
        path = await graph.follow_steps(start, steps)
        observation = await graph.execute_query(GraphPath(start, steps).sparql)
        assert not is_error(observation)
        assert list_names(path.end_nodes if path else ()) == list_names(observation.results)
        nonempty_count += bool(path)
    assert nonempty_count > 5
