"""Extracted triples are cited from, and deleted with, their passages."""

from tests.support.graph_helpers import insert_passage, query_objects
from treeshot.evidence import Citation
from treeshot.graphs.types import GraphPath
from treeshot.store import entities, triples
from treeshot.store.triples import Triple


async def test_facts_extracted_triple_is_cited_until_its_last_source_is_deleted(
    add_triples, graph, sql, database
):
    first = insert_passage(sql, "a.pdf", 2)
    second = insert_passage(sql, "b.md", None)
    add_triples("pump|needs|oil", "pump|needs|water", "pump|needs|power", passage=first)
    add_triples("pump|needs|oil", passage=second)
    add_triples("pump|needs|power")
    [pump] = await graph.link_entities("What does the pump need?")
    [path] = await graph.extend_path(GraphPath(pump.node))
    citations = {fact.object.name: fact.citations for fact in await graph.list_path_facts(path)}
    assert citations["oil"] == (Citation("a.pdf", 2), Citation("b.md"))
    oil = Triple("<kb:pump>", "<kb:needs>", "<kb:oil>")
    assert entities.list_passage_keys(database, "default", [oil, oil._replace(object="<kb:no>")]) == [
        [first, second],
        [],
    ]
    assert await query_objects(graph) == ["oil", "power", "water"]

    sql("DELETE FROM treeshot.documents WHERE name = 'a.pdf'")
    assert await query_objects(graph) == ["oil", "power"]
    assert await graph.link_entities("water") == []
    assert add_triples("pump|needs|air", passage=first) == 0
    sql("DELETE FROM treeshot.passages")
    assert await query_objects(graph) == ["power"]


async def test_delete_stated_triples_with_passage_support_keeps_them(add_triples, graph, sql, database):
    add_triples("a|p|both", "a|p|read", passage=insert_passage(sql, "a.md", None))
    add_triples("a|p|both", "a|p|typed")
    assert triples.delete_stated_triples(database, "default") == 1
    assert await query_objects(graph) == ["both", "read"]
    sql("TRUNCATE treeshot.documents CASCADE")
    assert await query_objects(graph) == []
