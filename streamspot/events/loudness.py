"""The `loud_noise` label: a sudden rise well above the background, from any sound but speech.

A level that the stream has reached twice in the last minute is usual, and so it is not sudden. In a
stream's first two seconds, what is usual is unknown, so only a sound like an impact counts there.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import expit

from streamspot.audio.units import LEVELS_PER_SECOND
from streamspot.events.latent import SAMPLES_PER_LEVEL, to_log_odds
from streamspot.features.buffer import RingBuffer
from streamspot.settings import MIN_THRESHOLD
from streamspot.util.arrays import Float32Array, Int64Array
from streamspot.util.jit import jit_kernel

LOUD_NOISE = "loud_noise"
_RISE_DB = 20.0  # scores 0.5
_DB_PER_LOG_ODDS = 2.0
_MIN_RISE_RATIO = 10 ** ((_RISE_DB + _DB_PER_LOG_ODDS * math.log(MIN_THRESHOLD)) / 10)
_SMOOTHING_LEVELS = 10
_MAX_RISE_LEVELS = 30  # the time that a rise may take
_DELAY_LEVELS = 40  # before a rise is scored, so that the encoder can detect speech in it
_BACKGROUND_LEVELS = 20 * LEVELS_PER_SECOND
_USUAL_LEVELS = 58 * LEVELS_PER_SECOND
_SEPARATION_LEVELS = LEVELS_PER_SECOND  # peaks closer than this belong to one sound
_UNUSUAL_DB = 6.0  # above the usual peaks; scores 0.5
_OPENING_LEVELS = 180  # a rise after 2 s is first scored in a hop that starts later than this
_MIN_DECAY_DB = 4.0
_MIN_IMPACT_LOG_ODDS = -4.0
# The encoder's outputs for speech, and for `bang`, `glass_break` and `knock`.
_SPEECH_COLUMN = 0
_IMPACT_COLUMNS = [2, 5, 6]
# A first syllable has low log odds. In this range, it is speech if an impact is less likely.
_SPEECH_LOG_ODDS_RANGE = -4.0, -1.5
_MIN_AMBIENT_POWER = 1e-8
# Digital silence gives no information about the room, so a default power replaces it.
_MUTED_POWER = 3e-11
_DEFAULT_AMBIENT_POWER = 1e-6


@jit_kernel
def _compute_powers(audio: Float32Array) -> Float32Array:
    """Return the variance of each complete level's samples.

    This is `compute_envelope_dbfs` before its logarithm, which would slow all event detection.
    """
    powers = np.empty(len(audio) // SAMPLES_PER_LEVEL, np.float32)
    for i in range(len(powers)):
        samples = audio[i * SAMPLES_PER_LEVEL :]
        total = 0.0
        sum_of_squares = 0.0
        for j in range(SAMPLES_PER_LEVEL):
            total += samples[j]
            sum_of_squares += np.float64(samples[j]) ** 2
        powers[i] = max(sum_of_squares - total**2 / SAMPLES_PER_LEVEL, 0) / SAMPLES_PER_LEVEL
    return powers


@jit_kernel
def _smooth_power(powers: Float32Array, end: int) -> float:
    mean = 1e-20
    for i in range(max(end - _SMOOTHING_LEVELS, 0), end):  # silence precedes a stream
        mean += powers[i] / _SMOOTHING_LEVELS
    return mean


@jit_kernel
def _estimate_ambient_power(powers: Float32Array, end: int) -> float:
    power = _smooth_power(powers, end)
    return _DEFAULT_AMBIENT_POWER if power < _MUTED_POWER else max(power, _MIN_AMBIENT_POWER)


@jit_kernel
def _find_upper_quartile(values: Float32Array) -> float:
    """Select the quartile by counting, because numpy's sorts take seconds to compile."""
    low = 0.0
    high = np.inf
    for value in values:
        if low < value < high:
            rank = 0
            for i in range(len(values)):
                rank += values[i] < value
            if rank <= 3 * (len(values) - 1) // 4:
                low = value
            else:
                high = value
    return low


