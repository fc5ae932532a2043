"""Import a source's examples in batches. An invalid row is reported and does not stop the import."""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import rows
from treeshot.kb_builder.examples.columns import format_value
from treeshot.kb_builder.examples.merging import MergeOutcome
from treeshot.kb_builder.progress import ProgressCallback, ignore_progress
from treeshot.kb_builder.readers import ExampleSource, RowError
from treeshot.store.examples import ExampleRecord

BATCH_ROWS = 128
BATCH_BYTES = 32 * 2**20
MAX_REPORTED_ERRORS = 1000
MAX_SAMPLES = 20

BatchWriter = Callable[[Sequence[ExampleRecord]], Sequence[MergeOutcome]]
LocatedRecord = tuple[str, ExampleRecord]

_CONFLICT_MESSAGE = (
    "the id {id} belongs to a different stored example; "
    "give this row another id, use another --collection, or overwrite that example with --replace"
)


@dataclass(slots=True)
class ImportResult:
    counts: Counter[str] = field(default_factory=Counter)
    """Row counts by outcome: added, updated, unchanged, kept, kept_deleted, repeated or failed."""
    errors: list[RowError] = field(default_factory=list)
    """The first MAX_REPORTED_ERRORS row errors."""
    kept_ids: list[str] = field(default_factory=list)
    """The first MAX_REPORTED_ERRORS ids whose stored version or deletion took precedence over the row."""
    samples: list[dict[str, object]] = field(default_factory=list)
    """The first MAX_SAMPLES examples, as parsed."""


def import_source(
    source: ExampleSource,
    write_batch: BatchWriter,
    advance: ProgressCallback = ignore_progress,
    on_error: Callable[[RowError], None] = lambda error: None,
    write_deferred: BatchWriter | None = None,
) -> ImportResult:
    """Pass the records of `source` to `write_batch`, which stores them or, in a dry run, predicts outcomes.

    Deferred rows are read again after all other rows and passed to `write_deferred`. `on_error` is called for
    each row that fails.
    """
    result = ImportResult()
    deferred_keys: set[tuple[str, str]] = set()

    def record_error(error: RowError) -> None:
        on_error(error)
        result.counts["failed"] += 1
        result.errors += [error][: MAX_REPORTED_ERRORS - len(result.errors)]

    def store_batch(batch: Sequence[LocatedRecord], write_batch: BatchWriter) -> None:
        for (location, record), outcome in _write_batch(batch, write_batch, record_error):
            id = record.example.id
            if outcome == "deferred":
                deferred_keys.add((location, id))
            elif outcome == "conflict":
                record_error(RowError(location, _CONFLICT_MESSAGE.format(id=format_value(id))))
            else:
                result.counts[outcome] += 1
                if outcome in ("kept", "kept_deleted") and len(result.kept_ids) < MAX_REPORTED_ERRORS:
                    result.kept_ids.append(id)
        advance(result.counts.total(), source.row_count)

    for batch in _split_into_batches(_deduplicate_rows(source.iter_records(), result.counts, record_error)):
        store_batch(batch, write_batch)
        result.samples += [
            rows.summarise_record(record) for _, record in batch[: MAX_SAMPLES - len(result.samples)]
        ]
    if deferred_keys and write_deferred:
        for batch in _split_into_batches(_reread_rows(source, deferred_keys, record_error)):
            store_batch(batch, write_deferred)
    return result


def _reread_rows(
    source: ExampleSource, keys: set[tuple[str, str]], on_error: Callable[[RowError], None]
) -> Iterator[LocatedRecord]:
    """Yield the rows with these `(location, id)` keys, without decoding the images of other rows."""
    locations = {location for location, _ in keys}
    subset = replace(
        source,
        read_rows=lambda: (
            row for row in source.read_rows() if not isinstance(row, RowError) and row[0] in locations
        ),
    )
    unread_keys = set(keys)
    for item in subset.iter_records():
        if not isinstance(item, RowError) and (key := (item[0], item[1].example.id)) in unread_keys:
            unread_keys.remove(key)
            yield item
    for location, _ in sorted(unread_keys):
        on_error(RowError(location, "the row or its image changed during the import; run the import again"))


def _deduplicate_rows(
    items: Iterable[LocatedRecord | RowError], counts: Counter[str], on_error: Callable[[RowError], None]
) -> Iterator[LocatedRecord]:
    """Yield the first row with each id. A later row counts as repeated if equal, and as an error if not."""
    # An unnamed SQLite database is backed by a temporary file, so memory does not grow with the ids.
    with closing(sqlite3.connect("")) as connection:
        connection.execute(
            "CREATE TABLE ids (id TEXT PRIMARY KEY, location TEXT, content BLOB) WITHOUT ROWID"
        )
        for item in items:
            if isinstance(item, RowError):
                on_error(item)
                continue
            location = item[0]
            example = item[1].example
            identity = rows.compute_content_id(example.problem), example.answers, example.reasoning
            digest = hashlib.sha256(ascii(identity).encode()).digest()
            first_row = connection.execute(
                "SELECT location, content FROM ids WHERE id = ?", [example.id]
            ).fetchone()
            if first_row is None:
                connection.execute("INSERT INTO ids VALUES (?, ?, ?)", [example.id, location, digest])
                yield item
            elif first_row[1] == digest:
                counts["repeated"] += 1
            elif example.id == identity[0]:
                on_error(
                    RowError(
                        location,
                        f"{first_row[0]} has the same image and question with another answer or solution",
                    )
                )
            else:
                on_error(
                    RowError(
                        location,
                        f"the id {format_value(example.id)} belongs to a different example at {first_row[0]}",
                    )
                )


def _split_into_batches(items: Iterable[LocatedRecord]) -> Iterator[list[LocatedRecord]]:
    batch: list[LocatedRecord] = []
    batch_bytes = 0
    for item in items:
        batch.append(item)
        batch_bytes += sum(map(len, item[1].originals.values()))
        batch_bytes += sum(len(image.data) for image in item[1].example.problem.images)
        if len(batch) == BATCH_ROWS or batch_bytes > BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def _write_batch(
    batch: Sequence[LocatedRecord], write_batch: BatchWriter, on_error: Callable[[RowError], None]
) -> list[tuple[LocatedRecord, MergeOutcome]]:
    """Write `batch` and return each row with its outcome.

    If the database rejects the batch, for example by a user-defined constraint, retry row by row so that only
    the invalid rows fail.
    """
    try:
        return list(zip(batch, write_batch([record for _, record in batch]), strict=True))
    except BadInput as error:
        if len(batch) > 1:
            return [outcome for item in batch for outcome in _write_batch([item], write_batch, on_error)]
        on_error(RowError(batch[0][0], str(error)))
        return []
