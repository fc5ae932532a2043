"""A populated collection for the export tests."""

import pytest

from tests.support.example_queries import SELECT_EXAMPLES
from tests.support.fakes import make_image
from treeshot.store import collections

SPECIAL_CHARACTERS = "../../x'); DROP TABLE treeshot.examples; --\r\n\\! echo $$ :name %s \\' 名"


@pytest.fixture
def stored_rows(kb, write_jsonl, image_directory, sql, database):
    (image_directory / "large.bmp").write_bytes(make_image("red", (1100, 8), "BMP"))
    kb(
        "import",
        write_jsonl(
            {
                "id": SPECIAL_CHARACTERS,
                "question": SPECIAL_CHARACTERS,
                "answer": SPECIAL_CHARACTERS,
                "solution": SPECIAL_CHARACTERS,
                SPECIAL_CHARACTERS: [SPECIAL_CHARACTERS, None],
            },
            {"id": "two", "images": ["large.bmp", "blue.png"], "image": None, "answers": ["a", "b", "b"]},
            {"id": "marked", "question": "Which?\n<image1>", "choices": ["B", "A"], "answer": 0},
        ),
    )
    sql(
        "UPDATE treeshot.examples SET reasoning = 'Why.', reasoning_model = 'm', reasoning_score = 0.7 WHERE id = 'two'"
    )
    sql("UPDATE treeshot.examples SET reasoning_model = 'tried' WHERE id = 'marked'")
    sql(
        """INSERT INTO treeshot.examples (id, question, choices, answer, metadata)
        VALUES (' sql ', '<image> As typed ', ARRAY['A. x', 'B. y'], 'B. y', '{"answer": 1, "metadata": {}}')"""
    )
    sql("UPDATE treeshot.examples SET answer = answer || '!' WHERE id = %s", SPECIAL_CHARACTERS)
    collections.set_defaults(database, "default", {"shots": 2})
    assert len(sql(SELECT_EXAMPLES)) == 4
    return sql(SELECT_EXAMPLES)
