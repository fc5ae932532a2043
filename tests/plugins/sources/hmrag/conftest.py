import re
from contextlib import nullcontext

import pytest

from tests.support.fakes import ColourEncoder, ScriptedModel
from tests.support.pipeline import run_pipeline
from treeshot.kb_builder.documents import indexing
from treeshot.models.roles import Models
from treeshot.pipeline import Options
from treeshot.prompts.question_parser import pose
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.store import documents
from treeshot.store.documents import Document, Passage
from treeshot.types import Problem

STATEMENT = re.compile(r"Sentence: (.+?) (was founded by|was born in|lies on|plays|shows) (.+?)\.?$")


@pytest.fixture
def extractor():
    def reply(prompt, _):
        return " | ".join(found.groups()) if (found := STATEMENT.search(prompt[-1].text)) else ""

    return ScriptedModel(reply)


@pytest.fixture
def store(database):
    """Store documents of one passage each, given by name."""

    def store(**texts):
        for name, text in texts.items():
            passage = Passage(text, page=3) if isinstance(text, str) else text
            documents.save(database, "default", Document(name), [passage])

    return store


@pytest.fixture
def build(database, store, extractor):
    """Store, embed and extract."""

    async def build(encoder=None, model=extractor, **texts):
        store(**texts)
        progress = lambda _: nullcontext(lambda *_: None)  # noqa: E731
        encoder = encoder or ColourEncoder()
        return await indexing.build(database, encoder, model, Settings(), progress, describe=False)

    return build


@pytest.fixture
def select(database_url):
    async def select(source, question, scorer=None, choices=(), encoder=None, **settings):
        chosen = Settings(database=database_url, **settings)
        models = Models(chosen, scorer=scorer or ScriptedModel(lambda *_: pytest.fail("no model is needed")))
        async with Runtime(chosen, encoder=encoder or ColourEncoder(), models=models) as runtime:
            ask = pose(Problem(question, choices=choices))
            return await run_pipeline(runtime, ask, Options(sources=(source,)))

    return select
