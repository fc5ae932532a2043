"""A SPARQL 1.1 endpoint on loopback, backed by pyoxigraph, with no query validation."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import pyoxigraph
from aiohttp import web
from aiohttp.test_utils import TestServer


@dataclass
class MockSparqlEndpoint:
    store: pyoxigraph.Store = field(default_factory=pyoxigraph.Store)
    url: str = ""
    requests: list = field(default_factory=list)
    handler_override: object = None
    """A handler that replaces the engine's response."""

    async def handle_query(self, request):
        form = await request.post()
        self.requests.append((request.headers, form))
        if self.handler_override:
            return await self.handler_override(request)
        graph_iri = form.get("default-graph-uri")
        try:
            results = self.store.query(
                form["query"], default_graph=graph_iri and pyoxigraph.NamedNode(graph_iri)
            )
        except (SyntaxError, KeyError) as error:
            return web.Response(status=400, text=str(error))
        body = results.serialize(format=pyoxigraph.QueryResultsFormat.JSON)
        return web.Response(body=body, content_type="application/sparql-results+json")


@asynccontextmanager
async def serve_sparql():
    endpoint = MockSparqlEndpoint()
    app = web.Application()
    app.router.add_route("*", "/sparql", endpoint.handle_query)
    async with TestServer(app, host="127.0.0.1") as server:
        endpoint.url = str(server.make_url("/sparql"))
        yield endpoint
