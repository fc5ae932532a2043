"""Regenerate docs/inspector.png: `python scripts/screenshot.py`, with the dev extra installed and Chromium on PATH.

It starts `treeshot serve` with the default models and a temporary database, adds the demo's parcel tags as
examples, and submits new tags until a search tree has at least MIN_BRANCH_COUNT branches. It captures the
first such result, whether or not the answer is correct.
"""

import base64
import io
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import PIL.Image
from playwright.sync_api import Error, Page, sync_playwright

from treeshot.cli.demo import tags
from treeshot.cli.demo.scenario import EXAMPLE_COUNT
from treeshot.prompts.question_parser import build_question
from treeshot.types import Example

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "inspector.png"
API_KEY = secrets.token_hex(16)
VIEWPORT_WIDTH = 1360
QUERY_COUNT = 12
MIN_BRANCH_COUNT = 2
TIMEOUT_SECONDS = 600


@contextmanager
def run_server(page: Page) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as data_directory:
        settings = {"DATA_DIR": data_directory, "DATABASE": "", "API_KEY": API_KEY, "COLLECTION": "parcels"}
        # Postpone calibration: with a calibrated k-NN vote, `mcts` may skip the search.
        settings["REFILL_SECONDS"] = "3600"
        environment = os.environ | {f"TREESHOT_{name}": value for name, value in settings.items()}
        command = [Path(sys.executable).with_name("treeshot"), "serve", "--port", str(port)]
        with subprocess.Popen(command, env=environment) as server:
            try:
                while not is_ready(page, url):
                    if server.poll() is not None:
                        sys.exit(f"treeshot serve exited with status {server.returncode} during startup")
                    time.sleep(1)
                yield url
            finally:
                server.terminate()


def is_ready(page: Page, url: str) -> bool:
    with suppress(Error):
        return page.request.get(f"{url}/ready").ok
    return False


def add_examples(page: Page, url: str, examples: list[Example]) -> None:
    rows = [
        {
            "id": tag.id,
            "image": base64.b64encode(tag.problem.images[0].data).decode(),
            "question": tag.problem.question,
            "choices": list(tag.problem.choices),
            "answer": tag.answer,
        }
        for tag in examples
    ]
    page.request.post(
        f"{url}/treeshot/examples",
        data=rows,
        headers={"x-treeshot-key": API_KEY},
        timeout=0,
        fail_on_status_code=True,
    )


def submit_tag(page: Page, tag: Example) -> None:
    file = {"name": f"{tag.id}.png", "mimeType": "image/png", "buffer": tag.problem.images[0].data}
    page.locator("#file-input").set_input_files(file)
    page.locator("#attachments img").wait_for()
    page.locator("#ask [name=question]").fill(build_question(tag.problem).turn.text)
    page.get_by_role("button", name="Compare").click()
    page.locator("#report[aria-busy=false]").wait_for()
    print(f"{tag.id}: expected {tag.answer}, got", page.locator(".answer").all_inner_texts())


def save_screenshot(page: Page) -> None:
    """Save the page down to the end of the Candidates panel to OUTPUT_PATH, with a 256-colour palette."""
    page.set_viewport_size({"width": VIEWPORT_WIDTH, "height": 2000})
    page.wait_for_function("!document.querySelector(':is(.node, tr:not([hidden])) .thumbnail:empty')")
    box = page.get_by_role("region", name="Candidates", exact=True).bounding_box()
    screenshot = page.screenshot(
        clip={"x": 0, "y": 0, "width": VIEWPORT_WIDTH, "height": box["y"] + box["height"] + 11}
    )
    image = PIL.Image.open(io.BytesIO(screenshot)).convert("RGB")
    image.quantize(dither=PIL.Image.Dither.NONE).save(OUTPUT_PATH, optimize=True)


def main() -> None:
    examples, queries = tags.generate_tags(0, EXAMPLE_COUNT, QUERY_COUNT)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-lcd-text"]
        )
        page = browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 900})
        page.context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        with run_server(page) as url:
            add_examples(page, url, examples)
            page.goto(f"{url}/ui")
            page.get_by_label("API key").fill(API_KEY)
            page.keyboard.press("Enter")
            page.locator("#ask").wait_for()
            for tag in queries:
                submit_tag(page, tag)
                if page.locator(".tree li:not(:has(li))").count() >= MIN_BRANCH_COUNT:
                    return save_screenshot(page)
                page.locator("#attachments button").click()
    sys.exit(f"none of {QUERY_COUNT} searches had at least {MIN_BRANCH_COUNT} branches")


if __name__ == "__main__":
    main()
