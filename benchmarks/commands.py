"""Time each command, in a separate process, on a generated input and on one ten times as large.

    python -m benchmarks.commands [--size 300]

The target and scorer are a mock server with no latency, and the encoder is a stub, so the timings cover only
treeshot and exclude model loading. The embedded Postgres stays running, as it does alongside a proxy.
"""

import argparse
import asyncio
import json
import os
import random
import re
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks import documents, graphs
from treeshot.settings.storage import StorageSettings
from treeshot.store import collections
from treeshot.store.database import Database

ANSWERS = ("alder", "birch", "hazel", "rowan")
CLI_MODULE = "treeshot"
STUB_ENCODER_MODULE = "benchmarks.stub_encoder"


def list_commands(size):
    """Return `(module, command_line, description, expected_json_fields)` for each command."""
    passages = size // 2
    triples = size * 20
    queries = size // 20
    return [
        (CLI_MODULE, "--help", "", {}),
        (CLI_MODULE, "migrate --data-dir new", "creates the embedded Postgres", {}),
        (CLI_MODULE, "migrate --data-dir new", "starts and stops it", {"applied": []}),
        (CLI_MODULE, "migrate", "finds it running", {"applied": []}),
        (CLI_MODULE, "kb import train.jsonl --no-embed", f"{size:,} examples", {"added": size}),
        (STUB_ENCODER_MODULE, "kb embed", "the same", {"embedded": size}),
        (STUB_ENCODER_MODULE, "kb import train.jsonl", "the same, unchanged", {"unchanged": size}),
        (CLI_MODULE, "kb stats", "the same", {"examples": size}),
        (CLI_MODULE, "kb export exported", "the same", {"examples": size}),
        (STUB_ENCODER_MODULE, "doctor", "the same", {"ok": True}),
        (STUB_ENCODER_MODULE, "eval test.jsonl", f"{queries:,} queries, 4 methods", {"unreadable_rows": 0}),
        (STUB_ENCODER_MODULE, f"tune --limit {queries} --dry-run", "as many, held out", {"stored": False}),
        (CLI_MODULE, f"kb reason --limit {size // 5}", f"{size // 5:,} examples", {"verified": size // 5}),
        (
            STUB_ENCODER_MODULE,
            "kb add-documents manuals --no-graph",
            f"{passages:,} passages",
            {"embedded": passages},
        ),
        (STUB_ENCODER_MODULE, "kb add-documents", "extracts their graph", {"extracted": passages}),
        (
            STUB_ENCODER_MODULE,
            "kb add-documents manuals",
            "the same, unchanged",
            {"unchanged": passages // 10},
        ),
        (CLI_MODULE, "kb add-triples graph.tsv", f"{triples:,} triples", {"added": triples}),
        (CLI_MODULE, "kb remove-triples half.tsv", "half of them", {"removed": triples // 2}),
        (CLI_MODULE, "kb delete --all --yes", "all remaining data", {"deleted": size}),
    ]


def generate_inputs(directory, size):
    rng = np.random.default_rng(size)
    class_patterns = rng.normal(
        128, 20, (len(ANSWERS), 4, 4, 3)
    )  # Low contrast, so neighbours often disagree.
    for name, count in ("train", size), ("test", size // 20):
        with (directory / f"{name}.jsonl").open("w") as file:
            for n in range(count):
                cells = rng.normal(class_patterns[n % len(ANSWERS)], 50).clip(0, 255).astype(np.uint8)
                PIL.Image.fromarray(cells).resize((320, 320)).save(directory / f"{name}{n}.jpg")
                row = {"image": f"{name}{n}.jpg", "question": "Which tree is this?", "choices": ANSWERS}
                print(json.dumps(row | {"answer": ANSWERS[n % len(ANSWERS)]}), file=file)
    documents.generate_documents(directory / "manuals", size // 2, chinese=False, seed=size)
    rng = random.Random(size)
    people = [
        (f"person_{n}", f"relation_{n % 20}", f"thing_{rng.randrange(5 if n % 4 else 200)}")
        for n in range(200)
    ]
    rows = ["\t".join(triple) + "\n" for triple in graphs.pad_triples(people, size * 20, size)]
    (directory / "graph.tsv").write_text("".join(rows))
    (directory / "half.tsv").write_text("".join(rows[::2]))


def build_reply(messages):
    """Return a mock reply that lets triples be extracted, rationales verify and images be distinguished."""
    prompt_text = json.dumps(messages[-1]["content"])
    if match := re.search(r"Sentence: (\w+) (.+) (\w+)\.\"$", prompt_text):
        return " | ".join(match.groups())
    if match := re.search(r"correct answer is: (\w+)", prompt_text):
        return f"Its pale smooth bark peels like kind{ANSWERS.index(match[1])} does."
    if match := re.search(r"kind(\d) does.\\nGive only", prompt_text):
        return ANSWERS[int(match[1])]
    return (
        f"The answer is {ANSWERS[zlib.crc32(prompt_text.encode()) % len(ANSWERS)]}."
        if "tree" in prompt_text
        else prompt_text[-99:]
    )


async def complete_chat(request):
    body = await request.json()
    token = {"token": (text := build_reply(body["messages"])), "logprob": -0.1}
    choice = {
        "message": {"content": text},
        "logprobs": {"content": [token]} if body.get("logprobs") else None,
    }
    return web.json_response({"choices": [choice] * body.get("n", 1)})


async def time_command(module, command_line, expected, directory, environment):
    command = sys.executable, "-m", module, *command_line.split(), *(["--json"] if expected else [])
    start = time.perf_counter()
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=directory,
        env=environment,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    stdout, stderr = await process.communicate()
    seconds = time.perf_counter() - start
    if process.returncode or (expected and not expected.items() <= json.loads(stdout).items()):
        sys.exit(f"`{command_line}` did not return {expected}:\n{stdout.decode()[:3000]}{stderr.decode()}")
    return seconds


async def time_commands(size, url):
    with tempfile.TemporaryDirectory() as temporary_directory:
        generate_inputs(directory := Path(temporary_directory), size)
        settings = {"DATA_DIR": directory / "data", "TARGET": url, "SCORER": url, "TARGET_MODEL": "mock"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TREESHOT_")}
        environment |= {f"TREESHOT_{name}": str(value) for name, value in settings.items()}
        environment["PYTHONPATH"] = str(Path(__file__).parents[1])
        with Database(StorageSettings(data_dir=directory / "data")) as database:
            collections.list_names(database)  # starts the server
            return [
                await time_command(module, command_line, expected, directory, environment)
                for module, command_line, _, expected in list_commands(size)
            ]


async def main(size):
    mock = web.Application()
    mock.router.add_post("/v1/chat/completions", complete_chat)
    async with TestServer(mock) as server:
        small, large = [await time_commands(n, str(server.make_url("/v1"))) for n in (size, 10 * size)]
    print(" ".join(__doc__.split("\n\n")[-1].split()), end="\n\n")
    print("| command | smaller input | seconds | on ten times as much |\n|---|---|---|---|")
    for (_, command_line, description, _), small_seconds, large_seconds in zip(
        list_commands(size), small, large, strict=True
    ):
        label = re.sub(r" (--limit|--data-dir) [a-z0-9]+", "", command_line)
        print(f"| `{label}` | {description} | {small_seconds:.2f} | {large_seconds:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--size", type=int, default=300, help="examples in the smaller input; a multiple of 20"
    )
    asyncio.run(main(parser.parse_args().size))
