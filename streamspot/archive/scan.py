"""Detect keywords and sound events in all recordings of an archive."""

import bisect
import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from streamspot.archive.checkpoints import open_checkpoints
from streamspot.archive.chunks import BatchAudio
from streamspot.archive.executors import pack_model_bundle
from streamspot.archive.joins import Joiner
from streamspot.archive.recordings import Archive, Recording, Span
from streamspot.archive.scheduler import (
    Effort,
    ScheduledRecording,
    schedule_recordings,
)
from streamspot.audio.sources import open_source
from streamspot.messages import Hit, shift_hit
from streamspot.settings import DEFAULT_THRESHOLD, Settings, StreamSettings, is_file
from streamspot.spotter import Spotter, collect_hits, scan
from streamspot.util.processes import pack

_OVERLAP_S = 1.0  # adjacent chunks both report the hits that start this close to their boundary
_DUPLICATE_TOLERANCE_S = 0.1

_log = logging.getLogger(__name__)


class ScanResult(NamedTuple):
    recording: Recording
    hits: list[Hit]  # if the recording has a `problem`, only those of the decodable audio


def scan_archive(archive: Archive, effort: Effort | None = None) -> Iterator[ScanResult]:
    """Yield each recording of `archive` with its hits, which are sorted by start time.

    A hit that continues in the camera's next file belongs to the file in which it starts. After an
    interruption, the same call yields all results but processes only the missing chunks.
    """
    recordings = archive.list_recordings()
    first_path = [recording.path.absolute() for recording in recordings[:1]]
    scan_key = pack_model_bundle(archive.settings) + pack(first_path)
    with (
        open_checkpoints(scan_key) as checkpoints,
        schedule_recordings(
            _detect_hits,
            list[Hit],
            archive,
            recordings,
            joiner=Joiner(recordings, archive.settings, archive.read_metadata),
            effort=effort or Effort(),
            detector_settings=archive.settings,
            checkpoints=checkpoints,
        ) as scheduled_recordings,
    ):
        merger = _HitMerger(archive.span)
        results = map(merger.merge_hits, scheduled_recordings)
        yield from _restore_order(results, recordings)
    if checkpoints.reused_count:
        _log.warning("resumed an interrupted scan; chunks reused: %d", checkpoints.reused_count)


def is_recording(source: StreamSettings) -> bool:
    """Return whether `source` is a file or directory, rather than a stream that is read once."""
    path = Path(source.source)
    return is_file(source.source) and not (path.is_fifo() or path.is_char_device())


def scan_sources(
    sources: Iterable[StreamSettings],
    settings: Settings,
    *,
    start: datetime | None,
    span: Span,
    jobs: int | None,
    scheduler: str | None,
    progress: Callable[[float, float | None], None],
) -> Iterator[tuple[Recording | None, Iterable[Hit]]]:
    """Scan any mix of files, directories and streams in their given order.

    A stream has no `Recording`. It is read while its hits are iterated, which may raise
    `AudioError`. `start`, `span`, `jobs` and `scheduler` apply only to recordings.
    """

    def get_archive_options(source: StreamSettings) -> tuple[int | None, float, int | None] | None:
        return (source.channel, source.gain_db, source.track) if is_recording(source) else None

    name_counts: Counter[str] = Counter()

    def scan_stream(source: StreamSettings) -> Iterator[Hit]:
        opened_source = open_source(source)
        name_counts[opened_source.name] += 1
        if (count := name_counts[opened_source.name]) > 1:  # the name of a URL omits its path
            opened_source.name += f" ({count})"
        yield from scan(opened_source, Spotter.from_settings(settings), progress=progress)

    # Consecutive recordings with the same options form one archive, and so share its workers.
    for archive_options, group in itertools.groupby(sources, get_archive_options):
        if archive_options:
            paths = [source.source for source in group]
            archive = Archive(paths, settings, start, span, *archive_options)
            yield from scan_archive(archive, Effort(jobs, scheduler, progress))
        else:
            for source in group:
                yield None, scan_stream(source)


