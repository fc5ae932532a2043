"""Write a collection's examples as a SQL migration."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, groupby
from pathlib import Path
from typing import Any

from treeshot.errors import BadInput
from treeshot.kb_builder.export.atomic_files import atomic_write
from treeshot.store.examples import ExampleRecord, get_columns

MAX_SQL_FILE_BYTES = 200 * 2**20
"""Postgres receives a migration as one message, which is limited to 1 GB."""

_ESCAPES = str.maketrans({"\\": "\\\\", "'": "''", "\n": "\\n", "\r": "\\r", "\x1a": "\\x1a"})


def export_to_sql(
    records: Iterable[ExampleRecord],
    defaults: Mapping[str, Any],
    collection: str,
    path: Path,
    *,
    replace: bool,
) -> list[Path]:
    """Write `records` and `defaults` as one or more migration files, and return their paths.

    `path` is a .sql file, or a migrations directory in which the file takes the next number. With `replace`,
    the migration overwrites changes made in the database to which it is applied.
    """
    if path.suffix.lower() != ".sql":
        existing_numbers = [
            int(match[0]) for file in path.glob("*") if (match := re.match(r"\d+(?=.*\.sql$)", file.name))
        ]
        path /= (
            f"{max(existing_numbers, default=0) + 1:04}_{re.sub(r'[^A-Za-z0-9]+', '_', collection)[:60]}.sql"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    output_paths = []
    for part_number, statements in groupby(
        _assign_part_numbers(_generate_statements(records, defaults, collection, replace)),
        lambda pair: pair[0],
    ):
        output_paths.append(path.with_stem(f"{path.stem}_part{part_number:03}") if part_number > 1 else path)
        if output_paths[-1].exists():
            raise BadInput(
                f"{output_paths[-1]} exists, and a migration that may have been applied must not change"
            )
        with atomic_write(output_paths[-1]) as file:
            file.write("SET client_encoding = 'UTF8';\nBEGIN;\n")
            file.write(f"CALL treeshot.begin_migration({_quote_text(output_paths[-1].stem)});\n\n")
            file.writelines(statement for _, statement in statements)
            file.write("COMMIT;\n")
    return output_paths


def _assign_part_numbers(statements: Iterable[str]) -> Iterator[tuple[int, str]]:
    part_numbers = count(1)
    part_number = next(part_numbers)
    part_size = 0
    for statement in statements:
        if part_size > MAX_SQL_FILE_BYTES:
            part_number = next(part_numbers)
            part_size = 0
        part_size += len(statement)
        yield part_number, statement


def _generate_statements(
    records: Iterable[ExampleRecord], defaults: Mapping[str, Any], collection: str, replace: bool
) -> Iterator[str]:
    condition = "" if replace else " WHERE collections.defaults = '{}'"
    yield (
        f"INSERT INTO treeshot.collections (name, defaults) "
        f"VALUES ({_quote_text(collection)}, {_quote_json(defaults)})\n"
        f"ON CONFLICT (name) DO UPDATE SET defaults = collections.defaults || excluded.defaults{condition};\n\n"
    )
    for record in records:
        fields = {"collection": collection} | get_columns(record)
        encoded_images = (
            base64.b64encode(record.originals[digest]).decode() for digest in fields.pop("images")
        )
        images = _format_array([f"treeshot.image(decode('{data}', 'base64'))" for data in encoded_images])
        yield f"CALL treeshot.load_example(\n    {_quote_json(fields)},\n    {images},\n    replace => {replace});\n\n"


def _quote_text(value: str) -> str:
    """Return `value` as a single-line SQL literal that is independent of server settings and line endings."""
    escaped_value = value.translate(_ESCAPES)
    return f"E'{escaped_value}'" if "\\" in escaped_value else f"'{escaped_value}'"


def _quote_json(value: Mapping[str, Any]) -> str:
    return _quote_text(json.dumps(dict(value), ensure_ascii=False))


def _format_array(items: Sequence[str]) -> str:
    return f"ARRAY[{', '.join(items)}]::text[]"
