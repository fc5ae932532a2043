"""Compare import throughput with that of the encoder alone, and import memory with the file size.

    python benchmarks/importing.py DATA/grocery/train.jsonl --size 192

Throughput: the configured encoder on decoded examples, against all of `kb import` (read, decode, store,
embed, index, calibrate) in a new embedded Postgres. The two alternate, each with a loaded model and an empty
cache. Memory: the peak of `kb import --no-embed` on generated files of two sizes.
"""

import argparse
import base64
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import PIL.Image

from treeshot.encoder import TransformerEncoder
from treeshot.kb_builder import embedding, readers
from treeshot.kb_builder.examples import importing
from treeshot.settings import Settings, load_settings
from treeshot.store import collections, examples
from treeshot.store.database import Database

ROUND_COUNT = 2
# A child's peak RSS includes its parent's before exec, so a small launcher starts and measures the import.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def measure_throughput(path, size, database: Database, settings: Settings):
    encoder = TransformerEncoder(settings.encoder, settings.device)
    problems = [example.problem for example in islice(readers.read_examples(path), size)]
    encoder.encode(problems[:2])

    def encode_only(_):
        for start in range(0, len(problems), embedding.EXAMPLE_BATCH_SIZE):
            encoder.encode(problems[start : start + embedding.EXAMPLE_BATCH_SIZE])

    def import_and_embed(collection):
        source = readers.open_source(path, readers.ReadOptions())
        truncated_source = replace(source, rows=lambda: islice(source.read_rows(), size))
        importing.import_source(truncated_source, partial(examples.upsert_examples, database, collection))
        assert embedding.embed_collection(
            database, encoder, collection, settings.retrieval
        ).example_count == len(problems)

    seconds = {encode_only: 0.0, import_and_embed: 0.0}
    for round_index in range(ROUND_COUNT):
        for step in (encode_only, import_and_embed) if round_index % 2 else (import_and_embed, encode_only):
            encoder.clear_cache()
            start = time.perf_counter()
            step("timed")
            seconds[step] += time.perf_counter() - start
        collections.delete_collection(database, "timed")
    return [ROUND_COUNT * len(problems) / seconds[step] for step in (encode_only, import_and_embed)]


def measure_peak_memory(row_count, directory, settings: Settings):
    path = directory / f"{row_count}.jsonl"
    rng = np.random.default_rng(row_count)
    with path.open("w") as file:
        for number in range(row_count):
            image_buffer = io.BytesIO()
            PIL.Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(
                image_buffer, "JPEG", quality=95
            )
            url = f"data:image/jpeg;base64,{base64.b64encode(image_buffer.getvalue()).decode()}"
            print(
                json.dumps({"image": url, "question": f"What is in picture {number}?", "answer": "noise"}),
                file=file,
            )
    command = [
        sys.executable,
        "-m",
        "treeshot",
        "kb",
        "import",
        path,
        "--no-embed",
        "--collection",
        path.stem,
    ]
    peak = subprocess.check_output(
        [sys.executable, "-c", LAUNCHER, *command, "--data-dir", settings.data_dir]
    )
    return path.stat().st_size / 2**20, int(peak) / (2**20 if sys.platform == "darwin" else 2**10)


def main(arguments):
    os.environ.pop("TREESHOT_DATABASE", None)
    with tempfile.TemporaryDirectory() as temporary_directory:
        settings = load_settings(data_dir=Path(temporary_directory, "data")).model_copy(
            update={"database": None}
        )
        with Database(settings) as database:
            examples.count_examples(database, "timed")  # starts the server
            if arguments.size:
                encoder_rate, import_rate = measure_throughput(
                    arguments.file, arguments.size, database, settings
                )
                print(
                    f"| {arguments.size} examples | examples a second | share of the encoder's |\n|---|---|---|"
                )
                print(f"| bare encoder | {encoder_rate:.2f} | 100% |")
                print(
                    f"| kb import | {import_rate:.2f} | {import_rate / encoder_rate:.0%} (target: 80% or more) |\n"
                )
            print("| rows | file MB | peak memory MB |\n|---|---|---|")
            for rows in (arguments.rows // 10, arguments.rows):
                file_mb, peak_mb = measure_peak_memory(rows, Path(temporary_directory), settings)
                print(f"| {rows:,} | {file_mb:.0f} | {peak_mb:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--size", type=int, default=128, help="examples to time; 0 skips the encoder")
    parser.add_argument("--rows", type=int, default=20_000, help="rows in the larger file of the memory test")
    main(parser.parse_args())
