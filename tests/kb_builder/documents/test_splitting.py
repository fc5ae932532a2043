"""Paragraph unwrapping and text chunking."""

from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.kb_builder.documents.splitting import count_bytes, split_paragraphs, split_text

LONG_LINE = "The pump must be primed with clean water before it is started, or else the"
DETERMINISTIC_SETTINGS = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def test_split_paragraphs_wrapped_lines_are_joined_except_list_items():
    chinese = "水泵在启动之前必须先注满清水，否则机械密"
    assert split_paragraphs(f"{LONG_LINE}\nseal burns.\n\n{chinese}\n封会烧坏。\n\n- oil\n- grease") == [
        f"{LONG_LINE} seal burns.",
        f"{chinese}封会烧坏。",
        "- oil\n- grease",
    ]


def test_split_text_chinese_splits_between_sentences():
    sentences = [f"第{index}号水泵在启动之前必须先注满清水。" for index in range(60)]
    chunks = split_text("".join(sentences), 200)
    assert "".join(chunks) == "".join(sentences)
    assert all(100 < count_bytes(chunk) <= 200 and chunk.endswith("。") for chunk in chunks[:-1])


@DETERMINISTIC_SETTINGS
@given(st.text("ab 水。.\n😀é", max_size=300), st.integers(1, 400), st.integers(100, 700))
def test_split_text_any_input_keeps_characters_within_limit(text, repeats, limit):
    chunks = split_text(text * (repeats if repeats % 20 == 0 else 3), limit)
    assert "".join("".join(chunks).split()) == "".join(text.split()) * (repeats if repeats % 20 == 0 else 3)
    assert all(0 < count_bytes(chunk) <= limit for chunk in chunks)
