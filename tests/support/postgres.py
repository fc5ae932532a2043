"""One real Postgres for the session, and a fresh database on it for each test."""

import uuid
from contextlib import contextmanager

import psycopg
import pytest

from treeshot.migrations import runner
from treeshot.settings.storage import StorageSettings
from treeshot.store.database import Database
from treeshot.store.embedded_postgres.server import EmbeddedPostgres


class PostgresTestServer:
    def __init__(self, address):
        self.address = address
        self.execute("ALTER SYSTEM SET fsync = off")
        self.execute("SELECT pg_reload_conf()")
        self.execute("CREATE DATABASE migrated")
        with psycopg.connect(self.get_url("migrated"), autocommit=True) as connection:
            runner.apply_builtin_migrations(connection)

    def get_url(self, name):
        return "postgresql://{user}:{password}@{host}:{port}/".format(**self.address) + name

    def execute(self, sql):
        with psycopg.connect(**self.address, autocommit=True) as connection:
            connection.execute(sql)

    @contextmanager
    def create_database(self, template="migrated"):
        """Yield the URL of a new database, and drop it afterwards. Usable from a fixture of any scope."""
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        yield self.get_url(name)
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    server = EmbeddedPostgres(tmp_path_factory.mktemp("postgres"))
    yield PostgresTestServer(server.get_connection_parameters())
    server.close()


@pytest.fixture
def database_url(postgres):
    with postgres.create_database() as url:
        yield url


@pytest.fixture
def database(database_url):
    with Database(StorageSettings(database=database_url)) as database:
        yield database


@pytest.fixture
def sql(database_url):
    """Yield a function that executes SQL on a direct connection and returns its rows, or None."""
    with psycopg.connect(database_url, autocommit=True) as connection:

        def execute(statement, *parameters):
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

        yield execute
