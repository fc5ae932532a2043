from tests.support.fakes import make_image
from treeshot.evidence import Citation
from treeshot.images import normalise
from treeshot.store import triples
from treeshot.store.documents import Passage
from treeshot.store.triples import Triple

DOCUMENTS = {
    "acme": "Acme was founded by Ada Byron. Nobody recalls quite when.",
    "ada": "Ada Byron was born in Leeds. Ada Byron plays chess.",
    "leeds": "Leeds lies on Aire.",
    "bob": "Bob Stone was born in York.",
}


def get_evidence_texts(selection):
    return [item.text for item in selection.evidence]


async def test_graph_named_entity_returns_triples_and_neighbours(index_documents, run_source):
    await index_documents(**DOCUMENTS)
    selection = await run_source("graph", "Acme was founded by someone born in which town?")
    assert get_evidence_texts(selection) == [
        "Acme was founded by Ada Byron.",
        "Ada Byron was born in Leeds.\nAda Byron plays chess.",
    ]
    assert [item.citations for item in selection.evidence] == [(Citation("acme", 3),), (Citation("ada", 3),)]
    assert selection.source_details["graph"]["specific"] == ["Acme"]


async def test_graph_broad_keywords_rank_neighbours(index_documents, run_source):
    await index_documents(**DOCUMENTS)
    selection = await run_source(
        "graph", "Acme was founded by someone who plays what?", graph={"neighbours": 1}
    )
    assert get_evidence_texts(selection)[1:] == ["Ada Byron plays chess."]


async def test_graph_only_broad_keywords_match_relation(index_documents, run_source):
    await index_documents(**DOCUMENTS)
    selection = await run_source("graph", "who plays", graph={"neighbours": 0, "threshold": 0.3})
    assert get_evidence_texts(selection) == ["Ada Byron plays chess."]
    assert selection.source_details["graph"]["relations"] == ["plays"]


async def test_graph_low_score_or_unknown_entity_returns_no_evidence(index_documents, run_source):
    await index_documents(**DOCUMENTS)
    assert not get_evidence_texts(
        await run_source("graph", "Acme was founded by whom?", graph={"threshold": 1.5})
    )
    assert not get_evidence_texts(await run_source("graph", "How do I boil an egg?"))
    assert not get_evidence_texts(
        await run_source("graph", "Was Napoleon born in a town?", graph={"threshold": 0.3})
    )


async def test_graph_collection_without_triples_returns_no_evidence(index_documents, run_source):
    await index_documents(note="nothing much happened")
    assert (await run_source("graph", "What happened?")).trace.messages == ["retrieve: no evidence found"]


async def test_graph_triples_without_passage_are_formatted(database, run_source):
    with database.transaction() as connection:
        added_triples = [
            Triple("ada_byron", "spouse", "william_king"),
            Triple("william_king", "birth_year", "1805"),
        ]
        triples.add_triples(connection, "default", added_triples)
    selection = await run_source("graph", "the spouse of ada byron")
    assert get_evidence_texts(selection) == [
        "ada byron - spouse - william king\nwilliam king - birth year - 1805"
    ]


async def test_graph_negated_triple_quotes_source_sentences(index_documents, run_source, extractor):
    extractor.reply = lambda prompt, _: "Zalvex | safe for | children"
    await index_documents(label="Zalvex is a solvent. It is not safe for children.")
    selection = await run_source("graph", "Is Zalvex safe for children?")
    assert get_evidence_texts(selection) == ["Zalvex is a solvent.\nIt is not safe for children."]


async def test_graph_passage_with_image_returns_image(index_documents, run_source):
    image = normalise(make_image())
    await index_documents(plate=Passage("Plate Four shows Leeds.", image=image))
    [item] = (await run_source("graph", "Plate Four shows what?")).evidence
    assert item.images == (image,)


async def test_graph_chinese_names_are_linked(index_documents, run_source, extractor):
    extractor.reply = lambda prompt, _: "蓝鲸公司 | 创办 | 李明\n李明 | 出生 | 苏州"
    await index_documents(firm="蓝鲸公司由李明创办。", person="李明出生在苏州。")
    assert get_evidence_texts(await run_source("graph", "蓝鲸公司的创办人出生在哪里？")) == [
        "蓝鲸公司由李明创办。",
        "李明出生在苏州。",
    ]
    assert not get_evidence_texts(await run_source("graph", "今天天气怎么样？"))


async def test_graph_case_variant_is_quoted_from_its_own_sentence(index_documents, run_source, extractor):
    extractor.reply = lambda prompt, _: "CO | harms | lungs\nCo | harms | lungs"
    await index_documents(safety="CO never harms lungs. Co often harms lungs.")
    selection = await run_source("graph", "Is it Co that harms lungs?", graph={"neighbours": 0})
    assert get_evidence_texts(selection) == ["Co often harms lungs."]
