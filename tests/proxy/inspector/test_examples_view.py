"""The inspector's Examples view."""

import pytest
from playwright.async_api import expect

from tests.support.browser import MARKUP, get_button, get_region, submit_question
from tests.support.fakes import make_image

pytestmark = pytest.mark.asyncio(loop_scope="module")

COLUMNS = "images, question, choices, hint, answers, reasoning, metadata"


async def test_listing_with_keyboard_pages_searches_and_deletes(page, open_inspector, sql):
    sql(
        """INSERT INTO treeshot.examples (id, question, answer)
        SELECT 'n' || (100 + n), 'Which?', %s FROM generate_series(1, 20) n""",
        MARKUP,
    )
    await open_inspector("examples")
    example_ids = page.locator("#listing .id")
    await expect(example_ids).to_have_count(25)
    await expect(page.locator("#listing img").first).to_have_js_property("naturalWidth", 32)
    await expect(page.locator("#listing strong").nth(3)).to_have_text(MARKUP)
    await get_button(page, "Next").press("Enter")
    await expect(example_ids).to_have_text(["red-2"])
    await get_button(page, "Delete red-2").press("Enter")
    await page.keyboard.press("Enter")  # Cancel has the initial focus.
    await expect(get_button(page, "Delete red-2")).to_be_focused()
    assert sql("SELECT count(*) FROM treeshot.examples") == [(26,)]
    for key in "Enter", "Shift+Tab", "Enter":
        await page.keyboard.press(key)
    await expect(example_ids).to_have_count(25)
    await expect(page.get_by_label("Collection")).to_contain_text("default (25)")
    await expect(page.locator("#listing :focus")).to_have_count(1)

    await page.get_by_label("Search examples").fill("NAVY colour")
    await expect(example_ids).to_have_text(["blue-0", "blue-1", "blue-2"])
    await page.get_by_label("Search examples").fill("mauve")
    await expect(page.locator("#listing")).to_contain_text("No example matches")
    await page.get_by_label("Search examples").fill("")
    await page.get_by_label("Collection").select_option("größe 1")
    await expect(page.locator("#listing")).to_contain_text("This collection has no examples")


async def test_editor_on_save_updates_only_edited_fields(page, open_inspector, sql):
    sql(
        """INSERT INTO treeshot.examples (id, images, question, choices, hint, answers, reasoning, metadata)
        VALUES ('..', ARRAY[treeshot.image(%s)], %s, '{2,1,A}', ' Look. ', '{2,A}', 'So it is.', '{"by": "us"}')""",
        make_image(format="BMP"),
        "<image> How\r\nmany? ",
    )

    def fetch_example():
        [row] = sql(f"SELECT {COLUMNS} FROM treeshot.examples WHERE id = '..'")
        return dict(zip(COLUMNS.split(", "), row, strict=True))

    async def correct_answer(answer, reasoning_action):
        await get_button(page, "Correct ..").press("Enter")
        await page.locator("#editor select").select_option(answer)
        await get_button(page, "Save").click()
        await expect(page.get_by_label("Remove it")).to_be_focused()  # Saving requires a choice.
        await page.get_by_label(reasoning_action).check()
        await get_button(page, "Save").click()
        await expect(page.locator("#listing strong").first).to_have_text(answer)

    original_example = fetch_example()
    await open_inspector("examples")
    await correct_answer("1", "Keep it")
    assert fetch_example() == original_example | {"answers": ["1", "A"]}
    await correct_answer("2", "Remove it")
    assert fetch_example() == original_example | {"reasoning": ""}

    await get_button(page, "Correct ..").click()
    await page.locator("#editor [name=question]").fill("")
    await get_button(page, "Save").click()
    await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("cannot be removed")


async def test_page_without_keys_compares_and_explains_listing_permission(page, open_inspector):
    await open_inspector(key=None, keys=[])
    await submit_question(page)
    await expect(get_region(page, "With treeshot")).to_contain_text("3 shots by similarity")
    await page.get_by_role("link", name="Examples").press("Enter")
    await expect(page.locator("#listing")).to_contain_text("TREESHOT_API_KEY")


async def test_editor_with_structured_answer_validates_and_saves_it(page, open_inspector, sql):
    schema = '{"properties": {"total": {"type": "number"}}}'
    sql(
        """INSERT INTO treeshot.examples (id, question, answer, system, schema)
        VALUES ('a', 'Extract.', '{"vendor": "Acme", "total": 9}', 'Be exact.', %s)""",
        schema,
    )
    await open_inspector("examples")
    row = page.locator("#listing tbody tr").first
    for text in ("System prompt: Be exact.", "vendor: Acme", "total: 9"):
        await expect(row).to_contain_text(text)
    await get_button(page, "Correct a").click()
    dialog = page.get_by_role("dialog")
    await expect(dialog.get_by_label("JSON Schema of the answer")).to_have_value(schema)
    for answer, cause in (('{"total": ', "not valid JSON"), ('{"total": "9"}', "violates the schema")):
        await dialog.locator("[name=answerText]").fill(answer)
        await get_button(page, "Save").click()
        await expect(dialog.get_by_role("alert")).to_contain_text(cause)
    await dialog.locator("[name=answerText]").fill('{"total": 12}')
    await dialog.get_by_label("System prompt").fill("Be brief.")
    await get_button(page, "Save").click()
    await expect(row).to_contain_text("total: 12")
    assert sql("SELECT answer, system, schema FROM treeshot.examples WHERE id = 'a'") == [
        ('{"total": 12}', "Be brief.", schema)
    ]
