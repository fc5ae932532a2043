"""Reading examples from each supported file format and directory layout."""

import csv
import datetime
import io
import json
import tracemalloc

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.drawing.geometry import PositiveSize2D, Transform2D
from openpyxl.drawing.image import Image as WorksheetImage
from openpyxl.drawing.spreadsheet_drawing import AnchorMarker, SpreadsheetDrawing, TwoCellAnchor

from tests.support.fakes import make_image
from treeshot.errors import BadInput
from treeshot.images import normalise
from treeshot.kb_builder.readers import ReadOptions, RowError, json_files, open_source, read_examples

TABLE = [
    ["ID", "Image", "Question", "Choices", "Answer"],
    ["1", "red.png", 'Which café, "A"; or\nnot?', "cat|dog", "B"],
    ["2", "blue.png", "How many?", "", "12"],
]
ROWS = [dict(zip(TABLE[0], cells, strict=True)) for cells in TABLE[1:]]
EXPECTED = [("1", 'Which café, "A"; or\nnot?', "dog"), ("2", "How many?", "12")]


def read_summaries(path, **options):
    items = read_examples(path, ReadOptions(**options))
    return [
        str(item) if isinstance(item, RowError) else (item.id, item.problem.question, item.answer)
        for item in items
    ]


def format_csv(table, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(table)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", format_csv(TABLE).encode()),
        ("a.CSV", format_csv(TABLE, ";").encode("utf-8-sig")),
        ("a.txt", format_csv(TABLE, "\t").encode()),
        ("a.csv", b"sep=;\r\n" + format_csv(TABLE, ";").encode()),
        (
            "a.csv",
            format_csv([["Answer", ""], [], TABLE[0], ["", ""], TABLE[1], TABLE[0], TABLE[2]]).encode(),
        ),
        ("a.tsv", format_csv([[*cells, ""] for cells in TABLE], "\t").encode()),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig")),
        ("a.json", "\n".join(map(json.dumps, ROWS)).encode()),
        ("a.jsonl", json.dumps(ROWS, indent=1).encode()),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS).encode()),
        ("a.json", json.dumps([row | {"score": float("nan")} for row in ROWS]).encode()),
        ("a.json", json.dumps({"version": 1, "tags": ["x"], "data": ROWS}).encode()),
        (
            "a.json",
            json.dumps(
                {row["ID"]: {key: value for key, value in row.items() if key != "ID"} for row in ROWS}
            ).encode(),
        ),
    ],
    ids=range(13),
)
def test_read_examples_format_variants_yield_same_examples(image_directory, name, content):
    (image_directory / name).write_bytes(content)
    assert read_summaries(image_directory / name) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_read_examples_non_utf8_file_requires_encoding_option(image_directory, encoding):
    (image_directory / "a.csv").write_bytes(format_csv(TABLE, ";").encode(encoding))
    with pytest.raises(BadInput, match=f"--encoding {encoding}"):
        read_summaries(image_directory / "a.csv")
    assert read_summaries(image_directory / "a.csv", encoding=encoding) == EXPECTED


def test_read_examples_invalid_rows_report_location_and_cause(image_directory, write_jsonl):
    (image_directory / "cut.png").write_bytes(make_image()[:50])
    path = write_jsonl(
        "{not json",
        {"answer": "a", "image": "gone.png"},
        "",
        {"answer": "a", "image": "cut.png"},
        {"answer": "#N/A"},
        "[1]",
        {"answer": "a", "image": None},
        {"answer": "a", "question": "x" * 100_001},
        {"id": "ok", "answer": "a\0b"},
    )
    *errors, valid_item = read_summaries(path)
    causes = [
        "not valid JSON",
        "no such image",
        "damaged",
        "#N/A",
        "an object",
        "--allow-no-image",
        "longer than",
    ]
    for error, line, cause in zip(errors, [1, 2, 4, 5, 6, 7, 8], causes, strict=True):
        assert error.startswith(f"line {line}: ") and cause in error
    assert valid_item == ("ok", "Which?", "ab")


