"""Image features from the vision tower, cached in memory and optionally on disk."""

import hashlib
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import torch
from cachetools import LRUCache
from safetensors.torch import load, save

from treeshot.images import Image
from treeshot.models.contract import ModelUnavailable
from treeshot.models.embedded.weights import LoadedModel
from treeshot.settings.models import ModelSettings


class VisionEncoder:
    def __init__(self, weights: LoadedModel, settings: ModelSettings) -> None:
        self._model = weights.model
        self._processor = weights.processor.image_processor
        self._memory_cache: LRUCache[str, Any] = LRUCache(
            settings.image_cache_mb << 20, lambda features: features.nbytes
        )
        directory = settings.feature_cache
        self._disk_cache = (
            DiskFeatureCache(directory.expanduser(), settings.feature_cache_mb << 20) if directory else None
        )
        self._model_fingerprint = _compute_fingerprint(weights)

    def get_features(self, image: Image) -> Any:
        """Return a tensor shaped (levels, tokens, hidden size).

        Level 0 replaces the placeholder tokens' embeddings. Qwen3-VL adds the other levels in later layers.
        """
        key = hashlib.sha256(f"{self._model_fingerprint}{image.digest}{image.size}".encode()).hexdigest()
        if key in self._memory_cache:
            return self._memory_cache[key]
        features = self._disk_cache.get(key) if self._disk_cache else None
        if features is None:
            features = self._encode_image(image)
            if self._disk_cache:
                self._disk_cache.put(key, features)
        features = features.to(self._model.device)
        if features.nbytes <= self._memory_cache.maxsize:
            self._memory_cache[key] = features
        return features

    def clear(self) -> None:
        self._memory_cache.clear()

    def _encode_image(self, image: Image) -> Any:
        inputs = self._processor([image.open_pixels()], return_tensors="pt").to(self._model.device)
        output = self._model.get_image_features(**inputs, return_dict=True)
        deepstack_levels = getattr(output, "deepstack_features", None) or ()
        return torch.stack([level[0] for level in (output.pooler_output, *deepstack_levels)])


class DiskFeatureCache:
    """An LRU cache of image features in `directory`, limited to `max_bytes` and shared between processes."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._bytes_since_eviction = max_bytes

    def get(self, key: str) -> Any:
        path = self._directory / f"{key}.features"
        try:
            features = load(path.read_bytes())["features"]
            path.touch()
        except OSError, safetensors.SafetensorError:
            return None
        return features

    def put(self, key: str, features: Any) -> None:
        temporary_path = self._directory / f"{uuid.uuid4().hex}.features"
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._bytes_since_eviction += temporary_path.write_bytes(save({"features": features}))
            temporary_path.replace(self._directory / f"{key}.features")
        except OSError as error:
            raise ModelUnavailable(f"cannot write to the feature_cache directory: {error.strerror}") from None
        if self._bytes_since_eviction > self._max_bytes / 100:
            with suppress(FileNotFoundError):  # another process is evicting
                self._evict_oldest()

    def _evict_oldest(self) -> None:
        files = [(path.stat(), path) for path in self._directory.glob("*.features")]
        self._bytes_since_eviction = total_bytes = 0
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            total_bytes += stat.st_size
            if total_bytes > self._max_bytes:
                path.unlink()


def _compute_fingerprint(weights: LoadedModel) -> str:
    """Hash the dtype, image settings and a sample of the weights, so that fine-tuning in place changes it."""
    digest = hashlib.sha256(
        f"{weights.model.dtype}{weights.processor.image_processor.to_json_string()}".encode()
    )
    for parameter in weights.model.parameters():
        digest.update(parameter.detach().flatten()[:64].float().cpu().numpy().tobytes())
    return digest.hexdigest()
