"""Apply numbered .sql files once each: the built-in migrations, which record themselves, and a team's."""

import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psycopg

from treeshot.errors import BadInput, TreeshotError

MigrationConnection = psycopg.Connection[Any]
"""A connection in autocommit mode. Close it after use: a migration may leave settings and locks on it."""

_MIGRATIONS_DIRECTORY = Path(__file__).parent
_logger = logging.getLogger(__name__)


def list_pending(connection: MigrationConnection) -> list[Path]:
    """Return the unapplied built-in migrations. Raise if the database has one that this version lacks."""
    files = list_migration_files(_MIGRATIONS_DIRECTORY)
    applied_names = _fetch_applied_names(connection)
    if unknown_names := sorted(applied_names - {file.stem for file in files}):
        raise TreeshotError(
            f"the database is newer than this treeshot (it has migration {unknown_names[-1]}): upgrade treeshot"
        )
    return [file for file in files if file.stem not in applied_names]


def is_uninitialized(connection: MigrationConnection) -> bool:
    return not _fetch_applied_names(connection)


def apply_builtin_migrations(connection: MigrationConnection) -> list[str]:
    """Apply the pending built-in migrations and return their file names."""
    files = list_pending(connection)
    for file in files:
        try:
            connection.execute(file.read_bytes())
        except (psycopg.errors.InsufficientPrivilege, psycopg.errors.FeatureNotSupported) as error:
            raise TreeshotError(
                f"cannot apply {file.name}: {error.diag.message_primary}. The server needs pgvector, "
                "a superuser must have run CREATE EXTENSION vector in this database, "
                "and this role must be able to create or own the schema treeshot"
            ) from None
    return [file.name for file in files]


def apply_team_migrations(connection: MigrationConnection, directory: Path) -> Iterator[str]:
    """Apply the directory's new files in order, each in a transaction, and yield their names."""
    files = list_migration_files(directory)
    connection.add_notice_handler(_log_warning)
    connection.execute("SELECT pg_advisory_lock(hashtext('treeshot.migrations'))")
    applied_checksums = dict(connection.execute("SELECT name, checksum FROM treeshot.migrations").fetchall())
    missing_names = {
        applied_checksums[name]: name for name in applied_checksums.keys() - {file.stem for file in files}
    }
    for file in files:
        checksum = _compute_checksum(script := _read_script(file))
        if file.stem not in applied_checksums:
            if checksum in missing_names:
                raise BadInput(
                    f"{file.name} was applied as {missing_names[checksum]}.sql: restore that file name"
                )
        elif applied_checksums[file.stem] is None:
            _record_migration(connection, file.stem, script)
        elif applied_checksums[file.stem] != checksum:
            raise BadInput(
                f"{file.name} has changed since it was applied: restore it and put the change in a new file"
            )
    for file in files:
        if file.stem not in applied_checksums:
            _apply_file(connection, file)
            yield file.name


def list_migration_files(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise BadInput(f"{directory} is not a directory")
    files = [file for file in directory.iterdir() if file.suffix.lower() == ".sql" and file.name[0] != "."]
    return sorted((file for file in files if not file.stem.endswith(".down")), key=_get_sort_key)


def _log_warning(notice: psycopg.errors.Diagnostic) -> None:
    """Relay a file's RAISE WARNING, whose SQLSTATE is 01000, as psql does."""
    if notice.sqlstate == "01000":
        _logger.warning("%s", notice.message_primary)


def _get_sort_key(file: Path) -> tuple[int, str]:
    if not (number := re.match(r"[0-9]+", file.name)):
        raise BadInput(f"{file.name} has no sequence number: begin its name with a number, as in 0001_")
    return int(number[0]), file.name


def _fetch_applied_names(connection: MigrationConnection) -> set[str]:
    if connection.execute("SELECT to_regclass('treeshot.schema_migrations')").fetchone() == (None,):
        return set()
    return {name for (name,) in connection.execute("SELECT name FROM treeshot.schema_migrations")}


def _apply_file(connection: MigrationConnection, file: Path) -> None:
    script = _read_script(file)
    # Record the migration first, so that a COMMIT in the file also commits the record.
    connection.execute("RESET ALL; RESET ROLE; DISCARD TEMP; BEGIN")
    _record_migration(connection, file.stem, script)
    connection.execute("SELECT set_config('treeshot.applying', %s, false)", [file.stem])
    try:
        connection.execute(script.encode())
        connection.commit()
    except psycopg.Error as error:
        if connection.broken:
            raise
        connection.rollback()
        is_partly_applied = connection.execute(
            "DELETE FROM treeshot.migrations WHERE name = %s", [file.stem]
        ).rowcount
        outcome = (
            "The statements before its COMMIT are applied" if is_partly_applied else "None of it is applied"
        )
        raise BadInput(f"{file.name}{_format_error(script, error)}. {outcome}") from None


def _format_error(script: str, error: psycopg.Error) -> str:
    cause = ". ".join(filter(None, [error.diag.message_primary or str(error), error.diag.message_hint]))
    if not error.diag.statement_position:
        return f": {cause.rstrip('.')}"
    position = int(error.diag.statement_position) - 1
    if script[position : position + 1] == "\\":
        cause = "backslash commands belong to psql; write plain SQL"
    return f", line {1 + script.count(chr(10), 0, position)}: {cause.rstrip('.')}"


def _record_migration(connection: MigrationConnection, name: str, script: str) -> None:
    connection.execute(
        """INSERT INTO treeshot.migrations VALUES (%s, %s)
        ON CONFLICT (name) DO UPDATE SET checksum = excluded.checksum""",
        [name, _compute_checksum(script)],
    )


def _read_script(file: Path) -> str:
    try:
        script = file.read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"cannot read {file.name} as UTF-8 text: {error}") from None
    if "\0" in script:  # libpq would silently truncate the script there
        raise BadInput(f"{file.name} contains a NUL character: save it as UTF-8 text")
    return script


def _compute_checksum(script: str) -> str:
    """Return the SHA-256 of `script` with normalized line endings, so that it is the same on Windows."""
    return hashlib.sha256(script.replace("\r\n", "\n").encode()).hexdigest()
