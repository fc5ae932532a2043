"""Serialize embeddings, and score serialized embeddings against a query."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treeshot.encoder import IMAGE_WEIGHT, Embedding, Vector, Vectors, compute_maxsim, concatenate_pooled

_NOISE_SCALE = 0.02
_HEADER = struct.Struct("<4I")  # width and token count, of the image and then of the text


def pack_embedding(embedding: Embedding) -> bytes:
    """Serialize each modality as the pooled vector in float16, then the tokens in int8 with one scale each."""
    image = embedding.image
    text = embedding.text
    header = _HEADER.pack(len(image.pooled), len(image.tokens), len(text.pooled), len(text.tokens))
    return header + _quantize_vectors(image) + _quantize_vectors(text)


def unpack_embedding(packed: bytes) -> Embedding:
    image, text = (_unpack_modality([packed], modality) for modality in (0, 1))
    return Embedding(Vectors(image[0][0], image[1]), Vectors(text[0][0], text[1]))


def compute_stamp(packed: bytes) -> int:
    return int.from_bytes(hashlib.sha256(packed).digest()[:8], signed=True)


def perturb_vector(pooled: Vector, key: int) -> Vector:
    """Return the vector to index: `pooled` plus noise seeded by `key`, at a cosine of 0.9998 to `pooled`.

    Among many identical vectors an HNSW search has no gradient to follow, and terminates before better rows.
    """
    noise = np.random.default_rng(key).standard_normal(len(pooled), np.float32)
    length = np.linalg.norm(pooled)
    perturbed = pooled + _NOISE_SCALE * length * noise / np.linalg.norm(noise)
    return np.asarray(perturbed * length / max(np.linalg.norm(perturbed), 1e-9), np.float32)


class SimilarityScores(NamedTuple):
    """One row for each stored embedding."""

    combined: Vector
    image: Vector
    text: Vector
    pooled: Vector


def score_embeddings(
    query: Embedding, packed_embeddings: Sequence[bytes], token_weight: float
) -> SimilarityScores:
    """Return `combined = (1 − token_weight)·cosine + token_weight·MaxSim`, mixing modalities by IMAGE_SHARE."""
    pooled_vectors = []
    cosines = []
    modality_scores = []
    for modality, query_vectors in enumerate([query.image, query.text]):
        pooled, tokens, token_counts = _unpack_modality(packed_embeddings, modality)
        pooled_vectors.append(pooled)
        cosines.append(pooled @ query_vectors.pooled)
        modality_scores.append(
            (1 - token_weight) * cosines[-1]
            + token_weight * compute_maxsim(query_vectors.tokens, tokens, token_counts)
        )
    combined = IMAGE_WEIGHT * modality_scores[0] + (1 - IMAGE_WEIGHT) * modality_scores[1]
    return SimilarityScores(
        combined, cosines[0], cosines[1], concatenate_pooled(pooled_vectors[0], pooled_vectors[1])
    )


def _build_token_dtype(width: int) -> np.dtype[np.void]:
    return np.dtype([("scale", "<f4"), ("levels", "i1", (width,))])


def _quantize_vectors(vectors: Vectors) -> bytes:
    tokens = np.zeros(len(vectors.tokens), _build_token_dtype(len(vectors.pooled)))
    tokens["scale"] = np.abs(vectors.tokens).max(axis=1, initial=1e-9) / 127
    tokens["levels"] = np.rint(vectors.tokens / tokens["scale"][:, None])
    return vectors.pooled.astype("<f2").tobytes() + tokens.tobytes()


def _unpack_modality(
    packed_embeddings: Sequence[bytes], modality: int
) -> tuple[Vector, Vector, np.typing.NDArray[np.intp]]:
    """Return `(pooled, tokens, token_counts)` for one modality, with the tokens concatenated."""
    pooled = []
    tokens = []
    token_counts = []
    for packed in packed_embeddings:
        header = _HEADER.unpack_from(packed)
        width, count = header[2 * modality : 2 * modality + 2]
        start = _HEADER.size + modality * (2 * header[0] + header[1] * (4 + header[0]))
        view = memoryview(packed)[start:]
        pooled.append(view[: 2 * width])
        tokens.append(view[2 * width : 2 * width + count * (4 + width)])
        token_counts.append(count)
    rows = np.frombuffer(b"".join(tokens), _build_token_dtype(width))
    return (
        np.frombuffer(b"".join(pooled), "<f2").reshape(len(packed_embeddings), width).astype(np.float32),
        rows["levels"] * rows["scale"][:, None],
        np.array(token_counts, np.intp),
    )
