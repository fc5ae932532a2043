"""treeshot's fetch may use up an image link, so the target must get the image in another way."""

import os

from aiohttp import web

from tests.support import harness
from tests.support.fakes import make_image
from tests.support.harness import RED_IDS, make_chat_request, make_data_url, make_user_message
from tests.support.links import LOOPBACK_LINKS, serve_once


async def test_proxy_single_use_link_is_inlined_in_every_attempt(serve, target):
    proxy = await serve(links=LOOPBACK_LINKS)
    harness.install_rejecting_handler(target, lambda body: body.count(b"data:image") > 1)
    async with serve_once(make_image()) as url:
        response = await proxy.post(make_chat_request(make_user_message(url=url), metadata={"url": url}))
    augmented, original = (request.json for request in target.requests)
    assert response.status == 200
    assert (len(augmented["messages"]), augmented["messages"][-1]) == (7, make_user_message())
    assert original == make_chat_request(make_user_message(), metadata={"url": url})


async def test_proxy_single_use_link_to_large_unreadable_image_is_inlined(serve, target):
    proxy = await serve(links=LOOPBACK_LINKS)
    content = os.urandom(9_000_001)
    async with serve_once(content, "image/x-custom") as url:
        response = await proxy.post(make_chat_request(make_user_message(url=url)))
    assert response.fallback.startswith("image: ")
    assert target.requests[0].json == make_chat_request(
        make_user_message(url=make_data_url(content, "image/x-custom"))
    )


async def test_proxy_one_link_fails_other_single_use_link_is_inlined(serve, target):
    proxy = await serve(links=LOOPBACK_LINKS)
    async with serve_once(make_image()) as url:
        broken = {"type": "input_image", "image_url": "http://["}
        content = [broken, {"type": "input_image", "image_url": url}]
        await proxy.post({"model": "m", "input": [{"role": "user", "content": content}]}, "/v1/responses")
    inlined = {"type": "input_image", "image_url": make_data_url(make_image())}
    assert target.requests[0].json["input"][0]["content"] == [broken, inlined]


async def test_proxy_link_that_serves_a_placeholder_later_is_inlined(serve, target):
    proxy = await serve(links=LOOPBACK_LINKS)
    async with harness.run_upstream() as host:

        async def handle_request(*_):
            return web.Response(body=make_image("red" if len(host.requests) == 1 else "grey"))

        host.handler = handle_request
        assert (await proxy.post(make_chat_request(make_user_message(url=host.url)))).example_ids == RED_IDS
    assert target.requests[0].json["messages"][-1] == make_user_message()
