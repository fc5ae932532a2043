import pytest
from aiohttp import web

from tests.support import harness
from tests.support.fakes import ColourEncoder, ScriptedModel
from tests.support.swatches import QUERY_EXAMPLES
from treeshot.evaluation.comparison import Comparison
from treeshot.evaluation.outcome import Journal
from treeshot.evaluation.queries import QuerySet
from treeshot.models.contract import ModelUnavailable
from treeshot.models.roles import Models
from treeshot.runtime import Runtime
from treeshot.settings import Settings

THINKING_TOKENS = 3000
THOUGHT = "Perhaps the answer is fresh."


def create_error_response(parameter):
    error = {"message": f"Unsupported parameter: '{parameter}'", "param": parameter}
    return web.json_response({"error": error}, status=400)


def create_reasoning_handler(style):
    """Thinking counts against the token limit. The `openai` style also rejects what OpenAI's models do."""

    async def handle_completion(request, recorded):
        if request.method == "GET":
            return await harness.handle_default(request, recorded)
        body = recorded.json
        if style == "openai" and "max_tokens" in body:
            return create_error_response("max_tokens")
        if style == "openai" and body.get("temperature", 1) != 1:
            return create_error_response("temperature")
        is_complete = body.get("max_tokens", body.get("max_completion_tokens", 10**6)) > THINKING_TOKENS
        answer = "warm" if is_complete else ""
        message = {
            "openai": {"content": answer},
            "reasoning_content": {"content": answer or None, "reasoning_content": THOUGHT},
            "think": {"content": f"<think>{THOUGHT}" + (answer and f"</think>\n{answer}")},
        }[style]
        choice = {"message": message, "finish_reason": "stop" if is_complete else "length"}
        return web.json_response(harness.COMPLETION | {"choices": [choice]})

    return handle_completion


@pytest.fixture
def run_zero_shot(database_url, tmp_path, monkeypatch):
    async def run_queries(handler, template=None, concurrency=1, **values):
        async with harness.run_upstream() as target:
            target.handler = handler
            monkeypatch.setenv("OPENAI_BASE_URL", f"{target.url}/v1")
            settings = Settings(database=database_url, **{"target": target.url} | values)
            models = Models(settings, scorer=ScriptedModel(None))
            async with Runtime(settings, encoder=ColourEncoder(), models=models) as runtime:
                query_set = QuerySet(QUERY_EXAMPLES[::2])
                comparison = Comparison(runtime, query_set, Journal(tmp_path / "j"), "", template)
                method = comparison.resolve_method("zero-shot")
                outcomes = await comparison.run(method, lambda *_: None, concurrency=concurrency)
        return outcomes, [request.json for request in target.requests if request.body]

    return run_queries


@pytest.mark.parametrize(
    ("style", "extra_call_count"), [("openai", 6), ("reasoning_content", 1), ("think", 1)]
)
async def test_eval_reasoning_model_scores_final_answers(run_zero_shot, style, extra_call_count):
    outcomes, bodies = await run_zero_shot(create_reasoning_handler(style))
    assert [(outcome.reply, outcome.score, outcome.fallbacks) for outcome in outcomes] == [
        ("warm", 1, ())
    ] * 5
    # One truncated call; for `openai`, also one rejected call and four probes.
    assert len(bodies) == 5 + extra_call_count
    assert bodies[-1]["model"] == "m"


async def test_eval_reasoning_model_through_litellm_scores_final_answers(run_zero_shot):
    handler = create_reasoning_handler("openai")
    outcomes, _ = await run_zero_shot(handler, target="openai/o4-mini", target_api_key="test-key")
    assert [outcome.score for outcome in outcomes] == [1] * 5


async def test_eval_reasoning_model_with_concurrency_scores_final_answers(run_zero_shot):
    outcomes, _ = await run_zero_shot(create_reasoning_handler("openai"), concurrency=5)
    assert [outcome.score for outcome in outcomes] == [1] * 5


@pytest.mark.parametrize(
    ("template", "expected_fallback"),
    [
        ({"temperature": 0}, "target: the target answered HTTP 400, for the parameter temperature"),
        ({"max_completion_tokens": 100}, "target: reply cut at the request's token limit"),
    ],
)
async def test_eval_template_unsuited_to_model_reports_cause(run_zero_shot, template, expected_fallback):
    outcomes, bodies = await run_zero_shot(create_reasoning_handler("openai"), template)
    assert {(outcome.score, outcome.fallbacks) for outcome in outcomes} == {(0, (expected_fallback,))}
    assert len(bodies) == 5


async def test_eval_rejected_prompt_keeps_default_fields(run_zero_shot):
    async def reject_images(request, recorded):
        if b"image_url" in recorded.body:
            return create_error_response("messages")
        return await harness.handle_default(request, recorded)

    _, bodies = await run_zero_shot(reject_images)
    assert [(body["max_tokens"], body["temperature"]) for body in bodies] == [(512, 0)] * 6


async def test_eval_target_outage_raises(run_zero_shot):
    async def respond_unavailable(*_):
        return web.Response(status=503)

    with pytest.raises(ModelUnavailable, match="503"):
        await run_zero_shot(respond_unavailable, target_model="m")
