"""Parse an example's JSON Schema, and validate its structured answers."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from treeshot.errors import BadInput
from treeshot.kb_builder.examples.columns import (
    decode_json_object,
    format_json_object,
    format_value,
    is_blank,
    parse_text,
)
from treeshot.text.schema_validation import SchemaTooComplex, find_violation

_MAX_CAUSE_CHARACTERS = 300


def parse_schema(value: Any, *, verbatim: bool = False) -> str:
    """Return the JSON Schema in `value`, an object or JSON text, as one line of JSON. Return "" if it is blank.

    A `response_format` is unwrapped. With `verbatim`, text is not reformatted. Raise BadInput if it is invalid.
    """
    if is_blank(value):
        return ""
    schema = decode_json_object(value)
    if schema is None:
        raise BadInput(f"the schema must be a JSON Schema object, not {format_value(value)}")
    if verbatim and isinstance(value, str):
        text = parse_text(value, "schema", verbatim=True)
    else:
        # As a schema, a wrapper would accept every answer, because its keys are not JSON Schema keywords.
        for wrapper_key in ("json_schema", "schema"):
            if isinstance(schema.get(wrapper_key), Mapping):
                schema = schema[wrapper_key]
        text = format_json_object(schema, "schema")
    _check_schema(text)
    return text


def validate_answers(answers: Iterable[str], schema: str) -> None:
    """Raise BadInput with the cause unless `schema` is empty or each of `answers` is a JSON object valid under it."""
    if not schema:
        return
    from jsonschema.exceptions import UnknownType
    from referencing.exceptions import Unresolvable

    _check_schema(schema)
    for answer in answers:
        if (instance := decode_json_object(answer)) is None:
            raise BadInput(
                f"the example has a schema, so its answer must be a JSON object, not {format_value(answer)}"
            )
        try:
            violation = find_violation(schema, instance)
        except SchemaTooComplex:  # stored unvalidated, and so never rendered as a reply under this schema
            return
        except Unresolvable as error:
            raise BadInput(
                f"the schema's $ref {format_value(error.ref)} is not defined in it; remote references are not fetched"
            ) from None
        except RecursionError:
            raise BadInput("the schema has a circular $ref, or the answer is nested too deeply") from None
        # A `$ref` can point to a value that `check_schema` did not check as a schema.
        except (ArithmeticError, AttributeError, TypeError, ValueError, UnknownType, re.error) as error:
            raise BadInput(f"the schema cannot be applied: {str(error)[:_MAX_CAUSE_CHARACTERS]}") from None
        if violation:
            cause = violation.message[:_MAX_CAUSE_CHARACTERS]
            raise BadInput(f"the answer violates the schema at {violation.json_path}: {cause}")


@lru_cache(maxsize=64)
def _check_schema(schema_text: str) -> None:
    # Imported here, because most collections have no schema and the import is slow.
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for

    try:
        schema = json.loads(schema_text)
        validator_class = validator_for({"$schema": str(schema.get("$schema"))}, Draft202012Validator)
        validator_class.check_schema(schema)
    except SchemaError as error:
        cause = error.message[:_MAX_CAUSE_CHARACTERS]
        raise BadInput(f"the schema is not a valid JSON Schema at {error.json_path}: {cause}") from None
    except (RecursionError, OverflowError, ValueError) as error:
        raise BadInput(f"the schema is not a valid JSON Schema: {error}") from None
