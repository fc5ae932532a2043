"""Render Markdown as HTML in a number of parser steps that is linear in its length."""

import html
import re
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.parser_inline import ParserInline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from treeshot.errors import BadInput
from treeshot.kb_builder.readers.work_limit import WorkLimit

_MAX_NESTING = 100
_MAX_REFERENCE_LINES = 100
_BASE_STEPS = 20_000
_STEPS_PER_CHARACTER = 4
_URL_CHARACTERS_PER_STEP = 16

_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*\n([\w#-]+[ \t]*[:=].*?)\n\1[ \t]*\n", re.DOTALL)
_TITLE = re.compile(r"^title[ \t]*[:=](.*)$", re.MULTILINE)
_INLINE_TAGS = "a|b|br|code|del|em|font|i|img|ins|kbd|li|mark|ol|p|s|small|span|strong|sub|sup|u|ul"
_BLOCK_TAGS = (
    "h[1-6]|div|section|article|main|aside|header|footer|blockquote|hr|dl|figure|details|table|address|fieldset"
    "|center|dt|dd|tr|summary|caption|figcaption|legend|strike|pre|td|th|thead|tbody|script|style|picture|video"
    "|iframe|svg|nav"
)
_INLINE_HTML = re.compile(rf"<!--|</?(?:{_INLINE_TAGS})[\s/>]", re.IGNORECASE)
_BLOCK_HTML = re.compile(rf"<!--|</?(?:{_INLINE_TAGS}|{_BLOCK_TAGS})[\s/>]", re.IGNORECASE)


def render_html(text: str) -> str:
    """Return `text` as HTML, with the title of its front matter as `<title>`."""
    head = ""
    if front_matter := _FRONT_MATTER.match(text):
        title = _TITLE.search(front_matter[2])
        title_text = re.sub(r"""^["']|["']$""", "", title[1].strip()) if title else ""
        head = f"<title>{html.escape(title_text)}</title><pre>{html.escape(_TITLE.sub('', front_matter[2]))}</pre>"
        text = text[front_matter.end() :]
    body: str = _BoundedMarkdownParser(len(text)).render(text)
    return head + body


class _BoundedInlineParser(ParserInline):
    def __init__(self, limit: WorkLimit) -> None:
        super().__init__()
        self._limit = limit

    def skipToken(self, state: StateInline) -> None:
        """Count one step of the search for a closing bracket."""
        self._limit.add_cost(1)
        super().skipToken(state)


class _BoundedMarkdownParser(MarkdownIt):
    """Parses one document. Lookahead, tokens and copies of a reference's URL count against one limit."""

    def __init__(self, character_count: int) -> None:
        super().__init__()
        self._limit = WorkLimit(
            _BASE_STEPS + _STEPS_PER_CHARACTER * character_count,
            f"its Markdown needs more than {_STEPS_PER_CHARACTER} parser steps per character: "
            "put runs of unclosed or nested markup in a code block, or save it as .txt",
        )
        self._token_count = 0
        self._block_start = 0
        self.inline = _BoundedInlineParser(self._limit)
        self.configure("commonmark", {"maxNesting": _MAX_NESTING})
        self.enable(["table", "strikethrough"])
        parents = ["paragraph", "reference", "blockquote", "list"]
        self.block.ruler.before("table", "count_line", self._count_line, {"alt": parents})
        self.core.ruler.after("inline", "count_urls", self._count_urls)
        self.add_render_rule("link_open", lambda *_: "<a>")
        self.add_render_rule("html_inline", _render_html_or_text)
        self.add_render_rule("html_block", _render_html_or_text)

    def _count_line(self, state: StateBlock, line: int, _end_line: int, is_lookahead: bool) -> bool:
        """A block rule that matches only to end a link reference definition of over `_MAX_REFERENCE_LINES`."""
        self._limit.add_cost(1 + len(state.tokens) - self._token_count)
        self._token_count = len(state.tokens)
        # At maxNesting the parser silently drops the remaining lines. A list item adds two levels.
        if state.level >= _MAX_NESTING - 2:
            raise BadInput(
                f"its quotes and lists are nested too deeply (the limit is {_MAX_NESTING - 3} levels)"
            )
        if not is_lookahead:
            self._block_start = line
            return False
        return state.parentType == "reference" and line - self._block_start > _MAX_REFERENCE_LINES

    def _count_urls(self, state: Any) -> None:
        images = (child for token in state.tokens for child in token.children or () if child.type == "image")
        size = sum(len(value) for image in images for value in image.attrs.values())
        self._limit.add_cost(size // _URL_CHARACTERS_PER_STEP)


def _render_html_or_text(_renderer: Any, tokens: Sequence[Any], index: int, *_: Any) -> str:
    """Render a known HTML tag as is, and escape anything else, such as `List<String>`."""
    content: str = tokens[index].content
    if tokens[index].type == "html_inline":
        return content if _INLINE_HTML.match(content) else html.escape(content)
    return content if _BLOCK_HTML.match(content.lstrip()) else f"<p>{html.escape(content)}</p>"
