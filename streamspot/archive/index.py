"""The search index of an archive: quantized embeddings in one SQLite file."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from streamspot.archive.embeddings import EmbeddingKind, Fingerprints, matches_word_rows
from streamspot.archive.index_store import IndexStore
from streamspot.archive.index_update import IndexUpdate, UpdateSummary
from streamspot.archive.recordings import Archive, Recording, Span, make_absolute
from streamspot.archive.scheduler import Effort
from streamspot.events.model import EventModel
from streamspot.util.errors import StorageError

INDEX_FILE_NAME = "index.sqlite3"

_MAX_LISTED_NAMES = 20

_log = logging.getLogger(__name__)


class ArchiveIndex:
    """An open index, as a context manager. `path` is the index file or its directory.

    Each recording is replaced in one transaction, so another process may search during an update.
    Another update waits until this one has finished.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = False) -> None:
        self.path = Path(path)
        if self.path.is_dir() or not self.path.suffix:
            self.path /= INDEX_FILE_NAME
        self.latent_encoder = EventModel.load().latent
        fingerprints = Fingerprints.compute(self.latent_encoder)
        self._store = IndexStore(self.path, fingerprints, create=create)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()

    def iter_recordings(self) -> Iterator[tuple[int, Recording]]:
        """Yield each recording with its ID, whichever encoders processed it."""
        for entry in self._store.iter_entries():
            yield entry.recording_id, entry.recording

    def find_recording(self, path: Path) -> Recording | None:
        return self._store.find_recording(make_absolute(path))

    def iter_embeddings(self, recording_id: int, kind: EmbeddingKind) -> Iterator[bytes]:
        """Yield the embeddings of each chunk in order of time, as input for `dequantize_rows`."""
        return self._store.iter_embeddings(recording_id, kind)

    def update(self, archive: Archive, effort: Effort | None = None) -> UpdateSummary:
        """Index the new and changed recordings under `archive.paths`, and remove the deleted ones.

        `archive.span` selects which recordings to index. Each of them is indexed in full.
        Recordings from other encoders are indexed again, wherever they are.
        """
        archive = dataclasses.replace(archive, paths=map(make_absolute, archive.paths))
        update = IndexUpdate(self._store, archive, effort or Effort())
        with self._store.lock_for_update():
            update.synchronize()
        if outdated := [entry.recording for entry in self._store.list_outdated()]:
            _log.warning("%s", self._describe_outdated(outdated))
        return update.summary

    def prepare_search(
        self, kind: EmbeddingKind, span: Span, effort: Effort | None = None
    ) -> list[tuple[int, Recording]]:
        """Return the recordings whose embeddings of this `kind` are current, with their IDs.

        Those in `span` that have another encoder are indexed again first. Any for which that fails
        are named in a warning, or in a `StorageError` if there is nothing else to search.
        """
        if any(os.path.isfile(item.path) for item in self._list_outdated(kind, span)):  # noqa: PTH113
            with self._store.lock_for_update():
                update = IndexUpdate(self._store, Archive(()), effort or Effort())
                update.migrate(self._list_outdated(kind, span))  # another command may have done it
            for error in update.summary.errors:
                _log.warning("%s", error)
        current = [
            (entry.recording_id, entry.recording)
            for entry in self._store.iter_entries()
            if entry.fingerprints.match(self._store.fingerprints, kind)
        ]
        if outdated := self._list_outdated(kind, span):
            if not current:
                raise StorageError(self._describe_outdated(outdated))
            _log.warning("%s", self._describe_outdated(outdated))
        return current

    def relocate_recording(self, path: Path) -> None:
        """If the file at `path` is an outdated recording that has moved, store its new path."""
        if self.find_recording(path):
            return
        file, *_ = Archive([make_absolute(path)]).list_recordings()
        for recording_id, stored, _ in self._store.list_outdated():
            is_candidate = stored.path.name == path.name and stored.has_same_content(file)
            if not is_candidate or os.path.lexists(stored.path):
                continue
            # Recorders on one schedule write files of the same name, size and modification time.
            moved = replace(stored, path=file.path)
            if matches_word_rows(moved, next(self.iter_embeddings(recording_id, "words"), b"")):
                with self._store.lock_for_update():
                    self._store.replace_metadata(stored.path, moved)
                return

    def _list_outdated(self, kind: EmbeddingKind, span: Span) -> list[Recording]:
        recordings = (entry.recording for entry in self._store.list_outdated(kind))
        return [item for item in recordings if span.overlaps(item.start, item.duration_s)]

    def _describe_outdated(self, recordings: list[Recording]) -> str:
        names = ", ".join(recording.name for recording in recordings[:_MAX_LISTED_NAMES])
        if len(recordings) > _MAX_LISTED_NAMES:
            names += f" and {len(recordings) - _MAX_LISTED_NAMES} more"
        return (
            f"{self.path} has entries from another encoder, whose files are missing or "
            f"unreadable: {names}. Restore these files, and run the command again"
        )
