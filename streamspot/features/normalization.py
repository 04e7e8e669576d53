"""The encoders' input: log mel bands, normalized to be independent of the recording's gain."""

import math

import numpy as np

from streamspot.audio.units import NATS_PER_DB
from streamspot.features.frontend import create_log_mel_matrix
from streamspot.nn.network import Network, StreamingNetwork
from streamspot.settings import STANDARD_FRAMES
from streamspot.util.arrays import Float32Array
from streamspot.util.jit import jit_kernel

TO_LOG_MEL = create_log_mel_matrix(STANDARD_FRAMES)
NARROWBAND_BAND_COUNT = 28  # the bands below 3.6 kHz, which 8 kHz audio preserves
_RANGE_NATS = 60 * NATS_PER_DB  # anything further below the recent peak counts as silence
_FLOOR_NATS = math.log(1e-11)  # just under the quantization noise of 16-bit samples
_PEAK_DECAY_NATS = 0.06 * NATS_PER_DB  # per frame, which is 6 dB per second
_BACKGROUND_RISE_RATE = 1 / 300  # a time constant of 3 s
_BACKGROUND_FALL_RATE = 1 / 30  # a time constant of 0.3 s


@jit_kernel
def _normalize_bands(
    bands: Float32Array, peak: float, background: Float32Array, levels: Float32Array
) -> float:
    """Fill `levels`, update `background` in place, and return the new `peak`."""
    for i in range(len(bands)):
        frame_peak = np.float32(_FLOOR_NATS)
        for j in range(bands.shape[1]):
            frame_peak = max(frame_peak, bands[i, j])
        peak = max(peak - _PEAK_DECAY_NATS, float(frame_peak))
        ceiling = np.float32(peak)
        floor = np.float32(max(peak - _RANGE_NATS, _FLOOR_NATS))
        for j in range(bands.shape[1]):
            band = max(bands[i, j], floor)
            baseline = max(background[j], floor)
            rate = np.float32(_BACKGROUND_RISE_RATE if band > baseline else _BACKGROUND_FALL_RATE)
            background[j] = baseline + (band - baseline) * rate
            levels[i, 2 * j] = (band - ceiling) * np.float32(4 / _RANGE_NATS) + np.float32(2)
            levels[i, 2 * j + 1] = (band - baseline) * np.float32(4 / _RANGE_NATS)
    return peak


class RelativeLevels:
    """Expresses each band relative to the recent peak, and to that band's background level.

    The effect of earlier audio decays within 30 s.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._peak = _FLOOR_NATS
        self._background: Float32Array | None = None

    def push(self, log_mel: Float32Array) -> Float32Array:
        """Take (n_frames, n_bands); return (n_frames, n_bands, 2), in units of 15 dB."""
        levels = np.empty((len(log_mel), 2 * log_mel.shape[1]), np.float32)
        if len(log_mel):
            if self._background is None:
                self._background = log_mel[0].copy()
            self._peak = _normalize_bands(log_mel, self._peak, self._background, levels)
        return levels.reshape(*log_mel.shape, 2)


class MfccEncoder:
    """Runs a network on the relative levels of a stream of `STANDARD_FRAMES`."""

    def __init__(self, network: Network) -> None:
        self._levels = RelativeLevels()
        self._network = StreamingNetwork(network, bands=STANDARD_FRAMES.bands)

    def push(self, frames: Float32Array) -> Float32Array:
        """Take MFCC (n_frames, n_coefficients); return (n_outputs, n_features)."""
        return self._network.push(self._levels.push(frames @ TO_LOG_MEL))
