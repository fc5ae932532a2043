"""The image model and the text model. PyTorch is imported when one is first used."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from treeshot.encoder.preemption import run_layer_callback
from treeshot.encoder.vectors import Vector, Vectors, normalise_vectors
from treeshot.errors import TreeshotError
from treeshot.images import Image

IMAGE_GRID_SIZE = 4
MAX_TEXT_TOKENS = 32
_BATCH_SIZE = 16
_TEXT_BATCH_SIZE = 256


class ImageTower:
    def __init__(self, name: str, device: str | None) -> None:
        self._name = name
        self._device = device
        self._model: Any = None
        self._patches: Any = None
        self._config: Any = None

    def _get_model(self) -> Any:
        if self._model is None:
            from torch.nn import ModuleList

            self._model = _load_model(self._name, self._device, half_precision=True)
            backbone = self._model[0].model
            if hasattr(backbone, "text_model"):
                # Two-tower models such as SigLIP expose only their pooled vector to sentence-transformers.
                backbone.vision_model.register_forward_hook(self._capture_patches)
                del backbone.text_model
            for module in backbone.modules():
                if isinstance(module, ModuleList):
                    for layer in module:
                        layer.register_forward_pre_hook(run_layer_callback)
        return self._model

    def _capture_patches(self, _module: Any, _inputs: Any, output: Any) -> None:
        self._patches = output.last_hidden_state

    def get_dimension(self) -> int:
        """Return the embedding dimension, if possible without the weights, which text-only input does not need."""
        if self._model is None and self._config is None:
            from transformers import AutoConfig

            with suppress(OSError, ValueError):  # sentence-transformers may store it in a subdirectory
                self._config = AutoConfig.from_pretrained(self._name)
        config = self._config or self._get_model()[0].model.config
        return int(
            getattr(config, "projection_dim", 0) or getattr(config, "vision_config", config).hidden_size
        )

    def get_batch_size(self, contended: bool) -> int:
        """Return 1 on a `contended` CPU, where a batch blocks other threads in proportion to its size."""
        return 1 if contended and self._get_model().device.type == "cpu" else _BATCH_SIZE

    def __call__(self, images: Sequence[Image]) -> list[Vectors]:
        import torch
        from sentence_transformers.util import batch_to_device

        model = self._get_model()
        vectors: list[Vectors] = []
        for start in range(0, len(images), _BATCH_SIZE):
            # `encode` would reorder the batch, so the captured patches would not match `images`.
            batch = model.preprocess([image.open_pixels() for image in images[start : start + _BATCH_SIZE]])
            with torch.inference_mode():
                features = model(batch_to_device(batch, model.device))
            cells = _pool_grid_cells(features.get("token_embeddings", self._patches))
            pooled = features["sentence_embedding"].float().cpu().numpy()
            vectors += map(Vectors, normalise_vectors(pooled), cells, strict=False)
        return vectors


def _pool_grid_cells(patches: Any) -> Vector:
    """Return the batch of `patches`, average-pooled to a square grid of side `IMAGE_GRID_SIZE`."""
    import torch

    side = math.isqrt(patches.shape[1])  # class and register tokens come first
    grid = patches[:, -side * side :].float().cpu().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return normalise_vectors(
        torch.nn.functional.adaptive_avg_pool2d(grid, IMAGE_GRID_SIZE).flatten(2).mT.numpy()
    )


class TextTower:
    def __init__(self, name: str, device: str | None) -> None:
        self._name = name
        self._device = device
        self._model: Any = None

    def _get_model(self) -> Any:
        if self._model is None:
            self._model = _load_model(self._name, self._device)
        return self._model

    def get_dimension(self) -> int:
        return int(self._get_model().get_embedding_dimension())

    def get_batch_size(self, contended: bool) -> int:
        return _BATCH_SIZE if contended else _TEXT_BATCH_SIZE

    def __call__(self, texts: Sequence[str]) -> list[Vectors]:
        vectors = []
        # The model reads a few hundred tokens at most; truncating first avoids tokenising unused text.
        for row in self._get_model().encode(
            [text[:8000] for text in texts], output_value=None, show_progress_bar=False
        ):
            tokens = row["token_embeddings"][row["attention_mask"].bool()].float().cpu().numpy()
            token_groups = np.array_split(tokens, min(len(tokens), MAX_TEXT_TOKENS))
            pooled = row["sentence_embedding"].float().cpu().numpy()
            vectors.append(
                Vectors(
                    normalise_vectors(pooled),
                    normalise_vectors(np.stack([group.mean(axis=0) for group in token_groups])),
                )
            )
        return vectors


def _load_model(name: str, device: str | None, *, half_precision: bool = False) -> Any:
    """Load the model `name`. `half_precision` allows 16-bit formats on a CPU (cosine error about 0.001 at most)."""
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    from treeshot.models import kernels

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model = SentenceTransformer(name, device=device).eval()
    except (OSError, ValueError) as error:
        raise TreeshotError(f"cannot load the encoder {name}: {error}") from error
    if half_precision and model.device.type == "cpu" and kernels.has_bfloat16():
        model.bfloat16()
    kernels.prepack_linear_layers(model, halved=half_precision)
    return model
