"""The embedded server's lifecycle, with real processes."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import psycopg
import pytest

from tests.support.fakes import make_example
from tests.support.store import wait_until_sync
from treeshot.errors import TreeshotError
from treeshot.settings.storage import StorageSettings
from treeshot.store import collections, examples
from treeshot.store.database import Database, execute_sql
from treeshot.store.embedded_postgres import supervisor

CLIENT_SCRIPT = """
import sys, pathlib
from treeshot.store.embedded_postgres.server import EmbeddedPostgres
server = EmbeddedPostgres(pathlib.Path(sys.argv[1]))
print(server.get_connection_parameters()["port"], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    private_directory = tmp_path_factory.mktemp("embedded") / "private"
    private_directory.mkdir(mode=0o700)
    return private_directory / 'my data, it\'s "$HOME" é' / ("long" * 40)


@pytest.fixture
def embedded_database(data_dir):
    with Database(StorageSettings(data_dir=data_dir)) as database:
        yield database
    assert not is_server_running(data_dir)


def start_client(data_dir):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", CLIENT_SCRIPT, data_dir], text=True, **pipes)


def is_server_running(data_dir):
    with (data_dir / "postgres" / "server.lock").open("rb") as lock:
        return not supervisor.try_lock(lock)


def read_server_pid(data_dir):
    return int(supervisor.read_pid_file(data_dir / "postgres")[0])


def test_server_after_killed_first_start_is_shared_and_stops_with_last_process(data_dir):
    with start_client(data_dir) as killed_client:
        wait_until_sync((data_dir / "postgres" / "cluster.new" / "PG_VERSION").exists)
        for process in [parent := psutil.Process(killed_client.pid), *parent.children()]:
            process.kill()
    with start_client(data_dir) as first_client, start_client(data_dir) as second_client:
        port = first_client.stdout.readline()
        assert port.strip().isdigit(), first_client.stderr.read()
        assert second_client.stdout.readline() == port
        assert first_client.communicate() == (
            "",
            "",
        )  # returns only if the server inherited none of its pipes
        assert is_server_running(data_dir)
        second_client.kill()
    wait_until_sync(lambda: not is_server_running(data_dir))


def test_server_when_started_is_private_and_changes_no_other_directory(
    embedded_database, data_dir, monkeypatch
):
    monkeypatch.setenv("PGSSLMODE", "require")
    assert isinstance(collections.list_names(embedded_database), list)
    assert data_dir.parent.parent.stat().st_mode & 0o777 == 0o700
    assert (data_dir / "postgres" / "password").stat().st_mode & 0o777 == 0o600
    server = psutil.Process(read_server_pid(data_dir))
    assert server.uids().effective != 0
    with embedded_database.connect() as connection:
        assert execute_sql(connection, "SHOW listen_addresses").scalar() == "127.0.0.1"
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(**embedded_database.get_connection_parameters() | {"password": "wrong"})


def test_server_when_killed_with_busy_orphan_restarts_without_data_loss(embedded_database, data_dir):
    examples.upsert_examples(embedded_database, "kept", [make_example("a")])

    def run_busy_loop():
        with embedded_database.connect() as connection:
            execute_sql(connection, "DO $$ BEGIN FOR i IN 1..2000000000 LOOP PERFORM i; END LOOP; END $$")

    def is_busy_loop_running():
        with embedded_database.connect() as connection:
            return execute_sql(connection, "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'DO $$%'").all()

    def has_restarted():
        with suppress(TreeshotError):  # a pooled connection may be terminated during this query
            collections.list_names(embedded_database)
        return read_server_pid(data_dir) != killed_pid

    with ThreadPoolExecutor() as pool:
        orphan = pool.submit(run_busy_loop)
        wait_until_sync(is_busy_loop_running)
        os.kill(killed_pid := read_server_pid(data_dir), signal.SIGKILL)
        wait_until_sync(has_restarted)
        assert examples.count_examples(embedded_database, "kept") == 1
        assert isinstance(orphan.exception(), TreeshotError)


def test_server_with_reused_pid_does_not_trust_or_signal_it(embedded_database, data_dir):
    collections.list_names(embedded_database)
    lines = supervisor.read_pid_file(data_dir / "postgres")
    embedded_database.close()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated_process:
        (data_dir / "postgres/cluster/postmaster.pid").write_text(
            "\n".join([str(unrelated_process.pid), *lines[1:]])
        )
        collections.list_names(embedded_database)
        embedded_database.close()
        assert unrelated_process.poll() is None


def test_server_with_unusable_directory_names_it(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TreeshotError, match=r"cannot run the embedded database in .*file"):
        collections.list_names(Database(StorageSettings(data_dir=tmp_path / "file")))
