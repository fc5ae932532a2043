import json

import pytest

from treeshot.errors import BadInput
from treeshot.prompts.output_format import MAX_SCHEMA_CHARACTERS, extract_output_format
from treeshot.types import OutputFormat

SCHEMA = {"type": "object", "properties": {"é": {}, "a": {}}}
SCHEMA_TEXT = json.dumps(SCHEMA, ensure_ascii=False)
JSON_FORMAT = OutputFormat(SCHEMA_TEXT)
TOOL_FORMAT = OutputFormat(SCHEMA_TEXT, "record")
DEFINITION = {"name": "record", "parameters": SCHEMA}
CHAT_TOOL = {"type": "function", "function": DEFINITION}
OTHER_TOOL = {"type": "function", "function": {"name": "search", "parameters": {}}}
ANTHROPIC_TOOL = {"name": "record", "input_schema": SCHEMA}
NAMED_CHOICE = {"type": "function", "function": {"name": "record"}}
ALLOWED_CHOICE = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED_CHOICE]}}
JSON_OBJECT = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("request_fields", "expected"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, JSON_FORMAT),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, JSON_FORMAT),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, JSON_FORMAT),
        ({"output_format": {"type": "json_schema", "schema": SCHEMA}}, JSON_FORMAT),
        ({"structured_outputs": {"json": SCHEMA}}, JSON_FORMAT),
        ({"guided_json": json.dumps(SCHEMA, indent=2)}, JSON_FORMAT),
        ({"json_schema": SCHEMA_TEXT}, JSON_FORMAT),
        (JSON_OBJECT, OutputFormat()),
        ({"tools": [CHAT_TOOL]}, TOOL_FORMAT),
        ({"functions": [DEFINITION]}, TOOL_FORMAT),
        ({"tools": [OTHER_TOOL, CHAT_TOOL], "tool_choice": NAMED_CHOICE}, TOOL_FORMAT),
        ({"tools": [OTHER_TOOL, CHAT_TOOL], "tool_choice": ALLOWED_CHOICE}, TOOL_FORMAT),
        ({"tools": [{}, ANTHROPIC_TOOL], "tool_choice": {"type": "tool", "name": "record"}}, TOOL_FORMAT),
        ({"tools": [CHAT_TOOL], "tool_choice": "required", **JSON_OBJECT}, TOOL_FORMAT),
        ({"tools": [CHAT_TOOL], **JSON_OBJECT}, OutputFormat()),
        ({"tools": [CHAT_TOOL], "tool_choice": "none"}, None),
        ({"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "none"}}, None),
        ({"tools": [OTHER_TOOL, CHAT_TOOL], "tool_choice": "required"}, None),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, None),
        ({"response_format": {"type": "text"}, "text": "x", "tools": 1}, None),
    ],
)
def test_extract_output_format_each_api_returns_schema_and_tool(request_fields, expected):
    assert extract_output_format(request_fields) == expected


@pytest.mark.parametrize(
    "schema", ["{", {"title": "x" * MAX_SCHEMA_CHARACTERS}], ids=["invalid", "oversized"]
)
def test_extract_output_format_bad_schema_raises(schema):
    with pytest.raises(BadInput, match="output schema"):
        extract_output_format({"guided_json": schema})