def test_read_examples_unquoted_separator_reports_row_error(image_directory):
    (image_directory / "a.csv").write_text(
        'image,question,answer\nred.png,Well, what?,cat\nred.png,"A" or?,x\nred.png,Q,y\n'
    )
    cell_count_error, quote_error, valid_item = read_summaries(image_directory / "a.csv")
    assert (
        "line 2: 4 cells" in cell_count_error
        and "line 3: a quotation mark" in quote_error
        and valid_item[2] == "y"
    )


def test_read_examples_column_mapping_overrides_conventional_names(image_directory):
    (image_directory / "a.csv").write_text("Bild;Frage;Antwort;Label\nred.png;Was?;rot;leicht\n")
    column_mapping = {"image": "bild", "question": "Frage", "answer": "Antwort"}
    [example] = read_examples(image_directory / "a.csv", ReadOptions(column_mapping))
    assert (example.answer, example.metadata) == ("rot", {"Label": "leicht"})
    assert "--column question=NAME" in read_summaries(image_directory / "a.csv")[0]
    with pytest.raises(BadInput, match="no row has the column 'Tipp'"):
        read_summaries(image_directory / "a.csv", columns=column_mapping | {"hint": "Tipp"})


def test_read_examples_workbook_yields_formatted_cells_and_embedded_images(image_directory):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this file"])
    sheet = workbook.create_sheet("Data")
    extra_rows = [[3, "red.png", "Share?", None, 0.07], [4, None, "Pasted?", None, 6.0]]
    for cells in [
        ["Our examples"],
        [],
        *TABLE,
        *extra_rows,
        [5, "red.png", "Half?", None, datetime.date(2024, 1, 2)],
    ]:
        sheet.append(cells)
    sheet["E6"].number_format = "0%"
    sheet.add_image(WorksheetImage(image_directory / "green.png"), "B7")
    workbook.save(image_directory / "a.xlsx")
    *valid_items, error = read_summaries(image_directory / "a.xlsx")
    assert valid_items == [*EXPECTED, ("3", "Share?", "7%"), ("4", "Pasted?", "6")]
    assert error.startswith("row 8: the answer is stored as a date")
    assert list(read_examples(image_directory / "a.xlsx"))[3].problem.images == (
        normalise(make_image("green")),
    )
    workbook.create_sheet("Test").append(TABLE[0])
    workbook.save(image_directory / "a.xlsx")
    with pytest.raises(BadInput, match="--sheet: Data, Test"):
        read_summaries(image_directory / "a.xlsx")
    assert read_summaries(image_directory / "a.xlsx", sheet="Data")[:2] == EXPECTED


def test_read_examples_parquet_class_labels_resolve_to_names(image_directory):
    features = {"image": {"_type": "Image"}, "labels": {"_type": "ClassLabel", "names": ["rust", "healthy"]}}
    rows = [
        {
            "image_file_path": "/gone.jpg",
            "image": {"bytes": make_image(colour), "path": "gone.jpg"},
            "labels": label,
        }
        for colour, label in [("red", 0), ("green", 1), ("blue", -1)]
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows, metadata=metadata), image_directory / "a.parquet"
    )
    rust, healthy, unlabelled = read_summaries(image_directory / "a.parquet", question="State?")
    assert (rust[1:], healthy[1:]) == (("State?", "rust"), ("State?", "healthy"))
    assert unlabelled.startswith("row 3: the answer is missing")


