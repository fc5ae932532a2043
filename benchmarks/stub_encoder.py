"""A cheap stub encoder with the default encoder's dimensions. As a script, run `treeshot` with it."""

import zlib
from collections.abc import Sequence

import numpy as np

from treeshot.encoder import (
    IMAGE_GRID_SIZE,
    MAX_TEXT_TOKENS,
    Embedding,
    TransformerEncoder,
    Vectors,
    get_embedding_text,
)
from treeshot.types import Problem

IMAGE_WIDTH = 768
TEXT_WIDTH = 384


class StubEncoder:
    """Embeds images by the colour of each grid cell, and texts by their words."""

    name = "stub"
    _word_vectors = np.random.default_rng(0).standard_normal((1 << 12, TEXT_WIDTH), np.float32)
    _colour_projections = np.random.default_rng(1).standard_normal(
        (IMAGE_GRID_SIZE**2, 3, IMAGE_WIDTH), np.float32
    )

    def encode(self, problems: Sequence[Problem]):
        return [Embedding(self._encode_image(problem), self._encode_text(problem)) for problem in problems]

    def _encode_image(self, problem: Problem):
        cells = [
            np.asarray(image.open_pixels().resize((IMAGE_GRID_SIZE, IMAGE_GRID_SIZE)))
            for image in problem.images
        ]
        colours = np.array(cells, np.float32).reshape(-1, IMAGE_GRID_SIZE**2, 1, 3) - 127.5
        return _pool_vectors((colours @ self._colour_projections).reshape(-1, IMAGE_WIDTH))

    def _encode_text(self, problem: Problem):
        rows = [
            zlib.crc32(word.encode()) % len(self._word_vectors)
            for word in get_embedding_text(problem).split()
        ]
        return _pool_vectors(self._word_vectors[rows])


def _pool_vectors(rows):
    pooled = rows.sum(axis=0)
    tokens = rows[:MAX_TEXT_TOKENS] / np.linalg.norm(rows[:MAX_TEXT_TOKENS], axis=1, keepdims=True)
    return Vectors(pooled / (np.linalg.norm(pooled) or 1), tokens)


if __name__ == "__main__":
    from treeshot.cli import main

    TransformerEncoder.encode = StubEncoder().encode
    main()
