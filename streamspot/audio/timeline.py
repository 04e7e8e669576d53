"""Finds the gaps in a track from the timestamps of its frames.

A frame's lag is its timestamp minus the duration of the frames before it. Missing audio raises the
lag permanently. Jitter, a burst after a stall, or a corrupt timestamp raises it only for a while.
A rise is therefore a gap only as far as all the frames of a lookahead window confirm it.
"""

import math
from collections import deque
from typing import NamedTuple

MIN_GAP_S = 0.1  # a shorter gap cannot be distinguished from jitter, if the timestamps have any
_MIN_EXACT_GAP_S = 0.009  # if they have none; RTP packets can be as short as 10 ms
_ROUNDING_S = 0.004  # Matroska and FLV store milliseconds
_JITTER_MEMORY_S = 10.0
_MAX_LOOKAHEAD_S = 60.0
MAX_DRIFT_S = 0.03  # between the timestamps and the timeline
_MAX_CLOCK_ERROR = 0.01  # as a fraction of the sample rate
_MIN_RESET_S = 1.0  # a lag that is this much too low, for this long, is a reset of the timestamps


class Gap(NamedTuple):
    duration_s: float


class _Entry[Frame](NamedTuple):
    frame: Frame
    start_s: float  # the duration of all earlier frames, without gaps
    duration_s: float
    lag_s: float


class Timeline[Frame]:
    """Passes frames through in order, and inserts a `Gap` where audio is missing.

    No frame is ever dropped. A jump backward, or forward by `max_gap_s` or more, is a reset of the
    timestamps, after which the timeline simply continues.
    """

    def __init__(self, start_timestamp_s: float, *, lookahead_s: float, max_gap_s: float) -> None:
        self.matches_timestamps = True  # whether every frame so far is where its timestamp says
        self._start_timestamp_s = start_timestamp_s
        self._lookahead_s = lookahead_s
        self._max_gap_s = max_gap_s
        self._input_s = 0.0
        self._input_lag_s = start_timestamp_s  # of the frame that was pushed last
        self._output_lag_s = start_timestamp_s  # of the frame that was released last
        self._exact_lag_s = start_timestamp_s  # that exact timestamps would have
        self._base_lag_s = start_timestamp_s  # the same, corrected for drift and resets
        self._low_lag_duration_s = 0.0
        self._last_jitter_s = -math.inf
        self._max_jitter_s = 0.0
        self._pending: deque[_Entry[Frame]] = deque()
        self._lag_minima_s: deque[float] = deque()  # a monotonic queue over `_pending`
        self._candidate_lag_s = math.inf  # the minimum lag when the deadline was set
        self._deadline_s = 0.0

    @property
    def duration_s(self) -> float:
        """The duration of all frames and of the gaps that are certain."""
        return self._input_s + self._exact_lag_s - self._start_timestamp_s

    @property
    def end_timestamp_s(self) -> float:
        """The end of the last frame, by its timestamp or by the timeline, whichever is later."""
        return self._input_s + max(self._input_lag_s, self._exact_lag_s)

    def push(self, frame: Frame, timestamp_s: float | None, duration_s: float) -> list[Frame | Gap]:
        """Add a frame, and return the frames and gaps that are now certain."""
        start_s = self._input_s
        lag_s = self._input_lag_s if timestamp_s is None else timestamp_s - start_s
        step_s = lag_s - self._input_lag_s
        self._input_s += duration_s
        self._input_lag_s = lag_s
        if step_s < -_ROUNDING_S:
            self._last_jitter_s = start_s
        if step_s <= _MIN_EXACT_GAP_S and not self._pending:
            self._accept_lag(lag_s, duration_s)
            return [frame]
        self._pending.append(_Entry(frame, start_s, duration_s, lag_s))
        while self._lag_minima_s and self._lag_minima_s[-1] > lag_s:
            self._lag_minima_s.pop()
        self._lag_minima_s.append(lag_s)
        return self._release_frames(is_final=False)

    def flush(self) -> list[Frame | Gap]:
        return self._release_frames(is_final=True)

    def _release_frames(self, *, is_final: bool) -> list[Frame | Gap]:
        items: list[Frame | Gap] = []
        while self._pending:
            entry = self._pending[0]
            gap_s = self._lag_minima_s[0] - max(self._output_lag_s, self._base_lag_s)
            has_jitter = self._last_jitter_s > entry.start_s - _JITTER_MEMORY_S
            min_gap_s = MIN_GAP_S if has_jitter else _MIN_EXACT_GAP_S
            if is_final and has_jitter:  # the track may end inside a burst
                min_gap_s += self._max_jitter_s
            if gap_s > min_gap_s:
                if not (is_final or self._is_lookahead_complete()):
                    break
                self._base_lag_s = self._lag_minima_s[0]
                if gap_s < self._max_gap_s:
                    items.append(Gap(gap_s))
                    self._exact_lag_s += gap_s
            elif has_jitter:
                self._max_jitter_s = max(self._max_jitter_s, entry.lag_s - self._output_lag_s)
            self._pending.popleft()
            if self._lag_minima_s[0] == entry.lag_s:
                self._lag_minima_s.popleft()
            self._candidate_lag_s = math.inf
            self._accept_lag(entry.lag_s, entry.duration_s)
            items.append(entry.frame)
        return items

    def _is_lookahead_complete(self) -> bool:
        """Return whether the first pending frame has enough audio after it.

        The lookahead is extended while the lag falls, as it does when a stalled sender catches up.
        """
        start_s = self._pending[0].start_s
        min_lag_s = self._lag_minima_s[0]
        if min_lag_s < self._candidate_lag_s - MIN_GAP_S:
            is_new_candidate = self._candidate_lag_s == math.inf
            self._deadline_s = (start_s if is_new_candidate else self._input_s) + self._lookahead_s
            self._candidate_lag_s = min_lag_s
        return self._input_s >= min(self._deadline_s, start_s + _MAX_LOOKAHEAD_S)

    def _accept_lag(self, lag_s: float, duration_s: float) -> None:
        self._output_lag_s = lag_s
        if not -MAX_DRIFT_S < lag_s - self._exact_lag_s < MAX_DRIFT_S:
            self.matches_timestamps = False
        deficit_s = self._base_lag_s - lag_s
        if deficit_s > _MIN_RESET_S:
            self._low_lag_duration_s += duration_s
            if self._low_lag_duration_s > _MIN_RESET_S:
                self._base_lag_s = lag_s
        else:
            self._low_lag_duration_s = 0.0
            if deficit_s > _ROUNDING_S:  # otherwise a slow clock would hide later gaps
                self._base_lag_s -= _MAX_CLOCK_ERROR * duration_s
