"""A pytest plugin with fixtures for an in-process proxy, its database and its mock servers."""

from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from tests.support import harness
from tests.support.fakes import make_example, make_image


@pytest.fixture(scope="session")
def colours(postgres):
    """The URL of a read-only database of colour examples."""
    with postgres.create_database() as url:
        harness.populate_collection(url)
        harness.populate_collection(url, "secret", [make_example("secret-0", answer="classified")])
        yield url


@pytest.fixture
async def target():
    async with harness.run_upstream() as server:
        yield server


@pytest.fixture
async def serve(colours, target):
    """Return a function that starts a proxy with `RETRIEVAL_ONLY` settings, overridden by its keywords."""
    async with AsyncExitStack() as stack:

        async def start_proxy(**settings):
            defaults = {"database": colours, "target": f"{target.url}/v1"}
            return await stack.enter_async_context(
                harness.run_proxy(**defaults | harness.RETRIEVAL_ONLY | settings)
            )

        yield start_proxy


@pytest.fixture
async def proxy(serve):
    return await serve()


@pytest.fixture
async def site():
    async def handle_request(request, recorded):
        if "to" in request.query:
            return web.Response(status=302, headers={"Location": request.query["to"]})
        return web.Response(body=make_image(), content_type="text/html")

    async with harness.run_upstream() as server:
        server.handler = handle_request
        yield server
