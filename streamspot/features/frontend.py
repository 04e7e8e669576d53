"""The incremental front end: framing, MFCC and descriptors, with one row of features per frame."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from python_speech_features import get_filterbanks
from scipy.fft import dct, rfft

from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.features.descriptors import compute_descriptors
from streamspot.nn.dense import Dense
from streamspot.settings import FrameSettings
from streamspot.util.arrays import Float32Array, Float64Array
from streamspot.util.jit import jit_kernel

_PREEMPHASIS = 0.97
_MAX_BLOCK_SAMPLES = 10 * RATE_HZ  # spectra are large, so a long signal is processed in blocks


@jit_kernel
def _fill_frames(
    audio: Float32Array,
    taper: Float32Array,
    hop_samples: int,
    preemphasis: float,
    frames: Float32Array,
) -> None:
    for i in range(len(frames)):
        previous = audio[i * hop_samples :]
        current = audio[i * hop_samples + 1 :]
        length = max(0, min(len(taper), len(current)))  # the signal's last frame is zero-padded
        for j in range(length):
            frames[i, j] = (current[j] - np.float32(preemphasis) * previous[j]) * taper[j]
        frames[i, length:] = 0.0


class Framer:
    """Splits samples into pre-emphasized, tapered frames, zero-padded to the FFT size."""

    def __init__(self, taper: Float64Array, *, hop_samples: int, preemphasis: float = 0.0) -> None:
        self._taper = taper.astype(np.float32)
        self._hop_samples = hop_samples
        self._preemphasis = preemphasis
        self.fft_samples = max(512, 1 << (len(taper) - 1).bit_length())
        self.reset()

    def reset(self) -> None:
        # It starts one sample before the next frame, for the pre-emphasis.
        self._pending: Float32Array = np.zeros(1, np.float32)
        self._overlap_samples = 0  # pending samples that an earlier frame already contained

    def push(self, samples: Float32Array) -> Float32Array:
        """Take (n_samples,); return the frames now complete, (n_frames, fft_samples)."""
        audio = np.concatenate((self._pending, samples))
        frame_count = max(0, (len(audio) - 1 - len(self._taper)) // self._hop_samples + 1)
        self._pending = audio[frame_count * self._hop_samples :].copy()
        if frame_count:
            self._overlap_samples = len(self._taper) - self._hop_samples
        return self._extract_frames(audio, frame_count)

    def flush(self) -> Float32Array:
        """Return one zero-padded frame if any sample is not in a frame yet, and reset."""
        has_new_samples = len(self._pending) - 1 > self._overlap_samples
        frames = self._extract_frames(self._pending, int(has_new_samples))
        self.reset()
        return frames

    def _extract_frames(self, audio: Float32Array, frame_count: int) -> Float32Array:
        frames = np.empty((frame_count, self.fft_samples), np.float32)
        _fill_frames(audio, self._taper, self._hop_samples, self._preemphasis, frames)
        return frames


@jit_kernel
def _square_magnitudes(spectra: Float32Array, scale: float) -> Float32Array:
    """Return the scaled power of `spectra`, whose real and imaginary parts are interleaved."""
    power = np.empty((len(spectra), spectra.shape[1] // 2), np.float32)
    for i in range(power.shape[0]):
        for j in range(power.shape[1]):
            power[i, j] = (spectra[i, 2 * j] ** 2 + spectra[i, 2 * j + 1] ** 2) * np.float32(scale)
    return power


def compute_power_spectra(frames: Float32Array) -> Float32Array:
    """Return |FFT|² / fft_samples of each frame, (n_frames, fft_samples // 2 + 1)."""
    return _square_magnitudes(rfft(frames).view(np.float32), 1 / frames.shape[1])


class MfccTransform:
    """Computes the MFCC of pre-emphasized frames. It has no state."""

    def __init__(self, settings: FrameSettings, *, fft_samples: int) -> None:
        self._c0_is_energy = settings.c0 == "energy"
        filters = get_filterbanks(settings.bands, fft_samples, RATE_HZ)
        # An additional all-pass filter gives the frame's energy.
        self._filterbank = Dense(np.vstack((filters, np.ones(filters.shape[1]))).T)
        self._dct = Dense(_create_dct_matrix(settings) * _create_lifter(settings))

    def __call__(self, frames: Float32Array) -> Float32Array:
        bands = self._filterbank(compute_power_spectra(frames))
        bands[bands == 0] = np.finfo(np.float64).eps
        np.log(bands, out=bands)
        coefficients = self._dct(bands[:, :-1])
        if self._c0_is_energy:
            coefficients[:, 0] = bands[:, -1]
        return coefficients


def create_log_mel_matrix(settings: FrameSettings) -> Float32Array:
    """Return the matrix that converts a full set of MFCC back to log mel bands."""
    return np.ascontiguousarray((_create_dct_matrix(settings) / _create_lifter(settings)).T)


def _create_dct_matrix(settings: FrameSettings) -> Float32Array:
    return dct(np.eye(settings.bands), norm="ortho")[:, settings.orders].astype(np.float32)


def _create_lifter(settings: FrameSettings) -> Float32Array:
    sines = np.sin(np.pi * np.array(settings.orders) / max(settings.lifter, 1))
    return np.asarray(1 + settings.lifter / 2 * sines, np.float32)


def get_hop_s(settings: FrameSettings) -> float:
    """Return the time between frames, rounded to a whole number of samples."""
    return to_samples(settings.hop_ms / 1000) / RATE_HZ


class FrontEnd:
    """Computes each frame's MFCC, then its descriptors. It buffers less than one window."""

    def __init__(self, settings: FrameSettings) -> None:
        window_samples = to_samples(settings.window_ms / 1000)
        taper = (np.hamming if settings.taper == "hamming" else np.ones)(window_samples)
        create_framer = partial(Framer, taper, hop_samples=to_samples(get_hop_s(settings)))
        self._branches: list[tuple[Framer, Callable[[Float32Array], Float32Array]]] = []
        if "mfcc" in settings.features:
            framer = create_framer(preemphasis=_PREEMPHASIS)
            self._branches.append((framer, MfccTransform(settings, fft_samples=framer.fft_samples)))
        if names := tuple(name for name in settings.features if name != "mfcc"):

            def describe_frames(frames: Float32Array) -> Float32Array:
                spectra = compute_power_spectra(frames)
                return compute_descriptors(frames, spectra, names, window_samples=window_samples)

            self._branches.append((create_framer(), describe_frames))

    def reset(self) -> None:
        for framer, _ in self._branches:
            framer.reset()

    def push(self, samples: Float32Array) -> Float32Array:
        """Take (n_samples,); return the frames now complete, (n_frames, n_features)."""
        columns = [transform(framer.push(samples)) for framer, transform in self._branches]
        return np.concatenate(columns, axis=1)

    def flush(self) -> Float32Array:
        """Return the last, zero-padded frame if there is one, and reset."""
        columns = [transform(framer.flush()) for framer, transform in self._branches]
        return np.concatenate(columns, axis=1)

    def compute_frames(self, samples: Float32Array) -> Float32Array:
        """Return all frames of a complete signal, (n_frames, n_features)."""
        self.reset()
        blocks = [
            self.push(samples[start : start + _MAX_BLOCK_SAMPLES])
            for start in range(0, len(samples), _MAX_BLOCK_SAMPLES)
        ]
        return np.concatenate([*blocks, self.flush()])


@dataclass(frozen=True, slots=True, eq=False)
class FeatureBlock:
    """One block of samples, and the frames that it completed for each `FrameSettings`."""

    samples: Float32Array
    frames: Mapping[FrameSettings, Float32Array]


class SharedFrontEnds:
    """Runs one front end per distinct `FrameSettings`, however many detectors read its frames."""

    def __init__(self, frame_settings: Iterable[FrameSettings]) -> None:
        self._front_ends = {settings: FrontEnd(settings) for settings in set(frame_settings)}

    def push(self, samples: Float32Array) -> FeatureBlock:
        frames = {
            settings: front_end.push(samples) for settings, front_end in self._front_ends.items()
        }
        return FeatureBlock(samples, frames)
