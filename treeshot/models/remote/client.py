"""The HTTP client for one OpenAI-compatible server. Its error messages are safe to show to clients."""

import ipaddress
import math
import re
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import msgspec
from yarl import URL

from treeshot.errors import BadInput
from treeshot.models.contract import ModelError, ModelUnavailable

REJECTION_STATUSES = 400, 413, 415, 422
"""HTTP statuses that indicate an invalid request rather than a server failure."""
KEEPALIVE_TIMEOUT_SECONDS = 1.5
"""Below the keep-alive timeout of common servers (gunicorn 2 s, uvicorn and Node 5 s), so that
no request is written to a connection that is being closed."""
_TRANSIENT_STATUSES = {429, 502, 503, 504}
IDENTITY_RETRY_SECONDS = 5.0
"""How long an inconclusive identity is cached."""
_ERROR_CATEGORIES = {
    "the prompt exceeds its context length": r"context[ _](length|window|size)|too long|too many tokens",
    "quota or credit exhausted": r"quota|credit balance|billing",
    "rate limit reached": r"rate[ _]?limit",
    "unknown model name": r"model_not_found|(unknown|invalid) model|model \S+ (does not exist|not found)",
    "image input is unsupported or over its limit": r"(at most|too many|support\w*) (\d+ )?image|not a multimodal",
    "out of memory": r"out of memory",
}
"""Fixed descriptions, each with a pattern for the error texts that it replaces. They never affect control flow."""


@dataclass(frozen=True, slots=True)
class ServerIdentity:
    kind: Literal["sglang", "sglang-router", "sglang-chat", "vllm", "other"]
    """`sglang-chat` is SGLang with only its OpenAI routes exposed, as by `sgl-router` or an ingress."""
    models: tuple[str, ...]
    tokenizer: str | None = None
    """The path from which a router's workers loaded their tokenizer."""
    is_conclusive: bool = True
    """False if a route had a transient failure during detection, so that a capability may have been missed."""

    @property
    def is_sglang(self) -> bool:
        return self.has_generate_route or self.kind == "sglang-chat"

    @property
    def has_generate_route(self) -> bool:
        return self.kind in ("sglang", "sglang-router")


