"""Add, correct and delete examples for the HTTP and Python APIs. The next request sees each change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from treeshot.encoder import Encoder
from treeshot.errors import BadInput, TreeshotError
from treeshot.kb_builder import embedding
from treeshot.kb_builder.examples import answer_schemas, choices, columns, inheritance, rows
from treeshot.kb_builder.examples.columns import format_value
from treeshot.kb_builder.examples.image_resolver import ImageResolver
from treeshot.settings.storage import RetrievalSettings
from treeshot.store import collections, examples, history, origins
from treeshot.store.database import Database
from treeshot.store.examples import ExampleRecord, WriteOutcome

MAX_BATCH_SIZE = 100
MAX_PAGE_SIZE = 1000
_ORIGIN = "api"
_CORRECTABLE_FIELDS = (
    "question",
    "hint",
    "system",
    "schema",
    "choices",
    "answer",
    "answers",
    "answer_form",
    "image",
    "reasoning",
    "metadata",
)


class UnknownExample(TreeshotError):
    def __init__(self, collection: str, id: str) -> None:
        super().__init__(f"the collection {format_value(collection)} has no example {format_value(id)}")


class ExampleConflict(BadInput):
    def __init__(self, id: str, difference: str) -> None:
        super().__init__(
            f"the id {format_value(id)} belongs to a stored example with {difference}; "
            "use another id, correct that example, or overwrite it by setting `replace` to true"
        )


class ExampleService:
    """Creates, reads, updates and deletes examples. Every method blocks."""

    def __init__(
        self,
        database: Database,
        encoder: Encoder,
        retrieval: RetrievalSettings,
        image_resolver: ImageResolver,
    ) -> None:
        self._database = database
        self._encoder = encoder
        self._retrieval = retrieval
        self._conventions = rows.SourceConventions(image_resolver=image_resolver)

    def add_examples(
        self, collection: str, raw_rows: Sequence[Any], *, overwrite: bool = False
    ) -> list[tuple[str, WriteOutcome | Literal["kept"]]]:
        """Store and embed all of `raw_rows`, or none if any is invalid. Return `(id, outcome)` for each.

        Unless `overwrite` is set, a stored id with another problem raises ExampleConflict, and a row that
        would revert a correction is not written: its outcome is "kept".
        """
        if not 1 <= len(raw_rows) <= MAX_BATCH_SIZE:
            raise BadInput(
                f"expected 1 to {MAX_BATCH_SIZE} examples, got {len(raw_rows)}; "
                "`treeshot kb import` accepts any number"
            )
        records: dict[str, ExampleRecord] = {}
        for row_number, row in enumerate(raw_rows, 1):
            try:
                record = rows.parse_record(row, self._conventions)
                if record.example.id in records:
                    raise BadInput(f"an earlier example also has the id {format_value(record.example.id)}")
            except BadInput as error:
                raise BadInput(
                    f"example {row_number}: {error}" if len(raw_rows) > 1 else str(error)
                ) from None
            records[record.example.id] = record
        batch = examples.resolve_ids(self._database, collection, list(records.values()))
        with examples.begin_write(self._database, collection, _ORIGIN) as connection:
            comparisons = origins.compare_records(connection, collection, batch, lock=True)
            merged_records = [
                record if overwrite else self._merge_record(collection, record, comparison)
                for record, comparison in zip(batch, comparisons, strict=True)
            ]
            accepted_records = [
                record for record, merged_record in zip(batch, merged_records, strict=True) if merged_record
            ]
            outcomes = iter(
                examples.write_records(connection, collection, list(filter(None, merged_records)))
            )
            origins.record_origin(connection, collection, _ORIGIN, accepted_records, is_exclusive=True)
        self._embed_examples(collection, [record.example.id for record in batch])
        return [
            (record.example.id, next(outcomes) if merged_record else "kept")
            for record, merged_record in zip(batch, merged_records, strict=True)
        ]

    def correct_example(self, collection: str, id: str, changes: Mapping[str, Any]) -> ExampleRecord:
        """Apply `changes` and return the record. Human reasoning becomes stale if the answer changes."""
        with examples.lock_example(self._database, collection, id):
            corrected_record = _apply_changes(self.get_example(collection, id), changes, self._conventions)
            examples.upsert_examples(self._database, collection, [corrected_record])
            self._embed_examples(collection, [id])
            return self.get_example(collection, id)

    def get_example(self, collection: str, id: str) -> ExampleRecord:
        if record := examples.get_example(self._database, collection, id):
            return record
        raise UnknownExample(collection, id)

    def list_examples(
        self, collection: str, search: str = "", after: str = "", limit: int = 100
    ) -> list[ExampleRecord]:
        """Return up to `limit` records with ids after `after` whose text contains every word of `search`.

        Records are ordered by id, and their images have only a digest.
        """
        if not 1 <= limit <= MAX_PAGE_SIZE:
            raise BadInput(f"limit must be between 1 and {MAX_PAGE_SIZE}, got {limit}")
        collections.require_collection(self._database, collection)
        return examples.list_examples(self._database, collection, after, limit, search)

    def delete_example(self, collection: str, id: str) -> None:
        if not examples.delete_examples(self._database, collection, [id]):
            raise UnknownExample(collection, id)

    def _merge_record(
        self, collection: str, record: ExampleRecord, comparison: origins.RecordComparison
    ) -> ExampleRecord | None:
        """Return the record to write for `record`, or None if it would revert a correction."""
        id = record.example.id
        if not comparison.stored or comparison.same_content:
            return record
        if (base := comparison.get_base(_ORIGIN)) and base.same_content:
            return None
        if not comparison.same_problem:
            raise ExampleConflict(id, "other images, question, choices, hint, system prompt or schema")
        if _reverts_correction(comparison):
            return None
        if not (
            comparison.same_answers
            or comparison.bases
            or history.has_recorded_insert(self._database, collection, id)
        ):
            raise ExampleConflict(id, "another answer, which may be a correction")
        return inheritance.inherit_omitted_fields(record, comparison.stored)

    def _embed_examples(self, collection: str, ids: list[str]) -> None:
        embedding.embed_collection(
            self._database, self._encoder, collection, self._retrieval, ids=ids, recalibrate=False
        )


def _reverts_correction(comparison: origins.RecordComparison) -> bool:
    """Return whether the row restores an answer or reasoning replaced other than by `add_examples`."""
    base = comparison.get_base(_ORIGIN)
    changes_answers = not comparison.same_answers
    if base and (base.is_current or (base.has_stored_answers and changes_answers)):
        return False
    return comparison.is_superseded or (
        changes_answers and any(other.same_answers for other in comparison.bases)
    )


def _apply_changes(
    stored_record: ExampleRecord, changes: Mapping[str, Any], conventions: rows.SourceConventions
) -> ExampleRecord:
    stored_example = stored_record.example
    fields = columns.classify_columns(changes, {})
    changed_fields = fields.recognised | fields.extra
    if changed_fields.pop("id", stored_example.id) != stored_example.id:
        raise BadInput("an example's id cannot be changed; add it under the new id and delete this one")
    if not changed_fields or changed_fields.keys() - _CORRECTABLE_FIELDS:
        raise BadInput(
            f"expected one or more of {', '.join(_CORRECTABLE_FIELDS)}; got {format_value(list(changed_fields))}"
        )
    if blank_fields := [
        name
        for name in ("question", "image")
        if name in changed_fields and columns.is_blank(changed_fields[name])
    ]:
        raise BadInput(f"the {blank_fields[0]} cannot be removed")
    # Verbatim, so that unchanged fields keep their exact stored values.
    row: dict[str, Any] = {
        "verbatim": True,
        "id": stored_example.id,
        "question": stored_example.problem.question,
        "hint": stored_example.problem.hint,
        "system": stored_example.problem.system,
        "schema": answer_schemas.parse_schema(changed_fields["schema"])
        if "schema" in changed_fields
        else stored_example.problem.schema,
        "choices": choices.parse_choices(changed_fields["choices"])
        if "choices" in changed_fields
        else stored_example.problem.choices,
        "answers": stored_example.answers,
        "image": changed_fields.get(
            "image", [stored_record.originals[image.digest] for image in stored_example.problem.images]
        ),
        "metadata": changed_fields.get("metadata", stored_example.metadata),
    }
    row |= {
        name: columns.parse_text(changed_fields[name], name)
        for name in changed_fields.keys() & {"question", "hint", "system", "reasoning"}
    }
    if changed_fields.keys() & {"answer", "answers"}:
        row["answers"] = rows.resolve_answers(
            fields, row["choices"], replace(conventions, schema=row["schema"])
        )
    corrected_record = rows.parse_record(row, conventions)
    if "reasoning" in changed_fields:
        # The store retains generated reasoning if the new one is empty, unless `reasoning_model` is set.
        return (
            corrected_record
            if corrected_record.example.reasoning
            else replace(corrected_record, reasoning_model=stored_record.reasoning_model)
        )
    return _keep_human_reasoning(corrected_record, stored_record)


def _keep_human_reasoning(record: ExampleRecord, stored_record: ExampleRecord) -> ExampleRecord:
    """Copy the human reasoning of `stored_record` to `record`, as stale if the answer differs.

    The database itself retains or clears generated reasoning.
    """
    if stored_record.reasoning_model is not None:
        return record
    is_stale = bool(stored_record.stale_reasoning) or record.example.answer != stored_record.example.answer
    reasoning = stored_record.example.reasoning or stored_record.stale_reasoning
    return inheritance.attach_human_reasoning(record, reasoning, is_stale=is_stale)
