"""Read triples from a TSV or CSV file, with or without a header."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, dropwhile, islice
from pathlib import Path

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import columns
from treeshot.kb_builder.readers import tables
from treeshot.kb_builder.readers.source import ReadOptions, RowError, open_text
from treeshot.kb_builder.readers.tables import Line
from treeshot.store.triples import Triple

_COLUMN_NAMES = (
    "subject subj head headentity entity1 node1 source src from entity s h",
    "predicate pred relation relationship rel property attribute verb edge p r label type",
    "object obj tail tailentity entity2 node2 target dst to value o t",
)
"""Common subject, predicate and object column names, most specific first. Subjects pair with objects by index."""
_PREDICATE_TITLE = re.compile(r"(?:predicate|relation|relationship|关系|谓词)(?:id|name|type|label)?")
_SAMPLE_ROWS = 200
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')

type LineReader = Callable[[], Iterator[Line]]


def create_triple_reader(
    path: Path, options: ReadOptions, selected_columns: Sequence[str]
) -> Callable[[], Iterator[Triple | RowError]]:
    """Detect the layout of `path` and return a function that reads its triples.

    `selected_columns` is empty, or names or numbers the subject, predicate and object columns.
    """
    is_numbered = bool(selected_columns) and all(name.isdecimal() and int(name) for name in selected_columns)
    names = (
        [[columns.normalise_column_name(name)] for name in selected_columns]
        if selected_columns and not is_numbered
        else list(map(str.split, _COLUMN_NAMES))
    )
    separators = "\t,;|" if path.suffix.lower() == ".csv" else "\t|,;"
    read_lines = max(
        (_create_line_reader(path, options, separator) for separator in separators),
        key=lambda read_lines: _score_layout(read_lines, names),
    )
    index, header, column_indices = _find_header(read_lines, names) or (0, [], [0, 1, 2])
    if is_numbered:
        column_indices = [int(number) - 1 for number in selected_columns]
    width = len(header) or _find_common_width(read_lines)[0]
    if not width:
        raise BadInput(
            f"{path} contains no triples: a row needs a subject, a predicate and an object, "
            "separated by tabs, commas, semicolons or pipes"
        )
    if width <= max(column_indices) or not (header or is_numbered or (width == 3 and not selected_columns)):
        first_row = next((cells for cells in _sample_rows(read_lines) if _count_cells(cells) == width), [])
        raise BadInput(
            f"cannot identify the subject, predicate and object in {path} (found {columns.format_value(first_row)}): "
            "specify their columns by name or number, as in --columns head,relation,tail or --columns 1,3,2"
        )
    if not (header or selected_columns) and (titles := _detect_unknown_header(read_lines)):
        raise BadInput(
            f"{path} seems to begin with a header, {columns.format_value(titles)}: pass those names to --columns, in "
            "the order subject,predicate,object. If that row is a triple, pass --columns 1,2,3"
        )

    def read_triples() -> Iterator[Triple | RowError]:
        rows = islice(read_lines(), index + 1, None) if header else dropwhile(_is_title, read_lines())
        for line in rows:
            if isinstance(line, RowError):
                yield line
            elif (cell_count := _count_cells(line[1])) and line[1] != header and not _is_comment(line[1]):
                yield _build_triple(
                    line[0], [*line[1], *[""] * (width - cell_count)], column_indices, cell_count - width
                )

    return read_triples


def _build_triple(
    location: str, cells: Sequence[str], column_indices: Sequence[int], excess: int
) -> Triple | RowError:
    if excess > 0:
        return RowError(location, f"{len(cells)} cells, {excess} too many; check for an unquoted separator")
    try:
        triple = Triple(
            *[
                columns.parse_text(cells[index], part)
                for index, part in zip(column_indices, Triple._fields, strict=True)
            ]
        )
    except BadInput as error:
        return RowError(location, str(error))
    for part, cell in zip(Triple._fields, triple, strict=True):
        if not cell[:1].isalnum() and not re.sub(r"[\s_\x01-\x20\u200b\uff3f]", "", cell):
            return RowError(location, f"the {part} is empty")
    return triple


def _create_line_reader(path: Path, options: ReadOptions, separator: str) -> LineReader:
    """Return a line reader. Tab- and pipe-separated files are seldom quoted, so invalid quoting is literal."""
    read_quoted = partial(tables.read_delimited, path, options, separator)

    def read_unquoted() -> Iterator[Line]:
        with open_text(path, options) as file:
            for number, line in enumerate(file, 1):
                cells = line.rstrip("\r\n").split(separator)
                yield (
                    f"line {number}",
                    [
                        match[1].replace('""', '"') if (match := _QUOTED_CELL.fullmatch(cell)) else cell
                        for cell in cells
                    ],
                )

    if (
        separator in "\t|"
        and _find_common_width(read_unquoted)[0] >= 3
        and any(isinstance(line, RowError) for line in read_quoted())
    ):
        return read_unquoted
    return read_quoted


def _score_layout(read_lines: LineReader, names: Sequence[Sequence[str]]) -> tuple[bool, int]:
    width, rows = _find_common_width(read_lines)
    return _find_header(read_lines, names) is not None, rows if width >= 3 else 0


def _find_header(
    read_lines: LineReader, names: Sequence[Sequence[str]]
) -> tuple[int, Sequence[str], list[int]] | None:
    """Return the header's row index, its cells, and the subject, predicate and object column indices."""
    for index, line in enumerate(islice(read_lines(), tables.HEADER_SEARCH_ROWS)):
        if not isinstance(line, RowError):
            cells = [columns.normalise_column_name(cell[:200]) for cell in line[1]]
            column_indices = _find_column_indices(cells, names)
            if -1 not in column_indices:
                return index, line[1], column_indices
            if (
                _count_cells(line[1]) == 3
                and column_indices in ([-1, 1, 2], [0, 1, -1])
                and cells[1] in names[1][:4]
            ):
                return index, line[1], [0, 1, 2]  # as in "Person, Relation, Value"
            if sum(map(bool, cells)) >= max(3, _find_common_width(read_lines)[0]) and not _is_comment(
                line[1]
            ):
                break  # a data row: a later "source, type, value" is a triple, not a header
    return None


