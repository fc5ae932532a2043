"""Request builders, response parsers and HTTP error explanations for Serper and SearXNG."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from yarl import URL

from treeshot.settings.web import WebSettings


@dataclass(frozen=True, slots=True)
class WebPage:
    """An unvalidated search result, in which any field may be missing."""

    title: str | None
    url: str | None
    parts: Sequence[str | None]


@dataclass(frozen=True, slots=True)
class WebSearchResults:
    pages: list[WebPage]
    unresponsive_engines: list[str] = field(default_factory=list)


class _ResultEntry(msgspec.Struct):
    """The union of the fields that are read from every result type of both services."""

    title: str | None = None
    link: str | None = None
    url: str | None = None
    date: str | None = None
    snippet: str | None = None
    content: str | None = None
    answer: str | int | float | None = None
    description: str | None = None
    description_link: str | None = msgspec.field(default=None, name="descriptionLink")
    infobox: str | None = None
    id: Any = None


class _SerperResponse(msgspec.Struct, rename="camel"):
    organic: list[_ResultEntry] | None = None
    answer_box: _ResultEntry | None = None
    knowledge_graph: _ResultEntry | None = None


class _SearxngResponse(msgspec.Struct):
    results: list[_ResultEntry]
    infoboxes: list[_ResultEntry] = []
    unresponsive_engines: list[list[Any]] = []


class SerperEngine:
    name = "Serper"

    def __init__(self, settings: WebSettings, api_key: str) -> None:
        self.url = URL(str(settings.serper_url))
        self._settings = settings
        self._key = api_key

    def build_request(self, search_query: str) -> dict[str, Any]:
        language = {"hl": self._settings.language} if self._settings.language else {}
        # `num` defaults to 10. Free accounts cannot request more, and some results have no snippet.
        return {"headers": {"X-API-KEY": self._key}, "json": {"q": search_query, **language}}

    def parse_results(self, body: bytes) -> WebSearchResults:
        response = msgspec.json.decode(body, type=_SerperResponse)
        pages = []
        if box := response.answer_box:
            pages.append(
                WebPage(box.title, box.link, [None if box.answer is None else str(box.answer), box.snippet])
            )
        if panel := response.knowledge_graph:
            pages.append(WebPage(panel.title, panel.description_link, [panel.description]))
        pages += [
            WebPage(hit.title, hit.link, [hit.date, hit.snippet])
            for hit in response.organic or ()
            if hit.snippet
        ]
        return WebSearchResults(pages)

    def explain_error(self, status: int, body: bytes) -> str:
        if status in (401, 403):
            return "it rejected the API key"
        return "the account has no credits left" if status == 402 or b"credits" in body.lower() else ""


class SearxngEngine:
    name = "SearXNG"

    def __init__(self, settings: WebSettings) -> None:
        base_url = URL(str(settings.searxng_url))
        self._settings = settings
        self.url = base_url.with_path(
            base_url.path.rstrip("/").removesuffix("/search") + "/search", keep_query=True
        )

    def build_request(self, search_query: str) -> dict[str, Any]:
        """Return the arguments for a form POST, which keeps `search_query` out of access logs."""
        language = {"language": self._settings.language} if self._settings.language else {}
        return {"data": {"q": search_query, "format": "json", **language}}

    def parse_results(self, body: bytes) -> WebSearchResults:
        """Parse `body`, ignoring `answers`: for the query "ip", that field contains the client's address."""
        response = msgspec.json.decode(body, type=_SearxngResponse)
        pages = [WebPage(box.infobox, str(box.id), [box.content]) for box in response.infoboxes[:1]]
        pages += [WebPage(hit.title, hit.url, [hit.content]) for hit in response.results]
        return WebSearchResults(
            pages, [": ".join(map(str, engine))[:60] for engine in response.unresponsive_engines[:10]]
        )

    def explain_error(self, status: int, body: bytes) -> str:
        return {
            401: "it rejected the user name and password in its URL",
            403: "add json to search.formats in its settings.yml",
            429: "if its limiter is on, add this machine to pass_ip in its limiter.toml",
        }.get(status, "")
