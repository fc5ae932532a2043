"""The engine process: it loads one graph into pyoxigraph and forks for each query.

pyoxigraph cannot interrupt a query, so each runs in a child process with resource limits. This file runs as a
script to keep the process small and single-threaded.
"""

import os
import resource
import signal
import socket
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import psutil
import pyoxigraph

_FORMAT = pyoxigraph.RdfFormat.N_TRIPLES


def serve_commands(command_pipe: Connection) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reap query processes automatically
    # SIGALRM must terminate an orphaned query, even if the parent process ignored or blocked it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    store = pyoxigraph.Store()
    while True:
        try:
            command, text, *limits = command_pipe.recv()
        except EOFError, ConnectionError:
            os._exit(0)  # skip deallocating the store
        if command == "clear":
            store = pyoxigraph.Store()
        elif command == "add":
            store.bulk_load(text, _FORMAT, lenient=True)
        elif command == "remove":
            for quad in pyoxigraph.parse(text, _FORMAT, lenient=True):
                store.remove(quad)
        elif command == "confirm":
            command_pipe.send(None)
        else:
            with socket.socket(fileno=recv_handle(command_pipe)) as channel:
                if not os.fork():
                    try:
                        command_pipe.close()
                        channel.setblocking(True)
                        channel.sendall(b"%d\n" % os.getpid())
                        apply_resource_limits(*limits)
                        channel.sendall(execute_query(store, text))
                    finally:
                        os._exit(0)


def apply_resource_limits(timeout_s: float, memory_bytes: int) -> None:
    """Limit run time and memory, and set RLIMIT_NOFILE to 0 so that a query cannot open a socket or file."""
    signal.setitimer(signal.ITIMER_REAL, timeout_s)
    limits = {resource.RLIMIT_NOFILE: 0, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = psutil.Process().memory_info().vms + memory_bytes
    for resource_id, limit in limits.items():
        resource.setrlimit(resource_id, (limit, limit))


def execute_query(store: pyoxigraph.Store, query: str) -> bytes:
    """Return `=` and the JSON results, or `!` and the error, followed by a NUL that marks a complete
    response.
    """
    try:
        results: Any = store.query(query)
        return b"=%b\0" % results.serialize(format=pyoxigraph.QueryResultsFormat.JSON)
    except (SyntaxError, OSError, RuntimeError, ValueError) as error:
        return b"!%b\0" % str(error).encode()


if __name__ == "__main__":
    serve_commands(Connection(sys.stdin.fileno()))
