"""Downloads playlists and HLS segments, within size limits."""

import io
import time
from collections.abc import Mapping

from streamspot.audio.sources.network.playlists import SIGNATURE_SIZE, is_playlist, resolve_hls_uris
from streamspot.audio.sources.network.session import HttpSession, ResponseReader
from streamspot.util.errors import AudioError

HLS_STALL_TIMEOUT_S = 30.0  # segments may be ten seconds apart
_MAX_MEGABYTES = frozendict(segment=100, playlist=20)


def read_playlist(reader: ResponseReader, name: str) -> str:
    content = io.BytesIO(_read_limited(reader, name, "playlist"))
    return io.TextIOWrapper(content, "utf-8-sig", errors="replace").read()  # with any line endings


def _read_limited(reader: ResponseReader, name: str, kind: str) -> bytes:
    max_size = _MAX_MEGABYTES[kind] * 10**6
    content = reader.read_content(max_size + 1)
    if len(content) > max_size:
        raise AudioError(f"{name}: a {kind} is over the limit of {_MAX_MEGABYTES[kind]} MB")
    return content


class HlsFetcher:
    """Serves every request of FFmpeg's HLS demuxer. `playlist` was already read from `url`."""

    def __init__(self, session: HttpSession, url: str, playlist: str) -> None:
        self.url = url
        self.error: AudioError | None = None  # of the latest request
        self._session = session
        self._first_playlist: str | None = playlist

    def open_url(self, url: str, _flags: int, options: Mapping[str, str]) -> io.BytesIO:
        """Download `url`, as PyAV's `io_open` callback.

        A failure sets `error` and returns an empty file, since PyAV would print an exception.
        """
        self.error = None
        if playlist := self._first_playlist:
            self._first_playlist = None
            return io.BytesIO(resolve_hls_uris(playlist, self.url).encode())
        try:
            return io.BytesIO(self._download(url, options))
        except AudioError as error:
            self.error = error.with_traceback(None)
            return io.BytesIO()

    def _download(self, url: str, options: Mapping[str, str]) -> bytes:
        name = self._session.name
        if url.startswith("crypto"):
            raise AudioError(f"{name}: encrypted HLS is not supported")
        start = int(options.get("offset", 0))
        end = int(options.get("end_offset", 0)) or None
        with ResponseReader(self._session, url, start, end) as reader:
            reader.deadline = time.monotonic() + HLS_STALL_TIMEOUT_S
            if is_playlist(reader.peek(SIGNATURE_SIZE), path="", content_type=""):
                return resolve_hls_uris(read_playlist(reader, name), reader.url).encode()
            content = _read_limited(reader, name, "segment")
        return content if reader.is_partial else content[start:end]
