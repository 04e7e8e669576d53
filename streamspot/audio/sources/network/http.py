"""The source for HTTP and HTTPS: an audio stream or file, HLS, or a playlist of those."""

import re
import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO, cast

import av
from av.container import InputContainer

from streamspot.audio.blocks import Block
from streamspot.audio.sources.base import STALL_TIMEOUT_S
from streamspot.audio.sources.network.hls import HLS_STALL_TIMEOUT_S, HlsFetcher, read_playlist
from streamspot.audio.sources.network.playlists import (
    SIGNATURE_SIZE,
    is_hls,
    is_playlist,
    parse_entries,
)
from streamspot.audio.sources.network.remote import RemoteSource
from streamspot.audio.sources.network.session import HttpSession, ResponseReader
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError, AuthenticationError
from streamspot.util.urls import redact_url

_MAX_PLAYLIST_ENTRIES = 1000  # including those of nested playlists
_FORMATS_BY_CONTENT_TYPE = frozendict(
    {"audio/l16": "s16be"}
    | dict.fromkeys(("audio/mpeg", "audio/mp3", "audio/x-mpeg"), "mp3")
    | dict.fromkeys(("audio/aac", "audio/aacp", "audio/x-aac"), "aac")
)
_TS_PACKET_SIZE = 188
# Servers often declare a wrong type, so the start of a known container or frame takes precedence.
_SIGNATURE_PATTERN = re.compile(
    rb"(?s)ID3|OggS|RIFF|fLaC|FLV|\x1aE\xdf\xa3|.{4}ftyp|G.{187}G|\xff[\xe0-\xff]"
)
_HLS_OPTIONS = frozendict(
    live_start_index="-1",
    http_persistent="0",
    http_multiple="0",
    # FFmpeg checks extensions to protect local files, which HlsFetcher never opens.
    extension_picky="0",
    protocol_whitelist="none",
)


class HttpStream(RemoteSource):
    """Reads an HTTP URL. The response, not the URL, determines how it is read."""

    _input: ResponseReader | HlsFetcher
    _was_live_hls = False

    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(redact_url(settings.source), settings)

    def _read_connection(self) -> Generator[Block]:
        """Read a playlist's recordings in order, up to its first live stream that works."""
        urls = deque([self.settings.source])
        first_error = None
        self._playlist_urls: set[str] = set()
        self._entry_count = 0
        self._is_downloaded = False
        with HttpSession(self) as session:
            while urls:
                self._has_audio = False
                try:
                    entries = yield from self._read_url(session, urls.popleft())
                except AudioError as error:
                    is_over_limit = self._entry_count > _MAX_PLAYLIST_ENTRIES
                    if self._has_audio or is_over_limit or isinstance(error, AuthenticationError):
                        raise
                    first_error = first_error or error.with_traceback(None)
                else:
                    urls.extendleft(reversed(entries))
        if first_error:
            raise first_error

    def _read_url(self, session: HttpSession, url: str) -> Generator[Block, None, list[str]]:
        """Yield the audio at `url`, or return its entries if it is a list of URLs."""
        with ResponseReader(session, url) as reader:
            reader.deadline = time.monotonic() + STALL_TIMEOUT_S
            first_bytes = reader.peek(SIGNATURE_SIZE)
            if not is_playlist(first_bytes, path=reader.name, content_type=reader.content_type):
                yield from self._read_input(reader)
                return []
            playlist = read_playlist(reader, self.name)
        if not is_hls(playlist):
            return self._parse_playlist(playlist, reader.url)
        self.stall_timeout_s = HLS_STALL_TIMEOUT_S
        yield from self._read_input(HlsFetcher(session, reader.url, playlist))
        return []

    def _parse_playlist(self, playlist: str, url: str) -> list[str]:
        if url in self._playlist_urls:
            raise AudioError(f"{self.name}: the playlist refers to itself")
        self._playlist_urls.add(url)
        entries = parse_entries(playlist, url)
        if not entries:
            raise AudioError(f"{self.name}: the playlist is empty")
        self._entry_count += len(entries)
        if self._entry_count > _MAX_PLAYLIST_ENTRIES:
            raise AudioError(
                f"{self.name}: the playlist is over the limit of {_MAX_PLAYLIST_ENTRIES} entries"
            )
        return entries

    def _read_input(self, http_input: ResponseReader | HlsFetcher) -> Generator[Block]:
        self._input = http_input
        self._is_downloaded = False
        try:
            yield from self._read_container()
        except AudioError:
            if not http_input.error:  # which is more specific than FFmpeg's error
                raise
        if http_input.error:
            if isinstance(http_input, ResponseReader):  # a camera may declare a size, too
                self._is_downloaded = False
            raise http_input.error

    def _open(self) -> InputContainer:
        if isinstance(self._input, HlsFetcher):
            return self._open_hls(self._input)
        format_name, options = _get_declared_format(self._input)
        # The concat, HLS and SDP demuxers would open the files and addresses that a response names.
        options["protocol_whitelist"] = "none"
        container = self._connect(cast(BinaryIO, self._input), options, format=format_name)
        self._has_size = bool(self._input.size)
        self._is_live = not (container.duration or self._has_size)
        return container

    def _open_hls(self, fetcher: HlsFetcher) -> InputContainer:
        options = dict(_HLS_OPTIONS)
        container = self._connect(fetcher.url, options, format="hls", io_open=fetcher.open_url)
        if self._was_live_hls and not self._is_live:  # do not process its last segments again
            container.close()
            raise self._create_ended_error()
        self._was_live_hls = self._is_live
        self._has_size = not self._is_live
        return container

    def _demux(
        self, container: InputContainer, *tracks: av.AudioStream
    ) -> Iterator[av.Packet[Any]]:
        """Extend the deadline for each audio packet. FFmpeg's timeout ignores a Python file."""
        self._extend_deadline()
        for packet in super()._demux(container, *tracks):
            yield packet
            self._extend_deadline()

    def _extend_deadline(self) -> None:
        if isinstance(self._input, ResponseReader):
            self._input.deadline = time.monotonic() + self.stall_timeout_s


def _get_declared_format(reader: ResponseReader) -> tuple[str | None, dict[str, str]]:
    """Return the demuxer that the content type names, and its options; None to let FFmpeg probe.

    FFmpeg cannot recognize raw PCM, and needs about 10 s for a stream that starts within a frame.
    """
    format_name = _FORMATS_BY_CONTENT_TYPE.get(reader.content_type.partition(";")[0].strip())
    if format_name != "s16be":
        has_signature = format_name and _SIGNATURE_PATTERN.match(reader.peek(_TS_PACKET_SIZE + 1))
        return None if has_signature else format_name, {}
    parameters = dict(re.findall(r"(\w+)=(\d+)", reader.content_type))
    options = {"ch_layout": f"{parameters.get('channels', 1)}c"}
    if "rate" in parameters:
        options["sample_rate"] = parameters["rate"]
    return format_name, options
