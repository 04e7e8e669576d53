"""Finds the spans in which the channels of a track differ in content, as in a two-sided call.

The mix is enough unless one channel masks another. The evidence for that is a sound that starts on
one channel while another channel is loud and does not rise with it. A difference in gain, delay or
noise between two microphones gives no such evidence.
"""

import numpy as np

from streamspot.audio.units import to_samples
from streamspot.util.arrays import Float32Array, Float64Array, Int64Array
from streamspot.util.jit import jit_kernel

_FRAME_SAMPLES = to_samples(0.08)
_HOLD_FRAMES = 250  # 20 s after the last evidence
_MIN_RATIO = 10 ** (8 / 10)  # of powers: 8 dB
_POWER_FLOOR = 10 ** (-75 / 10)


@jit_kernel
def _has_masked_onset(powers: Float64Array) -> bool:
    """Check the powers (4, n_channels) of the latest frames for an onset from frame 0 to 2.

    Frame 3 allows for a delay between the channels.
    """
    for channel in range(powers.shape[1]):
        rise = powers[2, channel] / powers[0, channel]
        if rise < _MIN_RATIO:
            continue
        for other in range(powers.shape[1]):
            other_rise = (
                max(powers[1, other], powers[2, other], powers[3, other]) / powers[0, other]
            )
            is_loud = min(powers[0, other], powers[2, other]) > _MIN_RATIO * powers[0, channel]
            if is_loud and rise > _MIN_RATIO * max(other_rise, 1.0):
                return True
    return False


@jit_kernel
def _accumulate_moments(samples: Float32Array, moments: Float64Array) -> None:
    total = 0.0
    sum_of_squares = 0.0
    for i in range(len(samples)):
        total += samples[i]
        sum_of_squares += np.float64(samples[i]) ** 2
    moments[0] += total
    moments[1] += sum_of_squares


@jit_kernel
def _find_switches(
    channels: Float32Array,
    start_index: int,
    moments: Float64Array,
    powers: Float64Array,
    hold_frames: Int64Array,
) -> Int64Array:
    """Return the stream indexes at which separation starts or ends, and update the state."""
    sample_count = channels.shape[1]
    switches = np.empty(sample_count // _FRAME_SAMPLES + 1, np.int64)
    switch_count = 0
    start = 0
    while start < sample_count:
        stop = start + _FRAME_SAMPLES - (start_index + start) % _FRAME_SAMPLES
        for channel in range(len(channels)):
            _accumulate_moments(channels[channel][start:stop], moments[channel])
        if stop > sample_count:
            break
        for channel in range(len(channels)):
            for frame in range(3):
                powers[frame, channel] = powers[frame + 1, channel]
            mean = moments[channel, 0] / _FRAME_SAMPLES
            variance = moments[channel, 1] / _FRAME_SAMPLES - mean * mean
            powers[3, channel] = max(variance, _POWER_FLOOR)
            moments[channel, 0] = 0.0
            moments[channel, 1] = 0.0
        was_separate = hold_frames[0] > 0
        hold_frames[0] = _HOLD_FRAMES if _has_masked_onset(powers) else max(hold_frames[0] - 1, 0)
        if (hold_frames[0] > 0) != was_separate:
            switches[switch_count] = start_index + stop
            switch_count += 1
        start = stop
    return switches[:switch_count]


class ChannelSeparator:
    """Decides when the channels of one track need separate detection. It starts with the mix."""

    def __init__(self, channel_count: int) -> None:
        self.channel_count = channel_count
        self._moments = np.zeros((channel_count, 2))  # of the incomplete frame
        self._powers = np.full((4, channel_count), _POWER_FLOOR)
        self._hold_frames = np.zeros(1, np.int64)

    def push(self, channels: Float32Array, start_index: int) -> list[tuple[int, bool]]:
        """Split (n_channels, n_samples) into spans; return each one's stop index and decision."""
        is_separate = bool(self._hold_frames[0])
        switches = _find_switches(
            np.ascontiguousarray(channels),
            start_index,
            self._moments,
            self._powers,
            self._hold_frames,
        )
        spans = []
        for stop_index in (*switches.tolist(), start_index + channels.shape[1]):
            spans.append((stop_index, is_separate))
            is_separate = not is_separate
        return spans
