"""Distribute the chunks of many recordings to workers, and collect the results in order."""

import contextlib
import functools
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from streamspot.archive.checkpoints import CheckpointStore
from streamspot.archive.chunks import Batch, Chunk, ChunkResult, Task, process_batch, split_range
from streamspot.archive.executors import (
    Workers,
    connect_cluster_workers,
    pack_model_bundle,
    start_local_workers,
)
from streamspot.archive.joins import Joiner
from streamspot.archive.planning import BatchPlanner
from streamspot.archive.recordings import Archive, Recording
from streamspot.audio.sources.base import MIN_LOSS_S, describe_corruption
from streamspot.settings import Settings
from streamspot.spotter import Spotter
from streamspot.util.errors import SettingsError
from streamspot.util.processes import pack, unpack

CHUNK_DURATION_S = 1200
# A chunk without a seek decodes all the audio before it, so there must be few of them.
_SEQUENTIAL_CHUNK_DURATION_S = 4 * 3600
_QUEUED_BATCHES_PER_WORKER = 4

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Effort:
    """The computing resources for a scan or an index update.

    `jobs` is the number of local workers, by default one per CPU core. `scheduler` is the address
    of a Dask scheduler to use instead. `progress` receives the processed and the total file bytes.
    """

    jobs: int | None = None
    scheduler: str | None = None
    progress: Callable[[float, float], None] = lambda processed_bytes, total_bytes: None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise SettingsError(f"jobs must be at least 1, not {self.jobs}")


class ScheduledRecording[Output]:
    """A recording with an iterator over its chunks, which must be consumed before the next one.

    `recording` starts with the header's metadata. Once `iter_outputs` is exhausted, it also has
    the decoded duration and any decoding error.
    """

    def __init__(
        self,
        recording: Recording,
        results: Iterator[tuple[Chunk, ChunkResult[Output]]],
        report_progress: Callable[[float], None],
    ) -> None:
        self.recording = recording
        self._results = results
        self._report_progress = report_progress  # takes the processed bytes of this recording

    def iter_outputs(self) -> Iterator[tuple[Chunk, Output]]:
        """Yield each chunk with the task's output, in order of time."""
        recording = self.recording
        has_consistent_timestamps = True
        lost_s = 0.0
        for chunk, result in self._results:
            yield chunk, result.output
            report = result.report
            has_consistent_timestamps &= report.has_consistent_timestamps
            lost_s += report.lost_s
            if report.recording_end_s is not None:
                # After decoding to the end, the timestamps alone decide whether seeking is safe.
                recording = replace(
                    recording,
                    duration_s=report.recording_end_s,
                    problem=report.error,
                    duration_is_estimate=False,
                    seekable=True,
                )
                break
            fraction = min(chunk.end_s / max(recording.duration_s, 1), 1)
            self._report_progress(fraction * recording.size)
        if 0 < lost_s < MIN_LOSS_S:
            _log.warning("%s", describe_corruption(recording.name, lost_s))
        elif lost_s and not recording.problem:
            error = describe_corruption(recording.name, lost_s)
            recording = replace(recording, problem=error, lost_s=lost_s)
        if not has_consistent_timestamps:
            recording = replace(recording, seekable=False)
        self.recording = recording
        self._report_progress(recording.size)


@contextlib.contextmanager
def schedule_recordings[Output](
    task: Task[Output],
    output_type: type[Output],
    archive: Archive,
    recordings: Sequence[Recording],
    *,
    joiner: Joiner,
    effort: Effort,
    detector_settings: Settings | None = None,
    checkpoints: CheckpointStore | None = None,
) -> Generator[Iterator[ScheduledRecording[Output]]]:
    """Run `task` on every chunk of `recordings`, and provide them in the order of their batches.

    The task's spotter is built from `detector_settings`, or from the bundled models for None.
    """
    spotter = Spotter.from_settings(detector_settings) if detector_settings else Spotter()
    planner = BatchPlanner(joiner, archive.span, chunk_duration_s=CHUNK_DURATION_S)
    batches = planner.plan_batches(recordings)
    # Start no more workers than there are batches.
    first_batches = list(itertools.islice(batches, effort.jobs or os.process_cpu_count() or 1))
    workers_context: contextlib.AbstractContextManager[Workers | None]
    if effort.scheduler:
        workers_context = connect_cluster_workers(
            task, pack_model_bundle(detector_settings), effort.scheduler, archive.settings.cluster
        )
    elif len(first_batches) > 1:
        workers_context = start_local_workers(task, spotter, len(first_batches))
    else:
        workers_context = contextlib.nullcontext()
    total_bytes = sum(recording.size for recording in recordings)
    with workers_context as workers:
        process = functools.partial(process_batch, task, spotter)
        scheduler = _ChunkScheduler(
            planner, process, output_type, workers, checkpoints or CheckpointStore()
        )
        yield scheduler.iter_recordings(
            itertools.chain(first_batches, batches),
            lambda processed_bytes: effort.progress(processed_bytes, total_bytes),
        )


@dataclass
class _SubmittedBatch[Output]:
    future: Future[bytes] | None  # None if no worker has the batch
    fetch_results: Callable[[], list[ChunkResult[Output]]]

    @cached_property
    def results(self) -> list[ChunkResult[Output]]:
        return self.fetch_results()


