"""The base class of the network sources, and their credentials."""

import contextlib
import time
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

import av
from av.container import InputContainer

from streamspot.audio.blocks import Block
from streamspot.audio.sources.decoder import DecodedSource, open_container
from streamspot.audio.sources.network.repeats import PacketHistory
from streamspot.audio.units import RATE_HZ
from streamspot.settings import StreamSettings, read_secret
from streamspot.util.errors import AudioError


class Credentials(NamedTuple):
    user: bytes
    password: bytes


def read_credentials(settings: StreamSettings) -> Credentials | None:
    """Return the `user` and `password` settings. Each defaults to its value in the URL."""
    parts = urlsplit(settings.source)
    user = unquote_to_bytes(parts.username or "")
    if settings.user is not None:
        user = settings.user.encode()
    password = unquote_to_bytes(parts.password or "")
    if settings.password is not None:
        password = read_secret(settings.password).encode()
    return Credentials(user, password) if user or password else None


class RemoteSource(DecodedSource):
    """A network connection that carries either a live stream or a finished recording."""

    _is_connected = False
    _is_live = True  # whether the server declares neither a duration nor a size
    _has_size = False
    _has_audio = False  # whether the latest container has yielded any samples
    _is_downloaded = False  # whether a finished recording was read to its end

    def __init__(self, name: str, settings: StreamSettings) -> None:
        super().__init__(name, settings)
        self._history = PacketHistory()

    @property
    def finite(self) -> bool:
        return self._is_downloaded

    def blocks(self) -> Generator[Block]:
        self._history = PacketHistory()
        return self._read_connection()

    def resume(self) -> Generator[Block]:
        self.repeated_s = 0.0
        return self._read_connection()

    def _read_connection(self) -> Generator[Block]:
        """Yield the audio of one connection. Subclasses may try several containers."""
        return self._read_container()

    def _read_container(self) -> Generator[Block]:
        """Yield the audio of the container that `_open` returns."""
        self._has_audio = False
        decoded_s = 0.0
        start_time = time.monotonic()
        with contextlib.closing(super().blocks()) as blocks:
            for block in blocks:
                decoded_s += len(block.samples) / RATE_HZ
                self._has_audio = decoded_s > 0
                yield block
        if self._is_live:  # a normal return would end detection without any report
            raise self._create_ended_error()
        # Some cameras also declare a size, but only a recording arrives faster than real time.
        self._is_downloaded = self._has_size and decoded_s > 2 * (time.monotonic() - start_time)

    def _demux(
        self, container: InputContainer, *tracks: av.AudioStream
    ) -> Iterator[av.Packet[Any]]:
        packets = super()._demux(container, *tracks)
        track_index = tracks[0].index
        overlap = self._history.read_overlap(packets, track_index)
        if overlap is None:
            raise self._create_ended_error()
        self.repeated_s = overlap.repeated_s
        yield from overlap.packets
        for packet in packets:
            self._history.append(packet, track_index)
            yield packet

    def _find_origin_s(self, first_frame: av.AudioFrame, container: InputContainer) -> float:
        if self.repeated_s and first_frame.time is not None:  # the skipped packets are not a gap
            return first_frame.time
        return super()._find_origin_s(first_frame, container)

    def _create_ended_error(self) -> AudioError:
        return AudioError(f"{self.name}: the server ended the stream")

    def _connect(
        self, file: str | BinaryIO, options: dict[str, str], **open_options: Any
    ) -> InputContainer:
        # In microseconds. FFmpeg's default would delay the first hit by 5 s.
        options = {"analyzeduration": "500000"} | options
        self._is_connected = False
        container = open_container(file, options, timeout=self.stall_timeout_s, **open_options)
        self._is_connected = True
        self._is_live = not container.duration
        return container

    def _describe_error(self, error: av.FFmpegError) -> str:
        if self._is_connected:
            return f"the connection was lost ({error.strerror})"
        if isinstance(error, av.InvalidDataError | av.EOFError):
            return "the server did not answer with audio"
        return str(error.strerror)
