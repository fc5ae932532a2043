"""Parse the manual's Markdown pages."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[2]


@dataclass
class ManualPage:
    path: Path

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    @cached_property
    def text(self):
        return self.path.read_text(encoding="utf-8")

    @cached_property
    def _tree(self):
        return SyntaxTreeNode(MarkdownIt("commonmark").enable("table").parse(self.text))

    def find_nodes(self, *node_types):
        return [node for node in self._tree.walk() if node.type in node_types]

    def list_code_blocks(self, *languages):
        """Return `(language, code)` for each fenced block in one of `languages`."""
        return [(node.info, node.content) for node in self.find_nodes("fence") if node.info in languages]

    def list_links(self):
        return [node.attrs.get("href") or node.attrs["src"] for node in self.find_nodes("link", "image")]

    def list_anchors(self):
        """Return the anchors that GitHub generates for the headings."""
        titles = (node.children[0].content for node in self.find_nodes("heading"))
        return [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]

    def list_first_cells(self):
        """Return the text of the first cell of every table row."""
        return [row.children[0].children[0].content for row in self.find_nodes("tr")]


PAGES = [
    ManualPage(path)
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
]


def split_commands(script):
    """Yield `(command_line, arguments)` for each command of a shell script."""
    command_line = ""
    for line in script.splitlines(keepends=True):
        command_line += line
        try:
            arguments = shlex.split(command_line, comments=True)
        except ValueError:  # A quoted string continues on the next line.
            continue
        if not line.endswith("\\\n"):
            if arguments:
                yield command_line, arguments
            command_line = ""
    assert not command_line, f"unterminated command: {command_line}"
