"""Continuous batching: concurrent calls share forward passes on one thread."""

import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

_ITERATION_BUDGET_SECONDS = 0.2
"""Time allowed between forward passes, such as for image encoding. Later jobs wait for the next iteration."""


@dataclass(frozen=True, slots=True)
class Reservation:
    """A job's first step: the maximum number of tokens that its KV cache will hold."""

    token_count: int


@dataclass(frozen=True, slots=True)
class ForwardRequest:
    """Tokens for the next forward pass. The result is the logprobs of each row's last `output_count` tokens."""

    ids: Any
    """Shaped (rows, tokens)."""
    positions: Any
    cache: Any
    output_count: int
    features: Sequence[Any] = ()


class ForwardEngine(Protocol):
    chunk_size: int
    """The approximate number of tokens per forward pass."""

    def forward(self, requests: Sequence[ForwardRequest]) -> Sequence[Any]:
        """Return one output per request. If it raises, the requests are unchanged and can be retried."""


type JobSteps = Generator[Any, Any]
"""Yields a Reservation, then any of: a ForwardRequest, a result, or None to let other jobs run."""


@dataclass(eq=False, slots=True)
class Job:
    create_steps: Callable[[], JobSteps]
    is_high_priority: bool
    deliver_result: Callable[[Any], None]
    """Receives each result, then the exception that ended the job: StopIteration on success."""
    is_cancelled: bool = False
    steps: JobSteps | None = None
    reserved_tokens: int = 0
    is_admitted: bool = False
    request: ForwardRequest | None = None
    output: Any = None


class Scheduler:
    """High-priority jobs run first and have their own `token_capacity`. Each priority is served FIFO."""

    def __init__(
        self, executor: Executor, get_engine: Callable[[], ForwardEngine], token_capacity: int
    ) -> None:
        self._executor = executor
        self._get_engine = get_engine
        self._token_capacity = token_capacity
        self._jobs: list[Job] = []
        self._is_running = False

    def submit_job(self, job: Job) -> None:
        self._executor.submit(self._enqueue_job, job)

    def abort_all(self, cause: Exception) -> None:
        """End every job with `cause`. Must be called on the scheduler's thread."""
        for job in list(self._jobs):
            self._finish_job(job, cause)

    def _enqueue_job(self, job: Job) -> None:
        self._jobs = sorted([*self._jobs, job], key=lambda job: not job.is_high_priority)
        if not self._is_running:
            self._is_running = True
            self._executor.submit(self._run_iteration)

    def _run_iteration(self) -> None:
        start_time = time.monotonic()
        for job in list(self._jobs):
            if job.is_cancelled:
                self._finish_job(job, StopIteration())
            elif job.request is None and (
                job.output is not None or time.monotonic() - start_time < _ITERATION_BUDGET_SECONDS
            ):
                self._run_or_fail(job, self._advance_job)
        self._run_batch(self._select_batch())
        self._is_running = bool(self._jobs)
        if self._is_running:
            self._executor.submit(self._run_iteration)

    def _advance_job(self, job: Job) -> None:
        if job.steps is None:
            job.steps = job.create_steps()
            job.reserved_tokens = next(job.steps).token_count
        job.is_admitted = job.is_admitted or self._can_admit(job)
        while job.is_admitted and job.request is None:
            step = job.steps.send(job.output)
            job.output = None
            if step is None:
                return
            if isinstance(step, ForwardRequest):
                job.request = step
            else:
                job.deliver_result(step)

    def _can_admit(self, job: Job) -> bool:
        earlier_jobs = [
            other
            for other in self._jobs[: self._jobs.index(job)]
            if other.is_high_priority == job.is_high_priority
        ]
        # Two jobs are always admitted, so that one long reply does not block all others.
        has_capacity = (
            len(earlier_jobs) < 2
            or job.reserved_tokens + sum(other.reserved_tokens for other in earlier_jobs)
            <= self._token_capacity
        )
        return has_capacity and all(other.is_admitted for other in earlier_jobs)

    def _select_batch(self) -> list[Job]:
        """Select every decoding job, and prefilling jobs until the batch has `chunk_size` tokens."""
        batch = []
        token_count = 0
        for job in self._jobs:
            if job.request and (job.request.ids.shape[1] == 1 or token_count < self._get_engine().chunk_size):
                batch.append(job)
                token_count += job.request.ids.numel()
        return batch

    def _run_batch(self, jobs: Sequence[Job]) -> None:
        """If the shared forward pass fails, retry each job separately, so that only the faulty job fails."""
        if len(jobs) > 1:
            with suppress(Exception):
                self._run_forward(jobs)
                return
        for job in jobs:
            self._run_or_fail(job, lambda job: self._run_forward([job]))

    def _run_forward(self, jobs: Sequence[Job]) -> None:
        outputs = self._get_engine().forward([job.request for job in jobs if job.request])
        for job, output in zip(jobs, outputs, strict=True):
            job.request = None
            job.output = output

    def _run_or_fail(self, job: Job, operation: Callable[[Job], None]) -> None:
        try:
            operation(job)
        except Exception as error:  # noqa: BLE001 - re-raised in the caller's task
            self._finish_job(job, error)

    def _finish_job(self, job: Job, cause: Exception) -> None:
        self._jobs.remove(job)
        if job.steps:
            job.steps.close()
        job.deliver_result(cause)
