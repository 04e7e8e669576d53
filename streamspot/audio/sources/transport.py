"""Splits an MPEG-TS file where its streams change, as they do between joined recordings.

PyAV reads only the streams that exist when it opens a file, each with its first codec. So each
section of the file is opened as a container of its own.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from streamspot.audio.sources.containers import read_bytes

_PACKET_BYTES = 188
_SYNC_BYTE = 0x47
# Packets may have 4 more bytes for a timestamp (M2TS), or 16 for error correction.
_SYNC_PATTERN = re.compile(rb"(?s)(?=(G.{187})(?:G.{187}){2}G|(G.{191}){3}G|(G.{203}){3}G)")
_PAT_PID = 0
_PAT_TABLE_ID = 0
_PMT_TABLE_ID = 2
_CRC_POLYNOMIAL = 0x1_04C1_1DB7
_MAX_KNOWN_PAYLOADS = 1024
READ_BYTES = 1 << 18


def is_transport_stream(path: Path) -> bool:
    """Return whether `path` is a regular file that starts with MPEG-TS packets."""
    header = read_bytes(path, 0, 2048)
    match = _SYNC_PATTERN.search(header)
    if not match or match.start() >= len(match[match.lastindex or 0]):
        return False
    sync_bytes = header[match.start() :: len(match[match.lastindex or 0])]
    is_constant_pcm = header.count(_SYNC_BYTE) > len(header) // 4
    return set(sync_bytes) == {_SYNC_BYTE} and not is_constant_pcm


class TransportSection(io.FileIO):
    """The bytes of a file from `start_offset` to the next change of its program tables."""

    def __init__(self, path: Path, start_offset: int = 0) -> None:
        super().__init__(path)
        self.end_offset: int | None = None  # None until a change is read
        self._start_offset = start_offset
        self._table_pids = {_PAT_PID}
        self._tables: dict[tuple[int, bytes], frozenset[bytes]] = {}  # by PID and program number
        self._known_payloads: set[bytes] = set()
        self._unscanned = b""  # the end of the previous read
        self.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._unscanned = b""
        if whence == io.SEEK_SET:
            offset += self._start_offset
        return super().seek(offset, whence) - self._start_offset

    def tell(self) -> int:
        return super().tell() - self._start_offset

    def read(self, size: int | None = -1, /) -> bytes:
        read_offset = super().tell()
        content = super().read(size)
        data_offset = read_offset - len(self._unscanned)
        index = self._find_change(self._unscanned + content)
        if index is not None and (not self.end_offset or data_offset + index < self.end_offset):
            self.end_offset = data_offset + index
        if self.end_offset is None:
            return content
        return content[: max(self.end_offset - read_offset, 0)]

    def skip_to_end(self) -> None:
        """Read the whole section, so that `end_offset` is final."""
        self.seek(0)
        while self.read(READ_BYTES):
            pass

    def _find_change(self, data: bytes) -> int | None:
        """Return the index in `data` of the first packet that changes a table."""
        index = 0
        while match := _SYNC_PATTERN.search(data, index):
            index = match.start()
            stride = len(match[match.lastindex or 0])
            count = (len(data) - index - _PACKET_BYTES) // stride + 1
            packets = np.ndarray((count, 3), np.uint8, data, index, (stride, 1))
            if len(unsynchronized := np.flatnonzero(packets[:, 0] != _SYNC_BYTE)):
                packets = packets[: unsynchronized[0]]
            for packet_index in self._find_table_packets(packets):
                offset = index + packet_index * stride
                if self._changes_table(data[offset : offset + _PACKET_BYTES]):
                    return offset
            index += len(packets) * stride
            if len(unsynchronized):  # the last packet may be cut, with the next one inside it
                index -= stride - 1
        self._unscanned = data[max(index, len(data) - 1024) :]
        return None

    def _find_table_packets(self, headers: np.ndarray) -> Iterator[int]:
        """Yield the indexes of the packets that start a table, including tables just announced."""
        starts = np.flatnonzero(headers[:, 1] & 0x40)
        pids = (headers[starts, 1] & 0x1F).astype(np.intp) << 8 | headers[starts, 2]
        for index, pid in zip(starts.tolist(), pids.tolist(), strict=True):
            if pid in self._table_pids:
                yield index

    def _changes_table(self, packet: bytes) -> bool:
        payload_offset = 5 + packet[4] if packet[3] & 0x20 else 4  # after the adaptation field
        payload = packet[payload_offset:]
        if not payload or payload in self._known_payloads:
            return False
        table = payload[1 + payload[0] :]
        table = table[: 3 + _parse_length(table, 1)]
        if len(table) < 12 or _compute_crc(table):  # corrupt, or longer than one packet
            return False
        if table[0] == _PAT_TABLE_ID:
            entries = frozenset(table[index : index + 4] for index in range(8, len(table) - 4, 4))
            key = (_PAT_PID, table[6:7])
            for entry in entries:
                self._table_pids.add(int.from_bytes(entry[2:]) & 0x1FFF)
        elif table[0] == _PMT_TABLE_ID:
            entries = frozenset(_list_streams(table))
            key = (int.from_bytes(packet[1:3]) & 0x1FFF, table[3:5])
        else:
            return False
        if self._tables.setdefault(key, entries) != entries:
            return True
        if len(self._known_payloads) < _MAX_KNOWN_PAYLOADS:
            self._known_payloads.add(payload)
        return False


def _list_streams(program_map: bytes) -> Iterator[bytes]:
    """Yield the type and the PID of each stream."""
    index = 12 + _parse_length(program_map, 10)
    while index < len(program_map) - 4:
        yield program_map[index : index + 3]
        index += 5 + _parse_length(program_map, index + 3)


def _parse_length(table: bytes, index: int) -> int:
    return int.from_bytes(table[index : index + 2]) & 0xFFF


def _compute_crc(data: bytes) -> int:
    """Compute CRC-32/MPEG-2, which is 0 for a table that ends with its correct checksum."""
    crc = 0xFFFF_FFFF
    for byte in data:
        crc ^= byte << 24
        for _ in range(8):
            crc <<= 1
            if crc >> 32:
                crc ^= _CRC_POLYNOMIAL
    return crc
