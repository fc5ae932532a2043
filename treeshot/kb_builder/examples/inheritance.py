"""Complete an incoming record with the stored reasoning, metadata, system prompt and schema that it omits."""

import json
from dataclasses import replace
from decimal import Decimal

from treeshot.kb_builder.examples.answer_schemas import validate_answers
from treeshot.store.examples import ExampleRecord
from treeshot.store.origins import StoredFields


def inherit_omitted_fields(record: ExampleRecord, stored_fields: StoredFields) -> ExampleRecord:
    """Keep the stored task, metadata and human reasoning where `record` has none.

    Raise BadInput if the answers of `record` violate the schema that it inherits.
    """
    problem = record.example.problem
    if not problem.schema:
        validate_answers(record.example.answers, stored_fields.schema)
    problem = replace(
        problem, system=problem.system or stored_fields.system, schema=problem.schema or stored_fields.schema
    )
    record = replace(record, example=replace(record.example, problem=problem))
    if not record.example.metadata:
        record = _inherit_metadata(record, stored_fields)
    if record.example.reasoning or record.stale_reasoning or stored_fields.reasoning_model is not None:
        return record
    is_stale = stored_fields.reasoning_stale or record.example.answer != stored_fields.answer
    return attach_human_reasoning(record, stored_fields.reasoning, is_stale=is_stale)


def restore_metadata_precision(record: ExampleRecord, stored_fields: StoredFields) -> ExampleRecord:
    """Keep the stored metadata if that of `record` differs only by the rounding of numbers to floats."""
    rounded_json = json.dumps(json.loads(stored_fields.metadata_json), sort_keys=True)
    is_same = rounded_json == json.dumps(record.example.metadata, sort_keys=True, default=str)
    return _inherit_metadata(record, stored_fields) if is_same else record


def attach_human_reasoning(record: ExampleRecord, reasoning: str, *, is_stale: bool) -> ExampleRecord:
    if not reasoning:
        return record
    record = replace(record, reasoning_model=None, reasoning_score=None)
    if is_stale:
        return replace(record, stale_reasoning=reasoning)
    return replace(record, example=replace(record.example, reasoning=reasoning))


def _inherit_metadata(record: ExampleRecord, stored_fields: StoredFields) -> ExampleRecord:
    metadata = json.loads(stored_fields.metadata_json, parse_float=Decimal)
    return replace(record, example=replace(record.example, metadata=metadata))
