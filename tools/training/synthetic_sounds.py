"""Synthetic alerts and similar non-alerts, to supplement each label's few dozen recordings."""

import numpy as np
from numpy.random import Generator
from scipy.signal import butter, fftconvolve, sosfilt

from streamspot.audio import synthesis
from streamspot.audio.synthesis import generate_noise, generate_tone, normalize_peak
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.util.arrays import Float32Array, Float64Array


def _create_times(duration_s: float) -> Float64Array:
    return np.arange(to_samples(duration_s)) / RATE_HZ


def _mix_sequence(sounds: list[Float32Array], intervals_s: Float64Array) -> Float32Array:
    """Mix `sounds`, each starting its interval after the previous one. The first starts at 0."""
    starts = [to_samples(start_s) for start_s in np.cumsum(intervals_s) - intervals_s[0]]
    mixture = np.zeros(starts[-1] + max(map(len, sounds)))
    for start, sound in zip(starts, sounds, strict=True):
        mixture[start : start + len(sound)] += sound
    return normalize_peak(mixture)


def _draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _apply_lowpass(sound: Float64Array | Float32Array, cutoff_hz: float) -> Float32Array:
    return normalize_peak(sosfilt(butter(1, cutoff_hz, fs=RATE_HZ, output="sos"), sound))


def _generate_siren(rng: Generator) -> Float32Array:
    wail = rng.uniform(2.5, 8), False
    yelp = rng.uniform(0.2, 0.6), False
    high_low = rng.uniform(0.8, 2), True
    period_s, two_tone = (wail, yelp, high_low)[rng.choice(3, p=[0.5, 0.3, 0.2])]
    return synthesis.generate_siren(6, rng, period_s=period_s, two_tone=two_tone)


def _generate_horn(rng: Generator) -> Float32Array:
    times_s = _create_times(rng.uniform(0.15, 1.5))
    low_hz = rng.uniform(300, 480)
    sound = np.zeros(len(times_s))
    for pitch_hz in (low_hz, low_hz * rng.uniform(1.17, 1.28))[: 1 + (rng.random() < 0.7)]:
        harmonics_hz = pitch_hz * np.arange(1, 17)
        formant_gain = rng.uniform(0, 6)
        formant = 1 + formant_gain * np.exp(
            -(((harmonics_hz - rng.uniform(2000, 3300)) / 600) ** 2)
        )
        amplitudes = formant * rng.lognormal(0, 0.6, 16)
        amplitudes /= 1 + (harmonics_hz / rng.uniform(900, 3000)) ** 2
        sound += generate_tone(pitch_hz * (1 - 0.03 * np.exp(-times_s / 0.02)), amplitudes)
    sound *= np.minimum(1, np.minimum(times_s / 0.01, times_s[::-1] / 0.03))
    count = rng.integers(1, 4)
    intervals_s = times_s[-1] + rng.uniform(0.08, 0.4, count)
    return _mix_sequence([normalize_peak(sound)] * count, intervals_s)


def _generate_gunshots(rng: Generator) -> Float32Array:
    """Return blast waves with their echoes from walls and their outdoor reverberation."""
    times_s = _create_times(2)
    blast_s = _draw_log_uniform(rng, 3e-4, 4e-3)
    blast = (1 - times_s / blast_s) * np.exp(-times_s / blast_s)  # Friedlander's waveform
    crack = generate_noise(2, rng, slope=rng.uniform(0, 1.3))
    crack = crack * np.exp(-times_s / _draw_log_uniform(rng, 0.004, 0.06))
    direct = normalize_peak(blast * rng.uniform(0, 3) + crack)
    reverb = generate_noise(2, rng, slope=rng.uniform(0, 1.6))
    reverb = reverb * np.exp(-times_s / _draw_log_uniform(rng, 0.04, 0.45))
    reverb_gain = _draw_log_uniform(rng, 0.02, 0.6)
    shot = direct + reverb_gain * _apply_lowpass(reverb, _draw_log_uniform(rng, 500, 5000))
    for _ in range(rng.integers(5)):
        delay = to_samples(_draw_log_uniform(rng, 0.015, 0.5))
        echo = _apply_lowpass(direct[:-delay], _draw_log_uniform(rng, 800, 7000))
        shot[delay:] += echo * _draw_log_uniform(rng, 0.03, 0.5)
    shot = np.tanh(_draw_log_uniform(rng, 0.7, 8) * shot)
    shot = _apply_lowpass(shot, _draw_log_uniform(rng, 1000, 7500))
    count = rng.choice([1, 1, 1, 2, 4])
    return _mix_sequence([shot] * count, rng.uniform(0.2, 1.2, count))


