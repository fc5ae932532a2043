"""Colour swatch examples and a runtime over them, for the pipeline and evaluation tests."""

import random

import pytest

from tests.support.fakes import ColourEncoder, ScriptedModel, make_example
from treeshot.evaluation.comparison import Comparison
from treeshot.evaluation.outcome import Journal
from treeshot.kb_builder.embedding import embed_collection
from treeshot.models.roles import Models
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings
from treeshot.store import examples

CHOICES = ("warm", "fresh")


def make_swatch(number, answer=None):
    """Reds are warm and greens are fresh."""
    rng = random.Random(number)
    high_channel = rng.randint(200, 255)
    low_channel = rng.randint(0, 50)
    blue = rng.randint(0, 50)
    colour = (low_channel, high_channel, blue) if number % 2 else (high_channel, low_channel, blue)
    return make_example(f"s{number}", colour, answer or CHOICES[number % 2], "How does it feel?", CHOICES)


def copy_last_shot(prompt, _sampling):
    return next((turn.text for turn in reversed(prompt) if turn.role == "assistant"), "warm")


@pytest.fixture
async def start_runtime(database_url):
    runtimes = []

    def create_runtime(rows, reply=copy_last_shot, **changes):
        settings = Settings(database=database_url, **changes)
        model = ScriptedModel(reply)
        runtime = Runtime(
            settings, encoder=ColourEncoder(), models=Models(settings, scorer=model, target=model)
        )
        runtimes.append(runtime)
        examples.upsert_examples(runtime.database, "default", rows)
        embed_collection(runtime.database, runtime.encoder, "default", settings.retrieval)
        return runtime, model

    yield create_runtime
    for runtime in runtimes:
        await runtime.__aexit__()


LEARNABLE_EXAMPLES = [make_swatch(index) for index in range(40)]
NOISY_EXAMPLES = [make_swatch(index, random.Random(-index).choice(CHOICES)) for index in range(60)]
QUERY_EXAMPLES = [make_swatch(index) for index in range(100, 110)]
PARSED_QUESTION = build_question(QUERY_EXAMPLES[1].problem)


async def run_comparison(runtime, query_set, path, names):
    comparison = Comparison(runtime, query_set, Journal(path / "journal.jsonl"))
    return {name: await comparison.run(comparison.resolve_method(name), lambda *_: None) for name in names}
