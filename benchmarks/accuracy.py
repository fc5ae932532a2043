"""Measure the accuracy and scorer cost of each method, with the comparison that `treeshot eval` runs.

    python benchmarks/accuracy.py DATA beans grocery --work DIR [--train] [--timed]

Model calls and image features are cached under DIR, so a run resumes and methods share work; timings are then
meaningless and are omitted. `--timed` stores only the journal. `--train` holds out rows of the train file
instead of reading the test file: use it for all tuning. A method such as `mcts:waves=1:sure=2` runs with
those settings overridden.
"""

import argparse
import asyncio
from pathlib import Path

from disk_cache import CachedEncoder, CachedModel

from treeshot.cli.progress import show_progress
from treeshot.encoder import TransformerEncoder
from treeshot.evaluation import queries, results
from treeshot.evaluation.comparison import Comparison
from treeshot.evaluation.outcome import Journal
from treeshot.kb_builder.embedding import embed_collection
from treeshot.kb_builder.readers import ReadOptions, open_source, read_examples
from treeshot.models.roles import Models
from treeshot.runtime import Runtime
from treeshot.settings import Settings, load_settings
from treeshot.store import examples


async def measure_dataset(args, dataset):
    settings = load_settings(
        data_dir=args.work / "kb",
        collection=dataset,
        embedded_model=args.model,
        feature_cache=None if args.timed else args.work / "features",
        reply_tokens=256,
        batch_tokens=32_768,
        scorer_searches=args.at_once,
        scorer_concurrency=32,
        prefix_cache_mb=1280,
        deadline_ms=3_600_000,
        retrieval_timeout_ms=600_000,
        rcts={"deadline_ms": 3_600_000},
    )
    models = Models(settings)
    encoder = TransformerEncoder(settings.encoder)
    if not args.timed:
        cached_model = CachedModel(models.embedded, args.model, args.work / "calls")
        models = Models(settings, scorer=cached_model, target=cached_model)
        encoder = CachedEncoder(encoder, args.work / "calls")
    async with Runtime(settings, models=models, encoder=encoder) as runtime:
        if not examples.count_examples(runtime.database, dataset):
            examples.upsert_examples(
                runtime.database, dataset, list(read_examples(args.data / dataset / "train.jsonl"))
            )
        embed_collection(runtime.database, runtime.encoder, dataset, settings.retrieval)
        if args.train:
            query_set = queries.hold_out_queries(runtime.database, dataset, args.limit, settings.seed)
        else:
            query_set = queries.read_queries(
                open_source(args.data / dataset / "test.jsonl", ReadOptions()), args.limit
            )
        output_directory = args.work / (dataset + "-train" * args.train + "-timed" * args.timed)
        if not args.timed:  # Replaying cached calls is fast and reflects the current code.
            (output_directory / "journal.jsonl").unlink(missing_ok=True)
        journal = Journal(output_directory / "journal.jsonl")
        outcomes = {}
        for method_spec in args.methods.split(","):
            runtime.settings = apply_overrides(settings, method_spec)
            comparison = Comparison(runtime, query_set, journal)
            method = comparison.resolve_method(method_spec.partition(":")[0])
            with show_progress(f"{dataset} {method_spec}") as advance:
                limit = args.rcts_limit if method.name == "rcts" else None
                # `mcts` updates its state after each query, so the query order must be deterministic.
                concurrency = 1 if args.timed or method.name == "mcts" else args.at_once
                outcomes[method_spec] = await comparison.run(method, advance, limit, concurrency)
    summary = results.summarise_outcomes(outcomes)
    if not args.timed:
        for row in summary["methods"].values():
            row.update(seconds_per_query=None, rerank_seconds=None)
    results.write_results(summary, output_directory)
    print(f"\n{dataset}\n\n{results.format_table(summary)}", flush=True)


def apply_overrides(settings: Settings, method_spec):
    method, *overrides = method_spec.split(":")
    if not overrides:
        return settings
    section = getattr(settings, method)
    values = section.model_dump() | dict(override.split("=") for override in overrides)
    return settings.model_copy(update={method: section.model_validate(values)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="directory with SET/train.jsonl and SET/test.jsonl")
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--methods", default="zero-shot,vote,top-k,mcts,rcts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--limit", type=int, default=128)
    parser.add_argument("--rcts-limit", type=int, default=40)
    parser.add_argument("--at-once", type=int, default=8, help="queries that share the model's batches")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--timed", action="store_true")
    args = parser.parse_args()
    for dataset in args.sets:
        asyncio.run(measure_dataset(args, dataset))


if __name__ == "__main__":
    main()