def is_url(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def parse_api_base(address: str) -> URL:
    """Return the base URL for `chat/completions`, adding `/v1` if `address` has no path."""
    try:
        url = URL(address.strip())
    except ValueError:
        url = URL()
    if not url.host:
        raise BadInput("a model's URL needs a host and a valid port, as in http://localhost:30000")
    path = url.path.rstrip("/").removesuffix("/chat/completions")
    return url.with_path(path or "/v1", keep_query=True)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def get_proxy_url(url: URL) -> str | None:
    """Return the proxy for `url` from HTTP_PROXY, HTTPS_PROXY and NO_PROXY. Loopback is never proxied."""
    host = str(url.host)
    direct = is_loopback(host) or urllib.request.proxy_bypass(host)
    return None if direct else urllib.request.getproxies().get(url.scheme)


def format_http_error(role: str, status: int, message: str, *secrets: str | None) -> str:
    """Return one line that quotes `message` without `secrets`, URLs or image data. Prompt text may remain."""
    if status in (401, 403):
        return f"the {role} rejected the API key (HTTP {status})"
    message = message[:2000]
    for secret in filter(None, secrets):
        message = message.replace(secret, "...")
    message = re.sub(r"\w+://\S+|data:\S+|[\w+/=-]{48,}", "...", message)
    return f"the {role} answered HTTP {status}: {' '.join(message.split())[:240]}".removesuffix(": ")


def build_model_error(role: str, status: int, message: str, *secrets: str | None) -> ModelError:
    """Servers echo their input in `message`, so it is stored only in the error's `detail`."""
    categories = (
        description
        for description, pattern in _ERROR_CATEGORIES.items()
        if re.search(pattern, message[:2000], re.IGNORECASE)
    )
    error_type = ModelError if status in REJECTION_STATUSES else ModelUnavailable
    return error_type(
        format_http_error(role, status, next(categories, "")),
        detail=format_http_error(role, status, message, *secrets),
    )


class ModelServerClient:
    def __init__(self, role: str, address: str, api_key: str | None, timeout: float) -> None:
        self.role = role
        self._api_key = api_key
        self._timeout = timeout
        self._base_url = parse_api_base(address).with_user(None) if api_key else parse_api_base(address)
        self._session: aiohttp.ClientSession | None = None
        self._identity: ServerIdentity | None = None
        self._identity_expiry = math.inf

    async def identify_server(self) -> ServerIdentity:
        """Detect the server type using only unbilled routes. The result is cached until the server next fails."""
        if self._identity is None or time.monotonic() >= self._identity_expiry:
            self._identity = await self._fetch_identity()
            lifetime = math.inf if self._identity.is_conclusive else IDENTITY_RETRY_SECONDS
            self._identity_expiry = time.monotonic() + lifetime
        return self._identity

    async def post_json(self, route: str, body: dict[str, Any]) -> bytes:
        status, response_body = await self._send_request("POST", route, msgspec.json.encode(body))
        if status != 200:
            raise self._handle_error(status, response_body)
        return response_body

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _fetch_identity(self) -> ServerIdentity:
        list_status, response_body = await self._send_request("GET", "models", None)
        if list_status in _TRANSIENT_STATUSES:
            raise self._handle_error(list_status, response_body)
        entries = _decode_object(response_body).get("data")
        cards = [card for card in entries if isinstance(card, dict)] if isinstance(entries, list) else []
        owners = {str(card.get("owned_by")) for card in cards}
        names = tuple(dict.fromkeys(str(card["id"]) for card in cards if "id" in card))
        if "vllm" in owners:
            return ServerIdentity("vllm", names)
        # `sgl-router` lists models as a worker does, but has no /model_info. The Model Gateway (`sglang_router`)
        # lists another owner, and forwards only the route's deprecated name.
        route = "../model_info" if "sglang" in owners else "../get_model_info"
        try:
            status, response_body = await self._send_request("GET", route, None)
        except ModelUnavailable:
            status = 503
            response_body = b""
        # If models are listed the server is up: some ingresses answer 503 for a path that they do not route.
        if status in _TRANSIENT_STATUSES and not names:
            raise self._handle_error(status, response_body)
        worker_info = _decode_object(response_body)
        if "is_generation" in worker_info:
            tokenizer_path = worker_info.get("tokenizer_path")
            return ServerIdentity("sglang" if "sglang" in owners else "sglang-router", names, tokenizer_path)
        is_conclusive = status != 429 and max(status, list_status) < 500
        return ServerIdentity(
            "sglang-chat" if "sglang" in owners else "other", names, is_conclusive=is_conclusive
        )

    async def _send_request(self, method: str, route: str, body: bytes | None) -> tuple[int, bytes]:
        url = (self._base_url / route).with_query(self._base_url.query)
        try:
            async with self._get_session().request(method, url, data=body, allow_redirects=False) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            self._identity = None
            raise ModelUnavailable(f"cannot reach the {self.role} ({type(error).__name__})") from None

    def _handle_error(self, status: int, response_body: bytes) -> ModelError:
        error = build_model_error(
            self.role, status, _extract_error_message(response_body), self._api_key, self._base_url.password
        )
        if isinstance(error, ModelUnavailable):
            self._identity = None
        return error

    def _get_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_TIMEOUT_SECONDS),
                proxy=get_proxy_url(self._base_url),
                timeout=aiohttp.ClientTimeout(total=self._timeout, sock_connect=10),
                headers={"Content-Type": "application/json"}
                | ({"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}),
            )
        return self._session


def _decode_object(response_body: bytes) -> dict[str, Any]:
    """Decode `response_body`, or return an empty dict if it is not a JSON object."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(response_body, type=dict[str, Any])
    return {}


def _extract_error_message(response_body: bytes) -> str:
    try:
        value = msgspec.json.decode(response_body)
    except msgspec.DecodeError, UnicodeDecodeError:
        return response_body.decode(errors="replace")
    for field in ("error", "message", "detail"):
        value = value.get(field, value) if isinstance(value, dict) else value
    return str(value)
