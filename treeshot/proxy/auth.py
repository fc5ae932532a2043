"""Authenticate clients, and authorize their access to collections and target routes."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from treeshot.models.remote.client import is_loopback
from treeshot.pipeline import RequestOptions
from treeshot.proxy.protocol.upstream import HTTPError, RawHeaders
from treeshot.proxy.targets.target_kind import get_target_kind
from treeshot.settings import Settings

_KEY_HEADERS = (b"x-treeshot-key", b"authorization", b"api-key", b"x-api-key")
# These run a model and neither list nor change what the target's account stores.
_INFERENCE_ROUTE = re.compile(
    r"GET /models(?:/.+)?|POST /(?:chat/completions|completions|responses(?:/input_tokens|/compact)?"
    r"|messages(?:/count_tokens)?|embeddings|moderations|rerank|score|classify|tokenize|detokenize"
    r"|audio/(?:speech|transcriptions|translations)|images/(?:generations|edits|variations))/?"
)


@dataclass(frozen=True, slots=True)
class Permissions:
    """One client's permissions. "*" matches every collection."""

    name: str = ""
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    metrics: bool = False
    manage_target: bool = False

    def allows_collection(self, collection: str, *, write: bool = False) -> bool:
        names = self.write if write else self.read + self.write
        return "*" in names or collection in names

    def require_collection(self, collection: str, *, write: bool = False) -> None:
        if not self.allows_collection(collection, write=write):
            verb = "write to" if write else "read"
            raise HTTPError(403, f"this key may not {verb} the collection {collection[:80]!r}")

    def restrict_options(self, options: RequestOptions, default: str) -> RequestOptions:
        """Use the requested collection, else `default`, else the key's first, else disable shots."""
        if options.collection is not None:
            self.require_collection(options.collection)
            return options
        if self.allows_collection(default):
            return options
        collections = self.read + self.write
        return replace(options, collection=collections[0]) if collections else replace(options, shots=0)


ALL_PERMISSIONS = Permissions(write=("*",), metrics=True, manage_target=True)


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        # Keys are looked up by digest, so that timing reveals nothing about them.
        self._permissions_by_digest = {
            _hash_key(key.key.get_secret_value().encode()): Permissions(
                key.name, key.read, key.write, key.metrics, key.manage_target
            )
            for key in settings.keys
        }
        if settings.api_key:
            self._permissions_by_digest[_hash_key(settings.api_key.get_secret_value().encode())] = (
                ALL_PERMISSIONS
            )
        self._uses_operator_credential = _uses_operator_credential(settings)

    @property
    def has_keys(self) -> bool:
        return bool(self._permissions_by_digest)

    def require_collection(self, request: HTTPConnection, collection: str, *, write: bool = False) -> None:
        """Raise HTTPError (401 or 403) unless `request` may access `collection`."""
        self.authenticate_request(dict(request.scope["headers"])).require_collection(collection, write=write)

    def authenticate_request(self, headers: Mapping[bytes, bytes]) -> Permissions:
        if not self._permissions_by_digest:
            _require_local_origin(headers)
            return ALL_PERMISSIONS
        for name in _KEY_HEADERS:
            if name in headers and (permissions := self._permissions_by_digest.get(_hash_key(headers[name]))):
                return permissions
        raise HTTPError(401, "send a treeshot API key, as a bearer token or in X-Treeshot-Key")

    def require_target_route(self, permissions: Permissions, method: str, path: str) -> None:
        """Raise a 403 unless `permissions` may call `path`, relative to /v1, with the operator's credential."""
        if permissions.manage_target or not self._uses_operator_credential:
            return
        if permissions.metrics and not (permissions.read or permissions.write):
            raise HTTPError(403, "this key has only the metrics right and may not call the target")
        if not _INFERENCE_ROUTE.fullmatch(f"{method} {path}"):
            raise HTTPError(
                403, "this route is not an inference route and requires a key with manage_target = true"
            )

    def remove_key_headers(self, headers: RawHeaders) -> RawHeaders:
        if not self._permissions_by_digest:
            return headers
        return [
            (name, value)
            for name, value in headers
            if name not in _KEY_HEADERS or _hash_key(value) not in self._permissions_by_digest
        ]


def identify_client(headers: Mapping[bytes, bytes], address: str | None) -> str:
    """Return a digest of the request's credentials and peer `address`, because clients may share a key."""
    identity = [headers.get(name) for name in _KEY_HEADERS], address
    return hashlib.sha256(ascii(identity).encode()).hexdigest()


def _uses_operator_credential(settings: Settings) -> bool:
    """A provider reads credentials from the environment, and a URL can carry them as user info or a query."""
    if get_target_kind(settings) != "url":
        return get_target_kind(settings) == "provider"
    url = urlsplit(str(settings.target))
    return bool(settings.target_api_key or url.username or url.query)


def _require_local_origin(headers: Mapping[bytes, bytes]) -> None:
    """Reject requests from web pages: DNS rebinding by `Host`, and cross-site requests by `Origin`."""
    host = headers.get(b"host", b"localhost")
    if not _is_loopback_host(host):
        raise HTTPError(403, "without API keys, treeshot answers only to localhost or a loopback address")
    is_cross_origin = headers.get(b"origin", b"http://" + host).partition(b"://")[2] != host
    if is_cross_origin or headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin"):
        raise HTTPError(403, "without API keys, treeshot rejects requests from other web origins")


@lru_cache(16)
def _is_loopback_host(host: bytes) -> bool:
    try:
        name = urlsplit(f"//{host.decode()}").hostname or ""
    except ValueError:
        return False
    return is_loopback(name) or name == "0.0.0.0"


def _hash_key(value: bytes) -> bytes:
    token = value[7:] if value[:7].lower() == b"bearer " else value
    return hashlib.sha256(token.strip()).digest()
