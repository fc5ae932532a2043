"""Names that differ only in letter case."""

from itertools import permutations

import pytest

from tests.support.graph_helpers import insert_passage, list_names
from treeshot.store import triples

DISTINCT_PAIRS = [("CO", "Co"), ("mW", "MW"), ("CO emissions", "Co emissions"), ("É#", "é#")]


@pytest.mark.parametrize("one_batch", [True, False])
async def test_store_case_variants_are_distinct_in_sql_and_sparql(add_triples, graph, sql, one_batch):
    for reverse in (False, True):
        rows = [(name, "index", str(n)) for pair in DISTINCT_PAIRS for n, name in enumerate(pair)]
        rows = rows[::-1] if reverse else rows
        for batch in [rows] if one_batch else [rows[::2], rows[1::2]]:
            assert add_triples(*batch) == len(batch)
            await graph.load_graph()
        assert add_triples(*rows) == 0
        assert sorted(sql("SELECT subject, predicate, object FROM treeshot.triples")) == sorted(rows)
        for term, index in sql("SELECT subject_term, object FROM treeshot.triples"):
            assert (await graph.execute_query(f"SELECT ?n {{ {term} kb:index ?n }}")).text == index
        sql("DELETE FROM treeshot.triples")


async def test_execute_term_in_another_case_matches_only_if_unambiguous(add_triples, graph):
    add_triples("CO|state|gas", "Co|state|solid", "Fe|state|solid")
    expected = {"CO": ["gas"], "Co": ["solid"], "co": [], "FE": ["solid"], "fe": ["solid"]}
    for name, states in expected.items():
        assert (
            list_names((await graph.execute_query(f"SELECT ?x {{ kb:{name} kb:State ?x }}")).results)
            == states
        )
    assert (await graph.search_nodes("Co")).text.splitlines() == ["kb:Co", "kb:CO"]


async def test_link_case_variants_follows_the_question(add_triples, graph):
    add_triples("CO|state|gas", "CO|smell|none", "Co|state|solid", "Fe|state|solid", "Turkey|a|land")
    for question, expected in {
        "What is the state of Co?": ["Co"],
        "What is the state of CO?": ["CO"],
        "Co has which state?": ["Co"],
        "Is Co denser than CO?": ["CO", "Co"],
        "what is the state of co?": ["CO", "Co"],
        "what is the state of fe?": ["Fe"],
        "What is the state of FE?": ["Fe"],
        "Where is Turkey?": ["Turkey"],
        "where is turkey?": ["Turkey"],
    }.items():
        assert list_names(mention.node for mention in await graph.link_entities(question)) == expected, (
            question
        )


def test_store_extracted_capitalisation_merges_but_symbols_do_not(add_triples, sql):
    key = insert_passage(sql, "a.md", None)
    add_triples("Solar panels|Need|light", "solar panels|need|Light", "CO|is|gas", passage=key)
    add_triples("SOLAR PANELS|need|LIGHT", "Co|is|metal", "ACME|makes|CoCl2", "Acme|makes|COCl2", passage=key)
    entities = {name for (name,) in sql("SELECT name FROM treeshot.terms WHERE kind = 'entity'")}
    assert entities == {"Solar panels", "light", "CO", "Co", "gas", "metal", "ACME", "CoCl2", "COCl2"}
    assert add_triples("solar panels|need|light") == 0
    assert add_triples("Solar Panels|need|light") == 0


@pytest.mark.parametrize("name", ["Ridley Scott", "Al Pacino", "Rocky II", "Alien"])
@pytest.mark.parametrize("one_batch", [True, False])
def test_store_ordinary_name_in_any_case_is_one_entity(add_triples, sql, database, name, one_batch):
    for spellings in permutations([name, name.lower(), name.upper()]):
        rows = [(spelling, "index", str(index)) for index, spelling in enumerate(spellings)]
        for batch in [rows] if one_batch else [[row] for row in rows]:
            add_triples(*batch)
        assert len(sql("SELECT DISTINCT subject_term FROM treeshot.triples")) == 1
        assert triples.delete_matching_triples(database, "default", subject=name.lower()) == 3


def test_store_lower_case_identifier_matches_the_capitalised_name(add_triples):
    assert (
        add_triples("ridley_scott|made|Alien", "Ridley Scott|Made|Alien", "<kb:ridley_scott>|made|<kb:alien>")
        == 1
    )


def test_edit_one_case_variant_leaves_the_other(add_triples, sql, database):
    add_triples("CO|state|gas", "Co|state|liquid")
    sql("UPDATE treeshot.triples SET object = 'solid' WHERE subject = 'Co'")
    assert sql("SELECT subject, object FROM treeshot.triples ORDER BY key") == [
        ("CO", "gas"),
        ("Co", "solid"),
    ]
    assert [triples.delete_matching_triples(database, "default", subject="Co") for _ in range(2)] == [1, 0]
    assert sql("SELECT subject FROM treeshot.triples") == [("CO",)]
