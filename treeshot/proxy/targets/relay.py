"""An OpenAI- or Anthropic-compatible URL as the target. Bytes are relayed unchanged in both directions."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cached_property

import aiohttp
from pydantic import SecretStr
from yarl import URL

from treeshot.models.remote.client import KEEPALIVE_TIMEOUT_SECONDS, get_proxy_url, parse_api_base
from treeshot.proxy.protocol.upstream import (
    HTTPError,
    RawHeaders,
    UpstreamRequest,
    UpstreamResponse,
    is_anthropic_request,
)

_HOP_BY_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_EXCLUDED_HEADERS = _HOP_BY_HOP_HEADERS | {b"host", b"content-length", b"expect"}


class RelayTarget:
    def __init__(self, url: str, api_key: SecretStr | None) -> None:
        base = parse_api_base(url)
        self._base_url = str(base.origin()) + base.raw_path
        self._query = base.raw_query_string
        self._api_key = api_key.get_secret_value() if api_key else None
        self._authorization = f"Bearer {self._api_key}" if api_key else None
        if base.user and not api_key:
            self._authorization = aiohttp.encode_basic_auth(base.user, base.password or "")
        self._excluded_headers = _EXCLUDED_HEADERS | ({b"authorization"} if self._authorization else set())
        self._proxy = get_proxy_url(base)  # aiohttp would look this up on a thread for every request

    @asynccontextmanager
    async def __call__(self, request: UpstreamRequest) -> AsyncIterator[UpstreamResponse]:
        headers = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in _filter_headers(request.headers, self._excluded_headers)
        ]
        is_authenticated = (
            request.method != "OPTIONS"
        )  # a preflight is unauthenticated, so gets no credentials
        if self._authorization and is_authenticated:
            headers.append(("authorization", self._authorization))
        if self._api_key and is_authenticated and is_anthropic_request(request.path, request.headers):
            # Anthropic reads this header. Compatible servers such as vLLM read the bearer token.
            headers = [header for header in headers if header[0] != "x-api-key"]
            headers.append(("x-api-key", self._api_key))
        query = "&".join(filter(None, (self._query if is_authenticated else "", request.query)))
        url = URL(
            f"{self._base_url}{request.path}?{query}" if query else self._base_url + request.path,
            encoded=True,
        )
        data: bytes | bytearray | AsyncIterator[bytes | memoryview] | None
        if request.body.is_small:
            data = request.body.read_bytes() or None
        else:
            data = request.body.stream_chunks()
            headers.append(("content-length", str(request.body.size)))
        try:
            response = await self._session.request(
                request.method, url, headers=headers, data=data, allow_redirects=False
            )
        except aiohttp.ClientError as error:
            raise HTTPError(502, f"the target did not answer ({type(error).__name__})") from None
        async with response:
            response_headers = _filter_headers(
                [(name.lower(), value) for name, value in response.raw_headers], _HOP_BY_HOP_HEADERS
            )
            if response.content.is_eof():
                yield UpstreamResponse(response.status, response_headers, response.content.read_nowait())
            else:
                yield UpstreamResponse(
                    response.status, response_headers, remaining_chunks=_iterate_chunks(response.content)
                )

    async def aclose(self) -> None:
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_TIMEOUT_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_field_size=1 << 16,
            proxy=self._proxy,
        )


def _filter_headers(headers: RawHeaders, excluded_names: frozenset[bytes]) -> RawHeaders:
    connection_values: Iterable[bytes] = (value for name, value in headers if name == b"connection")
    connection_options = [name.strip() for value in connection_values for name in value.lower().split(b",")]
    return [
        header
        for header in headers
        if not (
            header[0] in excluded_names
            or header[0] in connection_options
            or header[0].startswith(b"x-treeshot-")
        )
    ]


async def _iterate_chunks(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    try:
        while chunk := await content.readany():
            yield chunk
    except aiohttp.ClientError as error:
        raise HTTPError(502, f"the target's response was truncated ({type(error).__name__})") from None
