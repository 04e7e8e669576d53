"""The pipeline's sample rate, and conversions to samples and decibels."""

import math

import numpy as np

from streamspot.util.arrays import Float32Array

RATE_HZ = 16_000
LEVELS_PER_SECOND = 100
SILENCE_DBFS = -120.0  # the lower bound of every level
NATS_PER_DB = math.log(10) / 10  # converts a power in dB to its natural logarithm


def to_samples(seconds: float) -> int:
    return round(seconds * RATE_HZ)


def to_amplitude(gain_db: float) -> float:
    return math.pow(10, gain_db / 20)


def compute_level_dbfs(samples: Float32Array) -> float:
    """Compute the RMS level. A full-scale square wave is 0 dBFS."""
    power = float(samples @ samples) / max(len(samples), 1)
    return max(10 * math.log10(power), SILENCE_DBFS) if power else SILENCE_DBFS


def compute_envelope_dbfs(samples: Float32Array, frame_samples: int) -> Float32Array:
    """Compute the RMS level, (n_frames,), of consecutive frames without their DC offset.

    The last frame is padded with zeros.
    """
    frames = np.pad(samples, (0, -len(samples) % frame_samples)).reshape(-1, frame_samples)
    power = np.maximum(frames.var(axis=1), 10 ** (SILENCE_DBFS / 10))
    return np.asarray(10 * np.log10(power), np.float32)
