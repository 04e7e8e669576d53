"""Detects that a source has paused, as a radio receiver does when its squelch closes."""

import math

_MIN_PAUSE_S = 0.5


class PauseDetector:
    """Distinguishes a pause from the regular wait between bursts, such as HLS segments.

    All times are in seconds, from `time.monotonic`.
    """

    def __init__(self) -> None:
        self.deadline = math.inf  # the source has paused if no audio arrives before it
        self._arrived_at = math.inf
        self._playback_ends_at = -math.inf  # if the audio were played as it arrives
        self._burst_interval_s = 0.0

    def push(self, duration_s: float, now: float) -> None:
        """Record the arrival of `duration_s` of audio."""
        if now - self._arrived_at > _MIN_PAUSE_S:
            self._burst_interval_s = now - self._arrived_at
        self._arrived_at = now
        self._playback_ends_at = max(self._playback_ends_at, now) + duration_s
        expected_at = min(self._playback_ends_at, now + self._burst_interval_s)
        self.deadline = expected_at + _MIN_PAUSE_S

    def pop_pause(self, now: float) -> bool:
        """Return True once for each pause."""
        if now < self.deadline:
            return False
        self.deadline = math.inf
        self._playback_ends_at = now
        return True