def _generate_impact(
    rng: Generator, *, decay_s: float, low_hz: float, high_hz: float
) -> Float32Array:
    """Return the sound of a struck object: a few decaying modes."""
    times_s = _create_times(5 * decay_s)
    modes = (
        np.sin(2 * np.pi * _draw_log_uniform(rng, low_hz, high_hz) * times_s)
        * np.exp(-times_s / (decay_s * rng.uniform(0.3, 1)))
        * rng.random()
        for _ in range(rng.integers(2, 12))
    )
    return normalize_peak(sum(modes))


def _generate_machine(rng: Generator) -> Float32Array:
    """Return a jackhammer, diesel or rattling tool: repeated impacts that are not gunfire."""
    length = to_samples(5)
    rate_hz = _draw_log_uniform(rng, 5, 45)
    intervals = rng.normal(1, rng.uniform(0, 0.08), int(5 * rate_hz))
    offsets = np.cumsum(intervals) * RATE_HZ / rate_hz
    offsets = offsets[offsets < length].astype(int)
    impulses = np.zeros(length)
    impulses[offsets] = rng.lognormal(0, rng.uniform(0, 0.5), len(offsets))
    if rng.random() < 0.4:
        pause_start = rng.integers(length)
        impulses[pause_start : pause_start + to_samples(rng.uniform(0.2, 1.5))] = 0
    decay = np.exp(-_create_times(0.3) / _draw_log_uniform(rng, 0.003, 0.07))
    hiss = generate_noise(5, rng, slope=rng.uniform(0, 1.8)) * fftconvolve(impulses, decay)[:length]
    decay_s = _draw_log_uniform(rng, 0.005, 0.1)
    impact = _generate_impact(rng, decay_s=decay_s, low_hz=80, high_hz=7000)
    impacts = normalize_peak(fftconvolve(impulses, impact)[:length])
    motor_hz = np.full(length, _draw_log_uniform(rng, 25, 130))
    motor = generate_tone(motor_hz, rng.random(25) / np.arange(1, 26))
    noise = generate_noise(5, rng, slope=rng.uniform(0.3, 2))
    layers = (layer * _draw_log_uniform(rng, 0.02, 0.7) for layer in (impacts, motor, noise))
    return normalize_peak(normalize_peak(hiss) + sum(layers))


def _generate_whine(rng: Generator) -> Float32Array:
    """Return a drill, saw or fan: a steady pitch that is not a siren or a horn."""
    times_s = _create_times(rng.uniform(1.5, 5))
    load = np.interp(times_s, np.arange(12) * 0.45, rng.normal(0, rng.uniform(0.005, 0.1), 12))
    pitch_hz = _draw_log_uniform(rng, 90, 900) * np.exp(load) * (1 - 0.8 * np.exp(-times_s / 0.15))
    amplitudes = rng.lognormal(0, 1.2, 30) / np.arange(1, 31) ** rng.uniform(0, 1)
    whine = generate_tone(pitch_hz, amplitudes)
    noise = generate_noise(len(times_s) / RATE_HZ, rng, slope=rng.uniform(-0.5, 1.5))
    return normalize_peak(whine + noise * _draw_log_uniform(rng, 0.3, 4))


