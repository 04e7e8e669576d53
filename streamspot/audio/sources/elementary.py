"""Dates the packets of formats that store no timestamps, such as MP3, raw AAC and AC-3.

FFmpeg adds up the durations of the frames that it finds, so a corrupt span leaves no gap.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path

import av

from streamspot.audio.sources.containers import read_bytes
from streamspot.audio.timeline import MAX_DRIFT_S

ELEMENTARY_FORMATS = frozenset({"aac", "ac3", "dts", "eac3", "loas", "mp3"})
# FFmpeg joins junk to an adjacent frame. A packet above both limits contains junk.
_MAX_FRAME_BYTES = 4096
_MAX_FRAME_SIZE_RATIO = 4  # to the mean
_SIGNATURE_BYTES = 32  # identify a packet
_TAG_HEADER_BYTES = 32
_MIN_AVERAGING_S = 0.5
_WINDOW_BYTES = 1 << 18
_MAX_BYTE_RATE_ERROR = 8  # of a corrupt span, as a ratio to the file's mean
_MAX_CONSTANT_FRAME_SIZES = 3  # with and without padding, and the empty packet at the end


class _PacketLocator:
    """Finds raw AAC packets in their file. FFmpeg's offsets omit the bytes that it skips."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._omitted_bytes = 0
        self._window = b""
        self._window_offset = 0
        self._has_failed = False  # another search to the end of the file would be too slow

    def find_offset(self, packet: av.Packet[av.AudioStream]) -> int:
        expected_offset = (packet.pos or 0) + self._omitted_bytes
        content = bytes(packet)[:_SIGNATURE_BYTES]
        offset = expected_offset
        while not self._has_failed:
            index = self._window.find(content, max(offset - self._window_offset, 0))
            if index >= 0:
                self._omitted_bytes += self._window_offset + index - expected_offset
                return self._window_offset + index
            window_end = self._window_offset + len(self._window)
            offset = max(offset, window_end - len(content) + 1)
            self._window = read_bytes(self._path, offset, _WINDOW_BYTES)
            self._window_offset = offset
            self._has_failed = len(self._window) < len(content)
        return expected_offset


class ByteClock:
    """Converts the bytes between decodable packets to time, unless they are a tag.

    Without the `path` of a regular file, it uses only the packets so far.
    """

    def __init__(
        self, path: Path | None, format_name: str, get_byte_rate: Callable[[], float] | None = None
    ) -> None:
        self._skipped_s = 0.0
        self._decoded_s = 0.0
        self._first_timestamp_s = 0.0
        self.matches_timestamps = True  # whether FFmpeg agrees, so that a seek is accurate
        self.skipped_bytes = 0
        self._frame_bytes = 0
        self._frame_count = 0
        self._packet_s = 0.0  # unlike `_decoded_s`, it includes the encoder's padding
        self._path = path
        self._locator = _PacketLocator(path) if path and format_name == "aac" else None
        self._get_byte_rate = get_byte_rate or self.compute_mean_byte_rate
        if path and not get_byte_rate:
            self._get_byte_rate = functools.cache(lambda: _measure_byte_rate(path))
        self._next_offset: int | None = None  # the end of the last decodable packet, in bytes
        self._tag_end = 0

    def add_packet(self, packet: av.Packet[av.AudioStream]) -> None:
        """Add a packet that was decoded."""
        offset = packet.pos
        if offset is None:
            return
        if self._locator:
            offset = self._locator.find_offset(packet)
        size = packet.size
        junk_bytes = 0 if self._next_offset is None else offset - self._next_offset
        frame_size = size
        if size > _MAX_FRAME_BYTES and self._frame_count:
            mean_size = self._frame_bytes // self._frame_count
            if size > _MAX_FRAME_SIZE_RATIO * mean_size:
                frame_size = mean_size
                junk_bytes += size - mean_size
        if junk_bytes > 0 and not self.skip_tags(packet):
            self.skipped_bytes += junk_bytes
            self._skipped_s += junk_bytes / self._get_byte_rate()
        self._frame_bytes += frame_size
        self._frame_count += 1
        self._packet_s += float((packet.duration or 0) * packet.time_base)
        self._next_offset = offset + size

    def date_frame(self, frame: av.AudioFrame) -> float:
        """Return the timestamp of the next frame. FFmpeg's is also wrong after a change of rate."""
        reported_s = frame.time
        if not self._decoded_s:
            self._first_timestamp_s = reported_s or 0.0
        timestamp_s = self._first_timestamp_s + self._decoded_s + self._skipped_s
        self._decoded_s += frame.samples / frame.sample_rate
        if reported_s is not None and abs(timestamp_s - reported_s) > MAX_DRIFT_S:
            self.matches_timestamps = False
        return timestamp_s

    def is_in_tag(self, packet: av.Packet[av.AudioStream]) -> bool:
        """Return whether `packet` starts inside a tag, in which FFmpeg may find false frames."""
        return self._tag_end > 0 and 0 < (packet.pos or 0) < self._tag_end and not self._locator

    def skip_tags(self, packet: av.Packet[av.AudioStream]) -> bool:
        """Skip the tags after the last decoded packet, as between concatenated files, if any."""
        if self._next_offset is None:
            return False
        offset = max(self._next_offset, self._tag_end)
        while size := _parse_tag_size(self._read_tag_header(offset, packet)):
            offset += size
            self._tag_end = offset
        return offset > self._next_offset

    def _read_tag_header(self, offset: int, packet: av.Packet[av.AudioStream]) -> bytes:
        if self._path:
            return read_bytes(self._path, offset, _TAG_HEADER_BYTES)
        index = offset - (packet.pos or 0)
        return bytes(packet)[index : index + _TAG_HEADER_BYTES] if index >= 0 else b""

    def compute_mean_byte_rate(self) -> float:
        """Return the bytes per second of the decoded packets so far."""
        if self._packet_s < _MIN_AVERAGING_S:
            return math.inf  # a stream may start inside a frame, and nothing is lost
        return self._frame_bytes / self._packet_s


def _parse_tag_size(header: bytes) -> int:
    """Return the size in bytes of the ID3 or APE tag that starts with `header`, or 0."""
    if header.startswith(b"TAG"):
        return 128
    if header.startswith(b"ID3"):
        return 10 + sum((byte & 0x7F) << 7 * index for index, byte in enumerate(header[9:5:-1]))
    if header.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(header[12:16], "little")
    return 0


def _measure_byte_rate(path: Path) -> float:
    """Decode the whole file to estimate the bytes per second of its corrupt spans."""
    decoded_s = 0.0
    frame_sizes = set()
    with av.open(path) as container:
        clock = ByteClock(path, container.format.name, lambda: 1.0)
        declared_s = 0.0
        if container.duration_estimation_method == "stream":  # from a Xing or VBRI header
            declared_s = (container.duration or 0) / av.time_base
        for packet in container.demux(audio=0):
            with contextlib.suppress(av.FFmpegError):
                decoded_s += sum(frame.samples / frame.sample_rate for frame in packet.decode())
                clock.add_packet(packet)
                frame_sizes.add(packet.size)
    mean_rate = clock.compute_mean_byte_rate()
    has_variable_bit_rate = len(frame_sizes) > _MAX_CONSTANT_FRAME_SIZES
    if has_variable_bit_rate and declared_s > decoded_s:
        declared_rate = clock.skipped_bytes / (declared_s - decoded_s)
        # A file that is also truncated, or concatenated, may give any rate.
        if 1 / _MAX_BYTE_RATE_ERROR < declared_rate / mean_rate < _MAX_BYTE_RATE_ERROR:
            return declared_rate
    return mean_rate
