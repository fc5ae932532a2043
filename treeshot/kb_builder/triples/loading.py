"""Load a file's triples into a collection's graph, replacing its previous load, or remove them."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path

from treeshot.errors import BadInput
from treeshot.kb_builder.progress import ProgressCallback, ignore_progress
from treeshot.kb_builder.readers import rdf, triple_tables
from treeshot.kb_builder.readers.source import ReadOptions, RowError, translate_read_errors
from treeshot.store import triples
from treeshot.store.database import Database, sanitize_text
from treeshot.store.triple_files import TripleConflict, TripleFile, TripleFileStore
from treeshot.store.triples import Triple

_BATCH_SIZE = 10_000
_MAX_REPORTED_ERRORS = 1000
_TABLE_SUFFIXES = (".tsv", ".csv", ".tab", ".txt")
_RDF_READERS = {".nt": rdf.read_ntriples, ".ttl": rdf.read_turtle}
_LOCALIZED_VALUE = re.compile(
    r"-?\d{1,3}(?:[,'’ ]\d{3})+(?:[.,]\d+)?|-?[\d.]+,\d+"  # 1,200.5 and 1.200,5
    r"|\d\d?[./ -]+(?:\d\d?|[^\W\d]{3,9})[./ -]+\d{4}|\d{4}[./]\d\d?[./]\d\d?|[^\W\d]{3,9} \d\d?, \d{4}"
)


@dataclass(slots=True)
class TripleLoadResult:
    read_count: int = 0
    changed_count: int = 0
    failed_count: int = 0
    errors: list[RowError] = field(default_factory=list)
    """The first `_MAX_REPORTED_ERRORS` row errors."""
    first_triple: Triple | None = None
    untyped_object: str | None = None
    """The first object that resembles a number or date but is stored as a name because of its format."""
    is_reload: bool = False
    removed_count: int = 0
    """Number of triples of the previous load that are no longer in the file."""
    retained_count: int = 0
    """Number of triples of the previous load retained because they may belong to a failed row."""
    skipped_count: int = 0
    """Number of rows whose triple a user has deleted or corrected."""
    conflicts: list[TripleConflict] = field(default_factory=list)
    """The triples that `replace=True` would remove."""
    conflicting_files: list[TripleFile] = field(default_factory=list)
    """Other loads that give other objects for this file's subjects and predicates, and that it may supersede."""


def load_file(
    database: Database,
    collection: str,
    path: Path,
    *,
    name: str | None = None,
    replace: bool = False,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    advance: ProgressCallback = ignore_progress,
) -> TripleLoadResult:
    """Replace the triples of the previous load with the same `name` and `columns`, in one transaction.

    `name` defaults to the absolute path. With `replace`, the file also overrides deletions, corrections and
    triples of unknown origin.
    """
    result, batches = _validate_file(path, columns, encoding, advance)
    digest = _compute_digest(path)
    name = name or _identify_file(path)
    with database.transaction() as connection:
        files = TripleFileStore.lock_graph(connection, collection)
        known_files = files.list_files()
        same_columns = [file for file in known_files if file.columns == list(columns)]
        previous = _find_previous_load(same_columns, name, digest)
        file_id = files.create_file(name, columns, digest)
        for batch in batches:
            added_count, skipped_count = files.add_triples(file_id, batch, restore=replace)
            result.changed_count += added_count
            result.skipped_count += skipped_count
        if previous and previous.digest != digest and not replace:
            _check_same_file(files, previous, file_id)
        conflicting_keys = files.list_conflicting_edges(file_id)
        _replace_previous_load(files, previous, file_id, set(conflicting_keys), result, replace=replace)
        conflicting_ids = files.find_file_ids(conflicting_keys)
        result.conflicting_files = [
            file
            for file in known_files
            if file.id in conflicting_ids and (_is_missing(file) or Path(file.name).name == path.name)
        ]
    if result.changed_count + result.removed_count >= _BATCH_SIZE:
        triples.analyze_tables(database)
    return result


def unload_file(database: Database, collection: str, path: Path, columns: Sequence[str] = ()) -> int | None:
    """Undo the loads of `path`, and return how many triples only they gave. Return None if there is no such load.

    A file that exists is matched by its content, and any other by its name. `columns` selects one of its loads.
    """
    digest = _compute_digest(path) if path.is_file() else None
    with database.transaction() as connection:
        files = TripleFileStore.lock_graph(connection, collection)
        candidates = [file for file in files.list_files() if not columns or file.columns == list(columns)]
        names = (_identify_file(path), str(path))
        loads = [file for file in candidates if file.name in names and digest in (None, file.digest)]
        if not (loads := loads or [file for file in candidates if file.digest == digest]):
            return None
        keys = [key for file in loads for key in files.list_edges(file.id)]
        for file in loads:
            files.claim_edges(file.id)
            files.delete_file(file.id)
        return files.delete_unsupported_edges(keys)


