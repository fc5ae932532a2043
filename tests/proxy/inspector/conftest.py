"""Fixtures that run Chromium from PATH against the real app. Page errors and CSP violations fail a test."""

import shutil
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.support import harness
from tests.support.browser import KEYS, launch_browser, log_in

BROWSER_COMMANDS = "chromium", "chromium-browser", "google-chrome"

expect.set_options(timeout=60_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    executable_path = next(filter(None, map(shutil.which, BROWSER_COMMANDS)), None)
    if executable_path is None:
        pytest.skip("the inspector's tests need chromium, chromium-browser or google-chrome on PATH")
    async with async_playwright() as playwright, await launch_browser(playwright, executable_path) as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def target():
    async with harness.run_upstream() as server:
        yield server


@pytest_asyncio.fixture(loop_scope="module")
async def start_proxy(database_url, target):
    harness.populate_collection(database_url)
    async with AsyncExitStack() as stack:

        async def start_server(**settings):
            defaults = {"database": database_url, "target": f"{target.url}/v1", "keys": KEYS}
            return await stack.enter_async_context(
                harness.run_proxy(**defaults | harness.RETRIEVAL_ONLY | settings)
            )

        yield start_server


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, start_proxy):  # Depends on `start_proxy`, so that the page closes before the proxy.
    errors = []

    def record_console_error(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)

    async with await browser.new_context() as context:
        context.set_default_timeout(60_000)
        page = await context.new_page()
        page.requested_urls = []
        page.on("pageerror", errors.append)
        page.on("console", record_console_error)
        page.on("request", lambda request: page.requested_urls.append(request.url))
        yield page
    assert errors == []


@pytest_asyncio.fixture(loop_scope="module")
async def open_inspector(page, start_proxy):
    async def open_view(view="ask", key="writer-key", **settings):
        proxy = await start_proxy(**settings)
        await page.goto(f"{proxy.url}/ui#{view}")
        if key:
            await log_in(page, key)
        await expect(page.locator(f"#{view}")).to_be_visible()
        return proxy

    return open_view
