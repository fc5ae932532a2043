"""Stop the embedded Postgres once the last process that uses it has exited, even by a signal.

This file is run as a script, without site-packages, so it imports only the standard library.
"""

import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO


def try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def read_pid_file(directory: Path) -> list[str]:
    """Return the lines of postmaster.pid, or [] if it is missing. Line 1 is the pid and line 4 the port."""
    try:
        return (directory / "cluster" / "postmaster.pid").read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return []


def stop_server(directory: Path) -> None:
    """Request a fast shutdown and wait for it. The caller must hold users.lock exclusively."""
    with suppress(FileNotFoundError), (directory / "server.lock").open("rb") as server_lock:
        signalled_pid = None
        while not try_lock(server_lock):
            # A server that is still starting has no pid yet. A negative pid belongs to initdb.
            if (pid := "".join(read_pid_file(directory)[:1])).isdigit() and pid != signalled_pid:
                signalled_pid = pid
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(int(pid), signal.SIGINT)
            time.sleep(0.02)


def supervise_server(directory: Path, supervisor_lock_fd: int) -> None:
    with (directory / "users.lock").open("rb") as users_lock:
        if os.fork():
            return
        fcntl.flock(users_lock, fcntl.LOCK_EX)
        stop_server(directory)
        os.close(supervisor_lock_fd)  # before users.lock, so that the next process starts a new supervisor


if __name__ == "__main__":
    supervise_server(Path(sys.argv[1]), int(sys.argv[2]))
