"""List the recordings of an archive, and read their metadata and short segments of their audio."""

import contextlib
import errno
import math
import os
import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from streamspot.archive.timestamps import infer_start_time
from streamspot.audio.blocks import Block
from streamspot.audio.clips import list_audio_files
from streamspot.audio.sources.file import AudioFile
from streamspot.audio.sources.tracks import FILE_BUFFERING
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.messages import Hit
from streamspot.settings import Settings, StreamSettings
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError, SettingsError
from streamspot.util.times import parse_seconds, parse_time
from streamspot.util.urls import redact_path

_MAX_SKIP_SAMPLES = 3 * RATE_HZ  # decoding this much is faster than a seek
_SEGMENT_BLOCK_S = 0.5
_CLIP_MARGIN_S = 2.0
_MAX_CLIP_S = 30.0

type Bound = datetime | float | None  # a number is an offset in seconds into each recording


@dataclass(frozen=True)
class Span:
    """A time range. Each bound is a clock time, an offset in seconds, or None for no limit."""

    since: Bound = None
    until: Bound = None

    @classmethod
    def parse(cls, since: str | None, until: str | None, zone: tzinfo | None) -> Span:
        """Parse the values of --from and --to. `zone` applies to clock times without a zone."""
        return cls(_parse_bound(since, zone), _parse_bound(until, zone))

    def __post_init__(self) -> None:
        match self.since, self.until:
            case datetime() as since, datetime() as until:
                is_empty = since >= until
            case int() | float() as since_s, int() | float() as until_s:
                is_empty = since_s >= until_s
            case _:
                is_empty = False
        if is_empty:
            raise SettingsError(f"--to ({self.until}) must be later than --from ({self.since})")

    def find_error(self, name: str, start: datetime | None) -> str | None:
        """Return an error message if the span cannot apply to a recording with this `start`."""
        if not start and any(isinstance(bound, datetime) for bound in (self.since, self.until)):
            return f"{name} has no clock time to compare with --from or --to"
        return None

    def to_offsets(self, start: datetime | None) -> tuple[float, float]:
        """Return the bounds in seconds from `start`, or (0, 0) if `find_error` has an error."""
        if self.find_error("", start):
            return 0, 0

        def to_offset(bound: Bound, default_s: float) -> float:
            if isinstance(bound, datetime):
                assert start
                # Subtracting two datetimes of one zone would ignore daylight saving changes.
                return bound.timestamp() - start.timestamp()
            return default_s if bound is None else bound

        return max(to_offset(self.since, 0), 0), to_offset(self.until, math.inf)

    def overlaps(self, start: datetime | None, duration_s: float) -> bool:
        since_s, until_s = self.to_offsets(start)
        return since_s < min(until_s, duration_s)


def _parse_bound(text: str | None, zone: tzinfo | None) -> Bound:
    if text is None:
        return None
    text = text.strip()
    offset_s = parse_seconds(text)
    if offset_s is None or re.match(r"\d{8}", text):  # eight digits are a date, such as 20270104
        return parse_time(text, zone)
    if ":" in text and not text.startswith("+"):
        raise SettingsError(
            f"{text!r} is ambiguous: write +{text} for an offset in the recording, "
            f"or '2027-01-04 {text}' for a clock time"
        )
    return offset_s


