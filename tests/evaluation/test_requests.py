"""`eval` must send the target the same body as the proxy does for the application's request."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web
from typer.testing import CliRunner

from tests.support import harness
from tests.support.fakes import ColourEncoder, make_example
from tests.support.swatches import CHOICES, LEARNABLE_EXAMPLES, QUERY_EXAMPLES, run_comparison
from treeshot.cli import app
from treeshot.errors import BadInput
from treeshot.evaluation import queries, results
from treeshot.evaluation.comparison import Comparison
from treeshot.evaluation.outcome import Journal
from treeshot.evaluation.queries import QuerySet
from treeshot.evaluation.requests import RequestBuilder, read_template
from treeshot.kb_builder.readers import ReadOptions, open_source
from treeshot.types import Problem

SYSTEM_MESSAGE = {"role": "system", "content": "You name colours."}
SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["scarlet", "navy"]}}, "required": ["colour"]}
FORMAT_FIELDS = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
}
TOOL_FIELDS = {
    "tools": [{"type": "function", "function": {"name": "report", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "report"}},
}
ANSWER = '{"colour": "scarlet"}'
TOOL_MESSAGE = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"id": "1", "type": "function", "function": {"name": "report", "arguments": ANSWER}}],
}


def make_json_example(id, colour, name):
    example = make_example(id, colour, json.dumps({"colour": name}))
    problem = replace(example.problem, system=SYSTEM_MESSAGE["content"], schema=json.dumps(SCHEMA))
    return replace(example, problem=problem)


STORED_EXAMPLES = [
    *(make_json_example(f"r{index}", (250 - 9 * index, 0, 0), "scarlet") for index in range(3)),
    *(make_json_example(f"b{index}", (0, 0, 250 - 9 * index), "navy") for index in range(3)),
]
QUERY = make_json_example("query", "red", "scarlet")


def make_application_request(fields, colour="red", text=harness.QUESTION):
    message = harness.make_user_message(colour, text)
    message["content"][0]["image_url"]["detail"] = "low"
    return harness.make_chat_request(SYSTEM_MESSAGE, message, **fields, top_p=0.5, max_completion_tokens=900)


async def assert_same_bodies(database_url, tmp_path, request, query_set, template=None):
    async def handle_completion(_, recorded):
        message = TOOL_MESSAGE if "tools" in recorded.json else {"content": f"```json\n{ANSWER}\n```"}
        return web.json_response({"choices": [{"message": message}]})

    harness.populate_collection(database_url, rows=STORED_EXAMPLES)
    async with (
        harness.run_upstream() as target,
        harness.run_proxy(
            database=database_url, target=target.url, target_model="m", **harness.RETRIEVAL_ONLY
        ) as proxy,
    ):
        target.handler = handle_completion
        comparison = Comparison(proxy.runtime, query_set, Journal(tmp_path / "journal.jsonl"), "", template)
        for name, shot_count in ("zero-shot", 0), ("top-k", 3):
            target.requests.clear()
            response = await proxy.post(request, shots=shot_count)
            [outcome] = await comparison.run(comparison.resolve_method(name), lambda *_: None)
            proxy_request, evaluation_request = target.requests
            assert evaluation_request.json == proxy_request.json
            assert outcome.shots == len(response.example_ids) == shot_count
            assert (outcome.score, outcome.field_scores) == (1, {"colour": 1})


@pytest.mark.parametrize("fields", [FORMAT_FIELDS, TOOL_FIELDS])
async def test_eval_template_sends_proxy_body(database_url, tmp_path, fields):
    template = make_application_request(fields | {"stream": True}, "blue", "{{question}}")
    request = make_application_request(fields)
    await assert_same_bodies(database_url, tmp_path, request, QuerySet([QUERY]), template)


@pytest.mark.parametrize(
    ("fields", "reply"),
    [(FORMAT_FIELDS, {"role": "assistant", "content": ANSWER}), (TOOL_FIELDS, TOOL_MESSAGE)],
)
async def test_eval_logged_request_sends_proxy_body(database_url, tmp_path, fields, reply):
    request = make_application_request(fields)
    path = tmp_path / "log.jsonl"
    path.write_text(json.dumps({"request": request, "response": {"choices": [{"message": reply}]}}))
    query_set = queries.read_queries(open_source(path, ReadOptions()))
    await assert_same_bodies(database_url, tmp_path, request, query_set)


async def test_eval_stored_system_prompt_and_schema_sends_proxy_body(database_url, tmp_path):
    request = harness.make_chat_request(
        SYSTEM_MESSAGE, harness.make_user_message(), **FORMAT_FIELDS, max_tokens=512, temperature=0
    )
    await assert_same_bodies(database_url, tmp_path, request, QuerySet([QUERY]))


async def test_eval_template_with_reordered_choices_grades_by_its_labels(start_runtime, tmp_path):
    runtime, _ = start_runtime(LEARNABLE_EXAMPLES, lambda *_: "2")
    text = f"How does it feel?\nOptions:\n1. {CHOICES[1]}\n2. {CHOICES[0]}"
    template = {"messages": [{"role": "user", "content": text}]}
    comparison = Comparison(runtime, QuerySet(QUERY_EXAMPLES[:2]), Journal(tmp_path / "j"), "", template)
    outcomes = await comparison.run(comparison.resolve_method("zero-shot"), lambda *_: None)
    assert [outcome.score for outcome in outcomes] == [1, 0]


async def test_eval_json_answers_reports_field_accuracy_and_votes_by_field(start_runtime, tmp_path):
    def make_receipt(index):
        example = LEARNABLE_EXAMPLES[index]
        answer = json.dumps({"shop": {"name": example.answer}, "serial": f"n{index}"})
        return replace(example, problem=replace(example.problem, choices=()), answers=(answer,))

    runtime, _ = start_runtime(
        [make_receipt(index) for index in range(30)], lambda *_: '{"serial": "N30", "shop": {"name": "Warm"}}'
    )
    query_set = QuerySet([make_receipt(index) for index in range(30, 34)])
    summary = results.summarise_outcomes(
        await run_comparison(runtime, query_set, tmp_path, ["zero-shot", "vote"])
    )
    assert [(method["accuracy"], method["field_accuracy"]) for method in summary["methods"].values()] == [
        (0.25, {"shop.name": 0.5, "serial": 0.25}),
        (0, {"shop.name": 1, "serial": 0}),
    ]
    assert "| shop.name | 50.0 | 100.0 |" in " ".join(results.format_table(summary).split())


def test_build_request_template_without_messages_overrides_only_its_fields():
    original = make_application_request({"temperature": 1, "model": "logged"})
    request = RequestBuilder({"temperature": 0}, "Be brief.", "m").build_request(QUERY.problem, original)
    expected = make_application_request({"temperature": 0}, text=f"{harness.QUESTION}\nBe brief.")
    assert request.body == expected
    assert original == make_application_request({"temperature": 1, "model": "logged"})


def test_build_request_template_ending_in_exchange_appends_question():
    messages = [SYSTEM_MESSAGE, harness.make_user_message("blue"), {"role": "assistant", "content": "navy"}]
    request = RequestBuilder({"messages": messages}).build_request(QUERY.problem)
    assert request.body == {"messages": [*messages, harness.make_user_message()]}


def test_validate_problems_different_questions_without_placeholder_raises():
    builder = RequestBuilder(harness.make_chat_request())
    with pytest.raises(BadInput, match="2 different questions"):
        builder.validate_problems([Problem("What colour?"), Problem("What shape?")])


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"input": "Hi"}', '{"messages": ["Hi"]}', '{"messages": [{"content": 1}]}']
)
def test_read_template_invalid_file_raises(tmp_path, text):
    (tmp_path / "request.json").write_text(text)
    with pytest.raises(BadInput, match="--request"):
        read_template(tmp_path / "request.json")


@pytest.mark.parametrize("command", ["eval --methods zero-shot", "tune --methods top-k --shot-counts 1"])
async def test_command_request_flag_sends_template(database_url, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "treeshot.encoder.TransformerEncoder.encode", lambda _, problems: ColourEncoder().encode(problems)
    )
    monkeypatch.setattr("treeshot.evaluation.results._plot_results", lambda *_: None)
    monkeypatch.setenv("TREESHOT_DATABASE", database_url)
    harness.populate_collection(database_url, rows=STORED_EXAMPLES)
    (tmp_path / "request.json").write_text(json.dumps(make_application_request(TOOL_FIELDS)))
    async with harness.run_upstream() as target:
        monkeypatch.setenv("TREESHOT_SCORER", target.url)
        await asyncio.to_thread(CliRunner().invoke, app, "kb embed", catch_exceptions=False)
        arguments = f"{command} --limit 1 --request request.json --target {target.url}"
        result = await asyncio.to_thread(CliRunner().invoke, app, arguments, catch_exceptions=False)
    assert "field accuracy %" in result.stdout
    bodies = [request.json for request in target.requests if request.body]
    assert bodies and all(body["tools"] == TOOL_FIELDS["tools"] for body in bodies)
