"""The source for plain RTP, without RTSP."""

import io
import re
from pathlib import Path
from urllib.parse import urlsplit

import av
from av.container import InputContainer

from streamspot.audio.sources.network.remote import RemoteSource
from streamspot.settings import StreamSettings
from streamspot.storage.files import read_text
from streamspot.util.errors import AudioError
from streamspot.util.urls import redact_path, redact_url

_MULTICAST_ADDRESS_PATTERN = re.compile(r"(?i)2(2[4-9]|3\d)\.|ff\w\w:")


class RtpStream(RemoteSource):
    """Receives RTP from `rtp://ADDRESS:PORT` (static payload types) or an SDP file (any type)."""

    def __init__(self, settings: StreamSettings) -> None:
        self._is_sdp_file = "://" not in settings.source
        redact = redact_path if self._is_sdp_file else redact_url
        super().__init__(redact(settings.source), settings)

    def _open(self) -> InputContainer:
        source = self.settings.source
        if not self._is_sdp_file:
            options = _build_rtp_options(urlsplit(source).hostname or "")
            return self._connect(f"rtp{source[3:]}", options)  # with the scheme in lowercase
        text = read_text(Path(source), max_megabytes=1, error_type=AudioError)
        text = "".join(f"{line.strip()}\n" for line in text.splitlines())  # FFmpeg parses strictly
        connection_line = re.search(r"(?m)^c=IN IP[46] ([^\s/]+)", text)
        options = _build_rtp_options(connection_line[1] if connection_line else "")
        return self._connect(io.BytesIO(text.encode()), options, format="sdp")

    def _describe_error(self, error: av.FFmpegError) -> str:
        if isinstance(error, av.InvalidDataError):
            return "no RTP arrived, or its payload type needs an SDP file"
        return super()._describe_error(error)


def _build_rtp_options(address: str) -> dict[str, str]:
    options = {"protocol_whitelist": "rtp,udp"}
    if not _MULTICAST_ADDRESS_PATTERN.match(address):
        options["localaddr"] = address or "127.0.0.1"  # FFmpeg's default is every interface
    return options
