"""Embeddings of images and text."""

from treeshot.encoder.problem_encoder import Encoder, TransformerEncoder, get_embedding_text, join_vectors
from treeshot.encoder.towers import IMAGE_GRID_SIZE, MAX_TEXT_TOKENS, ImageTower, TextTower
from treeshot.encoder.vectors import (
    IMAGE_WEIGHT,
    Embedding,
    Vector,
    Vectors,
    compute_maxsim,
    concatenate_pooled,
)

__all__ = [
    "IMAGE_GRID_SIZE",
    "IMAGE_WEIGHT",
    "MAX_TEXT_TOKENS",
    "Embedding",
    "Encoder",
    "ImageTower",
    "TextTower",
    "TransformerEncoder",
    "Vector",
    "Vectors",
    "compute_maxsim",
    "concatenate_pooled",
    "get_embedding_text",
    "join_vectors",
]
