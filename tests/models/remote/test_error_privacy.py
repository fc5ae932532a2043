"""A model server's error text must not reach the proxy's log or its response headers."""

import logging

import pytest

from tests.support import harness
from tests.support.fakes import make_example
from tests.support.model_servers import build_error_response
from treeshot.models.roles import Models
from treeshot.settings import Settings

QUESTION = "What colour is the confidential prototype?"


@pytest.mark.parametrize("through_litellm", [False, True])
@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize(("role", "rerank"), [("scorer", "mcts"), ("surrogate", "utility")])
async def test_proxy_model_error_echoes_question_omits_it_from_log_and_headers(
    database_url, serve, provider, caplog, capfd, role, rerank, status, through_litellm
):
    async def echo_question(*_):
        return build_error_response(status, f"cannot process {QUESTION}")

    caplog.set_level(logging.DEBUG, "treeshot")
    harness.populate_collection(
        database_url,
        rows=[make_example(f"{shade}", (shade, 0, 0), f"{shade}", QUESTION) for shade in (255, 250, 245)],
    )
    target = await serve()
    failing_server = await serve()
    failing_server.handler = echo_question
    settings = {
        "database": database_url,
        "target": target.url,
        "scorer": target.url,
        role: provider(failing_server) if through_litellm else failing_server.url,
        f"{role}_model": "m",
        "shots": 1,
        "deadline_ms": 600_000,
        "mcts": {"sure": 2},
    }
    models = Models(Settings(**settings))
    async with harness.run_proxy(models=models, floor=False, **settings) as proxy:
        request = harness.make_chat_request(harness.make_user_message("red", QUESTION), max_tokens=4)
        responses = [await proxy.post(request, rerank=rerank)]
        await harness.wait_until(lambda: models.get_breaker_states()[role].is_down == (status == 500))
        responses.append(await proxy.post(request, rerank=rerank))
    for response in responses:
        assert response.status == 200
        assert f"the {role} answered HTTP {status}" in response.fallback
        assert "confidential" not in str(response.headers)
    log = str([vars(record) for record in caplog.records]) + "".join(capfd.readouterr())
    assert f"HTTP {status}" in log
    assert "confidential" not in log
