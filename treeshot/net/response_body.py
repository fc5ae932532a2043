"""Read the body of an HTTP response up to a size limit."""

from collections.abc import AsyncGenerator

import aiohttp


async def stream_body(
    response: aiohttp.ClientResponse, max_bytes: float, error: Exception
) -> AsyncGenerator[bytes]:
    """Yield the body's chunks. Raise `error` once its declared or decompressed size exceeds `max_bytes`."""
    byte_count = 0
    async for chunk in response.content.iter_chunked(1 << 16):
        byte_count += len(chunk)
        if max(byte_count, response.content_length or 0) > max_bytes:
            raise error
        yield chunk


async def read_body(response: aiohttp.ClientResponse, max_bytes: float, error: Exception) -> bytes:
    """Return the chunks of `stream_body`, concatenated."""
    return b"".join([chunk async for chunk in stream_body(response, max_bytes, error)])
