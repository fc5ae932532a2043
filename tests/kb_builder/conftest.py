import json

import pytest

from tests.support.fakes import make_image
from tests.support.kb_command import kb  # noqa: F401


@pytest.fixture
def image_directory(tmp_path):
    """A directory that contains red.png, green.png and blue.png."""
    for colour in ("red", "green", "blue"):
        (tmp_path / f"{colour}.png").write_bytes(make_image(colour))
    return tmp_path


@pytest.fixture
def write_jsonl(image_directory):
    """Return a function that writes rows with a default image and question. A string is written verbatim."""

    def write_rows(*rows, name="rows.jsonl"):
        default_fields = {"image": "red.png", "question": "Which?"}
        lines = [row if isinstance(row, str) else json.dumps(default_fields | row) for row in rows]
        (image_directory / name).write_text("\n".join(lines), encoding="utf-8")
        return image_directory / name

    return write_rows


@pytest.fixture
def make_rows(image_directory):
    """Return a factory of rows with ids 0 to 3, and images that depend on `shade`."""

    def build_rows(shade=0, **fields):
        for index in range(4):
            (image_directory / f"{shade}-{index}.png").write_bytes(make_image((shade, index, 0)))
        return [{"id": index, "image": f"{shade}-{index}.png", "answer": "x"} | fields for index in range(4)]

    return build_rows


@pytest.fixture
def run_import(kb, write_jsonl):  # noqa: F811
    def import_rows(rows, *flags, name="a.jsonl"):
        return kb("import", write_jsonl(*rows, name=name), "--no-embed", *flags)

    return import_rows
