"""Audio sources: selects the source class for a path or URL, and reads whole clips."""

import contextlib
import os
from collections.abc import Callable, Mapping

import numpy as np

from streamspot.audio.sources.base import Source
from streamspot.audio.sources.file import AudioFile, RealTimeFile
from streamspot.audio.sources.microphone import Microphone
from streamspot.audio.sources.network.rtp import RtpStream
from streamspot.audio.sources.network.rtsp import RtspStream
from streamspot.audio.sources.pcm import StandardInput, ZeromqPcm
from streamspot.audio.units import to_samples
from streamspot.settings import StreamSettings, is_file, is_url
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError
from streamspot.util.urls import parse_url, redact_url
lazy from streamspot.audio.sources.network.http import HttpStream

type SourceLike = str | os.PathLike[str] | StreamSettings | Source

MAX_CLIP_DURATION_S = 600
_SOURCE_TYPES_BY_SCHEME: Mapping[str, Callable[[StreamSettings], Source]] = frozendict(
    rtsp=RtspStream,
    rtsps=RtspStream,
    http=lambda settings: HttpStream(settings),  # defers the import of httpx
    https=lambda settings: HttpStream(settings),
    rtp=RtpStream,
    zmq=ZeromqPcm,
)


def open_source(source: SourceLike, *, real_time: bool = False) -> Source:
    """Create the source for a file, a URL, `mic:`, `mic:NAME` or `-`, without connecting yet.

    A path object is always a file. With `real_time`, a file is read at playback speed, and an SDP
    file is opened as the RTP stream that it describes.
    """
    if isinstance(source, Source):
        return source
    settings = source if isinstance(source, StreamSettings) else StreamSettings(os.fspath(source))
    location = settings.source
    if isinstance(source, os.PathLike) or is_file(location):
        if real_time and location.lower().endswith(".sdp"):
            return RtpStream(settings)
        return RealTimeFile(settings) if real_time else AudioFile(settings)
    if not is_url(location):
        return StandardInput(settings) if location == "-" else Microphone(settings)
    scheme = location.partition("://")[0].lower()
    if scheme not in _SOURCE_TYPES_BY_SCHEME:
        schemes = ", ".join(_SOURCE_TYPES_BY_SCHEME)
        raise AudioError(f"{redact_url(location)}: the URL scheme must be one of {schemes}")
    try:
        parse_url(location)
    except ValueError as error:
        raise AudioError(f"{redact_url(location)}: {error}") from None
    return _SOURCE_TYPES_BY_SCHEME[scheme](settings)


def read_audio(source: SourceLike, *, max_duration_s: float = MAX_CLIP_DURATION_S) -> Float32Array:
    """Decode a whole clip to 16 kHz mono, (n_samples,); raise AudioError if it is too long."""
    samples = read_segment(source, 0, max_duration_s + 1)
    if len(samples) > to_samples(max_duration_s):
        raise AudioError(
            f"{open_source(source).name} is longer than the limit of {max_duration_s:g} s"
        )
    return samples


def read_segment(source: SourceLike, start_s: float, end_s: float) -> Float32Array:
    """Decode from `start_s` to `end_s`, or to the end of the source if that comes first."""
    source = open_source(source)
    parts = [np.empty(0, np.float32)]
    # Both indices are relative to the current block.
    start_index = to_samples(start_s)
    end_index = to_samples(end_s)
    with contextlib.closing(source.blocks()) as blocks:
        for block in blocks:
            if start_index < len(block.samples):
                parts.append(block.samples[max(start_index, 0) : end_index])
            start_index -= len(block.samples)
            end_index -= len(block.samples)
            if end_index <= 0:
                break
    source.warn_if_corrupt()
    return np.concatenate(parts)
