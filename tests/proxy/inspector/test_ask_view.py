"""The inspector's Ask view."""

import asyncio
import re

import pytest
from aiohttp import web
from playwright.async_api import expect

from tests.support import harness
from tests.support.browser import attach_file, get_button, get_region, log_in, submit_question
from tests.support.fakes import ScriptedModel, make_image
from treeshot.models.contract import ModelUnavailable

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def echo_first_shot(request, recorded_request):
    """Respond with the first shot's answer, or "no idea" if the request has no shots."""
    if request.method == "GET":
        return await harness.handle_default(request, recorded_request)
    shot_answers = [
        message["content"] for message in recorded_request.json["messages"] if message["role"] == "assistant"
    ]
    choice = {"message": {"role": "assistant", "content": shot_answers[0] if shot_answers else "no idea"}}
    return web.json_response(harness.COMPLETION | {"choices": [choice]})


def get_chat_requests(target):
    return [request.json for request in target.requests if request.request_line.startswith("POST")]


@pytest.mark.parametrize("rerank", ["mcts", "rcts"])
async def test_comparison_with_tree_search_sends_the_displayed_prompt(page, open_inspector, target, rerank):
    target.handler = echo_first_shot
    scorer = ScriptedModel(lambda prompt, _: "scarlet" if len(prompt) > 1 else "pink")
    await open_inspector(scorer=scorer, mcts={"sure": 2})
    async with page.expect_response("**/treeshot/explain*") as explain_response:
        await submit_question(page, rerank=rerank, shots=2)
    explanation = await (await explain_response.value).json()
    await expect(get_region(page, "With treeshot").locator(".answer")).to_have_text("scarlet")
    await expect(get_region(page, "Without treeshot").locator(".answer")).to_have_text("no idea")
    augmented, original = get_chat_requests(target)
    assert augmented == explanation["request"]
    assert original["messages"] == augmented["messages"][-1:]
    assert len(scorer.calls) == explanation["scorer"]["requests"]
    await expect(page.locator(".selected > .node .id")).to_have_text(explanation["examples"])
    if rerank == "mcts":
        await expect(page.locator(".search-summary .meter").first).to_be_visible()
    shot_rows = get_region(page, "Candidates").locator("tr.sent")
    await expect(shot_rows).to_have_count(2)
    await shot_rows.first.scroll_into_view_if_needed()
    await expect(shot_rows.first.locator("img")).to_have_js_property("naturalWidth", 32)
    await expect(get_region(page, "Final prompt").locator("img")).to_have_count(3)
    stage_row = get_region(page, "Time and tokens").get_by_role("row", name="rerank")
    await expect(stage_row.get_by_role("cell").nth(2)).to_have_text(str(len(scorer.calls) or "–"))


async def test_candidates_with_utility_reranker_show_scores(page, open_inspector, monkeypatch):
    async def return_fixed_score(*_):
        return -1.25

    monkeypatch.setattr("treeshot.plugins.rerankers.utility.score_helpfulness", return_fixed_score)
    await open_inspector()
    await submit_question(page, rerank="utility")
    await expect(page.get_by_role("columnheader", name="utility")).to_be_visible()
    await expect(page.locator("tr.sent").first).to_contain_text("-1.25")


async def test_corrected_answer_when_saved_is_used_by_next_request(page, open_inspector, target, sql):
    target.handler = echo_first_shot
    await open_inspector()
    await page.get_by_label("Collection").select_option("größe 1")
    question = "Which red?\nA. scarlet\nB. A"
    await submit_question(page, question)
    await expect(get_region(page, "With treeshot")).to_contain_text("Nothing was added")
    assert len(get_chat_requests(target)) == 1
    await get_button(page, "Save a corrected answer").press("Enter")
    await page.locator("#editor select").select_option("A")
    await get_button(page, "Save").press("Enter")
    await expect(page.get_by_label("Collection")).to_contain_text("größe 1 (1)")
    stored = sql("SELECT question, choices, answers FROM treeshot.examples WHERE collection = 'größe 1'")
    assert stored == [("Which red?", ["scarlet", "A"], ["A"])]
    await get_button(page, "Save a corrected answer").press("Enter")
    await expect(page.locator("#editor-title")).to_have_text("Correct an example")
    await expect(page.locator("#editor select")).to_have_value("A")
    await page.keyboard.press("Escape")
    await submit_question(page, question)
    await expect(page.locator("tr.sent")).to_contain_text("corrected-")


