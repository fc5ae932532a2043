"""A third party's plugin gets the same capabilities as the built-in ones."""

import asyncio
from types import SimpleNamespace

from tests.support import harness
from tests.support.fakes import ColourEncoder, ScriptedModel, make_example
from tests.support.pipeline import run_pipeline
from tests.support.sources import FACT, MAP, install_sources, make_constant_source
from treeshot.models.roles import Models
from treeshot.pipeline import RequestOptions
from treeshot.plugins import registry
from treeshot.plugins.contract import Hooks
from treeshot.prompts.question_parser import build_question
from treeshot.runtime import Runtime
from treeshot.settings import Settings

QUESTION = build_question(make_example("query").problem)


def create_runtime(monkeypatch, database_url, hooks):
    """The reranker `custom` has these hooks, and reports the seconds that it has left."""

    @hooks
    async def rerank(query, hits, k):
        remaining_seconds = query.deadline - asyncio.get_running_loop().time()
        query.explain = lambda: remaining_seconds
        return hits[:k]

    monkeypatch.setitem(registry.get_entry_points("reranker"), "custom", SimpleNamespace(load=lambda: rerank))
    settings = Settings(database=database_url, rerank="custom", floor=False)
    model = ScriptedModel(lambda *_: "?")
    return Runtime(settings, encoder=ColourEncoder(), models=Models(settings, scorer=model, target=model))


async def test_hooks_judge_evidence_filters_evidence(monkeypatch, database_url):
    async def keep_last(query, evidence, k):
        return evidence[-1:]

    install_sources(monkeypatch, facts=make_constant_source(FACT, MAP))
    async with create_runtime(monkeypatch, database_url, Hooks(judge_evidence=keep_last)) as runtime:
        selection = await run_pipeline(runtime, QUESTION, RequestOptions(sources=("facts",)))
    assert (selection.evidence, selection.rerank, selection.trace.fallbacks) == ([MAP], "custom", [])


async def test_hooks_deadline_replaces_setting_and_request_lowers_it(monkeypatch, database_url):
    harness.populate_collection(database_url)
    async with create_runtime(monkeypatch, database_url, Hooks(get_deadline_ms=lambda _: 10**7)) as runtime:
        raised = await run_pipeline(runtime, QUESTION, RequestOptions())
        lowered = await run_pipeline(runtime, QUESTION, RequestOptions(deadline_ms=10**6))
    assert raised.reranker_details > 1000 >= lowered.reranker_details


async def test_hooks_warm_up_runs_although_another_plugin_is_broken(monkeypatch, database_url):
    calls = []

    async def warm_up(services):
        calls.append(services)

    monkeypatch.setitem(registry.get_entry_points("source"), "broken", SimpleNamespace(load=lambda: 1 / 0))
    async with create_runtime(monkeypatch, database_url, Hooks(warm_up=warm_up)) as runtime:
        await runtime.warm_up(models=False)
    assert calls == [runtime.services]
