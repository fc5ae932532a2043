"""A SPARQL 1.1 protocol client. Error messages never include the endpoint's URL or headers."""

import asyncio

import aiohttp
import msgspec
from yarl import URL

from treeshot.errors import TreeshotError
from treeshot.graphs.contract import GraphHost
from treeshot.graphs.sparql import results
from treeshot.graphs.sparql.terms import SparqlQueryError
from treeshot.graphs.types import ResultTable
from treeshot.models.remote.client import format_http_error, get_proxy_url
from treeshot.net.response_body import read_body
from treeshot.settings.graphs import EndpointSettings

_QUERY_ERROR_STATUSES = (400, 413, 500)
"""Statuses caused by the query. The protocol uses 500 for a query that fails or is rejected."""


class SparqlClient:
    def __init__(self, endpoint: EndpointSettings, max_concurrency: int) -> None:
        self._url = URL(str(endpoint.url))
        self._semaphore = asyncio.Semaphore(max_concurrency)
        self._secret_headers = {name: value.get_secret_value() for name, value in endpoint.headers.items()}
        self._form_fields = {"default-graph-uri": endpoint.graph} if endpoint.graph else {}
        self._session: aiohttp.ClientSession | None = None

    async def run_select(self, host: GraphHost, sparql: str, timeout_s: float) -> ResultTable:
        try:
            async with self._semaphore, asyncio.timeout(timeout_s):
                status, body = await self._post_query(sparql)
            if status == 200:
                return await host.call(results.parse_results, body)
        except TimeoutError:
            raise results.build_timeout_error(timeout_s) from None
        except aiohttp.ClientError as error:
            raise TreeshotError(f"cannot reach the SPARQL endpoint ({type(error).__name__})") from None
        except msgspec.DecodeError, UnicodeError:
            raise TreeshotError(
                "the SPARQL endpoint did not answer with JSON results: check its URL"
            ) from None
        # Omit the body from the logged message: it may echo the query, which contains the question.
        message = format_http_error("SPARQL endpoint", status, "")
        if status not in _QUERY_ERROR_STATUSES:
            raise TreeshotError(message)
        secrets = *self._secret_headers.values(), self._url.password
        detail = format_http_error("SPARQL endpoint", status, body.decode(errors="replace"), *secrets)
        raise SparqlQueryError(message, detail=detail)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    async def _post_query(self, sparql: str) -> tuple[int, bytes]:
        self._session = self._session or aiohttp.ClientSession(
            headers={"Accept": "application/sparql-results+json", "User-Agent": "treeshot"}
            | self._secret_headers,
            proxy=get_proxy_url(self._url),
        )
        # A redirect could leak the secret headers to another host.
        async with self._session.post(
            self._url, data={"query": sparql} | self._form_fields, allow_redirects=False
        ) as response:
            return response.status, await read_body(response, results.MAX_BYTES, results.build_size_error())
