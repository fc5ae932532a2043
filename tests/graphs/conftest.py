import pytest

from tests.support.graph_registry import add_triples, create_registry, graph  # noqa: F401
from tests.support.sparql_server import serve_sparql


@pytest.fixture
async def endpoint():
    async with serve_sparql() as endpoint:
        yield endpoint
