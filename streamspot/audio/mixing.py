"""Mixes channels to mono. It is a separate module so that mono input does not import numba."""

import numpy as np

from streamspot.audio.units import RATE_HZ
from streamspot.util.arrays import Float32Array, Float64Array
from streamspot.util.jit import jit_kernel

_CORRELATION_TIME_CONSTANT_S = 0.25
_MIN_CORRELATION = 0.3  # a weaker correlation leaves a channel's polarity unchanged
_POLARITY_RAMP_S = 0.004  # for a change of 1 in the gain; a step would be audible as a click


@jit_kernel
def _add_in_phase(mix: Float32Array, channel: Float32Array, state: Float64Array) -> None:
    """Add `channel` to `mix` in place, inverted while the two are negatively correlated."""
    cross_power = state[0]
    mix_power = state[1]
    channel_power = state[2]
    polarity = state[3]
    gain = state[4]  # ramps toward `polarity`
    decay = 1 - 1 / (_CORRELATION_TIME_CONSTANT_S * RATE_HZ)
    gain_step = 1 / (_POLARITY_RAMP_S * RATE_HZ)
    for i in range(len(mix)):
        # The 1e-30 terms keep a long silence from causing slow denormal arithmetic.
        cross_power = decay * cross_power + (mix[i] * channel[i] + 1e-30)
        mix_power = decay * mix_power + (mix[i] * mix[i] + 1e-30)
        channel_power = decay * channel_power + (channel[i] * channel[i] + 1e-30)
        if cross_power * cross_power > _MIN_CORRELATION**2 * mix_power * channel_power:
            polarity = 1.0 if cross_power > 0 else -1.0
        if gain != polarity:
            gain = min(1.0, max(-1.0, gain + polarity * gain_step))
        mix[i] += gain * channel[i]
    state[0] = cross_power
    state[1] = mix_power
    state[2] = channel_power
    state[3] = polarity
    state[4] = gain


class ChannelMixer:
    """Averages channels. One in opposite phase to the preceding ones is inverted, not canceled."""

    def __init__(self, channels: int) -> None:
        self._states = np.tile([0.0, 0.0, 0.0, 1.0, 1.0], (channels - 1, 1))  # see _add_in_phase

    def push(self, channels: Float32Array) -> Float32Array:
        """Mix (n_channels, n_samples) at 16 kHz to (n_samples,)."""
        mix: Float32Array = channels[0].copy()
        for channel, state in zip(channels[1:], self._states, strict=True):
            _add_in_phase(mix, channel, state)
        mix /= len(channels)
        return mix
