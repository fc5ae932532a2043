"""Address and size checks, tested on address values and on servers that these tests start on loopback."""

import asyncio
import gzip
import ipaddress

import pytest
from aiohttp import web

from tests.support import harness
from tests.support.fakes import make_image
from treeshot.errors import BadInput
from treeshot.net import image_fetch
from treeshot.settings.serving import LinkSettings

LOOPBACK_LINKS = LinkSettings(networks=["127.0.0.1/32"], max_mb=0.1)


def test_address_check_non_public_address_is_rejected():
    private_hosts = """127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200
        168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1
        ff02::1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1"""
    assert [host for host in private_hosts.split() if image_fetch.is_address_allowed(host)] == []
    public_hosts = "93.184.216.34 2606:2800:220:1::1 ::ffff:93.184.216.34 64:ff9b::5db8:d822"
    assert [host for host in public_hosts.split() if not image_fetch.is_address_allowed(host)] == []
    allowed_networks = [ipaddress.ip_network("10.1.0.0/16")]
    assert (
        image_fetch.is_address_allowed("10.1.2.3", allowed_networks),
        image_fetch.is_address_allowed("10.2.0.1", allowed_networks),
    ) == (
        True,
        False,
    )


async def test_image_link_disallowed_redirect_raises(site, tmp_path):
    (file := tmp_path / "red.png").write_bytes(make_image())
    async with harness.run_upstream("127.0.0.2") as blocked_server:
        with pytest.raises(BadInput, match="private address"):
            await image_fetch.fetch_image(f"{site.url}/?to={blocked_server.url}/a", LOOPBACK_LINKS)
        assert not blocked_server.requests
    with pytest.raises(BadInput, match="NonHttpUrlRedirect"):
        await image_fetch.fetch_image(f"{site.url}/?to={file.as_uri()}", LOOPBACK_LINKS)
    with pytest.raises(BadInput, match="TooManyRedirects"):
        await image_fetch.fetch_image(f"{site.url}/?" + "to=/?" * 9, LOOPBACK_LINKS)


async def test_image_link_over_size_or_time_limit_raises(site):
    async def handle_request(request, recorded):
        if request.path == "/packed":
            return web.Response(body=gzip.compress(bytes(10**7)), headers={"Content-Encoding": "gzip"})
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(1 if request.path == "/slow" else 50_000))
            await asyncio.sleep(0.01)

    site.handler = handle_request
    for path in "/endless", "/packed":
        with pytest.raises(BadInput, match=r"larger than 0\.1 MB"):
            await image_fetch.fetch_image(
                site.url + path, LOOPBACK_LINKS.model_copy(update={"timeout_ms": 60_000})
            )
    with pytest.raises(BadInput, match="more than 100 ms"):
        await image_fetch.fetch_image(
            f"{site.url}/slow", LOOPBACK_LINKS.model_copy(update={"timeout_ms": 100})
        )
