import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fakes import ScriptedModel
from treeshot.errors import TreeshotError
from treeshot.kb_builder.triples import facts
from treeshot.kb_builder.triples.extraction import extract_triples
from treeshot.models.contract import ModelError, ModelUnavailable, Sample
from treeshot.settings import Settings
from treeshot.store import documents
from treeshot.store.documents import Passage
from treeshot.text import segmentation

FOUNDED = ("Acme", "was founded by", "Ada Byron")
BORN = ("Ada Byron", "was born in", "Leeds")


@pytest.fixture
def load_triples(sql):
    return lambda: set(sql("SELECT subject, predicate, object FROM treeshot.triples"))


def parse_reply(text, reply, heading=""):
    return facts.parse_reply(facts.split_sentences(Passage(text, heading))[-1], reply)


@pytest.mark.parametrize(
    "reply",
    [
        "Acme | was founded by | Ada Byron",
        "Here are the facts:\n\n- **Acme** | was founded by | Ada Byron.\n\nAnything else?",
        "```\n1. Acme|was founded by|Ada Byron\n```",
        "| subject | relation | object |\n|---|---|---|\n| Acme | was founded by | Ada Byron |",
        "<think>Acme | is | Ada Byron</think>\nAcme | was founded by | Ada Byron",
        "Acme | was founded by | Ada Byron\nAcme | is based in | Ohio\nAcme | is | acme\nAcme | | Ada Byron",
    ],
)
def test_parse_unconstrained_reply_returns_only_grounded_triples(reply):
    assert parse_reply("Acme was founded by Ada Byron.", reply) == [FOUNDED]


def test_parse_pronoun_subject_is_replaced_by_antecedent():
    text = "Ada Byron was born in Leeds. She sings. She plays chess."
    assert facts.split_sentences(Passage(text))[-1].context == ("Ada Byron was born in Leeds.",)
    assert parse_reply(text, "She | plays | chess\nAda Byron | plays | chess") == [
        ("Ada Byron", "plays", "chess")
    ]


def test_parse_subject_in_heading_is_accepted():
    assert parse_reply("Weight: 3 kg", "X200 | Weight | 3 kg", heading="Pumps > X200") == [
        ("X200", "Weight", "3 kg")
    ]


def test_parse_name_missing_from_reply_adds_mention_triple():
    triples = parse_reply("Acme was founded by Ada Byron in Leeds.", " | ".join(FOUNDED))
    assert triples == [FOUNDED, ("Acme", facts.MENTIONED_WITH, "Leeds")]


async def test_extract_surname_is_merged_with_full_name(extractor):
    triples = await facts.extract_facts(
        extractor, Passage("Acme was founded by Ada Byron. Byron was born in Leeds.")
    )
    assert triples == [FOUNDED, BORN]


async def test_extract_truncated_reply_drops_last_line():
    model = ScriptedModel(lambda *_: Sample("plants | need | water\nplants | need | carbon", truncated=True))
    triples = await facts.extract_facts(model, Passage("All plants need water and carbon dioxide."))
    assert triples == [("plants", "need", "water")]


def test_pattern_word_absent_from_text_is_rejected():
    pattern = facts.build_reply_pattern(facts.split_sentences(Passage("北京是中国的首都。"))[0])
    assert re.fullmatch(pattern, "中国 | 首都 | 北京")
    assert not re.fullmatch(pattern, "中国 | 首都 | 南京")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(st.sampled_from(list("aB c.,|(*\n中1")), max_size=24), st.data())
def test_parse_any_reply_matching_pattern_returns_substrings(text, data):
    for sentence in facts.split_sentences(Passage(text)):
        reply = data.draw(st.from_regex(facts.build_reply_pattern(sentence), fullmatch=True))
        for subject, relation, object_ in facts.parse_reply(sentence, reply):
            assert (
                relation.strip()
                and segmentation.contains_phrase(text, subject)
                and segmentation.contains_phrase(text, object_)
            )


async def test_extract_triple_in_two_passages_persists_until_both_are_deleted(
    index_documents, database, load_triples, sql
):
    result = await index_documents(
        a="Acme was founded by Ada Byron.", b="Acme was founded by Ada Byron. Ada Byron was born in Leeds."
    )
    assert (result.extracted, result.triples, load_triples()) == (2, 2, {FOUNDED, BORN})
    assert sql("SELECT count(*) FROM treeshot.edge_passages") == [(3,)]
    documents.delete_documents(database, "default", ["b"])
    assert load_triples() == {FOUNDED}
    await index_documents(a="Ada Byron was born in Leeds.")
    assert load_triples() == {BORN}


async def test_extract_after_outage_resumes_without_repeating_passages(
    store_documents, database, extractor, load_triples
):
    def fail_on_leeds(prompt, sampling):
        if "Leeds" in prompt[-1].text:
            raise ModelUnavailable("the scorer is down")
        return extractor.reply(prompt, sampling)

    store_documents(
        a="Acme was founded by Ada Byron.", b="nothing much happened", c="Ada Byron was born in Leeds."
    )
    with pytest.raises(TreeshotError, match="run the command again"):
        await extract_triples(
            database, ScriptedModel(fail_on_leeds), "default", Settings(scorer_concurrency=1)
        )
    assert load_triples() == {FOUNDED}
    resumed_run = await extract_triples(database, extractor, "default", Settings())
    assert (resumed_run.passage_count, len(extractor.calls), load_triples()) == (1, 1, {FOUNDED, BORN})


async def test_extract_rejected_passage_is_reported_and_retried(index_documents, load_triples):
    def reject_request(*_):
        raise ModelError("too long")

    result = await index_documents(model=ScriptedModel(reject_request), a="Acme was founded by Ada Byron.")
    assert "too long" in str(result.faults[0])
    assert (await index_documents()).extracted == 1 and load_triples() == {FOUNDED}


async def test_extract_second_run_replaces_triples(index_documents, load_triples, sql):
    await index_documents(
        model=ScriptedModel(lambda *_: "Acme | is | Ada Byron"), a="Acme was founded by Ada Byron."
    )
    sql("DELETE FROM treeshot.extractions")
    await index_documents()
    assert load_triples() == {FOUNDED}


async def test_extract_concurrent_runs_count_each_passage_once(
    store_documents, database, extractor, load_triples
):
    store_documents(a="Acme was founded by Ada Byron.", b="Ada Byron was born in Leeds.")
    runs = await asyncio.gather(
        *(extract_triples(database, extractor, "default", Settings()) for _ in range(2))
    )
    assert sum(run.passage_count for run in runs) == 2 and load_triples() == {FOUNDED, BORN}


async def test_extract_document_deleted_during_run_stores_no_triples(
    store_documents, database, extractor, load_triples
):
    def delete_document(prompt, sampling):
        documents.delete_documents(database, "default", ["a"])
        return extractor.reply(prompt, sampling)

    store_documents(a="Acme was founded by Ada Byron.")
    assert (
        await extract_triples(database, ScriptedModel(delete_document), "default", Settings())
    ).passage_count == 0
    assert load_triples() == set()


def test_parse_symbols_keep_the_case_of_the_text():
    assert parse_reply("The gas CO binds Co.", "CO | binds | Co") == [("CO", "binds", "Co")]
    assert parse_reply("Engines emit CO.", "Engines | emit | Co") == [("Engines", "emit", "CO")]
