"""The base class of the sources that FFmpeg decodes, and a source for uploaded bytes."""

import contextlib
import io
import warnings
from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import InputContainer

from streamspot.audio.alignment import TrackAligner
from streamspot.audio.blocks import Block
from streamspot.audio.sources.base import Source
from streamspot.audio.sources.containers import get_file_size
from streamspot.audio.sources.elementary import ELEMENTARY_FORMATS, ByteClock
from streamspot.audio.sources.tracks import (
    FILE_BUFFERING,
    LIVE_BUFFERING,
    AudioPacket,
    Buffering,
    TrackDecoder,
    Tracks,
    select_tracks,
)
from streamspot.audio.timeline import MIN_GAP_S
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError

_MAX_CONSECUTIVE_CORRUPT_PACKETS = 500  # applies only to sources that never end
_RESYNC_BYTES = 60_000  # FFmpeg searches at least this far for the next packet before it fails
_MIN_RESYNC_ATTEMPTS = 16
# PyAV cannot read a track that appears later, so MPEG-TS must reuse one when its PID changes.
_DEFAULT_OPTIONS = frozendict(merge_pmt_versions="1")
# Unlike a playlist, none of these formats can refer to another file or to a URL.
_UPLOAD_FORMATS = "aac,aiff,amr,asf,au,caf,flac,matroska,mov,mp3,ogg,w64,wav"

# Each container option applies only to some formats.
warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=__name__)


def open_container(
    file: str | Path | BinaryIO, container_options: dict[str, str], **open_options: Any
) -> InputContainer:
    """Call `av.open` from this module, for which warnings about unused options are disabled."""
    container: InputContainer = av.open(
        file, "r", container_options={**_DEFAULT_OPTIONS, **container_options}, **open_options
    )
    return container


