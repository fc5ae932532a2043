"""Fetch an image URL, without access to local files or private networks."""

import ipaddress
import re
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

import aiohttp

from treeshot.errors import BadInput
from treeshot.net.response_body import stream_body
from treeshot.settings.serving import LinkSettings

_MAX_REDIRECTS = 5  # aiohttp raises on reaching its limit, so it is given one more
_NAT64_NETWORK = IPv6Network("64:ff9b::/96")
# Protocol assignments and Azure's host agent, which `ipaddress` classifies as global.
_INTERNAL_NETWORKS = IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32")
_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8", "gif": rb"GIF8", "webp": rb"(?s)RIFF....WEBP"}


def is_address_allowed(host: str, networks: Sequence[IPv4Network | IPv6Network] = ()) -> bool:
    """Return whether the IP address `host` is public or in one of `networks`."""
    address = _unwrap_ipv4(ipaddress.ip_address(host))
    if any(address in network for network in networks):
        return True
    if (
        address.is_multicast
        or address.is_reserved
        or any(address in network for network in _INTERNAL_NETWORKS)
    ):
        return False
    return address.is_global and not (isinstance(address, IPv6Address) and address.is_site_local)


async def fetch_image(url: str, settings: LinkSettings) -> bytes:
    async with open_link(url, settings) as (_, chunks):
        return b"".join([chunk async for chunk in chunks])


async def serves_prefix(url: str, prefix: bytes, settings: LinkSettings) -> bool:
    """Request `url`, and return whether the response's body starts with `prefix`."""
    received = b""
    with suppress(BadInput):
        async with open_link(url, settings) as (_, chunks):
            while len(received) < len(prefix) and (chunk := await anext(chunks, b"")):
                received += chunk
    return received.startswith(prefix)


def detect_media_type(prefix: bytes, content_type: str) -> str:
    """The file's signature takes precedence, because object stores often send `application/octet-stream`."""
    for subtype, signature in _SIGNATURES.items():
        if re.match(signature, prefix):
            return f"image/{subtype}"
    return content_type if re.fullmatch(r"image/[\w.+-]+", content_type) else "application/octet-stream"


@asynccontextmanager
async def open_link(url: str, settings: LinkSettings) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
    """Yield the response's content type and chunks. Errors never quote the link, which may be signed."""
    if not settings.fetch:
        raise BadInput("fetching image links is turned off")

    def open_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
        # Every connection is made here, so the check holds after resolution and on each redirect.
        family, socket_type, protocol, _, address = address_info
        if not is_address_allowed(str(address[0]), settings.networks):
            raise _PrivateAddressError
        return socket.socket(family, socket_type, protocol)

    size_error = BadInput(f"the linked image is larger than {settings.max_mb:g} MB")
    try:
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=open_socket),
                timeout=aiohttp.ClientTimeout(settings.timeout_ms / 1000),
                headers={"User-Agent": "treeshot", "Accept": "image/*,*/*", "Accept-Encoding": "identity"},
            ) as session,
            session.get(url.strip(), max_redirects=_MAX_REDIRECTS + 1) as response,
            aclosing(stream_body(response, settings.max_mb * 2**20, size_error)) as chunks,
        ):
            if response.status != 200:
                raise BadInput(f"the image link answered {response.status}")
            yield response.content_type, chunks
    except TimeoutError:
        raise BadInput(f"the image link took more than {settings.timeout_ms} ms") from None
    except (aiohttp.ClientError, ValueError) as error:
        if isinstance(error.__cause__, _PrivateAddressError):
            raise BadInput("the image link leads to a private address") from None
        raise BadInput(f"the image link could not be fetched ({type(error).__name__})") from None


class _PrivateAddressError(OSError):
    """An OSError, so that the connector tries the host's other addresses."""


def _unwrap_ipv4(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64_NETWORK:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
