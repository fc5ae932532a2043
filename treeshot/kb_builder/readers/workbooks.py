"""Read Excel workbooks: cell values as displayed, and images anchored to rows."""

import datetime
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.drawing.spreadsheet_drawing import SpreadsheetDrawing
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.functions import fromstring

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import columns
from treeshot.kb_builder.readers import tables
from treeshot.kb_builder.readers.source import ReadOptions, RowError, Rows

_BASE_BYTES = 8 << 20
_MAX_EXPANSION = 100


def read(path: Path, options: ReadOptions) -> Rows:
    try:
        _check_expansion(path)
        # openpyxl warns about every style and extension that it does not support.
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook), ZipFile(path) as archive:
            sheet = _select_sheet(workbook, path, options)
            anchored_images = _find_anchored_images(archive, sheet._worksheet_path)
            lines = islice(_read_sparse_rows(sheet), tables.find_header(_read_lines(sheet), options)[1], None)
            for row in tables.name_cells(lines):
                if isinstance(row, RowError) or row[0] not in anchored_images:
                    yield row
                else:
                    yield (
                        row[0],
                        _add_images(row[1], list(map(cache(archive.read), anchored_images[row[0]])), options),
                    )
    except (BadZipFile, KeyError, ParseError) as error:
        raise BadInput(f"{path} is not a readable xlsx workbook: {error}") from None


def _check_expansion(path: Path) -> None:
    """Reject a zip bomb. `zipfile` never reads more of a member than its declared size."""
    with ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > _BASE_BYTES + _MAX_EXPANSION * path.stat().st_size:
        raise BadInput(
            f"{path} decompresses to {size >> 20:,} MB, more than {_MAX_EXPANSION} times its size: save it as CSV"
        )


def _add_images(cells: dict[str, Any], images: list[bytes], options: ReadOptions) -> dict[str, Any]:
    """Add `images` to the row, unless its image column has a value: then they are only thumbnails."""
    image_columns = [name for name in cells if "image" in columns.detect_fields([name], options.columns)]
    if any(not columns.is_blank(cells[name]) for name in image_columns):
        return cells
    return cells | {image_columns[0] if image_columns else options.columns.get("image", "image"): images}


def _select_sheet(workbook: Any, path: Path, options: ReadOptions) -> Any:
    sheets = [
        sheet
        for sheet in workbook.worksheets
        if sheet.title == options.sheet or (not options.sheet and sheet.sheet_state == "visible")
    ]
    if not sheets:
        raise BadInput(f"{path} has no sheet {options.sheet!r}; it has {', '.join(workbook.sheetnames)}")
    field_counts = {sheet.title: tables.find_header(_read_lines(sheet), options)[0] for sheet in sheets}
    example_sheets = [
        name for name, count in field_counts.items() if count >= min(2, max(field_counts.values())) and count
    ]
    if not example_sheets:
        raise tables.build_missing_header_error(str(path), _read_lines(sheets[0]))
    if len(example_sheets) > 1:
        raise BadInput(
            f"{path} has examples on several sheets; choose with --sheet: {', '.join(example_sheets)}"
        )
    return workbook[example_sheets[0]]


def _read_lines(sheet: Any) -> Iterator[tables.Line]:
    return ((location, list(cells.values())) for location, cells in _read_sparse_rows(sheet))


def _read_sparse_rows(sheet: Any) -> Iterator[tuple[str, dict[int, Any]]]:
    """Yield the cells that have a value. `iter_rows` would create every row and cell before a styled one."""
    workbook = sheet.parent
    with sheet._get_source() as source:
        parser: Any = WorkSheetParser(
            source,
            sheet._shared_strings,
            data_only=True,
            epoch=workbook.epoch,
            date_formats=workbook._date_formats,
            timedelta_formats=workbook._timedelta_formats,
        )
        for number, row in parser.parse():
            nonempty_cells = [cell for cell in row if cell["value"] is not None]
            if nonempty_cells:
                yield (
                    f"row {number}",
                    {cell["column"]: _format_cell(ReadOnlyCell(sheet, **cell)) for cell in nonempty_cells},
                )


def _format_cell(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, datetime.time):
        return f"{value.hour}:{value:%M:%S}".removesuffix(":00")
    if isinstance(value, int | float) and not isinstance(value, bool):
        if cell.number_format.endswith("%"):
            return columns.parse_text(value * 100, "cell") + "%"
        if set(cell.number_format) == {"0"} and isinstance(value, int):
            return str(value).zfill(len(cell.number_format))
    return value


def _find_anchored_images(archive: ZipFile, sheet: str) -> dict[str, list[str]]:
    """Map each row's location to the archive members of the images anchored to that row."""
    members_by_row = defaultdict(list)
    for relationship in {
        relationship.target: relationship for relationship in _read_relationships(archive, sheet).values()
    }.values():
        if relationship.Type.endswith("/drawing"):
            tree: Any = fromstring(archive.read(relationship.target))
            drawing: Any = SpreadsheetDrawing.from_tree(tree)
            anchors = [anchor for anchor in (*drawing.oneCellAnchor, *drawing.twoCellAnchor) if anchor.pic]
            members = _read_relationships(archive, relationship.target)
            for anchor in sorted(anchors, key=lambda anchor: anchor._from.col):
                if member := members.get(anchor.pic.blipFill.blip.embed):
                    members_by_row[f"row {_get_anchor_row(anchor) + 1}"].append(member.target)
    return members_by_row


def _get_anchor_row(anchor: Any) -> int:
    """Return the row index of the top-left corner, or of the bottom corner if most of the image is there."""
    end = getattr(anchor, "to", None)
    frame = anchor.pic.spPr and anchor.pic.spPr.xfrm
    return int(end.row if end and frame and frame.ext and 2 * end.rowOff > frame.ext.cy else anchor._from.row)


def _read_relationships(archive: ZipFile, member: str) -> dict[str, Any]:
    relationships_path = get_rels_path(member)  # type: ignore[no-untyped-call]
    return (
        {str(relationship.Id): relationship for relationship in get_dependents(archive, relationships_path)}
        if relationships_path in archive.namelist()
        else {}
    )
