"""Convert between stored answers and the JSON replies that a request asks for."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from treeshot.prompts.question_parser import ParsedQuestion
from treeshot.text.answer_matching import normalise_answer
from treeshot.text.json_answers import FieldPath, flatten_fields, format_json_answer, parse_json_answer
from treeshot.text.schema_validation import get_allowed_values, is_valid_answer, list_properties
from treeshot.types import Hit

_ANY_OBJECT_SCHEMA = '{"type": "object"}'
_MAX_LABEL_SCHEMA_PROPERTIES = 8


def get_reply_schema(parsed_question: ParsedQuestion) -> str | None:
    """Return the value of `Sampling.json_schema` that constrains the scorer like the target."""
    output = parsed_question.output
    return (output.schema or _ANY_OBJECT_SCHEMA) if output else None


def format_json_reply(answer: str, schema: str) -> str | None:
    """Return `answer` as JSON that satisfies `schema`, or None if that is not possible.

    A plain label becomes the value of the schema's only enumerated field.
    """
    fields = parse_json_answer(answer)
    if fields is None:
        name = _find_label_field(schema)
        allowed_values = get_allowed_values(schema, (name,)) if name is not None else None
        values = [
            value
            for value in allowed_values or ()
            if normalise_answer(str(value)) == normalise_answer(answer)
        ]
        if name is None or not values:
            return None
        fields = {name: answer if answer in values else values[0]}
    # Constrained decoding emits the properties in the schema's order.
    reply = format_json_answer(
        {name: fields[name] for name in list_properties(schema) if name in fields} | fields
    )
    return reply if is_valid_answer(schema, reply) else None


def extract_label(reply: str, parsed_question: ParsedQuestion) -> str | None:
    """Return the value of the schema's only enumerated field in `reply`, or None."""
    name = _find_label_field(parsed_question.output.schema) if parsed_question.output else None
    fields = parse_json_answer(reply) or {}
    return str(fields[name]) if name is not None and name in fields else None


def merge_visible_fields(hits: Iterable[Hit]) -> dict[str, Any]:
    """Return the visible fields of `hits` as one object. In a conflict, the earlier hit wins."""
    merged_fields: dict[str, Any] = {}
    for hit in hits:
        _copy_fields(parse_json_answer(hit.example.answer) or {}, hit.visible_fields, merged_fields)
    return merged_fields


def _copy_fields(
    answer: Mapping[str, Any], paths: Collection[FieldPath] | None, destination: dict[str, Any]
) -> None:
    for path, value in flatten_fields(answer).items():
        if paths is None or path in paths:
            parent: Any = destination
            for name in path[:-1]:
                parent = parent.setdefault(name, {}) if isinstance(parent, dict) else None
            if isinstance(parent, dict):
                parent.setdefault(path[-1], value)


def _find_label_field(schema: str) -> str | None:
    names = list_properties(schema)
    if len(names) > _MAX_LABEL_SCHEMA_PROPERTIES:
        return None
    enumerated_names = [name for name in names if get_allowed_values(schema, (name,))]
    return enumerated_names[0] if len(enumerated_names) == 1 else None
