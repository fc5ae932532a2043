"""Structured answers and their schemas, in plain rows, chat rows and logs."""

import csv
import datetime
import json
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import harness
from tests.support.fakes import make_image
from treeshot.errors import BadInput
from treeshot.kb_builder.examples import rows
from treeshot.kb_builder.readers import read_examples

ANSWER = {"vendor": "Café | Bar", "total": 9.2, "answer": {"paid": True}}
ANSWER_TEXT = json.dumps(ANSWER, ensure_ascii=False)
SCHEMA = {"type": "object", "properties": {"vendor": {"type": "string"}, "total": {"type": "number"}}}
URL = harness.make_data_url(make_image("red"))
MESSAGES = [
    {"role": "system", "content": "Be exact."},
    {
        "role": "user",
        "content": [
            {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
            {"type": "text", "text": "Extract."},
        ],
    },
]
FORMAT_FIELDS = {"response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}}}
TOOL_FIELDS = {
    "tools": [
        {"type": "function", "function": {"name": "zoom", "parameters": {"required": ["x"]}}},
        {"type": "function", "function": {"name": "save", "parameters": SCHEMA}},
    ],
    "tool_choice": {"type": "function", "function": {"name": "save"}},
}
TOOL_CALL = {"id": "c", "type": "function", "function": {"name": "save", "arguments": json.dumps(ANSWER)}}
CONTENT_REPLY = {"role": "assistant", "content": ANSWER_TEXT}
TOOL_REPLY = {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]}
RESPONSES_REQUEST = {
    "instructions": "Be exact.",
    "input": [
        {
            "role": "user",
            "content": [
                {"type": "input_image", "image_url": URL, "detail": "low"},
                {"type": "input_text", "text": "Extract."},
            ],
        }
    ],
}


def parse_row(row):
    return rows.parse_record(row, rows.SourceConventions())


def parse_plain_row(**fields):
    return parse_row({"image": URL, "question": "Extract."} | fields).example


def make_chat_log(message, finish_reason="stop", **fields):
    response = {"choices": [{"message": message, "finish_reason": finish_reason}]}
    return {"request": {"messages": MESSAGES, **fields}, "response": response}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
def test_read_examples_object_answer_in_each_format_is_json_text(image_directory, suffix):
    row = {"image": "red.png", "question": "Extract.", "answer": ANSWER, "system": "Be exact."}
    row["schema"] = json.dumps(SCHEMA, indent=1)
    path = image_directory / f"rows.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([row, (row | {"answer": ANSWER_TEXT}).values()])
    else:
        path.write_text(json.dumps([row] if suffix == "json" else row))
    [example] = read_examples(path)
    assert (example.answers, example.metadata) == ((ANSWER_TEXT,), {})
    assert (example.problem.system, example.problem.schema) == ("Be exact.", json.dumps(SCHEMA))


def test_parse_record_typed_values_and_several_objects_become_json():
    answer = {"date": datetime.date(2026, 1, 2), "total": Decimal("9.20"), "tax": float("nan")}
    assert parse_plain_row(answer=answer).answer == '{"date": "2026-01-02", "total": 9.2, "tax": null}'
    assert parse_plain_row(answers=[ANSWER, {}], schema=SCHEMA).answers == (ANSWER_TEXT, "{}")
    assert parse_plain_row(answers=ANSWER_TEXT).answers == (ANSWER_TEXT,)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"answer": {"total": "9"}, "schema": SCHEMA}, r"at \$.total: '9' is not of type 'number'"),
        ({"answer": {"total": "9"}, "schema": FORMAT_FIELDS["response_format"]}, "violates the schema"),
        ({"answer": "nine", "schema": SCHEMA}, "must be a JSON object"),
        ({"answer": {}, "schema": {"type": "thing"}}, "not a valid JSON Schema"),
        ({"answer": {}, "schema": "CREATE TABLE"}, "must be a JSON Schema object"),
        ({"answer": {}, "schema": {"$ref": "#"}}, "circular"),
        ({"answer": {}, "schema": {"$ref": "#/$defs/missing"}}, "is not defined"),
        ({"answer": [{"item": 1}, {"item": 2}]}, "list of objects"),
    ],
)
def test_parse_record_invalid_answer_or_schema_reports_cause(fields, cause):
    with pytest.raises(BadInput, match=cause):
        parse_plain_row(**fields)


