"""The asynchronous interface of the in-process model."""

import asyncio
import copy
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any

from treeshot.models.contract import ModelResult, ModelUnavailable, Sample, Sampling
from treeshot.models.embedded.scheduler import Job, JobSteps, Scheduler
from treeshot.models.embedded.stream_chunks import StreamChunk, merge_chunks
from treeshot.settings.models import ModelSettings
from treeshot.types import Prompt

_SHUTDOWN_MESSAGE = "the embedded model has been shut down"


class EmbeddedModel:
    """Implements `Model`. Concurrent calls are batched on one compute thread."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._engines: list[Any] = []  # zero or one engine; a list, so that copies share it
        self._executor = ThreadPoolExecutor(1, "embedded")
        self._scheduler = Scheduler(self._executor, self._get_engine, settings.batch_tokens)
        self._is_high_priority = True
        self._closed = threading.Event()

    def with_low_priority(self) -> EmbeddedModel:
        """Return a low-priority view of the same weights and caches, so target calls never queue behind it."""
        scorer = copy.copy(self)
        scorer._is_high_priority = False
        return scorer

    @property
    def name(self) -> str:
        """The model's name. The default depends on the hardware, so it is known only after loading."""
        return str(self._engines[0].name) if self._engines else self._settings.embedded_model or "embedded"

    async def warm_up(self) -> None:
        await asyncio.wrap_future(self._executor.submit(self._get_engine))

    async def clear_caches(self) -> None:
        """Clear the in-memory prefix and image caches. The `feature_cache` directory is not affected."""
        if self._engines:
            await asyncio.wrap_future(self._executor.submit(self._engines[0].clear_caches))

    def stream(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[StreamChunk]:
        """Yield one chunk per token. Closing the iterator cancels the call.

        An invalid `prompt` raises ModelError before the first chunk.
        """
        return self._run_job(lambda: self._get_engine().generate_samples(prompt, sampling))

    async def sample(self, prompt: Prompt, sampling: Sampling) -> ModelResult[Sequence[Sample]]:
        async with aclosing(self.stream(prompt, sampling)) as chunks:
            return merge_chunks([chunk async for chunk in chunks], sampling.n)

    async def logprob(self, prompt: Prompt, text: str) -> ModelResult[Sequence[float]]:
        replies: AsyncGenerator[ModelResult[Sequence[float]]] = self._run_job(
            lambda: self._get_engine().score_text(prompt, text)
        )
        async with aclosing(replies):
            return await anext(replies)

    async def aclose(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        await asyncio.wrap_future(
            self._executor.submit(self._scheduler.abort_all, ModelUnavailable(_SHUTDOWN_MESSAGE))
        )
        await asyncio.to_thread(self._executor.shutdown)
        self._engines.clear()

    def _get_engine(self) -> Any:
        if not self._engines:
            from treeshot.models.embedded import engine, weights

            self._engines.append(engine.InferenceEngine(weights.load_model(self._settings), self._settings))
        return self._engines[0]

    async def _run_job(self, create_steps: Callable[[], JobSteps]) -> AsyncGenerator[Any]:
        if self._closed.is_set():
            raise ModelUnavailable(_SHUTDOWN_MESSAGE)
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[Any] = asyncio.Queue()

        def deliver_result(result: Any) -> None:
            if not job.is_cancelled:
                loop.call_soon_threadsafe(results.put_nowait, result)

        job = Job(create_steps, self._is_high_priority, deliver_result)
        self._scheduler.submit_job(job)
        try:
            while not isinstance(result := await results.get(), StopIteration):
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            job.is_cancelled = True