class Recording(msgspec.Struct, frozen=True):
    """One file of an archive. Its encoded field names are part of the index format."""

    path: Path
    size: int = 0  # in bytes
    modified_ns: int = msgspec.field(default=0, name="changed_ns")
    duration_s: float = msgspec.field(default=0.0, name="seconds")
    start: datetime | None = None  # the clock time of the first sample
    seekable: bool = msgspec.field(default=False, name="seeks")  # whether seeking is accurate
    channel: int | None = None
    gain_db: float = 0.0
    warning: str | None = msgspec.field(default=None, name="remark")  # why `start` is uncertain
    problem: str | None = None  # why some or all of the audio could not be decoded
    lost_s: float = 0.0  # corrupt audio, counted only if decoding reached the end of the file
    duration_is_estimate: bool = False
    is_continuation: bool = False  # whether it starts where another file of its camera ends
    next_paths: tuple[Path, ...] = ()  # the files that hold the next seconds after its end
    track: int | None = None

    @property
    def name(self) -> str:
        return redact_path(self.path)

    @property
    def source(self) -> StreamSettings:
        return StreamSettings(os.fspath(self.path), self.channel, self.gain_db, track=self.track)

    def has_same_options(self, other: Recording) -> bool:
        """Return whether both recordings are decoded with the same track, channel and gain."""
        return replace(self.source, source=other.source.source) == other.source

    def has_same_content(self, other: Recording) -> bool:
        """Return whether both files have the same size and modification time."""
        return (self.size, self.modified_ns) == (other.size, other.modified_ns)

    def is_unchanged(self) -> bool:
        """Return whether the file still exists with the same size and modification time."""
        try:
            status = self.path.stat()
        except OSError:
            return False
        return (status.st_size, status.st_mtime_ns) == (self.size, self.modified_ns)

    def locate_hit(self, hit: Hit) -> Hit:
        """Return `hit` with this recording's name and, if `start` is known, its clock time.

        If `hit` starts in the preceding file, only its part in this recording is kept.
        """
        start_s = max(hit.start, 0)
        time = self.start + timedelta(seconds=start_s) if self.start else None
        return replace(hit, stream=self.name, time=time, start=start_s, peak=max(hit.peak, 0))


@dataclass(frozen=True)
class Archive:
    """Files and directories of recordings, with the options for processing them.

    `start` is the clock time of the first sample, and requires that there is only one recording.
    """

    paths: Iterable[str | os.PathLike[str]]
    settings: Settings = field(default_factory=Settings)
    start: datetime | None = None
    span: Span = field(default_factory=Span)
    channel: int | None = None
    gain_db: float = 0.0
    track: int | None = None

    def __post_init__(self) -> None:
        # Iterating over a single string would yield "/" and so scan the root directory.
        is_single_path = isinstance(self.paths, str | os.PathLike)
        object.__setattr__(self, "paths", (self.paths,) if is_single_path else tuple(self.paths))

    def list_recordings(self) -> list[Recording]:
        """Return each file once, without opening it. An inaccessible path has a `problem`."""
        recordings: dict[str, Recording] = {}
        for path in self.paths:
            for recording in self._walk_path(Path(path)):
                recordings.setdefault(os.path.realpath(recording.path), recording)
        if self.start and len(recordings) > 1:
            raise SettingsError(f"--start requires one recording, but there are {len(recordings)}")
        return list(recordings.values())

    def read_metadata(self, recording: Recording) -> Recording:
        """Return `recording` with its start time, duration and seekability, or with a `problem`."""
        if recording.problem:
            return recording
        try:
            file = AudioFile(recording.source)
            header = file.read_header()
            start: datetime | None
            if self.start:
                start = self.start.astimezone(UTC)
                warning = None
            else:
                start, warning = infer_start_time(recording.path, header.tags, self.settings)
            recording = replace(
                recording,
                start=start,
                warning=f"{recording.name}: {warning}" if warning else None,
                seekable=header.seekable,
            )
            if span_error := self.span.find_error(recording.name, start):
                return replace(recording, problem=span_error)
            since_s, _ = self.span.to_offsets(start)
            duration_s = header.duration_s
            # An estimated duration must never exclude a recording from the span.
            if not duration_s or (header.duration_is_estimate and duration_s <= since_s):
                return replace(recording, duration_s=file.measure_duration_s())
            return replace(
                recording, duration_s=duration_s, duration_is_estimate=header.duration_is_estimate
            )
        except AudioError as error:
            return replace(recording, problem=str(error))

    def _walk_path(self, root: Path) -> Iterator[Recording]:
        errors: list[OSError] = []
        paths = list_audio_files(root, errors.append) if root.is_dir() else [root]
        if not (paths or errors):
            yield Recording(root, problem=f"{redact_path(root)} contains no recordings")
        for path in paths:
            try:
                status = path.stat()
            except OSError as error:
                # A symlink loop inside a directory cannot be a recording, so it is not an error.
                if error.errno != errno.ELOOP or path == root:
                    errors.append(error)
                continue
            yield Recording(
                path,
                status.st_size,
                status.st_mtime_ns,
                channel=self.channel,
                gain_db=self.gain_db,
                track=self.track,
            )
        for os_error in errors:
            message = f"{redact_path(os_error.filename)}: {str(os_error.strerror).lower()}"
            yield Recording(Path(os_error.filename), problem=message)


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Normalize `path` without resolving symlinks, whose names may contain the clock time."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def read_blocks(
    recording: Recording,
    start_s: float,
    *,
    seek: bool = True,
    block_s: float = FILE_BUFFERING.block_s,
) -> Generator[Block]:
    """Yield the audio from `start_s` on. If a seek fails, decode from the start of the file."""
    file = AudioFile(recording.source, start_s=start_s, seek=seek, block_s=block_s)
    has_audio = False
    try:
        with contextlib.closing(file.blocks()) as blocks:
            for block in blocks:
                has_audio = True
                yield block
    except AudioError:
        if has_audio or not seek:
            raise
        yield from read_blocks(recording, start_s, seek=False, block_s=block_s)


