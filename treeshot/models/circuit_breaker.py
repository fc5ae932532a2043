"""Concurrency limits and a circuit breaker, so that an overloaded or failed scorer does not delay requests."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from treeshot.models.contract import Model, ModelError, ModelResult, ModelUnavailable, Sample, Sampling
from treeshot.models.remote.completions import PROBE_GREETING
from treeshot.types import Prompt

log = logging.getLogger(__name__)

INITIAL_PROBE_INTERVAL_SECONDS = 0.5
MAX_PROBE_INTERVAL_SECONDS = 5.0
"""The interval between health probes doubles up to this limit."""


@dataclass(slots=True)
class CircuitBreakerState:
    active_searches: int = 0
    """The number of searches in progress."""
    is_down: bool = False


class CircuitBreaker:
    """Limits the concurrent calls and searches on `model`, and fails fast while it is down.

    A failed or cancelled call does not open the circuit, because its prompt or deadline may be the cause.
    It starts a health probe with a fixed prompt and `probe_timeout` seconds, whose result sets the state.
    """

    def __init__(
        self, model: Model, role: str, max_calls: int, max_searches: int, probe_timeout: float | None
    ) -> None:
        self.model = model
        self.role = role
        self.state = CircuitBreakerState()
        self._call_semaphore = asyncio.Semaphore(max_calls)
        self._max_searches = max_searches
        self._probe_timeout = probe_timeout
        self._success_count = 0
        self._cause = ""
        self._probe_task: asyncio.Task[None] | None = None

    def acquire_search_slot(self) -> None:
        """Hold a search slot until `release_search_slot`. Raise ModelUnavailable if the model is down or busy."""
        self._check_available()
        if self.state.active_searches >= self._max_searches:
            raise ModelUnavailable(f"the {self.role} is busy")
        self.state.active_searches += 1

    def release_search_slot(self) -> None:
        self.state.active_searches -= 1

    async def call_model[T](self, operation: Callable[[Model], Awaitable[T]]) -> T:
        self._check_available()
        async with self._call_semaphore:
            self._check_available()
            initial_success_count = self._success_count
            try:
                reply = await operation(self.model)
            except ModelUnavailable:
                self._start_probing()
                raise
            except asyncio.CancelledError:
                if self._probe_timeout and initial_success_count == self._success_count:
                    self._start_probing()
                raise
        self._success_count += 1
        self.state.is_down = False  # a probe may have timed out only because it was queued behind this call
        return reply

    async def aclose(self) -> None:
        if self._probe_task:
            self._probe_task.cancel()
            with suppress(asyncio.CancelledError):
                await self._probe_task

    def _check_available(self) -> None:
        if self.state.is_down:
            raise ModelUnavailable(f"the {self.role} is down: {self._cause}")

    def _start_probing(self) -> None:
        if self._probe_task is None or self._probe_task.done():
            self._probe_task = asyncio.create_task(self._probe_until_up())

    async def _probe_until_up(self) -> None:
        interval = INITIAL_PROBE_INTERVAL_SECONDS
        try:
            while cause := await self._probe_health():
                if not self.state.is_down:
                    log.warning("the %s is down: %s", self.role, cause)
                self.state.is_down = True
                self._cause = cause
                await asyncio.sleep(interval)
                interval = min(2 * interval, MAX_PROBE_INTERVAL_SECONDS)
            if self.state.is_down:
                log.info("the %s has recovered", self.role)
        finally:
            self.state.is_down = False
        await asyncio.sleep(INITIAL_PROBE_INTERVAL_SECONDS)  # rate-limits probes after cancelled calls

    async def _probe_health(self) -> str | None:
        """Return the cause if the model is down, else None. If another call succeeded meanwhile, it is not down."""
        initial_success_count = self._success_count
        cause = None
        try:
            async with asyncio.timeout(self._probe_timeout):
                await self.model.sample(PROBE_GREETING, Sampling(max_tokens=1))
        except TimeoutError:
            cause = "the health probe timed out"
        except ModelError as error:
            cause = str(error) if isinstance(error, ModelUnavailable) else None
        return cause if initial_success_count == self._success_count else None


class CircuitBreakerModel:
    """A model behind a circuit breaker. With `slots`, the first call acquires a search slot or is rejected."""

    def __init__(
        self,
        get_name: Callable[[], str],
        get_breaker: Callable[[], Awaitable[CircuitBreaker]],
        slots: SearchSlots | None = None,
    ) -> None:
        self._get_name = get_name
        self._get_breaker = get_breaker
        self._slots = slots

    @property
    def name(self) -> str:
        return self._get_name()

    async def sample(self, prompt: Prompt, sampling: Sampling) -> ModelResult[Sequence[Sample]]:
        return await self._call_model(lambda model: model.sample(prompt, sampling))

    async def logprob(self, prompt: Prompt, text: str) -> ModelResult[Sequence[float]]:
        return await self._call_model(lambda model: model.logprob(prompt, text))

    async def aclose(self) -> None:
        """Do nothing: the wrapped model is owned by the caller."""

    async def _call_model[T](self, operation: Callable[[Model], Awaitable[T]]) -> T:
        breaker = await self._get_breaker()
        if self._slots:
            self._slots.acquire_slot(breaker)
        return await breaker.call_model(operation)


class SearchSlots:
    """The search slots that one request holds, at most one per circuit breaker."""

    def __init__(self) -> None:
        self._acquired: set[CircuitBreaker] = set()
        self._rejections: dict[CircuitBreaker, str] = {}
        self._is_closed = False

    def acquire_slot(self, breaker: CircuitBreaker) -> None:
        if self._is_closed:
            raise ModelUnavailable("the search session is closed")
        if breaker in self._rejections:
            raise ModelUnavailable(self._rejections[breaker])
        if breaker not in self._acquired:
            try:
                breaker.acquire_search_slot()
            except ModelUnavailable as error:
                self._rejections[breaker] = str(error)
                raise
            self._acquired.add(breaker)

    def close(self) -> None:
        self._is_closed = True
        while self._acquired:
            self._acquired.pop().release_search_slot()
