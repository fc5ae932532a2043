"""Measure field accuracy under a JSON Schema, with requests through the proxy to the embedded model.

    python benchmarks/structured.py DATA plantdoc receipts --work DIR [--train] [--limit N]

DIR caches the collections, embeddings, image features and replies, so a run resumes. After a change to the
prompts, delete DIR/*.jsonl. `--train` holds out every fifth row of the train file instead of reading the test
file: use it for all tuning. `--limit 0` only imports and embeds. Strings are compared without case,
punctuation and whitespace. A reply that is not valid has no correct field. "Wrongly copied" counts the wrong
values that one of the 20 nearest examples has, so it includes coincidences: compare it with `zero-shot`.
"""

import argparse
import asyncio
import json
import socket
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import jsonschema
import uvicorn
from disk_cache import CachedEncoder

from treeshot.encoder import TransformerEncoder
from treeshot.images import normalise
from treeshot.kb_builder.embedding import calibrate_collection, embed_collection
from treeshot.proxy.app import create_app
from treeshot.runtime import Runtime
from treeshot.settings import load_settings
from treeshot.store import examples
from treeshot.text.json_answers import format_json_answer, parse_json_answer
from treeshot.types import Example, Problem

FILE_PATTERNS = {"plantdoc": "{}-json.jsonl", "receipts": "{}.jsonl"}
DEFAULT_METHODS = {"plantdoc": ["mcts"], "receipts": ["zero-shot", "mcts"]}
METHOD_HEADERS = {
    "zero-shot": {"X-Treeshot-Shots": "0"},
    "top-k": {"X-Treeshot-Rerank": "off"},
    "mcts": {"X-Treeshot-Rerank": "mcts"},
}
RECEIPT_MAX_LENGTHS = {"company": 60, "date": 20, "address": 150, "total": 12}
"""Without a limit, a small model sometimes repeats a phrase until `max_tokens`."""
HOLD_OUT_INTERVAL = 5


def read_rows(data_directory, dataset, split):
    path = data_directory / dataset / FILE_PATTERNS[dataset].format(split)
    return [json.loads(line) for line in path.read_text().splitlines()]


def build_problem(directory, row):
    return Problem(row["question"], (normalise((directory / row["image"]).read_bytes()),))


def build_schema(dataset, train_rows):
    if dataset == "receipts":
        properties = {
            name: {"type": "string", "maxLength": length} for name, length in RECEIPT_MAX_LENGTHS.items()
        }
    else:
        properties = {
            name: {"type": "string", "enum": sorted({row["answer"][name] for row in train_rows})}
            for name in ("crop", "condition")
        } | {"healthy": {"type": "boolean"}}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def normalise_value(value):
    """Keep a decimal point, which distinguishes totals."""
    text = str(value).casefold()
    return "".join(
        character
        for index, character in enumerate(text)
        if character.isalnum()
        or (character == "." and text[:index][-1:].isdigit() and text[index + 1 :][:1].isdigit())
    )


def compute_vote(runtime, collection, problem):
    """Return each field's winner in the vote of the whole shortlist, and the 20 nearest examples' answers."""
    retrieval = runtime.settings.retrieval
    [embedding] = runtime.encoder.encode([problem])
    hits = runtime.index.find_nearest(
        collection, embedding, retrieval.model_copy(update={"candidates": retrieval.shortlist})
    )
    shares = {}
    for answer, support in {hit.example.answer: hit.similarity.support for hit in hits}.items():
        for name, value in json.loads(answer).items():
            shares.setdefault(name, Counter())[value] += support
    winners = {name: counter.most_common(1)[0][0] for name, counter in shares.items()}
    return winners, [json.loads(hit.example.answer) for hit in hits[: retrieval.candidates]]


