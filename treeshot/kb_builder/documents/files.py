"""Find the document files under the input paths, and parse each into passages."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import PIL.ImageSequence
from bs4.dammit import UnicodeDammit

from treeshot.errors import BadInput
from treeshot.images import MAX_PIXELS, open_image
from treeshot.kb_builder.documents.image_collector import SCANNED, ImageCollector
from treeshot.kb_builder.documents.markup import read_html, read_markdown
from treeshot.kb_builder.documents.pdf import MAX_PAGES, read_pdf
from treeshot.kb_builder.documents.splitting import split_paragraphs
from treeshot.kb_builder.examples import image_resolver
from treeshot.kb_builder.readers.source import RowError
from treeshot.store.documents import Passage

_SUFFIXES = {
    "text": ".txt .text .rst .adoc .asciidoc .org",
    "markdown": ".md .markdown .mdown .mdx",
    "html": ".html .htm .xhtml",
    "pdf": ".pdf",
    "image": image_resolver.SUFFIXES,
}
KIND_BY_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
MAX_MEGABYTES = {"text": 50, "markdown": 20, "html": 20, "pdf": 500, "image": 100}

_EXTENSIONLESS_TEXT_NAMES = {"readme", "license", "licence", "notice", "changelog"}
_IGNORED_DIRECTORIES = {"node_modules", "__pycache__", "__MACOSX"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_UNKNOWN_KIND_MESSAGE = "its extension is not that of a text, Markdown, HTML, PDF or image file"


@dataclass(frozen=True, slots=True)
class DocumentFile:
    path: Path
    """The absolute path, with symbolic links resolved."""
    root_directory: Path
    """No file outside this directory is read."""
    name: str
    """The name in citations: the file name if `is_explicit`, else the path from the root directory's name on."""
    kind: str
    is_explicit: bool = False

    def read_content(self) -> bytes:
        max_megabytes = MAX_MEGABYTES[self.kind]
        try:
            if self.path.stat().st_size > max_megabytes << 20:
                raise BadInput(f"it is larger than {max_megabytes} MB: split it")
            return self.path.read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read it: {error.strerror}") from None


@dataclass(frozen=True, slots=True)
class SkippedFile(RowError):
    """A file in an input directory that is not a document."""


def find_files(paths: Sequence[Path]) -> Iterator[DocumentFile | RowError]:
    for input_path in paths:
        path = Path(os.path.realpath(input_path.expanduser()))
        if path.is_dir():
            yield from _walk_directory(path, path)
        elif not path.is_file():
            yield RowError(str(input_path), "no such file or directory")
        elif kind := _detect_kind(input_path) or _detect_kind(path) or ("" if path.suffix else "text"):
            yield DocumentFile(path, path.parent, input_path.name, kind, is_explicit=True)
        else:
            yield RowError(str(input_path), _UNKNOWN_KIND_MESSAGE)


def parse_file(
    file: DocumentFile, content: bytes, collector: ImageCollector, encoding: str | None
) -> tuple[list[Passage], str]:
    """Return the paragraphs and images of `file`, and its canonical URL or an empty string."""
    match file.kind:
        case "pdf":
            return read_pdf(content, collector), ""
        case "image":
            return _read_image(content, re.sub(r"[\s_-]+", " ", Path(file.name).stem), collector), ""
        case "html":
            return read_html(
                _decode_text(content, encoding) if encoding else _decode_html(content), collector
            )
        case "markdown":
            return read_markdown(_decode_text(content, encoding), collector)
    return _read_text(_decode_text(content, encoding)), ""


def _walk_directory(directory: Path, root_directory: Path) -> Iterator[DocumentFile | RowError]:
    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        yield RowError(str(directory), f"cannot read it: {error.strerror}")
        return
    for entry in entries:
        name = entry.relative_to(root_directory.parent).as_posix()
        path = Path(os.path.realpath(entry))
        if entry.name.startswith((".", "~$")) or entry.name in _IGNORED_DIRECTORIES:
            continue
        if not path.is_relative_to(root_directory):
            yield SkippedFile(name, "its link target is outside the input directory")
        elif path.is_dir():
            yield from () if entry.is_symlink() else _walk_directory(entry, root_directory)
        elif path.is_file() and (kind := _detect_kind(entry)):
            yield DocumentFile(path, root_directory, name, kind)
        else:
            yield SkippedFile(name, _UNKNOWN_KIND_MESSAGE)


def _detect_kind(path: Path) -> str | None:
    return (
        "text" if path.name.lower() in _EXTENSIONLESS_TEXT_NAMES else KIND_BY_SUFFIX.get(path.suffix.lower())
    )


def _decode_text(content: bytes, encoding: str | None) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding or "utf-8-sig").read()
    except LookupError:
        raise BadInput(f"unknown encoding {encoding!r}") from None
    except UnicodeError:
        text = None
    return _require_text(text, encoding)


def _decode_html(content: bytes) -> str:
    """Decode `content` by its byte-order mark, as UTF-8, or by its declaration. A guessed encoding is rejected."""
    page = UnicodeDammit(content, user_encodings=["utf-8"], smart_quotes_to="xml", is_html=True)
    declared_encodings = ("utf-8", page.detector.sniffed_encoding, page.declared_html_encoding)
    is_exact = page.original_encoding in declared_encodings and not page.contains_replacement_characters
    return _require_text(page.unicode_markup if is_exact or not content else None, None)


def _require_text(text: str | None, encoding: str | None) -> str:
    """Return `text`, or raise BadInput if it is None (decoding failed) or looks like binary data."""
    if text is None or len(_CONTROL_CHARACTER.findall(text, 0, 10_000)) > len(text[:10_000]) / 20:
        raise BadInput(
            f"it is not {encoding or 'UTF-8'} text: save it as UTF-8, or add it by itself with --encoding"
        )
    return text.replace("\0", "").removeprefix("\ufeff")


def _read_text(text: str) -> list[Passage]:
    """Split `text` into paragraphs. A short first paragraph that is not a sentence becomes their heading."""
    paragraph_texts = split_paragraphs(text.replace("\f", "\n\n"))
    title = (
        re.fullmatch(r"(.{0,79}[\w)])(?:\n[=-]{3,})?", paragraph_texts[0])
        if len(paragraph_texts) > 1
        else None
    )
    return [Passage(paragraph, title[1] if title else "") for paragraph in paragraph_texts[bool(title) :]]


def _read_image(content: bytes, caption: str, collector: ImageCollector) -> list[Passage]:
    if not (passage := collector.decode_image(content)):
        return []
    image = open_image(content)
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return [replace(passage, text=caption)]
    try:
        if getattr(image, "n_frames", 1) > MAX_PAGES:
            raise BadInput(f"it has more than {MAX_PAGES:,} pages: split it")
        pages = [
            collector.encode_pixels(frame.convert("RGB"))
            if frame.width * frame.height <= MAX_PIXELS
            else None
            for frame in PIL.ImageSequence.Iterator(image)
        ]
    except (OSError, ValueError, SyntaxError) as error:
        raise BadInput(f"the image is damaged: {error}") from None
    return [
        replace(page, page=page_number, surroundings=SCANNED)
        for page_number, page in enumerate(pages, 1)
        if page
    ]