def remove_file_triples(
    database: Database,
    collection: str,
    path: Path,
    *,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    advance: ProgressCallback = ignore_progress,
) -> TripleLoadResult:
    """Undo the loads that match `path`. Without any, remove the triples that it lists, whatever their origin."""
    if not path.is_file() and (removed_count := unload_file(database, collection, path, columns)) is not None:
        return TripleLoadResult(changed_count=removed_count)
    result, batches = _validate_file(path, columns, encoding, advance)
    if (removed_count := unload_file(database, collection, path, columns)) is None:
        with database.transaction() as connection:
            removed_count = sum(triples.remove_triples(connection, collection, batch) for batch in batches)
    result.changed_count = removed_count
    if result.changed_count >= _BATCH_SIZE:
        triples.analyze_tables(database)
    return result


def _identify_file(path: Path) -> str:
    name: str = sanitize_text(str(path.resolve()))
    return name


def _compute_digest(path: Path) -> str:
    with translate_read_errors(path, ReadOptions()), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _is_missing(file: TripleFile) -> bool:
    """Return whether `file` is identified by a path that no longer exists."""
    return Path(file.name).is_absolute() and not Path(file.name).exists()


def _find_previous_load(files: Sequence[TripleFile], name: str, digest: str) -> TripleFile | None:
    """Return the load called `name`, or else a load with the same `digest` whose path no longer exists."""
    same_name = [file for file in files if file.name == name]
    moved_files = (file for file in files if file.digest == digest and _is_missing(file))
    return next(iter(same_name or moved_files), None)


def _check_same_file(files: TripleFileStore, previous: TripleFile, file_id: int) -> None:
    """Raise BadInput if the new load has fewer than half of the (subject, predicate) pairs of `previous`.

    This detects unrelated data at a reused path, such as a temporary file.
    """
    previous_count, shared_count = files.count_pairs(previous.id, file_id)
    if 2 * shared_count < previous_count:
        raise BadInput(
            f"{previous.name} has only {shared_count:,} of the {previous_count:,} (subject, predicate) pairs of "
            "its previous load, so it may be a different file. Nothing was changed: pass --name NAME to keep "
            "the triples of both, or --replace to remove those of the previous load"
        )


def _replace_previous_load(
    files: TripleFileStore,
    previous: TripleFile | None,
    file_id: int,
    competing_keys: set[int],
    result: TripleLoadResult,
    *,
    replace: bool,
) -> None:
    stale = set(files.list_stale_edges(previous.id, file_id) if previous else ())
    retained = stale - competing_keys if result.failed_count else set()
    conflicts = files.find_conflicts(
        list((stale | competing_keys) - retained), previous.id if previous else None
    )
    conflict_keys = {conflict.key for conflict in conflicts}
    result.is_reload = previous is not None
    result.retained_count = len(retained)
    if replace:
        files.claim_edges(file_id, list(conflict_keys))
    else:
        result.conflicts = conflicts
        retained |= stale & conflict_keys  # so that the next load finds these conflicts again
    files.link_edges(file_id, list(retained))
    if previous:
        files.delete_file(previous.id)
    result.removed_count = files.delete_unsupported_edges(list(stale | conflict_keys))


def _validate_file(
    path: Path, columns: Sequence[str], encoding: str | None, advance: ProgressCallback
) -> tuple[TripleLoadResult, Iterator[Sequence[Triple]]]:
    """Validate every row of `path`. Return the result and an iterator that rereads the triples in batches."""
    options = ReadOptions(encoding=encoding)
    result = TripleLoadResult()
    with translate_read_errors(path, options):
        read = _create_reader(path, options, columns)
        for row in read():
            if isinstance(row, RowError):
                result.failed_count += 1
                result.errors += [row] * (result.failed_count <= _MAX_REPORTED_ERRORS)
            else:
                result.read_count += 1
                result.first_triple = result.first_triple or row
                if not result.untyped_object and _LOCALIZED_VALUE.fullmatch(row.object):
                    result.untyped_object = row.object
    if not result.read_count:
        raise BadInput(f"{path} holds no triples" + "".join(f"; {error}" for error in result.errors[:1]))

    def read_batches() -> Iterator[Sequence[Triple]]:
        row_count = 0
        for batch in batched(
            (row for row in read() if not isinstance(row, RowError)), _BATCH_SIZE, strict=False
        ):
            yield batch
            row_count += len(batch)
            advance(row_count, result.read_count)

    return result, read_batches()


def _create_reader(
    path: Path, options: ReadOptions, columns: Sequence[str]
) -> Callable[[], Iterator[Triple | RowError]]:
    if columns and not len(set(columns)) == len(columns) == 3:
        raise BadInput(
            f"--columns takes three different columns (subject, predicate, object), got {list(columns)}"
        )
    if (suffix := path.suffix.lower()) in _RDF_READERS:
        return partial(_RDF_READERS[suffix], path, options)
    if suffix in _TABLE_SUFFIXES:
        return triple_tables.create_triple_reader(path, options, columns)
    raise BadInput(
        f"cannot read triples from {path}: give a file ending in one of {', '.join([*_TABLE_SUFFIXES, *_RDF_READERS])}"
    )
