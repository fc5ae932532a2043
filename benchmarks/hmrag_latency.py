"""Compare the latency of three sources with that of the slowest alone, using a mock model of fixed latency.

    python -m benchmarks.hmrag_latency [--model-ms 200] [--web-ms 200] [--merge]

Postgres and the sources are real. The encoder is a stub, and SearXNG is a mock on loopback. Each result is
the median time to select evidence, which excludes the target's reply.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial

from aiohttp import web

from tests.support import harness
from tests.support.fakes import ColourEncoder, ScriptedModel
from treeshot.kb_builder.documents import indexing
from treeshot.models.roles import Models
from treeshot.pipeline import Pipeline, RequestOptions
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.store import documents
from treeshot.store.documents import Document, Passage
from treeshot.types import Problem, Prompt

SOURCES = ("vector", "graph", "web")
RUN_COUNT = 5
FACTS = [("Acme", "was founded by", "Ada"), ("Ada", "was born in", "Leeds")]
EVIDENCE_SUFFIX = ", the young heiress, says Bob or Cy"
"""Appended to every source's text, because an answer that is absent from the evidence gets no vote."""
DECOMPOSITIONS = {
    "Acme was founded by whom": "single",
    "The founder of Acme was born in which town": "1. Acme was founded by whom\n2. #1 was born in which town",
}
ONE_STEP, TWO_STEPS = DECOMPOSITIONS
CASES = {  # Values are (question, the model's answer for each source).
    "one step": (ONE_STEP, ["Ada"]),
    "two steps": (TWO_STEPS, ["Ada"]),
    "one step, conflict": (ONE_STEP, ["Ada", "Bob", "Cy"]),
    "one step, agreement in other words": (
        ONE_STEP,
        [f"Ada{EVIDENCE_SUFFIX} {end}" for end in ("today", "lately", "again")],
    ),
}


def extract_triples(prompt: Prompt, _):
    return "\n".join(" | ".join(fact) for fact in FACTS if " ".join(fact) in prompt[-1].text)


def answer_question(answers, prompt: Prompt, _):
    text = prompt[-1].text
    return DECOMPOSITIONS.get(text) or ("Leeds" if "Ada was born in which town" in text else next(answers))


async def measure_median_seconds(runtime: Runtime, question, sources, hmrag_sources=SOURCES):
    hmrag = runtime.settings.hmrag.model_copy(update={"sources": hmrag_sources})
    settings = runtime.settings.model_copy(update={"hmrag": hmrag})
    pipeline = Pipeline(settings, runtime.services, runtime.index, runtime.models)
    times = []
    for _ in range(RUN_COUNT):
        start = time.perf_counter()
        options = await pipeline.resolve_options(RequestOptions(sources=sources))
        selection = await pipeline.select(build_question(Problem(question)), options)
        times.append(time.perf_counter() - start)
        steps = selection.source_details.get("hmrag", {}).get("steps", [])
        unanswered_sources = [
            name for step in steps for name in hmrag_sources if not step["sources"][name]["answer"]
        ]
        if selection.trace.messages or unanswered_sources:
            raise SystemExit(f"not every source answered: {selection.trace.messages or unanswered_sources}")
    return statistics.median(times)


def print_row(case, individual_seconds, combined_seconds):
    times = " | ".join(f"{1000 * value:.0f}" for value in (*individual_seconds, combined_seconds))
    print(f"| {case} | {times} | {combined_seconds / max(individual_seconds):.2f} |", flush=True)


async def measure_latency(args, directory):
    async def handle_search(*_):
        await asyncio.sleep(args.web_ms / 1000)
        page = {
            "title": "Acme",
            "url": "https://example.com/acme",
            "content": f"Acme of Leeds: Ada{EVIDENCE_SUFFIX}",
        }
        return web.json_response({"results": [page], "unresponsive_engines": []})

    model = ScriptedModel(extract_triples, delay=args.model_ms / 1000)
    async with harness.run_upstream() as service:
        service.handler = handle_search
        settings = Settings(
            data_dir=directory,
            web={"searxng_url": service.url},
            hmrag={"merge": args.merge},
            allowed_sources=["hmrag", "web"],
        )
        async with Runtime(
            settings, encoder=ColourEncoder(), models=Models(settings, scorer=model)
        ) as runtime:
            for fact in FACTS:
                documents.save_document(
                    runtime.database,
                    "default",
                    Document(fact[0]),
                    [Passage(" ".join(fact) + EVIDENCE_SUFFIX)],
                )
            await indexing.index_documents(
                runtime.database, runtime.encoder, model, settings, lambda _: nullcontext(lambda *_: None)
            )

            print("| ms | vector | graph | web | all three | ÷ slowest |\n|---|---|---|---|---|---|")
            individual_seconds = [
                await measure_median_seconds(runtime, ONE_STEP, (name,)) for name in SOURCES
            ]
            print_row(
                "listed as sources, no model",
                individual_seconds,
                await measure_median_seconds(runtime, ONE_STEP, SOURCES),
            )
            for case, (question, answers) in CASES.items():
                model.reply = partial(answer_question, itertools.cycle(answers))
                individual_seconds = [
                    await measure_median_seconds(runtime, question, ("hmrag",), (name,)) for name in SOURCES
                ]
                print_row(
                    f"`hmrag`, {case}",
                    individual_seconds,
                    await measure_median_seconds(runtime, question, ("hmrag",)),
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model-ms", type=int, default=200)
    parser.add_argument("--web-ms", type=int, default=200)
    parser.add_argument("--merge", action="store_true", help="set hmrag.merge")
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(measure_latency(parser.parse_args(), directory))
