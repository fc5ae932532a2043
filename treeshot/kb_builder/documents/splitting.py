"""Split a document's paragraphs into passages, and attach the surrounding text to each image."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from semantic_text_splitter import TextSplitter

from treeshot.store.documents import MAX_HEADING_CHARACTERS, Passage

_CONTEXT_BYTES = 400
"""Bytes of text on each side of an image."""
_MAX_HEADING_BYTES = 200
_WINDOW_CHARACTERS = 20_000
"""The splitter takes quadratic time on text without breaks, so it receives windows of this size."""
_CJK_CHARACTER = re.compile(r"[\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef]")
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d{1,3}[.)])\s")


class Outline:
    """The stack of headings at the current position in a document."""

    def __init__(self, title: str = "") -> None:
        self._headings_by_level: dict[int, str] = {}
        self.enter_section(0, title)

    def enter_section(self, level: int, heading: str) -> None:
        self._headings_by_level = {
            depth: name for depth, name in self._headings_by_level.items() if depth < level
        }
        self._headings_by_level[level] = " ".join(heading.split())[:MAX_HEADING_CHARACTERS]

    def __str__(self) -> str:
        """Return the heading path, dropping outer headings while it exceeds `_MAX_HEADING_BYTES`."""
        names = list(dict.fromkeys(filter(None, self._headings_by_level.values())))
        while len(names) > 1 and count_bytes(" > ".join(names)) > _MAX_HEADING_BYTES:
            del names[0]
        return " > ".join(names)


def count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def split_text(text: str, max_bytes: int) -> list[str]:
    """Return chunks of at most `max_bytes`, split at line ends if possible, else between sentences or words."""
    if count_bytes(text) <= max_bytes:
        return [text.strip()] if text.strip() else []
    splitter = TextSplitter.from_callback(count_bytes, max_bytes, trim=False)
    chunks = [""]
    for start in range(0, len(text), _WINDOW_CHARACTERS):
        chunks += splitter.chunks(chunks.pop() + text[start : start + _WINDOW_CHARACTERS])
    return [chunk.strip() for chunk in chunks if chunk.strip()]


def split_blocks(blocks: Sequence[Passage], max_bytes: int) -> list[Passage]:
    """Return passages of at most `max_bytes`. Only short ones are merged, so an edit leaves the others unchanged."""
    passages: list[Passage] = []
    for chunk in _generate_chunks(blocks, max_bytes):
        previous = passages[-1] if passages else None
        if previous and _should_merge(previous, chunk, max_bytes):
            passages[-1] = replace(previous, text=f"{previous.text}\n{chunk.text}")
        else:
            passages.append(chunk)
    return passages


def split_paragraphs(text: str) -> list[str]:
    """Return the paragraphs of `text`, with hard-wrapped lines joined."""
    text = text.replace("\xa0", " ")
    parts = ["\n".join(line.strip() for line in part.split("\n")) for part in re.split(r"\n\s*\n", text)]
    width = max(map(count_bytes, text.split("\n")))
    return [_unwrap_lines(part.strip().split("\n"), width) for part in parts if part.strip()]


def _unwrap_lines(lines: Sequence[str], width: int) -> str:
    parts = [lines[0]]
    for line, next_line in pairwise(lines):
        is_full_width = count_bytes(line) >= max(45, 0.75 * width) and not line[-1].isdigit()
        is_mid_sentence = count_bytes(line) >= 25 and next_line[:1].islower() and line[-1] not in ".!?:"
        is_wrapped = (is_full_width or is_mid_sentence) and not _LIST_ITEM.match(next_line)
        parts += ["\n" if not is_wrapped else "" if _CJK_CHARACTER.match(line[-1]) else " ", next_line]
    return "".join(parts)


def _generate_chunks(blocks: Sequence[Passage], max_bytes: int) -> Iterator[Passage]:
    seen_images = set()
    for index, block in enumerate(blocks):
        if not block.image:
            yield from (replace(block, text=text) for text in split_text(block.text, max_bytes))
        elif (block.image, block.text) not in seen_images:  # a logo may be on every page
            seen_images.add((block.image, block.text))
            preceding_text = _join_adjacent_text(block, blocks[max(0, index - 3) : index]).encode()[
                -_CONTEXT_BYTES:
            ]
            following_text = _join_adjacent_text(block, blocks[index + 1 : index + 4]).encode()[
                :_CONTEXT_BYTES
            ]
            context_parts = (
                preceding_text.decode(errors="ignore"),
                block.text[:_CONTEXT_BYTES],
                following_text.decode(errors="ignore"),
            )
            yield replace(block, surroundings=block.surroundings or "\n".join(filter(None, context_parts)))


def _join_adjacent_text(image_block: Passage, blocks: Iterable[Passage]) -> str:
    return "\n".join(
        block.text for block in blocks if not block.image and _is_same_section(block, image_block)
    )


def _should_merge(previous: Passage, chunk: Passage, max_bytes: int) -> bool:
    is_short = (
        count_bytes(previous.text) < max_bytes / 5
        and count_bytes(previous.text) + count_bytes(chunk.text) < max_bytes
    )
    return is_short and _is_same_section(previous, chunk) and not (previous.image or chunk.image)


def _is_same_section(first: Passage, second: Passage) -> bool:
    return (first.heading, first.page) == (second.heading, second.page)
