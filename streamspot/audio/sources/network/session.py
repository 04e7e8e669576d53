"""The HTTP requests of a source. FFmpeg makes none, so one set of rules applies to all of them."""

import io
import math
import time
from collections.abc import Iterator
from typing import Any

import httpx2

from streamspot.audio.sources.base import STALL_TIMEOUT_S, Source
from streamspot.audio.sources.network.remote import Credentials, read_credentials
from streamspot.util.errors import AudioError, AuthenticationError
from streamspot.util.http import HttpClient
from streamspot.util.net import REFUSED_CREDENTIALS_MESSAGE, describe_error
from streamspot.util.urls import parse_url

_MAX_REDIRECTS = 10
_REFUSED_STATUS_CODES = 401, 403
_REQUEST_ERRORS = httpx2.HTTPError, httpx2.InvalidURL, ValueError, NotImplementedError


class HttpSession(HttpClient):
    """Follows redirects, answers Basic and Digest challenges, and accepts SHOUTcast's responses."""

    def __init__(self, source: Source) -> None:
        settings = source.settings
        credentials = read_credentials(settings)
        super().__init__(settings.ca_file, timeout_s=STALL_TIMEOUT_S)
        self.name = source.name
        self.create_stall_error = source.create_stall_error
        self._credentials: dict[object, Credentials] = {}  # by origin; no other one receives them
        self._authenticators: dict[object, httpx2.Auth] = {}  # by origin, after its challenge
        if credentials:
            url = self._parse_url(settings.source)
            self._credentials[url.origin] = credentials
            if url.port is None:  # the server may redirect from HTTP to HTTPS
                self._credentials[url.copy_with(scheme="https").origin] = credentials

    def open_response(self, url: str, start: int = 0, end: int | None = None) -> httpx2.Response:
        """Request the bytes of `url` from `start` up to `end`, or raise AudioError."""
        headers = {
            "Accept-Encoding": "identity",
            "Range": f"bytes={start}-{'' if end is None else end - 1}",
        }
        try:
            target = self._parse_url(url)
            for _ in range(_MAX_REDIRECTS + 1):
                response = self._send_authenticated(target, headers)
                if response.is_success:
                    return response
                response.close()
                if not response.next_request:
                    raise self._create_status_error(response)
                target = self._parse_url(str(response.next_request.url))
        except _REQUEST_ERRORS as error:
            raise AudioError(f"{self.name}: {describe_error(error)}") from None
        raise AudioError(f"{self.name}: the server redirected more than {_MAX_REDIRECTS} times")

    def _parse_url(self, url: str) -> httpx2.URL:
        if not url.lower().startswith(("http://", "https://")):
            raise AudioError(f"{self.name} refers to a location that is not an HTTP or HTTPS URL")
        try:
            parse_url(url)
            return httpx2.URL(url)
        except ValueError, httpx2.InvalidURL:
            raise AudioError(f"{self.name} refers to an invalid or ambiguous URL") from None

    def _send_authenticated(self, url: httpx2.URL, headers: dict[str, str]) -> httpx2.Response:
        """Send credentials only after a challenge, so that Digest never reveals the password."""
        if url.userinfo:
            credentials = Credentials(url.username.encode(), url.password.encode())
            self._credentials.setdefault(url.origin, credentials)
        request = self.build_request(
            "GET", url.copy_with(userinfo=b""), headers=headers, extensions={"trace": _accept_icy}
        )
        authenticator = self._authenticators.get(url.origin)
        response = self.send(request, stream=True, auth=authenticator)
        is_refused = response.status_code in _REFUSED_STATUS_CODES
        if authenticator or not is_refused or url.origin not in self._credentials:
            return response
        response.close()
        challenges = response.headers.get_list("WWW-Authenticate")
        is_digest = any(challenge.lower().startswith("digest ") for challenge in challenges)
        authenticator_type = httpx2.DigestAuth if is_digest else httpx2.BasicAuth
        self._authenticators[url.origin] = authenticator_type(*self._credentials[url.origin])
        return self._send_authenticated(url, headers)

    def _create_status_error(self, response: httpx2.Response) -> AudioError:
        status_code = response.status_code
        # Without credentials, 403 has other causes, such as a server that is full.
        if status_code == 401 or (status_code == 403 and response.url.origin in self._credentials):
            return AuthenticationError(f"{self.name}: {REFUSED_CREDENTIALS_MESSAGE}")
        return AudioError(f"{self.name}: the server answered {status_code}")