@jit_kernel
def _measure_hops(
    powers: Float32Array, window_ends: Int64Array, hop_levels: int, is_active: bool
) -> Float32Array:
    """Return each hop's peak level, its height above the background and its rise, all in dB.

    The background is expensive to compute. Unless a noise `is_active`, the results are therefore
    zero until the power rises.
    """
    measurements = np.zeros((len(window_ends), 3), np.float32)
    spacing = 2 * _SMOOTHING_LEVELS
    history = np.empty(_BACKGROUND_LEVELS // spacing, np.float32)
    for i in range(len(window_ends)):
        end = window_ends[i] - _DELAY_LEVELS
        available_count = (end - _MAX_RISE_LEVELS + _SMOOTHING_LEVELS) // spacing
        history_count = min(max(available_count, 1), len(history))
        indexes = range(end - hop_levels + 1, end + 1)
        for index in indexes:
            before = _estimate_ambient_power(powers, index - _MAX_RISE_LEVELS)
            is_active |= _smooth_power(powers, index) >= _MIN_RISE_RATIO * before
        if not is_active:
            continue
        for j in range(history_count):
            history[j] = _estimate_ambient_power(powers, end - _MAX_RISE_LEVELS - spacing * j)
        # With the upper quartile, a busy scene needs a louder noise than its quiet parts would.
        background = _find_upper_quartile(history[:history_count])
        peak = 0.0
        rise = 0.0
        for index in indexes:
            power = _smooth_power(powers, index)
            before = _estimate_ambient_power(powers, index - _MAX_RISE_LEVELS)
            peak = max(peak, power)
            rise = max(rise, power / max(before, background))
        for column, ratio in enumerate((peak, peak / background, rise)):
            measurements[i, column] = 10 * math.log10(ratio)
    return measurements


def _find_usual_peak_db(powers: Float32Array) -> float:
    """Return the level of the second loudest sound in `powers`, or -inf if it is too short."""
    if len(powers) < _SMOOTHING_LEVELS:
        return -math.inf
    smoothed = np.convolve(powers, np.ones(_SMOOTHING_LEVELS) / _SMOOTHING_LEVELS, "valid")
    loudest = int(smoothed.argmax())
    smoothed[max(loudest - _SEPARATION_LEVELS, 0) : loudest + _SEPARATION_LEVELS] = 0
    return 10 * math.log10(smoothed.max() + 1e-20)


class LoudnessScorer:
    """Scores each window of one stream. A rise keeps its score while the noise stays loud."""

    def __init__(self, *, hop_levels: int, row_levels: int) -> None:
        self._hop_levels = hop_levels
        self._row_levels = row_levels
        self._pending: Float32Array = np.empty(0, np.float32)
        self._lookback_levels = _BACKGROUND_LEVELS + _DELAY_LEVELS + _MAX_RISE_LEVELS + hop_levels
        self._powers = RingBuffer(_USUAL_LEVELS + 2 * LEVELS_PER_SECOND)
        self._encoder_outputs = RingBuffer((_DELAY_LEVELS + 3 * hop_levels) // row_levels)
        self._active_score = 0.0
        self._release_db = 0.0  # the active noise ends below this level

    def push(self, samples: Float32Array, encoder_rows: Float32Array) -> None:
        audio = np.concatenate((self._pending, samples))
        powers = _compute_powers(audio)
        self._pending = audio[len(powers) * SAMPLES_PER_LEVEL :].copy()
        self._powers.push(powers)
        self._encoder_outputs.push(encoder_rows[:, : max(_IMPACT_COLUMNS) + 1])

    def score_windows(
        self, window_ends: Int64Array, is_suppressed: Callable[[int], bool]
    ) -> Float32Array:
        """Return the scores of the windows that end at the level indexes `window_ends`.

        `is_suppressed(i)` is called if window i has a rise. If it is true, the rise is ignored.
        """
        start = max(int(window_ends[0]) - self._lookback_levels, 0)
        powers = self._powers[start : int(window_ends[-1])]
        is_active = bool(self._active_score)
        measurements = _measure_hops(powers, window_ends - start, self._hop_levels, is_active)
        scores = np.zeros(len(window_ends), np.float32)
        if is_active or measurements.any():
            for i, (peak_db, above_background_db, rise_db) in enumerate(measurements.tolist()):
                if peak_db < self._release_db or above_background_db < _RISE_DB / 4:
                    self._active_score = 0.0
                score = self._score_rise(int(window_ends[i]), peak_db, rise_db)
                if score >= max(MIN_THRESHOLD, self._active_score) and not is_suppressed(i):
                    self._active_score = score
                    self._release_db = peak_db - _RISE_DB / 2
                scores[i] = self._active_score
        return scores

    def _score_rise(self, window_end: int, peak_db: float, rise_db: float) -> float:
        score = float(expit((rise_db - _RISE_DB) / _DB_PER_LOG_ODDS))
        if score < MIN_THRESHOLD:
            return score
        hop_start = window_end - _DELAY_LEVELS - self._hop_levels
        rows = self._encoder_outputs[hop_start // self._row_levels : window_end // self._row_levels]
        log_odds = to_log_odds(rows).max(axis=0)
        impact_log_odds = log_odds[_IMPACT_COLUMNS].max()
        if log_odds[_SPEECH_COLUMN] > np.clip(impact_log_odds, *_SPEECH_LOG_ODDS_RANGE):
            return 0.0
        rise_start = max(hop_start - _MAX_RISE_LEVELS, 0)
        if hop_start < _OPENING_LEVELS:
            latest_power = self._powers[window_end - _SMOOTHING_LEVELS : window_end].mean()
            has_decayed = latest_power < 10 ** ((peak_db - _MIN_DECAY_DB) / 10)
            if not has_decayed or impact_log_odds < _MIN_IMPACT_LOG_ODDS:
                return 0.0
        earlier = self._powers[max(rise_start - _USUAL_LEVELS, 0) : rise_start]
        excess_db = peak_db - _find_usual_peak_db(earlier) - _UNUSUAL_DB
        return min(score, float(expit(excess_db / _DB_PER_LOG_ODDS)))
