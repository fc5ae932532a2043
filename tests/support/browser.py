"""Playwright locators and user actions for the inspector page."""

from playwright.async_api import expect

from tests.support import harness
from tests.support.fakes import make_image

KEYS = [
    {"key": "writer-key", "write": ["default", "größe 1"]},
    {"key": "reader-key", "read": ["default"]},
]
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'
_DISABLED_FEATURES = "gpu", "quic", "background-networking", "component-update", "sync"


def launch_browser(playwright, executable_path):
    flags = [f"--disable-{feature}" for feature in _DISABLED_FEATURES]
    return playwright.chromium.launch(executable_path=executable_path, args=flags)


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def get_region(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def log_in(page, key):
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")


async def attach_file(page, data=None, name="red.png", media_type="image/png"):
    async with page.expect_file_chooser() as chooser:
        await get_button(page, "Choose an image").press("Enter")
    await (await chooser.value).set_files(
        {"name": name, "mimeType": media_type, "buffer": data or make_image()}
    )


async def submit_question(page, question=harness.QUESTION, *, image=True, wait=True, **options):
    if image and not await page.locator("#attachments img").count():
        await attach_file(page)
        await expect(page.locator("#attachments img")).to_be_visible()
    for name, value in options.items():
        await page.locator(f"#ask select[name={name}]").select_option(str(value))
    field = page.locator("#ask [name=question]")
    await field.fill(question)
    await field.press("Control+Enter")
    if wait:
        await expect(page.locator("#report")).to_have_attribute("aria-busy", "false")
