"""Decide which recordings an index lacks, and add them."""

import dataclasses
import logging
import os
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from streamspot.archive.embeddings import Embeddings, compute_embeddings
from streamspot.archive.index_store import IndexEntry, IndexStore
from streamspot.archive.joins import Joiner
from streamspot.archive.recordings import Archive, Recording, Span
from streamspot.archive.scheduler import Effort, schedule_recordings

_log = logging.getLogger(__name__)


@dataclass
class UpdateSummary:
    """The numbers of recordings that `ArchiveIndex.update` handled, and its error messages."""

    indexed_count: int = 0
    unchanged_count: int = 0
    removed_count: int = 0
    errors: list[str] = field(default_factory=list)


class IndexUpdate:
    """One update of a locked `store`. The paths of `archive` must be absolute."""

    def __init__(self, store: IndexStore, archive: Archive, effort: Effort) -> None:
        self.summary = UpdateSummary()
        self._store = store
        self._archive = archive
        self._effort = effort

    def synchronize(self) -> None:
        """Make the entries match the files of the archive, and migrate all other outdated ones."""
        files = {file.path: file for file in self._archive.list_recordings()}
        # A missing or empty directory may be an unmounted disk, so its recordings are kept.
        unavailable_paths = {path for path, file in files.items() if file.problem}
        self._remove_deleted(set(map(Path, self._archive.paths)) - unavailable_paths)
        self._update_files(files)
        outdated = (entry.recording for entry in self._store.list_outdated())
        self.migrate(recording for recording in outdated if recording.path not in files)

    def migrate(self, outdated: Iterable[Recording]) -> None:
        """Index those of `outdated` whose files exist, with their stored start time and options."""
        pending = []
        for stored in map(_clear_errors, outdated):
            if stored.is_unchanged():
                pending.append(stored)
            elif os.path.isfile(stored.path):  # noqa: PTH113
                status = stored.path.stat()
                file = replace(stored, size=status.st_size, modified_ns=status.st_mtime_ns)
                pending.append(_inherit_start_time(Archive(()).read_metadata(file), stored))
        if not pending:
            return
        _log.warning("the encoders have changed; recordings to index again: %d", len(pending))
        recordings = {entry.recording.path: entry.recording for entry in self._store.iter_entries()}
        recordings |= {recording.path: recording for recording in pending}
        joiner = Joiner(recordings.values(), self._archive.settings, lambda recording: recording)
        self._add_recordings(pending, joiner)

    def _remove_deleted(self, roots: set[Path]) -> None:
        """Remove the recordings under `roots` whose files no longer exist."""
        for path in self._store.list_paths():
            if roots.isdisjoint(path.parents):
                continue
            try:
                path.stat()
            except FileNotFoundError, NotADirectoryError:
                self._store.delete_recording(path)
                self.summary.removed_count += 1
            except OSError:
                pass  # `Archive.list_recordings` has reported this error

    def _update_files(self, files: dict[Path, Recording]) -> None:
        """Index each of `files` that is new, changed or outdated, and the files next to those."""
        metadata = {}  # of the files that need not be opened for it
        unchanged_paths = set()
        for entry in list(self._store.iter_entries()):
            path = entry.recording.path
            if path not in files:
                metadata[path] = entry.recording
                unchanged_paths.add(path)
            elif recording := self._reuse_metadata(entry, files[path]):
                metadata[path] = recording
                if self._has_valid_rows(entry, recording):
                    unchanged_paths.add(path)

        def read_metadata(file: Recording) -> Recording:
            if file.path in metadata:
                return _clear_errors(metadata[file.path])
            return self._archive.read_metadata(file)

        recordings = files | metadata
        joiner = Joiner(recordings.values(), self._archive.settings, read_metadata)
        pending = []
        for path, recording in recordings.items():
            if path not in unchanged_paths or (
                _has_new_context(recording, joiner, recordings) and recording.is_unchanged()
            ):
                pending.append(recording)
            elif path in files:
                self.summary.unchanged_count += 1
                if recording.problem:
                    self.summary.errors.append(recording.problem)
        span = self._archive.span
        if span != Span():
            pending = [
                recording
                for recording in map(joiner.load_recording, pending)
                if recording.problem or span.overlaps(recording.start, recording.duration_s)
            ]
        self._add_recordings(pending, joiner)

    def _reuse_metadata(self, entry: IndexEntry, file: Recording) -> Recording | None:
        """Return the stored metadata with the requested options, or None if `file` has changed."""
        recording = entry.recording
        if file.problem or not recording.has_same_content(file):
            return None
        settings = self._archive.settings
        if self._archive.start or settings.zone or settings.date_order or settings.time_pattern:
            dated_file = self._archive.read_metadata(file)
            if dated_file.start:
                recording = _inherit_start_time(recording, dated_file)
                self._store.replace_metadata(recording.path, recording)
        is_outdated = entry.fingerprints != self._store.fingerprints
        has_default_options = file.has_same_options(Recording(file.path))
        if recording.has_same_options(file) or (is_outdated and has_default_options):
            return recording
        return _inherit_start_time(self._archive.read_metadata(file), recording)

    def _has_valid_rows(self, entry: IndexEntry, recording: Recording) -> bool:
        stored = entry.recording
        if stored.problem and not stored.lost_s:  # a read error may be transient, unlike corruption
            return False
        return entry.fingerprints == self._store.fingerprints and stored.has_same_options(recording)

    def _add_recordings(self, recordings: list[Recording], joiner: Joiner) -> None:
        # A row's position is its offset in the recording, so the index cannot store a part.
        archive = dataclasses.replace(self._archive, span=Span())
        with schedule_recordings(
            compute_embeddings, Embeddings, archive, recordings, joiner=joiner, effort=self._effort
        ) as scheduled_recordings:
            for scheduled in scheduled_recordings:
                if self._store.store_recording(scheduled):
                    self.summary.indexed_count += 1
                if scheduled.recording.problem:
                    self.summary.errors.append(scheduled.recording.problem)


def _clear_errors(stored: Recording) -> Recording:
    return replace(stored, problem=None, lost_s=0)


def _inherit_start_time(recording: Recording, source: Recording) -> Recording:
    return replace(recording, start=source.start, warning=source.warning)


def _has_new_context(stored: Recording, joiner: Joiner, known_paths: Container[Path]) -> bool:
    """Return whether the rows at the start or the end of `stored` depend on other audio now."""
    linked = joiner.load_recording(stored)
    # The rows stay valid without the preceding file, which a recorder deletes when it is old.
    if linked.is_continuation and not stored.is_continuation:
        return True
    if linked.next_paths:
        return linked.next_paths[:1] != stored.next_paths[:1]
    return bool(stored.next_paths) and stored.next_paths[0] not in known_paths
