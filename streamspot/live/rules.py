"""Decides which sounds a stream reports: its active hours and its cool-down."""

import time
from collections.abc import Callable
from datetime import datetime, tzinfo

from streamspot.messages import Hit
from streamspot.settings import StreamSettings
from streamspot.settings.hours import is_within_hours
from streamspot.stream_config import LabelKey

# Returns one or more times of a hit, in seconds. A cool-down ends when any of them has advanced.
type CoolDownClock = Callable[[Hit], tuple[float, ...]]


def get_live_times(hit: Hit) -> tuple[float, float]:
    """Return audio time and real time: audio can run ahead, and it stops during an outage."""
    return hit.start, time.monotonic()


class Rules:
    """`settings` and `zone` may be replaced at any time, and running cool-downs then continue."""

    def __init__(
        self, settings: StreamSettings, zone: tzinfo | None, clock: CoolDownClock = get_live_times
    ) -> None:
        self.settings = settings
        self.zone = zone
        self._clock = clock
        self._last_admitted: dict[LabelKey, tuple[float, ...]] = {}

    def is_active(self, moment: datetime | None) -> bool:
        """Return whether `moment` is within the stream's `hours`."""
        if self.settings.hours is None or moment is None:
            return True
        return is_within_hours(self.settings.hours, moment.astimezone(self.zone))

    def admit(self, hit: Hit) -> bool:
        """Return whether to report the sound that starts with `hit`. If so, start a cool-down."""
        label = LabelKey(hit.kind, hit.label)
        times = self._clock(hit)
        if not self.is_active(hit.time) or self._is_cooling_down(label, times):
            return False
        self._last_admitted[label] = times
        return True

    def _is_cooling_down(self, label: LabelKey, times: tuple[float, ...]) -> bool:
        if label not in self._last_admitted:
            return False
        return all(
            abs(current_s - previous_s) < self.settings.cool_down_s
            for current_s, previous_s in zip(times, self._last_admitted[label], strict=True)
        )
