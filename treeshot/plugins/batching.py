"""Schedule the encoder. Small calls that wait at the same time share a batch, and large calls run in steps.

A step is one image, or a few texts. Batches of small calls alternate with single steps of large calls, and also
run between the layers of a step, so a small call waits for about one layer, however many large calls there are.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

from treeshot.encoder import Embedding, Encoder, join_vectors
from treeshot.encoder.preemption import on_layer_boundary
from treeshot.types import Problem

_MAX_BATCH_CALLS = 16
_MAX_STEP_TEXTS = 16
_MAX_STEP_CHARACTERS = 4000
_MAX_SMALL_CALL_PROBLEMS = 4

is_large_request = ContextVar("is_large_request", default=False)
"""Set while a request with a large body is served. All its calls are then scheduled as large calls."""


@dataclass(slots=True, eq=False)
class _EncoderStep:
    problems: Sequence[Problem]
    result: Future[list[Embedding]] = field(default_factory=Future)


class EncoderBatcher:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._small_calls: deque[_EncoderStep] = deque()
        self._large_call_steps: deque[_EncoderStep] = deque()
        self._lock = threading.Lock()

    async def encode(self, problems: Sequence[Problem]) -> list[Embedding]:
        if _is_small_call(problems):
            return await asyncio.wrap_future(self._submit_step(problems, self._small_calls.append))
        embeddings: list[Embedding] = []
        for step in _group_steps(problems):
            embeddings += await asyncio.wrap_future(self._submit_step(step, self._large_call_steps.append))
        return _join_steps(problems, embeddings)

    def encode_at_low_priority(self, problems: Sequence[Problem]) -> list[Embedding]:
        """Like `encode` for a large call, but blocking.

        Its steps go to the front of the large calls' queue, because the caller holds a parsed body in memory.
        """
        steps = (
            self._submit_step(step, self._large_call_steps.appendleft).result()
            for step in _group_steps(problems)
        )
        return _join_steps(problems, list(chain.from_iterable(steps)))

    def close(self) -> None:
        """The thread exits when its queue is empty. A later call starts another."""
        self._executor.shutdown(wait=False)
        del self._executor

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "treeshot-encode")

    def _submit_step(
        self, problems: Sequence[Problem], enqueue: Callable[[_EncoderStep], None]
    ) -> Future[list[Embedding]]:
        step = _EncoderStep(problems)
        with self._lock:
            enqueue(step)
        self._executor.submit(self._run_round)
        return step.result

    def _run_round(self) -> None:
        self._run_small_calls()
        with on_layer_boundary.set(self._run_small_calls):
            self._run_batch(self._take_steps(self._large_call_steps, 1))

    def _run_small_calls(self) -> None:
        self._run_batch(self._take_steps(self._small_calls, _MAX_BATCH_CALLS))

    def _take_steps(self, queue: deque[_EncoderStep], max_count: int) -> list[_EncoderStep]:
        steps: list[_EncoderStep] = []
        with self._lock:
            while queue and len(steps) < max_count:
                if (step := queue.popleft()).result.set_running_or_notify_cancel():
                    steps.append(step)
        return steps

    def _run_batch(self, steps: Sequence[_EncoderStep]) -> None:
        if not steps:
            return
        try:
            embeddings = iter(self._encoder.encode([problem for step in steps for problem in step.problems]))
        except Exception as error:  # noqa: BLE001 - the caller raises it
            if len(steps) == 1:
                steps[0].result.set_exception(error)
                return
            for step in steps:  # separately, so that only the call that caused the error fails
                self._run_batch([step])
            return
        for step in steps:
            step.result.set_result(list(islice(embeddings, len(step.problems))))


class LowPriorityEncoder:
    """An `Encoder` whose calls yield to the small calls of `batcher`."""

    def __init__(self, name: str, batcher: EncoderBatcher) -> None:
        self.name = name
        self._batcher = batcher

    def encode(self, problems: Sequence[Problem]) -> list[Embedding]:
        return self._batcher.encode_at_low_priority(problems)


def _is_small_call(problems: Sequence[Problem]) -> bool:
    return (
        not is_large_request.get()
        and len(problems) <= _MAX_SMALL_CALL_PROBLEMS
        and all(len(problem.images) <= 1 for problem in problems)
        and _count_characters(problems) < _MAX_STEP_CHARACTERS
    )


def _count_characters(problems: Sequence[Problem]) -> int:
    return sum(len(text) for problem in problems for text in (problem.question, *problem.choices))


def _split_problem(problem: Problem) -> list[Problem]:
    """Return problems of at most one image each. The first has the text."""
    return [
        replace(problem, images=problem.images[:1]),
        *(Problem("", (image,)) for image in problem.images[1:]),
    ]


def _merge_embeddings(parts: Sequence[Embedding]) -> Embedding:
    """The inverse of `_split_problem`."""
    if len(parts) == 1:
        return parts[0]
    return Embedding(join_vectors([part.image for part in parts], len(parts[0].image.pooled)), parts[0].text)


def _join_steps(problems: Sequence[Problem], embeddings: Sequence[Embedding]) -> list[Embedding]:
    """The inverse of `_group_steps`."""
    iterator = iter(embeddings)
    return [_merge_embeddings(list(islice(iterator, max(len(problem.images), 1)))) for problem in problems]


def _group_steps(problems: Sequence[Problem]) -> Iterator[list[Problem]]:
    step: list[Problem] = []
    for problem in chain.from_iterable(map(_split_problem, problems)):
        step.append(problem)
        if problem.images or len(step) == _MAX_STEP_TEXTS or _count_characters(step) >= _MAX_STEP_CHARACTERS:
            yield step
            step = []
    if step:
        yield step
