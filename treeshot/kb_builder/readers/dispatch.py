"""Select the reader for a file, directory or hub dataset, and convert its rows to examples."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import answer_schemas, choices, columns, rows
from treeshot.kb_builder.examples.image_resolver import ImageResolver
from treeshot.kb_builder.examples.rows import SourceConventions
from treeshot.kb_builder.readers import directories, hub
from treeshot.kb_builder.readers.source import ReadOptions, RowError, Rows, translate_read_errors
from treeshot.store.examples import ExampleRecord
from treeshot.types import Example

EXPORT_FILE = "examples.jsonl"

# Modules are imported by name, so that reading JSONL loads neither Arrow nor openpyxl.
_READER_MODULES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json_files"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "tables"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbooks"),
    ".parquet": "parquet",
}
_INDEX_FILES = (EXPORT_FILE, "metadata.jsonl", "metadata.csv")


@dataclass(frozen=True, slots=True)
class ExampleSource:
    """An importable source. A first pass has already counted its rows and inferred its answer format."""

    read_rows: Callable[[], Rows]
    conventions: SourceConventions
    row_count: int

    def iter_records(self) -> Iterator[tuple[str, ExampleRecord] | RowError]:
        for row in self.read_rows():
            if isinstance(row, RowError):
                yield row
                continue
            try:
                yield row[0], rows.parse_record(row[1], self.conventions)
            except BadInput as error:
                yield RowError(row[0], str(error))


def read_examples(path: str | Path, options: ReadOptions | None = None) -> Iterator[Example | RowError]:
    """Yield an Example or a RowError for each row. Raise BadInput if `path` cannot be read."""
    for item in open_source(path, options or ReadOptions()).iter_records():
        yield item if isinstance(item, RowError) else item[1].example


def open_source(
    name: str | Path, options: ReadOptions, download: Callable[[str], bytes] | None = None
) -> ExampleSource:
    """Open the file, directory or hub dataset `name`. `download` fetches images that are specified by URL."""
    if unknown_fields := options.columns.keys() - columns.COLUMN_NAMES.keys():
        raise BadInput(
            f"there is no field {unknown_fields.pop()!r}; valid fields are {', '.join(columns.COLUMN_NAMES)}"
        )
    with translate_read_errors(name, options):
        read_rows, directory, is_typed = _resolve_reader(name, options)
        image_resolver = ImageResolver(options.images or directory, download)
        conventions = SourceConventions(
            options.columns,
            options.question,
            has_typed_cells=is_typed,
            allow_no_image=options.allow_no_image,
            image_resolver=image_resolver,
            system=columns.parse_text(options.system, "system prompt"),
            schema=answer_schemas.parse_schema(options.schema),
        )
        row_count, candidate_forms = _scan_rows(read_rows(), conventions, options)
    if not row_count and not Path(name, EXPORT_FILE).is_file():
        raise BadInput(f"{name} contains no examples")
    forms = (
        frozenset([options.answer_form])
        if options.answer_form
        else choices.infer_answer_forms(candidate_forms)
    )
    return ExampleSource(read_rows, replace(conventions, answer_forms=forms), row_count)


def _scan_rows(
    raw_rows: Rows, conventions: SourceConventions, options: ReadOptions
) -> tuple[int, set[frozenset[choices.AnswerForm]]]:
    """Return the row count and the sets of answer forms that the rows fit. Reject unknown column names."""
    row_count = 0
    candidate_forms = set()
    missing_columns = {columns.normalise_column_name(column): column for column in options.columns.values()}
    for row in raw_rows:
        row_count += 1
        if not isinstance(row, RowError) and isinstance(row[1], dict):
            missing_columns = {
                key: name
                for key, name in missing_columns.items()
                if key not in map(columns.normalise_column_name, row[1])
            }
            with suppress(BadInput):  # the second pass reports it
                candidate_forms.update(rows.find_matching_forms(row[1], conventions))
    if row_count and missing_columns:
        raise BadInput(f"no row has the column {missing_columns.popitem()[1]!r}")
    return row_count, candidate_forms


def _resolve_reader(name: str | Path, options: ReadOptions) -> tuple[Callable[[], Rows], Path | None, bool]:
    """Return a row reader, the base directory of relative image paths, and whether the cells are typed."""
    path = Path(name)
    if not path.exists():
        # No base directory: a third-party dataset must not reference local files.
        return partial(_read_shards, hub.download_dataset(str(name), options), options), None, True
    if path.is_dir():
        directory = directories.select_split_directory(path, options)
        if index_file := next(
            (directory / file for file in _INDEX_FILES if (directory / file).is_file()), None
        ):
            return _resolve_reader(index_file, options)
        parquet_files = [file for file in directories.walk_files(path) if file.suffix == ".parquet"]
        if shard_names := [file.relative_to(path).as_posix() for file in parquet_files]:
            shard_paths = [path / shard for shard in directories.select_shards(shard_names, options)]
            return partial(_read_shards, shard_paths, options), path, True
        return partial(directories.read_labelled_images, directory, options), directory, True
    if not path.is_file() or path.suffix.lower() not in _READER_MODULES:
        raise BadInput(f"cannot import {path}: expected a file ending in one of {', '.join(_READER_MODULES)}")
    return partial(_read_file, path, options), path.parent, _READER_MODULES[path.suffix.lower()] != "tables"


def _read_file(path: Path, options: ReadOptions) -> Rows:
    module = import_module(f"{__package__}.{_READER_MODULES[path.suffix.lower()]}")
    raw_rows: Rows = module.read(path, options)
    return raw_rows


def _read_shards(paths: list[Path], options: ReadOptions) -> Rows:
    for path in paths:
        for row in _read_file(path, options):
            yield row if isinstance(row, RowError) else (f"{path.name}, {row[0]}", row[1])
