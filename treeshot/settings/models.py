"""Settings for the target, scorer and surrogate models, and for the embedded model."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from treeshot.settings.section import SettingsSection

ApiKey = Annotated[SecretStr, AfterValidator(lambda key: SecretStr(key.get_secret_value().strip()))]
"""Whitespace is stripped, because a key that was read from a file often ends in a newline."""


class ModelSettings(SettingsSection):
    """Models."""

    target: str | None = None
    """The model that writes the responses that clients receive: an OpenAI-compatible base URL (one without a
    path gets `/v1`), a LiteLLM `provider/model`, or `embedded`. If unset, the embedded model is used."""
    target_model: str | None = None
    """Model name sent to the `target` URL. If unset, it is read from `/v1/models`. Required if a server other
    than SGLang or vLLM lists several models."""
    target_api_key: ApiKey | None = None
    """API key for the target, sent as a bearer token."""
    scorer: str | None = None
    """The model that runs searches and generates rationales, image descriptions and triples. Takes the same
    values as `target`. If unset, it is the target when that is SGLang or SGLang's router, and otherwise the
    embedded model."""
    scorer_model: str | None = None
    """Like `target_model`, for the scorer. A scorer at the target's address inherits `target_model`."""
    scorer_api_key: ApiKey | None = None
    """API key for the scorer, sent as a bearer token. A scorer at the target's address inherits
    `target_api_key`."""
    surrogate: str | None = None
    """The model that judges examples and evidence for the `utility` reranker. Takes the same values as
    `target`. If unset, the scorer is used."""
    surrogate_model: str | None = None
    """Like `target_model`, for the surrogate. A surrogate at the target's address inherits `target_model`."""
    surrogate_api_key: ApiKey | None = None
    """API key for the surrogate, sent as a bearer token. A surrogate at the target's address inherits
    `target_api_key`."""

    scorer_concurrency: int = Field(default=16, ge=1)
    """Maximum number of scorer calls in flight in one process, over all requests."""
    scorer_searches: int | None = Field(default=None, ge=1)
    """Maximum number of concurrent searches in one process. If unset, it is `scorer_concurrency`, or 2 for
    the embedded model."""
    scorer_probe_ms: int = Field(default=5_000, ge=1)
    """Timeout in milliseconds for the one-token health check of a scorer that is suspected to be down."""
    model_timeout_ms: int = Field(default=600_000, ge=1)
    """Timeout in milliseconds for each call that treeshot makes to a model. Relayed requests have no
    timeout."""

    embedded_model: str | None = None
    """Hugging Face name or local directory of the embedded model. If unset, it is chosen for the hardware."""
    device: str | None = None
    """PyTorch device for the embedded model and the encoder, such as `cpu` or `cuda:1`. If unset, the best
    available device is used."""
    precision: Literal["auto", "float32"] = "auto"
    """Number format of the embedded model. `auto` uses a faster 16-bit format where the hardware supports
    one, and `float32` never does."""
    prefix_cache_mb: int = Field(default=768, ge=0)
    """Memory in MB for the embedded model's cache of prompt prefixes."""
    batch_tokens: int = Field(default=8192, ge=1)
    """Maximum number of prompt and response tokens that the embedded model processes at once. It applies
    separately to the target and to the scorer."""
    image_cache_mb: int = Field(default=192, ge=0)
    """Memory in MB for the embedded model's cache of image features."""
    feature_cache: Path | None = None
    """Directory in which the embedded model keeps image features between runs. Processes may share it. If
    unset, features are not written to disk."""
    feature_cache_mb: int = Field(default=4096, ge=1)
    """Maximum size of `feature_cache` in MB. The least recently used features are evicted first."""
