"""GET /ui/thumbnail: a thumbnail of an example's image, for a key with read access to its collection."""

import asyncio
import io

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from treeshot.proxy.auth import Authenticator
from treeshot.proxy.protocol.upstream import HTTPError
from treeshot.proxy.routes.examples import MAX_CONCURRENT_REQUESTS, get_collection_name
from treeshot.runtime import Runtime
from treeshot.store import examples
from treeshot.store.database import Database

THUMBNAIL_EDGE = 192


def create_route(runtime: Runtime, authenticator: Authenticator) -> Route:
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)

    async def get_thumbnail(request: Request) -> Response:
        collection = get_collection_name(request) or runtime.settings.collection
        authenticator.require_collection(request, collection)
        digest = request.query_params.get("digest", "")
        async with semaphore:
            content = await asyncio.to_thread(_render_thumbnail, runtime.database, collection, digest)
        return Response(content, headers={"cache-control": "no-store"}, media_type="image/jpeg")

    return Route("/ui/thumbnail", get_thumbnail)


def _render_thumbnail(database: Database, collection: str, digest: str) -> bytes:
    image = examples.get_image(database, collection, digest)
    if image is None:
        raise HTTPError(404, f"collection {collection!r} has no image with this digest")
    pixels = image.open_pixels()
    buffer = io.BytesIO()
    pixels.thumbnail((THUMBNAIL_EDGE, THUMBNAIL_EDGE))
    pixels.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
