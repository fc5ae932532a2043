"""Parse a PDF into paragraphs and images, each with its page number and heading path."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from treeshot.errors import BadInput
from treeshot.images import LONGEST_EDGE, MAX_PIXELS
from treeshot.kb_builder.documents.image_collector import SCANNED, ImageCollector
from treeshot.kb_builder.documents.splitting import Outline, split_paragraphs
from treeshot.store.documents import Passage

MAX_PAGES = 5000

_CAPTION = re.compile(r"(?:fig(?:ure|\.)?|chart|diagram|abb\.|图|図)\s*\d", re.IGNORECASE)
_MAX_SCAN_TEXT_CHARACTERS = 100
"""A scanned page may have this many characters of text, such as a page number or the scanner's name."""
_LIGATURES = str.maketrans(
    {"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "\ufffe": "", "\x02": ""}
)


@dataclass(frozen=True, slots=True)
class _TextLine:
    text: str
    font_size: int
    """The smaller of the font sizes of the first and last characters, in points."""
    baseline: float


def read_pdf(data: bytes, collector: ImageCollector) -> list[Passage]:
    try:
        with closing(pdfium.PdfDocument(data)) as document:
            if len(document) > MAX_PAGES:
                raise BadInput(f"it has more than {MAX_PAGES:,} pages: split it")
            pages = [_read_page(page, page_number, collector) for page_number, page in enumerate(document, 1)]
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise BadInput("the PDF is encrypted: save a copy without its password") from None
        raise BadInput("the PDF is damaged, or is not a PDF") from None
    characters_by_font_size: Counter[int] = Counter()
    for lines, _ in pages:
        for line in lines:
            characters_by_font_size[line.font_size] += len(line.text)
    body_font_size = max(characters_by_font_size, key=characters_by_font_size.__getitem__, default=0)
    outline = Outline()
    blocks: list[Passage] = []
    for page_number, (lines, image_passages) in enumerate(pages, 1):
        blocks += (replace(block, page=page_number) for block in _group_lines(lines, body_font_size, outline))
        blocks += (replace(passage, page=page_number, heading=str(outline)) for passage in image_passages)
    return blocks


def _group_lines(lines: Sequence[_TextLine], body_font_size: int, outline: Outline) -> Iterator[Passage]:
    """Yield paragraphs. A font larger than `body_font_size` marks a heading; the larger, the higher its level.

    A heading also stays in the text, because the classification may be wrong.
    """
    for heading_font_size, line_group in groupby(
        lines, lambda line: line.font_size if line.font_size > 1.12 * body_font_size else 0
    ):
        parts: list[str] = []
        previous_baseline = 0.0
        for line in line_group:
            starts_paragraph = parts and previous_baseline - line.baseline > 1.7 * max(line.font_size, 1)
            parts += ["\n\n" if starts_paragraph else "\n", line.text]
            previous_baseline = line.baseline
        text = "".join(parts)
        if heading_font_size and len(text) <= 150 and any(map(str.isalpha, text)):
            outline.enter_section(max(1, 1000 - heading_font_size), text)
        yield from (Passage(paragraph, str(outline)) for paragraph in split_paragraphs(text))


def _read_page(
    page: Any, page_number: int, collector: ImageCollector
) -> tuple[list[_TextLine], list[Passage]]:
    with closing(page), closing(page.get_textpage()) as text_page:
        lines = list(_extract_lines(text_page))
        try:
            return lines, [passage for passage in _extract_images(page, lines, collector) if passage]
        except pdfium.PdfiumError:
            collector.skip_reasons.append(f"the images of page {page_number}: rendering failed")
            return lines, []


def _extract_lines(text_page: Any) -> Iterator[_TextLine]:
    for match in re.finditer(r"\S(?:[^\r\n]*\S)?", text_page.get_text_range()):
        end_indices = [
            raw.FPDFText_GetCharIndexFromTextIndex(text_page, index)
            for index in (match.start(), match.end() - 1)
        ]
        matrices = [_get_character_matrix(text_page, index) for index in end_indices]
        font_size = min(
            raw.FPDFText_GetFontSize(text_page, index) * abs(complex(matrix.c, matrix.d))
            for index, matrix in zip(end_indices, matrices, strict=True)
        )
        yield _TextLine(match[0].translate(_LIGATURES) or " ", round(font_size), matrices[0].f)


def _get_character_matrix(text_page: Any, index: int) -> Any:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text_page, index, matrix)
    return matrix


def _extract_images(
    page: Any, lines: Sequence[_TextLine], collector: ImageCollector
) -> Iterator[Passage | None]:
    objects = list(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]))
    images = [item for item in objects if item.type == raw.FPDF_PAGEOBJ_IMAGE]
    width, height = page.get_size()
    area_fractions = [_compute_area(image) / max(width * height, 1) for image in images]
    page_text = "\n".join(line.text for line in lines)
    captions = [line for line in lines if _CAPTION.match(line.text)]
    if (len(page_text) <= _MAX_SCAN_TEXT_CHARACTERS and sum(area_fractions) > 0.7) or (
        not page_text and not images and len(objects) > 10
    ):
        scan = _render_page(page, collector)
        yield scan and replace(scan, surroundings=SCANNED)
    elif captions and not images and len(objects) > 5:  # a vector figure has no bounding box
        figure = _render_page(page, collector)
        yield figure and replace(figure, text="\n".join(line.text for line in captions))
    else:
        for image, area_fraction in zip(images, area_fractions, strict=True):
            # An image that fills a page of text is a background, or a scan with an OCR layer.
            if 0.004 < area_fraction < 0.9 and min(image.get_px_size()) >= collector.min_edge_pixels:
                yield _extract_figure(image, lines, captions, collector)


def _extract_figure(
    image: Any, lines: Sequence[_TextLine], captions: Sequence[_TextLine], collector: ImageCollector
) -> Passage | None:
    width, height = image.get_px_size()
    if width * height > MAX_PIXELS:
        raise pdfium.PdfiumError
    pixels = image.get_bitmap(render=True).to_pil()
    pixels.thumbnail((LONGEST_EDGE, LONGEST_EDGE))
    _, bottom, _, top = image.get_bounds()

    def compute_distance(line: _TextLine) -> float:
        return float(min(abs(line.baseline - bottom), abs(line.baseline - top)))

    nearest_lines = set(sorted(lines, key=compute_distance)[:8])
    caption = min(captions, key=compute_distance).text if captions else ""
    surroundings = "\n".join(line.text for line in lines if line in nearest_lines)[:1000]
    passage = collector.encode_pixels(pixels)
    return passage and replace(passage, text=caption, surroundings=surroundings)


def _render_page(page: Any, collector: ImageCollector) -> Passage | None:
    pixels = page.render(scale=LONGEST_EDGE / max(*page.get_size(), 1)).to_pil()
    min_luminance, max_luminance = pixels.convert("L").getextrema()
    return collector.encode_pixels(pixels) if min_luminance != max_luminance else None


def _compute_area(item: Any) -> float:
    left, bottom, right, top = item.get_bounds()
    while item := item.container:
        a, b, c, d, _, _ = item.get_matrix().get()
        right = left + (right - left) * abs(a * d - b * c)
    return float((right - left) * (top - bottom))