def _accept_icy(event_name: str, info: dict[str, Any]) -> None:
    """Make a new connection read `ICY 200 OK` as `HTTP/1.0 200 OK`, as httpx's trace callback."""
    if not event_name.endswith(("connect_tcp.complete", "start_tls.complete")):
        return
    stream = info["return_value"]

    def read_status_line(max_bytes: int, timeout: float | None = None) -> bytes:
        del stream.read  # later calls use the method of its class
        data = b""
        while len(data) < len(b"ICY ") and (chunk := stream.read(max_bytes, timeout)):
            data += chunk
        return b"HTTP/1.0" + data.removeprefix(b"ICY") if data.startswith(b"ICY ") else data

    stream.read = read_status_line


class ResponseReader(io.RawIOBase):
    """A response's body as a file, which is seekable if the server supports ranges.

    PyAV would print an exception of `read` or `seek`. So they set `error`, and the file ends.
    """

    def __init__(
        self, session: HttpSession, url: str, start: int = 0, end: int | None = None
    ) -> None:
        self._session = session
        self._response: httpx2.Response | None = None
        self._response = session.open_response(url, start, end)
        self._chunks: Iterator[bytes] | None = self._response.iter_bytes()
        self._buffer = b""
        self._offset = start
        self.error: AudioError | None = None
        self.deadline = math.inf  # of time.monotonic(), after which reading fails
        self.url = str(self._response.url)  # after redirects
        self.name = self._response.url.path  # FFmpeg recognizes some formats by their extension
        self.content_type = self._response.headers.get("Content-Type", "").lower()
        self.is_partial = self._response.status_code == 206
        size = self._response.headers.get("Content-Length", "")
        if self.is_partial:
            size = self._response.headers.get("Content-Range", "").rpartition("/")[2]
        self.size = int(size) if size.isdecimal() else None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.is_partial and self.size is not None

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._offset, self.size or 0)[whence]
        if offset != self._offset:
            self._offset = offset
            self._buffer = b""
            self._chunks = None  # FFmpeg often seeks again before it reads
        return offset

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer at the end, without consuming them."""
        while len(self._buffer) < size and (chunk := self._receive_chunk()):
            self._buffer += chunk
        return self._buffer[:size]

    def read(self, size: int = -1) -> bytes:
        """Return up to `size` bytes as soon as any have arrived."""
        if size < 0:
            return self.readall()
        self.peek(1)
        data = self._buffer[:size]
        self._buffer = self._buffer[size:]
        self._offset += len(data)
        return data

    def read_content(self, max_size: int) -> bytes:
        """Read to the end, but no more than `max_size` bytes. Raise `error`, if any."""
        content = bytearray()
        while len(content) < max_size and (data := self.read(max_size - len(content))):
            content += data
        if self.error:
            raise self.error
        return bytes(content)

    def close(self) -> None:
        if self._response:
            self._response.close()
        super().close()

    def _receive_chunk(self) -> bytes:
        if self.error:
            return b""
        try:
            if time.monotonic() > self.deadline:
                raise TimeoutError
            if self._chunks is None:
                self._chunks = self._request_remainder()
            return next(self._chunks, b"")
        except AudioError as error:
            self.error = error.with_traceback(None)
        except httpx2.TimeoutException, TimeoutError:
            self.error = self._session.create_stall_error()
        except httpx2.HTTPError:
            self.error = AudioError(f"{self._session.name}: the connection was lost")
        return b""

    def _request_remainder(self) -> Iterator[bytes]:
        if self._response:
            self._response.close()
        if self._offset >= (self.size or 0):
            return iter(())
        self._response = self._session.open_response(self.url, self._offset)
        if self._offset and self._response.status_code != 206:
            raise AudioError(f"{self._session.name}: the server ignored a byte range")
        return self._response.iter_bytes()
