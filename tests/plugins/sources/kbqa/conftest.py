import pytest

from tests.support.fakes import ColourEncoder
from tests.support.pipeline import run_pipeline
from treeshot.kb_builder.embedding import embed_collection
from treeshot.models.roles import Models
from treeshot.pipeline import RequestOptions
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.store import examples, triples
from treeshot.store.triples import Triple
from treeshot.types import Example, Problem

GRAPH = """
Ada_Pike mentor Bo_Lund
Ada_Pike rival Cy_Moss
Ada_Pike city Oslo
Bo_Lund city Lima
Bo_Lund rival Di_Vance
Bo_Lund mentor Di_Vance
Cy_Moss city Graz
Cy_Moss mentor Ed_Wren
Cy_Moss rival Ed_Wren
Di_Vance city Pune
Ed_Wren city Cork
Ed_Wren mentor Fay_Holt
Ed_Wren rival Gus_Roe
Fay_Holt city Nice
Gus_Roe city Bath
Red_Sky film.film.director Ada_Pike
Red_Sky film.film.starring m.0x1
m.0x1 film.performance.actor Gus_Roe
"""


@pytest.fixture
async def start_kbqa(database_url):
    """Return a factory for functions that query the source. The default encoder matches only identical words."""
    runtimes = []

    async def start_kbqa(scorer, *, extra_triples="", solved=(), encoder=None, **kbqa):
        settings = Settings(database=database_url, kbqa=kbqa)
        runtime = Runtime(
            settings, encoder=encoder or ColourEncoder(), models=Models(settings, scorer=scorer)
        )
        runtimes.append(runtime)
        with runtime.database.transaction() as connection:
            rows = [Triple(*line.split(maxsplit=2)) for line in (GRAPH + extra_triples).strip().splitlines()]
            triples.add_triples(connection, "default", rows)
        if solved:
            batch = [Example(question, Problem(question), (answer,)) for question, answer in solved]
            examples.upsert_examples(runtime.database, "default", batch)
            embed_collection(runtime.database, runtime.encoder, "default", settings.retrieval)

        async def ask_question(question, **options):
            return await run_pipeline(
                runtime, build_question(Problem(question)), RequestOptions(sources=("kbqa",), **options)
            )

        ask_question.runtime = runtime
        return ask_question

    yield start_kbqa
    for runtime in runtimes:
        await runtime.__aexit__()
