"""Finds the packets that a server sends again after a reconnection.

Icecast and SHOUTcast start each connection with a burst of recent audio, and HLS with its newest
segment. Timestamps do not identify that audio in every format, but its packets' bytes do.
"""

import math
import time
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np

CONTEXT_S = 5.0  # of repeated audio is kept, to detect a keyword that the disconnect interrupted
_HISTORY_LENGTH = 16_384  # at least 5 minutes of MP3, AAC or Opus
_MAX_PARTIAL_PACKETS = 2  # at either end of a connection, which may start or end within a packet
_MAX_BUFFERED_PACKETS = 64  # that a demuxer holds back until more data arrives
_PAUSE_S = 1.0


class Overlap(NamedTuple):
    """The first packets of a connection. The first `repeated_s` of them were received before."""

    packets: list[av.Packet[Any]]
    repeated_s: float


class PacketHistory:
    """The hashes of the latest packets of one track of a source."""

    def __init__(self) -> None:
        self._hashes = array("q")

    def append(self, packet: av.Packet[Any], track_index: int) -> None:
        if packet.size and packet.stream_index == track_index:
            self._hashes.append(hash(bytes(packet)))
            if len(self._hashes) > 1.25 * _HISTORY_LENGTH:
                del self._hashes[:-_HISTORY_LENGTH]

    def read_overlap(self, packets: Iterator[av.Packet[Any]], track_index: int) -> Overlap | None:
        """Read `packets` while they repeat the history; drop all repeats except for `CONTEXT_S`.

        Only a run that reaches the end of the history is a repeat, so a sound that occurs again
        is not one. Return None if `packets` end before that run does.
        """
        history = np.array(self._hashes)
        buffered: list[av.Packet[Any]] = []
        compared_count = 0
        matched_count = 0  # the value of `compared_count` at the latest match
        repeated_count = 0  # of `buffered`
        history_end = len(history)  # of the run
        next_indices = np.empty(0, np.intp)  # in `history`, one for each run that still matches
        buffered_s = 0.0
        start_time = previous_time = time.monotonic()
        for packet in packets if len(history) else ():
            buffered.append(packet)
            if not packet.size or packet.stream_index != track_index:
                continue
            packet_hash = hash(bytes(packet))
            next_indices = next_indices[history[next_indices] == packet_hash] + 1
            if compared_count <= _MAX_PARTIAL_PACKETS:
                next_indices = np.union1d(next_indices, np.flatnonzero(history == packet_hash) + 1)
            compared_count += 1
            if len(next_indices):
                matched_count = compared_count
            buffered_s += _get_duration_s(packet)

            remaining_count = len(history) - next_indices[-1] if len(next_indices) else math.inf
            now = time.monotonic()
            if now - previous_time > _PAUSE_S and remaining_count <= _MAX_BUFFERED_PACKETS:
                start_time = now  # the demuxer was waiting for the next HLS segment
            previous_time = now
            if remaining_count <= _MAX_PARTIAL_PACKETS:
                repeated_count = len(buffered)
                history_end = next_indices[-1]
            next_indices = next_indices[next_indices < len(history)]
            if repeated_count and not len(next_indices):
                break
            if compared_count - matched_count > _MAX_PARTIAL_PACKETS:
                break
            # A repeat arrives faster than real time. Identical live packets, as of silence, do not.
            if now - start_time > _PAUSE_S + buffered_s / 2:
                break
        else:
            if matched_count and not repeated_count:
                return None

        del self._hashes[history_end:]
        for packet in buffered[repeated_count:]:
            self.append(packet, track_index)
        return _trim_repeats(buffered, repeated_count, track_index)


def _trim_repeats(packets: list[av.Packet[Any]], repeated_count: int, track_index: int) -> Overlap:
    start_index = repeated_count
    repeated_s = 0.0
    while start_index and repeated_s < CONTEXT_S:
        start_index -= 1
        if packets[start_index].stream_index == track_index:
            repeated_s += _get_duration_s(packets[start_index])
    return Overlap(packets[start_index:], repeated_s)


def _get_duration_s(packet: av.Packet[Any]) -> float:
    return float((packet.duration or 0) * (packet.time_base or 0))
