"""Cache each collection's default sources, so that a text-only request needs no database call."""

import asyncio
import math
import time
from collections.abc import Mapping

from treeshot.runtime import Runtime
from treeshot.settings.selection import parse_source_names
from treeshot.store import collections


class DefaultSourceCache:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._refresh_lock = asyncio.Lock()
        self._refreshed_at = -math.inf
        self._names_by_collection: Mapping[str, tuple[str, ...] | None] = {}

    def get_sources(self, collection: str) -> tuple[str, ...]:
        return self._names_by_collection.get(collection) or ()

    async def refresh_sources(self) -> None:
        """Reload at most once in `refill_seconds`. On an error, the previous values stay cached."""
        runtime = self._runtime
        async with self._refresh_lock:
            if time.monotonic() - self._refreshed_at < runtime.settings.refill_seconds:
                return
            try:
                sources_by_collection = await asyncio.to_thread(
                    collections.get_default_sources, runtime.database
                )
            finally:
                self._refreshed_at = time.monotonic()
            self._names_by_collection = {
                name: parse_source_names(sources) for name, sources in sources_by_collection.items()
            }
