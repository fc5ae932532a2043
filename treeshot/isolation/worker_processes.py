"""Child processes for work that grows with a request's input: parsing JSON and decoding images.

A thread would not isolate this work: a decoder holds the GIL for a whole call, and a thread's memory cannot be
limited. Jobs run in three tiers, each with its own queue, so a small job never waits behind a large one. A job
starts in the lowest tier that admits its input, and moves up if it exceeds that tier's memory or CPU limit.
"""

import asyncio
import atexit
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from io import BufferedReader
from typing import Any, Concatenate, NoReturn

from treeshot.errors import TreeshotError
from treeshot.isolation.payload import Payload

_MB = 2**20

current_client: ContextVar[str] = ContextVar("current_client", default="")
"""Identifies the client of the running request. Queues are fair between clients."""


@dataclass(frozen=True, slots=True)
class Tier:
    name: str
    process_count: int
    max_input_bytes: float
    max_estimated_bytes: float
    """The largest value that `require_memory` accepts."""
    memory_limit_bytes: int
    """For each process. Enforced by the kernel on Linux."""
    cpu_limit_seconds: float
    niceness: int


TIERS = (
    Tier("small", 2, 8 * _MB, 36 * _MB, 80 * _MB, 0.5, 0),
    Tier("medium", 1, 32 * _MB, 128 * _MB, 176 * _MB, 3, 19),
    Tier("large", 1, float("inf"), float("inf"), 576 * _MB, 60, 19),
)

_SMALL_TIER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(8 * _MB), "MALLOC_TRIM_THRESHOLD_": str(32 * _MB)}
"""glibc then reuses the buffers of the previous job, instead of unmapping them and faulting them in again."""


class WorkerError(TreeshotError):
    """A worker process could not complete a job, whose input may be valid."""


class ResourceLimitExceeded(WorkerError):
    """A job needs more memory or CPU time than its tier has."""


class _CpuLimitExceeded(BaseException):
    """Not an `Exception`, so that a library's handler does not catch it."""


@dataclass(frozen=True, slots=True)
class _Job:
    header: bytes
    content: Payload
    result: Future[Any] = field(default_factory=Future)


class _WorkerProcess:
    """A child process and its socket. Standard output is not used, because start-up code may print to it."""

    def __init__(self, tier: Tier) -> None:
        self._socket, child_socket = socket.socketpair()
        self._reader = self._socket.makefile("rb")
        with child_socket:
            descriptor = child_socket.fileno()
            # Not `multiprocessing`, which would import the host application's main module again.
            script = f"import {__name__} as workers; workers.serve_jobs({TIERS.index(tier)}, {descriptor})"
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            if tier is TIERS[0]:
                environment |= _SMALL_TIER_ENVIRONMENT
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env=environment,
            )

    def execute_job(self, job: _Job) -> Any:
        """Return `(succeeded, result or exception)`."""
        self._socket.sendall(job.header)
        remaining_bytes = job.content.size
        with suppress(ValueError):  # the request was cancelled, and has released its body
            for chunk in job.content.iterate_chunks():
                self._socket.sendall(chunk)
                remaining_bytes -= len(chunk)
        if remaining_bytes:  # padding keeps the process usable for other clients
            self._socket.sendall(bytes(remaining_bytes))
        return pickle.load(self._reader)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.close()
        self._socket.close()


