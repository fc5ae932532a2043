"""Read JSON Lines, and JSON documents that contain a list of examples or a mapping from id to example."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import columns
from treeshot.kb_builder.readers.source import ReadOptions, RowError, Rows, open_text

MAX_ROW_CHARACTERS = 256 * 2**20
CHUNK_CHARACTERS = 2**16

_DECODER = json.JSONDecoder(strict=False)
_SEPARATORS = re.compile(r"[\s,:\ufeff]*")


def read(path: Path, options: ReadOptions) -> Rows:
    """Detect the format from the content, because both extensions are used for both formats."""
    with open_text(path, options) as file:
        first_line, _, rest = file.read(2**16).lstrip().partition("\n")
    if first_line.rstrip().endswith(("}", "]")) and rest.lstrip().startswith("{"):
        return _read_json_lines(path, options)
    if path.suffix.lower() == ".json" or first_line.strip() == "{" or first_line.startswith("["):
        return _read_document(path, options)
    return _read_json_lines(path, options)


def _read_json_lines(path: Path, options: ReadOptions) -> Rows:
    with open_text(path, options) as file:
        for row_number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
            if len(line) == MAX_ROW_CHARACTERS:
                raise BadInput(f"{path}, line {row_number}: longer than {MAX_ROW_CHARACTERS:,} characters")
            # Concatenated files have a byte-order mark at each boundary.
            if not (line := line.lstrip("\ufeff").strip().removesuffix(",")):
                continue
            try:
                yield f"line {row_number}", _DECODER.decode(line)
            except json.JSONDecodeError as error:
                yield RowError(f"line {row_number}", f"not valid JSON at column {error.colno}: {error.msg}")
            except (ValueError, RecursionError) as error:
                yield RowError(f"line {row_number}", f"not valid JSON: {error}")


def _read_document(path: Path, options: ReadOptions) -> Rows:
    with open_text(path, options) as file:
        container = _find_container(_JSONStream(file, path), options)
    with open_text(path, options) as file:
        stream = _JSONStream(file, path)
        for row_number, row in enumerate(_iter_document_rows(stream, container, options), 1):
            yield f"item {row_number} (line {stream.value_line})", row


def _find_container(stream: _JSONStream, options: ReadOptions) -> str | bool:
    """Return the top-level key of the example list; otherwise whether the top-level values are examples."""
    if stream.peek_character() != "{":
        return False
    list_keys = []
    for _ in stream.iter_container():
        key = str(stream.read_value())
        if _is_example({key: None}, options):
            return False
        if stream.peek_character() != "[":
            stream.read_value()
        elif sum(_is_example(stream.read_value(), options) for _ in stream.iter_container()):
            list_keys.append(key)
    if options.split in list_keys:
        return str(options.split)
    if len(list_keys) > 1:
        raise BadInput(
            f"the file contains several lists of examples; choose with --split: {', '.join(list_keys)}"
        )
    return list_keys[0] if list_keys else True


def _is_example(value: Any, options: ReadOptions) -> bool:
    fields = columns.detect_fields(list(value), options.columns) if isinstance(value, dict) else set()
    return bool(fields & {"question", "answer", "answers", "messages"})


def _iter_document_rows(stream: _JSONStream, container: str | bool, options: ReadOptions) -> Iterator[Any]:
    while container is False and stream.peek_character():
        yield from stream.iter_values()
    for _ in stream.iter_container() if container is not False else ():
        key = stream.read_value()
        if container is True:
            row = stream.read_value()
            lacks_id = isinstance(row, dict) and "id" not in columns.detect_fields(list(row), options.columns)
            yield {options.columns.get("id", "id"): key} | row if lacks_id else row
        else:
            yield from (row for row in stream.iter_values() if key == container)


class _JSONStream:
    """Decodes one value at a time. Streaming JSON parsers reject the NaN that Python and pandas write."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._buffer = ""
        self._offset = 0
        self._line = 1
        self.value_line = 1

    def peek_character(self) -> str:
        """Return the next character that is not whitespace or a separator, or "" at the end of the file."""
        while True:
            separators = _SEPARATORS.match(self._buffer, self._offset)
            self._advance_to(separators.end() if separators else self._offset)
            if self._offset < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def read_value(self) -> Any:
        self.peek_character()
        self.value_line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._offset, error.pos)
                is_truncated = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if not (is_truncated and self._fill_buffer()):
                    raise BadInput(f"{self._path}, line {line}: not valid JSON: {error.msg}") from None
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{self._path}, line {self._line}: not valid JSON: {error}") from None
            else:
                if (
                    len(self._buffer) - end > 2 or not self._fill_buffer()
                ):  # a number may continue in the next chunk
                    self._advance_to(end)
                    return value

    def iter_container(self) -> Iterator[None]:
        """Enter a list or object, and yield once per item. The caller must consume each item."""
        closing_bracket = {"[": "]", "{": "}"}[self.peek_character()]
        self._advance_to(self._offset + 1)
        while self.peek_character() != closing_bracket:
            yield
        self._advance_to(self._offset + 1)

    def iter_values(self) -> Iterator[Any]:
        """Yield the items of the next value if it is a list, else the value itself."""
        for _ in self.iter_container() if self.peek_character() == "[" else [None]:
            yield self.read_value()

    def _advance_to(self, offset: int) -> None:
        self._line += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _fill_buffer(self) -> bool:
        buffered_length = len(self._buffer) - self._offset
        if buffered_length > MAX_ROW_CHARACTERS:
            raise BadInput(f"{self._path}, line {self._line}: longer than {MAX_ROW_CHARACTERS:,} characters")
        if chunk := self._file.read(max(CHUNK_CHARACTERS, buffered_length)):
            self._buffer = self._buffer[self._offset :] + chunk
            self._offset = 0
        return bool(chunk)
