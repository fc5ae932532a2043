"""One request's graph operations do not delay or break those of another."""

import asyncio
import threading

import pytest

from tests.support.graph_helpers import (
    CROSS_PRODUCT,
    list_engine_processes,
    list_names,
    query_objects,
    wait_until,
)
from treeshot.graphs import linking, tools
from treeshot.graphs.sparql import queries, results
from treeshot.graphs.types import GraphPath
from treeshot.store import entities, triples_feed
from treeshot.store.entities import GraphNode


@pytest.fixture
def block_calls(monkeypatch):
    """Return a function that makes `module.name` block for `collections` until `released` is set."""
    released = threading.Event()

    def block_calls(module, name, *collections):
        original = getattr(module, name)
        blocked_collections = []

        def wait_then_call(database, collection, *arguments):
            if collection in collections:
                blocked_collections.append(collection)
                released.wait()
            return original(database, collection, *arguments)

        monkeypatch.setattr(module, name, wait_then_call)
        return blocked_collections, released

    yield block_calls
    released.set()


async def test_execute_many_slow_queries_of_one_question_leave_workers_free(add_triples, create_registry):
    add_triples(*(f"a{index}|p|b{index}" for index in range(100)))
    registry = create_registry(timeout_s=600)
    busy_graph = registry.get_graph("default")
    tasks = [
        asyncio.create_task(busy_graph.execute_query(f"SELECT (COUNT(*) AS ?count) {CROSS_PRODUCT}"))
        for _ in range(5)
    ]
    try:
        await wait_until(lambda: len(list_engine_processes()) >= 2)
        async with asyncio.timeout(20):
            assert len(await query_objects(registry.get_graph("default"))) == 100
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    assert len(await query_objects(registry.get_graph("default"))) == 100


async def test_around_many_lookups_of_one_question_leave_threads_free(
    add_triples, create_registry, block_calls
):
    add_triples("a|p|b")
    registry = create_registry()
    blocked_collections, released = block_calls(entities, "list_edges", "slow")
    task = asyncio.create_task(
        registry.get_graph("slow").list_adjacent_facts([GraphNode("<kb:a>", "a")] * 20)
    )
    await wait_until(lambda: blocked_collections)
    async with asyncio.timeout(20):
        assert len(await registry.get_graph("default").link_entities("Who is B?")) == 1
    released.set()
    await task


async def test_pool_engine_in_use_is_not_evicted(add_triples, create_registry, block_calls):
    add_triples("a|p|first", collection="first")
    add_triples("a|p|second", collection="second")
    registry = create_registry(max_graphs=1)
    blocked_collections, released = block_calls(triples_feed, "catch_up", "first")
    first = asyncio.create_task(query_objects(registry.get_graph("first")))
    await wait_until(lambda: blocked_collections)
    second = asyncio.create_task(query_objects(registry.get_graph("second")))
    assert not (await asyncio.wait([second], timeout=1))[0]
    released.set()
    assert (await first, await second) == (["first"], ["second"])


async def test_results_complete_path_starts_no_engine(add_triples, graph):
    add_triples("a|p|b")
    [path] = await graph.extend_path(GraphPath(GraphNode("<kb:a>", "a")))
    assert (list_names((await graph.complete_path(path)).end_nodes), list_engine_processes()) == (["b"], [])


async def test_graph_parsing_and_ranking_run_off_the_event_loop(add_triples, graph, monkeypatch):
    threads = {}
    functions = [
        (linking, "_score_exact_match"),
        (linking, "_find_fuzzy_matches"),
        (queries, "tokenize_query"),
        (results, "parse_results"),
        (tools, "render_rows"),
    ]
    for module, name in functions:

        def record_thread(*arguments, name=name, original=getattr(module, name)):  # noqa: B008
            threads[name] = threading.current_thread()
            return original(*arguments)

        monkeypatch.setattr(module, name, record_thread)
    add_triples("Ann|p|b")
    await graph.link_entities("Who is Ann?")
    await query_objects(graph)
    assert len(threads) == len(functions)
    assert threading.current_thread() not in threads.values()
