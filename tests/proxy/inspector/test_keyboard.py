"""The inspector end to end, using only key presses: no clicks and no scripted focus."""

import pytest
from playwright.async_api import expect

from tests.support import harness
from tests.support.browser import get_button, get_region
from tests.support.fakes import make_image

pytestmark = pytest.mark.asyncio(loop_scope="module")

MAX_KEY_PRESSES = 40


async def tab_to_control(page, control, key="Tab"):
    await expect(control).to_be_visible()
    for _ in range(MAX_KEY_PRESSES):
        if await control.evaluate("control => control === document.activeElement"):
            await expect(control).to_have_css("outline-style", "solid")
            return
        await page.keyboard.press(key)
    pytest.fail(f"{control} did not receive focus after {MAX_KEY_PRESSES} presses of {key}")


async def test_inspector_with_keyboard_only_saves_and_corrects_example(page, start_proxy, sql):
    await page.goto(f"{(await start_proxy()).url}/ui")
    await expect(page.get_by_label("API key")).to_be_focused()
    await page.keyboard.insert_text("writer-key")
    await page.keyboard.press("Enter")
    await expect(page.locator("#ask [name=question]")).to_be_focused()
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_role("alert")).to_have_text("Type a question or add an image.")
    await page.keyboard.insert_text(harness.QUESTION)
    async with page.expect_file_chooser() as chooser:
        await tab_to_control(page, get_button(page, "Choose an image"), "Shift+Tab")
        await page.keyboard.press("Space")
    await (await chooser.value).set_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": make_image("pink")}
    )
    await expect(page.get_by_alt_text("a.png")).to_be_visible()
    await tab_to_control(page, page.locator("[name=shots]"))
    await page.keyboard.press("2")
    await tab_to_control(page, get_button(page, "Compare"))
    await page.keyboard.press("Enter")
    await expect(get_region(page, "With treeshot")).to_contain_text("2 shots")

    await tab_to_control(page, get_button(page, "Save a corrected answer"))
    await page.keyboard.press("Enter")
    await page.keyboard.insert_text("rose")  # Replaces the target's answer, which is selected.
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_role("status")).to_contain_text("Saved corrected-")
    await expect(get_button(page, "Save a corrected answer")).to_be_focused()
    answers_query = "SELECT answers FROM treeshot.examples WHERE id LIKE 'corrected-%'"
    assert sql(answers_query) == [(["rose"],)]

    await tab_to_control(page, page.get_by_role("link", name="Examples"), "Shift+Tab")
    await page.keyboard.press("Enter")
    await tab_to_control(page, page.get_by_label("Search examples"))
    await page.keyboard.insert_text("rose")
    await expect(page.locator("#listing .id")).to_have_count(1)
    await tab_to_control(page, page.locator("#listing").get_by_role("button", name="Correct corrected-"))
    await page.keyboard.press("Enter")
    await expect(page.locator("#editor [name=answerText]")).to_be_focused()
    await page.keyboard.insert_text("dusty rose")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("#listing strong")).to_have_text("dusty rose")
    assert sql(answers_query) == [(["dusty rose"],)]
