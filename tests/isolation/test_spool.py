"""Request bodies are buffered within the memory and disk budgets."""

import asyncio
import random

from tests.support.harness import wait_until
from treeshot.concurrency import cancel_and_wait
from treeshot.isolation import spool as spool_module
from treeshot.isolation import worker_processes
from treeshot.isolation.payload import Payload
from treeshot.isolation.spool import Buffers, Spool

MB = 2**20


async def test_spool_concurrent_uploads_exceed_disk_budget_all_finish_within_it():
    spool = Spool(memory_mb=1, disk_mb=28)
    disk_usage = []

    async def upload(index):
        async def iterate_chunks():
            for _ in range(40):
                disk_usage.append(spool.disk_bytes)
                yield bytes([index]) * (MB // 4)
                await asyncio.sleep(0)

        with worker_processes.current_client.set(str(index)), Buffers(spool) as buffers:
            payload = await buffers.store_chunks(iterate_chunks(), 10 * MB)
            return await payload.load_bytes() == bytes([index]) * 10 * MB

    assert await asyncio.gather(*map(upload, range(8))) == [True] * 8
    assert 10 * MB < max(disk_usage) <= 21 * MB


async def store_data(buffers, data):
    return await buffers.store_chunks(Payload.from_bytes(data).stream_chunks(), len(data))


async def test_spool_one_client_fills_its_share_other_client_is_not_blocked():
    spool = Spool(memory_mb=0, disk_mb=16)
    with Buffers(spool) as buffers:
        with worker_processes.current_client.set("stalled"):
            uploads = [asyncio.create_task(store_data(buffers, bytes(MB))) for _ in range(20)]
        await wait_until(lambda: sum(upload.done() for upload in uploads) == 8)
        assert (await store_data(buffers, bytes(2 * MB))).size == 2 * MB
        assert spool.disk_bytes == 10 * MB
        await cancel_and_wait(uploads)


async def test_spool_directory_is_unwritable_body_stays_in_memory(tmp_path):
    (tmp_path / "file").touch()
    spool = Spool(memory_mb=0, disk_mb=64, directory=tmp_path / "file")
    data = random.randbytes(9 * MB)
    for _ in range(8):  # more than the overflow budget in total
        with Buffers(spool) as buffers:
            assert await (await store_data(buffers, data)).load_bytes() == data
    assert spool.disk_bytes == spool.memory_bytes == 0


async def test_spool_disk_fills_during_upload_body_is_complete(monkeypatch):
    append_to_file = spool_module._append_to_file

    def append_until_full(storage, *arguments):
        if storage.file_size:
            raise OSError("the disk is full")
        append_to_file(storage, *arguments)

    monkeypatch.setattr(spool_module, "_append_to_file", append_until_full)
    data = random.randbytes(4 * MB)
    with Buffers(Spool(memory_mb=0, disk_mb=64)) as buffers:
        payload = await store_data(buffers, data)
        assert payload.storage.file_size == MB
        assert await payload.with_segments([range(7, len(data))]).load_bytes() == data[7:]