def _find_column_indices(cells: Sequence[str], names: Sequence[Sequence[str]]) -> list[int]:
    """Prefer a subject and object name pair: next to "entity" and "value", "source" is the provenance."""
    subjects, predicates, objects = names
    name_pair = next(
        (
            (subject, object_name)
            for subject, object_name in zip(subjects, objects, strict=True)
            if subject in cells and object_name in cells
        ),
        None,
    )
    candidates = ([name_pair[0]], predicates, [name_pair[1]]) if name_pair else names
    return [next((cells.index(name) for name in part if name in cells), -1) for part in candidates]


def _detect_unknown_header(read_lines: LineReader) -> Sequence[str] | None:
    """Return the first row if it is probably a header.

    Its cells must occur in no other row, and one must be a known title or head a column of repeated values.
    """
    rows = (cells[:3] for cells in _sample_rows(read_lines, None) if _count_cells(cells) == 3)
    first_row = next(rows)
    data_rows = list(islice(rows, _SAMPLE_ROWS))
    unique_count = min(
        sum(count == 1 for count in Counter(row[part] for row in data_rows).values()) for part in range(3)
    )
    has_default_names = list(first_row) == ["0", "1", "2"]  # the default column names of pandas
    has_title = has_default_names or any(
        _PREDICATE_TITLE.fullmatch(columns.normalise_column_name(cell[:200])) for cell in first_row
    )
    if not data_rows or not (has_title or (len(data_rows) >= 5 and unique_count <= len(data_rows) / 5)):
        return None
    titles = {cell.strip() for cell in first_row}
    others = (row for row in chain(data_rows, rows) if row != first_row)
    return None if any(cell.strip() in titles for row in others for cell in row) else first_row


def _sample_rows(read_lines: LineReader, size: int | None = _SAMPLE_ROWS) -> Iterator[Sequence[str]]:
    rows = (line[1] for line in islice(read_lines(), size) if not isinstance(line, RowError))
    return (cells for cells in rows if not _is_comment(cells))


def _find_common_width(read_lines: LineReader) -> tuple[int, int]:
    """Return the most common cell count in the sample, ignoring titles, and the number of rows with it."""
    widths = Counter(width for cells in _sample_rows(read_lines) if (width := _count_cells(cells)) > 1)
    return max(chain(widths.items(), [(0, 0)]), key=lambda pair: (pair[1], pair[0] == 3))


def _count_cells(cells: Sequence[str]) -> int:
    """Count the cells, excluding trailing blank cells and the full stop that may end a triple."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return 3 if width == 4 and cells[3] == "." else width


def _is_title(line: Line) -> bool:
    return not isinstance(line, RowError) and _count_cells(line[1]) <= 1


def _is_comment(cells: Sequence[str]) -> bool:
    """Detect a comment or a Markdown header rule. A subject such as "#1 Record" is not a comment."""
    if cells and cells[0].startswith("#"):
        return cells[0].startswith("# ") or _count_cells(cells) == 1
    return len(cells) > 2 and "---" in cells[1] and not "".join(cells).strip("-: ")
