"""Pooled text vectors of single sentences, cached apart from the encoder's images."""

from collections.abc import Sequence

from cachetools import LRUCache

from treeshot.encoder import Vector
from treeshot.plugins.services import Services
from treeshot.types import Problem

_CACHE_SIZE = 4096
_STEP_SIZE = 32
"""The cache is updated after each step, so that a request that times out still shortens the next one."""


class SentenceEncoder:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._cache: LRUCache[str, Vector] = LRUCache(_CACHE_SIZE)

    async def __call__(self, sentences: Sequence[str]) -> dict[str, Vector]:
        vectors = {sentence: self._cache[sentence] for sentence in sentences if sentence in self._cache}
        missing_sentences = [sentence for sentence in dict.fromkeys(sentences) if sentence not in vectors]
        for start in range(0, len(missing_sentences), _STEP_SIZE):
            step = missing_sentences[start : start + _STEP_SIZE]
            embeddings = await self._services.encode([Problem(sentence) for sentence in step])
            for sentence, embedding in zip(step, embeddings, strict=True):
                vectors[sentence] = self._cache[sentence] = embedding.text.pooled
        return vectors
