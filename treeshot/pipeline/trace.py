"""The timings and fallbacks of one request."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from treeshot.errors import TreeshotError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Fallback:
    """A stage that was skipped or cut short."""

    stage: str
    cause: str
    retryable: bool = True
    """False for a deterministic result, such as an empty search, which a retry would repeat."""

    def __str__(self) -> str:
        return f"{self.stage}: {self.cause}"


@dataclass(slots=True)
class Trace:
    fallbacks: list[Fallback] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    """The duration of each stage."""

    @property
    def messages(self) -> list[str]:
        """The fallbacks as headers, JSON and logs show them."""
        return [str(fallback) for fallback in self.fallbacks]

    def add_fallback(self, stage: str, cause: str, *, retryable: bool = True) -> None:
        self.fallbacks.append(Fallback(stage, cause, retryable))

    def merge_trace(self, other: Trace) -> None:
        self.fallbacks += other.fallbacks
        self.seconds |= other.seconds

    @contextmanager
    def run_stage(self, stage: str) -> Iterator[None]:
        """Like `catch_errors`, and add the block's duration to `seconds[stage]`."""
        started_at = time.perf_counter()
        try:
            with self.catch_errors(stage):
                yield
        finally:
            self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - started_at

    @contextmanager
    def catch_errors(self, stage: str) -> Iterator[None]:
        """Suppress any exception from the block, and record it as a fallback."""
        try:
            yield
        except TreeshotError as error:
            self.add_fallback(stage, error.public)
            if error.public != str(error):
                log.warning("%s: %s", stage, error)
        except TimeoutError:
            self.add_fallback(stage, "timed out")
        except Exception as error:
            # Another library's message may contain a password or an image, so the client gets only its type.
            log.exception("%s failed", stage)
            self.add_fallback(stage, type(error).__name__)
