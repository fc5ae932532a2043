"""Rendering of evidence and traces from a test plugin and the real hmrag and kbqa sources."""

import re
from contextlib import nullcontext

import pytest
from playwright.async_api import expect

from tests.support import harness, sources
from tests.support.browser import MARKUP, get_button, get_region, submit_question
from tests.support.fakes import ColourEncoder, ScriptedModel, make_example, make_image
from treeshot.evidence import Citation, Evidence
from treeshot.images import normalise
from treeshot.kb_builder.documents import indexing
from treeshot.settings import Settings
from treeshot.store import documents, triples
from treeshot.store.documents import Document, Passage
from treeshot.store.triples import Triple

pytestmark = pytest.mark.asyncio(loop_scope="module")


def create_source(trace, *evidence_items):
    async def retrieve_evidence(query):
        query.workings["notes"] = trace
        return evidence_items

    return retrieve_evidence


def build_node(step, *children, value=0.5, **fields):
    return {"step": step, "visits": 1, "value": value, "children": list(children), **fields}


async def test_explanation_with_markup_in_data_renders_it_as_text(
    page, open_inspector, database_url, monkeypatch
):
    citations = (
        Citation(MARKUP, 3, "javascript:alert(1)"),
        Citation("Manual", url="https://example.org/a?b=1"),
    )
    trace = {
        "tree": build_node("", build_node("rejected"), build_node(MARKUP, chosen=True)),
        MARKUP: [{"a": MARKUP}],
        "votes": {"constructor": 0.5},
        "irregular": [{"children": [None], "visits": 1}, [], {"a": {}}, {"x": {"toString": 1, "y": [{}]}}],
    }
    evidence_item = Evidence("notes", MARKUP, (normalise(make_image("green")),), citations, 0.5)
    sources.install_sources(monkeypatch, notes=create_source(trace, evidence_item))
    harness.populate_collection(
        database_url, rows=[make_example(MARKUP, answer=MARKUP, question=f"{harness.QUESTION} {MARKUP}")]
    )
    await open_inspector(scorer=ScriptedModel(lambda *_: MARKUP))
    for name in "examples", "notes":
        await page.get_by_role("checkbox", name=name).check()
    await submit_question(page, rerank="rcts", shots=7)
    await expect(page.locator("tr.sent", has_text=MARKUP)).to_be_visible()
    assert await page.locator("b, img[onerror]").count() == 0

    await get_button(page, "Remove red.png").click()
    await page.get_by_role("checkbox", name="examples").uncheck()
    await submit_question(page, "What does the manual say?", image=False)
    evidence = get_region(page, "Evidence")
    await expect(evidence.locator(".text")).to_have_text(MARKUP)
    await expect(evidence.locator("cite").first).to_have_text(f"{MARKUP}, page 3")
    await expect(evidence.get_by_role("link")).to_have_attribute("href", "https://example.org/a?b=1")
    await expect(evidence.locator("img")).to_have_js_property("naturalWidth", 32)
    await expect(get_region(page, "Trace of notes").locator(".selected .selected")).to_contain_text(MARKUP)
    assert await page.locator("b, img[onerror]").count() == 0


async def test_large_tree_from_default_source_expands_only_selected_branch(
    page, open_inspector, target, monkeypatch
):
    large_branch = build_node("rejected", *(build_node(f"rejected {index}") for index in range(20)))
    tree = build_node("", large_branch, build_node("parent", build_node("best", chosen=True, value=2)))
    sources.install_sources(monkeypatch, notes=create_source(tree, sources.FACT))
    await open_inspector(sources="notes", target_model="m")
    await submit_question(page, "What is the capital of Quux?", image=False)
    assert [b"Zorb" in request.body for request in target.requests] == [True, False]
    steps = page.locator(".node dd")
    await expect(steps).to_have_text(["rejected", "parent", "best"])
    await get_button(page, "Expand 20 nodes").press("Enter")
    await expect(steps).to_have_count(23)
    await expect(page.locator(".node:focus")).to_contain_text("rejected")


async def test_hmrag_trace_for_multi_hop_question_shows_answers_per_source(page, open_inspector, database):
    def generate_response(prompt, _):
        text = prompt[-1].text
        if match := re.search(r"Sentence: (.+?) (was founded by|was born in) (.+?)\.?$", text):
            return " | ".join(match.groups())
        if not text.startswith("Quoted"):
            return "1. Who is the founder of Acme?\n2. Where was #1 born?"
        return "Leeds" if "Where was Ada Byron born?" in text else "Ada Byron"

    scorer = ScriptedModel(generate_response)
    await open_inspector(scorer=scorer)
    texts = {"acme.pdf": "Acme was founded by Ada Byron.", "ada.pdf": "Ada Byron was born in Leeds."}
    for name, text in texts.items():
        documents.save_document(database, "default", Document(name), [Passage(text, page=3)])
    await indexing.index_documents(
        database, ColourEncoder(), scorer, Settings(), lambda _: nullcontext(lambda *_: None), describe=False
    )
    await page.get_by_role("checkbox", name="hmrag").check()
    await submit_question(page, "Where was the founder of Acme born?", image=False)
    await expect(get_region(page, "Evidence")).to_contain_text("concludes Leeds")
    await expect(get_region(page, "Evidence").locator("cite")).to_contain_text(["ada.pdf, page 3"])
    last_step = get_region(page, "Trace of hmrag").locator(".steps > li").last
    await expect(last_step).to_contain_text("Where was Ada Byron born?")
    for source in "vector", "graph":
        await expect(last_step.get_by_role("row", name=f"{source} Leeds")).to_be_visible()
    triple = last_step.get_by_text("was born in").first
    await expect(triple).to_be_hidden()
    await last_step.locator("summary").last.press("Enter")
    await expect(triple).to_be_visible()
    await expect(get_region(page, "Time and tokens")).to_contain_text(
        re.compile(r"hmrag\d.*hmrag\.decompose")
    )


async def test_kbqa_trace_for_multi_hop_question_shows_query_and_selected_branch(
    page, open_inspector, database
):
    await open_inspector(
        scorer=ScriptedModel(None, lambda prompt, _: -30 + 10 * ("mentor" in prompt[-1].text))
    )
    facts = "Ada mentor Bo", "Ada rival Cy", "Ada city Oslo", "Bo city Lima", "Cy city Graz"
    with database.transaction() as connection:
        triples.add_triples(connection, "default", [Triple(*fact.split()) for fact in facts])
    await page.get_by_role("checkbox", name="kbqa").check()
    await submit_question(page, "What is the city of Ada's mentor?", image=False)
    await expect(get_region(page, "Evidence")).to_contain_text(re.compile("concludes Lima.*SELECT", re.S))
    selected_nodes = get_region(page, "Trace of kbqa").locator(".selected > .node")
    await expect(selected_nodes.last).to_contain_text(re.compile(r"Lima.*reward \d\.\d\d", re.S))
