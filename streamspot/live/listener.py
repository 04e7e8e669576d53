"""Runs one live stream without a monitor, as an iterator of messages."""

import time
from collections.abc import Iterable, Iterator
from datetime import tzinfo

from msgspec.structs import replace

from streamspot.audio.sources import SourceLike, open_source
from streamspot.live.health import Health, log_status_change
from streamspot.live.rules import Rules
from streamspot.live.session import HitReport
from streamspot.live.stream import POLL_INTERVAL_S, LiveStream, StatusReport, StreamReport
from streamspot.messages import Message
from streamspot.outputs.base import StatusChangeDetector
from streamspot.spotter import Spotter


class Listener:
    """Yields numbered hits and statuses until the source ends or `stop` is called.

    If the source fails, its error is raised after a last status that reports it. A file plays in
    real time. `spotter` is not modified.
    """

    def __init__(
        self,
        source: SourceLike,
        spotter: Spotter | None = None,
        *,
        name: str = "",
        zone: tzinfo | None = None,
    ) -> None:
        self._source = open_source(source, real_time=True)
        self.name = name or self._source.name
        spotter = spotter or Spotter()
        config = spotter.models.resolve_stream_config(
            self.name,
            self._source.settings,
            default_threshold=spotter.config.default_threshold,
        )
        self.spotter = Spotter.from_config(spotter.models, config)
        self.health = Health()
        self._zone = zone
        self._stop_requested = False
        self._seq = 0
        self._status_changes = StatusChangeDetector()

    def stop(self) -> None:
        """End the iteration after the pending hits. Safe in a signal handler or another thread."""
        self._stop_requested = True

    def __iter__(self) -> Iterator[Message]:
        self.spotter.warm_up()
        rules = Rules(self._source.settings, self._zone)
        stream = LiveStream(self._source, self.spotter, rules, reconnect=False, health=self.health)
        try:
            yield from self._to_messages([StatusReport(stream.get_status())], stream)
            while not (self._stop_requested or stream.last_disconnect):
                if stream.needs_poll(time.monotonic()):
                    yield from self._to_messages(stream.poll(), stream)
                else:
                    time.sleep(POLL_INTERVAL_S)
            if not stream.last_disconnect:
                yield from self._to_messages(stream.finish(), stream)
        finally:
            stream.close(timeout_s=1)
        if stream.last_disconnect and stream.last_disconnect.error:
            raise stream.last_disconnect.error

    def _to_messages(
        self, reports: Iterable[StreamReport], stream: LiveStream
    ) -> Iterator[Message]:
        for report in reports:
            match report:
                case HitReport(hit=hit):
                    self._seq += 1
                    yield replace(hit, seq=self._seq)
                case StatusReport(status=status):
                    change = self._status_changes.update(status)
                    if change and not stream.last_disconnect:  # that error is raised instead
                        log_status_change(change)
                    yield replace(status, seq=self._seq)
