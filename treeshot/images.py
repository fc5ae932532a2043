"""Normalise images to the single format that encoders and models receive."""

import base64
import hashlib
import io
import math
import struct
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

import PIL.ExifTags
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps

from treeshot.errors import BadInput

MAX_PIXELS = 120_000_000
"""Larger images are rejected before decoding. A 108-megapixel phone photo is within the limit."""

LONGEST_EDGE = 1024
_MAX_CONTAINER_BYTES = 2**16
MAX_NORMALISED_BYTES = 3 * LONGEST_EDGE**2 + _MAX_CONTAINER_BYTES
"""The size of an incompressible image. A larger file is always encoded again."""
_MIN_DRAFT_RATIO = 15 / 16
"""A JPEG decodes quickly at 1/2, 1/4 or 1/8 scale. A scale that gives this fraction of the limit is accepted."""

# Pillow's other plugins are rarely needed, and one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_ALLOWED_INFO_KEYS = {
    "jfif",
    "jfif_version",
    "jfif_unit",
    "jfif_density",
    "dpi",
    "progressive",
    "progression",
}
_MAX_FULL_SIZE_PIXELS = 4096 * 4096
"""A larger image is reduced tile by tile, so that no second copy of it exists at full size."""
_TILE_EDGE = 1024


@dataclass(frozen=True, slots=True)
class Image:
    """An upright, opaque RGB image with no metadata. Images are compared by `digest`."""

    digest: str
    """The hexadecimal SHA-256 of the original bytes."""
    data: bytes = field(compare=False, repr=False)
    mime: str = field(compare=False)
    size: tuple[int, int] = field(compare=False)

    def to_data_url(self) -> str:
        return f"data:{self.mime};base64,{base64.b64encode(self.data).decode()}"

    def open_pixels(self) -> PIL.Image.Image:
        return PIL.Image.open(io.BytesIO(self.data))


current_decoder: ContextVar[Callable[[bytes], Image] | None] = ContextVar("current_decoder", default=None)
"""If set, `normalise` delegates to it. A server sets it to decode a request's images in a worker process."""


def normalise(
    data: bytes, longest_edge: int = LONGEST_EDGE, require_memory: Callable[[int], None] | None = None
) -> Image:
    """Decode `data`, detecting the format from its content. Blocking. Raise BadInput if the image is invalid.

    `require_memory` is called before decoding, with an estimate of the peak memory in bytes, and may raise.
    """
    if longest_edge == LONGEST_EDGE and (decode := current_decoder.get()):
        return decode(data)
    digest = hashlib.sha256(data).hexdigest()
    try:
        source = open_image(data)
        pixel_count = source.width * source.height
        if pixel_count > MAX_PIXELS:
            raise BadInput(f"the image has more than {MAX_PIXELS:,} pixels")
        is_photo = source.format in ("JPEG", "MPO", "WEBP", "AVIF")
        mime = "image/jpeg" if is_photo else "image/png"
        scale = longest_edge / max(source.size)
        width, height = (int(edge * scale * _MIN_DRAFT_RATIO) for edge in source.size)
        source.draft("RGB", (max(width, 1), max(height, 1)))
        if require_memory:
            require_memory(_estimate_decode_bytes(source, pixel_count))
        source.load()
        is_plain_rgb = source.mode == "RGB" and source.info.keys() <= _ALLOWED_INFO_KEYS
        # 6 bytes a pixel is an incompressible 16-bit PNG. A larger file has padding.
        is_compact = len(data) <= min(6 * pixel_count, 3 * longest_edge**2) + _MAX_CONTAINER_BYTES
        if scale >= 1 and is_plain_rgb and is_compact and source.get_format_mimetype() == mime:
            return Image(digest, data, mime, source.size)
        rgb_image = _flatten_tiles(source, longest_edge)
        orientation = PIL.ExifTags.Base.Orientation
        rgb_image.getexif()[orientation] = source.getexif().get(orientation, 1)
        source.close()
        PIL.ImageOps.exif_transpose(rgb_image, in_place=True)
    except PIL.Image.DecompressionBombError as error:  # the host application's limit
        raise BadInput(f"the image has too many pixels: {error}") from None
    except PIL.UnidentifiedImageError:
        raise BadInput(f"the bytes are not an image in a known format ({', '.join(_FORMATS)})") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadInput(f"the image is damaged: {error}") from None
    if max(rgb_image.size) > longest_edge * min(rgb_image.size):  # `thumbnail` may round the short edge to 0
        rgb_image = rgb_image.resize(
            (longest_edge, 1) if rgb_image.width > rgb_image.height else (1, longest_edge)
        )
    rgb_image.thumbnail((longest_edge, longest_edge), PIL.Image.Resampling.HAMMING)
    rgb_image.info.clear()
    buffer = io.BytesIO()
    rgb_image.save(buffer, "JPEG" if is_photo else "PNG", quality=92, compress_level=3)
    return Image(digest, buffer.getvalue(), mime, rgb_image.size)


def open_image(data: bytes) -> PIL.ImageFile.ImageFile:
    """Read the header, like `PIL.Image.open`, but leave the pixel limit to the caller.

    Pillow's limit is lower than `MAX_PIXELS`, and is a global that belongs to the host application.
    """
    PIL.Image.init()
    for name in _FORMATS:
        factory, accepts_prefix = PIL.Image.OPEN[name]
        if accepts_prefix and accepts_prefix(data[:16]) is True:
            try:
                return factory(io.BytesIO(data), "")
            except SyntaxError, IndexError, TypeError, struct.error:
                continue
    raise PIL.UnidentifiedImageError


def _estimate_decode_bytes(source: PIL.Image.Image, full_pixel_count: int) -> int:
    """Return the size of the decoded image and its RGB copy (4 bytes per pixel each) and the decoder's buffers."""
    estimate = 8 * source.width * source.height
    if source.format in ("WEBP", "AVIF"):
        return estimate + 8 * full_pixel_count
    if source.info.get("progressive"):  # 16-bit coefficients at full size, whatever the draft size is
        return estimate + 2 * len(source.getbands()) * full_pixel_count
    return estimate


def _flatten_tiles(source: PIL.Image.Image, longest_edge: int) -> PIL.Image.Image:
    """Return an opaque RGB copy. A large image is reduced, to at least twice `longest_edge`."""
    width, height = source.size
    factor = max(max(width, height) // (2 * longest_edge), 1) if width * height > _MAX_FULL_SIZE_PIXELS else 1
    edge = factor * math.ceil(_TILE_EDGE / factor)
    rgb_image = PIL.Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    for top in range(0, height, edge):
        for left in range(0, width, edge):
            tile = source.crop((left, top, min(left + edge, width), min(top + edge, height)))
            rgb_image.paste(_remove_alpha(tile).reduce(factor), (left // factor, top // factor))
    return rgb_image


def _remove_alpha(source: PIL.Image.Image) -> PIL.Image.Image:
    if source.mode.startswith("I;16"):  # converting would clip everything above 255 to white
        source = source.convert("I").point(lambda level: level / 257)
    if source.has_transparency_data:
        background = PIL.Image.new("RGBA", source.size, "white")
        source = PIL.Image.alpha_composite(background, source.convert("RGBA"))
    return source.convert("RGB")
