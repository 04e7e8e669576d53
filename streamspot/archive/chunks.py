"""Split a recording into chunks, and decode a batch of chunks for a task."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import msgspec
import numpy as np

from streamspot.archive.recordings import Recording, read_blocks
from streamspot.audio.blocks import Block
from streamspot.audio.sources.file import AudioFile
from streamspot.audio.units import RATE_HZ, compute_envelope_dbfs, to_samples
from streamspot.spotter import Spotter
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError
from streamspot.util.processes import pack, unpack

# A multiple of every stage's hop, so that a chunk has the same frames as a continuous stream.
_ALIGNMENT_S = 20
LEAD_IN_S = 60  # no stage depends on audio older than this
_BOUNDARY_SAMPLES = 20 * RATE_HZ  # the audio before a boundary that validates a seek
_ENVELOPE_HOP_SAMPLES = RATE_HZ // 50
_FLAT_ENVELOPE_DB = 0.1


class Chunk(msgspec.Struct, frozen=True):
    """The part of a recording from `start_s` to `end_s`, which may be infinite.

    If `seek` is false, the decoder reaches the chunk by decoding from the start of the file.
    """

    recording: Recording
    start_s: float
    end_s: float
    seek: bool

    @property
    def is_empty(self) -> bool:
        return self.end_s <= self.start_s

    @property
    def is_whole_recording(self) -> bool:
        return self.start_s == 0 and self.end_s == math.inf

    @property
    def decode_start_s(self) -> int:
        """The offset at which decoding starts, which includes the lead-in."""
        return max(int(self.start_s // _ALIGNMENT_S * _ALIGNMENT_S) - LEAD_IN_S, 0)


class Batch(msgspec.Struct, frozen=True):
    """One chunk, or several whole recordings that are consecutive, processed as one stream.

    `preceding` and `following` are the adjacent files of the same camera, in order of time.
    """

    chunks: list[Chunk]
    preceding: list[Recording] = []
    following: list[Recording] = []


class DecoderReport(msgspec.Struct):
    """The diagnostics from decoding one chunk."""

    start_envelope_dbfs: list[float] = []  # of the audio just before the chunk's start
    end_envelope_dbfs: list[float] = []  # of the audio just before the chunk's end
    recording_end_s: float | None = None  # set only if the recording ends within the chunk
    has_consistent_timestamps: bool = True
    seek_failed: bool = False  # the seek may be the reason why decoding stopped
    lost_s: float = 0.0
    error: str | None = None

    def matches_boundary(self, previous: DecoderReport, *, seekable: bool) -> bool:
        """Return whether this chunk's seek reached the audio on which `previous` ended."""
        actual = np.array(self.start_envelope_dbfs)
        expected = np.array(previous.end_envelope_dbfs)
        if not len(actual) or len(actual) != len(expected):
            return False
        has_reliable_timestamps = seekable and previous.has_consistent_timestamps
        if np.ptp(expected) < _FLAT_ENVELOPE_DB and not has_reliable_timestamps:
            return False  # any two silences match, so a match would prove nothing
        tolerance_db = 0.01 + 0.4 * np.abs(np.diff(expected)).mean()
        return bool(np.abs(actual - expected).mean() <= tolerance_db)


class ChunkResult[Output](msgspec.Struct):
    output: Output
    report: DecoderReport


class BatchAudio:
    """Iterates over the audio of a batch, with its lead-in and the audio after its end.

    The exact duration of a file is known only after decoding, so the attributes are updated during
    the iteration. Their times are in seconds from the first sample.
    """

    def __init__(self, batch: Batch) -> None:
        self.chunks = batch.chunks
        self.reports = [DecoderReport() for _ in batch.chunks]
        self.starts_s: list[float] = []  # of each chunk that has been reached
        self.end_s = math.inf  # of the last chunk
        self._batch = batch
        self._decoded_samples = 0
        self._blocks = self._decode_batch()

    def __iter__(self) -> Iterator[Block]:
        for block in self._blocks:
            self._decoded_samples += len(block.samples)
            yield block

    @property
    def decoded_s(self) -> float:
        return self._decoded_samples / RATE_HZ

    def close(self) -> None:
        self._blocks.close()

    def _decode_batch(self) -> Generator[Block]:
        batch = self._batch
        skip_s = sum(recording.duration_s for recording in batch.preceding) - LEAD_IN_S
        for recording in batch.preceding:
            yield from _decode_context(recording, max(skip_s, 0))
            skip_s = 0
        for chunk, report in zip(batch.chunks, self.reports, strict=True):
            origin_s = self.decoded_s - chunk.decode_start_s
            self.starts_s.append(origin_s + chunk.start_s)
            self.end_s = origin_s + chunk.end_s
            yield from _decode_chunk(chunk, report)
        for recording in batch.following:
            self.end_s = min(self.end_s, self.decoded_s)
            yield from _decode_context(recording, 0)


