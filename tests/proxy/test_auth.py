"""Access checks, tested on servers that these tests start on loopback."""

import logging

import pytest

from tests.support import harness
from tests.support.fakes import make_image
from tests.support.harness import QUESTION, RED_IDS, build_bearer_header, make_chat_request, make_user_message
from treeshot.errors import BadInput
from treeshot.proxy import server
from treeshot.proxy.telemetry import JsonLinesFormatter
from treeshot.settings import Settings
from treeshot.settings.serving import LinkSettings

KEYS = [
    {"key": "reader-key", "name": "reader", "read": ["default"]},
    {"key": "secret-key", "write": ["secret"]},
    {"key": "watcher-key", "metrics": True},
]
LOOPBACK_LINKS = LinkSettings(networks=["127.0.0.1/32"], max_mb=0.1)


async def test_image_link_loopback_or_file_is_not_fetched_by_default(proxy, site, target, tmp_path):
    (file := tmp_path / "red.png").write_bytes(make_image())
    hosts = "127.0.0.1 localhost 2130706433 0x7f.1 127.1 [::ffff:127.0.0.1] name:word@127.0.0.1"
    for url in [*(f"http://{host}:{site.port}/a" for host in hosts.split()), file.as_uri(), str(file)]:
        response = await proxy.post(make_chat_request(make_user_message(url=url)))
        assert (response.status, response.example_ids, response.fallback[:6]) == (200, [], "image:"), url
        assert target.requests[-1].json == make_chat_request(make_user_message(url=url))
    assert not site.requests
    assert (
        "private address" in (await proxy.post(make_chat_request(make_user_message(url=site.url)))).fallback
    )


async def test_image_link_allowed_is_fetched_without_client_headers_and_forwarded(serve, site, target):
    proxy = await serve(links=LOOPBACK_LINKS)
    request = make_chat_request(make_user_message(url=f"{site.url}/a b.png?to=/b"))
    assert (await proxy.post(request, headers=build_bearer_header("theirs"))).example_ids == RED_IDS
    assert target.requests[0].json["messages"][-1] == request["messages"][0]
    assert ["authorization" in recorded.headers for recorded in site.requests] == [
        False
    ] * 4  # two redirected requests


def test_server_non_loopback_host_without_keys_raises():
    for host in "0.0.0.0", "::", "", "192.0.2.1", "localhost.example":
        with pytest.raises(BadInput, match="needs an API key"):
            server.run_server(Settings(host=host))


async def test_auth_cross_origin_request_without_keys_returns_403(proxy, target):
    cross_origin_headers = [
        {"Origin": "https://page.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
    ]
    routes = [("POST", "/v1/chat/completions"), ("GET", "/v1/models"), ("OPTIONS", "/v1/models")]
    for headers in cross_origin_headers:
        for method, path in *routes, ("POST", "/treeshot/explain"), ("GET", "/metrics"):
            assert (
                await proxy.send_request(method, path, headers=headers, json=make_chat_request())
            ).status == 403, (
                headers,
                path,
            )
    assert not target.requests
    for headers in (
        {"Origin": proxy.url, "Sec-Fetch-Site": "same-origin"},
        {"Host": "localhost:9"},
        {"Host": "[::1]"},
    ):
        assert (await proxy.post(headers=headers)).status == 200


async def test_auth_keys_configured_requires_key_and_strips_it(serve, target):
    proxy = await serve(keys=KEYS)
    for headers in (
        {},
        build_bearer_header("wrong-key"),
        build_bearer_header(""),
        {"X-Treeshot-Key": "reader"},
    ):
        for path in "/v1/chat/completions", "/v1/files", "/treeshot/explain":
            response = await proxy.post(path=path, headers=headers)
            assert (response.status, response.json["error"]["type"]) == (401, "authentication_error")
    assert not target.requests
    assert [(await proxy.send_request("GET", path)).status for path in ("/health", "/ready", "/metrics")] == [
        200,
        200,
        401,
    ]
    for headers in (
        build_bearer_header("reader-key"),
        {"api-key": "reader-key"},
        {"X-Treeshot-Key": "reader-key", **build_bearer_header("theirs")},
    ):
        assert (await proxy.post(headers=headers | {"Host": "treeshot.example"})).example_ids == RED_IDS
    assert not any("reader-key" in str(recorded.headers) for recorded in target.requests)
    assert [recorded.headers.get("authorization") for recorded in target.requests] == [
        None,
        None,
        "Bearer theirs",
    ]


async def test_preflight_without_key_is_forwarded_without_target_credential(serve, target):
    proxy = await serve(keys=KEYS, target_api_key="target-key")
    headers = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert (await proxy.send_request("OPTIONS", "/v1/chat/completions", headers=headers)).status == 200
    assert "authorization" not in target.requests[0].headers
    assert (await proxy.post(headers=headers)).status == 401


async def test_auth_unauthorized_collection_returns_403(serve, target):
    proxy = await serve(keys=KEYS, api_key="admin-key")
    for path in "/v1/chat/completions", "/treeshot/explain":
        for request, options in [
            (make_chat_request(), {"collection": "secret"}),
            (make_chat_request(), {"collection": "%73ecret "}),
            (make_chat_request(), {"collection": "*"}),
            (make_chat_request(model="m@treeshot:collection=secret"), {}),
        ]:
            assert (
                await proxy.post(request, path, build_bearer_header("reader-key"), **options)
            ).status == 403
    assert not target.requests
    assert (await proxy.post(headers=build_bearer_header("secret-key"))).example_ids == ["secret-0"]
    assert (await proxy.post(headers=build_bearer_header("admin-key"), collection="secret")).example_ids == [
        "secret-0"
    ]
    response = await proxy.post(headers=build_bearer_header("watcher-key"))
    assert (response.status, response.example_ids) == (200, [])
    statuses = [
        (await proxy.send_request("GET", "/metrics", headers=build_bearer_header(key["key"]))).status
        for key in KEYS
    ]
    assert statuses == [403, 403, 200]


async def test_auth_reranker_not_allowed_returns_403(serve):
    proxy = await serve(rerankers=["mcts"])
    assert [(await proxy.post(rerank=name)).status for name in ("rcts", "on", "off")] == [403, 200, 200]


async def test_logs_failed_request_omit_keys_images_and_question(serve, site, caplog):
    class LeakingEncoder:
        name = "colours"

        def encode(self, problems):
            raise RuntimeError(f"cannot encode {problems[0].question}")

    caplog.set_level(logging.DEBUG, "treeshot")
    proxy = await serve(keys=KEYS, target_api_key="target-key", encoder=LeakingEncoder())
    for request in (
        make_chat_request(),
        make_chat_request(make_user_message(url=f"{site.url}/a?signature=private")),
    ):
        response = await proxy.post(
            request, "/v1/chat/completions?key=private", build_bearer_header("reader-key")
        )
        assert response.fallback
    await harness.wait_until(lambda: sum(record.msg == "request" for record in caplog.records) == 2)
    text = "\n".join(JsonLinesFormatter().format(record) for record in caplog.records)
    assert '"caller": "reader"' in text and "RuntimeError" in text
    for secret in "-key", "signature", "key=", QUESTION, harness.make_data_url(make_image())[25:60]:
        assert secret not in text
