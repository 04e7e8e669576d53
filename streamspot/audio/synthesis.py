"""Synthetic sounds for the demo and for training. Each is 16 kHz mono with a peak of 1."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.util.arrays import Float32Array, Float64Array

# The first three formants in Hz, and the relative amplitude, of some voiced phones.
PHONES = frozendict(
    a=(730, 1090, 2440, 1.0),
    e=(530, 1840, 2480, 0.9),
    i=(270, 2290, 3010, 0.7),
    o=(500, 840, 2410, 0.9),
    u=(300, 870, 2240, 0.7),
    l=(360, 1300, 2800, 0.45),
    r=(420, 1200, 1600, 0.55),
    m=(250, 1000, 2200, 0.25),
    n=(250, 1600, 2600, 0.25),
)
_FOURTH_FORMANT_HZ = 3500.0
_FORMANT_BANDWIDTH_HZ = 110


def normalize_peak(samples: Float64Array | Float32Array) -> Float32Array:
    """Scale `samples` to a peak amplitude of 1."""
    return np.asarray(samples / max(np.abs(samples).max(), 1e-12), np.float32)


def generate_noise(duration_s: float, rng: Generator, *, slope: float = 0.0) -> Float32Array:
    """Generate noise with a power of 1 / frequency**`slope`: 0 is white, 1 pink and 2 brown."""
    sample_count = to_samples(duration_s)
    fft_size = 1 << sample_count.bit_length()
    frequencies_hz = np.maximum(np.fft.rfftfreq(fft_size, 1 / RATE_HZ), 30)
    spectrum = np.fft.rfft(rng.normal(size=fft_size)) * frequencies_hz ** (-slope / 2)
    return normalize_peak(np.fft.irfft(spectrum)[:sample_count])


def generate_tone(
    pitch_hz: Float64Array, harmonic_amplitudes: Sequence[float] | Float64Array
) -> Float32Array:
    """Generate a harmonic tone that follows `pitch_hz`, (n_samples,)."""
    phase = 2 * np.pi * np.cumsum(pitch_hz) / RATE_HZ
    samples = np.zeros(len(phase))
    for harmonic, amplitude in enumerate(harmonic_amplitudes, 1):
        is_below_nyquist = harmonic * pitch_hz < RATE_HZ / 2
        samples += amplitude * np.sin(harmonic * phase) * is_below_nyquist
    return normalize_peak(samples)


def generate_hum(duration_s: float, rng: Generator) -> Float32Array:
    """Generate mains hum at 50 or 60 Hz."""
    amplitudes = rng.uniform(0.1, 1, 20) / np.arange(1, 21) ** rng.uniform(0.5, 4)
    return generate_tone(np.full(to_samples(duration_s), rng.choice([50.0, 60.0])), amplitudes)


def generate_siren(
    duration_s: float, rng: Generator, *, period_s: float, two_tone: bool = False
) -> Float32Array:
    """Generate a siren. `period_s` is several seconds for a wail, and about 0.3 for a yelp."""
    cycles = np.arange(to_samples(duration_s)) / RATE_HZ / period_s + rng.random()
    modulation = np.sin(2 * np.pi * cycles)
    if two_tone:
        modulation = np.sign(modulation)
        pitch_ratio = rng.uniform(1.2, 1.4)
    else:
        pitch_ratio = rng.uniform(1.5, 2.3)
    pitch_hz = rng.uniform(430, 800) * pitch_ratio ** (modulation / 2 + 0.5)
    return generate_tone(pitch_hz, [1, *rng.uniform(0, 1, 5) ** 2 / np.arange(2, 7)])


def generate_speech(phones: str, *, pitch_hz: float = 120.0, phone_s: float = 0.11) -> Float32Array:
    """Generate speech by formant synthesis. Each character of `phones` is a key of `PHONES`."""
    sample_count = to_samples(len(phones) * phone_s)
    position = np.linspace(0, len(phones), sample_count)  # in phones
    # The parameters are constant in the middle half of each phone, and interpolated elsewhere.
    target_positions = np.add.outer(np.arange(len(phones)), [0.25, 0.75]).ravel()
    targets = np.repeat([PHONES[phone] for phone in phones], 2, axis=0)
    *formants_hz, envelope = (np.interp(position, target_positions, track) for track in targets.T)
    formants_hz.append(np.full(sample_count, _FOURTH_FORMANT_HZ))
    pitch_contour_hz = pitch_hz * (1.1 - 0.25 * position / len(phones))
    phase = 2 * np.pi * np.cumsum(pitch_contour_hz) / RATE_HZ
    samples = np.zeros(sample_count)
    for harmonic in range(1, int(4500 / pitch_hz)):
        frequency_hz = harmonic * pitch_contour_hz
        amplitude = np.full(sample_count, 1 / harmonic)
        for formant_hz in formants_hz:  # each is a second-order resonator
            damping = frequency_hz * _FORMANT_BANDWIDTH_HZ / formant_hz**2
            amplitude /= np.hypot(1 - (frequency_hz / formant_hz) ** 2, damping)
        samples += amplitude * np.sin(harmonic * phase)
    fade = np.minimum(1, np.minimum(position, len(phones) - position) / 0.3)
    return normalize_peak(samples * envelope * fade)
