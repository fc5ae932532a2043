"""Read and apply a client's JSON Schema, with bounded work and without network access."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from treeshot.text.json_answers import FieldPath

MAX_SCHEMA_CHARACTERS = 200_000
_MAX_STEPS = 20_000
_PATTERN_STEPS = 500
"""The cost of compiling a pattern, in keyword evaluations."""
_MAX_REFERENCE_DEPTH = 4
_UNBOUNDED_KEYWORDS = frozenset({"patternProperties", "unevaluatedProperties", "unevaluatedItems"})
"""jsonschema evaluates these with backtracking patterns, or with recursion that the step count misses."""


class SchemaTooComplex(Exception):
    """A schema cannot be applied with bounded work."""


@lru_cache(maxsize=256)  # a search and the budget render the same shot many times
def is_valid_answer(schema: str, answer: str) -> bool:
    """Return whether the JSON text `answer` is known to satisfy `schema`. An empty `schema` accepts it.

    Return False if `schema` is malformed, has a remote `$ref`, or exceeds the size or step limit.
    """
    try:
        return not schema or find_violation(schema, json.loads(answer)) is None
    except Exception:  # noqa: BLE001 - jsonschema raises arbitrary errors for a malformed schema
        return False


def find_violation(schema: str, instance: Any) -> Any:
    """Return jsonschema's most relevant error for `instance`, or None if it is valid.

    Raise SchemaTooComplex past the size or step limit, and jsonschema's own errors for a malformed `schema`.
    """
    from jsonschema import Draft202012Validator, ValidationError, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry

    if (root := _parse_schema(schema)) is None or _has_unbounded_keyword(root):
        raise SchemaTooComplex
    step_count = 0
    patterns: dict[str, SchemaValidator] = {}

    def count_steps(count: int) -> None:
        nonlocal step_count
        step_count += count
        if step_count > _MAX_STEPS:
            raise SchemaTooComplex

    def check_pattern(_validator: Any, pattern: str, instance: Any, _schema: Any) -> Iterator[Any]:
        if pattern not in patterns:  # Rust's engine matches in linear time, unlike `re`
            count_steps(_PATTERN_STEPS)
            try:
                patterns[pattern] = SchemaValidator(core_schema.str_schema(pattern=pattern))
            except SchemaError:  # it has look-around or a backreference
                raise SchemaTooComplex from None
        if isinstance(instance, str) and not patterns[pattern].isinstance_python(instance):
            yield ValidationError("the string does not match the pattern")

    def limit_keyword(check: Callable[..., Any]) -> Callable[..., Any]:
        def check_with_limit(validator: Any, value: Any, instance: Any, subschema: Any) -> Any:
            count_steps(1 + (len(value) if isinstance(value, list | dict) else 0))
            return check(validator, value, instance, subschema)

        return check_with_limit

    keywords = {**Draft202012Validator.VALIDATORS, "pattern": check_pattern}
    validator_class = validators.extend(  # type: ignore[no-untyped-call]
        Draft202012Validator, {name: limit_keyword(check) for name, check in keywords.items()}
    )
    # An explicit registry disables the retrieval of remote references.
    return best_match(validator_class(root, registry=Registry()).iter_errors(instance))


def list_properties(schema: str) -> list[str]:
    """Return the names of the top-level properties of `schema`, in order."""
    root = _parse_schema(schema) or {}
    return list(_get_properties(root, root))


def get_allowed_values(schema: str, path: FieldPath) -> list[Any] | None:
    """Return the values that `schema` enumerates for the field at `path`, or None if it does not."""
    node = root = _parse_schema(schema) or {}
    for name in path:
        node = _get_properties(root, node).get(name, {})
    node = _resolve_reference(root, node)
    alternatives = node.get("anyOf") or node.get("oneOf")
    allowed_values = []
    nodes = [
        _resolve_reference(root, item)
        for item in (alternatives if isinstance(alternatives, list) else [node])
    ]
    # Each referenced node counts once, so that the values are no larger than the schema.
    for alternative in {id(item): item for item in nodes}.values():
        if (values := _list_values(alternative)) is None:
            return None
        allowed_values += values
        if len(allowed_values) > _MAX_STEPS:
            return None
    return allowed_values


def _list_values(node: dict[str, Any]) -> list[Any] | None:
    if isinstance(values := node.get("enum"), list):
        return values
    if "const" in node:
        return [node["const"]]
    values_by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return values_by_type.get(str(node.get("type")))


def _get_properties(root: dict[str, Any], node: Any) -> dict[str, Any]:
    properties = _resolve_reference(root, node).get("properties")
    return properties if isinstance(properties, dict) else {}


def _resolve_reference(root: dict[str, Any], node: Any) -> dict[str, Any]:
    """Follow local `$ref`s from `node`. Return an empty schema for any other reference."""
    for _ in range(_MAX_REFERENCE_DEPTH):
        if not isinstance(node, dict):
            break
        if "$ref" not in node:
            return node
        document, *names = str(node["$ref"]).split("/", _MAX_REFERENCE_DEPTH)
        node = root if document == "#" else None
        for name in names:
            node = node.get(name) if isinstance(node, dict) else None
    return {}


def _has_unbounded_keyword(node: Any) -> bool:
    if isinstance(node, dict):
        return not _UNBOUNDED_KEYWORDS.isdisjoint(node) or any(map(_has_unbounded_keyword, node.values()))
    return isinstance(node, list) and any(map(_has_unbounded_keyword, node))


@lru_cache(maxsize=32)
def _parse_schema(schema: str) -> dict[str, Any] | None:
    """Remove `$schema`, which would make jsonschema switch to a validator class without the step limit."""
    if len(schema) > MAX_SCHEMA_CHARACTERS:
        return None
    try:
        root = json.loads(
            schema, object_hook=lambda node: {key: value for key, value in node.items() if key != "$schema"}
        )
    except ValueError, RecursionError:
        return None
    return root if isinstance(root, dict) else None
