"""Run psql on the database."""

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence

from psycopg import pq

from treeshot.store.database import Database
from treeshot.store.embedded_postgres.server import get_executable_path


def run_psql(database: Database, arguments: Sequence[str]) -> int:
    """Return psql's exit status. Connection parameters go in the environment, which other users cannot read."""
    if database.embedded_server:
        with database.connect():  # creates the schema
            pass
    variable_names = {
        option.keyword.decode(): option.envvar.decode()
        for option in pq.Conninfo.get_defaults()
        if option.envvar
    }
    variables = {
        variable_names[key]: value
        for key, value in database.get_connection_parameters().items()
        if key in variable_names
    }
    # The bundled psql has no TLS, so prefer the system's psql for an external server.
    command = (not database.embedded_server and shutil.which("psql")) or str(get_executable_path("psql"))
    inherited_variables = {name: value for name, value in os.environ.items() if name != "PGSERVICE"}
    previous_handler = signal.signal(
        signal.SIGINT, lambda *_: None
    )  # Ctrl-C cancels psql's query, not this process
    try:
        return subprocess.run([command, *arguments], env=inherited_variables | variables).returncode
    finally:
        signal.signal(signal.SIGINT, previous_handler)
