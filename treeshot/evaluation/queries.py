"""The queries of a comparison: rows of a file, or examples held out of the collection."""

import hashlib
import heapq
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from treeshot.errors import BadInput
from treeshot.kb_builder.examples.rows import build_original_request
from treeshot.kb_builder.readers import ExampleSource, RowError
from treeshot.store import examples
from treeshot.store.database import Database
from treeshot.types import Example

_IMAGE_REFERENCE = re.compile(r"\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif)'|'data:image/", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class QuerySet:
    examples: list[Example]
    excluded_ids: frozenset[str] = frozenset()
    """The ids of the examples that retrieval must exclude."""
    row_errors: tuple[RowError, ...] = ()
    requests: Mapping[int, dict[str, Any]] = field(default_factory=dict)
    """The chat request of each row that has one, by its index in `examples`."""


def read_queries(source: ExampleSource, limit: int | None = None) -> QuerySet:
    """Read up to `limit` queries. If no row references an image, all are text-only questions."""
    text_only_source = replace(source, conventions=replace(source.conventions, allow_no_image=True))
    if not any(
        _references_image(row[1].example)
        for row in islice(text_only_source.iter_records(), limit)
        if not isinstance(row, RowError)
    ):
        source = text_only_source
    rows = list(islice(source.iter_records(), limit))
    row_errors = [row for row in rows if isinstance(row, RowError)]
    records = [row[1] for row in rows if not isinstance(row, RowError)]
    if not records:
        raise BadInput("there is no usable query" + (f"; {row_errors[0]}" if row_errors else ""))
    requests = {
        index: request for index, record in enumerate(records) if (request := build_original_request(record))
    }
    return QuerySet([record.example for record in records], row_errors=tuple(row_errors), requests=requests)


def _references_image(example: Example) -> bool:
    """Return whether `example` references an image, including in an unrecognised column."""
    return bool(example.problem.images or _IMAGE_REFERENCE.search(repr(example.metadata)))


def hold_out_queries(database: Database, collection: str, count: int, seed: int) -> QuerySet:
    """Sample `count` examples deterministically for `seed`: at most half, so that some remain as shots."""
    ids = list_example_ids(database, collection)
    if len(ids) < 2:
        raise BadInput(f"collection {collection!r} has too few examples to hold any out")
    held_out_ids = sample_ids(ids, min(count, len(ids) // 2), str(seed))
    return QuerySet(load_examples(database, collection, held_out_ids), frozenset(held_out_ids))


def list_example_ids(database: Database, collection: str) -> list[str]:
    ids: list[str] = []
    while page := examples.list_examples(database, collection, after=ids[-1] if ids else "", limit=5000):
        ids += [record.example.id for record in page]
    return ids


def sample_ids(ids: Iterable[str], count: int, seed: str) -> list[str]:
    return heapq.nsmallest(count, ids, key=lambda id: hashlib.sha256(f"{seed}:{id}".encode()).digest())


def load_examples(database: Database, collection: str, ids: Iterable[str]) -> list[Example]:
    return [record.example for id in ids if (record := examples.get_example(database, collection, id))]
