"""Load the original bytes of a row's images, and normalise the image markers in its text."""

import io
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps

from treeshot.errors import BadInput
from treeshot.images import open_image
from treeshot.isolation.image_decoding import decode_inline_source
from treeshot.kb_builder.examples.columns import format_value, is_blank, parse_list

MAX_BYTES = 100 * 2**20
MAX_IMAGES = 64
SUFFIXES = ".png .jpg .jpeg .jfif .webp .gif .bmp .tif .tiff .avif"

# The base64 prefixes of the JPEG, PNG, GIF and WebP signatures.
_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGg|R0lGOD|UklGR)[\w+/=\s]{20,}")
_MARKER = r"<image[ _]?\d{0,2}>"
_NUMBERED_MARKER = re.compile(r"<image[ _]?(\d{1,2})>")
_STANDALONE_MARKER = re.compile(
    rf"^[ \t]*(?:{_MARKER}[ \t]*)+(?:\n|$|(?=[A-Z]))|(?<=[.?!:])(?:[ \t]*{_MARKER})+[ \t]*$", re.MULTILINE
)


@dataclass(frozen=True, slots=True)
class ImageResolver:
    """Loads the images that a row embeds or references by path or URL."""

    base_directory: Path | None = None
    """The base of relative paths. If None, path strings are rejected."""
    download: Callable[[str], bytes] | None = None

    def load_images(self, value: Any) -> tuple[bytes, ...]:
        items = [item for item in parse_list(value) if not is_blank(item)]
        if len(items) == 1 and isinstance(items[0], str):
            items = self._split_file_names(items[0].strip())
        if len(items) > MAX_IMAGES:
            raise BadInput(f"there are more than {MAX_IMAGES} images")
        return tuple(map(self._load_image, items))

    def _split_file_names(self, cell: str) -> list[str]:
        """Split `cell` if it lists several file names; otherwise return it as the only item."""
        names = [name.strip() for name in re.split(r"[\n|;,]", cell[:4096]) if name.strip()]
        if len(names) > 1 and all(re.search(r"\.\w{3,4}$", name) for name in names):
            return names
        return [cell]

    def _load_image(self, item: Any) -> bytes:
        match item:
            case bytes():
                return _check_size(item)
            case Path():
                return _read_image_file(item)
            case PIL.Image.Image():
                buffer = io.BytesIO()
                oriented_image = PIL.ImageOps.exif_transpose(item)
                oriented_image.convert("RGBA" if item.has_transparency_data else "RGB").save(buffer, "PNG")
                return _check_size(buffer.getvalue())
            case Mapping() if keys := [key for key in ("bytes", "url", "path") if item.get(key)]:
                return self._load_image(item[keys[0]])
            case str():
                return self._load_reference(item.strip())
        raise BadInput(f"the image must be a path, a URL or image bytes, not {format_value(item)}")

    def _load_reference(self, reference: str) -> bytes:
        if reference.startswith("data:") or _BASE64.fullmatch(reference):
            return _check_size(decode_inline_source(reference))
        if reference.lower().startswith(("http://", "https://")) and self.download:
            return self.download(reference)
        if self.base_directory is None:
            raise BadInput(
                f"the image {format_value(reference)} cannot be read from here; send it as a base64 data URL"
            )
        return _read_image_file(self.base_directory / reference.replace("\\", "/"))


def _read_image_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadInput(f"no such image file: {format_value(str(path))}")
        with path.open("rb") as file:
            return _check_size(file.read(min(path.stat().st_size, MAX_BYTES + 1)))
    except OSError as error:
        raise BadInput(f"cannot read the image {format_value(str(path))}: {error.strerror}") from None


def _check_size(data: bytes) -> bytes:
    if len(data) > MAX_BYTES:
        raise BadInput(f"the image is larger than {MAX_BYTES // 2**20} MB")
    return data


def detect_media_type(data: bytes) -> str:
    """Return the media type detected from `data`, which may not be an image if it was stored by SQL."""
    try:
        image_format = open_image(data).format or ""
    except OSError, PIL.Image.DecompressionBombError:
        return "application/octet-stream"
    return f"image/{image_format.lower().replace('mpo', 'jpeg')}"


def strip_image_markers(content: str, image_count: int) -> str:
    """Remove positional <image> markers from `content`, and rewrite inline ones as "(image N)".

    An unnumbered marker inside a sentence is treated as literal text and retained.
    """
    if not image_count or "<image" not in content:
        return content
    if image_count > 1:
        content = _NUMBERED_MARKER.sub(r"(image \1)", content)
    return _NUMBERED_MARKER.sub(r"(image \1)", _STANDALONE_MARKER.sub("", content).strip() or content)
