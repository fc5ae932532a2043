"""State that plugins share across requests: the database, the encoder, open resources and caches."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Protocol

from treeshot.encoder import Embedding, Encoder
from treeshot.plugins.batching import EncoderBatcher, LowPriorityEncoder
from treeshot.settings import Settings
from treeshot.store.database import Database
from treeshot.types import Problem


class Resource(Protocol):
    async def aclose(self) -> None: ...


class Services:
    def __init__(self, settings: Settings, database: Database, encoder: Encoder) -> None:
        self.settings = settings
        self.database = database
        self.encoder = encoder
        # Dedicated threads: LiteLLM needs the loop's default executor for every request, even text-only.
        self._encoder_batcher = EncoderBatcher(encoder)
        self._resources: dict[object, Any] = {}
        self._caches: dict[object, Any] = {}

    @property
    def low_priority_encoder(self) -> Encoder:
        return LowPriorityEncoder(self.encoder.name, self._encoder_batcher)

    async def encode(self, problems: Sequence[Problem]) -> list[Embedding]:
        """Return one embedding per problem. Concurrent calls share a batch."""
        return await self._encoder_batcher.encode(problems)

    async def call[**P, T](self, blocking: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a database call off the event loop."""
        return await asyncio.wrap_future(self._query_executor.submit(blocking, *args, **kwargs))

    def shared[R: Resource](self, make: Callable[[Services], R]) -> R:
        """Return the result of `make`, which is called once. The resource is closed with the runtime."""
        if make not in self._resources:
            self._resources[make] = make(self)
        resource: R = self._resources[make]
        return resource

    def cache[T](self, make: Callable[[Services], T]) -> T:
        """Like `shared`, for a value that needs no closing and may be discarded, as between `eval` methods."""
        if make not in self._caches:
            self._caches[make] = make(self)
        value: T = self._caches[make]
        return value

    def clear_caches(self) -> None:
        self._caches.clear()

    async def aclose(self) -> None:
        while self._resources:
            await self._resources.popitem()[1].aclose()
        self._encoder_batcher.close()
        self._query_executor.shutdown(wait=False)
        del self._query_executor

    @cached_property
    def _query_executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(8, "treeshot-query")
