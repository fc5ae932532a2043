"""Readers for example and triple files. Example readers stream, so memory use is independent of file size."""

from treeshot.kb_builder.readers.dispatch import EXPORT_FILE, ExampleSource, open_source, read_examples
from treeshot.kb_builder.readers.source import ReadOptions, RowError

__all__ = ["EXPORT_FILE", "ExampleSource", "ReadOptions", "RowError", "open_source", "read_examples"]