class _WorkerPool:
    """One tier's processes, which take jobs from the clients in round-robin order.

    A thread exists only while there are jobs, so an idle pool has no threads to shut down.
    """

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self._lock = threading.Lock()
        self._queues: dict[str, deque[_Job]] = {}
        self._idle_workers: list[_WorkerProcess] = []
        self._thread_count = 0
        self._is_stopping = False

    def submit_job(self, job: _Job) -> asyncio.Future[Any]:
        with self._lock:
            self._is_stopping = False
            self._queues.setdefault(current_client.get(), deque()).append(job)
            if self._thread_count < self.tier.process_count:
                name = f"treeshot-{self.tier.name}-jobs"
                threading.Thread(target=self._drain_queues, name=name, daemon=True).start()
                self._thread_count += 1
        return asyncio.wrap_future(job.result)

    def stop_workers(self) -> None:
        with self._lock:
            self._is_stopping = True
            workers = self._idle_workers
            self._idle_workers = []
        for worker in workers:
            worker.close()

    def _drain_queues(self) -> None:
        while job := self._take_job():
            try:
                job.result.set_result(self._execute_job(job))
            except Exception as error:  # noqa: BLE001 - `run_job` raises it
                job.result.set_exception(error)
        if self._is_stopping:
            self.stop_workers()

    def _take_job(self) -> _Job | None:
        with self._lock:
            while self._queues:
                client = next(iter(self._queues))
                queue = self._queues.pop(client)
                job = queue.popleft()
                if queue:
                    self._queues[client] = queue
                if job.result.set_running_or_notify_cancel():
                    return job
            self._thread_count -= 1
            return None

    def _execute_job(self, job: _Job) -> Any:
        with self._lock:
            worker = self._idle_workers.pop() if self._idle_workers else None
        if worker and worker.process.poll() is not None:
            worker.close()
            worker = None
        try:
            worker = worker or _WorkerProcess(self.tier)
            succeeded, result = worker.execute_job(job)
        except OSError, EOFError, pickle.UnpicklingError:
            if worker:
                worker.close()
            raise WorkerError("the worker process exited before it finished") from None
        with self._lock:
            self._idle_workers.append(worker)
        if not succeeded:
            raise result
        return result


_pools: list[_WorkerPool] = []
_current_tier = TIERS[-1]


def _create_pools() -> None:
    _pools[:] = map(_WorkerPool, TIERS)


def stop_workers() -> None:
    """Stop the idle processes now, and the others when their queues are empty. A later job starts new ones."""
    for pool in _pools:
        pool.stop_workers()


_create_pools()
os.register_at_fork(after_in_child=_create_pools)  # the parent's threads and processes are not the child's
atexit.register(stop_workers)


async def run_job[**P, T](
    function: Callable[Concatenate[bytearray, P], T], content: Payload, /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Return `function(bytes of content, *args)`, computed in a child process.

    The child imports the module of `function`, so that module must be quick to import.
    """
    header = pickle.dumps((function, args, kwargs, content.size))
    *lower_pools, highest_pool = (pool for pool in _pools if content.size <= pool.tier.max_input_bytes)
    result: T
    for pool in lower_pools:
        with suppress(ResourceLimitExceeded):
            result = await pool.submit_job(_Job(header, content))
            return result
    result = await highest_pool.submit_job(_Job(header, content))
    return result


async def start_workers(function: Callable[[bytearray], object]) -> None:
    """Start the processes that ordinary requests use, and import the module of `function` in them."""
    await asyncio.gather(*(run_job(function, Payload.from_bytes(b"")) for _ in range(TIERS[0].process_count)))


def require_memory(estimated_bytes: int) -> None:
    """Called by a job, to move to a higher tier before it spends time in this one."""
    if estimated_bytes > _current_tier.max_estimated_bytes:
        raise MemoryError


def serve_jobs(tier_index: int, descriptor: int) -> None:
    """The main function of a child process. It returns when the parent closes the socket or exits."""
    global _current_tier
    tier = _current_tier = TIERS[tier_index]
    # A signal to the process group must not fail the requests that the parent is draining.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, _interrupt_job)
    os.nice(tier.niceness)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (tier.memory_limit_bytes, tier.memory_limit_bytes))
    connection = socket.socket(fileno=descriptor)
    with connection, connection.makefile("rb") as reader, suppress(EOFError, ConnectionError):
        while True:
            connection.sendall(_run_next_job(tier, reader))


def _run_next_job(tier: Tier, reader: BufferedReader) -> bytes:
    function, args, kwargs, size = pickle.load(reader)
    content = bytearray(size)
    if reader.readinto(content) < size:
        raise EOFError
    error: Exception
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, tier.cpu_limit_seconds)
            return pickle.dumps((True, function(content, *args, **kwargs)))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except MemoryError:
        error = ResourceLimitExceeded(f"decoding needs more than {tier.memory_limit_bytes // _MB} MB")
    except _CpuLimitExceeded:
        error = ResourceLimitExceeded(f"decoding needs more than {tier.cpu_limit_seconds:g} s of CPU time")
    except Exception as raised:  # noqa: BLE001 - the parent raises it
        error = raised.with_traceback(None)
    return pickle.dumps((False, error))


def _interrupt_job(*_: object) -> NoReturn:
    raise _CpuLimitExceeded
