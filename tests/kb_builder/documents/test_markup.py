"""Reading a document takes work in proportion to its size, or the document is rejected."""

import pytest

from treeshot.errors import BadInput
from treeshot.kb_builder.documents.image_collector import ImageCollector
from treeshot.kb_builder.documents.markup import read_html, read_markdown
from treeshot.kb_builder.documents.splitting import split_blocks
from treeshot.store.documents import MAX_HEADING_CHARACTERS

MARKDOWN = {
    "image openers": "![a" * 2000,
    "link openers": "[a\n" * 2000,
    "CDATA openers": "a<![CDATA[" * 600,
    "autocompleted cells": "|a" * 300 + "\n" + "|-" * 300 + "\n" + "a\n" * 300,
    "lazy quote lines": "># a\nb\n" * 1000,
    "long image reference": f"[a]: {'b' * 5000}\n\n" + "![a] " * 1000,
}
HTML = {
    "spans": "<table>" + ("<tr>" + "<td rowspan=50 colspan=50>cell" * 5) * 50,
    "long column name": f"<table><tr><th>{'name ' * 1000}" + "<tr><td>1" * 500,
    "nested headings": "<h1><div>" * 30 + "word " * 100,
}


@pytest.fixture
def collector(tmp_path):
    return ImageCollector(tmp_path, tmp_path, 48)


@pytest.mark.parametrize("name", MARKDOWN)
def test_read_markdown_superlinear_input_is_rejected(collector, name):
    with pytest.raises(BadInput, match="parser steps per character"):
        read_markdown(MARKDOWN[name], collector)


def test_read_markdown_deep_nesting_is_rejected_not_dropped(collector):
    assert [passage.text for passage in read_markdown(">" * 97 + "Deep.", collector)[0]] == ["Deep."]
    with pytest.raises(BadInput, match="nested too deeply"):
        read_markdown(">" * 120 + "Deep.", collector)


def test_read_markdown_dense_valid_markup_is_read(collector):
    text = "|a|b|\n|-|-|\n" + "|1|2|\n" * 1500 + "\n" + "- [![x](y)](z) [[1, [2]], [3]]\n" * 500
    content = "\n".join(passage.text for passage in read_markdown(text, collector)[0])
    assert (content.count("a: 1; b: 2"), content.count("[[1, [2]], [3]]")) == (1500, 500)


@pytest.mark.parametrize("name", HTML)
def test_read_html_excessive_expansion_is_rejected(collector, name):
    with pytest.raises(BadInput, match="more than 20 times its size"):
        read_html(HTML[name], collector)


def test_read_html_thousands_of_unclosed_inline_elements_are_rejected(collector):
    with pytest.raises(BadInput, match="nested too deeply"):
        read_html("<b>a" * 10_000, collector)


def test_read_html_long_title_is_stored_once(collector):
    title = " ".join(f"w{index}" for index in range(4000))
    link = f"<link rel=canonical href='https://example.com/{'a' * 3000}'>"
    blocks, url = read_html(f"<title>{title}</title>{link}" + "<p>Text.</p>" * 100, collector)
    passages = split_blocks(blocks, 600)
    assert max(len(passage.heading) for passage in passages) == MAX_HEADING_CHARACTERS
    assert " ".join(passage.text for passage in passages).startswith(title)
    assert url == ""
