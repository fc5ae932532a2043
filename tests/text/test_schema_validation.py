import json
import urllib.request

import pytest

from treeshot.text.schema_validation import get_allowed_values, is_valid_answer

SCHEMA = json.dumps(
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$defs": {"Colour": {"enum": ["red", "blue"]}},
        "properties": {
            "colour": {"anyOf": [{"$ref": "#/$defs/Colour"}, {"type": "null"}]},
            "code": {"type": "string", "pattern": "^(a+)+$"},
        },
    }
)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"colour": "red", "code": "aa"}, True),
        ({"colour": "green"}, False),
        ({"code": "a" * 200 + "b"}, False),  # exponential for a backtracking engine
    ],
)
def test_is_valid_answer_applies_references_and_patterns(answer, expected):
    assert is_valid_answer(SCHEMA, json.dumps(answer)) is expected


def test_is_valid_answer_remote_reference_is_not_fetched(monkeypatch):
    requests = []
    monkeypatch.setattr(urllib.request, "urlopen", requests.append)
    assert not is_valid_answer('{"$ref": "https://schemas.invalid/answer.json"}', "{}")
    assert requests == []


def test_is_valid_answer_exponential_schema_returns_false():
    definitions = {
        str(depth): {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "allOf": [{"$ref": f"#/$defs/{depth + 1}"}] * 2,
        }
        for depth in range(40)
    }
    assert not is_valid_answer(json.dumps({"$defs": definitions | {"40": {}}, "$ref": "#/$defs/0"}), "{}")


@pytest.mark.parametrize("schema", ["[", '{"$ref": "#"}', '{"type": 5}', '{"patternProperties": {"a": {}}}'])
def test_is_valid_answer_unusable_schema_returns_false(schema):
    assert not is_valid_answer(schema, "{}")


def test_get_allowed_values_follows_local_references():
    assert get_allowed_values(SCHEMA, ("colour",)) == ["red", "blue", None]
    assert get_allowed_values(SCHEMA, ("code",)) is None
    assert get_allowed_values("", ("colour",)) is None
