"""Turns a live stream's samples into reports with one time axis, across reconnects and reloads."""

from collections import deque
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streamspot.audio.blocks import Block, BlockHistory, merge_blocks
from streamspot.audio.units import RATE_HZ, to_samples
from streamspot.events.latent import HOP_S
from streamspot.live.rules import Rules
from streamspot.messages import Hit, shift_hit
from streamspot.signals.spotter import BlockSpotter
from streamspot.spotter import MIN_BLOCK_SAMPLES, Spotter

MIN_NEAR_MISS_SCORE = 0.2
_HISTORY_SAMPLES = 16 * RATE_HZ
_RECENT_HIT_COUNT = 64  # more than occur in the seconds that a reconnection repeats
_HOP_SAMPLES = to_samples(HOP_S)
_PRIMING_SAMPLES = 60 * _HOP_SAMPLES  # whole hops, so that a new spotter scores the same windows


class HitReport(msgspec.Struct, tag=True):
    """A hit to publish."""

    hit: Hit
    is_first: bool = True  # False for the end of an event whose onset was reported


class NearMiss(msgspec.Struct, tag=True):
    """A hit that a lower threshold would have reported."""

    hit: Hit


type DetectionReport = HitReport | NearMiss


class _OpenEvent(NamedTuple):
    onset: Hit  # with the session's id and times
    is_admitted: bool  # the end is reported only if the onset was


