"""Inspects container files for truncation, which FFmpeg does not report."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import av
from av.container import InputContainer

SIZE_TOLERANCE_BYTES = 8000
_MAX_OGG_PAGE_BYTES = 65_307
_OGG_HEADER_BYTES = 22  # after the capture pattern and version; the last byte is the segment count
_TS_PACKET_BYTES = 188
_M2TS_PACKET_BYTES = 192  # a TS packet after a 4-byte timestamp
_TS_SYNC_BYTE = b"G"
_PS_START_CODE = b"\0\0\1"
_PS_PACK_HEADER = _PS_START_CODE + b"\xba"
_PS_END_CODE = _PS_START_CODE + b"\xb9"
_FLV_TAG_TYPES = b"\x08", b"\x09", b"\x12"  # audio, video and script data
_CODECS_WITH_CONSTANT_FRAME_SIZE = frozenset({"ac3", "dca", "eac3", "mp2", "mp2float"})
_MAX_FRAME_PADDING_BYTES = 2


def get_format_name(container: InputContainer) -> str:
    """Return the first name of the container's format, such as `mov` for `mov,mp4,m4a`."""
    return container.format.name.partition(",")[0]


def read_declared_duration_s(container: InputContainer, track: av.AudioStream, path: Path) -> float:
    """Return a lower bound on the duration of `track` in the complete file, or 0 if unknown."""
    duration_s = float((track.duration or 0) * (track.time_base or 0))
    file_size = container.size or 1
    bit_rate = track.cctx.bit_rate if track.cctx else None
    # If so, the duration comes from a header and is not FFmpeg's estimate from the file size.
    exceeds_file_size = duration_s * (bit_rate or 0) > 8 * (file_size + SIZE_TOLERANCE_BYTES)
    match get_format_name(container):
        case "flac" | "mov":
            return duration_s
        case "flv" if _parse_integer_tag(container, "filesize") > file_size:
            return (container.duration or 0) / av.time_base
        case "matroska":
            return _parse_duration_tag_s(container, track)
        case "aiff" | "au" | "mp3" | "wav" if exceeds_file_size:
            return duration_s
        case "avi" | "w64" | "wav" if (declared_size := _read_declared_size(path)) > file_size:
            return duration_s * declared_size / file_size
    return 0


def ends_mid_packet(container: InputContainer, path: Path) -> bool:
    """Return whether an Ogg, MPEG-TS, MPEG-PS or FLV file ends inside a page, packet or tag.

    These formats need not declare a duration, but truncation seldom falls exactly on a boundary.
    """
    format_name = container.format.name
    file_size = get_file_size(path)
    if format_name == "flv":
        return _ends_mid_flv_tag(path, file_size)
    checks = {"ogg": _ends_mid_ogg_page, "mpegts": _ends_mid_ts_packet, "mpeg": _ends_mid_ps_packet}
    if format_name not in checks:
        return False
    tail_offset = max(file_size - _MAX_OGG_PAGE_BYTES, 0)
    return checks[format_name](read_bytes(path, tail_offset, _MAX_OGG_PAGE_BYTES))


def ends_mid_frame(codec_name: str, packet_sizes: Sequence[int]) -> bool:
    """Return whether the last of a track's last packets is cut. Some decoders conceal that."""
    if codec_name not in _CODECS_WITH_CONSTANT_FRAME_SIZE or len(packet_sizes) < 2:
        return False
    *earlier_sizes, last_size = packet_sizes
    if codec_name.endswith("ac3") and last_size % 2:  # its frames consist of 16-bit words
        return True
    return last_size < min(earlier_sizes) - _MAX_FRAME_PADDING_BYTES


def _ends_mid_ogg_page(tail: bytes) -> bool:
    _, capture_pattern, page = tail.rpartition(b"OggS\0")
    if not capture_pattern:
        return False
    if len(page) < _OGG_HEADER_BYTES:
        return True
    segment_count = page[_OGG_HEADER_BYTES - 1]
    body_offset = _OGG_HEADER_BYTES + segment_count
    segment_sizes = page[_OGG_HEADER_BYTES:body_offset]
    return len(page) < body_offset + sum(segment_sizes)


def _ends_mid_ts_packet(tail: bytes) -> bool:
    # The distances from the end of the file at which a run of 8 sync bytes ends.
    sync_distances = [
        distance
        for packet_size in (_TS_PACKET_BYTES, _M2TS_PACKET_BYTES)
        for distance in range(1, packet_size + 1)
        if tail[-distance::-packet_size][:8] == _TS_SYNC_BYTE * 8
    ]
    return bool(sync_distances) and _TS_PACKET_BYTES not in sync_distances


def _ends_mid_ps_packet(tail: bytes) -> bool:
    offset = tail.rfind(_PS_PACK_HEADER)
    if offset < 0:
        return False
    header = tail[offset : offset + 14].ljust(14, b"\0")
    is_mpeg2 = header[4] >> 6 == 1
    offset += 14 + header[13] % 8 if is_mpeg2 else 12
    while tail.startswith(_PS_START_CODE, offset) and not tail.startswith(_PS_END_CODE, offset):
        offset += 6 + int.from_bytes(tail[offset + 4 : offset + 6])
    return offset > len(tail) or tail[offset:] in (b"\0", b"\0\0")


def _ends_mid_flv_tag(path: Path, file_size: int) -> bool:
    """Check the size field that follows every tag against the header of the last tag."""
    size_field = read_bytes(path, max(file_size - 4, 0), 4)
    if not size_field:  # a pipe
        return False
    tag_size = int.from_bytes(size_field)
    header = read_bytes(path, max(file_size - 4 - tag_size, 0), 4)
    return not (header.startswith(_FLV_TAG_TYPES) and int.from_bytes(header[1:]) + 11 == tag_size)


def _parse_integer_tag(container: InputContainer, name: str) -> int:
    text = container.metadata.get(name, "")
    return int(text) if text.isdecimal() else 0


def _parse_duration_tag_s(container: InputContainer, track: av.AudioStream) -> float:
    """Return the duration according to a Matroska track's DURATION tag, or 0 without one."""
    match = re.fullmatch(r"(\d+):(\d+):(\d+)(?:\.\d+)?", track.metadata.get("DURATION", ""))
    if not match or not container.duration:
        return 0
    tag_s = 3600 * float(match[1]) + 60 * float(match[2]) + float(match[3])
    end_s = min(tag_s, container.duration / av.time_base)  # an edited file may keep the old tag
    return end_s - (container.start_time or 0) / av.time_base


def _read_declared_size(path: Path) -> int:
    """Return the file size in bytes according to a RIFF or Wave64 header, or 0 if unknown."""
    header = read_bytes(path, 0, 24)
    if header.startswith(b"riff"):  # Wave64
        size = int.from_bytes(header[16:], "little")
    elif header.startswith(b"RIFF"):
        size = parse_uint32(header, 4) + 8
    else:
        return 0
    # A recorder that does not know the size yet writes a value near the maximum of the field.
    is_placeholder = size >= 2**62 or any(abs(size - limit) < 1 << 20 for limit in (2**31, 2**32))
    return 0 if is_placeholder else size


def parse_uint32(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")


def get_file_size(path: Path) -> int:
    """Return the size in bytes, or 0 for a pipe or a file that was deleted."""
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def read_bytes(path: Path, offset: int, size: int) -> bytes:
    """Read from a regular file. Return no bytes for a pipe, since FFmpeg would then miss them."""
    with contextlib.suppress(OSError):  # FFmpeg reports the error when it opens the file
        if path.is_file():
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
    return b""
