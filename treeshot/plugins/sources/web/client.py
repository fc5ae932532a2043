"""Client for the configured search service. Errors omit its response and URL, which may contain secrets."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from math import ceil, inf

import aiohttp
import msgspec

from treeshot.errors import TreeshotError
from treeshot.evidence import Citation, Evidence
from treeshot.models.remote.client import get_proxy_url
from treeshot.net.response_body import read_body
from treeshot.plugins.services import Services
from treeshot.plugins.sources.web.engines import SearxngEngine, SerperEngine, WebPage, WebSearchResults

MAX_RESPONSE_BYTES = 4 << 20
_ERROR_BODY_BYTES = 4096
_MAX_TITLE_CHARACTERS = 200
_MAX_SNIPPET_CHARACTERS = 800
_DEFAULT_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 3600.0
"""The cap on the backoff that a `Retry-After` header can request."""
_HTTP_URL = re.compile(r"https?://[^\s\x00-\x1f]{1,2000}", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class WebEvidence:
    evidence: list[Evidence]
    unresponsive_engines: list[str]
    """The SearXNG engines that failed, each with its reason."""


class WebSearchClient:
    def __init__(self, services: Services) -> None:
        settings = services.settings.web
        self._services = services
        if not settings.is_configured:
            raise TreeshotError("it is off until the operator sets web.serper_api_key or web.searxng_url")
        api_key = settings.serper_api_key
        self._settings = settings
        self._engine = (
            SerperEngine(settings, api_key.get_secret_value()) if api_key else SearxngEngine(settings)
        )
        self._session = aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        self._backoff_until = -inf
        self._backoff_cause = ""

    async def search_web(self, search_query: str, deadline: float = inf) -> WebEvidence:
        """Return the evidence for `search_query`. `deadline` is an event loop time.

        Raise `TreeshotError` on a timeout, a connection or HTTP error, or a malformed response.
        """
        name = self._engine.name
        deadline = min(deadline, asyncio.get_running_loop().time() + self._settings.timeout_ms / 1000)
        try:
            async with asyncio.timeout_at(deadline):
                results = await self._fetch_results(search_query, deadline)
        except TimeoutError:
            raise TreeshotError(f"{name} did not answer in time") from None
        except aiohttp.ClientError as error:
            raise TreeshotError(f"{name} cannot be reached ({type(error).__name__})") from None
        except msgspec.DecodeError, UnicodeError, RecursionError:
            raise TreeshotError(
                f"{name} returned a response that is not its JSON format: check its URL"
            ) from None
        evidence = await self._services.call(_build_evidence, results.pages, self._settings.results)
        if results.unresponsive_engines and not evidence:
            raise TreeshotError(
                f"{name} returned no results, and engines failed ({', '.join(results.unresponsive_engines)})"
            )
        return WebEvidence(evidence, results.unresponsive_engines)

    async def aclose(self) -> None:
        await self._session.close()

    async def _fetch_results(self, search_query: str, deadline: float) -> WebSearchResults:
        """Send `search_query`, retrying once if the backoff ends before `deadline`. All requests share the backoff."""
        engine = self._engine
        loop = asyncio.get_running_loop()
        for is_last_attempt in (False, True):
            while (backoff_seconds := self._backoff_until - loop.time()) > 0:
                if self._backoff_until + _DEFAULT_BACKOFF_SECONDS > deadline:
                    raise TreeshotError(
                        f"{self._backoff_cause}; it is not asked for another {ceil(backoff_seconds)} s"
                    )
                await asyncio.sleep(backoff_seconds)
            status, retry_after, body = await self._post_query(search_query)
            if status == 200:
                return await self._services.call(engine.parse_results, body)
            explanation = engine.explain_error(status, body[:_ERROR_BODY_BYTES])
            explanation = explanation or ("its rate limit is reached" if status == 429 else "")
            cause = f"{engine.name} answered HTTP {status}" + (f": {explanation}" if explanation else "")
            if should_back_off := status == 429 or (status == 503 and retry_after):
                self._backoff_until = max(self._backoff_until, loop.time() + _parse_retry_after(retry_after))
                self._backoff_cause = cause
            if is_last_attempt or not should_back_off:
                break
        raise TreeshotError(cause)

    async def _post_query(self, search_query: str) -> tuple[int, str, bytes]:
        url = self._engine.url
        size_error = TreeshotError(
            f"{self._engine.name} returned a response of over {MAX_RESPONSE_BYTES >> 20} MB"
        )
        # A redirect could leak the API key or the question to another host.
        async with self._session.post(
            url, **self._engine.build_request(search_query), proxy=get_proxy_url(url), allow_redirects=False
        ) as response:
            body = await read_body(response, MAX_RESPONSE_BYTES, size_error)
            return response.status, response.headers.get("Retry-After", ""), body


def _parse_retry_after(retry_after: str) -> float:
    """Return the capped delay in seconds for `retry_after`, which is a number of seconds or an HTTP date."""
    seconds = _DEFAULT_BACKOFF_SECONDS
    with suppress(ValueError, OverflowError):
        is_number = retry_after.replace(".", "", 1).isdigit()
        seconds = (
            float(retry_after) if is_number else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    return min(seconds, _MAX_BACKOFF_SECONDS)


def _build_evidence(pages: list[WebPage], limit: int) -> list[Evidence]:
    evidence_by_snippet: dict[str, Evidence] = {}
    for page in pages:
        if len(evidence_by_snippet) == limit:
            break
        title = " ".join((page.title or "").split())[:_MAX_TITLE_CHARACTERS]
        snippet = " ".join(" ".join(filter(None, page.parts)).split())[:_MAX_SNIPPET_CHARACTERS]
        url = page.url if page.url and _HTTP_URL.fullmatch(page.url) else ""
        if snippet:
            text = f"{title}\n{snippet}".strip()
            citation = Citation(title, url=url)
            evidence_by_snippet.setdefault(
                snippet, Evidence("web", text, (), (citation,), 1 / (1 + len(evidence_by_snippet)))
            )
    return list(evidence_by_snippet.values())
