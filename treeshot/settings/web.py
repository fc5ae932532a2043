"""Settings for the `web` evidence source."""

from typing import Self

from pydantic import Field, HttpUrl, model_validator

from treeshot.settings.models import ApiKey
from treeshot.settings.section import SettingsSection


class WebSettings(SettingsSection):
    """The `web` source. It sends questions to a third party, so besides a service here it needs `web` listed
    in `allowed_sources`, `sources` or the collection's defaults."""

    serper_api_key: ApiKey | None = None
    """API key for Serper. Set either this or `searxng_url`."""
    serper_url: HttpUrl = HttpUrl("https://google.serper.dev/search")
    """URL of Serper's search API."""
    searxng_url: HttpUrl | None = Field(default=None, repr=False)
    """URL of a SearXNG instance. It may include a user name and password."""
    results: int = Field(default=5, ge=1, le=10)
    """Maximum number of search results used."""
    language: str | None = None
    """Language code of the results, such as `en` or `zh-CN`. If unset, the service's default applies."""
    timeout_ms: int = Field(default=8_000, ge=1)
    """Timeout for one search, in milliseconds. The request's deadline also applies."""

    @property
    def is_configured(self) -> bool:
        return bool(self.serper_api_key or self.searxng_url)

    @model_validator(mode="after")
    def _validate_service(self) -> Self:
        if self.serper_api_key and self.searxng_url:
            raise ValueError("set serper_api_key or searxng_url, not both")
        if self.serper_api_key and not self.serper_api_key.get_secret_value().isprintable():
            raise ValueError("serper_api_key contains a control character")
        return self
