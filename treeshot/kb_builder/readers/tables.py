"""Read CSV, TSV and xlsx rows. Detects the separator, and skips titles above the header and empty rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec, module_from_spec
from itertools import islice
from pathlib import Path
from typing import Any

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import columns
from treeshot.kb_builder.examples.image_resolver import MAX_BYTES
from treeshot.kb_builder.readers.source import ReadOptions, RowError, Rows, open_text
from treeshot.kb_builder.readers.work_limit import WorkLimit

HEADER_SEARCH_ROWS = 50
_BASE_CELLS = 20_000
_MAX_EXPANSION = 100
_MAX_NAME_REPEATS = 100

type Line = tuple[str, Sequence[Any]] | RowError
"""A row's location and its cells."""
type SparseLine = tuple[str, Mapping[int, Any]] | RowError
"""A row's location and its cells by column number, from 1. Empty cells may be absent."""


def _load_csv_module() -> Any:
    """Return a private instance of `csv`'s C module, since the field size limit is state of the module."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2 * MAX_BYTES)  # a cell may hold an image in base64
    return module


_csv = _load_csv_module()


def read(path: Path, options: ReadOptions) -> Rows:
    separator = max(
        ",\t;|", key=lambda candidate: find_header(read_delimited(path, options, candidate), options)[0]
    )
    field_count, index = find_header(read_delimited(path, options, separator), options)
    if not field_count:
        raise build_missing_header_error(str(path), read_delimited(path, options, separator))
    return name_cells(_index_cells(islice(read_delimited(path, options, separator), index, None)))


def read_delimited(path: Path, options: ReadOptions, separator: str) -> Iterator[Line]:
    with open_text(path, options) as file:
        reader = _csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
        while True:
            start = reader.line_num + 1
            try:
                yield f"line {start}", next(reader)
            except StopIteration:
                return
            except _csv.Error as error:
                location = (
                    f"line {start}" if start >= reader.line_num else f"lines {start} to {reader.line_num}"
                )
                yield RowError(location, f"a quotation mark is unclosed or misplaced ({error})")


def find_header(lines: Iterable[Line], options: ReadOptions) -> tuple[int, int]:
    """Return `(field_count, index)` of the best header row, or `(0, 0)` if no row has an answer column."""
    best = 0, 0
    for index, line in enumerate(islice(lines, HEADER_SEARCH_ROWS)):
        if not isinstance(line, RowError):
            fields = columns.detect_fields([str(cell)[:200] for cell in line[1]], options.columns)
            if fields & {"answer", "answers", "messages"} and len(fields) > best[0]:
                best = len(fields), index
    return best


def build_missing_header_error(source: str, lines: Iterable[Line]) -> BadInput:
    leading_rows = [line[1] for line in islice(lines, HEADER_SEARCH_ROWS) if not isinstance(line, RowError)]
    widest_row = max(
        leading_rows, key=lambda cells: sum(not columns.is_blank(cell) for cell in cells), default=[]
    )
    return BadInput(
        f"{source} has no header row with an answer column (found {columns.format_value(list(widest_row))}); "
        "specify the columns with --column answer=NAME, --column question=NAME and --column image=NAME"
    )


def name_cells(lines: Iterator[SparseLine]) -> Rows:
    """Yield each row after the first, which is the header, as a dict by column name."""
    header = _drop_blank_cells(next(line[1] for line in lines if not isinstance(line, RowError)))
    keys = _build_keys(header)
    limit = WorkLimit(
        _BASE_CELLS,
        f"the header names {len(keys):,} columns, over {_MAX_EXPANSION} times as many as its rows have cells: "
        "delete the unused columns",
    )
    for line in lines:
        if isinstance(line, RowError):
            yield line
            continue
        location, cells = line
        nonblank_cells = _drop_blank_cells(cells)
        if nonblank_cells and nonblank_cells != header:
            limit.add_cost(len(keys) - _MAX_EXPANSION * len(cells))
            numbers = sorted(keys.keys() | nonblank_cells.keys())
            yield location, {keys.get(number) or f"column {number}": cells.get(number) for number in numbers}


def _index_cells(lines: Iterable[Line]) -> Iterator[SparseLine]:
    """Number the cells of delimited lines. A line with more cells than the first is a Fault."""
    header: Sequence[Any] = ()
    width = 0
    for line in lines:
        if isinstance(line, RowError):
            yield line
            continue
        location, cells = line
        if not header:
            header = cells
            width = max(_drop_blank_cells(dict(enumerate(cells, 1))))
        if all(map(columns.is_blank, cells[len(header) :])):
            yield location, dict(enumerate(cells, 1))
        else:
            yield RowError(
                location, f"{len(cells)} cells under a header of {width}; check for an unquoted separator"
            )


def _drop_blank_cells(cells: Mapping[int, Any]) -> dict[int, Any]:
    return {number: cell for number, cell in cells.items() if not columns.is_blank(cell)}


def _build_keys(header: Mapping[int, Any]) -> dict[int, str]:
    """Pad a repeated name with spaces, so that its column is kept and still recognised as a duplicate."""
    keys = {}
    counts: Counter[str] = Counter()
    for number, cell in header.items():
        name = str(cell).strip()
        keys[number] = name + " " * counts[name]
        counts[name] += 1
        if counts[name] > _MAX_NAME_REPEATS:
            raise BadInput(
                f"the header names more than {_MAX_NAME_REPEATS} columns {columns.format_value(name)}"
            )
    return keys
