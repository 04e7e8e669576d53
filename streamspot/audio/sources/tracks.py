"""Selects the audio tracks of a container, and decodes each onto its timeline."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from streamspot.audio.blocks import Block
from streamspot.audio.conversion import Converter, concatenate_frames, validate_channel_count
from streamspot.audio.sources.base import MIN_LOSS_S
from streamspot.audio.sources.elementary import ByteClock
from streamspot.audio.timeline import MAX_DRIFT_S, MIN_GAP_S, Gap, Timeline
from streamspot.audio.units import to_samples
from streamspot.settings import StreamSettings
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError

_MAX_TRACKS = 64
_LAST_PACKET_COUNT = 8  # kept to check how a file ends
_MAX_BLOCK_SAMPLES = 1 << 21  # summed over all channels
_LEADING_FRAME_COUNT = 2  # a muxer may stretch the first frame back to the start of the video
# Short gaps also occur where a muxer joined recordings. They count as lost only if they add up to
# MIN_GAP_S within this time.
_SHORT_GAP_WINDOW_S = 10.0

type AudioPacket = av.Packet[av.AudioStream]
type Tracks = Mapping[int, av.AudioStream]  # by their number among the audio tracks, from 1
type TrackItem = Block | int  # an int is a gap of that many samples


class MissingTrackError(AudioError):
    """A container has no audio track, or not the requested one."""


class Buffering(NamedTuple):
    """How much audio a source may hold back, which trades latency for speed and accuracy."""

    block_s: float  # the target duration of a block
    lookahead_s: float  # to distinguish a gap from jitter
    max_gap_s: float  # a larger jump is a reset of the timestamps
    max_skew_s: float  # between the tracks


# A live source reconnects after a long outage, so a long jump is a step of the sender's clock.
LIVE_BUFFERING = Buffering(block_s=0.1, lookahead_s=0.3, max_gap_s=60, max_skew_s=1)
FILE_BUFFERING = Buffering(block_s=8, lookahead_s=10, max_gap_s=3600, max_skew_s=90)


def select_tracks(source_name: str, container: InputContainer, settings: StreamSettings) -> Tracks:
    """Return the tracks to decode: the one that `settings` names, or all that have a decoder."""
    tracks = dict(enumerate(_list_tracks(container), 1))
    if not tracks:
        raise MissingTrackError(f"{source_name} has no audio track")
    if settings.track is not None:
        if settings.track not in tracks:
            raise MissingTrackError(
                f"{source_name} has no audio track {settings.track}: "
                f"it has {len(tracks)}, counted from 1"
            )
        tracks = {settings.track: tracks[settings.track]}
    if len(tracks) > _MAX_TRACKS:
        raise AudioError(
            f"{source_name} has {len(tracks)} audio tracks, over the limit of {_MAX_TRACKS}"
        )
    channel_counts = {
        number: track.cctx.layout.nb_channels for number, track in tracks.items() if track.cctx
    }
    if not channel_counts:
        raise AudioError(f"{source_name}: its audio codec is unknown")
    max_channel_count = max(channel_counts.values())
    validate_channel_count(source_name, max_channel_count)
    # If no track has the requested channel, the converter reports it.
    min_channel_count = min(settings.channel or 0, max_channel_count)
    return {
        number: tracks[number]
        for number, channel_count in channel_counts.items()
        if channel_count >= min_channel_count
    }


def _list_tracks(container: InputContainer) -> list[av.AudioStream]:
    tracks = list(container.streams.audio)
    if len(tracks) < 2:
        return tracks
    match container.format.name:
        case "hls" | "dash":  # variants repeat the same audio at other bit rates
            renditions: dict[tuple[str | None, str | None], av.AudioStream] = {}
            for track in tracks:
                renditions.setdefault((track.language, track.metadata.get("comment")), track)
            return list(renditions.values())
        case "flv":  # FFmpeg creates a track for a corrupt tag that names another codec
            codec_names = [track.cctx.name if track.cctx else None for track in tracks]
            return [
                track
                for track, codec_name in zip(tracks, codec_names, strict=True)
                if codec_name == codec_names[0]
            ]
    return tracks


class TrackDecoder:
    """Turns the packets of one track into blocks and gaps, and counts the audio that is lost.

    `locate` returns the offset of the track's first frame in the output, in seconds. Audio
    at a negative offset is discarded.
    """

    def __init__(
        self,
        codec: av.AudioCodecContext,
        buffering: Buffering,
        *,
        create_converter: Callable[..., Converter],
        locate: Callable[[av.AudioFrame], float],
        byte_clock: ByteClock | None,
    ) -> None:
        self.codec = codec
        self.timeline: Timeline[av.AudioFrame] | None = None  # None until a frame is decoded
        self._byte_clock = byte_clock
        self.lost_s = 0.0
        self.consecutive_errors = 0
        self.last_packets: deque[AudioPacket] = deque(maxlen=_LAST_PACKET_COUNT)
        self._buffering = buffering
        self._create_converter = create_converter
        self._locate = locate
        self._buffer: _FrameBuffer | None = None
        self._output: list[TrackItem] = []
        self._skip_count = 0
        self._frame_count = 0
        self._released_s = 0.0
        self._unfilled_s = 0.0
        self._corrupt_s = 0.0  # already in `lost_s`, although its gap is still to come
        self._short_gaps_s = 0.0  # not yet in `lost_s`
        self._short_gap_window_end_s = -math.inf

    @property
    def is_decoding(self) -> bool:
        return self.timeline is not None and not self.consecutive_errors

    @property
    def end_timestamp_s(self) -> float:
        return self.timeline.end_timestamp_s if self.timeline else -math.inf

    @property
    def has_consistent_timestamps(self) -> bool:
        """Whether FFmpeg's timestamps give the position of every frame so far."""
        if self._byte_clock and not self._byte_clock.matches_timestamps:
            return False
        if self._unfilled_s > MAX_DRIFT_S:
            return False
        return self.timeline is None or self.timeline.matches_timestamps

    def push(self, packet: AudioPacket) -> list[TrackItem]:
        """Decode `packet`. A corrupt one is skipped."""
        self.last_packets.append(packet)
        if self._byte_clock and self._byte_clock.is_in_tag(packet):
            return []
        try:
            frames = self.codec.decode(packet if packet.size else None)
        except av.FFmpegError:
            self._skip_packet(packet)
            return []
        if self._byte_clock and (frames or not self._byte_clock.skip_tags(packet)):
            self._byte_clock.add_packet(packet)
        for frame in frames:
            self.consecutive_errors = 0
            timestamp_s = self._byte_clock.date_frame(frame) if self._byte_clock else frame.time
            timeline = self.timeline or self._start_timeline(frame)
            self._convert_items(
                timeline.push(frame, timestamp_s, frame.samples / frame.sample_rate)
            )
        return self._take_output()

    def flush(self) -> list[TrackItem]:
        if self.timeline:
            self._convert_items(self.timeline.flush())
        self._close_buffer()
        return self._take_output()

    def count_missing_audio(self, duration_s: float) -> None:
        """Add `duration_s` to `lost_s`, except what corrupt packets have already added for it."""
        counted_s = min(duration_s, self._corrupt_s)
        self._corrupt_s -= counted_s
        if duration_s > counted_s:
            self.lost_s = max(self.lost_s + duration_s - counted_s, MIN_LOSS_S)

    def _count_invalid_samples(self, duration_s: float) -> None:
        self.lost_s += duration_s

    def _skip_packet(self, packet: AudioPacket) -> None:
        if self._byte_clock and self._byte_clock.skip_tags(packet):
            return
        self.consecutive_errors += 1
        duration_s = max(float((packet.duration or 0) * (packet.time_base or 0)), MIN_LOSS_S)
        self._corrupt_s += duration_s
        self.lost_s += duration_s

    def _start_timeline(self, first_frame: av.AudioFrame) -> Timeline[av.AudioFrame]:
        offset_samples = to_samples(self._locate(first_frame))
        if offset_samples > 0:
            self._output.append(offset_samples)
        else:
            self._skip_count = -offset_samples
        self.timeline = Timeline(
            first_frame.time or 0.0,
            lookahead_s=self._buffering.lookahead_s,
            max_gap_s=self._buffering.max_gap_s,
        )
        return self.timeline

    def _convert_items(self, items: Iterable[av.AudioFrame | Gap]) -> None:
        for item in items:
            if isinstance(item, Gap):
                self._fill_gap(item.duration_s)
                continue
            # The sample rate and the channel layout can change mid-stream.
            frame_format = (item.sample_rate, item.layout.name, item.format.name)
            if not self._buffer or frame_format != self._buffer.frame_format:
                self._close_buffer()
                converter = self._create_converter(
                    rate_hz=item.sample_rate,
                    channels=item.layout.nb_channels,
                    on_invalid=self._count_invalid_samples,
                )
                self._buffer = _FrameBuffer(frame_format, item, converter, self._buffering.block_s)
            self._frame_count += 1
            self._released_s += item.samples / item.sample_rate
            if block := self._buffer.push(item):
                self._append_output(block)

    def _fill_gap(self, duration_s: float) -> None:
        is_short = duration_s < MIN_GAP_S
        if self._unfilled_s + duration_s < MIN_GAP_S:  # may be a muxer's error, with nothing lost
            self._unfilled_s += duration_s
        elif is_short and self._buffer:
            self._buffer.conceal_gap(duration_s)
        else:
            self._close_buffer()
            self._append_output(to_samples(duration_s))
        if self._frame_count < _LEADING_FRAME_COUNT:
            return
        if is_short:
            if self._released_s > self._short_gap_window_end_s:
                self._short_gap_window_end_s = self._released_s + _SHORT_GAP_WINDOW_S
                self._short_gaps_s = 0.0
            self._short_gaps_s += duration_s
            if self._short_gaps_s < MIN_GAP_S:
                return
            duration_s = self._short_gaps_s
            self._short_gaps_s = 0.0
        self.count_missing_audio(duration_s)

    def _close_buffer(self) -> None:
        if self._buffer:
            for block in self._buffer.flush():
                self._append_output(block)
            self._buffer = None

    def _append_output(self, item: TrackItem) -> None:
        if self._skip_count:
            sample_count = item if isinstance(item, int) else len(item.samples)
            skipped_count = min(self._skip_count, sample_count)
            self._skip_count -= skipped_count
            item = item - skipped_count if isinstance(item, int) else item.slice(skipped_count)
        self._output.append(item)

    def _take_output(self) -> list[TrackItem]:
        output = self._output
        self._output = []
        return output


