"""Divide recordings into the batches that workers process."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from streamspot.archive.chunks import LEAD_IN_S, Batch, Chunk, split_range
from streamspot.archive.joins import Joiner, take_duration
from streamspot.archive.recordings import Recording, Span

_MAX_LOOK_AHEAD_S = 600  # into the following files, to find the end of an event

_log = logging.getLogger(__name__)


class BatchPlanner:
    """Splits a long recording into chunks, and combines short consecutive ones in one batch."""

    def __init__(self, joiner: Joiner, span: Span, *, chunk_duration_s: float) -> None:
        self._joiner = joiner
        self._span = span
        self._chunk_duration_s = chunk_duration_s

    def plan_batches(self, recordings: Sequence[Recording]) -> Iterator[Batch]:
        """Yield batches in the order of `recordings`, but those of one camera in order of time.

        A recording without audio in the span gets one empty chunk.
        """
        pending_paths = {recording.path for recording in recordings}
        for recording in self._joiner.sort_by_time(recordings):
            if recording.path not in pending_paths:
                continue
            chunks = self._plan_chunks(recording)
            if chunks[0].is_whole_recording:
                chunks += self._iter_joined_chunks(chunks[0].recording, pending_paths)
                chunk_groups = [chunks]
            else:
                chunk_groups = [[chunk] for chunk in chunks]
            for planned_recording in dict.fromkeys(chunk.recording for chunk in chunks):
                pending_paths.remove(planned_recording.path)
                if planned_recording.warning:
                    _log.warning("%s", planned_recording.warning)
            yield from map(self.create_batch, chunk_groups)

    def create_batch(self, chunks: list[Chunk]) -> Batch:
        """Add the files that precede and follow `chunks`, as their context."""
        first_chunk = chunks[0]
        if first_chunk.is_empty:
            return Batch(chunks)
        preceding = []
        if first_chunk.start_s < LEAD_IN_S:
            preceding = take_duration(self._joiner.iter_preceding(first_chunk.recording), LEAD_IN_S)
        following = self._joiner.iter_following(chunks[-1].recording)
        return Batch(chunks, preceding[::-1], take_duration(following, _MAX_LOOK_AHEAD_S))

    def _iter_joined_chunks(self, first: Recording, pending_paths: set[Path]) -> Iterator[Chunk]:
        """Yield the whole recordings that continue `first`, until its batch is long enough."""
        duration_s = first.duration_s
        for successor in self._joiner.iter_following(first):
            if duration_s >= self._chunk_duration_s or successor.path not in pending_paths:
                return
            chunk, *_ = self._plan_chunks(successor)
            if not chunk.is_whole_recording:
                return
            yield chunk
            duration_s += successor.duration_s

    def _plan_chunks(self, recording: Recording) -> list[Chunk]:
        recording = self._joiner.load_recording(recording)
        since_s, until_s = self._span.to_offsets(recording.start)
        if recording.problem or since_s >= until_s or 0 < recording.duration_s <= since_s:
            return [Chunk(recording, 0, 0, seek=False)]
        if recording.is_continuation or recording.next_paths:
            # A whole recording can share a batch, which is less work than its own lead-in.
            if since_s <= LEAD_IN_S:
                since_s = 0
            if until_s >= recording.duration_s - LEAD_IN_S:
                until_s = math.inf
        ranges = split_range(
            since_s, until_s, duration_s=recording.duration_s, max_chunk_s=self._chunk_duration_s
        )
        # Only the first chunk has no predecessor that could validate its seek.
        return [
            Chunk(recording, start_s, end_s, seek=recording.seekable or index > 0)
            for index, (start_s, end_s) in enumerate(ranges)
        ]
