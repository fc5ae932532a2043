"""Measure the accuracy and cost of the `kbqa` source, given only each question's text.

    python benchmarks/kbqa.py DATA --work DIR [--methods gain,classic] [--solved] [--train] [--timed]
    python benchmarks/kbqa.py DATA --work DIR --timed --loaded small million

DATA contains kb.tsv, train.jsonl and test.jsonl. A result is correct if the source's first answer is in the
row's `answers`, or if `answers` is empty and there is no evidence. `--solved` lets the source read the train
questions and answers. `--train` evaluates train rows, leave-one-out: use it for all tuning. Model calls are
cached under DIR, except with `--timed`, which alternates the methods on each question. `--loaded` compares
collections that benchmarks/graphs.py has already stored in DIR.

`constant` breaks ties by text encoder similarity. `constant-shuffled` breaks them at random, so its search is
uninformed, and `gain-alone` uses only the scorer. `no-model` takes the most similar path without a search.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path

from disk_cache import CachedModel

from treeshot.kb_builder.embedding import embed_collection
from treeshot.kb_builder.triples import loading
from treeshot.models.roles import Models
from treeshot.pipeline import HeldOut, Pipeline, RequestOptions
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import load_settings
from treeshot.store import examples, triples
from treeshot.types import Example, Problem

METHODS = {
    "gain": {},
    "classic": {"reward": "rollout"},
    "constant": {"reward": "constant"},
    "constant-shuffled": {"reward": "constant", "wording_weight": 0},
    "gain-alone": {"wording_weight": 0},
    "no-model": {"reward": "constant", "paths": 1},
    "written": {"actions": "written"},
}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def prepare_collection(runtime: Runtime, data, collection):
    if not triples.get_triple_count(runtime.database, collection):
        loading.load_file(runtime.database, collection, data / "kb.tsv")
    if not examples.count_examples(runtime.database, collection):
        answerable_rows = [row for row in read_rows(data / "train.jsonl") if row["answers"]]
        batch = [
            Example(row["id"], Problem(row["question"]), tuple(row["answers"])) for row in answerable_rows
        ]
        examples.upsert_examples(runtime.database, collection, batch)
        embed_collection(runtime.database, runtime.encoder, collection, runtime.settings.retrieval)


async def evaluate_question(runtime: Runtime, collection, overrides, row):
    settings = runtime.settings
    problem = Problem(row["question"])
    settings = settings.model_copy(update={"kbqa": settings.kbqa.model_copy(update=overrides)})
    pipeline = Pipeline(settings, runtime.services, runtime.index, runtime.models)
    start = time.perf_counter()
    options = RequestOptions(collection, sources=("kbqa",), held_out=HeldOut(problem))
    selection = await pipeline.select(build_question(problem), await pipeline.resolve_options(options))
    answer = selection.evidence[0].answers[0] if selection.evidence else None
    return {
        "right": answer in row["answers"] if row["answers"] else answer is None,
        "seconds": time.perf_counter() - start,
        "calls": selection.usage.requests,
        "computed": selection.usage.tokens - selection.usage.cached_tokens,
        "answer": answer,
        "fallbacks": selection.trace.messages,
        "tree": selection.source_details.get("kbqa"),
    }


def print_report(name, outcomes, timed):
    groups = defaultdict(list)
    for row in outcomes:
        kind = row.get("kind", "chained")
        groups[f"{row['hops']}-hop" if kind == "chained" else kind].append(row["right"])
    groups["~all"] = [row["right"] for row in outcomes]
    accuracies = [
        f"{group.strip('~')} {100 * statistics.mean(correct_flags):.1f}% ({sum(correct_flags)}/{len(correct_flags)})"
        for group, correct_flags in sorted(groups.items())
    ]
    costs = ("calls", "computed", "seconds") if timed else ("calls",)
    means = [f"{cost} {statistics.mean(row[cost] for row in outcomes):.2f}" for cost in costs]
    unanswered_count = sum(row["answer"] is None and bool(row["answers"]) for row in outcomes)
    print(
        f"{name}: {', '.join(accuracies)}; unanswered {unanswered_count}; a question: {', '.join(means)}",
        flush=True,
    )


async def measure_methods(args):
    settings = load_settings(data_dir=args.work, embedded_model=args.model, deadline_ms=args.deadline_ms)
    models = Models(settings)
    if not args.timed:
        models = Models(settings, scorer=CachedModel(models.embedded, args.model, args.work / "calls"))
    question_rows = read_rows(args.data / ("train.jsonl" if args.train else "test.jsonl"))
    random.Random(0).shuffle(question_rows)
    base_overrides = {} if args.solved else {"solved": 0}
    runs = {
        (collection, method): []
        for collection in args.loaded or [args.data.name]
        for method in args.methods.split(",")
    }
    async with Runtime(settings, models=models) as runtime:
        if not args.loaded:
            prepare_collection(runtime, args.data, args.data.name)
        if args.timed:
            await runtime.warm_up(load_image_tower=False)
            for collection, method in runs:
                await evaluate_question(
                    runtime,
                    collection,
                    METHODS[method] | base_overrides,
                    read_rows(args.data / "train.jsonl")[0],
                )
        for index, row in enumerate(question_rows[: args.limit]):
            for collection, method in list(runs)[:: -1 if index % 2 else 1]:
                outcome = await evaluate_question(runtime, collection, METHODS[method] | base_overrides, row)
                runs[collection, method].append(row | outcome)
    for (collection, method), outcomes in runs.items():
        name = "-".join(
            [collection, method, *(flag for flag in ("solved", "train", "timed") if getattr(args, flag))]
        )
        (args.work / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in outcomes))
        print_report(name, outcomes, args.timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--methods", default="gain,classic,constant", help=", ".join(METHODS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--deadline-ms", type=int, default=600_000)
    parser.add_argument("--loaded", nargs="+", metavar="COLLECTION")
    for flag in ("--solved", "--train", "--timed"):
        parser.add_argument(flag, action="store_true")
    asyncio.run(measure_methods(parser.parse_args()))


if __name__ == "__main__":
    main()
