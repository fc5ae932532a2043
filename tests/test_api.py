import pytest

from tests.support import harness
from tests.support.fakes import ColourEncoder, make_image
from tests.support.harness import make_data_url
from tests.support.links import LOOPBACK_LINKS, serve_once
from tests.support.runtimes import create_runtime
from tests.support.sources import FACT, install_sources, make_constant_source
from treeshot.api import Reference, Treeshot
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.store import collections
from treeshot.types import Problem

QUESTION = build_question(Problem("What is the capital of Quux?"))


def test_augment_with_source_returns_evidence_and_citations(database, database_url, monkeypatch):
    install_sources(monkeypatch, facts=make_constant_source(FACT))
    harness.populate_collection(database_url)
    harness.populate_collection(database_url, "atlas")
    collections.update_defaults(database, "atlas", {"sources": ["facts"]})
    messages = [{"role": "user", "content": "What is the capital of Quux?"}]
    with Treeshot(runtime=create_runtime(database_url)) as treeshot:
        unaugmented = treeshot.augment(messages)
        assert (unaugmented.messages, unaugmented.evidence, unaugmented.citations, unaugmented.fallbacks) == (
            messages,
            [],
            [],
            [],
        )
        for options in {"collection": "atlas"}, {"sources": ["facts"]}, {"sources": "facts"}:
            result = treeshot.augment(messages, **options)
            assert result.messages == [turn.to_openai() for turn in QUESTION.build_prompt(evidence=[FACT])]
            assert (result.evidence, result.citations) == (
                [FACT],
                [Reference(1, "facts", "atlas.pdf", 7, "")],
            )
    assert messages == [QUESTION.turn.to_openai()]


@pytest.mark.parametrize(
    ("build_part", "expected_part"),
    [
        (harness.make_image_part, harness.make_image_part(make_data_url(make_image()))),
        (
            lambda url: {"type": "image", "source": {"type": "url", "url": url}},
            {
                "type": "image",
                "source": {
                    "type": "base64",
                    "media_type": "image/png",
                    "data": make_data_url(make_image()).partition(",")[2],
                },
            },
        ),
    ],
    ids=["openai", "anthropic"],
)
async def test_api_single_use_link_is_inlined(colours, build_part, expected_part):
    settings = Settings(database=colours, links=LOOPBACK_LINKS, rerank="off", floor=False)
    async with (
        serve_once(make_image()) as url,
        Treeshot(runtime=Runtime(settings, encoder=ColourEncoder())) as api,
    ):
        text = {"type": "text", "text": harness.QUESTION}
        messages = [{"role": "user", "content": [build_part(url), text]}]
        result = await api.aaugment(messages)
    assert (len(result.examples), result.messages[-1]["content"]) == (3, [expected_part, text])
    assert messages[0]["content"][0] == build_part(url)
