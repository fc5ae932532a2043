"""The inspector at /ui: a static page with no data, which calls the proxy's routes with the user's key."""

from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from treeshot.proxy.auth import Authenticator
from treeshot.proxy.inspector import session, thumbnails
from treeshot.proxy.protocol.upstream import HTTPError
from treeshot.runtime import Runtime

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # These two directives make the browser reject any attempt by the page to parse a string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_routes(runtime: Runtime, authenticator: Authenticator) -> list[Route]:
    static_files = {path.name: path.read_bytes() for path in (files(__package__) / "static").iterdir()}

    async def serve_file(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in static_files:
            raise HTTPError(404, "the inspector has no such file")
        return Response(
            static_files[name], headers=_HEADERS, media_type=_MEDIA_TYPES.get(PurePath(name).suffix)
        )

    return [
        Route("/ui", serve_file),
        # Relative, like every URL in the page, to preserve a reverse proxy's path prefix.
        Route("/ui/", RedirectResponse("../ui"), methods=["GET"]),
        session.create_route(runtime, authenticator),
        thumbnails.create_route(runtime, authenticator),
        Route("/ui/{name}", serve_file),
    ]
