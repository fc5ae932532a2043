"""Store files as a collection's documents. A document is identified by the path of its source file."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from treeshot.errors import BadInput
from treeshot.kb_builder.documents import files
from treeshot.kb_builder.documents.files import DocumentFile, SkippedFile
from treeshot.kb_builder.documents.fingerprints import Fingerprint, ImportRecord
from treeshot.kb_builder.documents.image_collector import ImageCollector
from treeshot.kb_builder.documents.splitting import split_blocks
from treeshot.kb_builder.progress import ProgressCallback, ignore_progress
from treeshot.kb_builder.readers.source import RowError
from treeshot.settings.documents import DocumentSettings
from treeshot.store import documents
from treeshot.store.database import Database, sanitize_text
from treeshot.store.documents import Document, PassageIdentity, StoredPassages
from treeshot.store.examples import WriteOutcome


@dataclass(frozen=True, slots=True)
class IngestionOptions:
    prune: bool = False
    base_url: str | None = None
    encoding: str | None = None
    replace: bool = False
    """Restore deleted documents, overwrite changes made by SQL, and let an empty file empty its document."""


@dataclass(slots=True)
class IngestionResult:
    outcome_counts: Counter[str] = field(default_factory=Counter)
    errors: list[RowError] = field(default_factory=list)
    skipped_files: list[RowError] = field(default_factory=list)
    """Files and images that were skipped. They do not count as errors."""
    missing_names: list[str] = field(default_factory=list)
    """Documents whose source file is missing. They are kept unless `prune` is set."""
    pruned_names: list[str] = field(default_factory=list)


def ingest_documents(
    database: Database,
    collection: str,
    paths: Sequence[Path],
    settings: DocumentSettings,
    options: IngestionOptions = IngestionOptions(),
    advance: ProgressCallback = ignore_progress,
) -> IngestionResult:
    """Import the files under `paths`, committing each document separately. No model is called."""
    result = IngestionResult()
    files_by_path: dict[Path, DocumentFile] = {}
    for item in files.find_files(paths):
        if isinstance(item, DocumentFile):
            files_by_path.setdefault(item.path, item)
        else:
            (result.skipped_files if isinstance(item, SkippedFile) else result.errors).append(item)
    if not files_by_path and not result.errors:
        raise BadInput(f"there is no text, Markdown, HTML, PDF or image in {', '.join(map(str, paths))}")
    importer = _DocumentImporter(database, collection, settings, options, result)
    # Import images last, when it is known which of them a page links to.
    for completed_count, file in enumerate(
        sorted(files_by_path.values(), key=lambda file: file.kind == "image"), 1
    ):
        try:
            importer.import_file(file)
        except BadInput as error:
            result.errors.append(RowError(file.name, str(error)))
        advance(completed_count, len(files_by_path))
    # An empty directory may be an unmounted volume, so its documents are not pruned.
    result.missing_names = importer.list_missing_documents(
        {file.root_directory for file in files_by_path.values() if not file.is_explicit}
    )
    if options.prune:
        result.pruned_names = documents.delete_documents(
            database, collection, result.missing_names, keep_tombstones=False
        )
        result.missing_names = []
    return result


class _DocumentImporter:
    def __init__(
        self,
        database: Database,
        collection: str,
        settings: DocumentSettings,
        options: IngestionOptions,
        result: IngestionResult,
    ) -> None:
        self._database = database
        self._collection = collection
        self._settings = settings
        self._options = options
        self._result = result
        self._by_name = {
            document.name: document for document in documents.list_documents(database, collection)
        }
        self._by_origin = {
            document.origin: document for document in self._by_name.values() if document.origin
        }
        self._missing_origins = {
            document.name: origin for origin, document in self._by_origin.items() if _is_missing(origin)
        }
        self._missing_by_digest = {_get_digest(self._by_name[name]): name for name in self._missing_origins}
        self._linked_paths: set[Path] = set()
        self._deleted_origins = documents.list_deleted_origins(database, collection)

    def import_file(self, file: DocumentFile) -> None:
        stored_document = self._by_origin.get(sanitize_text(str(file.path)))
        if file.path in self._linked_paths and not (file.is_explicit or stored_document):
            return
        if stored_document:
            self._missing_origins.pop(stored_document.name, None)
        content = file.read_content()
        digest = hashlib.sha256(content).hexdigest()
        settings = self._settings
        stored_document = stored_document or self._relocate_document(file, digest)
        is_deleted = not stored_document and sanitize_text(str(file.path)) in self._deleted_origins
        if is_deleted and not (file.is_explicit or self._options.replace):
            self._skip_deleted(file, content)
            return
        previous_fingerprint = Fingerprint.parse(stored_document.fingerprint if stored_document else None)
        encoding = self._choose_encoding(file, digest, previous_fingerprint)
        fingerprint = Fingerprint(digest, f"{settings.passage_bytes} {settings.smallest_picture}", encoding)
        record = previous_fingerprint.record
        is_current = (
            record
            and fingerprint.source == previous_fingerprint.source
            and self._build_url(file) in ("", record.url)
        )
        if is_current and not self._options.replace and not _may_link_images(file, content):
            self._result.outcome_counts["unchanged"] += 1
        elif outcome := self._save_document(file, content, fingerprint, stored_document):
            self._result.outcome_counts[outcome] += 1

    def list_missing_documents(self, root_directories: set[Path]) -> list[str]:
        return sorted(
            name
            for name, origin in self._missing_origins.items()
            if not root_directories.isdisjoint(Path(origin).parents)
        )

    def _skip_deleted(self, file: DocumentFile, content: bytes) -> None:
        """Report `file`, and mark its images as linked so that they do not become documents of their own."""
        cause = "its document was deleted: add the file by its own path, or pass --replace, to restore it"
        self._result.skipped_files.append(RowError(file.name, cause))
        if _may_link_images(file, content):
            collector = ImageCollector(file.path.parent, file.root_directory, self._settings.smallest_picture)
            with suppress(BadInput):
                files.parse_file(file, content, collector, self._options.encoding)
            self._linked_paths |= collector.used_paths

    def _choose_encoding(self, file: DocumentFile, digest: str, previous: Fingerprint) -> str | None:
        """Return the encoding of `file`. A stored encoding stays unless the file is explicit or has changed.

        A directory may mix encodings, so the option must not override those of all its files.
        """
        requested_encoding = self._options.encoding
        if not previous.digest or (requested_encoding and file.is_explicit):
            return requested_encoding
        return previous.encoding if previous.digest == digest else previous.encoding and requested_encoding

    def _save_document(
        self, file: DocumentFile, content: bytes, fingerprint: Fingerprint, stored_document: Document | None
    ) -> WriteOutcome | None:
        previous_fingerprint = Fingerprint.parse(stored_document.fingerprint if stored_document else None)
        record = previous_fingerprint.record
        # A page that is added again explicitly keeps its images from parent directories.
        is_within_previous_root = record and file.root_directory.is_relative_to(record.root_directory)
        root_directory = (
            Path(record.root_directory) if record and is_within_previous_root else file.root_directory
        )
        min_edge_pixels = 1 if file.is_explicit and file.kind == "image" else self._settings.smallest_picture
        collector = ImageCollector(file.path.parent, root_directory, min_edge_pixels)
        blocks, canonical_url = files.parse_file(file, content, collector, fingerprint.encoding)
        self._linked_paths |= collector.used_paths
        name = stored_document.name if stored_document else self._choose_name(file)
        self._result.skipped_files += [
            RowError(name, cause) for cause in dict.fromkeys(collector.skip_reasons)
        ]
        if not blocks and not stored_document:
            cause = "it is small enough to be decoration" if file.kind == "image" else "it is empty"
            self._result.skipped_files.append(RowError(file.name, cause))
            return None
        passages = split_blocks(blocks, self._settings.passage_bytes)
        identities = documents.identify_passages(passages)
        imported_url = record.url if record else None
        file_url = sanitize_text(self._build_url(file) or canonical_url or imported_url or "")
        url = self._choose_url(stored_document.url, imported_url, file_url) if stored_document else file_url
        new_record = ImportRecord(
            _get_imported_name(stored_document) if stored_document else name,
            file_url if url == file_url or imported_url is not None else None,
            documents.compute_checksum(identities),
            sanitize_text(str(root_directory)),
        )
        document = Document(
            name, url, sanitize_text(str(file.path)), str(replace(fingerprint, record=new_record))
        )
        should_replace = partial(self._should_replace, identities, previous_fingerprint, fingerprint)
        outcome = documents.save_document(
            self._database, self._collection, document, passages, should_replace
        )
        self._by_name[name] = document
        return outcome

    def _choose_url(self, stored_url: str, imported_url: str | None, file_url: str) -> str:
        """Return `file_url`, unless it is empty or `stored_url` may have been set by SQL."""
        if imported_url is None:
            is_imported = bool(self._options.base_url or not stored_url)
        else:
            is_imported = stored_url == imported_url
        return file_url if file_url and (is_imported or self._options.replace) else stored_url

    def _should_replace(
        self,
        identities: set[PassageIdentity],
        previous: Fingerprint,
        fingerprint: Fingerprint,
        rows: StoredPassages,
    ) -> bool:
        """Return whether the file's passages replace the stored `rows`. Raise BadInput if both have changed."""
        stored_identities = {identity for _, identity in rows}
        if self._options.replace or stored_identities == identities:
            return True
        if previous.record:
            is_row_edited = documents.compute_checksum(stored_identities) != previous.record.checksum
            is_file_edited = documents.compute_checksum(identities) != previous.record.checksum
        elif is_file_edited := fingerprint.source != previous.source:
            # Without a record, the only trace of SQL is two passages at one position, which no import writes.
            is_row_edited = len({position for position, _ in rows}) < len(set(rows))
        else:
            # The file is unchanged, so only its images can account for a difference.
            is_row_edited = any(not identity.image for identity in stored_identities ^ identities)
        if is_row_edited and is_file_edited:
            raise BadInput(
                "both the file and its stored passages have changed: --replace discards the stored changes"
            )
        if not is_row_edited and not identities:
            raise BadInput("it is now empty, so its stored passages are kept: --replace deletes them")
        return not is_row_edited

    def _relocate_document(self, file: DocumentFile, digest: str) -> Document | None:
        """Reassign to `file` the document with this `digest` whose file is missing. Return it, or None."""
        name = file.name if file.name in self._missing_origins else None
        if not name or _get_digest(self._by_name[name]) != digest:
            name = self._missing_by_digest.pop(digest, None)
        if not name or not self._missing_origins.pop(name, None):
            return None
        previous_document = self._by_name.pop(name)
        relocated_document = replace(previous_document, origin=sanitize_text(str(file.path)))
        if name == _get_imported_name(previous_document):  # a name that was set by SQL stays
            fingerprint = Fingerprint.parse(previous_document.fingerprint)
            new_name = self._choose_name(file)
            record = fingerprint.record and replace(fingerprint.record, name=new_name)
            relocated_document = replace(
                relocated_document, name=new_name, fingerprint=str(replace(fingerprint, record=record))
            )
        documents.update_document(self._database, self._collection, name, relocated_document)
        self._by_name[relocated_document.name] = relocated_document
        return relocated_document

    def _choose_name(self, file: DocumentFile) -> str:
        """Return `file.name`, prefixed with as many parent directories as make it unique in the collection."""
        name: str = sanitize_text(file.name)
        if origin := self._missing_origins.get(name):
            cause = f"the name belongs to {origin}, which is missing; `kb delete --document` deletes that document"
            self._result.skipped_files.append(RowError(name, cause))
        parent_names = list(
            file.root_directory.parts[1:] if file.is_explicit else file.root_directory.parts[1:-1]
        )
        while name in self._by_name:
            name = f"{sanitize_text(parent_names.pop()) if parent_names else '_'}/{name}"
        return name

    def _build_url(self, file: DocumentFile) -> str:
        if not self._options.base_url:
            return ""
        relative_path = (
            file.name if file.is_explicit else file.name.removeprefix(f"{file.root_directory.name}/")
        )
        return f"{self._options.base_url.rstrip('/')}/{quote(os.fsencode(relative_path))}"


def _get_digest(document: Document) -> str:
    return Fingerprint.parse(document.fingerprint).digest


def _get_imported_name(document: Document) -> str:
    """Return the name that an import gave `document`. Without a record, "" if its name is not its file's."""
    if record := Fingerprint.parse(document.fingerprint).record:
        return record.name
    return document.name if Path(document.name).name == Path(document.origin or "").name else ""


def _may_link_images(file: DocumentFile, content: bytes) -> bool:
    """Return whether `file` may link images, which can change while it does not. A NUL indicates UTF-16."""
    return file.kind in ("markdown", "html") and bool(re.search(rb"(?i)<img|!\[|\0", content))


def _is_missing(origin: str) -> bool:
    """Return whether `origin` does not exist. An inaccessible path does not count as missing."""
    try:
        Path(origin).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
