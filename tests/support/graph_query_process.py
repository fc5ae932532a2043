"""Run one query with SIGALRM ignored and blocked. Arguments: the database URL and the SPARQL query."""

import asyncio
import signal
import sys

from treeshot.graphs.graph import GraphRegistry
from treeshot.plugins.services import Services
from treeshot.settings import Settings
from treeshot.store.database import Database


async def main(database_url, sparql):
    settings = Settings(database=database_url, sparql={"timeout_s": 2})
    graph = GraphRegistry(Services(settings, Database(settings), None)).get_graph("default")
    await graph.load_graph()
    await graph.execute_query(sparql)


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    asyncio.run(main(*sys.argv[1:]))
