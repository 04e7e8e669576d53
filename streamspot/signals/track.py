"""Runs spotters on one track: on its mix, or on each channel while the channels differ."""

import itertools
from collections.abc import Iterable
from typing import Protocol, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from streamspot.audio.blocks import Block, BlockHistory
from streamspot.audio.units import RATE_HZ, SILENCE_DBFS, compute_level_dbfs, to_samples
from streamspot.events.latent import HOP_S
from streamspot.messages import Hit, shift_hit
from streamspot.signals.merging import Detection
from streamspot.stream_config import StreamConfig
lazy from streamspot.signals.separation import ChannelSeparator

_HOP_SAMPLES = to_samples(HOP_S)
_PRIMING_SAMPLES = to_samples(8)  # the earlier audio with which a new spotter starts
_SETTLING_S = 2.0  # in which its hits are ignored, since it starts in the middle of sounds
_MAX_BRIDGED_GAP_SAMPLES = RATE_HZ  # a longer gap ends the detection, which restarts after it
_MAX_PENDING_S = 2.0  # a spotter reports a sound within this time of its end
_MIN_DOMINANCE_DB = 10.0  # above all other channels, for a hit in the mix to have a channel

_signal_ids = itertools.count()


class SampleSpotter(Protocol):
    """The part of `Spotter` that this package uses."""

    config: StreamConfig

    def for_stream(self, name: str) -> Self: ...

    def push_unfiltered(self, samples: ArrayLike) -> list[Hit]: ...

    def flush(self) -> list[Hit]: ...

    def reset(self) -> None: ...

    def meets_threshold(self, hit: Hit) -> bool: ...


class SpotterPool:
    """Lends spotters that are reset. It starts with `spotter`, and copies it when necessary."""

    def __init__(self, spotter: SampleSpotter) -> None:
        self._template = spotter
        self._idle = [spotter]

    def acquire(self) -> SampleSpotter:
        if self._idle:
            return self._idle.pop()
        return self._template.for_stream(self._template.config.name)

    def release(self, spotter: SampleSpotter) -> None:
        self._idle.append(spotter)


class _Signal:
    """A spotter for one channel, or for the mix if `channel` is None, from `start_index` on."""

    def __init__(
        self, spotter: SampleSpotter, channel: int | None, start_index: int, *, is_primed: bool
    ) -> None:
        self.id = next(_signal_ids)
        self.spotter = spotter
        self.channel = channel
        self.open_ids: set[str] = set()
        self.is_retired = False  # it only finishes its open events
        self._start_s = start_index / RATE_HZ
        self._next_index = start_index
        self._min_start_s = _SETTLING_S if is_primed else 0.0

    def advance(self, history: BlockHistory, stop_index: int) -> list[Hit]:
        samples = history.read_samples(self._next_index, stop_index, self.channel)
        self._next_index = stop_index
        return self._filter_hits(self.spotter.push_unfiltered(samples))

    def flush(self) -> list[Hit]:
        return self._filter_hits(self.spotter.flush())

    def _filter_hits(self, hits: list[Hit]) -> list[Hit]:
        accepted_hits = []
        for hit in hits:
            if hit.id in self.open_ids:
                self.open_ids.remove(hit.id)
            elif self.is_retired or hit.start < self._min_start_s:
                continue
            if hit.ongoing:
                self.open_ids.add(hit.id)
            accepted_hits.append(shift_hit(hit, self._start_s))
        return accepted_hits


