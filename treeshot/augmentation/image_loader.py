"""Turn the parts of a client's message into a turn of normalised images."""

import asyncio
import base64
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Self

from treeshot.augmentation.content_parts import ContentPart, ImageReference, InlineImage, filter_images
from treeshot.images import Image
from treeshot.isolation.image_decoding import decode_file, decode_source, is_link
from treeshot.isolation.payload import Payload
from treeshot.isolation.spool import Buffers, Spool
from treeshot.isolation.worker_processes import run_job
from treeshot.net import image_fetch
from treeshot.settings.serving import LinkSettings
from treeshot.types import Role, Turn

_COMPARED_BYTES = 4096


@dataclass(frozen=True, slots=True)
class FetchedFile:
    media_type: str
    content: Payload

    async def stream_base64(self) -> AsyncIterator[bytes]:
        remainder = b""
        async for chunk in self.content.stream_chunks():
            data = remainder + chunk
            boundary = len(data) - len(data) % 3
            remainder = data[boundary:]
            yield base64.b64encode(data[:boundary])
        yield base64.b64encode(remainder)


class SingleUseLinks:
    """One request's links that the target can no longer fetch, and the files that they served."""

    def __init__(self, spool: Spool) -> None:
        self.buffers = Buffers(spool)
        self.files: dict[str, FetchedFile] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.buffers.release_all()

    async def encode_images(self) -> dict[str, InlineImage]:
        return {
            url: InlineImage(
                file.media_type, "".join([chunk.decode() async for chunk in file.stream_base64()])
            )
            for url, file in self.files.items()
        }


class ImageLoader:
    def __init__(self, settings: LinkSettings, spool: Spool) -> None:
        self._settings = settings
        self._spool = spool

    async def load_turn(
        self,
        role: Role,
        parts: Sequence[ContentPart],
        body: Payload | None = None,
        on_image: Callable[[Image], None] | None = None,
        links: SingleUseLinks | None = None,
    ) -> Turn:
        """Raises TreeshotError for an image that cannot be fetched or decoded.

        `body` is what a source that is a span refers to. `on_image` is called after each image, and may raise.
        Pass `links` if the request is forwarded: it is filled even if this call raises or is cancelled.
        """
        references = list(dict.fromkeys(filter_images(parts)))
        urls = [item.source for item in references if isinstance(item.source, str) and is_link(item.source)]
        buffers = links.buffers if links else Buffers(self._spool)
        files: dict[str, Payload] = {}
        images: dict[ImageReference, Image] = {}
        try:
            # One failure must not cancel the other fetches, which may already have used up their links.
            fetches = (self._fetch_link(url, buffers, links) for url in urls)
            for url, result in zip(urls, await asyncio.gather(*fetches, return_exceptions=True), strict=True):
                if isinstance(result, BaseException):
                    raise result
                files[url] = result
            # One at a time, so that a request occupies at most one position in the workers' queues.
            for reference in references:
                images[reference] = await _decode_image(reference.source, files, body)
                if on_image:
                    on_image(images[reference])
        finally:
            if not (links and links.files):
                buffers.release_all()
        return Turn(role, tuple(part if isinstance(part, str) else images[part] for part in parts))

    async def _fetch_link(self, url: str, buffers: Buffers, links: SingleUseLinks | None) -> Payload:
        async with image_fetch.open_link(url, self._settings) as (content_type, chunks):
            content = await buffers.store_chunks(chunks, int(self._settings.max_mb * 2**20))
        if links:
            prefix = bytes(
                await content.with_segments([range(min(_COMPARED_BYTES, content.size))]).load_bytes()
            )
            # Listed first, so that the file is inlined if the deadline cancels the check.
            links.files[url] = FetchedFile(image_fetch.detect_media_type(prefix, content_type), content)
            if await image_fetch.serves_prefix(url, prefix, self._settings):
                del links.files[url]
        return content


async def _decode_image(source: str | range, files: dict[str, Payload], body: Payload | None) -> Image:
    if isinstance(source, range):
        assert body
        return await run_job(decode_source, body.with_segments([source]), True)
    if source in files:
        return await run_job(decode_file, files[source])
    return await run_job(decode_source, Payload.from_bytes(source.encode(errors="replace")), False)
