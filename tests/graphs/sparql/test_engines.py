import asyncio
import random
import sys

import psutil
import pytest

from tests.support import graph_query_process
from tests.support.graph_helpers import (
    CROSS_PRODUCT,
    list_engine_processes,
    list_names,
    query_objects,
    wait_until,
)
from treeshot.graphs.graph import GraphRegistry
from treeshot.graphs.types import GraphPath
from treeshot.plugins.services import Services
from treeshot.settings import Settings
from treeshot.store import collections, triples, triples_feed
from treeshot.store.entities import GraphNode


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def hundred_triples(add_triples):
    add_triples(*(f"a{index}|p|b{index}" for index in range(100)))


async def test_execute_slow_query_times_out_and_next_succeeds(hundred_triples, create_registry):
    graph = create_registry(timeout_s=0.5).get_graph("default")
    await graph.load_graph()
    assert (
        "ended after 0.5 seconds"
        in (await graph.execute_query(f"SELECT (COUNT(*) AS ?count) {CROSS_PRODUCT}")).text
    )
    await wait_until(lambda: len(list_engine_processes()) == 1)
    assert len(await query_objects(graph)) == 100


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
async def test_execute_over_memory_or_size_limit_fails(hundred_triples, create_registry):
    graph = create_registry(memory_mb=64, timeout_s=30).get_graph("default")
    assert "more than 64 MB" in (await graph.execute_query(f"SELECT * {CROSS_PRODUCT} ORDER BY ?r")).text
    assert (await graph.execute_query("ASK " + "{" * 4900 + "}" * 4900)).text
    doubling_binds = " ".join(f"BIND(CONCAT(?v{index}, ?v{index}) AS ?v{index + 1})" for index in range(17))
    large_result_query = f"SELECT ?v17 {{ BIND('x' AS ?v0) {doubling_binds} ?s ?p ?o }}"
    assert "larger than 8 MB" in (await graph.execute_query(large_result_query)).text
    assert len(await query_objects(graph)) == 100


async def test_execute_cancelled_kills_query_process(hundred_triples, create_registry):
    graph = create_registry(timeout_s=30).get_graph("default")
    await graph.load_graph()
    query_task = asyncio.create_task(graph.execute_query(f"SELECT (COUNT(*) AS ?count) {CROSS_PRODUCT}"))
    await wait_until(lambda: len(list_engine_processes()) == 2)
    query_task.cancel()
    await wait_until(lambda: len(list_engine_processes()) == 1)


async def test_engines_random_sql_edits_stay_synchronized(create_registry, sql):
    rng = random.Random(0)
    replicas = [create_registry().get_graph("default"), create_registry().get_graph("default")]
    for _ in range(50):
        subject, value, new_value = (f"n{rng.randrange(6)}" for _ in range(3))
        statement, *parameters = rng.choice(
            [
                *[
                    (
                        "INSERT INTO treeshot.triples (subject, predicate, object) VALUES (%s, 'p', %s)",
                        subject,
                        value,
                    )
                ]
                * 3,
                ("DELETE FROM treeshot.triples WHERE subject = %s", subject),
                ("UPDATE treeshot.triples SET object = %s WHERE object = %s", new_value, value),
            ]
        )
        sql(statement, *parameters)
        observation = await rng.choice(replicas).execute_query("SELECT ?s ?o { ?s ?p ?o }")
        rows = sql("SELECT 'kb:' || subject || ' | kb:' || object FROM treeshot.triples")
        assert sorted(observation.text.splitlines()) == sorted([row for (row,) in rows] or ["No results."])


async def test_catch_up_small_change_sends_delta_unless_history_differs(
    hundred_triples, add_triples, database, sql
):
    def collect_commands(loaded_version):
        commands = []
        triples_feed.catch_up(database, "default", loaded_version, lambda *command: commands.append(command))
        return commands

    loaded_version = triples_feed.get_version(database, "default")
    add_triples("x|p|y")
    assert collect_commands(loaded_version) == [("remove", ""), ("add", "<kb:x> <kb:p> <kb:y> .\n")]
    sql("UPDATE treeshot.graph_changes SET former = gen_random_uuid()")  # as after a restore from backup
    assert collect_commands(loaded_version)[0] == ("clear", "")


