"""Read Hugging Face Parquet files: images are embedded, and class labels are indices named in the metadata."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from treeshot.errors import BadInput
from treeshot.kb_builder.readers.source import ReadOptions, Rows


def read(path: Path, options: ReadOptions) -> Rows:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            labels = dict(_iter_class_labels(file.schema_arrow.metadata or {}))
            batches = file.iter_batches(batch_size=32, use_threads=False)
            for row_number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield (
                    f"row {row_number}",
                    row | {key: _get_label_name(row[key], labels[key]) for key in labels.keys() & row},
                )
    except pyarrow.ArrowException as error:
        raise BadInput(f"{path} is not a readable Parquet file: {error}") from None


def _iter_class_labels(metadata: dict[bytes, bytes]) -> Iterator[tuple[str, list[str]]]:
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    for column, feature in features.items():
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item_feature, dict) and item_feature.get("_type") == "ClassLabel":
            yield column, item_feature["names"]


def _get_label_name(label: Any, names: list[str]) -> Any:
    """Return the class name of `label`, or None if unlabelled: a hidden test split uses -1."""
    if isinstance(label, list):
        return [_get_label_name(item, names) for item in label]
    return names[label] if label is not None and 0 <= label < len(names) else None
