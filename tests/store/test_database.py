import socket
import traceback
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.errors import BadInput, TreeshotError
from treeshot.settings.storage import StorageSettings
from treeshot.store import collections
from treeshot.store.database import Database


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg", "postgresql+asyncpg"])
def test_database_with_common_url_schemes_connects(database_url, scheme):
    with Database(StorageSettings(database=database_url.replace("postgresql", scheme))) as database:
        assert collections.list_names(database) == []


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://postgres:hunter2@127.0.0.1:{live}/postgres",
        "postgresql://postgres:hunter2@127.0.0.1:{closed}/postgres",
        "postgresql://postgres:a@hunter2@127.0.0.1:{closed}/postgres",
        "postgresql://postgres:a/hunter2@127.0.0.1:{closed}/postgres",
        "postgresql://postgres:%zzhunter2@127.0.0.1:{closed}/postgres",
        "mysql://postgres:hunter2@127.0.0.1:{closed}/postgres",
    ],
)
def test_database_on_connection_error_hides_the_password(postgres, url):
    with socket.socket() as closed_socket, pytest.raises(TreeshotError, match="database") as exception_info:
        closed_socket.bind(("127.0.0.1", 0))
        url = url.format(live=postgres.address["port"], closed=closed_socket.getsockname()[1])
        collections.list_names(Database(StorageSettings(database=url)))
    assert "hunter2" not in "".join(traceback.format_exception(exception_info.value))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.text("ab1@/:?#%&=, é", min_size=1))
def test_database_url_with_special_password_is_parsed_or_rejected(password):
    def parse_parameters(url_password):
        return Database(
            StorageSettings(database=f"postgres://me:{url_password}@db.example:5/kb")
        ).get_connection_parameters()

    assert parse_parameters(quote(password, safe=""))["password"] == password
    try:
        parameters = parse_parameters(password)
    except BadInput:
        return
    assert (parameters["host"], parameters["port"], parameters["dbname"]) == ("db.example", "5", "kb")


def test_database_after_dropped_connection_reconnects(database, sql):
    collections.list_names(database)
    assert sql(
        """SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = 'treeshot'"""
    ) == [(True,)]
    assert collections.list_names(database) == []
