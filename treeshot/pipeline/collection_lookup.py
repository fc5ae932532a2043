"""Read a collection's state, with a circuit breaker for a database that hangs."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

from treeshot.errors import TreeshotError
from treeshot.store.retrieval import ExampleIndex
from treeshot.store.spaces import CollectionState


class CollectionLookup:
    def __init__(self, index: ExampleIndex, timeout: float) -> None:
        self._index = index
        self._timeout = timeout
        # Below the 5-second connection timeout, so that an unreachable host also opens the breaker.
        self._slow_seconds = min(4, timeout / 2)
        self._probe: asyncio.Task[None] | None = None

    async def get_state(self, collection: str) -> CollectionState:
        """After a slow failure, fail immediately until a background probe gets a fast response."""
        if self._probe:
            raise TreeshotError("the database is not answering")
        started_at = time.monotonic()
        try:
            return await self._read_state(collection)
        except TreeshotError, TimeoutError:
            if time.monotonic() - started_at > self._slow_seconds and not self._probe:
                self._probe = asyncio.create_task(self._probe_database(collection))
            raise

    async def aclose(self) -> None:
        if self._probe:
            self._probe.cancel()
            await asyncio.wait([self._probe])
        self._executor.shutdown(wait=False, cancel_futures=True)
        del self._executor

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        """A call that hangs keeps its thread, and LiteLLM needs the default executor for every request."""
        return ThreadPoolExecutor(16, "treeshot-lookup")

    async def _read_state(self, collection: str) -> CollectionState:
        call = asyncio.get_running_loop().run_in_executor(self._executor, self._index.get_state, collection)
        return await asyncio.wait_for(call, self._timeout)

    async def _probe_database(self, collection: str) -> None:
        try:
            while True:
                started_at = time.monotonic()
                with suppress(TreeshotError, TimeoutError):
                    await self._read_state(collection)
                if time.monotonic() - started_at <= self._slow_seconds:
                    return
        finally:
            self._probe = None
