"""Keeps the latest status of every stream, and creates statuses for unresponsive workers."""

import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from streamspot.audio.sources.base import STALL_TIMEOUT_S
from streamspot.audio.units import SILENCE_DBFS
from streamspot.live.health import log_status_change
from streamspot.messages import Status, StreamState
from streamspot.outputs.base import StatusChangeDetector

_MAX_HEARTBEAT_INTERVAL_S = 2.0
_WORKER_TIMEOUT_S = STALL_TIMEOUT_S / 2


class StreamSnapshot(NamedTuple):
    status: Status
    since_audio_s: float | None  # None if no audio has ever arrived


def create_idle_status(stream: str, state: StreamState) -> Status:
    """Return the status of a stream that has no audio."""
    now = datetime.now(UTC)
    return Status(stream=stream, state=state, time=now, audio_s=0, level_dbfs=SILENCE_DBFS)


class StatusRegistry:
    """One thread writes it. Any thread may call `get_snapshots`."""

    def __init__(self) -> None:
        self._statuses: dict[str, Status] = {}
        self._status_changes = StatusChangeDetector()
        self._published_at: dict[str, float] = {}
        self._worker_reported_at: dict[str, float] = {}
        self._audio_received_at: dict[str, float] = {}

    def __contains__(self, stream: str) -> bool:
        return stream in self._statuses

    def set_streams(self, streams: Iterable[str]) -> None:
        self._statuses = {
            name: self._statuses.get(name) or create_idle_status(name, "starting")
            for name in streams
        }

    def get_snapshots(self) -> list[StreamSnapshot]:
        snapshots = []
        for name, status in list(self._statuses.items()):
            received_at = self._audio_received_at.get(name)
            since_audio_s = None if received_at is None else time.monotonic() - received_at
            snapshots.append(StreamSnapshot(status, since_audio_s))
        return snapshots

    def record(self, status: Status, *, from_worker: bool) -> None:
        """Store a status that is about to be published, and log what changed."""
        name = status.stream
        previous = self._statuses.get(name)
        if not previous:
            return  # the last status of a removed stream
        if change := self._status_changes.update(status):
            log_status_change(change)
        now = time.monotonic()
        self._statuses[name] = status
        self._published_at[name] = now
        if from_worker:
            self._worker_reported_at[name] = now
            if status.audio_s != previous.audio_s and status.state == "up":
                self._audio_received_at[name] = now

    def create_stopped_status(self, stream: str, error: str | None) -> Status:
        """Return the latest status changed to `down`, or to `ended` if there is no `error`."""
        return replace(
            self._statuses[stream],
            time=datetime.now(UTC),
            state="down" if error else "ended",
            error=error,
            level_dbfs=SILENCE_DBFS,
            warnings=(),
        )

    def create_overdue_statuses(self) -> Iterator[Status]:
        """Yield a heartbeat for each stream whose worker has not sent one in time."""
        now = time.monotonic()
        for name, status in list(self._statuses.items()):
            published_at = self._published_at.get(name)
            if published_at is not None and now - published_at < _MAX_HEARTBEAT_INTERVAL_S:
                continue
            if status.state == "up" and now - self._worker_reported_at[name] > _WORKER_TIMEOUT_S:
                yield self.create_stopped_status(name, "its worker process does not respond")
            else:
                yield replace(status, time=datetime.now(UTC))