@asynccontextmanager
async def serve_proxy(runtime):
    """Yield a client of a proxy on a loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(runtime), log_level="warning"))
        server_task = asyncio.create_task(server.serve([listener]))
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            async with httpx.AsyncClient(base_url=base_url, timeout=None, trust_env=False) as client:
                while (await client.get("/ready")).status_code != 200:  # noqa: ASYNC110
                    await asyncio.sleep(1)
                yield client
        finally:
            server.should_exit = True
            await server_task


async def request_completion(client, problem, schema, headers):
    content = [
        {"type": "image_url", "image_url": {"url": problem.images[0].to_data_url()}},
        {"type": "text", "text": problem.question},
    ]
    body = {
        "model": "embedded",
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 300,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
    }
    response = await client.post("/v1/chat/completions", json=body, headers=headers)
    completion = response.raise_for_status().json()
    return {
        "reply": completion["choices"][0]["message"]["content"],
        "prompt_tokens": completion["usage"]["prompt_tokens"],
        "is_augmented": bool(response.headers.get("X-Treeshot-Examples")),
        "fallback": response.headers.get("X-Treeshot-Fallback", ""),
    }


async def collect_replies(client, problems, schema, headers, journal_path, concurrency):
    """Return the record of each problem by id, requesting only those that `journal_path` lacks."""
    journal_path.touch()
    records = {record["id"]: record for record in map(json.loads, journal_path.read_text().splitlines())}
    semaphore = asyncio.Semaphore(concurrency)

    async def record_reply(row_id):
        async with semaphore:
            records[row_id] = {"id": row_id} | await request_completion(
                client, problems[row_id], schema, headers
            )
        with journal_path.open("a") as journal:
            journal.write(json.dumps(records[row_id]) + "\n")

    await asyncio.gather(*(record_reply(row_id) for row_id in problems if row_id not in records))
    return records


def summarise_method(rows, records, neighbour_answers, schema):
    """Return counts over `rows`. A wrong value counts as copied if one of the nearest examples has it."""
    summary = Counter(rows=len(rows))
    validator = jsonschema.Draft202012Validator(schema)
    for row in rows:
        record = records[row["id"]]
        reply = parse_json_answer(record["reply"])
        is_valid = validator.is_valid(reply)
        summary.update(
            valid=int(is_valid), augmented=int(record["is_augmented"]), prompt_tokens=record["prompt_tokens"]
        )
        for name, expected_value in row["answer"].items():
            value = normalise_value(reply[name]) if is_valid else None
            is_correct = value == normalise_value(expected_value)
            neighbour_values = {normalise_value(answer[name]) for answer in neighbour_answers[row["id"]]}
            summary[name] += is_correct
            summary[f"{name} copied"] += not is_correct and value in neighbour_values
    return summary


def format_table(summaries, field_names):
    header = ["rows", "method", "count", "augmented", "valid", "prompt tokens"]
    lines = [header + [f"{name} % (wrongly copied)" for name in field_names]]
    lines.append(["---"] * len(lines[0]))
    for (group, method), summary in summaries.items():
        count = summary["rows"]
        cells = [
            group,
            method,
            count,
            summary["augmented"],
            summary["valid"],
            summary["prompt_tokens"] // count,
        ]
        lines.append(
            cells
            + [f"{100 * summary[name] / count:.1f} ({summary[f'{name} copied']})" for name in field_names]
        )
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def prepare_collection(runtime, collection, directory, train_rows):
    retrieval = runtime.settings.retrieval
    if not examples.count_examples(runtime.database, collection):
        train_examples = [
            Example(row["id"], build_problem(directory, row), (format_json_answer(row["answer"]),))
            for row in train_rows
        ]
        examples.upsert_examples(runtime.database, collection, train_examples)
    embed_collection(runtime.database, runtime.encoder, collection, retrieval, recalibrate=False)
    calibrate_collection(runtime.database, runtime.encoder.name, collection, retrieval)


async def measure_dataset(args, dataset):
    collection = dataset + "-train" * args.train
    train_rows = read_rows(args.data, dataset, "train")
    schema = build_schema(dataset, train_rows)
    if args.train:
        rows = train_rows[::HOLD_OUT_INTERVAL]
        del train_rows[::HOLD_OUT_INTERVAL]
    else:
        rows = read_rows(args.data, dataset, "test")
    rows = rows[: args.limit]
    settings = load_settings(
        data_dir=args.work / f"kb-{dataset}",
        collection=collection,
        embedded_model=args.model,
        feature_cache=args.work / "features",
        batch_tokens=32_768,
        scorer_searches=args.concurrency,
        scorer_probe_ms=600_000,
        deadline_ms=3_600_000,
        retrieval_timeout_ms=600_000,
    )
    encoder = CachedEncoder(TransformerEncoder(settings.encoder), args.work / "embeddings")
    encoder.directory.mkdir(parents=True, exist_ok=True)
    async with Runtime(settings, encoder=encoder) as runtime:
        prepare_collection(runtime, collection, args.data / dataset, train_rows)
        if not rows:
            return
        problems = {row["id"]: build_problem(args.data / dataset, row) for row in rows}
        records = {"vote": {}}
        neighbour_answers = {}
        for row_id, problem in problems.items():
            winners, neighbour_answers[row_id] = compute_vote(runtime, collection, problem)
            records["vote"][row_id] = {
                "reply": json.dumps(winners),
                "is_augmented": False,
                "prompt_tokens": 0,
            }
        async with serve_proxy(runtime) as client:
            for method in args.methods or DEFAULT_METHODS[dataset]:
                journal_path = args.work / f"{collection}-{method}.jsonl"
                records[method] = await collect_replies(
                    client, problems, schema, METHOD_HEADERS[method], journal_path, args.concurrency
                )
    groups = {"all": rows}
    if dataset == "receipts":
        vendors = {normalise_value(row["answer"]["company"]) for row in train_rows}
        groups["known vendor"] = [row for row in rows if normalise_value(row["answer"]["company"]) in vendors]
        groups["unknown vendor"] = [row for row in rows if row not in groups["known vendor"]]
    summaries = {
        (group, method): summarise_method(group_rows, method_records, neighbour_answers, schema)
        for group, group_rows in groups.items()
        for method, method_records in records.items()
        if group_rows
    }
    print(f"\n{collection}\n\n{format_table(summaries, list(schema['properties']))}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="directory that contains the data sets")
    parser.add_argument("sets", nargs="+", choices=list(FILE_PATTERNS))
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=list(METHOD_HEADERS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--limit", type=int, help="number of queries per data set; default: all")
    parser.add_argument("--concurrency", type=int, default=12, help="queries that share the model's batches")
    parser.add_argument("--train", action="store_true")
    args = parser.parse_args()
    for dataset in args.sets:
        asyncio.run(measure_dataset(args, dataset))


if __name__ == "__main__":
    main()
