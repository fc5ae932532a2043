"""Measure the accuracy of `zero-shot`, `vector`, `graph` and `hmrag`, with the comparison of `treeshot eval`.

    python benchmarks/hmrag.py facts --work DIR [--tune]
    python benchmarks/hmrag.py scienceqa --data DATA --work DIR [--tune]

`--tune` uses different synthetic facts and templates, or ScienceQA's train file: use it for all tuning. Model
calls are cached under DIR, so a run resumes; timings are then meaningless and are omitted.
"""

import argparse
import asyncio
import json
from pathlib import Path

from disk_cache import CachedModel
from hmrag_facts import generate_dataset

from treeshot.cli.progress import show_progress
from treeshot.evaluation import queries, results
from treeshot.evaluation.comparison import Comparison
from treeshot.evaluation.outcome import Journal
from treeshot.kb_builder.documents import indexing, ingestion
from treeshot.kb_builder.readers import ReadOptions, open_source
from treeshot.models.roles import Models
from treeshot.runtime import Runtime
from treeshot.settings import load_settings

TUNING_SEED = 1
REPORTING_SEED = 2
BREVITY_INSTRUCTION = "Answer in as few words as possible."
"""Otherwise a correct answer inside a sentence would be graded incorrect, which penalises the baselines most."""


def load_dataset(args):
    """Return `(collection_name, documents_by_file_name, query_set, instruction)`. `instruction` follows each query."""
    if args.set == "facts":
        dataset = generate_dataset(TUNING_SEED if args.tune else REPORTING_SEED, reporting=not args.tune)
        query_set = queries.QuerySet(dataset.questions[: args.limit])
        return "facts" + "-tune" * args.tune, dataset.documents, query_set, BREVITY_INSTRUCTION
    rows = map(json.loads, (args.data / "train.jsonl").read_text(encoding="utf-8").splitlines())
    lectures = sorted({row["lecture"] for row in rows if row.get("lecture")})
    file = args.data / ("train.jsonl" if args.tune else "test.jsonl")
    query_set = queries.read_queries(open_source(file, ReadOptions()), args.limit)
    return "scienceqa", {f"lecture-{n:02}.txt": text for n, text in enumerate(lectures)}, query_set, ""


def create_runtime(args, name) -> Runtime:
    settings = load_settings(
        data_dir=args.work / "kb",
        collection=name,
        embedded_model=args.model,
        feature_cache=args.features or args.work / "features",
        reply_tokens=48,
        deadline_ms=3_600_000,
        retrieval_timeout_ms=600_000,
        scorer_searches=args.concurrency,
    )
    cached_model = CachedModel(Models(settings).embedded, args.model, args.work / "calls")
    return Runtime(settings, models=Models(settings, scorer=cached_model, target=cached_model))


async def ingest_documents(runtime: Runtime, documents, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in documents.items():
        (directory / name).write_text(text, encoding="utf-8")
    settings = runtime.settings
    database = runtime.database
    ingestion_result = ingestion.ingest_documents(
        database, settings.collection, [directory], settings.documents
    )
    indexing_result = await indexing.index_documents(
        database, runtime.encoder, runtime.models.scorer, settings, show_progress
    )
    if errors := ingestion_result.errors + indexing_result.faults:
        raise SystemExit("\n".join(map(str, errors)))


async def measure_accuracy(args):
    name, documents, query_set, instruction = load_dataset(args)
    output_directory = args.work / (args.set + "-tune" * args.tune)
    outcomes = {}
    async with create_runtime(args, name) as runtime:
        await ingest_documents(runtime, documents, args.work / "documents" / name)
        comparison = Comparison(runtime, query_set, Journal(output_directory / "journal.jsonl"), instruction)
        for method in map(comparison.resolve_method, args.methods.split(",")):
            with show_progress(f"{name} {method.name}") as advance:
                method_outcomes = await comparison.run(method, advance, concurrency=args.concurrency)
            outcomes[method.name] = [outcome.without_timings() for outcome in method_outcomes]
    summary = results.summarise_outcomes(outcomes)
    results.write_results(summary, output_directory)
    print(results.format_table(summary))


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("set", choices=["facts", "scienceqa"])
    parser.add_argument("--data", type=Path, help="directory with ScienceQA's train.jsonl and test.jsonl")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--features", type=Path, help="image feature cache directory, shared with other runs")
    parser.add_argument("--methods", default="zero-shot,vector,graph,hmrag")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--tune", action="store_true")
    return parser


if __name__ == "__main__":
    asyncio.run(measure_accuracy(build_parser().parse_args()))