def test_read_examples_label_directories_become_answers(tmp_path):
    for name, colour in {
        "train/cat/1.PNG": "red",
        "train/dog/2.jpg": "blue",
        "test/cat/3.png": "green",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(make_image(colour))
    for system_file in ("._1.PNG", "Thumbs.db"):
        (tmp_path / "train/cat" / system_file).write_text("litter")
    with pytest.raises(BadInput, match="--question"):
        read_summaries(tmp_path)
    original_items = read_summaries(tmp_path, question="What?")
    assert [item[2] for item in original_items] == ["cat", "dog"]
    assert len(read_summaries(tmp_path, question="What?", split="test")) == 1
    (tmp_path / "train/cat").rename(tmp_path / "train/ape")
    assert read_summaries(tmp_path, question="What?")[0] == (original_items[0][0], "What?", "ape")


def write_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(make_image())


def test_read_examples_generic_image_directory_is_not_a_label(tmp_path):
    write_images(tmp_path, "1.png", "images/2.png", "images/train/3.png", "images/cat/4.png")
    items = read_summaries(tmp_path, question="What?")
    assert [item[2] for item in items if not isinstance(item, str)] == ["cat"]
    assert sum("not in a label directory" in item for item in items) == 3


def test_read_examples_extra_directory_still_excludes_test_split(tmp_path):
    write_images(tmp_path, "train/cat/1.png", "test/dog/2.png", "docs/3.png")
    assert [item[2] for item in read_summaries(tmp_path, question="What?")] == ["cat"]


@pytest.mark.parametrize("name", ["part-0000{}-7c1e.c000.snappy.parquet", "part.{}.parquet"])
def test_read_examples_spark_or_dask_part_names_are_all_read(tmp_path, name):
    for part in "01":
        table = pyarrow.table({"id": [part], "image": [make_image()], "question": ["Q"], "answer": ["a"]})
        pyarrow.parquet.write_table(table, tmp_path / name.format(part))
    assert [item[0] for item in read_summaries(tmp_path)] == ["0", "1"]


def test_read_examples_embedded_image_belongs_to_most_overlapped_row(image_directory, monkeypatch):
    def build_sized_frame(drawing, number, frame=SpreadsheetDrawing._picture_frame):
        """Add the image size, which Excel records and openpyxl omits."""
        image_frame = frame(drawing, number)
        image_frame.spPr.xfrm = Transform2D(ext=PositiveSize2D(900, 900))
        return image_frame

    monkeypatch.setattr(SpreadsheetDrawing, "_picture_frame", build_sized_frame)
    workbook = openpyxl.Workbook()
    for cells in [["question", "answer"], ["Colour?", "red"], ["Colour?", "blue"], ["Colour?", "green"]]:
        workbook.active.append(cells)
    for colour, top in {"red": 980, "blue": 2150, "green": 3020}.items():  # rows are 1,000 high
        start, end = (AnchorMarker(2, 0, *divmod(edge, 1000)) for edge in (top, top + 900))
        workbook.active.add_image(
            WorksheetImage(image_directory / f"{colour}.png"), TwoCellAnchor(_from=start, to=end)
        )
    workbook.save(image_directory / "a.xlsx")
    items = list(read_examples(image_directory / "a.xlsx"))
    assert [example.problem.images for example in items] == [
        (normalise(make_image(colour)),) for colour in ("red", "blue", "green")
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.xlsx", "a.parquet", "a.xls"])
@pytest.mark.parametrize("content", [b"", b'[{"question": "cut'])
def test_read_examples_unreadable_file_error_names_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=name):
        read_summaries(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_open_source_large_file_uses_bounded_memory(image_directory, name):
    rows = [
        {"id": index, "image": "red.png", "question": "Q" * 20_000, "answer": "a"} for index in range(400)
    ]
    texts = {
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.json": json.dumps({"data": rows}),
        "a.csv": format_csv([list(rows[0]), *(row.values() for row in rows)]),
    }
    (image_directory / name).write_text(texts[name])
    next(read_examples(image_directory / name))  # imports the reader
    tracemalloc.start()
    try:
        assert (
            sum(
                not isinstance(item, RowError)
                for item in open_source(image_directory / name, ReadOptions()).iter_records()
            )
            == 400
        )
        assert tracemalloc.get_traced_memory()[1] < len(texts[name]) / 4
    finally:
        tracemalloc.stop()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(JSON, max_size=5), st.integers(1, 9), st.sampled_from([None, 2]))
def test_json_stream_any_chunk_size_yields_same_values(values, chunk_size, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "CHUNK_CHARACTERS", chunk_size)
        assert (
            list(json_files._JSONStream(io.StringIO(json.dumps(values, indent=indent)), "a").iter_values())
            == values
        )
