"""Start-up and recalibration. A server runs them in the background, and the Python API on demand."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from treeshot.augmentation.default_sources import DefaultSourceCache
from treeshot.concurrency import gather_or_cancel
from treeshot.kb_builder.embedding import embed_pending
from treeshot.pipeline import Trace
from treeshot.runtime import Runtime
from treeshot.store.retrieval import require_collection

log = logging.getLogger(__name__)

_MAX_RECALIBRATION_SHARE = 0.05
"""The share of its time that a sequence of changes spends on recalibration."""

_Step = Callable[[], Awaitable[object]]


class BackgroundTasks:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.default_sources = DefaultSourceCache(runtime)
        self.ready = asyncio.Event()
        """Clear from `start` until start-up has ended, whether or not every step succeeded."""
        self.ready.set()
        self._task: asyncio.Task[None] | None = None
        self._startup_deadline: float | None = None
        self._is_encoder_loaded = False
        self._has_pending_changes = False
        self._next_recalibration_at = 0.0

    def start(self) -> None:
        """Load everything, then poll the collections until `aclose`. A request retries a step that failed."""
        self.ready.clear()
        self._task = asyncio.get_running_loop().create_task(self._run_forever())

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self.apply_pending_changes()

    async def wait_until_ready(self) -> None:
        """Raises TimeoutError. All requests share one deadline, because a start-up may never end."""
        if self._startup_deadline is None:
            timeout = self._runtime.settings.startup_wait_ms / 1000
            self._startup_deadline = asyncio.get_running_loop().time() + timeout
        async with asyncio.timeout_at(self._startup_deadline):
            await self.ready.wait()

    async def load_encoder(self, collection: str | None = None) -> None:
        """Load the encoder and the plugins, once. Raises without loading if `collection` does not exist."""
        if self._is_encoder_loaded:
            return
        if collection is not None:
            require_collection(await asyncio.to_thread(self._runtime.index.get_state, collection))
        await self._runtime.warm_up(models=False)
        self._is_encoder_loaded = True

    def record_change(self) -> None:
        """Recalibrate now, blocking, unless that was done recently. See `apply_pending_changes`."""
        self._has_pending_changes = True
        if time.monotonic() >= self._next_recalibration_at:
            self._recalibrate_collections()

    async def apply_pending_changes(self) -> None:
        if self._has_pending_changes:
            await _run_step("calibration", partial(asyncio.to_thread, self._recalibrate_collections))

    async def _run_forever(self) -> None:
        runtime = self._runtime
        steps: dict[str, _Step] = {
            "defaults": self.default_sources.refresh_sources,
            "encoder": self.load_encoder,
            "collection": partial(
                asyncio.to_thread, runtime.index.get_space_by_name, runtime.settings.collection
            ),
            "models": runtime.models.warm_up,
        }
        # Sequentially, because concurrent imports of these libraries can fail.
        for name, step in steps.items():
            for message in await _run_step(name, step):
                log.warning("start-up: %s", message)
        self.ready.set()
        log.info("ready")
        await gather_or_cancel(
            [
                self._repeat_step("refill", self._drain_embedding_queue),
                self._repeat_step("defaults", self.default_sources.refresh_sources),
            ]
        )

    async def _repeat_step(self, name: str, step: _Step) -> None:
        previous_messages: list[str] = []
        while True:
            messages = await _run_step(name, step)
            if messages and messages != previous_messages:
                log.warning("%s", messages[0])
            previous_messages = messages
            await asyncio.sleep(self._runtime.settings.refill_seconds)

    async def _drain_embedding_queue(self) -> None:
        while await asyncio.to_thread(self._recalibrate_collections):
            pass

    def _recalibrate_collections(self) -> bool:
        """Embed one batch of pending rows and recalibrate. Return whether any row was embedded."""
        runtime = self._runtime
        self._has_pending_changes = False
        started_at = time.monotonic()
        count = embed_pending(runtime.database, runtime.encoder, runtime.settings.retrieval)
        self._next_recalibration_at = started_at + (time.monotonic() - started_at) / _MAX_RECALIBRATION_SHARE
        return bool(count)


async def _run_step(name: str, step: _Step) -> list[str]:
    """Return the error message, if `step` raises."""
    trace = Trace()
    with trace.catch_errors(name):
        await step()
    return trace.messages