# A task reads the audio at least up to `BatchAudio.end_s`, and returns one output for each chunk.
# It must be a module-level function, so that a worker can import it.
type Task[Output] = Callable[[BatchAudio, Spotter], list[Output]]


def split_range(
    start_s: float, end_s: float, *, duration_s: float, max_chunk_s: float
) -> Iterator[tuple[float, float]]:
    """Return the (start_s, end_s) of chunks of about equal length.

    The recording's `duration_s` may be an estimate, so the last chunk always extends to `end_s`.
    """
    length_s = max(min(end_s, duration_s) - start_s, 0)
    chunk_count = max(math.ceil(length_s / max_chunk_s - 0.01), 1)
    boundaries_s = [
        round((start_s + length_s * index / chunk_count) / _ALIGNMENT_S) * _ALIGNMENT_S
        for index in range(1, chunk_count)
    ]
    return zip([start_s, *boundaries_s], [*boundaries_s, end_s], strict=True)


def process_batch(task: Task[Any], spotter: Spotter, packed_batch: bytes) -> bytes:
    """Run `task` on a `Batch`, and return its list of `ChunkResult`. Both are MessagePack."""
    with contextlib.closing(BatchAudio(unpack(packed_batch, Batch))) as audio:
        outputs = task(audio, spotter)
    return pack(list(map(ChunkResult, outputs, audio.reports, strict=True)))


class _BoundaryBuffer:
    """Collects the `_BOUNDARY_SAMPLES` samples that precede `boundary_s`."""

    def __init__(self, boundary_s: float) -> None:
        self._boundary_s = boundary_s
        self._segments: list[Float32Array] = []

    def push(self, samples: Float32Array, offset_samples: int) -> None:
        if self._boundary_s == math.inf:
            return
        stop = to_samples(self._boundary_s) - offset_samples
        if stop > 0:
            self._segments.append(samples[max(stop - _BOUNDARY_SAMPLES, 0) : stop].copy())

    def compute_envelope(self) -> list[float]:
        if not any(map(len, self._segments)):
            return []
        envelope = compute_envelope_dbfs(np.concatenate(self._segments), _ENVELOPE_HOP_SAMPLES)
        return [float(level_dbfs) for level_dbfs in envelope]


def _decode_context(recording: Recording, start_s: float) -> Generator[Block]:
    """Yield the blocks of an adjacent file. The batch that contains it reports its errors."""
    # The seek need not be accurate: only the distance to the end of the file matters.
    blocks = read_blocks(recording, start_s)
    with contextlib.suppress(AudioError), contextlib.closing(blocks):
        yield from blocks


def _decode_chunk(chunk: Chunk, report: DecoderReport) -> Generator[Block]:
    """Yield blocks and fill in `report`. An `AudioError` is recorded there, not raised."""
    file = AudioFile(chunk.recording.source, start_s=chunk.decode_start_s, seek=chunk.seek)
    start_buffer = _BoundaryBuffer(chunk.start_s)
    end_buffer = _BoundaryBuffer(chunk.end_s)
    first_sample = to_samples(chunk.decode_start_s)
    offset_samples = first_sample
    previous_lost_s = 0.0
    try:
        with contextlib.closing(file.blocks()) as blocks:
            for block in blocks:
                start_buffer.push(block.samples, offset_samples)
                end_buffer.push(block.samples, offset_samples)
                block_start_s = offset_samples / RATE_HZ
                offset_samples += len(block.samples)
                # Audio that is lost outside the chunk is counted by the adjacent chunks.
                if chunk.start_s <= offset_samples / RATE_HZ and block_start_s <= chunk.end_s:
                    report.lost_s += file.lost_s - previous_lost_s
                previous_lost_s = file.lost_s
                yield block
        if offset_samples / RATE_HZ <= chunk.end_s:
            report.recording_end_s = offset_samples / RATE_HZ
        report.seek_failed = file.ended_early()
    except AudioError as error:
        if chunk.seek and chunk.decode_start_s > 0:
            report.seek_failed = offset_samples == first_sample or not chunk.recording.seekable
        if offset_samples / RATE_HZ <= chunk.end_s:  # otherwise the next chunk reports the error
            report.recording_end_s = offset_samples / RATE_HZ
            report.error = str(error)
    finally:
        report.has_consistent_timestamps = file.has_consistent_timestamps
        report.start_envelope_dbfs = start_buffer.compute_envelope()
        report.end_envelope_dbfs = end_buffer.compute_envelope()
