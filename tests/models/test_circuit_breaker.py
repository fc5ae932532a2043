import asyncio
from contextlib import ExitStack

import pytest

from tests.support.fakes import ScriptedModel
from tests.support.harness import wait_until
from tests.support.model_servers import build_error_response, get_post_bodies, run_chat_server
from treeshot.models import circuit_breaker
from treeshot.models.contract import ModelError, ModelUnavailable, Sampling, get_next_token_logprobs
from treeshot.models.remote.completions import PROBE_GREETING
from treeshot.types import Turn


@pytest.fixture(autouse=True)
def short_probe_intervals(monkeypatch):
    monkeypatch.setattr(circuit_breaker, "INITIAL_PROBE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(circuit_breaker, "MAX_PROBE_INTERVAL_SECONDS", 0.05)


@pytest.fixture
def count_outages(caplog):
    """A function that counts the times that the circuit breaker has opened."""
    return lambda: sum(message.startswith("the scorer is down") for message in caplog.messages)


class BlockingModel(ScriptedModel):
    """Blocks every call until `unblocked` is set."""

    def __init__(self):
        super().__init__(lambda *_: "ok")
        self.unblocked = asyncio.Event()
        self.active_calls = 0
        self.peak_calls = 0
        self.prompts = []

    async def sample(self, prompt, sampling):
        self.prompts.append(prompt)
        self.active_calls += 1
        self.peak_calls = max(self.peak_calls, self.active_calls)
        try:
            await self.unblocked.wait()
        finally:
            self.active_calls -= 1
        return await super().sample(prompt, sampling)


def sample_once(model, text="Question"):
    return model.sample((Turn("user", (text,)),), Sampling(1))


async def sample_and_cancel(model):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(sample_once(model), 0.001)


async def test_circuit_breaker_multiple_sessions_share_concurrency_limit(roles):
    models = roles(blocking_model := BlockingModel(), scorer_concurrency=3)
    with models.open_session() as first_session, models.open_session() as second_session:
        calls = asyncio.gather(
            *(
                sample_once(model)
                for model in (*first_session, *second_session, models.scorer)
                for _ in range(5)
            )
        )
        await wait_until(lambda: blocking_model.active_calls)
        assert (blocking_model.active_calls, models.get_breaker_states()["scorer"].active_searches) == (3, 2)
        blocking_model.unblocked.set()
        assert len(await calls) == 25 and blocking_model.peak_calls == 3
    assert models.get_breaker_states()["scorer"] == circuit_breaker.CircuitBreakerState()


async def test_session_no_free_slot_rejects_first_call(roles):
    models = roles(ScriptedModel(lambda *_: "ok"), scorer_searches=1)
    with ExitStack() as stack:
        _idle, rejected_scorer = [stack.enter_context(models.open_session())[0] for _ in range(2)]
        with models.open_session() as (scorer, surrogate):
            await sample_once(scorer)
            await sample_once(surrogate)
            for _ in range(2):
                with pytest.raises(ModelUnavailable, match="busy"):
                    await sample_once(rejected_scorer)
            await sample_once(models.scorer)
        with pytest.raises(ModelUnavailable, match="session is closed"):
            await sample_once(scorer)
        await sample_once(stack.enter_context(models.open_session())[0])


async def test_circuit_breaker_scorer_unreachable_opens_then_recovers(roles, serve, count_outages):
    async with run_chat_server() as first:
        models = roles(scorer=first.url)
        await sample_once(models.scorer)
    state = models.get_breaker_states()["scorer"]
    with pytest.raises(ModelUnavailable, match="cannot reach the scorer"):
        await sample_once(models.scorer)
    await wait_until(lambda: state.is_down)
    with models.open_session() as (scorer, _), pytest.raises(ModelUnavailable, match="is down"):
        await sample_once(scorer)
    second = await serve(port=first.port, names=["another"])
    await wait_until(lambda: not state.is_down)
    await sample_once(models.scorer)
    assert (count_outages(), get_post_bodies(second)[-1]["model"]) == (1, "another")


async def test_circuit_breaker_calls_cancelled_on_hung_scorer_opens(roles):
    models = roles(blocking_model := BlockingModel(), scorer_probe_ms=20)
    await sample_and_cancel(models.scorer)
    await wait_until(lambda: models.get_breaker_states()["scorer"].is_down)
    with pytest.raises(ModelUnavailable, match="probe timed out"):
        await sample_once(models.scorer, "Never sent")
    blocking_model.unblocked.set()
    await wait_until(lambda: not models.get_breaker_states()["scorer"].is_down)
    await sample_once(models.scorer)
    assert "Never sent" not in str(blocking_model.prompts)


async def test_circuit_breaker_short_deadlines_stays_closed(roles, count_outages):
    models = roles(blocking_model := BlockingModel(), scorer_probe_ms=600_000)
    for _ in range(30):
        await sample_and_cancel(models.scorer)
    pending_call = asyncio.ensure_future(sample_once(models.scorer))
    await wait_until(lambda: blocking_model.active_calls == 2)
    blocking_model.unblocked.set()
    await pending_call
    assert blocking_model.prompts.count(PROBE_GREETING) == 1 and count_outages() == 0


async def test_circuit_breaker_prompt_causes_server_error_stays_closed(roles, count_outages, serve):
    server = await serve()
    default_handler = server.handler

    async def fail_on_poison(request, recorded):
        return (
            build_error_response(500, "oops")
            if b"Poison" in recorded.body
            else await default_handler(request, recorded)
        )

    server.handler = fail_on_poison
    models = roles(scorer=server.url, scorer_probe_ms=600_000)
    for _ in range(10):
        with pytest.raises(ModelUnavailable, match="HTTP 500"):
            await sample_once(models.scorer, "Poison")
    await sample_once(models.scorer)
    assert count_outages() == 0


async def test_circuit_breaker_embedded_model_load_fails_opens(roles, serve, tmp_path):
    models = roles(target=(await serve()).url, embedded_model=str(tmp_path))
    await models.warm_up()
    with pytest.raises(ModelUnavailable, match="cannot load"):
        await sample_once(models.scorer)
    await wait_until(lambda: models.get_breaker_states()["scorer"].is_down)


async def test_circuit_breaker_call_succeeds_after_probe_timeout_accepts_next_call(roles, monkeypatch):
    # No second probe runs, so only the reply can change the state.
    monkeypatch.setattr(circuit_breaker, "INITIAL_PROBE_INTERVAL_SECONDS", 600)
    models = roles(blocking_model := BlockingModel(), scorer_probe_ms=20)
    long_call = asyncio.ensure_future(sample_once(models.scorer))
    await sample_and_cancel(models.scorer)
    await wait_until(lambda: models.get_breaker_states()["scorer"].is_down)
    blocking_model.unblocked.set()
    await long_call
    assert (await sample_once(models.scorer)).value[0].text == "ok"


@pytest.mark.parametrize("status", [400, 413, 429, 500])
async def test_circuit_breaker_oversized_prompt_rejected_stays_closed_with_all_options(
    roles, count_outages, serve, status
):
    server = await serve()
    default_handler = server.handler

    async def reject_oversized(request, recorded):
        return (
            build_error_response(status, "too long")
            if len(recorded.body) > 1000
            else await default_handler(request, recorded)
        )

    server.handler = reject_oversized
    models = roles(scorer=server.url, scorer_probe_ms=600_000)
    for _ in range(10):
        with pytest.raises(ModelError, match="context length"):
            await get_next_token_logprobs(models.scorer, (Turn("user", ("word " * 1000,)),))
    await wait_until(lambda: any(body["messages"][0]["content"] == "Hi" for body in get_post_bodies(server)))
    assert (await get_next_token_logprobs(models.scorer, PROBE_GREETING)).value
    assert count_outages() == 0
