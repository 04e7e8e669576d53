"""Encodes 16 kHz mono samples as WAV or MP3."""

import io
import wave

import av
import numpy as np

from streamspot.audio.units import RATE_HZ
from streamspot.util.arrays import Float32Array


def to_wav(samples: Float32Array) -> bytes:
    """Encode `samples` as a 16-bit WAV file."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
        file.writeframes(_to_int16(samples).tobytes())
    return buffer.getvalue()


def to_mp3(samples: Float32Array) -> bytes:
    """Encode `samples` as a 32 kbit/s MP3 file."""
    frame = av.AudioFrame.from_ndarray(_to_int16(np.pad(samples, (0, 1)))[None], "s16", "mono")
    frame.sample_rate = RATE_HZ
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as container:
        options = {"b": "32000", "compression_level": "7"}
        stream = container.add_stream("mp3", RATE_HZ, options, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def _to_int16(samples: Float32Array) -> np.ndarray:
    """Quantize `samples`. Audio that gain has raised above full scale is scaled, not clipped."""
    scale = 32767 / max(float(np.abs(samples).max(initial=0)), 1)
    return (samples * scale).round().astype(np.int16)
