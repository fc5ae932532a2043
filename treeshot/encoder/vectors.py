"""Embeddings, and their comparison by late interaction."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

IMAGE_WEIGHT = 0.5
"""The weight of the image similarity; the text has `1 - IMAGE_WEIGHT`. Stored vectors depend on it."""

Vector = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Vectors:
    """One modality's unit-length pooled vector and token vectors. If it is absent: zeros and no token rows."""

    pooled: Vector
    tokens: Vector


@dataclass(frozen=True, slots=True)
class Embedding:
    image: Vectors
    text: Vectors

    def get_pooled_vector(self) -> Vector:
        return concatenate_pooled(self.image.pooled, self.text.pooled)


def concatenate_pooled(image: Vector, text: Vector) -> Vector:
    """Concatenate the pooled vectors, scaled so that an inner product is the weighted mean of the two cosines."""
    return np.concatenate([math.sqrt(IMAGE_WEIGHT) * image, math.sqrt(1 - IMAGE_WEIGHT) * text], axis=-1)


def compute_maxsim(query: Vector, tokens: Vector, counts: NDArray[np.intp]) -> Vector:
    """Return, per example, the mean over `query` tokens of the maximum dot product with the example's tokens.

    `tokens` is the concatenation of the examples' rows, `counts[i]` of them for example i.
    """
    scores = np.zeros(len(counts), np.float32)
    if len(query) and len(tokens):
        starts = (np.cumsum(counts) - counts)[counts > 0]
        scores[counts > 0] = np.maximum.reduceat(tokens @ query.T, starts).mean(axis=1)
    return scores


def normalise_vectors(vectors: Any) -> Vector:
    return np.ascontiguousarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32)
