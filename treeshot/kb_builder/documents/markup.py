"""Parse HTML, and Markdown rendered as HTML, into paragraphs and images with their headings."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat

from bs4 import BeautifulSoup, Tag, UnusualUsageWarning
from bs4.element import NavigableString

from treeshot.errors import BadInput
from treeshot.kb_builder.documents import commonmark
from treeshot.kb_builder.documents.image_collector import ImageCollector
from treeshot.kb_builder.documents.splitting import Outline
from treeshot.kb_builder.readers.work_limit import WorkLimit
from treeshot.store.documents import MAX_HEADING_CHARACTERS, MAX_URL_CHARACTERS, Passage

_IGNORED_SELECTOR = """head, script, style, template, noscript, nav, svg, iframe, select, body > footer, a.headerlink,
    [hidden]:not([hidden=until-found]), [role=navigation], [role=contentinfo], [role=banner]"""
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_HEADING_TAGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_PARAGRAPH_TAGS = {"p", "div", "section", "article", "main", "aside", "header", "footer", "blockquote", "hr"}
_PARAGRAPH_TAGS |= {"ul", "ol", "dl", "figure", "details", "table", "address", "fieldset", "center"}
_LINE_TAGS = {"br", "li", "dt", "dd", "tr", "summary", "caption", "figcaption", "legend"}
_INLINE_FORMATS = {"sup": "^{}", "sub": "_{}", "del": "~~{}~~", "s": "~~{}~~", "strike": "~~{}~~"}
_SEMANTIC_TAGS = {*_HEADING_TAGS, *_PARAGRAPH_TAGS, *_LINE_TAGS, *_INLINE_FORMATS, "img", "pre", "td", "th"}
_CELL_TAGS = ["td", "th"]
_NESTING_MESSAGE = "its elements are nested too deeply"
_MAX_SPAN = 50
_MAX_CAPTION_CHARACTERS = 1000
_BASE_CHARACTERS = 100_000
_MAX_EXPANSION = 20
_BASE_DEPTH_SUM = 10_000_000


def read_markdown(text: str, collector: ImageCollector) -> tuple[list[Passage], str]:
    return read_html(commonmark.render_html(text), collector)


def read_html(markup: str, collector: ImageCollector) -> tuple[list[Passage], str]:
    """Return the passages of `markup`, and its canonical URL or an empty string."""
    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        page = _BoundedSoup(markup)
    canonical = page.select_one("link[rel=canonical][href^='http' i]")
    title_element = page.select_one("head > title")
    title = " ".join(title_element.get_text().split()) if title_element else ""
    limit = WorkLimit(
        _BASE_CHARACTERS + _MAX_EXPANSION * len(markup),
        f"its tables or nested elements expand to more than {_MAX_EXPANSION} times its size: "
        "reduce rowspan, colspan, the length of column names or the nesting",
    )
    reader = _HtmlReader(_PageContext(collector, Outline(title), limit))
    if (
        len(title) > MAX_HEADING_CHARACTERS
    ):  # the heading is truncated, so the full title is stored once as text
        reader.blocks.append(Passage(title))
    url = str(canonical["href"]).strip() if canonical else ""
    for ignored_element in [*page.select(_IGNORED_SELECTOR), *page.find_all(style=_HIDDEN_STYLE)]:
        ignored_element.clear()  # removing it would search its siblings each time
        ignored_element.name = "span"
    try:
        reader.read_children(page)
    except RecursionError:
        raise BadInput(_NESTING_MESSAGE) from None
    reader.close_section(0)
    return reader.blocks, url if len(url) <= MAX_URL_CHARACTERS else ""


class _BoundedSoup(BeautifulSoup):
    """Appending a node takes time in proportion to its depth, so the sum of the elements' depths is limited."""

    def __init__(self, markup: str) -> None:
        self._limit = WorkLimit(_BASE_DEPTH_SUM + _MAX_EXPANSION * len(markup), _NESTING_MESSAGE)
        super().__init__(markup, "lxml", huge_tree=True)  # otherwise lxml drops text or images over 10 MB

    def pushTag(self, tag: Tag) -> None:
        self._limit.add_cost(len(self.tagStack))
        super().pushTag(tag)


@dataclass(slots=True)
class _PageContext:
    """The state that the readers of one page share."""

    image_collector: ImageCollector
    outline: Outline
    limit: WorkLimit
    """In characters read or written."""
    captions: list[str] = field(default_factory=lambda: [""])
    """A stack with the caption of each open `<figure>`."""


