"""Random data augmentation that simulates distance, rooms and low-quality recorders."""

import io
from typing import Literal, NamedTuple

import av
import numpy as np
from numpy.random import Generator
from scipy.signal import butter, fftconvolve, sosfilt

from streamspot.audio.conversion import resample
from streamspot.audio.synthesis import generate_noise, normalize_peak
from streamspot.audio.units import RATE_HZ, compute_envelope_dbfs, to_amplitude, to_samples
from streamspot.util.arrays import Float32Array

type Codec = Literal["g711", "aac"]


class _CodecParameters(NamedTuple):
    container_format: str
    encoder: str
    rate_hz: int
    delay_samples: int  # added by encoding and decoding


_CODECS = frozendict(
    g711=_CodecParameters("wav", "pcm_mulaw", 8000, 0),
    aac=_CodecParameters("adts", "aac", RATE_HZ, 1024),
)
_ENVELOPE_FRAME_SAMPLES = 512


def distort(samples: Float32Array, rng: Generator) -> Float32Array:
    """Change the pitch and speed at random, then apply `augment`."""
    assumed_rate_hz = 200 * int(rng.integers(68, 95))
    return augment(resample(samples, assumed_rate_hz), rng)


def augment(samples: Float32Array, rng: Generator) -> Float32Array:
    """Apply random reverberation, filtering and clipping, and normalize the peak to 1.

    Offsets within the audio do not change, but reverberation appends a tail.
    """
    samples = normalize_peak(samples)
    if rng.random() < 0.5:
        samples = _add_reverberation(samples, rng)
    if rng.random() < 0.4:
        sections = butter(2, rng.uniform(1000, 6000), "lowpass", fs=RATE_HZ, output="sos")
        if rng.random() < 0.4:
            sections = butter(2, rng.uniform(80, 500), "highpass", fs=RATE_HZ, output="sos")
        samples = normalize_peak(sosfilt(sections, samples))
    if rng.random() < 0.2:
        samples = np.clip(samples * np.float32(rng.uniform(1.5, 10)), -1, 1)
    return samples


def mix_background(
    foreground: Float32Array, background: Float32Array, *, below_db: float
) -> Float32Array:
    """Add `background`, looped, with its peak level `below_db` below that of `foreground`."""
    background = np.resize(background, len(foreground))
    background_dbfs = compute_envelope_dbfs(background, _ENVELOPE_FRAME_SAMPLES).max()
    foreground_dbfs = compute_envelope_dbfs(foreground, _ENVELOPE_FRAME_SAMPLES).max()
    gain_db = float(foreground_dbfs - background_dbfs) - below_db
    return np.asarray(foreground + background * to_amplitude(gain_db), np.float32)


def to_narrowband(samples: Float32Array) -> Float32Array:
    """Resample to 8 kHz and back, which simulates the bandwidth of many cameras."""
    return resample(resample(samples, 2 * RATE_HZ), RATE_HZ // 2)


def apply_codec(samples: Float32Array, codec: Codec) -> Float32Array:
    """Encode and decode as G.711 at 8 kHz or AAC at 16 kbit/s, keeping length and alignment."""
    parameters = _CODECS[codec]
    input_frame = av.AudioFrame.from_ndarray(np.clip(samples, -1, 1)[None], "flt", "mono")
    input_frame.sample_rate = RATE_HZ
    buffer = io.BytesIO()
    with av.open(buffer, "w", parameters.container_format) as output_container:
        stream = output_container.add_stream(parameters.encoder, parameters.rate_hz, layout="mono")
        assert isinstance(stream, av.AudioStream)
        stream.cctx.bit_rate = 16_000
        output_container.mux(stream.encode(input_frame) + stream.encode(None))
    with av.open(io.BytesIO(buffer.getvalue()), "r") as input_container:
        resampler = av.AudioResampler("flt", "mono", RATE_HZ)
        blocks = [
            resampled.to_ndarray()[0]
            for frame in (*input_container.decode(audio=0), None)  # None flushes the resampler
            for resampled in resampler.resample(frame)
        ]
    decoded = np.concatenate(blocks)[parameters.delay_samples :]
    return np.resize(decoded, len(samples)).astype(np.float32)


def _add_reverberation(samples: Float32Array, rng: Generator) -> Float32Array:
    """Convolve with a synthetic impulse response: noise that decays by 60 dB."""
    decay_s = rng.uniform(0.15, 1.3)
    response = generate_noise(decay_s, rng, slope=rng.uniform(0, 1)).astype(np.float64)
    response *= np.logspace(0, -3, len(response))
    response *= 10 ** rng.uniform(-1, 0.3) / np.linalg.norm(response)
    response[0] = 1.0  # the direct path
    if rng.random() < 0.4:  # discrete reflections, as from walls outdoors
        delays = rng.integers(len(response) // 8, len(response), 3)
        response[delays] += rng.uniform(0.05, 0.4, 3)
    reverberant = fftconvolve(samples, response.astype(np.float32))
    return normalize_peak(reverberant[: len(samples) + to_samples(decay_s / 2)])
