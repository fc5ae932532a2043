"""Structured answers: JSON objects that are stored and passed around as text."""

import json
import re
from collections.abc import Mapping
from typing import Any

FieldPath = tuple[str, ...]

MAX_DEPTH = 64
"""An object that is nested more deeply is treated as plain text."""
_MAX_DECODE_ATTEMPTS = 100
_OBJECT_START = re.compile(r'\{\s*"')


def parse_json_answer(text: str) -> dict[str, Any] | None:
    """Return the JSON object that `text` consists of, or None if it is anything else."""
    if not text.lstrip().startswith("{"):
        return None
    try:
        answer: dict[str, Any] = json.loads(text)
    except ValueError, RecursionError:
        return None
    return answer if _is_within_max_depth(answer) else None


def find_json_answer(reply: str) -> dict[str, Any] | None:
    """Return the last top-level JSON object in `reply`, which may also contain prose or a code fence."""
    answer = parse_json_answer(reply)
    if answer is not None:
        return answer
    decoder = json.JSONDecoder()
    offset = 0
    for _ in range(_MAX_DECODE_ATTEMPTS):
        if not (start := _OBJECT_START.search(reply, offset)):
            break
        try:
            answer, offset = decoder.raw_decode(reply, start.start())
        except json.JSONDecodeError as error:
            offset = max(error.pos, start.end())  # skips the nested objects of a truncated one
        except ValueError, RecursionError:
            return None
    return answer if _is_within_max_depth(answer) else None


def _is_within_max_depth(value: object) -> bool:
    values = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in values if isinstance(item, dict | list)]
        if not containers:
            return True
        values = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    return False


def format_json_answer(answer: Mapping[str, Any]) -> str:
    """Return `answer` as one line of JSON, with its key order and non-ASCII characters preserved."""
    return json.dumps(answer, ensure_ascii=False)


def flatten_fields(answer: Mapping[str, Any], prefix: FieldPath = ()) -> dict[FieldPath, Any]:
    """Return the leaf values of `answer` by path. An array or an empty object is one leaf."""
    fields: dict[FieldPath, Any] = {}
    for name, value in answer.items():
        if isinstance(value, Mapping) and value:
            fields |= flatten_fields(value, (*prefix, name))
        else:
            fields[(*prefix, name)] = value
    return fields
