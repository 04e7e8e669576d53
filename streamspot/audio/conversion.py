"""Converts audio of any sample rate and channel count to the pipeline's 16 kHz blocks."""

from collections.abc import Callable

import av
import numpy as np
from numpy.typing import ArrayLike

from streamspot.audio.blocks import Block
from streamspot.audio.units import RATE_HZ, to_amplitude
from streamspot.util.arrays import Float32Array
from streamspot.util.errors import AudioError
lazy from streamspot.audio.mixing import ChannelMixer

MAX_AMPLITUDE = 2.0**32  # far above full scale, yet its square fits in float32
_CLIPPING_AMPLITUDE = 0.975  # the largest G.711 sample is 0.98
_VALID_RATES_HZ = range(1000, 768_001)
_MAX_CHANNELS = 64  # the limit of FFmpeg's resampler


def validate_samples(samples: ArrayLike) -> Float32Array:
    """Convert mono float or int16 samples to float32 with full scale at 1, or raise AudioError."""
    array = np.asarray(samples)
    if array.ndim != 1:
        raise AudioError(f"samples must be mono, in one dimension, not of shape {array.shape}")
    if array.dtype == np.int16:
        return np.asarray(array / np.float32(32768))
    if array.dtype.kind != "f":
        raise AudioError(f"samples must be floats or int16, not {array.dtype}")
    if not -MAX_AMPLITUDE < array.min(initial=0) <= array.max(initial=0) < MAX_AMPLITUDE:
        raise AudioError("samples must be finite, but they contain NaN or infinity")
    return np.ascontiguousarray(array, np.float32)


def validate_channel_count(source_name: str, channels: int) -> None:
    if channels > _MAX_CHANNELS:
        raise AudioError(
            f"{source_name} has {channels} channels, over the limit of {_MAX_CHANNELS}"
        )


class _Resampler:
    """Resamples a stream of (n_channels, n_samples) from `rate_hz` to 16 kHz."""

    def __init__(self, rate_hz: int, channels: int) -> None:
        self._rate_hz = rate_hz
        self._channels = channels
        self._layout = av.AudioLayout(f"{channels} channels")
        self._resampler = av.AudioResampler("fltp", rate=RATE_HZ, threads=1)
        self._input_count = 0
        self._output_count = 0

    def push(self, samples: Float32Array) -> Float32Array:
        if self._rate_hz == RATE_HZ or not samples.size:
            return samples
        frame = av.AudioFrame.from_ndarray(samples, "fltp", self._layout)
        frame.sample_rate = self._rate_hz
        resampled = concatenate_frames(self._resampler.resample(frame), self._channels)
        self._input_count += samples.shape[1]
        self._output_count += resampled.shape[1]
        return resampled

    def flush(self) -> Float32Array:
        # Push zeros instead of FFmpeg's flush, which loses a signal shorter than its filter.
        expected_count = round(self._input_count * RATE_HZ / self._rate_hz)
        pending_count = max(0, expected_count - self._output_count)
        padding = np.zeros((self._channels, self._rate_hz // 10), np.float32)
        return self.push(padding)[:, :pending_count]


def concatenate_frames(frames: list[av.AudioFrame], channels: int) -> Float32Array:
    """Concatenate planar float frames to (n_channels, n_samples)."""
    arrays = [np.asarray(frame.to_ndarray(), np.float32) for frame in frames]
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate([np.empty((channels, 0), np.float32), *arrays], axis=1)


def resample(samples: Float32Array, rate_hz: int) -> Float32Array:
    """Resample a complete mono signal from `rate_hz` to 16 kHz."""
    resampler = _Resampler(rate_hz, 1)
    resampled = resampler.push(np.ascontiguousarray(samples)[None])
    return np.concatenate((resampled[0], resampler.flush()[0]))


class Converter:
    """Selects `channel` (counted from 1) or keeps all channels, resamples, applies gain and mixes.

    NaN and infinite samples become zeros, and `on_invalid` receives their duration in seconds.
    """

    def __init__(
        self,
        source_name: str,
        *,
        rate_hz: int,
        channels: int,
        channel: int | None,
        get_gain_db: Callable[[], float],
        on_invalid: Callable[[float], None],
    ) -> None:
        if rate_hz not in _VALID_RATES_HZ:
            raise AudioError(f"{source_name}: the sample rate {rate_hz} Hz is outside 1 to 768 kHz")
        validate_channel_count(source_name, channels)
        if channel is not None and not 1 <= channel <= channels:
            raise AudioError(
                f"{source_name} has no channel {channel}: it has {channels}, counted from 1"
            )
        self._rate_hz = rate_hz
        self._get_gain_db = get_gain_db
        self._on_invalid = on_invalid
        self._channel_slice = slice(None) if channel is None else slice(channel - 1, channel)
        selected_count = channels if channel is None else 1
        self._mixer = ChannelMixer(selected_count) if selected_count > 1 else None
        self._resampler = _Resampler(rate_hz, selected_count)

    def push(self, samples: Float32Array) -> Block:
        """Convert (n_samples, n_channels), with full scale at 1."""
        channels = np.ascontiguousarray(samples.T[self._channel_slice])
        peak = max(channels.max(initial=0), -channels.min(initial=0))
        if not peak < MAX_AMPLITUDE:  # also true for NaN
            is_valid = np.abs(channels) < MAX_AMPLITUDE
            invalid_count = int(np.count_nonzero(~is_valid.all(axis=0)))
            self._on_invalid(invalid_count / self._rate_hz)
            channels = np.where(is_valid, channels, np.float32(0))
        clipped_fraction = 0.0
        if not peak < _CLIPPING_AMPLITUDE:
            clipped_count = np.count_nonzero(np.abs(channels) >= _CLIPPING_AMPLITUDE)
            clipped_fraction = float(clipped_count / channels.size)
        return self._create_block(self._resampler.push(channels), clipped_fraction)

    def flush(self) -> Block:
        """Return the samples that the resampler still holds."""
        return self._create_block(self._resampler.flush(), 0.0)

    def _create_block(self, channels: Float32Array, clipped_fraction: float) -> Block:
        channels = channels * np.float32(to_amplitude(self._get_gain_db()))
        if self._mixer:
            return Block(self._mixer.push(channels), clipped_fraction, channels)
        return Block(channels[0], clipped_fraction)
