"""Detect an error at the start of a LiteLLM stream without consuming any event."""

import re
from collections import deque
from collections.abc import AsyncIterable, Callable
from typing import Any, Self

from litellm import CustomStreamWrapper
from litellm.responses.streaming_iterator import ResponsesAPIStreamingIterator

_LEADING_TYPE = re.compile(r'\{\s*"(?:(error)"\s*:\s*[{"]|(?:object|type)"\s*:\s*"([\w.]+)")')
# OpenAI sends these before it validates the prompt's length.
_PREAMBLE_TYPES = "response.created", "response.in_progress"
_ERROR_TYPES = "error", "response.failed"


async def starts_with_error(response: Any) -> bool:
    """Return whether `response` is a stream that fails before any output. Raises if the stream fails to open.

    This reads the provider's iterator, because LiteLLM's wrapper would log the error as the request's result.
    """
    # A Responses stream that is served through chat completions wraps a chat stream.
    stream = getattr(response, "litellm_custom_stream_wrapper", response)
    if isinstance(stream, CustomStreamWrapper):
        chunks = await stream.fetch_stream()  # some providers send the HTTP request only here
        if not isinstance(chunks, AsyncIterable):
            return False
        stream.completion_stream = buffered = _BufferedIterator(chunks)
        await buffered.peek()
        return buffered.error is not None
    if isinstance(stream, ResponsesAPIStreamingIterator):
        stream.stream_iterator = buffered = _BufferedIterator(stream.stream_iterator)
        event = await buffered.peek(skip=lambda event: _get_event_type(event) in _PREAMBLE_TYPES)
        return buffered.error is not None or _get_event_type(event) in _ERROR_TYPES
    return False


def _get_event_type(event: Any) -> str | None:
    """Return the name of the server-sent `event`, or else the type that its data starts with."""
    match = _LEADING_TYPE.match(event.data)
    return event.event or (match[1] or match[2] if match else None)


class _BufferedIterator:
    """Replays what `peek` read from `source`, and delegates the rest, including attributes such as `aclose`."""

    def __init__(self, source: AsyncIterable[Any]) -> None:
        self._source = source
        self._iterator = aiter(source)
        self._buffer: deque[Any] = deque()
        self.error: Exception | None = None
        """What `source` raised during `peek`. StopAsyncIteration if it ended."""

    async def peek(self, skip: Callable[[Any], bool] = lambda _: False) -> Any:
        """Return the first item that `skip` does not match, or None if the source raises or ends before one."""
        while not self._buffer or skip(self._buffer[-1]):
            try:
                self._buffer.append(await anext(self._iterator))
            except Exception as error:  # noqa: BLE001  # __anext__ raises it again
                self.error = error
                return None
        return self._buffer[-1]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._buffer:
            return self._buffer.popleft()
        if self.error:
            raise self.error
        return await anext(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)
