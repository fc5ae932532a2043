"""Embed a problem's images and text."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from cachetools import LRUCache

from treeshot.encoder.preemption import is_preempting
from treeshot.encoder.towers import ImageTower, TextTower
from treeshot.encoder.vectors import (
    Embedding,
    Vectors,
    normalise_vectors,
)
from treeshot.images import Image
from treeshot.settings.storage import EncoderSettings
from treeshot.types import Problem

_CONTENTION_SECONDS = 60
"""How long batches stay small after a thread has waited for the lock."""


class Encoder(Protocol):
    @property
    def name(self) -> str:
        """The encoder's identifier. Embeddings are comparable only if their encoders have the same name."""

    def encode(self, problems: Sequence[Problem]) -> list[Embedding]:
        """Return one embedding per problem. Thread-safe and blocking, so call it off the event loop."""


def get_embedding_text(problem: Problem) -> str:
    """Return the text to embed. The choices are sorted because their order carries no information."""
    return "\n".join([problem.stem, *sorted(problem.choices)]).strip()


class TransformerEncoder:
    """An image model and a text model, both loaded through sentence-transformers on first use."""

    def __init__(self, settings: EncoderSettings, device: str | None = None) -> None:
        self.name = f"{settings.image}+{settings.text}"
        self._image_tower = ImageTower(settings.image, device)
        self._text_tower = TextTower(settings.text, device)
        self._cache: LRUCache[Image | str, Vectors] = LRUCache(512)
        self._lock = threading.Lock()
        self._queue_lock = threading.Lock()
        self._contended_until = 0.0

    def encode(self, problems: Sequence[Problem]) -> list[Embedding]:
        images = self._encode_inputs(
            self._image_tower, [image for problem in problems for image in problem.images]
        )
        texts = self._encode_inputs(
            self._text_tower, [text for problem in problems if (text := get_embedding_text(problem))]
        )
        with self._acquire_lock():
            image_dimension = self._image_tower.get_dimension()
            text_dimension = self._text_tower.get_dimension()
        return [
            Embedding(
                join_vectors([images[image] for image in problem.images], image_dimension),
                join_vectors([texts[text] for text in [get_embedding_text(problem)] if text], text_dimension),
            )
            for problem in problems
        ]

    def clear_cache(self) -> None:
        with self._lock:
            self._cache.clear()

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        """Acquire the model lock fairly: a thread cannot reacquire it ahead of a waiting thread."""
        if is_preempting.get():
            yield
            return
        with self._queue_lock:
            if not self._lock.acquire(blocking=False):
                self._contended_until = time.monotonic() + _CONTENTION_SECONDS
                self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _encode_inputs(self, tower: ImageTower | TextTower, inputs: list[Any]) -> dict[Any, Vectors]:
        """Return the vectors by input. The lock is released after each batch, so other threads can interleave."""
        vectors_by_input: dict[Any, Vectors] = {}
        pending = list(dict.fromkeys(inputs))
        while pending:
            with self._acquire_lock():
                batch_size = tower.get_batch_size(contended=time.monotonic() < self._contended_until)
                batch = pending[:batch_size]
                del pending[:batch_size]
                vectors_by_input |= {item: self._cache[item] for item in batch if item in self._cache}
                if uncached_inputs := [item for item in batch if item not in vectors_by_input]:
                    vectors_by_input |= zip(uncached_inputs, tower(uncached_inputs), strict=True)
                    # The key omits the image bytes, so that the cache does not retain them.
                    self._cache.update(
                        {_get_cache_key(item): vectors_by_input[item] for item in uncached_inputs}
                    )
        return vectors_by_input


def _get_cache_key(item: Image | str) -> Image | str:
    return item if isinstance(item, str) else Image(item.digest, b"", item.mime, item.size)


def join_vectors(parts: Sequence[Vectors], dimension: int) -> Vectors:
    if not parts:
        return Vectors(np.zeros(dimension, np.float32), np.zeros((0, dimension), np.float32))
    return Vectors(
        normalise_vectors(np.mean([part.pooled for part in parts], axis=0)),
        np.concatenate([part.tokens for part in parts]),
    )
