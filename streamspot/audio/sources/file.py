"""Sources that read audio and video files."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer

from streamspot.audio.blocks import Block
from streamspot.audio.sources.base import MIN_LOSS_S
from streamspot.audio.sources.containers import (
    ends_mid_frame,
    ends_mid_packet,
    get_format_name,
    read_bytes,
    read_declared_duration_s,
)
from streamspot.audio.sources.decoder import DecodedSource, open_container
from streamspot.audio.sources.headerless import find_headerless_format
from streamspot.audio.sources.patches import patch_file
from streamspot.audio.sources.tracks import (
    FILE_BUFFERING,
    LIVE_BUFFERING,
    Buffering,
    MissingTrackError,
    TrackDecoder,
    Tracks,
    select_tracks,
)
from streamspot.audio.sources.transport import READ_BYTES, TransportSection, is_transport_stream
from streamspot.audio.timeline import Timeline
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError
from streamspot.util.urls import redact_path

_DURATION_TOLERANCE_S = 0.25  # a header may or may not count the codec's padding
_SEEK_PREROLL_S = 0.3  # decoded and discarded after a seek, while the decoder settles
_OGG_STREAM_START = b"OggS\0\2"  # the header of a logical stream's first page
_FORMATS_WITH_EXACT_DURATION = frozenset(
    {"aiff", "asf", "avi", "caf", "flac", "matroska", "mov", "w64", "wav"}
)
_OPTIONS_BY_SUFFIX = frozendict({
    ".avi": {"fflags": "+sortdts"},  # reads by the index, which dates the chunks after a hole
    ".flv": {"flv_full_metadata": "1"},  # includes the size of the complete file
})  # fmt: skip


class FileHeader(NamedTuple):
    """The metadata of a file, available without decoding it."""

    duration_s: float  # 0 if unknown
    tags: dict[str, str]  # with lowercase keys
    seekable: bool  # whether the format guarantees that timestamps never reset
    duration_is_estimate: bool  # whether it is derived from a bit rate or from the last timestamp


class AudioFile(DecodedSource):
    """Reads a file from `start_s` on, as fast as it decodes.

    Without `seek`, the audio before `start_s` is decoded and discarded.
    """

    def __init__(
        self,
        settings: StreamSettings,
        *,
        start_s: float = 0,
        seek: bool = False,
        block_s: float = FILE_BUFFERING.block_s,
    ) -> None:
        super().__init__(redact_path(settings.source), settings)
        self._path = Path(settings.source)
        self._start_s = start_s
        self._block_s = block_s
        self._uses_seek = seek and start_s > _SEEK_PREROLL_S
        self._decoders: list[TrackDecoder] = []
        self._section: TransportSection | None = None
        self._has_several_sections = False
        self._end_timestamp_s = -math.inf  # of the previous section

    @property
    def finite(self) -> bool:
        return self._path.is_file()  # a named pipe can deliver more audio after its end

    @property
    def has_consistent_timestamps(self) -> bool:
        """Whether a seek would reach the same audio as the decoding so far."""
        if self._has_several_sections:
            return False
        return all(decoder.has_consistent_timestamps for decoder in self._decoders)

    def read_header(self) -> FileHeader:
        with self._translate_errors(), self._open_file() as container:
            first_track, *_ = self._select_tracks(container).values()
            tags = first_track.metadata | container.metadata
            return FileHeader(
                duration_s=self.duration_s or 0,
                tags={name.lower(): value for name, value in tags.items()},
                seekable=not container.format.flags & av.format.Flags.ts_discont.value,
                duration_is_estimate=get_format_name(container) not in _FORMATS_WITH_EXACT_DURATION,
            )

    def measure_duration_s(self) -> float:
        """Sum the durations of the packets and gaps, which is much faster than decoding."""
        return sum(self._read_sections(self._measure_section))

    def blocks(self) -> Generator[Block]:
        self._decoders = []
        self._has_several_sections = False
        self._end_timestamp_s = -math.inf
        self._seek_offset_s = self._start_s if self._uses_seek else 0.0
        skip_count = to_samples(self._start_s - self._seek_offset_s)
        with contextlib.closing(self._read_sections(super().blocks)) as blocks:
            for block in blocks:
                yield block.slice(skip_count) if skip_count else block
                skip_count = max(skip_count - len(block.samples), 0)

    def ended_early(self) -> bool:
        """Return whether `blocks` may have ended before the end of the file.

        After a seek, FFmpeg stops at the end of the current stream in a chained Ogg file.
        """
        if not self._uses_seek:
            return False
        offsets = [packet.pos or 0 for track in self._decoders for packet in track.last_packets]
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(max(offsets, default=0))
            return _OGG_STREAM_START in file.read(1 << 20)
        return True

    def _read_sections[T](self, read: Callable[[], Generator[T]]) -> Generator[T]:
        """Call `read` for the file, or for each section of an MPEG-TS file that has audio."""
        if not is_transport_stream(self._path):
            yield from read()
            return
        errors = []
        has_audio = False
        offset: int | None = 0
        while offset is not None:
            section_has_audio = False
            with TransportSection(self._path, offset) as self._section:
                try:
                    with contextlib.closing(read()) as items:
                        for item in items:
                            section_has_audio = True
                            yield item
                except AudioError as error:
                    if section_has_audio or self._seek_offset_s:
                        raise
                    errors.append(error)
                    self._section.skip_to_end()
                    if not isinstance(error, MissingTrackError):
                        self.lost_s += MIN_LOSS_S
                offset = self._section.end_offset
            has_audio |= section_has_audio
            self._has_several_sections |= offset is not None
            self._seek_offset_s = 0.0
        if not has_audio:
            raise errors[0]

    def _measure_section(self) -> Generator[float]:
        timelines: dict[int, Timeline[None]] = {}
        with self._translate_errors(), self._open() as container:
            tracks = self._select_tracks(container).values()
            with contextlib.suppress(av.FFmpegError):  # decoding the file reports it later
                for packet in self._demux(container, *tracks):
                    time_base_s = float(packet.time_base or 0)
                    timestamp_s = None if packet.pts is None else packet.pts * time_base_s
                    if packet.stream_index not in timelines:
                        timelines[packet.stream_index] = Timeline(
                            timestamp_s or 0.0,
                            lookahead_s=FILE_BUFFERING.lookahead_s,
                            max_gap_s=FILE_BUFFERING.max_gap_s,
                        )
                    duration_s = (packet.duration or 0) * time_base_s
                    timelines[packet.stream_index].push(None, timestamp_s, duration_s)
        for timeline in timelines.values():
            timeline.flush()
        yield max((timeline.duration_s for timeline in timelines.values()), default=0.0)

    def _open(self) -> InputContainer:
        if self._section and not self._section.closed:
            # Otherwise FFmpeg reads the end of the file, and finds the streams of other sections.
            options = {"skip_estimate_duration_from_pts": "1"}
            container = open_container(
                self._section, options, format="mpegts", buffer_size=READ_BYTES
            )
        else:
            container = self._open_file()
        if self._seek_offset_s:
            with contextlib.ExitStack() as stack:
                self._seek_to_start(stack.enter_context(container))
                stack.pop_all()
        return container

    def _open_file(self) -> InputContainer:
        suffix = self._path.suffix.lower()
        options = _OPTIONS_BY_SUFFIX.get(suffix, {})
        if suffix == ".wav":
            # Large packets decode faster, but FFmpeg would probe 32 of them for embedded codecs.
            packet_bytes = round(16_384 * max(self._block_s, 1)) if self.finite else 1024
            options = {"max_size": str(packet_bytes), "max_probe_packets": "1"}
        format_name = None
        if headerless_format := find_headerless_format(self._path):
            format_name, options = headerless_format
        options = options | {"merge_pmt_versions": "0" if self.finite else "1"}
        # Unlike a str, a Path is never interpreted as a URL with a protocol.
        container = open_container(patch_file(self._path), options, format=format_name)
        self.duration_s = container.duration / av.time_base if container.duration else None
        return container

    def _seek_to_start(self, container: InputContainer) -> None:
        # The video is not discarded yet: FFmpeg needs its index to seek quickly.
        tracks = select_tracks(self.name, container, self.settings)
        for packet in self._demux(container, *tracks.values()):
            with contextlib.suppress(av.FFmpegError):
                if frames := packet.decode():
                    break
        else:
            raise AudioError(f"{self.name} contains no audio")
        self._origin_s = self._find_origin_s(frames[0], container)
        container.seek(round((self._origin_s + self._start_s - _SEEK_PREROLL_S) * av.time_base))

    def _find_origin_s(self, first_frame: av.AudioFrame, container: InputContainer) -> float:
        """Continue the timestamps of the previous section, unless they were reset."""
        origin_s = super()._find_origin_s(first_frame, container)
        end_s = self._end_timestamp_s
        return end_s if 0 < origin_s - end_s < FILE_BUFFERING.max_gap_s else origin_s

    def _describe_error(self, error: av.FFmpegError) -> str:
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            return str(error.strerror).lower()
        return "it is corrupt, or is not audio in a supported format"

    def _is_recording(self, container: InputContainer) -> bool:
        return True

    def _get_buffering(self, container: InputContainer) -> Buffering:
        if self.finite:
            return FILE_BUFFERING._replace(block_s=self._block_s)
        return LIVE_BUFFERING._replace(max_gap_s=FILE_BUFFERING.max_gap_s)

    def _get_file_path(self) -> Path | None:
        return self._path if self.finite else None

    def _create_decoder(
        self, container: InputContainer, track: av.AudioStream, buffering: Buffering
    ) -> TrackDecoder:
        decoder = super()._create_decoder(container, track, buffering)
        codec = decoder.codec
        # FFmpeg ignores the byte order at 24 bits, and would decode noise.
        if codec.name == "pcm_s24le" and read_bytes(self._path, 0, 4) == b"RIFX":
            decoder.codec = av.AudioCodecContext.create("pcm_s24be", "r")
            decoder.codec.sample_rate = codec.sample_rate
            decoder.codec.layout = codec.layout
        self._decoders.append(decoder)
        return decoder

    def _check_end(
        self,
        container: InputContainer,
        tracks: Tracks,
        decoders: Mapping[int, TrackDecoder],
    ) -> None:
        self._end_timestamp_s = max(decoder.end_timestamp_s for decoder in decoders.values())
        is_truncated = ends_mid_packet(container, self._path)
        declared_duration_s = max(
            read_declared_duration_s(container, track, self._path) for track in tracks.values()
        )
        # One track may end before another, so only the longest shows how much is missing.
        decoder = max(decoders.values(), key=lambda decoder: decoder.end_timestamp_s)
        missing_s = declared_duration_s - (self._end_timestamp_s - (self._origin_s or 0))
        packet_sizes = [packet.size for packet in decoder.last_packets if packet.size]
        if missing_s > _DURATION_TOLERANCE_S:
            decoder.count_missing_audio(missing_s)
        elif is_truncated or ends_mid_frame(decoder.codec.name, packet_sizes):
            decoder.count_missing_audio(MIN_LOSS_S)


class RealTimeFile(AudioFile):
    """Reads a file at `speed` times playback speed, in short blocks as from a live source."""

    def __init__(self, settings: StreamSettings, *, speed: float = 1) -> None:
        super().__init__(settings)
        self._speed = speed

    def blocks(self) -> Generator[Block]:
        block_samples = round(RATE_HZ / 20 * min(self._speed, 20))
        deadline = None
        for block in super().blocks():
            if deadline is None:  # the time needed to open the file does not count
                deadline = time.monotonic()
            for short_block in block.split(block_samples):
                deadline += len(short_block.samples) / RATE_HZ / self._speed
                time.sleep(max(0, deadline - time.monotonic()))
                yield short_block