async def test_attachments_on_drop_or_paste_are_added_unless_invalid(page, open_inspector):
    await open_inspector(max_query_images=2)
    await attach_file(page, b"text", "notes.txt", "text/plain")
    await expect(page.get_by_role("alert")).to_have_text("notes.txt is not an image.")
    dispatch_script = """([eventType, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], `${eventType}.png`, {type: "image/png"}));
        const options = {bubbles: true, dataTransfer: data, clipboardData: data};
        document.body.dispatchEvent(new (eventType === "drop" ? DragEvent : ClipboardEvent)(eventType, options));
    }"""
    for event_type in "drop", "paste":
        await page.evaluate(dispatch_script, [event_type, list(make_image())])
        await expect(page.get_by_alt_text(f"{event_type}.png")).to_have_js_property("naturalWidth", 32)
    await attach_file(page)
    await expect(page.get_by_role("alert")).to_contain_text("limit of 2 images")


async def test_comparison_on_cancel_or_failure_shows_the_cause(page, open_inspector, target):
    disconnected = asyncio.Event()

    async def block_until_cancelled(request, recorded_request):
        try:
            await asyncio.Event().wait()
        finally:
            disconnected.set()

    target.handler = block_until_cancelled
    proxy = await open_inspector(target_model="m")
    await submit_question(page, wait=False)
    await expect(get_region(page, "With treeshot")).to_contain_text("Waiting for the target")
    await harness.wait_until(lambda: target.requests)
    await page.keyboard.press("Escape")
    await disconnected.wait()
    await expect(get_region(page, "Without treeshot")).to_contain_text("Cancelled")
    assert len(target.requests) == 1

    harness.install_rejecting_handler(target, lambda body: b"assistant" in body)
    await submit_question(page)
    await expect(get_region(page, "With treeshot")).to_contain_text("rejected the augmented prompt")
    await expect(get_region(page, "Without treeshot").locator(".answer")).to_have_text("ok")

    proxy.server.should_exit = True
    await harness.wait_until(lambda: not proxy.server.servers[0].is_serving())
    await submit_question(page)
    await expect(page.get_by_role("alert")).to_have_text("The search failed: treeshot cannot be reached")


async def test_report_with_slow_failing_search_shows_progress_then_fallback(page, open_inspector):
    release_scorer = asyncio.Event()

    class FailingModel(ScriptedModel):
        async def sample(self, prompt, sampling):
            await release_scorer.wait()
            raise ModelUnavailable("the scorer is unavailable")

    await open_inspector(scorer=FailingModel(None))
    await expect(page.locator("#report")).to_contain_text("Enter a question and attach an image")
    await submit_question(page, rerank="rcts", wait=False)
    await expect(page.locator("#report")).to_have_text(re.compile(r"Retrieving and searching\d+ s"))
    release_scorer.set()
    await expect(page.locator("#report .notice")).to_have_text(re.compile("^Skippedrerank: "))
    await expect(get_region(page, "With treeshot")).to_contain_text("3 shots by similarity")


async def test_page_behind_prefix_on_mobile_works_without_key_in_urls(page, start_proxy, target):
    proxy = await start_proxy()

    async def forward_request(request, recorded_request):
        if not request.path.startswith("/tools/ts/"):
            return web.Response(status=404)
        path = request.raw_path.removeprefix("/tools/ts")
        response = await proxy.send_request(
            request.method, path, data=recorded_request.body or None, headers=recorded_request.headers
        )
        return web.Response(body=response.body, status=response.status, headers=response.headers)

    await page.set_viewport_size({"width": 360, "height": 700})
    async with harness.run_upstream() as reverse_proxy:
        reverse_proxy.handler = forward_request
        await page.goto(f"{reverse_proxy.url}/tools/ts/ui/")
        await log_in(page, "not-the-key")
        await expect(page.get_by_role("alert")).to_contain_text("not valid for this server")
        await log_in(page, "reader-key")
        await page.get_by_text("Target", exact=True).click()
        await page.get_by_label("Target key").fill("sk-target")
        await submit_question(page, rerank="rcts")
        await expect(get_region(page, "With treeshot").locator(".answer")).to_have_text("ok")
        await expect(get_button(page, "Save a corrected answer")).to_be_disabled()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360
        await get_button(page, "Clear key").click()
        await expect(page.get_by_label("API key")).to_be_focused()
    assert all(
        re.match(f"data:|{reverse_proxy.url}/tools/ts/", url) and "-key" not in url
        for url in page.requested_urls
    )
    assert {
        (request.headers["authorization"], request.headers.get("x-treeshot-key"))
        for request in target.requests
    } == {("Bearer sk-target", None)}