class _FrameBuffer:
    """Collects frames of one format into blocks, since converting each frame would be slow."""

    def __init__(
        self,
        frame_format: tuple[int, str, str],
        first_frame: av.AudioFrame,
        converter: Converter,
        block_s: float,
    ) -> None:
        self.frame_format = frame_format
        self._rate_hz = first_frame.sample_rate
        self._channels = first_frame.layout.nb_channels
        self._converter = converter
        self._block_samples = min(block_s * self._rate_hz, _MAX_BLOCK_SAMPLES / self._channels)
        self._fifo = av.AudioFifo()
        self._float_resampler = av.AudioResampler("fltp", threads=1)
        self._segments: list[Float32Array] = []  # drained from the FIFO
        self._last_segment: Float32Array = np.zeros((self._channels, 1), np.float32)
        self._sample_count = 0

    def push(self, frame: av.AudioFrame) -> Block | None:
        frame.pts = None  # the FIFO rejects timestamps that are not contiguous
        self._fifo.write(frame)
        self._sample_count += frame.samples
        return self._convert_samples() if self._sample_count >= self._block_samples else None

    def conceal_gap(self, duration_s: float) -> None:
        """Fill a short gap with the mirrored audio before it, which has no step in its level."""
        self._drain_fifo()
        sample_count = round(duration_s * self._rate_hz)
        tail = self._last_segment[:, -sample_count:]
        padded = np.pad(tail, ((0, 0), (0, sample_count)), "symmetric")
        self._segments.append(padded[:, tail.shape[1] :])
        self._sample_count += sample_count

    def flush(self) -> list[Block]:
        return [self._convert_samples(), self._converter.flush()]

    def _drain_fifo(self) -> None:
        if frame := self._fifo.read():
            float_frames = self._float_resampler.resample(frame)
            self._last_segment = concatenate_frames(float_frames, self._channels)
            self._segments.append(self._last_segment)

    def _convert_samples(self) -> Block:
        self._drain_fifo()
        segments = self._segments or [self._last_segment[:, :0]]
        samples = segments[0] if len(segments) == 1 else np.concatenate(segments, axis=1)
        self._segments = []
        self._sample_count = 0
        return self._converter.push(samples.T)
