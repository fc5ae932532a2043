"""Reading a table takes work in proportion to its size, or the table is rejected."""

import csv
import subprocess
import sys
import zipfile

import openpyxl
import pytest
from openpyxl.styles import Font

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import columns
from treeshot.kb_builder.readers import ReadOptions, directories, tables, workbooks

ROW_COUNT = 50
EXPECTED = [{"question": f"Q{index}", "answer": "A"} for index in range(ROW_COUNT)]


@pytest.fixture
def workbook():
    new_workbook = openpyxl.Workbook()
    new_workbook.active.append(["question", "answer"])
    for row in EXPECTED:
        new_workbook.active.append(list(row.values()))
    return new_workbook


@pytest.fixture
def inspected_cells(monkeypatch):
    cells = []
    is_blank = columns.is_blank
    monkeypatch.setattr(columns, "is_blank", lambda cell: cells.append(cell) or is_blank(cell))
    return cells


def read_rows(reader, path):
    return [row for _, row in reader.read(path, ReadOptions())]


def test_workbook_distant_styled_and_merged_cells_add_no_work(workbook, tmp_path, inspected_cells):
    workbook.save(tmp_path / "plain.xlsx")
    for address in ("XFD1", "XFD7", "A1048576"):
        workbook.active[address].font = Font(bold=True)
    workbook.active.merged_cells.add("C100:XFD1048575")
    workbook.save(tmp_path / "styled.xlsx")
    assert read_rows(workbooks, tmp_path / "plain.xlsx") == EXPECTED
    plain_count = len(inspected_cells)
    assert read_rows(workbooks, tmp_path / "styled.xlsx") == EXPECTED
    assert len(inspected_cells) == 2 * plain_count > 0


def test_workbook_value_in_last_column_is_kept(workbook, tmp_path):
    workbook.active["XFD2"] = "note"
    workbook.save(tmp_path / "a.xlsx")
    assert read_rows(workbooks, tmp_path / "a.xlsx") == [
        EXPECTED[0] | {"column 16384": "note"},
        *EXPECTED[1:],
    ]


def test_workbook_zip_bomb_is_rejected(workbook, tmp_path):
    workbook.save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b" " * (20 << 20))
    with pytest.raises(BadInput, match="more than 100 times its size"):
        read_rows(workbooks, tmp_path / "a.xlsx")


def test_csv_trailing_header_separators_add_no_work_per_row(tmp_path, inspected_cells):
    (tmp_path / "a.csv").write_text("question,answer" + "," * 2000 + "\n" + "Q,A\n" * 200)
    assert read_rows(tables, tmp_path / "a.csv") == [{"question": "Q", "answer": "A"}] * 200
    assert len(inspected_cells) < 20_000


@pytest.mark.parametrize(
    ("names", "message"),
    [([f"c{index}" for index in range(2000)], "unused columns"), (["c"] * 200, "100 columns 'c'")],
)
def test_csv_header_out_of_proportion_is_rejected(tmp_path, names, message):
    (tmp_path / "a.csv").write_text(",".join(["question", "answer", *names]) + "\n" + "Q,A\n" * 200)
    with pytest.raises(BadInput, match=message):
        read_rows(tables, tmp_path / "a.csv")


def test_csv_large_cell_is_read_without_changing_host_field_limit(tmp_path):
    default_limit = int(
        subprocess.check_output([sys.executable, "-c", "import csv; print(csv.field_size_limit())"])
    )
    cell = "x" * 2 * default_limit
    (tmp_path / "a.csv").write_text(f"image,answer\n{cell},A\n")
    assert read_rows(tables, tmp_path / "a.csv") == [{"image": cell, "answer": "A"}]
    assert csv.field_size_limit() == default_limit


def test_directory_walk_mutual_symlinks_terminate(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "link").symlink_to(tmp_path / other)
    (tmp_path / "a/1.png").touch()
    assert [path.relative_to(tmp_path).as_posix() for path in directories.walk_files(tmp_path)] == [
        "a/1.png",
        "b/link/1.png",
    ]
