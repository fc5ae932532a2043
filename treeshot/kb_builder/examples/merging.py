"""Decide which imported rows may overwrite stored examples: a three-way merge with what each file last stored."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sqlalchemy import Connection

from treeshot.kb_builder.examples import inheritance
from treeshot.kb_builder.readers import ReadOptions
from treeshot.store import examples, origins
from treeshot.store.database import Database, sanitize_text
from treeshot.store.examples import ExampleRecord
from treeshot.store.origins import MergeBase, RecordComparison

SkipReason = Literal["kept", "kept_deleted", "conflict", "deferred"]
"""A deferred row changes a stored problem. Whether it is accepted depends on the other rows of its file."""
MergeOutcome = examples.WriteOutcome | SkipReason
_Difference = Literal["none", "wording", "subject"]
_PART_SEPARATOR = " --"


def build_origin_name(source: str, options: ReadOptions) -> str:
    """Return the absolute path or data set name, followed by the options that select its examples."""
    location = str(Path(source).resolve()) if Path(source).exists() else source
    selectors = {
        "sheet": options.sheet,
        "split": options.split,
        "subset": options.subset,
        "question": options.question,
    }
    selectors |= {f"column {name}": column for name, column in sorted(options.columns.items())}
    parts = [f"{name}={value}" for name, value in selectors.items() if value]
    return str(sanitize_text(_PART_SEPARATOR.join([location, *parts])))


@dataclass(slots=True)
class ImportMerger:
    """One import of `origin`. Call `write_batch` for every row, then `write_deferred` for the deferred ones."""

    database: Database
    collection: str
    origin: str
    replace: bool = False
    dry_run: bool = False
    is_export: bool = False
    """An export includes corrections, which another file must not revert."""
    _difference_counts: Counter[tuple[str, _Difference]] = field(default_factory=Counter)
    """Rows with a known id, by the origin that stored that id and by how their problem differs."""
    _derived_ids: set[str] = field(default_factory=set)
    """The ids of earlier rows without an explicit id, which a later row of another task must not take."""

    def write_batch(self, batch: Sequence[ExampleRecord]) -> list[MergeOutcome]:
        return self._merge_batch(batch, is_final=False)

    def write_deferred(self, batch: Sequence[ExampleRecord]) -> list[MergeOutcome]:
        return self._merge_batch(batch, is_final=True)

    def _merge_batch(self, batch: Sequence[ExampleRecord], *, is_final: bool) -> list[MergeOutcome]:
        collection = self.collection
        records = examples.resolve_ids(
            self.database, collection, batch, () if is_final else self._derived_ids
        )
        with examples.begin_write(self.database, collection, f"kb import {self.origin}") as connection:
            comparisons = origins.compare_records(connection, collection, records, lock=not self.dry_run)
            skip_reasons = [
                self._find_skip_reason(*pair, is_final) for pair in zip(records, comparisons, strict=True)
            ]
            accepted = [
                (record, comparison)
                for record, comparison, skip_reason in zip(records, comparisons, skip_reasons, strict=True)
                if not skip_reason
            ]
            outcomes = iter(self._write_accepted(connection, accepted))
        if not is_final:
            self._derived_ids.update(
                record.example.id
                for record, row in zip(records, batch, strict=True)
                if not row.has_explicit_id
            )
            self._difference_counts.update(
                (base.origin, self._get_difference(record, comparison, base))
                for record, comparison in zip(records, comparisons, strict=True)
                for base in comparison.bases
                if base.is_current
            )
        return [skip_reason or next(outcomes) for skip_reason in skip_reasons]

    def _write_accepted(
        self, connection: Connection, accepted: Sequence[tuple[ExampleRecord, RecordComparison]]
    ) -> list[examples.WriteOutcome]:
        records = []
        bases: defaultdict[tuple[bool, bool], list[ExampleRecord]] = defaultdict(list)
        for record, comparison in accepted:
            stored = comparison.stored
            incoming = inheritance.restore_metadata_precision(record, stored) if stored else record
            records.append(self._complete_record(incoming, comparison))
            # A row that equals the stored example does not show that the example has no correction.
            is_exclusive = (
                self.is_export
                or comparison.same_content
                or (
                    comparison.only_adds_task
                    and not any(base.is_current and not base.is_exclusive for base in comparison.bases)
                )
            )
            bases[is_exclusive, records[-1] != incoming].append(records[-1])
        if self.dry_run:
            return examples.predict_outcomes(connection, self.collection, records)
        outcomes = examples.write_records(connection, self.collection, records)
        for (is_exclusive, is_partial), group in bases.items():
            origins.record_origin(
                connection,
                self.collection,
                self.origin,
                group,
                is_exclusive=is_exclusive,
                is_partial=is_partial,
            )
        return outcomes

    def _complete_record(self, record: ExampleRecord, comparison: RecordComparison) -> ExampleRecord:
        """Fill the omitted fields of `record`, unless its origin supplied the entire stored version."""
        origin_base = comparison.get_base(self.origin)
        may_clear = (
            self.replace
            or comparison.is_based_on_stored
            or (origin_base and origin_base.is_current and not origin_base.is_partial)
        )
        if may_clear or not comparison.stored:
            return record
        return inheritance.inherit_omitted_fields(record, comparison.stored)

    def _find_skip_reason(
        self, record: ExampleRecord, comparison: RecordComparison, is_final: bool
    ) -> SkipReason | None:
        if self.replace or comparison.same_content:
            return None
        origin_base = comparison.get_base(self.origin)
        is_known = any(base.same_problem for base in comparison.bases) or bool(
            origin_base and origin_base.same_images and record.example.problem.images
        )
        if not comparison.stored:
            return "kept_deleted" if is_known else None
        bases = [origin_base] if origin_base else comparison.bases
        if any(base.same_content for base in bases):
            return "kept"
        if comparison.is_based_on_stored:
            return None
        if comparison.is_superseded and not (origin_base and origin_base.is_current):
            return "kept"
        if comparison.only_adds_task:
            return None
        updatable = [
            base for base in bases if base.is_current and (base is origin_base or not base.is_exclusive)
        ]
        if not updatable:
            return "kept" if is_known or comparison.same_problem or not record.has_explicit_id else "conflict"
        if comparison.same_problem:
            return None
        if not is_final:
            return "deferred"
        is_edit = any(
            self._is_edit_of(base, self._get_difference(record, comparison, base)) for base in updatable
        )
        return None if is_edit else "conflict"

    def _is_edit_of(self, base: MergeBase, difference: _Difference) -> bool:
        """Return whether this source is an edited version of `base.origin`, not another file with its ids."""
        subject_count = self._difference_counts[base.origin, "subject"]
        changed_count = subject_count + self._difference_counts[base.origin, "wording"]
        is_mostly_unchanged = self._difference_counts[base.origin, "none"] >= changed_count
        is_same_path = base.origin == self.origin
        if difference == "subject":
            return is_same_path and is_mostly_unchanged
        return is_mostly_unchanged or (not subject_count and (is_same_path or _is_missing_file(base.origin)))

    def _get_difference(
        self, record: ExampleRecord, comparison: RecordComparison, base: MergeBase
    ) -> _Difference:
        """Classify how the problem of `record` differs from the stored problem.

        A reworded problem has the same images and answers. Within one origin, the same images are sufficient.
        """
        if comparison.same_problem:
            return "none"
        is_identified_by_images = base.origin == self.origin and record.example.problem.images
        is_reworded = comparison.same_images and (comparison.same_answers or is_identified_by_images)
        return "wording" if is_reworded else "subject"


def _is_missing_file(origin: str) -> bool:
    """Return whether `origin` names an absolute path that no longer exists.

    A path may itself contain the separator, so each prefix that ends before one is tried.
    """
    parts = origin.split(_PART_SEPARATOR)
    paths = [Path(_PART_SEPARATOR.join(parts[: count + 1])) for count in range(len(parts))]
    return paths[0].is_absolute() and not any(path.exists() for path in paths)
