"""Helpers for running asyncio tasks concurrently."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any


async def gather_or_cancel[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first exception cancels the other `calls`.

    Unlike `asyncio.TaskGroup`, it raises that exception itself and not an `ExceptionGroup`.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


async def cancel_and_wait(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
