"""GET /ui/session: the permissions of the client's key and the capabilities of the server."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from treeshot.errors import TreeshotError
from treeshot.proxy.auth import Authenticator
from treeshot.proxy.protocol.request_options import list_allowed_plugins
from treeshot.runtime import Runtime
from treeshot.store import examples


def create_route(runtime: Runtime, authenticator: Authenticator) -> Route:
    settings = runtime.settings

    async def get_session(request: Request) -> Response:
        permissions = authenticator.authenticate_request(dict(request.scope["headers"]))
        counts, error_message = await _count_examples(runtime)
        names = dict.fromkeys([settings.collection, *permissions.read, *permissions.write, *counts])
        collections = [
            {
                "name": name,
                "examples": counts.get(name),
                "writable": authenticator.has_keys and permissions.allows_collection(name, write=True),
            }
            for name in names
            if name != "*" and permissions.allows_collection(name)
        ]
        content = {
            "keyed": authenticator.has_keys,
            "caller": permissions.name,
            "collections": collections,
            "fault": error_message,
        }
        return JSONResponse(content | _get_capabilities(runtime), headers={"cache-control": "no-store"})

    return Route("/ui/session", get_session)


async def _count_examples(runtime: Runtime) -> tuple[dict[str, int], str | None]:
    """Return `(example counts by collection, error message)`. The page must load even if the database is down."""
    try:
        async with asyncio.timeout(runtime.settings.retrieval_timeout_ms / 1000):
            return await runtime.services.call(examples.count_by_collection, runtime.database), None
    except TreeshotError as error:
        return {}, error.public
    except TimeoutError:
        return {}, "the database is not answering"


def _get_capabilities(runtime: Runtime) -> dict[str, Any]:
    settings = runtime.settings
    return {
        **list_allowed_plugins(settings),
        "model": settings.target_model,
        "max_shots": settings.max_shots,
        "max_images": settings.max_query_images,
        "max_body_mb": settings.max_body_mb,
    }
