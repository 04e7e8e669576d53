"""What all outputs share: a filter, and the detection of status changes."""

from typing import NamedTuple

from streamspot.messages import Hit, Message, Status
from streamspot.settings import FilteredOutputSettings


def matches_filter(message: Message, settings: FilteredOutputSettings) -> bool:
    """Return whether an output's `streams` and `labels`, already resolved, include `message`."""
    if settings.streams is not None and message.stream not in settings.streams:
        return False
    if settings.labels is not None and isinstance(message, Hit):
        return message.label in settings.labels
    return True


class StatusChange(NamedTuple):
    previous: Status | None
    current: Status


class StatusChangeDetector:
    """Separates changes of a stream's state, warnings or error from repeated heartbeats."""

    def __init__(self) -> None:
        self._latest: dict[str, Status] = {}

    def update(self, status: Status) -> StatusChange | None:
        """Record `status` and return the change, if any. A stream's first status is a change."""
        previous = self._latest.get(status.stream)
        self._latest[status.stream] = status
        if previous and previous.condition == status.condition:
            return None
        return StatusChange(previous, status)

    def reset(self) -> None:
        self._latest.clear()