def _generate_music(rng: Generator) -> Float32Array:
    """Return reeds, brass or strings over drums."""
    beat_s = rng.uniform(0.17, 0.45)
    root_hz = _draw_log_uniform(rng, 150, 500)
    beat_count = int(6 / beat_s)
    tracks = []
    for octave in (1, 0.5, 1, 0.25)[: rng.integers(1, 5)]:
        amplitudes = rng.lognormal(0, 0.6, 12) / np.arange(1, 13) ** rng.uniform(0.3, 2)
        durations_s = beat_s * rng.choice([1, 1, 2, 3], beat_count // 2)
        vibrato = rng.uniform(0, 0.015)
        decay_s = _draw_log_uniform(rng, 0.15, 5)
        notes = []
        for duration_s in durations_s:
            times_s = _create_times(duration_s)
            semitones = rng.choice([0, 2, 4, 5, 7, 9, 12, 14, 16])
            note_hz = octave * root_hz * 2 ** (semitones / 12)
            pitch_hz = note_hz * (1 + vibrato * np.sin(35 * times_s))
            ramps = np.minimum(times_s, times_s[::-1]) / 0.03
            envelope = np.minimum(np.exp(-times_s / decay_s), ramps)
            notes.append(generate_tone(pitch_hz, amplitudes) * envelope)
        tracks.append(_mix_sequence(notes, np.roll(durations_s, 1)))
    for _ in range(rng.integers(3)):
        membrane = _generate_impact(rng, decay_s=0.08, low_hz=55, high_hz=400)
        snares = generate_noise(0.4, rng) * np.exp(-_create_times(0.4) / rng.uniform(0.02, 0.1))
        drum = normalize_peak(membrane + rng.choice([0.05, 1, 5]) * snares)
        gains = np.resize(rng.choice([0, 0.4, 1], 4), beat_count)
        tracks.append(_mix_sequence([drum * gain for gain in gains], np.full(beat_count, beat_s)))
    return _mix_sequence([track * rng.uniform(0.3, 1) for track in tracks], np.zeros(len(tracks)))


def _generate_beeps(
    pitch_hz: float, intervals_s: Float64Array, beep_s: float, rng: Generator
) -> Float32Array:
    times_s = _create_times(beep_s)
    vibrato = rng.choice([0, 0, 0.02]) * np.sin(2 * np.pi * rng.uniform(5, 40) * times_s)
    beep = generate_tone(pitch_hz * (1 + vibrato), [1, rng.uniform(0, 0.3), rng.uniform(0, 0.3)])
    beep *= np.minimum(1, np.minimum(times_s, times_s[::-1]) / 0.004)
    return _mix_sequence([beep] * len(intervals_s), intervals_s)


def _generate_smoke_alarm(rng: Generator) -> Float32Array:
    """Return a piezo sounder, in the three-pulse pattern of ISO 8201 or beeping continuously."""
    pitch_hz = rng.uniform(2900, 3500)
    time_scale = rng.uniform(0.9, 1.1)
    if rng.random() < 0.6:
        intervals_s = time_scale * np.array([2.0, 1, 1] * 2)
        return _generate_beeps(pitch_hz, intervals_s, time_scale * rng.uniform(0.45, 0.7), rng)
    period_s = rng.uniform(0.18, 0.5)
    beep_s = period_s * rng.uniform(0.55, 0.8)
    return _generate_beeps(pitch_hz, np.full(int(5 / period_s), period_s), beep_s, rng)


def _generate_appliance(rng: Generator) -> Float32Array:
    """Return an oven, timer or reversing truck: shorter, lower or higher than a smoke alarm."""
    period_s = rng.uniform(0.12, 1)
    intervals_s = np.full(rng.integers(1, 7), period_s)
    if rng.random() < 0.4:
        return _generate_beeps(rng.uniform(2500, 4200), intervals_s, rng.uniform(0.03, 0.09), rng)
    pitch_hz = rng.choice([rng.uniform(800, 2200), rng.uniform(4000, 4600)], p=[0.8, 0.2])
    return _generate_beeps(pitch_hz, intervals_s, period_s / 2, rng)


def _generate_notes(rng: Generator) -> Float32Array:
    """Return beeps, chimes or a tune, which are neither sirens nor horns."""
    times_s = _create_times(rng.uniform(0.08, 0.6))
    count = rng.integers(1, 12)
    envelope = np.exp(-times_s / rng.uniform(0.05, 0.6)) * np.minimum(1, times_s[::-1] / 0.01)
    amplitudes = rng.random(8) / np.arange(1, 9) ** rng.uniform(1, 4)
    pitches_hz = 2 ** (rng.uniform(7, 11) + rng.integers(0, 12, count) / 12 * rng.integers(2))
    notes = [
        normalize_peak(generate_tone(np.full(len(times_s), pitch_hz), amplitudes) * envelope)
        for pitch_hz in pitches_hz
    ]
    return _mix_sequence(notes, np.full(count, times_s[-1] * rng.uniform(1, 2)))


def _generate_speech(rng: Generator) -> Float32Array:
    pitch_hz = rng.uniform(85, 240)
    words = [
        synthesis.generate_speech("".join(rng.choice(list(synthesis.PHONES), 6)), pitch_hz=pitch_hz)
        for _ in range(3)
    ]
    return _mix_sequence(words, rng.uniform(0.7, 1.5, 3))


def _generate_chimes(rng: Generator) -> Float32Array:
    """Generate wind chimes or glassware: a few high bars, struck at random."""
    times_s = _create_times(2)
    bars = []
    for pitch_hz in _draw_log_uniform(rng, 500, 3500) * 2 ** rng.uniform(0, 1, rng.integers(3, 8)):
        decay_s = _draw_log_uniform(rng, 0.15, 1.2)
        modes = [
            np.sin(2 * np.pi * pitch_hz * ratio * times_s)
            * np.exp(-times_s * ratio**0.5 / decay_s)
            * rng.random()
            for ratio in (1, 2.76, 5.4)
            if pitch_hz * ratio < 7800
        ]
        bars.append(normalize_peak(sum(modes) * np.minimum(1, times_s[::-1])))
    count = rng.integers(5, 30)
    strikes = [bars[rng.integers(len(bars))] * rng.lognormal(0, 0.7) for _ in range(count)]
    return _mix_sequence(strikes, rng.exponential(4 / count, count))


GENERATORS = frozendict(
    chimes=_generate_chimes,
    siren=_generate_siren,
    car_horn=_generate_horn,
    bang=_generate_gunshots,
    smoke_alarm=_generate_smoke_alarm,
    notes=_generate_notes,
    speech=_generate_speech,
    machine=_generate_machine,
    whine=_generate_whine,
    band=_generate_music,
    appliance=_generate_appliance,
)
