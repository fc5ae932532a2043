"""Measure how often a request is augmented when it has the collection's task, and when it has another.

    python benchmarks/task_match.py DATA --work DIR [--split test] [--varied]

Each collection holds the first `--size` train rows. Every wording in task_match_wordings.toml, which a language
model wrote, is sent through the augmenter with one of the next train images, or with a stored image for every
second other-task wording. `--varied` instead reports, from text alone, the share of scienceqa and tabmwp test
questions that have a matching example. Tune with the default split only.
"""

import argparse
import asyncio
import json
import tomllib
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from treeshot.augmentation.augmenter import Augmenter
from treeshot.encoder import TransformerEncoder
from treeshot.kb_builder.embedding import embed_collection
from treeshot.kb_builder.readers import read_examples
from treeshot.pipeline import RequestOptions
from treeshot.pipeline.sentence_encoder import SentenceEncoder
from treeshot.prompts.question_parser import build_question, parse_question
from treeshot.ranking.task_match import match_task
from treeshot.runtime import Runtime
from treeshot.settings import load_settings
from treeshot.store import examples
from treeshot.types import Example, Hit, Problem, Similarity, Turn

WORDINGS_PATH = Path(__file__).with_name("task_match_wordings.toml")
QUERY_IMAGE_COUNT = 6
VARIED_QUERY_COUNT = 200


def build_request(wording, example):
    wording = {"question": wording} if isinstance(wording, str) else wording
    labels = list(example.problem.choices)
    options = labels if wording.get("options") == "labels" else wording.get("options", [])
    question = wording.get("question", "").replace("{labels}", ", ".join(labels))
    if options:
        question = build_question(Problem(question, (), tuple(options))).turn.text
    turn = Turn("user", (*example.problem.images, question) if question else example.problem.images)
    system = wording.get("system", "").replace("{labels}", ", ".join(labels))
    request = {"messages": [*([{"role": "system", "content": system}] if system else []), turn.to_openai()]}
    properties = {name: {"type": json_type} for name, json_type in wording.get("fields", {}).items()}
    if "enum" in wording:
        properties[wording["enum"]] = {"type": "string", "enum": labels}
    if properties:
        schema = {"type": "object", "properties": properties}
        request["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": schema},
        }
    return request


async def measure_wordings(args, runtime):
    augmenter = Augmenter(runtime)
    counts = Counter()
    for collection, wordings in tomllib.loads(WORDINGS_PATH.read_text())[args.split].items():
        rows = list(
            islice(read_examples(args.data / collection / "train.jsonl"), args.size + QUERY_IMAGE_COUNT)
        )
        examples.upsert_examples(runtime.database, collection, rows[: args.size])
        embed_collection(runtime.database, runtime.encoder, collection, runtime.settings.retrieval)
        for kind, entries in wordings.items():
            for index, wording in enumerate(entries):
                is_stored_image = kind == "other" and index % 2
                example = rows[(0 if is_stored_image else args.size) + index % QUERY_IMAGE_COUNT]
                result = await augmenter.augment_mapping(
                    build_request(wording, example), RequestOptions(collection, rerank="off")
                )
                if any(fallback.retryable for fallback in result.trace.fallbacks):
                    raise RuntimeError(f"{wording!r} failed: {result.trace.messages}")
                counts[collection, kind, "total"] += 1
                counts[collection, kind, "augmented"] += result.has_additions
                if result.has_additions != (kind == "same"):
                    print(f"  wrong: {collection} {kind} {wording!r} {result.trace.messages}", flush=True)
    for kind in ("same", "other"):
        pairs = {
            collection: (counts[collection, kind, "augmented"], counts[collection, kind, "total"])
            for collection, _, _ in counts
        }
        augmented_count, total_count = map(sum, zip(*pairs.values(), strict=True))
        print(
            f"{kind}: {augmented_count} of {total_count} augmented ({augmented_count / total_count:.1%}) {pairs}"
        )


def read_text_examples(path, limit=None):
    """Read the rows directly, because `read_examples` decodes every image."""
    return [
        Example(
            row["id"],
            Problem(row["question"], (), tuple(row.get("choices") or ()), row.get("hint") or ""),
            (row["answer"],),
        )
        for row in map(json.loads, path.read_text().splitlines()[:limit])
    ]


async def measure_varied(args, runtime):
    encode_sentences = SentenceEncoder(runtime.services)
    for collection in ("scienceqa", "tabmwp"):
        rows = read_text_examples(args.data / collection / "train.jsonl")
        queries = [
            parse_question(build_question(row.problem).turn).problem
            for row in read_text_examples(args.data / collection / "test.jsonl", VARIED_QUERY_COUNT)
        ]
        stored_vectors, query_vectors = (
            np.stack([embedding.text.pooled for embedding in runtime.encoder.encode(problems)])
            for problems in ([row.problem for row in rows], queries)
        )
        matched_count = 0
        unchanged_count = 0
        for query, cosines in zip(queries, query_vectors @ stored_vectors.T, strict=True):
            shortlist = [
                Hit(rows[index], Similarity(cosines[index], 0, cosines[index]), index)
                for index in np.argsort(-cosines, kind="stable")[: runtime.settings.retrieval.shortlist]
            ]
            match = await match_task(query, shortlist, encode_sentences)
            matched_count += bool(match.hits)
            unchanged_count += match.hits[:3] == shortlist[:3]
        print(
            f"{collection}: of {len(queries)}, {matched_count} match and {unchanged_count} keep their top 3"
        )


async def run_benchmark(args):
    settings = load_settings(
        data_dir=args.work, deadline_ms=600_000, retrieval_timeout_ms=600_000, rerank="off"
    )
    async with Runtime(settings, encoder=TransformerEncoder(settings.encoder)) as runtime:
        await (measure_varied if args.varied else measure_wordings)(args, runtime)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="directory with SET/train.jsonl and SET/test.jsonl")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--split", choices=["tuning", "test"], default="tuning")
    parser.add_argument("--size", type=int, default=60, help="examples in each collection")
    parser.add_argument("--varied", action="store_true")
    asyncio.run(run_benchmark(parser.parse_args()))


if __name__ == "__main__":
    main()
