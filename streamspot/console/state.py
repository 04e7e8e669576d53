"""The state that the routes share, and the broadcast of events to open pages."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Generator
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Annotated, Literal, NamedTuple

from fastapi import Depends, Request

from streamspot.console.auth import Authenticator
from streamspot.keywords.keyword import Keyword
from streamspot.messages import Hit, Message, to_wire_fields
from streamspot.monitor.monitor import Monitor
from streamspot.settings import Settings
from streamspot.stream_config import Models
from streamspot.util.errors import StorageError

type EventName = Literal["hit", "changed", "labels"]

_MAX_BUFFERED_EVENTS = 1000
_HIT_COUNT_CACHE_S = 2.0


class BroadcastEvent(NamedTuple):
    name: EventName
    data: object


class EventBroadcaster:
    """Passes events from any thread to every subscriber on the server's event loop."""

    def __init__(self) -> None:
        self._events: deque[BroadcastEvent] = deque(maxlen=_MAX_BUFFERED_EVENTS)
        self._event_count = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._event_added = asyncio.Event()
        self._is_closed = False

    def publish(self, name: EventName, data: object = None) -> None:
        """Send an event to all subscribers. Never blocks."""
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._append, BroadcastEvent(name, data))

    def close(self) -> None:
        self._is_closed = True
        self.publish("changed")  # wakes the subscribers

    async def subscribe(self, *, heartbeat_s: float) -> AsyncIterator[BroadcastEvent | None]:
        """Yield new events, and None at the start and then every `heartbeat_s`.

        A subscriber that falls behind skips the oldest events.
        """
        loop = asyncio.get_running_loop()
        self._loop = loop
        read_count = self._event_count
        heartbeat_at = 0.0
        while not self._is_closed:
            if loop.time() >= heartbeat_at:
                heartbeat_at = loop.time() + heartbeat_s
                yield None
            unread_count = min(self._event_count - read_count, _MAX_BUFFERED_EVENTS)
            read_count = self._event_count
            for event in list(islice(self._events, len(self._events) - unread_count, None)):
                yield event
            if read_count == self._event_count:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._event_added.wait(), heartbeat_at - loop.time())

    def _append(self, event: BroadcastEvent) -> None:
        self._events.append(event)
        self._event_count += 1
        self._event_added.set()
        self._event_added.clear()


class ConsoleState:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.authenticator = Authenticator(self.settings.web.password, monitor.data_directory)
        self.broadcaster = EventBroadcaster()
        self.unstored_hits: deque[Hit] = deque(maxlen=100)  # for pages opened on a full disk
        self.drafts: deque[tuple[str, Keyword]] = deque(maxlen=20)  # with their ids
        self.training_lock = threading.Lock()
        self.export_lock = asyncio.Lock()
        self._hit_counts: dict[str, int] = {}
        self._hits_counted_at = 0.0
        monitor.on_message.append(self._on_message)
        monitor.on_clip_saved.append(lambda: self.broadcaster.publish("changed"))

    @property
    def settings(self) -> Settings:
        return self.monitor.config.settings

    @property
    def models(self) -> Models:
        return self.monitor.config.models

    @contextlib.contextmanager
    def edit_labels(self) -> Generator[None]:
        """Serialize a change to keywords, corrections or overrides, and reload after it."""
        with self.training_lock:
            try:
                yield
            finally:
                self.monitor.reload()
                self.broadcaster.publish("labels")

    def count_hits_in_last_hour(self) -> dict[str, int]:
        """Return the counts by stream. They are cached, since each page asks every second."""
        if time.monotonic() - self._hits_counted_at > _HIT_COUNT_CACHE_S:
            self._hits_counted_at = time.monotonic()
            since = datetime.now(UTC) - timedelta(hours=1)
            with contextlib.suppress(StorageError):
                self._hit_counts = self.monitor.journal.count_hits_by_stream(since)
        return self._hit_counts

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Hit):
            if not message.stored:
                self.unstored_hits.append(message)
            self.broadcaster.publish("hit", to_wire_fields(message))


async def _get_state(request: Request) -> ConsoleState:
    state: ConsoleState = request.app.state.console
    return state


StateDependency = Annotated[ConsoleState, Depends(_get_state)]
