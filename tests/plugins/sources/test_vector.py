# Test parameters shadow the imported fixtures.
# ruff: noqa: F811
import asyncio
import random

import numpy as np
import pytest

from tests.support.document_fixtures import add_documents, document_directory, run_query, scorer, write_file  # noqa: F401
from tests.support.documents import make_pdf, make_photo
from tests.support.fakes import ColourEncoder, make_example, make_image
from tests.support.kb_command import kb  # noqa: F401
from tests.support.store import SETTINGS, insert_examples
from treeshot.evidence import Citation
from treeshot.kb_builder import embedding
from treeshot.store import documents, passages, spaces
from treeshot.store.documents import Document, Passage
from treeshot.types import Problem


@pytest.fixture
def store_passages(database):
    def store_passages(texts, name="notes", collection="default"):
        documents.save_document(database, collection, Document(name), [Passage(text) for text in texts])
        embedding.embed_collection(database, ColourEncoder(), collection, SETTINGS)

    return store_passages


def get_evidence_texts(selection):
    return [item.text for item in selection.evidence]


def test_vector_source_passage_citation_has_document_page_and_url(
    add_documents, run_query, document_directory, write_file
):
    write_file("new pumps/guide.pdf", make_pdf(["Wear gloves."], ["prime the pump first"]))
    write_file(
        "valves.html", "<link rel=canonical href='https://example.com/v'><p>check valves every year</p>"
    )
    add_documents(document_directory / "valves.html")
    add_documents(document_directory / "new pumps", "--base-url", "https://example.com/docs/")
    top_citations = [
        asyncio.run(run_query(question)).evidence[0].citations
        for question in ("prime the pump", "check valves")
    ]
    assert top_citations == [
        (Citation("new pumps/guide.pdf", 2, "https://example.com/docs/guide.pdf"),),
        (Citation("valves.html", None, "https://example.com/v"),),
    ]


def test_vector_source_image_or_description_query_retrieves_image(
    add_documents, run_query, write_file, scorer
):
    scorer.reply = lambda prompt, _: "cracked rubber ring" if "seal" in prompt[0].text else "brass lever"
    write_file("a.png", make_photo("red"))
    write_file("b.png", make_photo("blue"))
    add_documents(write_file("parts.md", "# Seal\n![seal](a.png)\n# Valve\n![valve](b.png)"))
    [image_match] = asyncio.run(run_query("", make_image((10, 0, 240)))).evidence
    text_match = asyncio.run(run_query("cracked rubber ring")).evidence[0]
    assert [item.images[0].data for item in (image_match, text_match)] == [
        make_photo("blue"),
        make_photo("red"),
    ]
    assert image_match.text == "Valve\nvalve\nbrass lever"


async def test_vector_source_unrelated_or_other_collection_passage_is_not_returned(
    store_passages, run_query, database
):
    store_passages(["prime the pump"])
    store_passages(["check valves yearly", "阀门每年检查"], collection="other")
    for question in ("check valves yearly", "阀门每年检查", "\0"):
        assert (await run_query(question, documents={"floor": 0.6})).trace.messages == [
            "retrieve: no evidence found"
        ]
    insert_examples(database, [make_example("red")], "examples alone")
    assert (await run_query("pump", collection="examples alone")).trace.messages == [
        "retrieve: no evidence found"
    ]
    assert "no collection named 'typo'" in (await run_query("pump", collection="typo")).trace.messages[0]
    assert (
        "with colours, not newer"
        in (await run_query("pump", encoder=ColourEncoder("newer"))).trace.messages[0]
    )


async def test_vector_source_duplicate_passages_merge_with_all_citations(store_passages, run_query):
    store_passages(["prime the pump", "prime the pump well", "prime the pump very well"], "one")
    store_passages(["prime the pump"], "two")
    selection = await run_query("prime the pump", documents={"top_k": 2})
    assert get_evidence_texts(selection) == ["prime the pump", "prime the pump well"]
    assert sorted(citation.document for citation in selection.evidence[0].citations) == ["one", "two"]


async def test_vector_source_chinese_query_matches_by_character_pairs(store_passages, run_query):
    store_passages(
        [
            f"{company}公司的{fact}"
            for company in ("青岚", "沧澜", "翠屏")
            for fact in ("总部在杭州。", "创始人是陈默。")
        ]
    )
    question = "沧澜公司的创始人是谁？"
    assert get_evidence_texts(await run_query(question))[0] == "沧澜公司的创始人是陈默。"
    assert "沧澜公司的创始人是陈默。" not in get_evidence_texts(
        await run_query(question, documents={"pair_weight": 0})
    )


async def test_vector_source_passage_inserted_by_sql_is_retrieved_after_embedding(database, sql, run_query):
    sql(
        """WITH added AS (INSERT INTO treeshot.documents (name) VALUES ('faq') RETURNING key)
        INSERT INTO treeshot.passages (document, text) SELECT key, 'prime the pump' FROM added"""
    )
    assert embedding.embed_pending(database, ColourEncoder(), SETTINGS) == 1
    assert get_evidence_texts(await run_query("prime the pump")) == ["prime the pump"]
    with pytest.raises(Exception, match="what a passage says cannot be changed"):
        sql("UPDATE treeshot.passages SET text = 'never prime it'")


@pytest.mark.parametrize(
    ("passage_count", "min_recall"), [(200, 0.97), (5100, 0.9)], ids=["scanned", "indexed"]
)
def test_nearest_passages_random_queries_match_brute_force(
    store_passages, database, sql, passage_count, min_recall
):
    rng = random.Random(0)
    encoder = ColourEncoder()
    words = [f"w{index}" for index in range(300)]
    store_passages({" ".join(rng.sample(words, 4)) for _ in range(passage_count)})
    assert bool(sql("SELECT 1 FROM pg_indexes WHERE indexname LIKE 'passage_text_%'")) == (
        passage_count > 5000
    )
    keys, texts = zip(*sql("SELECT key, text FROM treeshot.passages"), strict=True)
    stored = np.array([vectors.text.pooled for vectors in encoder.encode([Problem(text) for text in texts])])
    space = spaces.get_state(database, "default").get_serving_space(encoder.name)
    hit_count = 0
    for query in encoder.encode([Problem(" ".join(rng.sample(words, 3))) for _ in range(20)]):
        expected = {keys[index] for index in np.argsort(-stored @ query.text.pooled)[:10]}
        hit_count += len(
            expected & {match.key for match in passages.find_nearest(database, space, query, 10, 200)}
        )
    assert hit_count / 200 >= min_recall
