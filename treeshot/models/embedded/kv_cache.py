"""The attention keys and values of one call's tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

_SPARE_TOKENS = 64
"""Extra capacity in each buffer, so that most decode steps write in place without reallocating."""


class KVCache:
    """One buffer per layer, shaped (2, rows, heads, tokens, head size); the first axis is keys, values."""

    def __init__(self, layers: Iterable[Any] = ()) -> None:
        self._buffers = dict(enumerate(layers))
        self._lengths = {layer: state.shape[-2] for layer, state in self._buffers.items()}

    def __len__(self) -> int:
        return int(self._lengths.get(0, 0))

    def extend(self, layer: int, keys: Any, values: Any) -> Any:
        """Append `keys` and `values` to `layer`, and return a view of all its tokens."""
        buffer = self._buffers.get(layer)
        start = self._lengths.get(layer, 0)
        end = self._lengths[layer] = start + keys.shape[-2]
        if buffer is None or buffer.shape[-2] < end:
            new_buffer = keys.new_empty(2, *keys.shape[:2], end + _SPARE_TOKENS, keys.shape[-1])
            if buffer is not None:
                new_buffer[..., :start, :] = buffer[..., :start, :]
            buffer = self._buffers[layer] = new_buffer
        buffer[0, ..., start:end, :] = keys
        buffer[1, ..., start:end, :] = values
        return buffer[..., :end, :]

    def truncate(self, length: int) -> None:
        """Discard the tokens after the first `length` in every layer."""
        self._lengths = dict.fromkeys(self._buffers, length)

    def select_rows(self, row_indices: Sequence[int]) -> KVCache:
        """Return a copy that contains the rows `row_indices`, which may repeat."""
        return KVCache(buffer[:, list(row_indices), :, : len(self)] for buffer in self._buffers.values())

    def copy_range(self, start: int, end: int) -> Any:
        """Return a copy of the tokens `[start, end)`, with the layers as the first axis."""
        return torch.stack([buffer[..., start:end, :] for buffer in self._buffers.values()])
