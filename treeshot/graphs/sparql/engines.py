"""The embedded SPARQL engines: one process per collection, synchronized from PostgreSQL."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path

from treeshot.graphs.contract import GraphHost
from treeshot.graphs.sparql import results
from treeshot.graphs.sparql.terms import SparqlQueryError
from treeshot.store import triples_feed
from treeshot.store.triples_feed import GraphVersion

_FAST_LOAD_TRIPLES = 20_000
"""The number of triples that an engine loads without noticeable delay."""
_STOPPED_MESSAGE = "the engine has stopped; it starts again with the next query"


class SparqlEngine:
    def __init__(self, host: GraphHost, collection: str, on_idle: Callable[[], None]) -> None:
        """`on_idle` is called whenever a sync finishes."""
        self._host = host
        self._collection = collection
        self._on_idle = on_idle
        # One dedicated thread serializes pipe access, so that loading a graph blocks no shared thread.
        self._executor = ThreadPoolExecutor(1, "treeshot-engine")
        self._command_pipe, child_end = Pipe()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("engine_process.py")],
                stdin=child_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.triple_count = 0
        self.user_count = 0
        self._loaded_version: GraphVersion | None = None
        self._sent_triple_count = 0
        self._sync_future: asyncio.Future[None] | None = None

    @property
    def is_healthy(self) -> bool:
        """Whether the process is alive and needs no restart. pyoxigraph does not free removed triples."""
        needs_restart = self._sent_triple_count > 1.5 * self.triple_count + 5 * _FAST_LOAD_TRIPLES
        return self._process.poll() is None and (self.is_in_use or not needs_restart)

    @property
    def is_in_use(self) -> bool:
        return self.user_count > 0 or self.is_syncing

    @property
    def is_syncing(self) -> bool:
        return self._sync_future is not None and not self._sync_future.done()

    def needs_bulk_load(self, version: GraphVersion) -> bool:
        return abs(version.size - (self._loaded_version or GraphVersion()).size) > _FAST_LOAD_TRIPLES

    async def wait_for_version(self, version: GraphVersion) -> None:
        """Wait until the engine is idle at `version` or later. Cancellation does not stop the sync."""
        has_started = False
        while self.is_syncing or not (has_started or self._loaded_version == version):
            if not self.is_syncing:
                self.start_sync()
                has_started = True
            assert self._sync_future
            await asyncio.shield(self._sync_future)

    def start_sync(self) -> None:
        if not self.is_syncing:
            self._sync_future = asyncio.wrap_future(self._executor.submit(self._sync_triples))
            self._sync_future.add_done_callback(lambda _: self._on_idle())
            self._sync_future.add_done_callback(lambda future: future.cancelled() or future.exception())

    def start_query(self, sparql: str, timeout_s: float) -> socket.socket:
        """Start `sparql` and return the response socket. Call this immediately after `wait_for_version`."""
        parent_end, child_end = socket.socketpair()
        self._executor.submit(self._send_query, sparql, timeout_s, child_end)
        return parent_end

    def close(self) -> asyncio.Future[None]:
        """Stop the engine and return a future for its exit. Running queries finish within their limits."""
        if self.is_syncing:
            self._process.kill()
        stopped = asyncio.wrap_future(self._executor.submit(self._stop_process))
        self._executor.shutdown(wait=False)
        return asyncio.shield(stopped)

    def _send_query(self, sparql: str, timeout_s: float, channel: socket.socket) -> None:
        """Send the query to the engine process. On failure, the reader sees EOF on `channel`."""
        memory_bytes = self._host.settings.sparql.memory_mb << 20
        with channel, suppress(OSError):
            # The alarm fires after the reader's timeout, so an early exit implies the memory limit.
            self._command_pipe.send(("query", sparql, timeout_s + 0.5, memory_bytes))
            send_handle(self._command_pipe, channel.fileno(), self._process.pid)

    def _stop_process(self) -> None:
        with self._command_pipe, suppress(OSError, EOFError):
            self._command_pipe.send(("confirm", ""))
            self._command_pipe.recv()  # every earlier query has now been forked
        self._process.kill()
        self._process.wait()

    def _sync_triples(self) -> None:
        loaded_version = self._loaded_version
        try:
            version = triples_feed.catch_up(
                self._host.database, self._collection, loaded_version, self._send_command
            )
            self._command_pipe.send(("confirm", ""))
            self._command_pipe.recv()
        except OSError, EOFError:
            raise SparqlQueryError(_STOPPED_MESSAGE) from None
        self._loaded_version = version

    def _send_command(self, command: str, triples: str) -> None:
        """Send `command`. Changes are idempotent, but an interrupted snapshot must restart from "clear"."""
        if command == "clear":
            self._loaded_version = None
            self._sent_triple_count = 0
        self._sent_triple_count += triples.count("\n")
        self._command_pipe.send((command, triples))


async def _receive_response(channel: socket.socket, timeout_s: float) -> bytes:
    """Return the response after the PID line. Kill the query process on timeout, error or cancellation."""
    channel.setblocking(False)
    loop = asyncio.get_running_loop()
    response = bytearray()
    is_running = True
    try:
        async with asyncio.timeout(timeout_s):
            while not response.endswith(b"\0") and (chunk := await loop.sock_recv(channel, 1 << 16)):
                results.append_chunk(response, chunk)
        is_running = False
    except TimeoutError:
        raise results.build_timeout_error(timeout_s) from None
    finally:
        if is_running:
            # After the shutdown, a process that has not sent its PID fails to send it and exits.
            with suppress(OSError, ValueError):
                channel.shutdown(socket.SHUT_RD)
                os.kill(int((response or channel.recv(32)).partition(b"\n")[0]), signal.SIGKILL)
    if not response:
        raise SparqlQueryError(_STOPPED_MESSAGE)
    return bytes(response.partition(b"\n")[2])


class SparqlEnginePool:
    """A pool of engines with at most `max_triples` in total. Idle engines are evicted in LRU order."""

    def __init__(self, host: GraphHost) -> None:
        self._host = host
        self._settings = host.settings.sparql
        self._engines: dict[str, SparqlEngine] = {}
        self._worker_semaphore = asyncio.Semaphore(self._settings.workers)
        self._release_event = asyncio.Event()

    async def load_graph(self, collection: str) -> None:
        version = await self._read_version(collection)
        async with self._acquire_engine(collection, version) as engine:
            await engine.wait_for_version(version)

    async def run_select(
        self, collection: str, sparql: str, timeout_s: float, *, wait_for_load: bool
    ) -> bytes:
        """Return the JSON results. `timeout_s` applies separately to queueing and to the query."""
        version = await self._read_version(collection)
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(timeout_s), self._acquire_engine(collection, version) as engine:
                    if not wait_for_load and engine.needs_bulk_load(version):
                        engine.start_sync()
                        raise TimeoutError
                    await engine.wait_for_version(version)
                    await stack.enter_async_context(self._worker_semaphore)
                    await engine.wait_for_version(version)
                    channel = stack.enter_context(engine.start_query(sparql, timeout_s))
            except TimeoutError:
                is_loading = collection in self._engines and self._engines[collection].is_syncing
                cause = "still loading the graph" if is_loading else "busy"
                raise SparqlQueryError(f"the engine is {cause}; try again shortly") from None
            response = await _receive_response(channel, timeout_s)
        if not response.endswith(b"\0"):
            raise SparqlQueryError(
                f"the query was ended: it needs more than {self._settings.memory_mb} MB, or is nested too deeply"
            )
        if response.startswith(b"!"):
            raise SparqlQueryError(response[1:-1].decode())
        return response[1:-1]

    async def aclose(self) -> None:
        await asyncio.gather(*(self._engines.pop(name).close() for name in list(self._engines)))

    async def _read_version(self, collection: str) -> GraphVersion:
        version = await self._host.call(triples_feed.get_version, self._host.database, collection)
        if version.size > self._settings.max_triples:
            raise SparqlQueryError(
                f"the graph has {version.size:,} triples, and the embedded engine takes "
                f"{self._settings.max_triples:,}: raise sparql.max_triples, or use an endpoint"
            )
        return version

    @asynccontextmanager
    async def _acquire_engine(self, collection: str, version: GraphVersion) -> AsyncIterator[SparqlEngine]:
        """Wait for capacity, then yield the engine of `collection`. It is not evicted within the block."""
        while (evicted_names := self._choose_evictions(collection, version.size)) is None:
            self._release_event.clear()
            await self._release_event.wait()
        close_futures = [self._engines.pop(name).close() for name in evicted_names]
        engine = self._engines.pop(collection, None) or SparqlEngine(
            self._host, collection, self._release_event.set
        )
        self._engines[collection] = engine
        engine.triple_count = version.size
        engine.user_count += 1
        try:
            await asyncio.gather(*close_futures)
            yield engine
        finally:
            engine.user_count -= 1
            self._release_event.set()

    def _choose_evictions(self, collection: str, triple_count: int) -> list[str] | None:
        """Return the collections to evict so that `collection` fits, or None if too few engines are idle."""
        other_engines = {name: engine for name, engine in self._engines.items() if name != collection}
        evicted_names = []
        if collection in self._engines and not self._engines[collection].is_healthy:
            evicted_names.append(collection)
        idle_names = [name for name, engine in other_engines.items() if not engine.is_in_use]
        while (
            len(other_engines) >= self._settings.max_graphs
            or triple_count + sum(engine.triple_count for engine in other_engines.values())
            > self._settings.max_triples
        ):
            if not idle_names:
                return None
            evicted_names.append(idle_names.pop(0))
            del other_engines[evicted_names[-1]]
        return evicted_names