def test_parse_record_external_reference_is_not_read(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with pytest.raises(BadInput, match="not fetched"):
        parse_plain_row(answer={}, schema={"$ref": (tmp_path / "schema.json").as_uri()})


@pytest.mark.parametrize(
    ("row", "request_fields"),
    [
        ({"messages": [*MESSAGES, CONTENT_REPLY], **FORMAT_FIELDS}, FORMAT_FIELDS),
        (
            {"messages": [*MESSAGES, TOOL_REPLY, {"role": "tool", "content": "OK"}], **TOOL_FIELDS},
            TOOL_FIELDS,
        ),
        (make_chat_log(CONTENT_REPLY, seed=1, **FORMAT_FIELDS), FORMAT_FIELDS | {"seed": 1}),
        (
            {
                name: json.dumps({"body": body})
                for name, body in make_chat_log(TOOL_REPLY, **TOOL_FIELDS).items()
            },
            TOOL_FIELDS,
        ),
        (
            {
                "request": RESPONSES_REQUEST
                | {"text": {"format": {"type": "json_schema", "name": "r", "schema": SCHEMA}}},
                "response": {
                    "status": "completed",
                    "error": None,
                    "output": [
                        {"type": "reasoning"},
                        {"type": "message", "content": [{"type": "output_text", "text": ANSWER_TEXT}]},
                    ],
                },
            },
            FORMAT_FIELDS,
        ),
        (
            {
                "request": RESPONSES_REQUEST
                | {
                    "tools": [{"type": "function", **tool["function"]} for tool in TOOL_FIELDS["tools"]],
                    "tool_choice": {"type": "function", "name": "save"},
                },
                "response": {"output": [{"type": "function_call", "call_id": "c", **TOOL_CALL["function"]}]},
            },
            TOOL_FIELDS,
        ),
    ],
)
def test_parse_record_chat_or_log_row_keeps_answer_task_and_request(row, request_fields):
    record = parse_row(row)
    assert record.example == parse_plain_row(answer=ANSWER, system="Be exact.", schema=SCHEMA)
    assert record.example.metadata == {name: row[name] for name in request_fields if name in row}
    assert rows.build_original_request(record) == {"messages": MESSAGES, **request_fields}


def test_parse_record_tool_history_becomes_hint_and_stays_in_request():
    zoom_call = {"id": "z", "type": "function", "function": {"name": "zoom", "arguments": '{"x": 1}'}}
    history = [
        *MESSAGES,
        {"role": "assistant", "content": None, "tool_calls": [zoom_call]},
        {"role": "tool", "content": "Zoomed.", "tool_call_id": "z"},
    ]
    record = parse_row({"messages": [*history, TOOL_REPLY], **TOOL_FIELDS})
    problem = record.example.problem
    assert (problem.question, problem.hint) == ("Extract.", 'Assistant: zoom({"x": 1})\nTool: Zoomed.')
    assert rows.build_original_request(record)["messages"] == history


def test_build_original_request_with_separate_fields_inserts_them():
    conversation = [{"from": "human", "value": "<image>\nExtract."}, {"from": "gpt", "value": ANSWER_TEXT}]
    record = parse_row({"conversations": conversation, "image": URL, "system": "Be exact.", "schema": SCHEMA})
    request = rows.build_original_request(record)
    content = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "Extract."}]
    assert request["messages"] == [MESSAGES[0], {"role": "user", "content": content}]
    assert request["response_format"]["json_schema"]["schema"] == SCHEMA
    assert rows.build_original_request(parse_row({"image": URL, "question": "Q?", "answer": "a"})) is None


def test_import_log_with_unusable_responses_counts_each_as_failed_with_cause(kb, image_directory):
    request = {"messages": MESSAGES}
    rows_by_cause = {
        "Rate limit": {"request": request, "response": {"error": {"message": "Rate limit"}}},
        "timed out": {"request": request, "response": None, "error": "timed out"},
        "complete chat completion": {"request": request, "response": [{"choices": []}]},
        "'length'": make_chat_log(CONTENT_REPLY, "length"),
        "refusal": make_chat_log({"content": None, "refusal": "No."}),
        "neither text": make_chat_log({"content": ""}),
        "2 tool calls": make_chat_log({"tool_calls": [TOOL_CALL, TOOL_CALL]}),
        "not among": make_chat_log(TOOL_REPLY, tools=TOOL_FIELDS["tools"][:1]),
        "requires a JSON object": make_chat_log({"content": "{oops"}, **FORMAT_FIELDS),
        "violates": make_chat_log({"content": '```json\n{"total": "9"}\n```'}, **FORMAT_FIELDS),
        "'incomplete'": {"request": RESPONSES_REQUEST, "response": {"status": "incomplete", "output": []}},
        "previous_response_id": {
            "request": RESPONSES_REQUEST | {"previous_response_id": "r"},
            "response": {},
        },
    }
    path = image_directory / "log.jsonl"
    path.write_text("\n".join(map(json.dumps, [*rows_by_cause.values(), make_chat_log(CONTENT_REPLY)])))
    result = kb("import", path, "--no-embed")
    assert result.counts == {"added": 1, "failed": len(rows_by_cause)}
    for cause, error in zip(rows_by_cause, result.json["faults"], strict=True):
        assert cause in error["cause"]


def test_parse_row_backtracking_pattern_is_matched_in_linear_time():
    schema = {"properties": {"code": {"pattern": "^(a+)+$"}}}
    with pytest.raises(BadInput, match="does not match the pattern"):
        parse_plain_row(answer={"code": "a" * 200 + "b"}, schema=schema)