class TrackSpotter:
    """Detects in the blocks of one track, whose first sample has the index `start_index`.

    `number` is the track's number, or None for the only track of a source.
    """

    def __init__(self, pool: SpotterPool, number: int | None, start_index: int) -> None:
        self._pool = pool
        self._number = number
        self._history = BlockHistory(_PRIMING_SAMPLES + _HOP_SAMPLES, start_index)
        self._signals: list[_Signal] = []
        self._separator: ChannelSeparator | None = None
        self._run_start_index = start_index  # of the audio since the last long gap
        self._run_stop_index = start_index

    @property
    def signal_count(self) -> int:
        return len(self._signals)

    def push(self, block: Block) -> list[Detection]:
        start_index = self._history.count
        self._history.push(block)
        if block.is_gap:
            # The return of the audio after a gap is not a sudden noise, so the spotters must not
            # take the gap for the background.
            gap_samples = self._history.count - self._run_stop_index
            run_samples = self._run_stop_index - self._run_start_index
            return self.flush() if gap_samples >= min(_MAX_BRIDGED_GAP_SAMPLES, run_samples) else []
        if not self._signals:
            self._run_start_index = start_index
        self._run_stop_index = self._history.count
        detections = []
        for stop_index, channels in self._select_channels(block, start_index):
            self._switch_signals(channels, start_index)
            for signal in self._signals:
                detections += self._describe_hits(signal, signal.advance(self._history, stop_index))
            start_index = stop_index
        return detections

    def flush(self) -> list[Detection]:
        """End the detection. The next audio starts it again."""
        detections = []
        for signal in self._signals:
            detections += self._describe_hits(signal, signal.flush())
            self._pool.release(signal.spotter)
        self._signals = []
        self._separator = None
        return detections

    def preview(self) -> list[Detection]:
        """Return the hits that `flush` would add, without ending the detection."""
        detections = []
        min_end_s = self._run_stop_index / RATE_HZ - _MAX_PENDING_S
        for channel in [signal.channel for signal in self._signals if not signal.is_retired]:
            signal = self._create_signal(channel, self._run_stop_index)
            hits = signal.advance(self._history, self._run_stop_index) + signal.flush()
            self._pool.release(signal.spotter)
            final_hits = (hit for hit in hits if hit.end > min_end_s and not hit.ongoing)
            detections += self._describe_hits(
                signal, filter(signal.spotter.meets_threshold, final_hits)
            )
        return detections

    def _select_channels(
        self, block: Block, start_index: int
    ) -> list[tuple[int, list[int | None]]]:
        """Return the stop index of each span of `block`, with the channels to detect on."""
        if block.channels is None:
            self._separator = None
            return [(self._history.count, [None])]
        channel_count = len(block.channels)
        if not self._separator or self._separator.channel_count != channel_count:
            self._separator = ChannelSeparator(channel_count)
        return [
            (stop_index, list(range(1, channel_count + 1)) if is_separate else [None])
            for stop_index, is_separate in self._separator.push(block.channels, start_index)
        ]

    def _switch_signals(self, channels: list[int | None], index: int) -> None:
        for signal in list(self._signals):
            signal.is_retired |= signal.channel not in channels
            if signal.is_retired and not signal.open_ids:
                self._signals.remove(signal)
                signal.spotter.reset()
                self._pool.release(signal.spotter)
        active_channels = [signal.channel for signal in self._signals if not signal.is_retired]
        for channel in channels:
            if channel not in active_channels:
                self._signals.append(self._create_signal(channel, index))

    def _create_signal(self, channel: int | None, index: int) -> _Signal:
        """Create a signal that starts early enough to find the sounds in progress at `index`."""
        # At a whole hop, so that it scores the same windows as a spotter that never stopped.
        start_index = (index - _PRIMING_SAMPLES) // _HOP_SAMPLES * _HOP_SAMPLES
        return _Signal(
            self._pool.acquire(),
            channel,
            max(start_index, self._run_start_index),
            is_primed=start_index > self._run_start_index,
        )

    def _describe_hits(self, signal: _Signal, hits: Iterable[Hit]) -> list[Detection]:
        detections = []
        for hit in hits:
            levels_dbfs = self._measure_levels(hit)
            channel = signal.channel or _find_dominant_channel(levels_dbfs)
            level_dbfs = levels_dbfs.get(signal.channel, SILENCE_DBFS)
            located_hit = replace(hit, track=self._number, channel=channel)
            detections.append(Detection(located_hit, signal.id, level_dbfs))
        return detections

    def _measure_levels(self, hit: Hit) -> dict[int | None, float]:
        """Return the levels of the mix and of each channel, in the part of `hit` that is kept."""
        start_index = max(to_samples(hit.start), self._history.start_index)
        channel_count = self._separator.channel_count if self._separator else 0
        levels_dbfs = {}
        for channel in (None, *range(1, channel_count + 1)):
            samples = self._history.read_samples(start_index, to_samples(hit.end), channel)
            levels_dbfs[channel] = compute_level_dbfs(np.diff(samples))  # without hum and offset
        return levels_dbfs


def _find_dominant_channel(levels_dbfs: dict[int | None, float]) -> int | None:
    channels = sorted(filter(None, levels_dbfs), key=lambda channel: -levels_dbfs[channel])
    if channels and levels_dbfs[channels[0]] - levels_dbfs[channels[1]] >= _MIN_DOMINANCE_DB:
        return channels[0]
    return None
