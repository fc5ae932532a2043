"""Backfilling rationales with scripted models and a real database."""

import asyncio
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.fakes import ScriptedModel, make_example
from tests.support.rationales import INFORMATIVE, IRRELEVANT, is_generation_prompt, make_scorer
from treeshot.errors import TreeshotError
from treeshot.kb_builder.rationales.backfill import backfill_rationales
from treeshot.models.contract import ModelError, ModelUnavailable
from treeshot.settings.reasoning import ReasoningSettings
from treeshot.store import examples

SETTINGS = ReasoningSettings()


@pytest.fixture
def pet_database(database):
    rows = [
        make_example(f"{index:02}", answer="dog", question=f"Pet {index}?", choices=["cat", "dog"])
        for index in range(12)
    ]
    examples.upsert_examples(database, "default", [*rows, make_example("human", reasoning="By a person.")])
    return database


async def test_backfill_with_limit_stores_results_and_resumes(pet_database, sql):
    progress_reports = []
    first_result = await backfill_rationales(
        pet_database,
        make_scorer(INFORMATIVE),
        "default",
        SETTINGS,
        lambda *report: progress_reports.append(report),
        limit=5,
    )
    assert (first_result.verified, first_result.remaining, progress_reports[-1]) == (5, 7, (5, 5))
    second_result = await backfill_rationales(pet_database, make_scorer(IRRELEVANT), "default", SETTINGS)
    assert (second_result.verified, second_result.unverified, second_result.remaining) == (0, 7, 0)
    stored_counts = Counter(sql("SELECT reasoning, reasoning_model, reasoning_score FROM treeshot.examples"))
    assert stored_counts == {
        (INFORMATIVE, "scripted", 1.0): 5,
        ("", "scripted", None): 7,
        ("By a person.", None, None): 1,
    }
    assert (
        await backfill_rationales(pet_database, make_scorer(INFORMATIVE), "default", SETTINGS)
    ).verified == 0
    assert (
        await backfill_rationales(pet_database, make_scorer(INFORMATIVE), "default", SETTINGS, retry=True)
    ).verified == 7


async def test_backfill_concurrent_workers_process_each_example_once(pet_database):
    scorers = [make_scorer(INFORMATIVE) for _ in range(3)]
    settings = ReasoningSettings(concurrency=2)
    await asyncio.gather(
        *(backfill_rationales(pet_database, scorer, "default", settings) for scorer in scorers)
    )
    generation_prompts = [
        prompt for scorer in scorers for prompt, _ in scorer.calls if is_generation_prompt(prompt)
    ]
    assert len(generation_prompts) == len(set(generation_prompts)) == 12


def make_failing_scorer(error, should_fail):
    default_reply = make_scorer(INFORMATIVE).reply

    def generate_reply(prompt, sampling):
        if should_fail(prompt[0].text):
            raise error
        return default_reply(prompt, sampling)

    return ScriptedModel(generate_reply)


async def test_backfill_unavailable_scorer_raises_and_marks_nothing(pet_database, sql):
    with pytest.raises(TreeshotError, match="is down"):
        await backfill_rationales(
            pet_database,
            make_failing_scorer(ModelUnavailable("is down"), lambda text: True),
            "default",
            SETTINGS,
        )
    assert sql("SELECT count(reasoning_model) FROM treeshot.examples") == [(0,)]
    assert (
        await backfill_rationales(pet_database, make_scorer(INFORMATIVE), "default", SETTINGS)
    ).verified == 12


async def test_backfill_rejected_example_is_reported_and_stays_pending(pet_database):
    result = await backfill_rationales(
        pet_database,
        make_failing_scorer(ModelError("too long"), lambda text: "Pet 3?" in text),
        "default",
        SETTINGS,
    )
    assert (result.verified, result.refused, result.remaining) == (11, {"03": "too long"}, 1)


BLOCKING_WORKER_SCRIPT = """
import asyncio, sys, time
from tests.support.fakes import ScriptedModel
from treeshot.kb_builder.rationales.backfill import backfill_rationales
from treeshot.settings import Settings
from treeshot.store.database import Database

def generate_reply(prompt, _):
    if "Pet 4?" in prompt[0].text:
        print("holding", flush=True)
        time.sleep(600)
    return "It has floppy ears and a long muzzle." if "Explain" in prompt[0].text else "dog"

settings = Settings(database=sys.argv[1], reasoning={"concurrency": 1})
asyncio.run(backfill_rationales(Database(settings), ScriptedModel(generate_reply), "default", settings.reasoning))
"""


def test_backfill_killed_worker_releases_only_its_claimed_example(
    pet_database, database_url, sql, pytestconfig
):
    command = [sys.executable, "-c", BLOCKING_WORKER_SCRIPT, database_url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as worker:
        try:
            assert worker.stdout.readline() == b"holding\n"
            concurrent_result = asyncio.run(
                backfill_rationales(pet_database, make_scorer(INFORMATIVE), "default", SETTINGS)
            )
        finally:
            worker.kill()
    assert (concurrent_result.verified, concurrent_result.remaining) == (7, 1)
    sql(
        "SELECT FROM treeshot.reasoning_queue FOR UPDATE"
    )  # returns once the server has released the worker's locks
    final_result = asyncio.run(
        backfill_rationales(pet_database, make_scorer(INFORMATIVE), "default", SETTINGS)
    )
    assert (final_result.verified, final_result.remaining) == (1, 0)


def test_backfill_command_with_limit_reports_counts(kb, pet_database, monkeypatch):
    from treeshot.models.roles import Models

    monkeypatch.setattr(
        "treeshot.runtime.Models", lambda settings: Models(settings, scorer=make_scorer(INFORMATIVE))
    )
    assert kb("reason", "--limit", 2).json == {"verified": 2, "unverified": 0, "refused": {}, "remaining": 10}
    assert "no collection named 'typo'" in kb("reason", "--collection", "typo").err
