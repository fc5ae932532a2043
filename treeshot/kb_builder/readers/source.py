"""The options, row types and error handling that all readers share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from treeshot.errors import BadInput
from treeshot.kb_builder.examples.choices import AnswerForm


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """The `kb import` flags that control how a source is read."""

    columns: Mapping[str, str] = field(default_factory=dict)
    question: str | None = None
    answer_form: AnswerForm | None = None
    images: Path | None = None
    allow_no_image: bool = False
    encoding: str | None = None
    sheet: str | None = None
    split: str | None = None
    subset: str | None = None
    system: str = ""
    schema: str = ""
    """A JSON Schema as JSON text."""


@dataclass(frozen=True, slots=True)
class RowError:
    """An invalid row: its location in the source and the cause."""

    place: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


type Rows = Iterator[tuple[str, Any] | RowError]
"""Each raw row with its location in the file, or the error for that row."""


def open_text(path: Path, options: ReadOptions) -> TextIOWrapper:
    try:
        return path.open(encoding=options.encoding or "utf-8-sig", newline="")
    except LookupError:
        raise BadInput(f"unknown encoding {options.encoding!r}") from None


@contextmanager
def translate_read_errors(name: str | Path, options: ReadOptions) -> Iterator[None]:
    """Convert decoding and I/O errors from reading `name` to BadInput."""
    try:
        yield
    except UnicodeError:
        raise BadInput(
            f"{name} is not {options.encoding or 'UTF-8'} text: save it as UTF-8, or specify its encoding, "
            'as in --encoding cp1252 or, for Excel\'s "Unicode Text", --encoding utf-16'
        ) from None
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error}") from None