def _restore_order(
    results: Iterable[ScanResult], recordings: Iterable[Recording]
) -> Iterator[ScanResult]:
    """Yield `results` in the order of `recordings`, each as early as that order allows."""
    pending_paths = deque(recording.path for recording in recordings)
    results_by_path = {}
    for result in results:
        results_by_path[result.recording.path] = result
        while pending_paths and pending_paths[0] in results_by_path:
            yield results_by_path.pop(pending_paths.popleft())


def _detect_hits(audio: BatchAudio, spotter: Spotter) -> list[list[Hit]]:
    """Return the hits of each chunk, with times relative to its recording.

    The first chunk also gets the hits of the lead-in.
    """
    hits = list(collect_hits(audio, spotter.for_stream(""), lambda: audio.end_s + _OVERLAP_S))
    hits_by_chunk: list[list[Hit]] = [[] for _ in audio.chunks]
    for hit in hits:
        index = max(bisect.bisect(audio.starts_s, hit.start) - 1, 0)
        hits_by_chunk[index].append(
            shift_hit(hit, audio.chunks[index].start_s - audio.starts_s[index])
        )
    return hits_by_chunk


class _HitMerger:
    """Combines the hits of chunks, and removes duplicates at their boundaries and between files."""

    def __init__(self, span: Span) -> None:
        self._span = span
        # The hits that reach the start of a recording, in its time, if its predecessor is done.
        self._inherited_hits: dict[Path, list[Hit]] = {}

    def merge_hits(self, scheduled: ScheduledRecording[list[Hit]]) -> ScanResult:
        """Return the hits that overlap the span. Call this in order of time for each camera."""
        since_s, until_s = self._span.to_offsets(scheduled.recording.start)
        inherited_hits = self._inherited_hits.pop(scheduled.recording.path, None)
        hits: list[Hit] = []
        for chunk_index, (chunk, chunk_hits) in enumerate(scheduled.iter_outputs()):
            min_start_s = chunk.start_s - _OVERLAP_S
            if chunk_index == 0 and (inherited_hits is None or chunk.start_s > 0):
                min_start_s = -math.inf  # no other chunk has reported the hits of this lead-in
            previous_hits = [hit for hit in hits if hit.end > min_start_s] + (inherited_hits or [])
            for hit in chunk_hits:
                is_duplicate = any(_is_duplicate(hit, previous) for previous in previous_hits)
                if hit.start >= min_start_s and hit.end > 0 and not is_duplicate:
                    hits.append(hit)
        recording = scheduled.recording
        if recording.next_paths and since_s < recording.duration_s <= until_s:
            hits = [hit for hit in hits if hit.start < recording.duration_s]
            self._inherited_hits[recording.next_paths[0]] = [
                shift_hit(hit, -recording.duration_s)
                for hit in hits + (inherited_hits or [])
                if hit.end > recording.duration_s - _OVERLAP_S
            ]
        hits_in_span = [
            recording.locate_hit(hit) for hit in hits if hit.end >= since_s and hit.start < until_s
        ]
        return ScanResult(recording, sorted(hits_in_span, key=lambda hit: (hit.start, hit.label)))


def _is_duplicate(hit: Hit, previous: Hit) -> bool:
    overlap_s = min(hit.end, previous.end) - max(hit.start, previous.start)
    if previous.label != hit.label or overlap_s <= 0:
        return False
    # Two distinct utterances may overlap slightly, so overlap alone is not enough for keywords.
    if abs(hit.start - previous.start) <= _DUPLICATE_TOLERANCE_S:
        return True
    if overlap_s > max(hit.end - hit.start, previous.end - previous.start) / 2:
        return True
    # A later chunk may segment a long event differently.
    return hit.kind == "event" and previous.score >= DEFAULT_THRESHOLD
