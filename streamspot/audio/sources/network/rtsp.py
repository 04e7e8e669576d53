"""The source for RTSP, with or without TLS."""

import contextlib
import errno
import socket
import ssl
from collections.abc import Generator
from urllib.parse import quote, urlsplit

import av
from av.container import InputContainer

from streamspot.audio.blocks import Block
from streamspot.audio.sources.network.remote import RemoteSource, read_credentials
from streamspot.audio.sources.network.tunnel import start_tunnel
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError, AuthenticationError
from streamspot.util.net import REFUSED_CREDENTIALS_MESSAGE, describe_error
from streamspot.util.tls import create_ssl_context
from streamspot.util.urls import redact_url

_DEFAULT_TLS_PORT = 322


class RtspStream(RemoteSource):
    """Reads RTSP. Requests only audio over TCP, and falls back to the full stream and to UDP."""

    _requests_video = False
    _supports_audio_only: bool | None = None  # None until any request has delivered audio

    def __init__(self, settings: StreamSettings) -> None:
        super().__init__(redact_url(settings.source), settings)
        self._url = urlsplit(settings.source)

    def _read_connection(self) -> Generator[Block]:
        # Cameras reject an audio-only request, close the connection, or accept it and send nothing.
        errors: dict[bool, AudioError] = {}
        starts_with_video = self._supports_audio_only is False
        for requests_video in starts_with_video, not starts_with_video:
            self._requests_video = requests_video
            try:
                yield from self._read_container()
                return
            except AudioError as error:
                if self._has_audio and not self._supports_audio_only:
                    self._supports_audio_only = not requests_video
                if self._has_audio or isinstance(error, AuthenticationError):
                    raise
                errors[requests_video] = error.with_traceback(None)
        raise errors[True]  # only the full stream shows that a camera has no audio track

    def _open(self) -> InputContainer:
        try:
            return self._open_with_tls_fallback()
        except (av.HTTPUnauthorizedError, av.HTTPForbiddenError) as error:
            if isinstance(error, av.HTTPForbiddenError) and not read_credentials(self.settings):
                raise
            raise AuthenticationError(f"{self.name}: {REFUSED_CREDENTIALS_MESSAGE}") from None

    def _open_with_tls_fallback(self) -> InputContainer:
        host_and_port = self._url.netloc.rpartition("@")[2]
        if self._url.scheme == "rtsp":  # FFmpeg requests UDP after status 461
            return self._connect_to("rtsp", host_and_port, rtsp_flags="prefer_tcp")
        try:
            return self._connect_to("rtsps", host_and_port, rtsp_transport="tcp")
        except av.FFmpegError as error:
            if error.errno != errno.EIO:  # which FFmpeg reports for every TLS failure
                raise
        # Python's TLS accepts a pinned certificate, and otherwise reports the cause.
        port = start_tunnel(self._connect_tls())
        return self._connect_to("rtsp", f"127.0.0.1:{port}", rtsp_transport="tcp")

    def _connect_to(self, scheme: str, host_and_port: str, **options: str) -> InputContainer:
        options |= {"protocol_whitelist": "tcp,tls,rtp,udp", "tls_verify": "1"}
        # The FFmpeg in PyAV's wheel does not find the system's root certificates.
        if ca_file := self.settings.ca_file or ssl.get_default_verify_paths().cafile:
            options["ca_file"] = str(ca_file)
        if not self._requests_video:
            options["allowed_media_types"] = "audio"
        authority = host_and_port
        if credentials := read_credentials(self.settings):
            user_info = ":".join(quote(value, safe="") for value in credentials)
            authority = f"{user_info}@{host_and_port}"
        path_and_query = self.settings.source.partition("://")[2][len(self._url.netloc) :]
        return self._connect(f"{scheme}://{authority}{path_and_query}", options)

    def _connect_tls(self) -> ssl.SSLSocket:
        context = create_ssl_context(self.settings.ca_file)
        address = self._url.hostname, self._url.port or _DEFAULT_TLS_PORT
        try:
            connection = socket.create_connection(address, self.stall_timeout_s)
            with contextlib.closing(connection):  # has no effect once TLS owns the descriptor
                return context.wrap_socket(connection, server_hostname=self._url.hostname)
        except OSError as error:
            raise AudioError(f"{self.name}: {describe_error(error)}") from None

    def _describe_error(self, error: av.FFmpegError) -> str:
        if isinstance(error, av.HTTPNotFoundError):
            return "the server has no stream of that name (404)"
        if error.errno == errno.EPROTONOSUPPORT:
            return "the server supports none of the requested transports (461)"
        if error.errno == errno.EIO and not self._is_connected:
            return "the server is unknown, closed the connection, or sent no audio"
        return super()._describe_error(error)
