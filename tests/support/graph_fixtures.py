"""Fixtures that index documents, extract their triples and run one evidence source."""

import re
from contextlib import nullcontext

import pytest

from tests.support.fakes import ColourEncoder, ScriptedModel
from tests.support.pipeline import run_pipeline
from treeshot.kb_builder.documents import indexing
from treeshot.models.roles import Models
from treeshot.pipeline import RequestOptions
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.store import documents
from treeshot.store.documents import Document, Passage
from treeshot.types import Problem

STATEMENT = re.compile(r"Sentence: (.+?) (was founded by|was born in|lies on|plays|shows) (.+?)\.?$")


@pytest.fixture
def extractor():
    def generate_reply(prompt, _):
        return " | ".join(match.groups()) if (match := STATEMENT.search(prompt[-1].text)) else ""

    return ScriptedModel(generate_reply)


@pytest.fixture
def store_documents(database):
    """Return a function that stores one single-passage document per keyword argument."""

    def store_documents(**texts):
        for name, text in texts.items():
            passage = Passage(text, page=3) if isinstance(text, str) else text
            documents.save_document(database, "default", Document(name), [passage])

    return store_documents


@pytest.fixture
def index_documents(database, store_documents, extractor):
    """Return a function that stores documents, embeds them and extracts their triples."""

    async def index_documents(encoder=None, model=extractor, **texts):
        store_documents(**texts)
        progress = lambda _: nullcontext(lambda *_: None)  # noqa: E731
        encoder = encoder or ColourEncoder()
        return await indexing.index_documents(database, encoder, model, Settings(), progress, describe=False)

    return index_documents


@pytest.fixture
def run_source(database_url):
    async def run_source(source, question, scorer=None, choices=(), encoder=None, **settings):
        resolved_settings = Settings(database=database_url, **settings)
        models = Models(
            resolved_settings, scorer=scorer or ScriptedModel(lambda *_: pytest.fail("no model is needed"))
        )
        async with Runtime(resolved_settings, encoder=encoder or ColourEncoder(), models=models) as runtime:
            ask = build_question(Problem(question, choices=choices))
            return await run_pipeline(runtime, ask, RequestOptions(sources=(source,)))

    return run_source
