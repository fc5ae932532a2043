"""Make the mock target fail for selected request bodies."""

from aiohttp import web

from tests.support import harness


def fail_when(target, predicate, status, **response_options):
    async def handle_request(request, recorded):
        if predicate(recorded.body):
            return web.Response(status=status, **response_options)
        return await harness.handle_default(request, recorded)

    target.handler = handle_request


def has_several_images(body):
    return body.count(b"data:image") > 1
