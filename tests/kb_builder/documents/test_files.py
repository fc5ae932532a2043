import base64
import io
import re

import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import harness
from tests.support.documents import make_pdf, make_photo, make_scanned_page
from tests.support.fakes import make_image
from treeshot.errors import BadInput
from treeshot.kb_builder.documents import files, image_collector
from treeshot.kb_builder.documents import pdf as pdfs
from treeshot.kb_builder.documents.image_collector import SCANNED, ImageCollector
from treeshot.kb_builder.documents.markup import read_html, read_markdown
from treeshot.kb_builder.documents.splitting import split_blocks

LONG_LINE = "The pump must be primed with clean water before it is started, or else the"
NOTES = "Pumps\n\nPrime the pump at the café.\n\n泵必须先注水。\n"
DETERMINISTIC_SETTINGS = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.fixture
def read_passages(write_file, document_directory):
    def read_passages(name, content, encoding=None):
        [file] = files.find_files([write_file(name, content)])
        read_passages.collector = ImageCollector(file.path.parent, document_directory.resolve(), 48)
        return split_blocks(
            files.parse_file(file, file.read_content(), read_passages.collector, encoding)[0], 600
        )

    return read_passages


def list_sections(passages):
    return [(passage.heading, passage.text) for passage in passages]


@pytest.mark.parametrize("name", ["notes.txt", "notes.md"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_parse_file_line_endings_nbsp_and_bom_do_not_change_passages(read_passages, name, ending):
    assert read_passages(name, "\ufeff" + NOTES.replace("\n", ending).replace(" ", "\xa0")) == read_passages(
        name, NOTES
    )


@pytest.mark.parametrize("encoding", ["utf-16", "gb18030"])
def test_parse_file_non_utf8_text_requires_explicit_encoding(read_passages, encoding):
    with pytest.raises(BadInput, match="with --encoding"):
        read_passages("notes.txt", NOTES.encode(encoding))
    assert list_sections(read_passages("notes.txt", NOTES.encode(encoding), encoding)) == [
        ("Pumps", "Prime the pump at the café.\n泵必须先注水。")
    ]


def test_parse_file_html_with_declared_charset_is_decoded(read_passages):
    page = "<meta charset=gbk><p>泵必须先注水。</p>"
    assert list_sections(read_passages("page.html", page.encode("gbk"))) == [("", "泵必须先注水。")]


def test_parse_file_markdown_keeps_headings_lists_code_and_unknown_tags(read_passages):
    text = (
        "---\ntitle: Manual\n---\n# Pumps\n## Care\n3. Drain it\n4. Dry a List<String>\n\n"
        "## Code\n```\nif a < b:\n    stop()\n```\n## Spares\n"
    )
    assert list_sections(read_passages("a.md", text)) == [
        ("Manual > Pumps > Care", "3. Drain it\n4. Dry a List<String>"),
        ("Manual > Pumps > Code", "if a < b:\n    stop()"),
        ("Manual > Pumps", "Spares"),
    ]


def test_parse_file_html_table_rows_include_column_names(read_passages):
    table = """<table><tr><th>Model<th>Size<th>Flow<tr><td rowspan=2>P1<td>S<td>5 m<sup>3</sup>
        <tr><td>L<td>9</table>"""
    assert list_sections(read_passages("a.html", table)) == [
        ("", "Model: P1; Size: S; Flow: 5 m^3\nModel: P1; Size: L; Flow: 9")
    ]


def test_parse_file_html_invisible_elements_are_omitted(read_passages):
    page = """<title>Shop</title><style>p {}</style><nav>Home</nav><script>track()</script><!-- draft -->
        <p hidden>old</p><p style="display: none">older</p><p>Fish &amp; chips</p><footer>©</footer>"""
    assert list_sections(read_passages("a.html", page)) == [("Shop", "Fish & chips")]


def test_parse_file_html_unclosed_tags_lose_no_text(read_passages):
    page = "".join(f"<font size=2>Line {index}.<br>" for index in range(2000))
    assert re.findall(r"\d+", " ".join(passage.text for passage in read_passages("old.html", page))) == [
        *map(str, range(2000))
    ]


def test_parse_file_linked_image_has_caption_and_surroundings(read_passages, write_file):
    write_file("img/red seal.png", make_photo())
    write_file("img/bullet.png", make_image())
    text = "# Seals\nBefore it.\n\n![A worn seal](img/red%20seal.png) ![](img/bullet.png)\n\nAfter it."
    [image_passage] = [passage for passage in read_passages("a.md", text) if passage.image]
    assert (image_passage.heading, image_passage.text, image_passage.original) == (
        "Seals",
        "A worn seal",
        make_photo(),
    )
    assert image_passage.surroundings == "Before it.\nA worn seal\nAfter it."


def test_parse_file_large_inline_image_is_kept_with_following_text(read_passages):
    data = make_image("red", (2100, 1400), "BMP")
    page = f"<img src='data:image/bmp;base64,{base64.b64encode(data).decode()}'><p>After it.</p>"
    assert [(passage.original == data, passage.text) for passage in read_passages("a.html", page)] == [
        (True, ""),
        (False, "After it."),
    ]


@pytest.mark.parametrize(
    "link", ["../private.png", "..%2Fprivate.png", "..\\private.png", "link.png", "{path}", "file://{path}"]
)
def test_parse_file_image_outside_root_directory_is_skipped(read_passages, document_directory, link):
    (private_path := document_directory.parent / "private.png").write_bytes(make_photo())
    (document_directory / "link.png").symlink_to(private_path)
    passages = read_passages("a.html", f"<p>Text.</p><img src='{link.format(path=private_path)}'>")
    assert (list_sections(passages), len(read_passages.collector.skip_reasons)) == ([("", "Text.")], 1)


async def test_parse_file_external_references_are_not_fetched(read_passages, document_directory):
    (private_path := document_directory.parent / "private.txt").write_text("A secret.")
    async with harness.run_upstream() as server:
        page = f"""<?xml version="1.0"?><!DOCTYPE html SYSTEM "{server.url}/a.dtd" [
            <!ENTITY inner SYSTEM "{private_path.as_uri()}">]><html><link rel=stylesheet href="{server.url}/a.css">
            <p>&inner;</p><iframe src="{server.url}"></iframe><img src="{server.url}/a.png" alt="A pump"></html>"""
        text = " ".join(passage.text for passage in read_passages("a.xhtml", page))
        async with harness.aiohttp.ClientSession() as client:
            await client.get(f"{server.url}/afterwards")
    assert [request.request_line for request in server.requests] == ["GET /afterwards"]
    assert "A pump" in text
    assert "secret" not in text
    assert "a URL is never fetched" in read_passages.collector.skip_reasons[0]


def test_parse_file_pdf_returns_pages_headings_and_figures(read_passages):
    first_page = [("Pumps", 18), LONG_LINE, "seal burns.", make_photo(), "Figure 1: a worn seal"]
    passages = read_passages(
        "a.pdf", make_pdf(first_page, [("阀门", 18), "", "阀门必须每年检查一次。", "手柄应当转动灵活。"])
    )
    assert [(passage.page, passage.heading, passage.text, bool(passage.image)) for passage in passages] == [
        (1, "Pumps", f"Pumps\n{LONG_LINE} seal burns.\nFigure 1: a worn seal", False),
        (1, "Pumps", "Figure 1: a worn seal", True),
        (2, "阀门", "阀门\n阀门必须每年检查一次。\n手柄应当转动灵活。", False),
    ]
    assert "seal burns." in passages[1].surroundings


def test_parse_file_scanned_pages_are_kept_and_blank_pages_dropped(read_passages):
    pages = [PIL.Image.open(io.BytesIO(data)) for data in (make_scanned_page(), make_photo())]
    pages[0].save(tiff_buffer := io.BytesIO(), "TIFF", save_all=True, append_images=pages[1:])
    assert [
        (passage.page, passage.surroundings)
        for passage in read_passages("a.pdf", make_pdf([], [make_scanned_page()]))
    ] == [(2, SCANNED)]
    assert [
        (passage.page, passage.surroundings) for passage in read_passages("a.tif", tiff_buffer.getvalue())
    ] == [(1, SCANNED), (2, SCANNED)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", make_pdf(["Text."], password="x"), "encrypted"),
        ("a.pdf", make_pdf(["Text."])[:300], "damaged"),
        ("a.pdf", b"<html>Please log in</html>", "not a PDF"),
        ("a.pdf", b"", "not a PDF"),
        ("a.png", make_photo()[:60], "damaged"),
        ("a.txt", make_photo(), "not UTF-8"),
        ("a.html", make_photo(), "not UTF-8 text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parse_file_invalid_content_is_rejected_with_cause(read_passages, name, content, cause):
    with pytest.raises(BadInput, match=cause):
        read_passages(name, content)


def test_parse_file_over_limit_is_rejected_with_limit(read_passages, write_file, monkeypatch):
    with write_file("huge.txt", "").open("wb") as large_file:
        large_file.truncate((50 << 20) + 1)
    with pytest.raises(BadInput, match="larger than 50 MB"):
        next(files.find_files([write_file("small.txt", "").with_name("huge.txt")])).read_content()
    monkeypatch.setattr(pdfs, "MAX_PAGES", 1)
    with pytest.raises(BadInput, match="more than 1 pages"):
        read_passages("a.pdf", make_pdf(["One."], ["Two."]))
    monkeypatch.setattr(image_collector, "MAX_BYTES", len(make_photo()))
    write_file("a.png", make_photo())
    write_file("b.png", make_photo())
    assert len(read_passages("a.md", "![](a.png) ![](./a.png)")) == 1  # decoded and counted once
    with pytest.raises(BadInput, match="its images total more than"):
        read_passages("a.md", "![](a.png) ![](b.png)")


TAGS = "p div h1 h3 ul ol li table tr td th thead caption pre sup b figure figcaption br"
HTML = [f"<{slash}{tag}>" for tag in TAGS.split() for slash in ("", "/")] + [
    "<td colspan=2 rowspan=2>",
    "<img src=x>",
]
MARKDOWN = ["\n", "\n\n", "\n# ", "\n### ", "\n- ", "\n  1. ", "\n> ", "\n    ", "**", "`", "\n---\n", "<br>"]


@pytest.mark.parametrize(("reader", "fragments"), [(read_html, HTML), (read_markdown, MARKDOWN)])
@settings(DETERMINISTIC_SETTINGS, max_examples=200)
@given(st.data())
def test_read_markup_random_tags_lose_no_words(tmp_path_factory, reader, fragments, data):
    fragment_groups = data.draw(
        st.lists(st.lists(st.sampled_from(fragments), max_size=3), min_size=1, max_size=10)
    )
    text = "".join(f"{''.join(group)} w{index} " for index, group in enumerate(fragment_groups))
    directory = tmp_path_factory.getbasetemp()
    passages = split_blocks(reader(text, ImageCollector(directory, directory, 48))[0], 100)
    assert set(re.findall(r"w\d+", str(list_sections(passages)))) == set(re.findall(r"w\d+", text))


@pytest.mark.parametrize(
    ("head", "encoding"),
    [("<meta charset=ISO-8859-1>", "cp1252"), ("<meta charset=cp1251>", "utf-8"), ("", "utf-16")],
)
def test_parse_file_html_uses_declared_encoding_unless_valid_utf8(read_passages, head, encoding):
    assert list_sections(read_passages("a.html", f"{head}<p>A “crêpe”.</p>".encode(encoding))) == [
        ("", "A “crêpe”.")
    ]


def test_parse_file_html_undeclared_non_utf8_encoding_is_rejected(read_passages):
    with pytest.raises(BadInput, match="with --encoding"):
        read_passages("a.html", "<p>Привет, мир</p>".encode("cp1251"))


@pytest.mark.parametrize("line", ["<your-key>", "<title> names the page.", "<Select>\nPick one\n</Select>"])
def test_parse_file_markdown_unknown_block_tag_stays_text(read_passages, line):
    sections = list_sections(read_passages("a.md", f"{line}\n\nLast one.\n".encode()))
    assert sections == [("", f"{' '.join(line.split())}\nLast one.")]
