"""`kb export` to a directory."""

import json
import os

import pytest

from tests.support.example_queries import SELECT_EXAMPLES
from treeshot.store import collections, examples


def test_export_reimported_preserves_every_field(kb, stored_rows, sql, database, tmp_path):
    output_directory = tmp_path / "deep" / "out"
    assert kb("export", output_directory).json["examples"] == 4
    assert {path.parent for path in (tmp_path / "deep").rglob("*.*")} == {
        output_directory,
        output_directory / "images",
    }
    assert kb("import", output_directory, "--no-embed").counts == {"unchanged": 4}
    collections.delete_collection(database, "default")
    assert kb("import", output_directory).counts == {"added": 4, "embedded": 4}
    assert sql(SELECT_EXAMPLES) == stored_rows and collections.get_defaults(database, "default") == {
        "shots": 2
    }


def test_export_nonempty_directory_is_replaced_only_if_it_is_an_export(
    kb, stored_rows, database, image_directory
):
    assert "neither empty nor an earlier export" in kb("export", image_directory).err
    kb("export", image_directory / "out")
    examples.delete_examples(database, "default", ["two"])
    assert kb("export", image_directory / "out").json["examples"] == 3
    assert len(os.listdir(image_directory / "out" / "images")) == 1  # noqa: PTH208
    assert "no collection named" in kb("export", image_directory / "other", "--collection", "typo").err


def test_export_over_export_of_another_collection_is_rejected(kb, stored_rows, write_jsonl, image_directory):
    kb("import", write_jsonl({"answer": "a"}), "--collection", "other", "--no-embed")
    kb("export", image_directory / "backup")
    assert (
        "earlier export of 'other'" in kb("export", image_directory / "backup", "--collection", "other").err
    )
    assert kb("import", image_directory / "backup", "--no-embed").counts == {"unchanged": 4}


def test_export_of_a_number_beyond_float_precision_can_be_repeated_and_imported(
    kb, run_import, make_rows, sql, image_directory
):
    run_import(make_rows())
    sql("""UPDATE treeshot.examples SET metadata = '{"v": 0.12345678901234567890}', hint = ' '""")
    assert [kb("export", image_directory / "out").status for _ in range(2)] == [0, 0]
    assert kb("import", image_directory / "out", "--no-embed").counts == {"unchanged": 4}
    assert sql("SELECT DISTINCT metadata ->> 'v' FROM treeshot.examples") == [("0.12345678901234567890",)]


@pytest.mark.parametrize("loss", ["emptied", "purged", "edited", "appended"])
def test_export_over_data_that_it_would_lose_is_rejected(
    kb, run_import, make_rows, database, image_directory, loss
):
    run_import(make_rows())
    kb("export", image_directory / "out")
    path = image_directory / "out" / "examples.jsonl"
    if loss == "emptied":
        examples.delete_examples(database, "default", list("0123"))
    elif loss == "purged":
        kb("delete", "0")
        kb("purge", "0", "--yes")
    elif loss == "edited":
        path.write_text(path.read_text().replace('"x"', '"corrected"', 1))
    else:
        path.write_text(path.read_text() + json.dumps({"image": "mine.png", "answer": "y"}))
    exported_text = path.read_text()
    result = kb("export", image_directory / "out")
    assert result.status == 1 and "--replace" in result.err
    assert (
        path.read_text() == exported_text and len(list((image_directory / "out" / "images").iterdir())) == 4
    )
    assert (
        kb("export", image_directory / "out", "--replace").status == 0 and path.read_text() != exported_text
    )


def test_export_after_a_correction_replaces_the_earlier_export(
    kb, run_import, make_rows, sql, image_directory
):
    run_import(make_rows(reasoning="Why."))
    for answer in ("y", "z"):
        sql("UPDATE treeshot.examples SET answer = %s", answer)
        assert kb("export", image_directory / "out").status == 0
    assert (image_directory / "out" / "examples.jsonl").read_text().count('"z"') == 4
