"""Zero-crossing rate and the four MPEG-7 spectral descriptors (ISO/IEC 15938-4).

Unlike the standard, the envelope and the flatness use octave bands, which a 10 ms window can
resolve, and the envelope is logarithmic.
"""

import itertools

import numpy as np

from streamspot.audio.units import RATE_HZ
from streamspot.settings import Feature
from streamspot.util.arrays import Float32Array, Float64Array

_LOW_EDGE_HZ = 62.5
_ENVELOPE_EDGES_HZ = (0, _LOW_EDGE_HZ, 125, 250, 500, 1000, 2000, 4000, np.inf)
_FLATNESS_EDGES_HZ = (250, 500, 1000, 2000, 4000, np.inf)
_POWER_EPSILON = 1e-20


def compute_descriptors(
    frames: Float32Array,
    spectra: Float32Array,
    features: tuple[Feature, ...],
    *,
    window_samples: int,
) -> Float32Array:
    """Return the columns of `features` in their order, (n_frames, n_columns).

    `frames` are tapered, (n_frames, fft_samples), and `spectra` are their power spectra.
    """
    power = spectra.astype(np.float64) + _POWER_EPSILON
    bins_hz = np.fft.rfftfreq(frames.shape[1], 1 / RATE_HZ)
    octaves = np.log2(np.where(bins_hz < _LOW_EDGE_HZ, _LOW_EDGE_HZ / 2, bins_hz) / 1000)
    fractions = power / power.sum(axis=1, keepdims=True)
    centroid = fractions @ octaves

    def split_bands(edges_hz: tuple[float, ...]) -> list[Float64Array]:
        return [
            power[:, (low_hz <= bins_hz) & (bins_hz < high_hz)]
            for low_hz, high_hz in itertools.pairwise(edges_hz)
        ]

    columns: list[Float64Array] = []
    for feature in features:
        match feature:
            case "zcr":
                columns.append(np.diff(frames[:, :window_samples] < 0).mean(axis=1))
            case "envelope":
                columns += [np.log(band.sum(axis=1)) for band in split_bands(_ENVELOPE_EDGES_HZ)]
            case "centroid":
                columns.append(centroid)
            case "spread":
                variance = (fractions * (octaves - centroid[:, None]) ** 2).sum(axis=1)
                columns.append(np.sqrt(variance))
            case "flatness":
                columns += [
                    np.exp(np.log(band).mean(axis=1)) / band.mean(axis=1)
                    for band in split_bands(_FLATNESS_EDGES_HZ)
                ]
    return np.column_stack(columns).astype(np.float32)
