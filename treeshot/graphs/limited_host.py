"""Limit one request's use of the shared thread pool."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from treeshot.encoder import Embedding
from treeshot.graphs.contract import GraphHost
from treeshot.types import Problem

MAX_CONCURRENT_CALLS = 2


class LimitedHost:
    """Queue calls beyond `MAX_CONCURRENT_CALLS` per request, so that they do not delay other requests."""

    def __init__(self, host: GraphHost) -> None:
        self.settings = host.settings
        self.database = host.database
        self._host = host
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

    def encode(self, problems: Sequence[Problem]) -> Awaitable[list[Embedding]]:
        return self._host.encode(problems)

    async def call[**P, T](self, blocking: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._semaphore:
            return await self._host.call(blocking, *args, **kwargs)
