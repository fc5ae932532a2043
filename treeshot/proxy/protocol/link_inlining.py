"""Replace the single-use links in a request body with the files that they served."""

import json
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING

from treeshot.augmentation.api_formats import ApiFormat, get_conversation_field
from treeshot.augmentation.content_parts import InlineImage, inline_links
from treeshot.isolation.payload import Payload
from treeshot.isolation.worker_processes import run_job

if TYPE_CHECKING:  # a worker process imports this module, and does not need the HTTP client
    from treeshot.augmentation.image_loader import SingleUseLinks


async def inline_files(body: Payload, api_format: ApiFormat, links: SingleUseLinks) -> Payload:
    """Return `body` with data URLs in place of `links`. The result is streamed into the spool."""
    placeholders = {
        url: InlineImage(file.media_type, secrets.token_hex()) for url, file in links.files.items()
    }
    files = {placeholders[url].data.encode(): file for url, file in links.files.items()}
    parts = await run_job(split_at_links, body, api_format, placeholders)

    async def iterate_chunks() -> AsyncIterator[bytes | memoryview]:
        for index, part in enumerate(parts):
            async for chunk in (
                files[part].stream_base64() if index % 2 else Payload.from_bytes(part).stream_chunks()
            ):
                yield chunk

    return await links.buffers.store_chunks(iterate_chunks(), None)


def split_at_links(
    data: bytearray, api_format: ApiFormat, placeholders: Mapping[str, InlineImage]
) -> list[bytes]:
    """Return the edited body as JSON text at even indices and placeholders at odd ones. Runs in a worker."""
    request = json.loads(data)
    field = get_conversation_field(api_format)
    request[field] = inline_links(request[field], placeholders)
    pattern = "|".join(image.data for image in placeholders.values())
    return re.split(f"({pattern})".encode(), json.dumps(request, separators=(",", ":")).encode())