class _HtmlReader:
    def __init__(self, context: _PageContext) -> None:
        self.blocks: list[Passage] = []
        self._context = context
        self._outline = context.outline
        self._charge_work = context.limit.add_cost
        self._text_fragments: list[str] = []
        self._empty_section: tuple[int, str] | None = None
        """The level and text of the last heading, while its section is empty."""

    def read_children(self, element: Tag) -> None:
        """Read the children of `element`. Styling tags are handled iteratively: old pages leave many unclosed."""
        pending_nodes = element.contents[::-1]
        while pending_nodes:
            child = pending_nodes.pop()
            self._charge_work(len(child) if isinstance(child, NavigableString) else 1)
            if isinstance(child, Tag) and child.name in _SEMANTIC_TAGS:
                self._read_element(child)
            elif isinstance(child, Tag):
                pending_nodes += child.contents[::-1]
            elif type(child) is NavigableString:  # not a comment or a declaration
                self._text_fragments.append(re.sub(r"\s+", " ", child))

    def close_section(self, level: int) -> None:
        """End the sections at `level` or deeper. An empty section's heading becomes text, so it is not lost."""
        self._end_paragraph()
        if self._empty_section and self._empty_section[0] >= level:
            depth, heading = self._empty_section
            self._outline.enter_section(depth, "")
            self._add_block(Passage(heading))

    def _read_element(self, tag: Tag) -> None:
        if (
            tag.name in _HEADING_TAGS
            and len(heading := self._read_inline_text(tag)) <= MAX_HEADING_CHARACTERS
        ):
            self._open_section(int(tag.name[1]), heading)
        elif tag.name == "img":
            self._read_image(tag)
        elif tag.name == "pre":
            self._end_paragraph()
            self._add_block(Passage(self._get_text(tag)))
        elif tag.name == "figure":
            self._read_figure(tag)
        elif tag.name == "table" and self._is_data_table(tag):
            self._read_table(tag)
        elif tag.name in _INLINE_FORMATS:
            self._text_fragments.append(_INLINE_FORMATS[tag.name].format(self._read_inline_text(tag)))
        elif tag.name in _PARAGRAPH_TAGS or tag.name in _HEADING_TAGS:
            self._end_paragraph()
            self.read_children(tag)
            self._end_paragraph()
        else:
            separator = "\n" if tag.name in _LINE_TAGS else " "
            self._text_fragments.append(separator + (_format_list_marker(tag) if tag.name == "li" else ""))
            self.read_children(tag)
            self._text_fragments.append(separator)

    def _get_text(self, tag: Tag) -> str:
        text = tag.get_text()
        self._charge_work(len(text))
        return text

    def _find_descendant(self, tag: Tag, names: Collection[str]) -> Tag | None:
        for descendant in tag.descendants:
            self._charge_work(1)
            if isinstance(descendant, Tag) and descendant.name in names:
                return descendant
        return None

    def _read_figure(self, figure: Tag) -> None:
        caption_element = self._find_descendant(figure, ["figcaption"])
        caption = " ".join(self._get_text(caption_element).split()) if caption_element else ""
        self._context.captions.append(caption[:_MAX_CAPTION_CHARACTERS])
        self._end_paragraph()
        self.read_children(figure)
        self._end_paragraph()
        self._context.captions.pop()

    def _open_section(self, level: int, heading: str) -> None:
        if heading:
            self.close_section(level)
            self._outline.enter_section(level, heading)
            self._empty_section = level, heading

    def _read_inline_text(self, tag: Tag) -> str:
        """Return the text of `tag` as one line, and append its images to `blocks`."""
        reader = _HtmlReader(self._context)
        reader.read_children(tag)
        reader.close_section(0)
        self.blocks += [block for block in reader.blocks if block.image]
        text = " ".join(word for block in reader.blocks for word in block.text.split())
        self._charge_work(len(text))
        return text

    def _read_image(self, tag: Tag) -> None:
        alt = " ".join(str(tag.get("alt") or tag.get("title") or "").split())
        link = str(tag.get("data-src") or tag.get("src") or "").strip()
        if passage := link and self._context.image_collector.load_linked_image(link):
            caption = dict.fromkeys([alt, self._context.captions[-1]])
            self._end_paragraph()
            self._add_block(replace(passage, text="\n".join(caption).strip()[:_MAX_CAPTION_CHARACTERS]))
        else:
            self._text_fragments.append(f" {alt} ")

    def _is_data_table(self, table: Tag) -> bool:
        """Return False for a layout table, or a table with nested cells or with text outside its cells."""
        if self._find_descendant(table, ["table", *_HEADING_TAGS]):
            return False
        rows = table.find_all("tr")
        if any(self._find_descendant(row, ["tr"]) for row in rows):
            return False
        cells = [cell for row in rows for cell in row.find_all(_CELL_TAGS)]
        if any(self._find_descendant(cell, _CELL_TAGS) for cell in cells):
            return False
        cell_text = "".join(part.get_text() for part in filter(None, [table.caption, *cells]))
        return "".join(cell_text.split()) == "".join(table.get_text().split())

    def _read_table(self, table: Tag) -> None:
        """Add `table` as text. Each row repeats the column names, so that it is meaningful after splitting."""
        self._end_paragraph()
        rows = [row for row in table.find_all("tr") if row.get_text().strip() or row.find("img")]
        grid = list(self._expand_cells(rows))
        head_rows = {
            id(row) for head in table.find_all("thead", recursive=False) for row in head.find_all("tr")
        }
        header_row_count = next(
            (index for index, row in enumerate(rows) if row.find("td") and id(row) not in head_rows), 0
        )
        names = [
            " ".join(dict.fromkeys(filter(None, column)))
            for column in zip(*grid[:header_row_count], strict=False)
        ]
        if table.caption:
            self._outline.enter_section(len(_HEADING_TAGS) + 1, self._read_inline_text(table.caption))
        names = names if any(names) else []
        self._charge_work(
            sum(
                len(name)
                for cells in grid[header_row_count:]
                for name, cell in zip(names, cells, strict=False)
                if cell
            )
        )
        self._add_block(Passage("\n".join(_format_row(names, cells) for cells in grid[header_row_count:])))
        self._outline.enter_section(len(_HEADING_TAGS) + 1, "")

    def _expand_cells(self, rows: Sequence[Tag]) -> Iterator[list[str]]:
        """Yield the cell texts of each row. A cell is repeated in every row and column that it spans."""
        spanning_cells: dict[int, dict[int, str]] = {}
        for row_index, row in enumerate(rows):
            cells = spanning_cells.pop(row_index, {})
            column = 0
            for cell in row.find_all(_CELL_TAGS):
                text = self._read_inline_text(cell)
                row_span = min(_parse_span(cell, "rowspan"), len(rows) - row_index)
                column_span = _parse_span(cell, "colspan")
                self._charge_work(row_span * column_span * (len(text) + len(" | ")))
                for _ in range(column_span):
                    while column in cells:
                        column += 1
                    cells[column] = text
                    for row_offset in range(1, row_span):
                        spanning_cells.setdefault(row_index + row_offset, {})[column] = text
            width = max(cells, default=-1) + 1
            self._charge_work(width - len(cells))
            yield [cells.get(column, "") for column in range(width)]

    def _end_paragraph(self) -> None:
        self._charge_work(len(self._text_fragments))
        lines = (" ".join(line.split()) for line in "".join(self._text_fragments).split("\n"))
        text = "\n".join(filter(None, lines))
        if not re.fullmatch(r"-|\d+\.", text):  # a list marker is kept for the item's first paragraph
            self._text_fragments.clear()
            self._add_block(Passage(text))

    def _add_block(self, block: Passage) -> None:
        if block.image or block.text.strip():
            self.blocks.append(replace(block, heading=str(self._outline)))
            self._empty_section = None


def _format_row(names: Sequence[str], cells: Sequence[str]) -> str:
    if not names:
        return " | ".join(cells)
    named_cells = zip(chain(names, repeat("")), cells, strict=False)
    return "; ".join(dict.fromkeys(f"{name}: {cell}" if name else cell for name, cell in named_cells if cell))


def _format_list_marker(item: Tag) -> str:
    if not item.parent or item.parent.name != "ol":
        return "- "
    previous = item.find_previous_sibling("li")
    attribute_value = str(item.get("value") or ("" if previous else item.parent.get("start", "")))
    next_number = int(str(previous.get("value", "0"))) + 1 if previous else 1
    item["value"] = attribute_value if re.fullmatch(r"[0-9]{1,9}", attribute_value) else str(next_number)
    return f"{item['value']}. "


def _parse_span(cell: Tag, name: str) -> int:
    attribute_value = str(cell.get(name, ""))
    return min(int(attribute_value), _MAX_SPAN) if re.fullmatch(r"[1-9][0-9]{0,5}", attribute_value) else 1