class DecodedSource(Source):
    """Demuxes and decodes the audio tracks of a container, and puts them on one timeline."""

    _seek_offset_s = 0.0  # of the first sample to yield, if `_open` seeks
    _origin_s: float | None = None  # the timestamp that corresponds to offset 0

    @abstractmethod
    def _open(self) -> InputContainer: ...

    @abstractmethod
    def _describe_error(self, error: av.FFmpegError) -> str:
        """Describe `error` without the URL."""

    def blocks(self) -> Generator[Block]:
        self._origin_s = None
        with self._translate_errors(), self._open() as container:
            tracks = self._select_tracks(container)
            buffering = self._get_buffering(container)
            decoders = {
                number: self._create_decoder(container, track, buffering)
                for number, track in tracks.items()
            }
            earlier_lost_s = 0.0
            for block in self._decode_tracks(container, tracks, decoders, buffering):
                # Not the sum: corruption usually affects the same span of all tracks.
                lost_s = max(decoder.lost_s for decoder in decoders.values())
                if lost_s != earlier_lost_s:
                    self.lost_s += lost_s - earlier_lost_s
                    earlier_lost_s = lost_s
                yield block

    @contextlib.contextmanager
    def _translate_errors(self) -> Generator[None]:
        try:
            yield
        except av.FFmpegError as error:
            if isinstance(error, TimeoutError | av.ExitError):
                raise self.create_stall_error() from None
            # FFmpeg's message contains the URL with its password, so the error is not chained.
            raise AudioError(f"{self.name}: {self._describe_error(error)}") from None

    def _select_tracks(self, container: InputContainer) -> Tracks:
        tracks = select_tracks(self.name, container, self.settings)
        # Otherwise video would be read, and its packets would hide a stall of the audio.
        for stream in container.streams:
            if stream not in tracks.values():
                stream.discard = av.stream.Discard.all
        return tracks

    def _is_recording(self, container: InputContainer) -> bool:
        return bool(container.duration)

    def _get_buffering(self, container: InputContainer) -> Buffering:
        if self._is_recording(container):  # it may still arrive in real time
            return FILE_BUFFERING._replace(block_s=LIVE_BUFFERING.block_s)
        return LIVE_BUFFERING

    def _create_decoder(
        self, container: InputContainer, track: av.AudioStream, buffering: Buffering
    ) -> TrackDecoder:
        def locate_frame(first_frame: av.AudioFrame) -> float:
            if self._origin_s is None:
                self._origin_s = self._find_origin_s(first_frame, container)
            offset_s = 0.0 if first_frame.time is None else first_frame.time - self._origin_s
            # RTP gives each track an unrelated first timestamp.
            if not -MIN_GAP_S < offset_s < self._seek_offset_s + buffering.max_gap_s:
                offset_s = 0.0
            return offset_s - self._seek_offset_s

        byte_clock = None
        if container.format.name in ELEMENTARY_FORMATS:
            byte_clock = ByteClock(self._get_file_path(), container.format.name)
        assert track.cctx
        return TrackDecoder(
            track.cctx,
            buffering,
            create_converter=self._create_converter,
            locate=locate_frame,
            byte_clock=byte_clock,
        )

    def _find_origin_s(self, first_frame: av.AudioFrame, container: InputContainer) -> float:
        """Return the timestamp of offset 0: the first frame's, or the video's if it is earlier."""
        container_start_s = (container.start_time or 0) / av.time_base
        if first_frame.time is None:
            return container_start_s
        is_late = MIN_GAP_S < first_frame.time - container_start_s < FILE_BUFFERING.max_gap_s
        return container_start_s if is_late and self._is_recording(container) else first_frame.time

    def _demux(self, container: InputContainer, *tracks: av.AudioStream) -> Iterator[AudioPacket]:
        """Yield the packets of `tracks`, also those after a span in which FFmpeg finds none."""
        path = self._get_file_path()
        file_size = get_file_size(path) if path else 0
        errors: list[av.FFmpegError] = []  # since the last packet
        while len(errors) <= file_size // _RESYNC_BYTES + _MIN_RESYNC_ATTEMPTS:
            try:
                for packet in container.demux(tracks):
                    if errors and packet.size:
                        errors.clear()
                    yield packet
                break
            except (av.InvalidDataError, av.BlockingIOError) as error:
                errors.append(error.with_traceback(None))
        if errors:
            raise errors[0]

    def _get_file_path(self) -> Path | None:
        """Return the path of the input, if it is a regular file."""
        return None

    def _check_end(
        self,
        container: InputContainer,
        tracks: Tracks,
        decoders: Mapping[int, TrackDecoder],
    ) -> None:
        """Count the audio that is missing after the last packet, if the source can detect it."""

    def _decode_tracks(
        self,
        container: InputContainer,
        tracks: Tracks,
        decoders: Mapping[int, TrackDecoder],
        buffering: Buffering,
    ) -> Iterator[Block]:
        aligner = TrackAligner(
            tracks,
            max_block_samples=to_samples(2 * buffering.block_s) + RATE_HZ,
            max_skew_samples=to_samples(buffering.max_skew_s),
        )
        numbers = {track.index: number for number, track in tracks.items()}
        corrupt_message = f"{self.name} is corrupt: its audio cannot be decoded"

        def flush_tracks() -> Iterator[Block]:
            for number, decoder in decoders.items():
                yield from aligner.push(number, decoder.flush())
            yield from aligner.flush()

        try:
            for packet in self._demux(container, *tracks.values()):
                assert packet.stream  # `stream_index` is 0 in the packets that drain a decoder
                number = numbers[packet.stream.index]
                decoder = decoders[number]
                if items := decoder.push(packet):
                    yield from aligner.push(number, items)
                elif decoder.consecutive_errors > _MAX_CONSECUTIVE_CORRUPT_PACKETS and not (
                    self.finite or any(other.is_decoding for other in decoders.values())
                ):
                    raise AudioError(corrupt_message)
        except av.FFmpegError, AudioError:  # the audio before the error must still be processed
            yield from flush_tracks()
            raise
        if not any(decoder.timeline for decoder in decoders.values()):
            if any(decoder.consecutive_errors for decoder in decoders.values()):
                raise AudioError(corrupt_message)
            raise AudioError(f"{self.name} contains no audio")
        yield from flush_tracks()
        self._check_end(container, tracks, decoders)
        yield Block(np.empty(0, np.float32))  # so that the caller sees the final `lost_s`


class Upload(DecodedSource):
    """An untrusted audio file in memory. Decoding it cannot open any other file or URL."""

    finite = True

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(name, StreamSettings())
        self._content = content

    def _open(self) -> InputContainer:
        options = {"format_whitelist": _UPLOAD_FORMATS, "protocol_whitelist": "none"}
        return open_container(io.BytesIO(self._content), options)

    def _describe_error(self, error: av.FFmpegError) -> str:
        return "it is corrupt, or is not a WAV, MP3, FLAC, Ogg, WebM or M4A file"
