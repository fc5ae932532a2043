"""Buffer request bodies and fetched images within a memory budget and a disk budget.

A body must be kept until the target responds, which can take minutes. If it held memory for that long, one
client's slow uploads or slow generations would make the others wait. So whatever does not fit in memory goes to
an unlinked temporary file, and an upload pauses only when the disk budget is exhausted too. If the file
cannot be written, the rest of the body stays in memory, within a third budget.
"""

import asyncio
import tempfile
from collections import Counter
from collections.abc import AsyncIterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from treeshot.isolation.payload import CHUNK_BYTES, MAX_SMALL_BYTES, Payload, Storage, transfer_chunk
from treeshot.isolation.worker_processes import current_client

_LARGE_BODY_SHARE = 0.75
"""The share of a budget that bodies over `MAX_SMALL_BYTES` may fill."""
_CLIENT_SHARE = 0.5
"""The share of a budget that one client may fill."""
_OVERFLOW_BYTES = 64 * 2**20


@dataclass(slots=True, eq=False)
class _Allocation:
    storage: Storage
    client: str
    max_size: int | None
    memory_bytes: int = 0
    has_write_error: bool = False


class _ByteBudget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used_bytes = 0
        self._bytes_by_client: Counter[str] = Counter()
        self._bytes_by_allocation: Counter[_Allocation] = Counter()
        self._released = asyncio.Event()

    async def acquire_bytes(self, allocation: _Allocation, size: int) -> None:
        """Wait until the rest of the body fits. Some upload can then always finish, so there is no deadlock.

        Only bytes that have arrived are counted, so a slow upload reserves nothing in advance.
        """
        while not self._has_capacity(allocation):
            self._released.clear()
            await self._released.wait()
        self.used_bytes += size
        self._bytes_by_client[allocation.client] += size
        self._bytes_by_allocation[allocation] += size

    def release_bytes(self, allocation: _Allocation) -> None:
        if size := self._bytes_by_allocation.pop(allocation, 0):
            self.used_bytes -= size
            self._bytes_by_client -= Counter({allocation.client: size})
            self._released.set()

    def _has_capacity(self, allocation: _Allocation) -> bool:
        if (max_size := allocation.max_size) is None:
            return True
        limit = self.limit * (1 if max_size <= MAX_SMALL_BYTES else _LARGE_BODY_SHARE)
        held_bytes = self._bytes_by_allocation[allocation]
        return self.used_bytes - held_bytes <= max(limit - max_size, 0) and (
            self._bytes_by_client[allocation.client] - held_bytes <= max(limit * _CLIENT_SHARE - max_size, 0)
        )


class Spool:
    def __init__(self, memory_mb: float, disk_mb: float, directory: Path | None = None) -> None:
        self.memory_limit = int(memory_mb * 2**20)
        self.memory_bytes = 0
        self._directory = directory
        self._disk = _ByteBudget(int(disk_mb * 2**20))
        self._overflow = _ByteBudget(_OVERFLOW_BYTES)

    @property
    def disk_bytes(self) -> int:
        return self._disk.used_bytes

    def free_allocation(self, allocation: _Allocation) -> None:
        self.memory_bytes -= allocation.memory_bytes
        self._disk.release_bytes(allocation)
        self._overflow.release_bytes(allocation)
        allocation.storage.data = b""
        if allocation.storage.file:
            # Closing deletes the file, which takes time in proportion to its size.
            asyncio.get_running_loop().run_in_executor(None, _close_file, allocation.storage)

    async def spill_allocation(self, allocation: _Allocation, pending: bytearray) -> None:
        """Move the bytes that count towards the memory budget to the disk budget, or to the overflow budget."""
        if not (size := allocation.memory_bytes):
            return
        if not allocation.has_write_error:
            await self._disk.acquire_bytes(allocation, size)
            append = partial(_append_to_file, allocation.storage, pending, self._directory)
            try:
                await transfer_chunk(append, allocation.max_size or 0)
                pending.clear()
            except OSError:
                allocation.has_write_error = True
        if allocation.has_write_error:
            await self._overflow.acquire_bytes(allocation, size)
        allocation.memory_bytes -= size
        self.memory_bytes -= size


class Buffers:
    """One request's share of a spool. Its payloads are readable until `release_all` is called."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._allocations: list[_Allocation] = []

    def __enter__(self) -> Buffers:
        return self

    def __exit__(self, *_: object) -> None:
        self.release_all()

    def release_all(self) -> None:
        while self._allocations:
            self._spool.free_allocation(self._allocations.pop())

    async def store_chunks(self, chunks: AsyncIterable[bytes | memoryview], max_size: int | None) -> Payload:
        """Read `chunks`, whose total size is at most `max_size`. Reading pauses while the spool is full."""
        spool = self._spool
        pending = bytearray()
        storage = Storage(pending)
        allocation = _Allocation(storage, current_client.get(), max_size)
        self._allocations.append(allocation)
        async for chunk in chunks:
            pending += chunk
            allocation.memory_bytes += len(chunk)
            spool.memory_bytes += len(chunk)
            is_large = storage.file or max_size is None or max_size > MAX_SMALL_BYTES
            capacity = CHUNK_BYTES if is_large else MAX_SMALL_BYTES
            if allocation.memory_bytes > capacity or spool.memory_bytes > spool.memory_limit:
                await spool.spill_allocation(allocation, pending)
        if storage.file:
            await spool.spill_allocation(allocation, pending)
        return Payload(storage, [range(storage.file_size + len(pending))])

    async def store_bytes(self, data: bytes) -> Payload:
        """Store a job's result. It never waits for the disk budget, of which the request already holds a share."""
        return await self.store_chunks(Payload.from_bytes(data).stream_chunks(), None)


def _append_to_file(storage: Storage, data: bytearray, directory: Path | None) -> None:
    with storage.lock:
        if storage.file is None:
            if directory:
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Unbuffered, so that a failed write is not repeated by a later read.
            storage.file = tempfile.TemporaryFile(buffering=0, prefix="treeshot-body-", dir=directory)  # noqa: SIM115
        if storage.file.write(data) < len(data):
            raise OSError("the disk is full")
        storage.file_size += len(data)


def _close_file(storage: Storage) -> None:
    with storage.lock:
        if storage.file:
            storage.file.close()
