"""Time each feature through each interface that offers it, on a collection and on one ten times as large.

    python -m benchmarks.interfaces [--size 200] [--runs 15] [--cache DIR]

A collection has `size` examples and `size` documents, from which 2 * `size` triples are extracted. The proxy,
a LiteLLM gateway and Postgres are real processes. The models are mocks with no latency and the encoder is a
stub, so the timings cover only treeshot. No question is repeated on one interface, and a request that
receives no shots or evidence aborts the run.
"""

import argparse
import asyncio
import itertools
import os
import random
import re
import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.rerank_off import IMAGE_SIZES, create_photo, fill_examples
from tests.support import harness, processes
from tests.support.fakes import ColourEncoder, ScriptedModel
from treeshot.api import Treeshot
from treeshot.kb_builder.documents import indexing
from treeshot.runtime import Runtime
from treeshot.settings import load_settings
from treeshot.store import documents, examples
from treeshot.store.documents import Document, Passage
from treeshot.types import Prompt

AUTH_HEADERS = {"Authorization": f"Bearer {processes.MASTER_KEY}"}
FACT_PATTERN = re.compile(r"Sentence: (.+?) (was founded by|was born in) (.+?)\.?$")
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
PHOTO_URLS = [
    harness.make_data_url(create_photo(IMAGE_SIZES[0], random.Random(f"query {index}")), "image/jpeg")
    for index in range(8)
]
WARM_UP_RUNS = 2
# The stubs' scores are not meaningful, so the similarity thresholds are disabled.
NO_THRESHOLDS = {"floor": False, "documents__floor": -1, "graph__threshold": -1, "kbqa__floor": -1000}


def generate_name(kind, number):
    return "".join(random.Random(f"{kind} {number}").choices(SYLLABLES, k=4)).title()


def extract_triple(prompt: Prompt, _):
    return " | ".join(match.groups()) if (match := FACT_PATTERN.search(prompt[-1].text)) else ""


