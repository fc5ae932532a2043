"""The inspector's HTTP routes, tested without a browser."""

import io
import socket

import PIL.Image

from tests.support.fakes import make_example

KEYS = [
    {"key": "reader-key", "read": ["default"], "write": ["new"]},
    {"key": "secret-key", "read": ["secret"]},
]


def send_get(proxy, path, key="reader-key"):
    return proxy.send_request("GET", path, headers={"x-treeshot-key": key})


async def test_page_without_key_is_served_with_strict_csp(serve):
    proxy = await serve(keys=KEYS)
    page = await proxy.send_request("GET", "/ui")
    policy = page.headers["content-security-policy"]
    assert page.status == 200 and "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy and "*" not in policy
    for path in "/ui/missing.js", "/ui/..%2F__init__.py":
        assert (await proxy.send_request("GET", path)).status == 404


async def test_session_with_key_lists_only_permitted_collections(serve):
    proxy = await serve(keys=KEYS, rerankers=["mcts"])
    session = (await send_get(proxy, "/ui/session")).json
    assert session["collections"] == [
        {"name": "default", "examples": 6, "writable": False},
        {"name": "new", "examples": None, "writable": True},
    ]
    assert session["rerankers"] == ["mcts", "off"]
    assert (await send_get(proxy, "/ui/session", "wrong-key")).status == 401


async def test_session_without_database_reports_error_and_default_collection(serve):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        proxy = await serve(
            database=f"postgresql://someone@127.0.0.1:{unlistening_socket.getsockname()[1]}/none"
        )
        session = (await send_get(proxy, "/ui/session")).json
    assert session["fault"] == "the database is unavailable"
    assert [collection["name"] for collection in session["collections"]] == ["default"]


async def test_thumbnail_outside_permitted_collection_is_denied(serve):
    proxy = await serve(keys=KEYS)
    path = f"/ui/thumbnail?digest={make_example('', (0, 0, 255)).problem.images[0].digest}"
    red, _, blue = PIL.Image.open(io.BytesIO((await send_get(proxy, path)).body)).getpixel((0, 0))
    assert red < 10 and blue > 245
    assert (await send_get(proxy, path, "wrong-key")).status == 401
    assert (await send_get(proxy, path, "secret-key")).status == 403
    assert (await send_get(proxy, f"{path}&collection=secret", "secret-key")).status == 404


async def test_routes_without_keys_reject_cross_site_requests(proxy):
    for path in "/ui/session", "/ui/thumbnail":
        for headers in (
            {"origin": "https://example.org"},
            {"sec-fetch-site": "cross-site"},
            {"host": "example.org"},
        ):
            assert (await proxy.send_request("GET", path, headers=headers)).status == 403
