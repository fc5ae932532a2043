"""Export a collection's examples as a directory that `kb import` can read."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

from treeshot.errors import BadInput
from treeshot.kb_builder.examples import rows
from treeshot.kb_builder.examples.image_resolver import detect_media_type
from treeshot.kb_builder.export.atomic_files import atomic_write
from treeshot.kb_builder.readers import EXPORT_FILE
from treeshot.store import history, image_storage
from treeshot.store.database import Database
from treeshot.store.examples import ExampleRecord
from treeshot.types import Example, Problem

COLLECTION_FILE = "collection.json"


def export_to_directory(
    records: Iterable[ExampleRecord], defaults: Mapping[str, Any], collection: str, directory: Path
) -> list[Path]:
    """Write `records` and `defaults` to `directory`, and return the path of the examples file in a list.

    Images are named by digest, so no example text is part of a path. Raise BadInput unless `directory` is
    absent, empty or an earlier export of `collection`.
    """
    if (
        directory.exists()
        and any(directory.iterdir())
        and _read_collection_field(directory, "name") != collection
    ):
        raise BadInput(
            f"{directory} is neither empty nor an earlier export of {collection!r}; choose another directory"
        )
    (directory / "images").mkdir(parents=True, exist_ok=True)
    with atomic_write(directory / COLLECTION_FILE) as file:
        json.dump({"name": collection, "defaults": defaults}, file, indent=2)
    stale_names = {
        path.name for path in (directory / "images").iterdir() if re.fullmatch(r"[0-9a-f]{64}", path.stem)
    }
    with atomic_write(directory / EXPORT_FILE) as file:
        for record in records:
            image_names = [
                _save_image(record.originals[image.digest], image.digest, directory)
                for image in record.example.problem.images
            ]
            stale_names.difference_update(image_names)
            row = {
                name: value
                for name, value in rows.record_to_row(record).items()
                if value not in ("", [], {}, None)
            }
            if len(record.example.answers) == 1:
                del row["answers"]
            row |= {
                "images": [f"images/{name}" for name in image_names],
                "verbatim": True,
                "content_hash": record.content_hash,
            }
            print(json.dumps(row, ensure_ascii=False), file=file)
    for name in stale_names:
        (directory / "images" / name).unlink()
    return [directory / EXPORT_FILE]


def require_replaceable(database: Database, collection: str, directory: Path) -> None:
    """Raise BadInput if `directory` is an export of `collection` with data that the database lacks."""
    if _read_collection_field(directory, "name") != collection or not (directory / EXPORT_FILE).is_file():
        return
    row_count = deleted_count = unknown_count = 0
    with (directory / EXPORT_FILE).open("rb") as file:
        for lines in batched(filter(bytes.strip, file), 500, strict=False):
            records = [record for line in lines if (record := _parse_exported_row(line))]
            batch_deleted_count, batch_unknown_count = history.count_missing(database, collection, records)
            row_count += len(lines)
            deleted_count += batch_deleted_count
            unknown_count += batch_unknown_count + len(lines) - len(records)
    if deleted_count > row_count / 2:
        cause = f"{deleted_count:,} are no longer in {collection!r}"
    elif unknown_count:
        cause = f"{unknown_count:,} differ from every version in {collection!r} and its history"
    else:
        return
    raise BadInput(
        f"of the {row_count:,} examples in {directory}, {cause}; "
        "export to another directory, or overwrite this export with --replace"
    )


def _parse_exported_row(line: bytes) -> ExampleRecord | None:
    """Return the record without image bytes, or None if `export_to_directory` cannot have written `line`."""
    try:
        row = json.loads(line)
        images = tuple(image_storage.build_placeholder(Path(name).stem) for name in row.pop("images"))
        problem = Problem(
            row.pop("question", ""),
            images,
            row.pop("choices", ()),
            row.pop("hint", ""),
            row.pop("system", ""),
            row.pop("schema", ""),
        )
        answers = (row.pop("answer"), *row.pop("answers", ())[1:])
        reasoning = row.pop("reasoning", "") or row.pop("stale_reasoning", "")
        example = Example(row.pop("id"), problem, answers, reasoning, row.pop("metadata", {}))
    except ValueError, TypeError, KeyError, AttributeError:
        return None
    record = ExampleRecord(example, reasoning_model=row.pop("reasoning_model", None))
    return None if row.keys() - {"reasoning_score", "verbatim", "content_hash"} else record


def is_export(source: Path) -> bool:
    """Return whether `source` is an export's directory or its examples file."""
    return ((source.parent if source.name == EXPORT_FILE else source) / COLLECTION_FILE).is_file()


def read_exported_defaults(source: Path) -> dict[str, Any]:
    """Return the collection defaults stored in the export `source`, or {} if it is not an export."""
    return dict(_read_collection_field(source, "defaults") or {}) if (source / EXPORT_FILE).is_file() else {}


def _read_collection_field(directory: Path, key: str) -> Any:
    path = directory / COLLECTION_FILE
    try:
        return dict(json.loads(path.read_bytes())).get(key) if path.is_file() else None
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"{path} is not a valid export file: {error}") from None


def _save_image(data: bytes, digest: str, directory: Path) -> str:
    name = f"{digest}.{detect_media_type(data).rpartition('/')[2]}"
    path = directory / "images" / name
    if not path.is_file() or path.stat().st_size != len(data):
        path.write_bytes(data)
    return name
