"""Mixing sounds as mel band powers: so much faster than samples that no scene need repeat."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

from streamspot.audio.units import NATS_PER_DB
from streamspot.features.frontend import FrontEnd
from streamspot.features.normalization import TO_LOG_MEL, RelativeLevels
from streamspot.settings import STANDARD_FRAMES
from streamspot.util.arrays import Float32Array

type Spectrogram = NDArray[np.float16]  # log mel bands; 0 is the power of the loudest frame

BANDS = STANDARD_FRAMES.bands
_FIRST_BAND_ABOVE_4_KHZ = 30
_WAVES = np.cos(np.outer(np.arange(1, 5), np.linspace(0, np.pi, BANDS))) / np.arange(1, 5)[:, None]


def spectrogram(samples: Float32Array) -> Spectrogram:
    log_mel = FrontEnd(STANDARD_FRAMES).compute_frames(np.pad(samples, (0, 1600))) @ TO_LOG_MEL
    return (log_mel - np.log(np.exp(log_mel).sum(axis=1).max())).astype(np.float16)


def draw_filter(rng: Generator, strength_db: float) -> Float32Array:
    """A smooth random filter, as a gain in nats for each band."""
    return (rng.normal(0, strength_db * NATS_PER_DB, 4) @ _WAVES).astype(np.float32)


def shifted(log_mel: Spectrogram, bands: float | np.ndarray) -> Float32Array:
    """Moved down by that many bands, which may differ from band to band."""
    places = np.clip(np.arange(BANDS) + bands, 0, BANDS - 1)
    blend = np.maximum(1 - np.abs(np.arange(BANDS)[:, None] - places), 0, dtype=np.float32)
    return log_mel.astype(np.float32) @ blend


def looped(
    background: Spectrogram, frames: int, rng: Generator, *, below_db: tuple[float, float, float]
) -> Float32Array:
    """A background's band powers. `below_db` is the least, likeliest and most attenuation."""
    rows = (rng.integers(len(background) - 15) + np.arange(frames)) % (len(background) - 15)
    gain = np.float32(-rng.triangular(*below_db) * NATS_PER_DB)
    return np.exp(background[rows].astype(np.float32) + (draw_filter(rng, 4) + gain))


def recorded(power: Float32Array, rng: Generator) -> Float32Array:
    """An encoder's input (n_frames, BANDS, 2), as some microphone would give it."""
    log_mel = np.log(power + np.float32(1e-20)) + draw_filter(rng, 3)
    if rng.random() < 0.2:
        lost = np.minimum(np.arange(BANDS - _FIRST_BAND_ABOVE_4_KHZ) * 5 + 1, 16)
        log_mel[:, _FIRST_BAND_ABOVE_4_KHZ:] -= lost
    if rng.random() < 0.3:  # automatic gain
        level = maximum_filter1d(np.log(power.sum(axis=1) + 1e-4), 31, origin=13)
        log_mel -= np.float32(rng.uniform(0.1, 0.6)) * level[:, None]
    return RelativeLevels().push(log_mel + np.float32(rng.uniform(-14, 0)))
