"""An image host whose links expire after their first use."""

from collections import Counter
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support import harness

LOOPBACK_LINKS = {"networks": ["127.0.0.1/32"]}


@asynccontextmanager
async def serve_once(content, content_type="application/octet-stream"):
    """Yield the base URL. Each path serves `content` once, and then 404."""
    request_counts = Counter()

    async def handle_request(request, _):
        request_counts[request.path] += 1
        if request_counts[request.path] > 1:
            return web.Response(status=404)
        return web.Response(body=content, content_type=content_type)

    async with harness.run_upstream() as server:
        server.handler = handle_request
        yield server.url
