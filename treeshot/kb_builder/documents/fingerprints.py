"""The value of `documents.fingerprint`: what a document was imported from, and what the import wrote."""

from dataclasses import dataclass
from typing import Self

import msgspec


@dataclass(frozen=True, slots=True)
class ImportRecord:
    """The values that an import wrote. A stored value that differs was changed by SQL."""

    name: str
    url: str | None
    """None if it is unknown whether the stored URL came from an import."""
    checksum: str
    """Of the passages; see `documents.compute_checksum`."""
    root_directory: str
    """The directory that the document's images were read from."""


@dataclass(frozen=True, slots=True)
class Fingerprint:
    digest: str
    """SHA-256 of the file."""
    split_settings: str
    encoding: str | None
    record: ImportRecord | None = None
    """None for a document that was inserted by SQL, or imported before records were stored."""

    @classmethod
    def parse(cls, stored: str | None) -> Self:
        source, _, record = (stored or "").partition("\n")
        digest, _, options = source.partition(" ")
        split_settings, _, encoding = options.partition("=")
        decoded = msgspec.json.decode(record, type=ImportRecord) if record else None
        return cls(digest, split_settings, encoding or None, decoded)

    @property
    def source(self) -> str:
        """Equal for two imports of the same bytes with the same settings."""
        return f"{self.digest} {self.split_settings}={self.encoding or ''}"

    def __str__(self) -> str:
        return f"{self.source}\n{msgspec.json.encode(self.record).decode()}" if self.record else self.source
