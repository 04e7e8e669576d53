"""The SQLite file of an index: its format, and the transactions on it."""

import contextlib
import os
from collections.abc import Generator, Iterator
from compression import zstd
from pathlib import Path
from typing import NamedTuple

from streamspot.archive.embeddings import EmbeddingKind, Embeddings, Fingerprints
from streamspot.archive.recordings import Recording
from streamspot.archive.scheduler import ScheduledRecording
from streamspot.storage.locks import lock_file
from streamspot.storage.sqlite import Schema, translate_errors
from streamspot.util.errors import StorageError
from streamspot.util.processes import pack, unpack

# `encoder` is the text of `Fingerprints`, and `about` is a `Recording` as MessagePack. `parts` has
# one row for each chunk and each field of `Embeddings`. Its `kind` is the name of that field,
# followed by `_COMPRESSED_SUFFIX` if the content is compressed with Zstandard.
_TABLES = """
CREATE TABLE recordings (
    id INTEGER PRIMARY KEY, path BLOB NOT NULL UNIQUE, encoder TEXT NOT NULL, about BLOB NOT NULL
);
CREATE TABLE parts (recording INTEGER NOT NULL, kind TEXT NOT NULL, content BLOB NOT NULL);
CREATE INDEX parts_of ON parts (recording, kind);
"""
_SCHEMA = Schema("index", b"spoi", 1, _TABLES, "WAL")
_COMPRESSED_SUFFIX = ".zst"
# Decompression slows down a word search, so word rows are compressed only for short recordings,
# where SQLite's partly filled pages would otherwise take the index above 15 MB per hour.
_SHORT_RECORDING_S = 60
_DURATION_TOLERANCE_S = 1.0  # between two versions of the decoder


class IndexEntry(NamedTuple):
    recording_id: int
    recording: Recording
    fingerprints: Fingerprints  # of the encoders that processed the recording


class IndexStore:
    """An open index file. `fingerprints` are those of the current encoders.

    Call the methods that write only within `lock_for_update`.
    """

    def __init__(self, path: Path, fingerprints: Fingerprints, *, create: bool) -> None:
        self.path = path
        self.fingerprints = fingerprints
        self._database = _SCHEMA.connect(path, create=create)

    def close(self) -> None:
        self._database.close()

    def iter_entries(self) -> Iterator[IndexEntry]:
        return self._select_entries("TRUE")

    def list_outdated(self, kind: EmbeddingKind | None = None) -> list[IndexEntry]:
        """Return the entries whose embeddings of `kind`, or of any kind, have another encoder."""
        entries = self._select_entries("encoder != ?", str(self.fingerprints))
        return [entry for entry in entries if not entry.fingerprints.match(self.fingerprints, kind)]

    def find_recording(self, path: Path) -> Recording | None:
        entries = list(self._select_entries("path = ?", bytes(path)))
        return entries[0].recording if entries else None

    def list_paths(self) -> list[Path]:
        rows = self._database.execute("SELECT path FROM recordings")
        return [Path(os.fsdecode(encoded_path)) for (encoded_path,) in rows]

    def iter_embeddings(self, recording_id: int, kind: EmbeddingKind) -> Iterator[bytes]:
        # A recording has only one of the two kinds. Sorting by it lets SQLite use `parts_of`.
        query = """
            SELECT kind, content FROM parts WHERE recording = ? AND kind IN (?, ?)
            ORDER BY kind, rowid
        """
        parameters = [recording_id, kind, kind + _COMPRESSED_SUFFIX]
        with translate_errors(self.path):
            for stored_kind, content in self._database.execute(query, parameters):
                try:
                    yield content if stored_kind == kind else zstd.decompress(content)
                except zstd.ZstdError as error:
                    raise StorageError(f"{self.path} is corrupt: {error}") from None

    @contextlib.contextmanager
    def lock_for_update(self) -> Generator[None]:
        """Wait for any other update, and release the unused disk space afterward."""
        lock_path = self.path.with_name(f".{self.path.name}.lock")
        with lock_file(lock_path, self.path), translate_errors(self.path):
            self._database.execute("PRAGMA synchronous = NORMAL")
            yield
            self._database.executescript("PRAGMA incremental_vacuum")

    def store_recording(self, scheduled: ScheduledRecording[Embeddings]) -> bool:
        """Replace the rows of a recording in one transaction; return whether it has new rows."""
        path = scheduled.recording.path
        if scheduled.recording.problem and not scheduled.recording.modified_ns:
            return False  # the path is inaccessible, so its stored rows may still be valid
        stored = self.find_recording(path)
        with self._database:
            self._delete_rows(path)
            query = "INSERT INTO recordings VALUES (NULL, ?, ?, '')"
            cursor = self._database.execute(query, [bytes(path), str(self.fingerprints)])
            is_short = scheduled.recording.duration_s < _SHORT_RECORDING_S
            for _, (words, sounds) in scheduled.iter_outputs():
                rows = [
                    (cursor.lastrowid, *_encode_part("words", words, compress=is_short)),
                    (cursor.lastrowid, *_encode_part("sounds", sounds, compress=True)),
                ]
                self._database.executemany("INSERT INTO parts VALUES (?, ?, ?)", rows)
            recording = scheduled.recording
            if stored and _is_read_failure(recording, stored):
                self._database.rollback()
                return False
            if not recording.duration_s:
                self._delete_rows(path)
                return False
            self._write_metadata(path, recording)
        return True

    def replace_metadata(self, path: Path, recording: Recording) -> None:
        """Describe the rows of `path` with `recording`, which may have another path."""
        with self._database:
            self._write_metadata(path, recording)

    def delete_recording(self, path: Path) -> None:
        with self._database:
            self._delete_rows(path)

    def _select_entries(self, condition: str, *parameters: object) -> Iterator[IndexEntry]:
        query = f"SELECT id, about, encoder FROM recordings WHERE {condition}"
        with translate_errors(self.path):
            for recording_id, packed, encoder in self._database.execute(query, parameters):
                recording = unpack(packed, Recording)
                yield IndexEntry(recording_id, recording, Fingerprints.parse(encoder))

    def _write_metadata(self, path: Path, recording: Recording) -> None:
        query = "UPDATE recordings SET path = ?, about = ? WHERE path = ?"
        self._database.execute(query, [bytes(recording.path), pack(recording), bytes(path)])

    def _delete_rows(self, path: Path) -> None:
        query = "DELETE FROM recordings WHERE path = ? RETURNING id"
        deleted_ids = self._database.execute(query, [bytes(path)]).fetchall()
        self._database.executemany("DELETE FROM parts WHERE recording = ?", deleted_ids)


def _encode_part(kind: EmbeddingKind, content: bytes, *, compress: bool) -> tuple[str, bytes]:
    """Return the values of the columns `kind` and `content`."""
    return (kind + _COMPRESSED_SUFFIX, zstd.compress(content)) if compress else (kind, content)


def _is_read_failure(recording: Recording, stored: Recording) -> bool:
    """Return whether an error kept an unchanged file from yielding the audio that is stored."""
    if not recording.problem or recording.lost_s or not recording.has_same_content(stored):
        return False
    return recording.duration_s <= max(stored.duration_s - _DURATION_TOLERANCE_S, 0)
