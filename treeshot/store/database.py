"""Connections to the knowledge base's Postgres, embedded or not. Every function blocks."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import psycopg
import sqlalchemy
from pgvector.psycopg.halfvec import register_halfvec_info
from psycopg.conninfo import conninfo_to_dict
from psycopg.types import TypeInfo
from sqlalchemy import Connection, CursorResult, Executable

from treeshot.errors import BadInput, TreeshotError
from treeshot.migrations import runner
from treeshot.settings.storage import StorageSettings
from treeshot.store.embedded_postgres.server import EmbeddedPostgres

# Keepalives detect an unreachable server in seconds instead of the system default of about 15 minutes.
_CONNECTION_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "25000",
    "application_name": "treeshot",
    "client_encoding": "UTF8",
}
_parse_sql = lru_cache(maxsize=512)(sqlalchemy.text)


class Database:
    """Connects on first use. A database error raises TreeshotError, and the next use reconnects."""

    def __init__(self, settings: StorageSettings) -> None:
        url = settings.database.get_secret_value() if settings.database else None
        self._server = _parse_url(url) if url else EmbeddedPostgres(settings.data_dir)
        self._engine = sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=self._connect_migrated,
            isolation_level="AUTOCOMMIT",
            pool_pre_ping=True,
            pool_use_lifo=True,
            pool_size=8,
            max_overflow=56,
            hide_parameters=True,
            use_native_hstore=False,
        )
        sqlalchemy.event.listen(self._engine, "before_cursor_execute", _sanitize_parameters, retval=True)

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()
        if self.embedded_server:
            self.embedded_server.close()

    @property
    def embedded_server(self) -> EmbeddedPostgres | None:
        return self._server if isinstance(self._server, EmbeddedPostgres) else None

    def get_connection_parameters(self) -> dict[str, str]:
        """Return libpq's connection parameters, including the password."""
        return (
            self._server.get_connection_parameters()
            if isinstance(self._server, EmbeddedPostgres)
            else dict(self._server)
        )

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Yield a pooled connection in autocommit mode."""
        with _translate_errors(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def transaction(self, isolation: str = "READ COMMITTED") -> Iterator[Connection]:
        with self.connect() as connection, connection.execution_options(isolation_level=isolation).begin():
            yield connection

    @contextmanager
    def connect_unchecked(self) -> Iterator[runner.MigrationConnection]:
        """Yield an unpooled connection, without checking or applying migrations."""
        with _translate_errors(), self._connect() as connection:
            yield connection

    def _connect(self) -> runner.MigrationConnection:
        parameters: dict[str, Any] = _CONNECTION_DEFAULTS | self.get_connection_parameters()
        # Prepared statements do not survive a pooler such as PgBouncer.
        return psycopg.connect(**parameters, autocommit=True, prepare_threshold=None)

    def _connect_migrated(self) -> runner.MigrationConnection:
        connection = self._connect()
        try:
            if pending_files := runner.list_pending(connection):
                # Other processes may be running on a shared database, so it is never upgraded implicitly.
                if not self.embedded_server and not runner.is_uninitialized(connection):
                    raise TreeshotError(f"the database lacks {pending_files[0].name}: run `treeshot migrate`")
                runner.apply_builtin_migrations(connection)
            _register_halfvec(connection)
        except BaseException:
            connection.close()
            raise
        return connection


def execute_sql(
    connection: Connection, sql: str | Executable, **parameters: Any
) -> CursorResult[*tuple[Any, ...]]:
    """Execute a Core statement, or SQL text with `:name` placeholders."""
    return connection.execute(_parse_sql(sql) if isinstance(sql, str) else sql, parameters)


def fetch_binary(connection: Connection, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
    """Fetch rows in the binary format, which SQLAlchemy cannot request. Placeholders are `%s`."""
    driver: Any = connection.connection.driver_connection
    return list(driver.execute(sql, parameters, binary=True).fetchall())


def force_index_scans(connection: Connection) -> None:
    """Make this transaction use indexes even where the planner statistics still indicate that a table is tiny."""
    execute_sql(connection, "SET LOCAL enable_seqscan = off; SET LOCAL jit = off")


def sanitize_text(value: Any) -> Any:
    """Remove NUL characters and replace lone surrogates with "?", recursively. Postgres rejects both."""
    if isinstance(value, str):
        return value.replace("\0", "").encode(errors="replace").decode()
    if isinstance(value, Mapping):
        return {sanitize_text(key): sanitize_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [sanitize_text(item) for item in value]
    return value


def _register_halfvec(connection: runner.MigrationConnection) -> None:
    """Send and receive `HalfVector` values. pgvector's `register_vector` looks only in `search_path`."""
    [(oid, array_oid)] = connection.execute(
        """SELECT t.oid, t.typarray FROM pg_type t JOIN pg_extension e ON e.extnamespace = t.typnamespace
        WHERE e.extname = 'vector' AND t.typname = 'halfvec'"""
    )
    register_halfvec_info(connection, TypeInfo("halfvec", oid, array_oid))


def _sanitize_parameters(
    _connection: Connection, _cursor: object, statement: str, parameters: Any, *_: object
) -> tuple[str, Any]:
    """Apply `sanitize_text` to the bound parameters of every statement that SQLAlchemy executes."""
    return statement, sanitize_text(parameters)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except sqlalchemy.exc.TimeoutError:
        raise TreeshotError("database: timed out waiting for a pooled connection; all are in use") from None
    except (sqlalchemy.exc.DBAPIError, psycopg.Error) as error:
        cause: Any = getattr(error, "orig", error)
        message = cause.diag.message_primary or str(cause).partition("\n")[0]
        if isinstance(cause, psycopg.IntegrityError | psycopg.DataError):
            raise BadInput(message) from None
        raise TreeshotError(f"database: {message}", public="the database is unavailable") from None


def _parse_url(url: str) -> dict[str, str]:
    url = re.sub(r"^postgres(ql)?\+\w+://", "postgresql://", url.strip())
    try:
        parameters = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except psycopg.Error, UnicodeError:  # the message may quote the password
        parameters = {}
    # An unescaped @ or / in a password moves part of it into a field that error messages show.
    if not parameters or "@" in "".join(parameters.get(name, "") for name in ("host", "port", "dbname")):
        raise BadInput(
            "the database URL must look like postgresql://user:password@host:5432/name, "
            "with any @, / or % in the password percent-encoded"
        )
    return parameters
