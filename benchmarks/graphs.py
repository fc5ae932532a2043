"""Time the graph operations of a question on a small graph, and on that graph padded to a million triples.

    python benchmarks/graphs.py KB.tsv QUESTIONS.jsonl [--size N] [--limit N]

The collections `small` and `million` are loaded on the first run and stored in TREESHOT_DATA_DIR. No model is
used.
"""

import argparse
import asyncio
import json
import pathlib
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

import psutil

from treeshot.graphs.graph import Graph, GraphRegistry
from treeshot.graphs.types import GraphPath
from treeshot.kb_builder.triples.loading import load_file
from treeshot.plugins.services import Services
from treeshot.settings import Settings
from treeshot.store import triples
from treeshot.store.database import Database

BEAM_WIDTH = 3
HOP_COUNT = 3


def pad_triples(base_triples, size, seed=0):
    """Return the triples of `base_triples`, padded to `size` with synthetic entities that have the same relations.

    An object that several triples share, such as a gender, is sampled at its frequency, so it becomes a hub.
    Other objects are synthetic, with a skewed distribution. Answers along forward edges do not change.
    """
    rng = random.Random(seed)
    object_counts = Counter(triple[1:] for triple in base_triples)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = ["".join(rng.choices(syllables, k=3)) for _ in range(size // 20)]
    words += [word for subject, _, _ in base_triples for word in subject.split("_")]
    existing_names = {name for subject, _, value in base_triples for name in (subject, value)}
    names = ("_".join(rng.choices(words, k=rng.randint(2, 3))) for _ in range(size // 5))
    names = [name for name in names if name not in existing_names]
    padded_triples = dict.fromkeys(base_triples)
    while len(padded_triples) < size:
        _, relation, value = rng.choice(base_triples)
        if object_counts[relation, value] < 5:
            value = names[int(len(names) * rng.random() ** 3)]
        padded_triples[rng.choice(names), relation, value] = None
    return list(padded_triples)


def fill_collection(database: Database, name, rows):
    if triples.get_triple_count(database, name) < len(set(rows)):
        with tempfile.NamedTemporaryFile("w", suffix=".tsv", encoding="utf-8") as file:
            file.writelines("\t".join(row) + "\n" for row in rows)
            file.flush()
            start = time.perf_counter()
            load_file(database, name, pathlib.Path(file.name))
        print(f"{name}: loaded {len(rows):,} triples in {time.perf_counter() - start:.1f} s")


async def simulate_search(graph: Graph, question, rng, time_stage):
    """Simulate a search: link entities, extend `BEAM_WIDTH` paths per hop, then run one path and fetch its facts."""
    with time_stage("link"):
        mentions = await graph.link_entities(question)
    paths = [GraphPath(mention.node) for mention in mentions[:1]]
    for _ in range(HOP_COUNT):
        with time_stage("steps"):
            extended_paths = [
                path
                for extensions in await asyncio.gather(*map(graph.extend_path, paths))
                for path in extensions
            ]
        paths = rng.sample(extended_paths, min(BEAM_WIDTH, len(extended_paths)))
    with time_stage("query"):
        for path in paths[:1]:
            await graph.list_path_facts(await graph.complete_path(path))


async def time_questions(graph: Graph, questions):
    seconds = defaultdict(lambda: [0.0] * len(questions))
    for question_index, question in enumerate(questions):

        @contextmanager
        def time_stage(stage, question_index=question_index):
            start = time.perf_counter()
            yield
            for name in (stage, "all"):
                seconds[name][question_index] += time.perf_counter() - start

        await simulate_search(graph, question, random.Random(question_index), time_stage)
    return ", ".join(
        f"{stage} {1000 * statistics.mean(durations):.1f} ms (slowest {1000 * max(durations):.0f})"
        for stage, durations in sorted(seconds.items())
    )


async def main(arguments):
    settings = Settings()
    base_triples = [tuple(line.split("\t")) for line in arguments.kb.read_text().splitlines()]
    rows = arguments.questions.read_text().splitlines()[: arguments.limit]
    questions = [json.loads(row)["question"] for row in rows]
    with Database(settings) as database:
        fill_collection(database, "small", base_triples)
        if triples.get_triple_count(database, "million") < arguments.size:
            fill_collection(database, "million", pad_triples(base_triples, arguments.size))
        for name in ("small", "million"):
            services = Services(settings, database, encoder=None)
            graph = services.shared(GraphRegistry).get_graph(name)
            start = time.perf_counter()
            print(f"{name}, first question:", await time_questions(graph, questions[:1]))
            await graph.load_graph()
            [engine] = [
                child for child in psutil.Process().children() if "engine_process.py" in child.cmdline()[-1]
            ]
            print(
                f"{name}, engine: derived in {time.perf_counter() - start:.1f} s "
                f"({sum(engine.cpu_times()[:2]):.1f} s of its CPU), {engine.memory_info().rss >> 20} MB"
            )
            print(f"{name}, {len(questions)} questions:", await time_questions(graph, questions))
            await services.aclose()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kb", type=pathlib.Path)
    parser.add_argument("questions", type=pathlib.Path)
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--limit", type=int, default=100)
    asyncio.run(main(parser.parse_args()))
