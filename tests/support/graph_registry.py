"""Fixtures that store triples and open graphs."""

import pytest

from tests.support.fakes import ColourEncoder
from treeshot.graphs.graph import GraphRegistry
from treeshot.plugins.services import Services
from treeshot.settings import Settings
from treeshot.store import triples
from treeshot.store.triples import Triple


@pytest.fixture
def add_triples(database):
    """Return a function that stores triples, each a tuple or "subject|predicate|object"."""

    def add_triples(*rows, collection="default", passage=None):
        parsed_triples = [Triple(*(row.split("|") if isinstance(row, str) else row)) for row in rows]
        with database.transaction() as connection:
            return triples.add_triples(connection, collection, parsed_triples, passage)

    return add_triples


@pytest.fixture
async def create_registry(database):
    """Return a factory for independent graph registries. Its keyword arguments are `sparql` settings."""
    created_services = []

    def create_registry(**sparql):
        created_services.append(
            Services(Settings(sparql={"timeout_s": 30} | sparql), database, ColourEncoder())
        )
        return created_services[-1].shared(GraphRegistry)

    yield create_registry
    for services in created_services:
        await services.aclose()


@pytest.fixture
def graph(create_registry):
    return create_registry().get_graph("default")
