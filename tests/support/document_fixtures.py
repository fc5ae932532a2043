"""Fixtures that import documents and query them."""

from functools import partial

import pytest

from tests.support.fakes import ColourEncoder, ScriptedModel
from tests.support.pipeline import run_pipeline
from treeshot.images import normalise
from treeshot.models.roles import Models
from treeshot.pipeline import RequestOptions
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.types import Problem


@pytest.fixture
def document_directory(tmp_path):
    (tmp_path / "manual").mkdir()
    return tmp_path / "manual"


@pytest.fixture
def write_file(document_directory):
    def write_file(name, content):
        (path := document_directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def scorer():
    return ScriptedModel(lambda *_: "A plain swatch of paint.")


@pytest.fixture
def add_documents(kb, scorer, monkeypatch):
    """Run `kb add-documents --no-graph` with the colour encoder and the scripted scorer."""
    monkeypatch.setattr("treeshot.runtime.TransformerEncoder", lambda *_: ColourEncoder())
    monkeypatch.setattr("treeshot.runtime.Models", partial(Models, scorer=scorer))
    return partial(kb, "add-documents", "--no-graph")


@pytest.fixture
def list_passage_texts(sql):
    """Return a function that lists the stored passages' texts in document order."""
    query = """SELECT text FROM treeshot.passages p JOIN treeshot.documents d ON d.key = p.document
        ORDER BY d.collection, d.name, position, p.key"""
    return lambda: [text for (text,) in sql(query)]


@pytest.fixture
def run_query(database_url):
    """Return a coroutine function that runs the pipeline with the `vector` source."""

    async def run_query(question, *images, encoder=None, **settings):
        runtime_settings = Settings(database=database_url, **settings)
        async with Runtime(runtime_settings, encoder=encoder or ColourEncoder()) as runtime:
            problem = Problem(question, tuple(map(normalise, images)))
            return await run_pipeline(runtime, build_question(problem), RequestOptions(sources=("vector",)))

    return run_query