class DetectionSession:
    """Runs a spotter, converts its hits to stream time and clock time, and applies the rules.

    `clock` maps the seconds of audio so far to the time of the latest sample.
    """

    def __init__(self, spotter: Spotter, rules: Rules, clock: Callable[[float], datetime]) -> None:
        self.spotter = spotter
        self.audio = BlockHistory(_HISTORY_SAMPLES)
        self._block_spotter = BlockSpotter(spotter)
        self._rules = rules
        self._clock = clock
        self._origin_index = 0  # the index in `audio` of the spotter's first sample
        self._next_index = 0  # and of the next sample to give it
        self._open_events: dict[str, _OpenEvent] = {}  # by the id that the spotter uses
        self._recent_hits: deque[Hit] = deque(maxlen=_RECENT_HIT_COUNT)
        self._expected_repeats: list[Hit] = []  # at the times at which they will occur again

    @property
    def audio_s(self) -> float:
        return self.audio.count / RATE_HZ

    def push(self, block: Block) -> list[DetectionReport]:
        self.audio.push(block)
        if self.audio.count - self._next_index < MIN_BLOCK_SAMPLES:
            return []
        return self._report_hits(self._process_audio(self.audio.count))

    def preview(self) -> list[DetectionReport]:
        """Report the sounds just before a pause in the audio, without waiting for what follows."""
        return self._report_hits(
            self._process_audio(self.audio.count) + self._block_spotter.preview()
        )

    def flush(self) -> list[DetectionReport]:
        """End the open events at a disconnect. Later audio continues the time axis."""
        reports = self._report_hits(
            self._process_audio(self.audio.count) + self._block_spotter.flush()
        )
        self._start_spotter(self.spotter, self.audio.count)
        return reports

    def expect_repeat(self, duration_s: float) -> None:
        """Suppress the hits of the last `duration_s` in the next audio, which repeats that span."""
        self._expected_repeats = [
            shift_hit(hit, duration_s)
            for hit in self._recent_hits
            if hit.end > self.audio_s - duration_s
        ]

    def restart(self) -> list[DetectionReport]:
        """Discard the spotter's state after an error, and end each open event at its onset."""
        reports: list[DetectionReport] = [
            HitReport(replace(event.onset, ongoing=False), is_first=False)
            for event in self._open_events.values()
            if event.is_admitted
        ]
        self._open_events.clear()
        self.spotter.reset()
        self._start_spotter(self.spotter, self.audio.count)
        return reports

    def switch_spotter(self, spotter: Spotter) -> list[DetectionReport]:
        """Continue with another spotter.

        It first processes the last seconds again, so that a keyword in progress is detected and an
        open event keeps its id.
        """
        due_reports = self._report_hits(self._block_spotter.release_delayed_hits())
        previous_events = {event.onset.label: event for event in self._open_events.values()}
        ends = [hit for hit in self._block_spotter.flush() if hit.id in self._open_events]
        end_reports = self._report_hits(ends)

        stop_index = self._next_index
        partial_hop = (stop_index - self._origin_index) % _HOP_SAMPLES
        priming_index = stop_index - _PRIMING_SAMPLES - partial_hop
        self._start_spotter(spotter, max(priming_index, self._origin_index))
        hits = self._process_audio(stop_index) + self._block_spotter.release_delayed_hits()
        latest_messages = {hit.id: hit for hit in hits}
        onsets = [hit for hit in latest_messages.values() if hit.ongoing]

        self._open_events = {
            hit.id: previous_events[hit.label] for hit in onsets if hit.label in previous_events
        }
        continued_ids = {event.onset.id for event in self._open_events.values()}
        reports = [report for report in end_reports if report.hit.id not in continued_ids]
        new_onsets = [hit for hit in onsets if hit.label not in previous_events]
        return due_reports + reports + self._report_hits(new_onsets)

    def _start_spotter(self, spotter: Spotter, origin_index: int) -> None:
        self.spotter = spotter
        self._block_spotter = BlockSpotter(spotter)
        self._origin_index = origin_index
        self._next_index = origin_index

    def _process_audio(self, stop_index: int) -> list[Hit]:
        blocks = merge_blocks(self.audio.read_blocks(self._next_index, stop_index))
        self._next_index = stop_index
        return [hit for block in blocks for hit in self._block_spotter.push(block)]

    def _report_hits(self, hits: list[Hit]) -> list[DetectionReport]:
        reports: list[DetectionReport] = []
        for hit in map(self._to_stream_time, hits):
            if self.spotter.meets_threshold(hit):
                self._recent_hits.append(hit)
            if event := self._open_events.pop(hit.id, None):
                if event.is_admitted:
                    reports.append(HitReport(_merge_with_onset(hit, event.onset), is_first=False))
            elif report := self._report_new_sound(hit):
                reports.append(report)
        return reports

    def _report_new_sound(self, hit: Hit) -> DetectionReport | None:
        age = timedelta(seconds=self.audio_s - hit.start)
        hit = replace(hit, time=self._clock(self.audio_s) - age)
        if not self.spotter.meets_threshold(hit):
            is_near_miss = hit.score >= MIN_NEAR_MISS_SCORE and self._rules.is_active(hit.time)
            return NearMiss(hit) if is_near_miss else None
        is_admitted = not self._is_repeat(hit) and self._rules.admit(hit)
        if hit.ongoing:
            self._open_events[hit.id] = _OpenEvent(hit, is_admitted)
        return HitReport(hit) if is_admitted else None

    def _is_repeat(self, hit: Hit) -> bool:
        return any(
            hit.label == repeat.label and hit.start < repeat.end and repeat.start < hit.end
            for repeat in self._expected_repeats
        )

    def _to_stream_time(self, hit: Hit) -> Hit:
        return shift_hit(hit, self._origin_index / RATE_HZ)


def _merge_with_onset(end: Hit, onset: Hit) -> Hit:
    """Give an event's last message the id and clock of its onset, and the better score of both."""
    assert onset.time
    start_s = end.start
    if end.id != onset.id:  # the spotter was switched, and the new one may have missed the start
        start_s = min(onset.start, start_s)
    best = max(onset, end, key=lambda hit: hit.score)
    return replace(
        end,
        id=onset.id,
        score=best.score,
        start=start_s,
        peak=max(best.peak, start_s),
        time=onset.time + timedelta(seconds=start_s - onset.start),
    )