class SegmentReader:
    """Reads short segments that start in one recording, as a context manager.

    Read them in order of time: an unseekable file is decoded from its start to go backward.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._blocks: Generator[Block] | None = None
        self._buffer: Float32Array = np.empty(0, np.float32)
        self._buffer_end = 0  # the sample offset that follows the buffer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, start_s: float, end_s: float) -> Float32Array:
        """Return the samples from `start_s` to `end_s`, or fewer at the end of the audio."""
        start = to_samples(max(start_s, 0))
        end = to_samples(end_s)
        is_behind = start < self._buffer_end - len(self._buffer)
        is_far_ahead = start > self._buffer_end + _MAX_SKIP_SAMPLES
        seekable = self._recording.seekable
        if not self._blocks or is_behind or (is_far_ahead and seekable):
            self.close()
            self._blocks = self._read_blocks(start / RATE_HZ)
            self._buffer = self._buffer[:0]
            self._buffer_end = start
        while self._buffer_end < end and (block := next(self._blocks, None)):
            self._buffer = np.concatenate((self._slice_buffer(start), block.samples))
            self._buffer_end += len(block.samples)
        return self._slice_buffer(start)[: end - start]

    def read_clip(self, hit: Hit) -> tuple[Float32Array, float]:
        """Return the samples around `hit`, and the offset of its start in them, in seconds."""
        start_s = max(hit.start - _CLIP_MARGIN_S, 0)
        samples = self.read(start_s, min(hit.end + _CLIP_MARGIN_S, start_s + _MAX_CLIP_S))
        if not len(samples):
            raise AudioError(f"{self._recording.name} was truncated after it was processed")
        return samples, hit.start - start_s

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()

    def _read_blocks(self, start_s: float) -> Generator[Block]:
        recording = self._recording
        yield from read_blocks(
            recording, start_s, seek=recording.seekable, block_s=_SEGMENT_BLOCK_S
        )
        with contextlib.suppress(AudioError):  # those files may have been deleted
            for path in recording.next_paths:
                yield from read_blocks(replace(recording, path=path), 0, block_s=_SEGMENT_BLOCK_S)

    def _slice_buffer(self, start: int) -> Float32Array:
        """Return the buffered samples from the sample offset `start` onward."""
        return self._buffer[max(start - self._buffer_end + len(self._buffer), 0) :]
