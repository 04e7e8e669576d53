"""The worker process: one thread reads each stream, and the main thread detects in all of them."""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
import time

from streamspot.live.rules import Rules
from streamspot.live.session import HitReport
from streamspot.live.stream import POLL_INTERVAL_S, LiveStream, StreamReport
from streamspot.monitor.config import ModelCache, open_live_source
from streamspot.monitor.protocol import Assignment, ReportBatch, WorkerChannel
from streamspot.settings import CONNECTION_FIELDS, StreamSettings
from streamspot.spotter import Spotter
from streamspot.stream_config import Models
from streamspot.util.errors import StreamspotError

_log = logging.getLogger(__name__)


class _Worker:
    def __init__(self, channel: WorkerChannel[ReportBatch, Assignment]) -> None:
        self._channel = channel
        self._streams: dict[str, LiveStream] = {}
        self._assignments: queue.Queue[tuple[Assignment, Models]] = queue.Queue()
        self._reports: list[StreamReport] = []
        self._keyword_errors: tuple[str, ...] = ()

    def run(self) -> None:
        """Run until the monitor assigns no streams or closes the channel."""
        threading.Thread(target=self._receive_assignments, daemon=True).start()
        with contextlib.suppress(queue.ShutDown):
            while True:
                with contextlib.suppress(queue.Empty):
                    self._apply_assignment(*self._assignments.get_nowait())
                self._poll_streams()
        for stream in self._streams.values():
            self._reports += stream.finish()
        self._send_reports()

    def _poll_streams(self) -> None:
        started_at = time.monotonic()
        for stream in self._streams.values():
            if stream.needs_poll(started_at):
                reports = list(stream.poll())
                self._reports += reports
                if any(isinstance(report, HitReport) for report in reports):
                    self._send_reports()  # a hit does not wait for the other streams
        self._send_reports()
        if not any(stream.needs_poll(started_at) for stream in self._streams.values()):
            time.sleep(POLL_INTERVAL_S)

    def _send_reports(self) -> None:
        if self._reports:
            dropped_count = self._channel.dropped_count
            self._channel.send(ReportBatch(self._reports, dropped_count, self._keyword_errors))
            self._reports = []

    def _receive_assignments(self) -> None:
        """Load the models of each assignment. This is slow, so it has its own thread."""
        model_cache = ModelCache()
        try:
            for assignment in self._channel:
                if not assignment.streams:
                    break
                try:
                    models = model_cache.load(assignment.settings)
                    Spotter.from_models(models).warm_up()
                    self._assignments.put((assignment, models))
                except StreamspotError as error:
                    _log.warning("%s", error)
        finally:
            self._assignments.shutdown()

    def _apply_assignment(self, assignment: Assignment, models: Models) -> None:
        poll_at = time.monotonic() + POLL_INTERVAL_S
        zone = assignment.settings.zone
        for name, stream in list(self._streams.items()):
            config = assignment.streams.get(name)
            if not config or _requires_reconnect(stream.settings, config.settings):
                self._reports += self._streams.pop(name).finish()
        self._keyword_errors = models.keyword_errors
        for name, config in assignment.streams.items():
            # A keyword file may have been deleted or corrupted since the monitor read it.
            spotter = Spotter.from_config(models, config.restrict_to(models.labels))
            if name in self._streams:
                self._reports += self._streams[name].reconfigure(spotter, zone)
            else:
                source = open_live_source(config.settings)
                rules = Rules(config.settings, zone)
                self._streams[name] = LiveStream(source, spotter, rules, reconnect=True)
            self._streams[name].clips_enabled = assignment.settings.clips.enabled
            if time.monotonic() > poll_at:  # a long list of streams must not delay detection
                self._poll_streams()
                poll_at = time.monotonic() + POLL_INTERVAL_S


def _requires_reconnect(old: StreamSettings, new: StreamSettings) -> bool:
    return any(getattr(old, name) != getattr(new, name) for name in CONNECTION_FIELDS)


if __name__ == "__main__":
    # A service manager signals every process, but the monitor must stop its workers itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with WorkerChannel[ReportBatch, Assignment](int(sys.argv[1]), Assignment) as monitor_channel:
        _Worker(monitor_channel).run()
    os._exit(0)  # reader threads may still be blocked inside FFmpeg
