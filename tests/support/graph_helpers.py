"""Helpers for tests of graphs and of the embedded SPARQL engines."""

import asyncio
from contextlib import suppress

import psutil

CROSS_PRODUCT = "{ ?a ?b ?c . ?d ?e ?f . ?g ?h ?i . ?j ?k ?l . ?m ?n ?o . ?p ?q ?r }"
"""A graph pattern with 10^12 matches on 100 triples."""


def list_names(nodes):
    return sorted(node.name for node in nodes)


def is_error(observation):
    return observation.text.startswith("Error: ")


async def query_objects(graph):
    """Return the sorted names of all objects in `graph`, queried through SPARQL."""
    observation = await graph.execute_query("SELECT ?o { ?s ?p ?o }")
    assert not is_error(observation), observation.text
    return list_names(observation.results)


def insert_passage(sql, document_name, page):
    """Insert a document with one passage and return the passage key."""
    [(key,)] = sql(
        """WITH inserted AS (INSERT INTO treeshot.documents (name) VALUES (%s) RETURNING key)
        INSERT INTO treeshot.passages (document, page, text) SELECT key, %s, 'text' FROM inserted RETURNING key""",
        document_name,
        page,
    )
    return key


def list_engine_processes():
    """Return the engine processes and their forked query processes."""
    processes = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any("engine_process.py" in argument for argument in child.cmdline()):
                processes.append(child)
    return processes


async def wait_until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