async def build_collection(runtime: Runtime, size):
    settings = runtime.settings.model_copy(update={"collection": str(size)})
    database = runtime.database
    encoder = runtime.encoder
    if examples.count_by_collection(database).get(str(size)) == size:
        return
    for index in range(size):
        firm = generate_name("firm", index)
        founder = generate_name("founder", index)
        town = generate_name("town", index % (size // 10))
        text = f"{firm} was founded by {founder}. {founder} was born in {town}."
        documents.save_document(database, settings.collection, Document(f"{firm}.txt"), [Passage(text)])
    await indexing.index_documents(
        database,
        encoder,
        ScriptedModel(extract_triple),
        settings,
        lambda _: nullcontext(lambda *_: None),
        describe=False,
    )
    fill_examples(database, encoder, settings, size)


def build_image_message(index):
    return harness.make_user_message(
        text=f"{harness.QUESTION} Look at part {index}.", url=PHOTO_URLS[index % len(PHOTO_URLS)]
    )


def build_text_message(index):
    return {
        "role": "user",
        "content": f"The man that {generate_name('firm', index)} was founded by was born in which town?",
    }


REQUESTS = {
    "pass-through": (build_text_message, {}),
    **{
        f"examples, `{reranker}`": (build_image_message, {"rerank": reranker})
        for reranker in ("off", "mcts", "utility")
    },
    **{
        f"`{source}`": (build_text_message, {"sources": source})
        for source in ("vector", "graph", "hmrag", "kbqa")
    },
}


def require_success(condition, details):
    if not condition:
        raise SystemExit(f"benchmark request failed: {details}")


async def call_over_http(client: harness.ProxyClient, build_message, options, collection, index):
    response = await client.post(
        harness.make_chat_request(build_message(index)),
        headers=AUTH_HEADERS,
        collection=collection,
        **options,
    )
    is_augmented = response.status == 200 and (
        response.example_ids or "x-treeshot-citations" in response.headers or not options
    )
    require_success(
        is_augmented and not response.fallback, (options, response.fallback or response.body[:300])
    )


async def call_in_python(treeshot: Treeshot, build_message, options, collection, index):
    result = await treeshot.aaugment([build_message(index)], collection=collection, **options)
    require_success(
        (result.examples or result.evidence or not options) and not result.fallbacks,
        (options, result.fallbacks),
    )


def build_management_calls(proxy: harness.ProxyClient, treeshot: Treeshot, sizes):
    """Return `(http_call, python_call)` by feature name. `python_call` is None for HTTP-only features."""

    def make_http_call(method, path, body=lambda _: None):
        async def call(collection, index):
            headers = AUTH_HEADERS | {"X-Treeshot-Collection": collection}
            response = await proxy.send_request(
                method, path.format(n=index, digest=digests[collection]), headers=headers, json=body(index)
            )
            require_success(response.status < 300, (path, response.body[:300]))

        return call

    def make_python_call(call):
        return lambda collection, index: asyncio.to_thread(call, f"py-{index}", collection)

    def build_row(example_id):
        return {
            "id": example_id,
            "image": PHOTO_URLS[0],
            "question": f"What colour is {example_id}?",
            "answer": "teal",
        }

    def make_first_page_call(search):
        return make_python_call(
            lambda _, collection: list(itertools.islice(treeshot.examples(search, collection=collection), 26))
        )

    digests = {str(size): treeshot.get("0", collection=str(size)).problem.images[0].digest for size in sizes}
    example_path = "/treeshot/examples/http-{n}"
    return {
        "explain, `mcts`": (
            make_http_call(
                "POST",
                "/treeshot/explain",
                lambda index: harness.make_chat_request(build_image_message(index)),
            ),
            None,
        ),
        "open the inspector": (make_http_call("GET", "/ui/session"), None),
        "a thumbnail": (make_http_call("GET", "/ui/thumbnail?digest={digest}"), None),
        "list the first 26": (make_http_call("GET", "/treeshot/examples?limit=26"), make_first_page_call("")),
        "search with no match": (
            make_http_call("GET", "/treeshot/examples?search=nowhere"),
            make_first_page_call("nowhere"),
        ),
        "add an example": (
            make_http_call("POST", "/treeshot/examples", lambda index: build_row(f"http-{index}")),
            make_python_call(
                lambda example_id, collection: treeshot.add(collection=collection, **build_row(example_id))
            ),
        ),
        "correct it": (
            make_http_call("PATCH", example_path, lambda _: {"answer": "cyan"}),
            make_python_call(
                lambda example_id, collection: treeshot.correct(
                    example_id, collection=collection, answer="cyan"
                )
            ),
        ),
        "delete it": (
            make_http_call("DELETE", example_path),
            make_python_call(
                lambda example_id, collection: treeshot.delete(example_id, collection=collection)
            ),
        ),
    }


async def time_call(call, size, runs):
    if call is None:
        return ""
    times = []
    for index in range(WARM_UP_RUNS + runs):
        start_time = time.perf_counter()
        await call(str(size), index)
        times.append(1000 * (time.perf_counter() - start_time))
    return f"{statistics.median(times[WARM_UP_RUNS:]):.1f} ({max(times[WARM_UP_RUNS:]):.0f})"


async def measure_features(proxy_url, gateway_url, treeshot: Treeshot, sizes, runs):
    async with harness.create_client_session() as session:
        proxy = harness.ProxyClient(proxy_url, session)
        gateway = harness.ProxyClient(gateway_url, session)
        interfaces = (
            partial(call_over_http, proxy),
            partial(call_over_http, gateway),
            partial(call_in_python, treeshot),
        )
        features = {
            feature: [partial(interface, *request) for interface in interfaces]
            for feature, request in REQUESTS.items()
        }
        features |= {
            feature: (http, None, python)
            for feature, (http, python) in build_management_calls(proxy, treeshot, sizes).items()
        }
        columns = [f"{interface}, {size:,}" for interface in ("proxy", "gateway", "Python") for size in sizes]
        print(f"| median ms (slowest) | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
        for feature, calls in features.items():
            cells = [await time_call(call, size, runs) for call in calls for size in sizes]
            print(f"| {feature} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=200)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--cache", type=Path, help="directory that stores the collections between runs")
    args = parser.parse_args()
    sizes = args.size, 10 * args.size
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = (
            stack.enter_context(processes.run_mock_model(directory / "mock.log"))
            .wait_until_ready("/v1/models")
            .url
        )
        shared_settings = {
            "data_dir": args.cache or directory,
            "target": model,
            "scorer": f"{model}/vllm/v1",
        } | NO_THRESHOLDS
        stack.enter_context(mock.patch.dict(os.environ, processes.build_environment(shared_settings)))
        runtime = Runtime(load_settings(), encoder=ColourEncoder())
        treeshot = stack.enter_context(Treeshot(runtime=runtime))
        for size in sizes:
            asyncio.run(build_collection(runtime, size))
        deployment = {"model": "openai/m", "api_base": f"{model}/v1", "api_key": "k"}
        config = {
            "model_list": [{"model_name": "m", "litellm_params": deployment}],
            "litellm_settings": {
                "post_call_rules": "tests.support.gateway_keys.accept",  # installs the stub encoder
                "callbacks": "treeshot.proxy.gateway.callback",
            },
        }
        gateway = stack.enter_context(processes.run_gateway(directory, config))
        proxy = stack.enter_context(
            processes.run_treeshot(directory / "proxy.log", api_key=processes.MASTER_KEY)
        )
        urls = proxy.wait_until_ready("/ready").url, gateway.wait_until_ready("/health/liveliness").url
        asyncio.run(measure_features(*urls, treeshot, sizes, args.runs))


if __name__ == "__main__":
    main()