class _SubmittedChunk[Output](NamedTuple):
    chunk: Chunk
    batch: _SubmittedBatch[Output]
    chunk_index: int

    def get_result(self) -> ChunkResult[Output]:
        return self.batch.results[self.chunk_index]


class _ChunkScheduler[Output]:
    """Submits batches ahead of their consumer, and repeats the chunks whose seek failed.

    Without `workers`, it calls `process` in the consumer's thread when a result is requested.
    """

    def __init__(
        self,
        planner: BatchPlanner,
        process: Callable[[bytes], bytes],
        output_type: type[Output],
        workers: Workers | None,
        checkpoints: CheckpointStore,
    ) -> None:
        self._planner = planner
        self._process = process
        self._results_type = list[ChunkResult[output_type]]  # type: ignore[valid-type]
        self._workers = workers
        self._checkpoints = checkpoints

    def iter_recordings(
        self, batches: Iterable[Batch], report_progress: Callable[[float], None]
    ) -> Iterator[ScheduledRecording[Output]]:
        completed_bytes = 0

        def report_recording_progress(processed_bytes: float) -> None:
            report_progress(completed_bytes + processed_bytes)

        groups = itertools.groupby(self._submit_ahead(batches), lambda item: item.chunk.recording)
        for recording, submitted_chunks in groups:
            results = self._iter_results(submitted_chunks)
            yield ScheduledRecording(recording, results, report_recording_progress)
            completed_bytes += recording.size

    def _submit_ahead(self, batches: Iterable[Batch]) -> Iterator[_SubmittedChunk[Output]]:
        queue: deque[list[_SubmittedChunk[Output]]] = deque()
        for batch in batches:
            queue.append(self._submit_batch(batch))
            while len(queue) >= self._get_queue_size():
                yield from queue.popleft()
        yield from itertools.chain.from_iterable(queue)

    def _get_queue_size(self) -> int:
        return _QUEUED_BATCHES_PER_WORKER * self._workers.get_count() if self._workers else 1

    def _submit_batch(self, batch: Batch) -> list[_SubmittedChunk[Output]]:
        packed_batch = _pack_batch(batch)
        future: Future[bytes] | None = None
        if packed_results := self._checkpoints.load_result(packed_batch):
            future = Future()
            future.set_result(packed_results)
        elif self._workers and not batch.chunks[0].is_empty:
            future = self._workers.submit(packed_batch)
        submitted = _SubmittedBatch(future, lambda: self._fetch_results(packed_batch, future))
        return [
            _SubmittedChunk(chunk, submitted, index) for index, chunk in enumerate(batch.chunks)
        ]

    def _fetch_results(
        self, packed_batch: bytes, future: Future[bytes] | None
    ) -> list[ChunkResult[Output]]:
        packed_results = future.result() if future else self._process(packed_batch)
        results: list[ChunkResult[Output]] = unpack(packed_results, self._results_type)
        # An error may be transient, so the next run must retry.
        if not any(result.report.error for result in results):
            self._checkpoints.save_result(packed_batch, packed_results)
        return results

    def _iter_results(
        self, submitted_chunks: Iterator[_SubmittedChunk[Output]]
    ) -> Iterator[tuple[Chunk, ChunkResult[Output]]]:
        """Yield one recording's results. After a failed seek, decode the rest without seeking."""
        previous = None
        for submitted in submitted_chunks:
            chunk = submitted.chunk
            if chunk.is_empty:
                return
            result = submitted.get_result()
            report = result.report
            if report.seek_failed or (
                previous
                and not report.matches_boundary(previous, seekable=chunk.recording.seekable)
            ):
                yield from self._process_sequentially(chunk, submitted_chunks)
                return
            yield chunk, result
            previous = report

    def _process_sequentially(
        self, first_chunk: Chunk, remaining_chunks: Iterator[_SubmittedChunk[Output]]
    ) -> Iterator[tuple[Chunk, ChunkResult[Output]]]:
        """Replace `first_chunk` and `remaining_chunks` with longer chunks that do not seek."""
        recording = first_chunk.recording
        until_s = first_chunk.end_s
        for submitted in remaining_chunks:
            until_s = submitted.chunk.end_s
            if submitted.batch.future:
                submitted.batch.future.cancel()
        ranges = split_range(
            first_chunk.start_s,
            until_s,
            duration_s=recording.duration_s,
            max_chunk_s=_SEQUENTIAL_CHUNK_DURATION_S,
        )
        chunks = (Chunk(recording, start_s, end_s, seek=False) for start_s, end_s in ranges)
        batches = (self._planner.create_batch([chunk]) for chunk in chunks)
        for submitted in self._submit_ahead(batches):
            result = submitted.get_result()
            result.report.has_consistent_timestamps = False  # the failed seek has shown this
            yield submitted.chunk, result


def _pack_batch(batch: Batch) -> bytes:
    """Pack absolute paths: a cluster worker or a resumed scan may have another directory."""

    def resolve_paths(recording: Recording) -> Recording:
        return replace(recording, path=recording.path.absolute(), next_paths=())

    chunks = [replace(chunk, recording=resolve_paths(chunk.recording)) for chunk in batch.chunks]
    preceding = list(map(resolve_paths, batch.preceding))
    following = list(map(resolve_paths, batch.following))
    return pack(Batch(chunks, preceding, following))
