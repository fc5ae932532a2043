"""Settings for the proxy's address, access control and resource limits."""

from typing import Literal

from pydantic import Field, IPvAnyNetwork, SecretStr

from treeshot.settings.section import SettingsSection
from treeshot.settings.selection import AllowedNames


class KeySettings(SettingsSection):
    """An API key and its permissions."""

    key: SecretStr = Field(min_length=8)
    """The secret, of at least 8 characters. Clients send it as a bearer token or in `X-Treeshot-Key`."""
    name: str = ""
    """Name shown for this key in the log."""
    read: tuple[str, ...] = ()
    """Collections that the key may read. `"*"` matches every collection."""
    write: tuple[str, ...] = ()
    """Collections that the key may write and read. `"*"` matches every collection."""
    metrics: bool = False
    """Whether the key may read `/metrics`."""
    manage_target: bool = False
    """Whether the key may use the target's non-inference routes, such as `/v1/files`, with the operator's
    credential."""


class BudgetSettings(SettingsSection):
    """Limits on what is sent to the models whose names match a pattern."""

    images: int = Field(default=20, ge=0)
    """Maximum number of images in the whole request, including the client's."""
    pixels: int = Field(default=10_000_000, ge=0)
    """Maximum number of pixels added by shots and evidence."""
    tokens: int = Field(default=16_000, ge=0)
    """Maximum number of tokens added by shots and evidence, estimated at 3 bytes or 750 pixels per token."""


class LinkSettings(SettingsSection):
    """How the proxy fetches images that a request gives by URL."""

    fetch: bool = True
    """Whether image URLs are fetched."""
    max_mb: float = Field(default=25, gt=0)
    """Maximum size of one fetched image in MB."""
    timeout_ms: int = Field(default=5_000, ge=1)
    """Timeout for fetching one image, in milliseconds."""
    networks: tuple[IPvAnyNetwork, ...] = ()
    """Private networks that image URLs may point into, such as `["10.1.0.0/16"]`."""


class ServingSettings(SettingsSection):
    """Server."""

    host: str = "127.0.0.1"
    """Address to listen on. Any address other than loopback requires `api_key` or `keys`."""
    port: int = Field(default=8787, ge=0, le=65535)
    """Port to listen on."""
    workers: int = Field(default=1, ge=1)
    """Number of worker processes that share the port."""
    api_key: SecretStr | None = Field(default=None, min_length=8)
    """An API key with every permission, of at least 8 characters."""
    keys: tuple[KeySettings, ...] = ()
    """API keys with specific permissions."""
    gateway_readers: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """In a LiteLLM gateway, who may read each collection: a list of `"team:ID"`, `"user:ID"`, `"key:HASH"` or
    `"*"`, keyed by collection name. The gateway's admin may read every collection. Other keys may read the
    default collection unless it is listed here."""
    rerankers: tuple[str, ...] | None = None
    """Rerankers that clients may choose, besides `off`. For example, `["mcts"]` withholds the expensive
    `rcts`. If unset, all installed rerankers are allowed."""
    allowed_sources: AllowedNames = None
    """Sources that clients may choose, besides `examples`; any other gets a 403. It does not restrict
    `sources` or a collection's defaults. If unset, all are allowed, but `web` runs only if it is listed here,
    in `sources` or in the collection's defaults."""

    max_body_mb: float = Field(default=64, gt=0)
    """Maximum size of a request body in MB, on any route, including file uploads."""
    spool_memory_mb: float = Field(default=48, ge=0)
    """Memory in MB in which a worker holds request bodies and fetched images. The excess goes to temporary
    files."""
    spool_disk_mb: float = Field(default=2048, gt=0)
    """Disk space in MB for a worker's temporary files of request bodies and fetched images. Uploads pause
    while it is exhausted."""
    max_query_images: int = Field(default=8, ge=1)
    """Maximum number of images in a question that gets shots or evidence. A request with more is forwarded
    unchanged."""
    max_augmenting: int = Field(default=64, ge=1)
    """Maximum number of requests that a worker augments concurrently. Requests with several images may use
    half of these slots. Further requests are forwarded unchanged."""
    shot_cache_mb: float = Field(default=128, ge=0)
    """Memory in MB for the cache of selected shots and evidence."""
    budgets: dict[str, BudgetSettings] = Field(default_factory=dict)
    """Limits keyed by model name, which may contain wildcards. The first pattern that matches the request's
    model, or a LiteLLM target's name, applies."""
    links: LinkSettings = LinkSettings()

    startup_wait_ms: int = Field(default=60_000, ge=0)
    """How long requests for shots or evidence wait for start-up, in milliseconds, counted from the first such
    request."""
    refill_seconds: float = Field(default=3, gt=0)
    """Interval in seconds at which the proxy embeds rows that were added without vectors, for example by SQL,
    and reloads each collection's default sources."""
    drain_seconds: int = Field(default=300, ge=1)
    """How long responses in progress may continue after SIGTERM, in seconds."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """Minimum level of log messages. `warning` omits the line for each request."""

    def allows_reranker(self, name: str) -> bool:
        return self.rerankers is None or name in ("off", *self.rerankers)

    def allows_source(self, name: str) -> bool:
        return self.allowed_sources is None or name in ("examples", *self.allowed_sources)
