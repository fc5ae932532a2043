"""Collect one document's images, reading no file outside the root directory."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import PIL.Image

from treeshot.errors import BadInput
from treeshot.images import normalise
from treeshot.kb_builder.examples.columns import format_value
from treeshot.kb_builder.examples.image_resolver import ImageResolver
from treeshot.store.documents import Passage

MAX_BYTES = 1 << 30
SCANNED = "(a scanned page)"
"""The `surroundings` value that marks an image for transcription instead of description."""


@dataclass(slots=True)
class ImageCollector:
    directory: Path
    """The directory that contains the document."""
    root_directory: Path
    min_edge_pixels: int
    used_paths: set[Path] = field(default_factory=set)
    skip_reasons: list[str] = field(default_factory=list)
    _total_bytes: int = 0
    _by_target: dict[str | Path, Passage | None] = field(default_factory=dict)
    """Each image is decoded once, however many elements link to it."""

    def decode_image(self, data: bytes) -> Passage | None:
        """Return `data` as an image passage, or None if an edge is shorter than `min_edge_pixels`."""
        self._count_bytes(len(data))
        image = normalise(data)
        return Passage("", image=image, original=data) if min(image.size) >= self.min_edge_pixels else None

    def encode_pixels(self, pixels: PIL.Image.Image) -> Passage | None:
        buffer = io.BytesIO()
        if pixels.has_transparency_data and pixels.getchannel("A").getextrema() != (255, 255):
            pixels.save(buffer, "PNG", compress_level=3)
        else:
            pixels.convert("RGB").save(buffer, "JPEG", quality=90)
        return self.decode_image(buffer.getvalue())

    def load_linked_image(self, link: str) -> Passage | None:
        """Return the image passage for `link`. If loading fails, add to `skip_reasons` and return None."""
        try:
            target = self._resolve_link(link)
            if target not in self._by_target:
                self._by_target[target] = None  # stays None if decoding fails
                self._by_target[target] = self.decode_image(ImageResolver().load_images([target])[0])
            return self._by_target[target]
        except BadInput as error:
            if self._total_bytes > MAX_BYTES:
                raise
            self.skip_reasons.append(f"image {format_value(link)}: {error}")
            return None

    def _resolve_link(self, link: str) -> str | Path:
        if link.startswith("data:"):
            return link
        name = link.replace("\\", "/").partition("#")[0].partition("?")[0]
        if name.startswith("//") or ":" in name.partition("/")[0]:
            raise BadInput("a URL is never fetched")
        try:
            path = (
                (self.root_directory if name.startswith("/") else self.directory) / unquote(name).lstrip("/")
            ).resolve()
        except OSError, ValueError, RuntimeError:
            raise BadInput("it is not a valid path") from None
        if not path.is_relative_to(self.root_directory):
            raise BadInput("it is outside the input directory")
        self.used_paths.add(path)
        return path

    def _count_bytes(self, size: int) -> None:
        self._total_bytes += size
        if self._total_bytes > MAX_BYTES:
            raise BadInput(f"its images total more than {MAX_BYTES >> 30} GB: split it")