async def test_engine_equal_numeric_literals_survive_deletion_of_one(add_triples, graph, database):
    add_triples("a|p|1.5", "a|p|1.50", "b|wrote|1984")
    assert await query_objects(graph) == ["1.5", "1984"]
    triples.delete_matching_triples(database, "default", object="1.50")
    assert await query_objects(graph) == ["1.5", "1984"]
    add_triples("1984|genre|dystopia")
    assert (await graph.execute_query("SELECT ?g { kb:b kb:wrote/kb:genre ?g }")).text == "kb:dystopia"


async def test_engine_deleted_collection_or_killed_process_returns_current_data(add_triples, graph, database):
    add_triples("a|p|old")
    assert await query_objects(graph) == ["old"]
    collections.delete_collection(database, "default")
    assert await query_objects(graph) == []
    add_triples("a|p|new")
    [engine_process] = list_engine_processes()
    engine_process.kill()
    await wait_until(lambda: engine_process.status() == psutil.STATUS_ZOMBIE)
    assert await query_objects(graph) == ["new"]


async def test_execute_concurrent_writes_are_atomic(add_triples, graph):
    async def write_then_read(index):
        await asyncio.to_thread(add_triples, f"a|p|left{index}", f"a|p|right{index}")
        object_names = await query_objects(graph)
        assert f"left{index}" in object_names
        assert len(object_names) % 2 == 0

    await asyncio.gather(*map(write_then_read, range(12)))


async def test_pool_over_max_triples_evicts_or_rejects(add_triples, create_registry):
    for name in "abc":
        add_triples(f"x|p|{name}1", f"x|p|{name}2", collection=name)
    add_triples(*(f"x|p|{index}" for index in range(6)), collection="large")
    registry = create_registry(max_triples=5)
    for name in "abca":
        assert await query_objects(registry.get_graph(name)) == [f"{name}1", f"{name}2"]
    assert len(list_engine_processes()) == 2
    assert "sparql.max_triples" in (await registry.get_graph("large").execute_query("ASK {}")).text


async def test_complete_path_engine_loading_returns_results(hundred_triples, graph, monkeypatch):
    released = asyncio.Event()
    catch_up = triples_feed.catch_up
    loop = asyncio.get_running_loop()

    def wait_then_sync(*arguments):
        asyncio.run_coroutine_threadsafe(released.wait(), loop).result()
        return catch_up(*arguments)

    monkeypatch.setattr(triples_feed, "catch_up", wait_then_sync)
    [path] = await graph.extend_path(GraphPath(GraphNode("<kb:a1>", "a1")))
    assert list_names((await graph.complete_path(path)).end_nodes) == ["b1"]
    released.set()
    assert len(await query_objects(graph)) == 100


async def test_warm_up_only_written_actions_loads_engines(hundred_triples, database):
    for actions, engine_count in (("listed", 0), ("written", 1)):
        registry = GraphRegistry(Services(Settings(kbqa={"actions": actions}), database, None))
        await registry.warm_up()
        assert len(list_engine_processes()) == engine_count
        await registry.aclose()


async def test_engine_server_killed_leaves_no_processes(hundred_triples, database_url):
    query = f"SELECT (COUNT(*) AS ?count) {CROSS_PRODUCT}"
    server = await asyncio.create_subprocess_exec(
        sys.executable, "-P", graph_query_process.__file__, database_url, query
    )
    try:
        await wait_until(lambda: len(list_engine_processes()) == 2)
        orphans = list_engine_processes()
    finally:
        server.kill()
        await server.wait()
    try:
        await wait_until(lambda: not any(map(is_running, orphans)))
    finally:
        for process in filter(is_running, orphans):
            process.kill()
