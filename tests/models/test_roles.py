import subprocess
import sys
from contextlib import suppress

import pytest
from aiohttp import web

from tests.support.harness import wait_until
from tests.support.model_servers import build_error_response, get_post_bodies, run_chat_server
from treeshot.models.contract import ModelResult, ModelUnavailable, Sample, Sampling, Unsupported, Usage
from treeshot.models.embedded import EmbeddedModel
from treeshot.models.remote import client
from treeshot.models.remote.completions import PROBE_GREETING


@pytest.fixture(autouse=True)
def loaded_models(monkeypatch):
    loaded_models = []

    async def sample(*_):
        return ModelResult([Sample("embedded")], Usage())

    def load_engine(_):
        loaded_models.append("embedded")

    monkeypatch.setattr(EmbeddedModel, "sample", sample)
    monkeypatch.setattr(EmbeddedModel, "_get_engine", load_engine)
    return loaded_models


async def get_responder(model):
    text = (await model.sample(PROBE_GREETING, Sampling(1))).value[0].text
    return text if text == "embedded" else "server"


@pytest.mark.parametrize("settings", [{}, dict.fromkeys(("target", "scorer", "surrogate"), "embedded")])
async def test_models_default_or_embedded_settings_use_embedded_for_all_roles(roles, settings):
    models = roles(**settings)
    assert [await get_responder(role) for role in (models.target, models.scorer, models.surrogate)] == [
        "embedded"
    ] * 3


async def test_scorer_sglang_target_is_used_without_loading_embedded(serve, roles, loaded_models):
    models = roles(target=(await serve(owner="sglang")).url)
    await models.warm_up()
    assert (await get_responder(models.scorer), await get_responder(models.surrogate), loaded_models) == (
        "server",
        "server",
        [],
    )


async def test_scorer_sglang_router_target_is_used(serve, roles):
    server = await serve(owner="local")
    default_handler = server.handler

    async def handle_as_router(request, recorded):
        if request.path == "/get_model_info":
            return web.json_response({"model_path": "m", "is_generation": True})
        return await default_handler(request, recorded)

    server.handler = handle_as_router
    assert await get_responder(roles(target=f"{server.url}/v1").scorer) == "server"


@pytest.mark.parametrize("rejects_api_key", [False, True])
async def test_scorer_generic_target_is_identified_once_and_not_used(
    serve, roles, loaded_models, rejects_api_key
):
    async def reject_request(*_):
        return build_error_response(401, "who?")

    server = await serve()
    server.handler = reject_request if rejects_api_key else server.handler
    models = roles(target=server.url)
    await models.warm_up()
    assert [await get_responder(models.scorer) for _ in range(3)] == ["embedded"] * 3
    assert [recorded.request_line for recorded in server.requests] == [
        "GET /v1/models",
        "GET /get_model_info",
    ]
    assert loaded_models == ["embedded"]


@pytest.mark.parametrize(
    ("listing", "other_status"),
    [
        (b"[1]", 404),
        (b'{"data": [3, {"id": null}]}', 200),
        (b'{"data": "\xe9"}', 404),
        (b'{"data": [{"id": "m"}]}', 503),
    ],
)
async def test_scorer_malformed_identity_responses_uses_embedded(serve, roles, listing, other_status):
    async def handle_request(request, recorded):
        is_model_list = request.path == "/v1/models"
        return (
            web.Response(body=listing) if is_model_list else web.Response(status=other_status, text="<html>")
        )

    server = await serve()
    server.handler = handle_request
    assert await get_responder(roles(target=server.url).scorer) == "embedded"


async def test_scorer_provider_target_is_used_only_if_configured(serve, roles, provider):
    name = provider(server := await serve())
    assert await get_responder(roles(target=name).scorer) == "embedded" and not server.requests
    assert await get_responder(roles(target=name, scorer=name).scorer) == "server"


async def test_scorer_target_initially_down_is_selected_after_recovery(serve, roles):
    async with run_chat_server() as stopped_server:
        models = roles(target=stopped_server.url)
    await models.warm_up()
    with pytest.raises(ModelUnavailable, match="until the target responds"):
        await get_responder(models.scorer)
    await serve(owner="sglang", port=stopped_server.port)

    async def try_scorer():
        with suppress(ModelUnavailable):
            return await get_responder(models.scorer)

    assert await wait_until(try_scorer) == "server"


async def test_models_target_key_and_model_are_sent_only_to_target(serve, roles):
    target = await serve()
    other = await serve()
    settings = {"target": target.url, "target_api_key": "sk-target", "target_model": "big"}
    models = roles(**settings, scorer=other.url, surrogate=f"{target.url}/v1/")
    await get_responder(models.scorer)
    await get_responder(models.surrogate)
    assert (
        not any("Authorization" in recorded.headers for recorded in other.requests)
        and get_post_bodies(other)[0]["model"] == "m"
    )
    assert (
        target.requests[0].headers["Authorization"] == "Bearer sk-target"
        and get_post_bodies(target)[0]["model"] == "big"
    )
    assert list(models.get_breaker_states()) == ["scorer", "surrogate"]


def test_models_construction_imports_no_heavy_library():
    code = """if True:
        import sys
        from treeshot.models.roles import ModelSettings, Models
        Models(ModelSettings(target="anthropic/some-model")).scorer.name
        sys.exit(bool({"torch", "litellm", "transformers"} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def add_route(server, path, respond):
    default_handler = server.handler

    async def handle_request(request, recorded):
        return respond() if request.path == path else await default_handler(request, recorded)

    server.handler = handle_request


async def test_identify_worker_uses_model_info_route(serve, roles):
    server = await serve(owner="sglang")
    add_route(server, "/model_info", lambda: web.json_response({"is_generation": True}))
    assert (await roles(target=server.url).target.server.identify_server()).kind == "sglang"
    assert [recorded.request_line for recorded in server.requests] == ["GET /v1/models", "GET /model_info"]


async def test_logprob_sglang_without_native_routes_raises_unsupported(serve, roles):
    server = await serve(owner="sglang")
    scorer = roles(target=server.url).scorer
    with pytest.raises(Unsupported):
        await scorer.logprob(PROBE_GREETING, "Hello")
    assert not get_post_bodies(server)
    assert await get_responder(scorer) == "server"


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_scorer_router_fails_during_detection_switches_from_embedded(serve, roles, monkeypatch, status):
    monkeypatch.setattr(client, "IDENTITY_RETRY_SECONDS", 0)
    server = await serve(owner="local")
    responses = iter([build_error_response(status, "no workers"), web.json_response({"is_generation": True})])
    add_route(server, "/get_model_info", lambda: next(responses))
    models = roles(target=server.url)
    assert await get_responder(models.scorer) == "embedded"

    async def is_scorer_remote():
        return await get_responder(models.scorer) == "server"

    await wait_until(is_scorer_remote)
    assert (await models.target.server.identify_server()).kind == "sglang-router"
