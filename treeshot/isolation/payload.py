"""A sequence of bytes that is stored in memory or in a temporary file, and is sliced without copying."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from typing import IO

CHUNK_BYTES = 2**20
MAX_SMALL_BYTES = 8 * 2**20
"""A larger body is never kept in memory, and its transfers are rate-limited."""
_LARGE_CHUNK_INTERVAL_SECONDS = 0.005
_next_large_transfer_time = 0.0

Segment = bytes | range
"""Literal bytes, or offsets into a `Storage`."""


async def transfer_chunk[T](operation: Callable[[], T], body_size: int) -> T:
    """Run a blocking read or write of one chunk of a body of `body_size` bytes.

    The event loop copies every chunk to or from its socket. All large bodies share one rate limit, so together
    they take a bounded share of the loop, however many there are.
    """
    global _next_large_transfer_time
    if body_size > MAX_SMALL_BYTES:
        now = time.monotonic()
        delay = max(_next_large_transfer_time - now, 0)
        _next_large_transfer_time = now + delay + _LARGE_CHUNK_INTERVAL_SECONDS
        await asyncio.sleep(delay)
    return await asyncio.to_thread(operation)


class Storage:
    """The bytes that one or more payloads refer to: `file_size` bytes of `file`, followed by `data`."""

    __slots__ = ("data", "file", "file_size", "lock")

    def __init__(self, data: bytes | bytearray = b"") -> None:
        self.data = data
        self.file: IO[bytes] | None = None
        self.file_size = 0
        self.lock = threading.Lock()
        """Held while `file` is in use."""

    def read_span(self, start: int, stop: int) -> bytes | memoryview:
        """Raise ValueError if the storage was released."""
        if self.file is None or start >= self.file_size:
            if stop - self.file_size > len(data := self.data):
                raise ValueError("the storage was released")
            return memoryview(data)[start - self.file_size : stop - self.file_size]
        with self.lock:
            self.file.seek(start)
            prefix = self.file.read(min(stop, self.file_size) - start)
        return prefix + self.read_span(self.file_size, stop) if stop > self.file_size else prefix


class Payload:
    __slots__ = ("segments", "size", "storage")

    def __init__(self, storage: Storage, segments: Iterable[Segment]) -> None:
        self.storage = storage
        self.segments = tuple(segments)
        self.size = sum(map(len, self.segments))

    @staticmethod
    def from_bytes(data: bytes) -> Payload:
        return Payload(Storage(data), (range(len(data)),))

    @property
    def is_small(self) -> bool:
        """Whether `read_bytes` is cheap enough to call on the event loop."""
        return self.size <= CHUNK_BYTES and self.storage.file is None

    def with_segments(self, segments: Iterable[Segment]) -> Payload:
        """Return another payload over the same storage."""
        return Payload(self.storage, segments)

    def read_bytes(self) -> bytes | bytearray:
        data = self.storage.data
        if self.storage.file is None and self.segments == (range(len(data)),):
            return data
        return b"".join(self._iterate_slices())

    async def load_bytes(self) -> bytes | bytearray:
        return self.read_bytes() if self.is_small else await asyncio.to_thread(self.read_bytes)

    def iterate_chunks(self) -> Iterator[bytes | memoryview]:
        """Yield chunks of less than `2 * CHUNK_BYTES`. Blocks if the storage is a file."""
        slices: list[bytes | memoryview] = []
        size = 0
        for data_slice in self._iterate_slices():
            slices.append(data_slice)
            size += len(data_slice)
            if size >= CHUNK_BYTES:
                yield slices[0] if len(slices) == 1 else b"".join(slices)
                slices.clear()
                size = 0
        if size:
            yield b"".join(slices)

    async def stream_chunks(self) -> AsyncIterator[bytes | memoryview]:
        chunks = self.iterate_chunks()
        if self.storage.file is None:
            for chunk in chunks:
                yield chunk
            return
        while chunk := await transfer_chunk(partial(next, chunks, b""), self.size):
            yield chunk

    def _iterate_slices(self) -> Iterator[bytes | memoryview]:
        for segment in self.segments:
            if isinstance(segment, range):
                for start in segment[::CHUNK_BYTES]:
                    yield self.storage.read_span(start, min(start + CHUNK_BYTES, segment.stop))
            else:
                for start in range(0, len(segment), CHUNK_BYTES):
                    yield memoryview(segment)[start : start + CHUNK_BYTES]
