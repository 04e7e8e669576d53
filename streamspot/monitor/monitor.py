"""The monitor's main loop, which connects configuration, workers, statuses and dispatch."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from streamspot.journal.reader import Journal
from streamspot.live.session import HitReport, NearMiss
from streamspot.live.stream import POLL_INTERVAL_S, StatusReport, StreamReport
from streamspot.messages import Message, Status
from streamspot.monitor.config import ConfigReloader, ResolvedConfig
from streamspot.monitor.dispatch import DestinationState, HitDispatcher
from streamspot.monitor.pool import ProcessPool, WorkerExited, Workers
from streamspot.monitor.status import StatusRegistry, StreamSnapshot
from streamspot.outputs.clips import ClipData
from streamspot.settings import Settings
from streamspot.storage.files import resolve_data_directory
from streamspot.storage.locks import lock_directory

_SUPERVISION_INTERVAL_S = 0.25
_SHUTDOWN_TIMEOUT_S = 5.0
_MAX_REPORTS_PER_BATCH = 1000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MonitorSnapshot:
    """A copy of a monitor's state."""

    streams: list[StreamSnapshot]
    destinations: list[DestinationState]
    problems: tuple[str, ...]  # errors other than those of the streams
    hit_counts: dict[tuple[str, str], int]  # by stream and label
    worker_restart_count: int
    worker_dropped_count: int


class Monitor:
    """Detects on many live streams, stores each hit and publishes it. Use it as a context manager.

    If `config` is a path, changes to that file are applied while it runs. The functions in
    `on_message` and `on_clip_saved` must not block.
    """

    def __init__(
        self, config: str | os.PathLike[str] | Settings, workers: Workers | None = None
    ) -> None:
        config_source = config if isinstance(config, Settings) else Path(config)
        self._reloader = ConfigReloader(config_source, self._apply_config)
        self.data_directory = resolve_data_directory(self.config.settings.data)
        self.journal = Journal(self.data_directory)
        self.on_message: list[Callable[[Message], None]] = []
        self.on_clip_saved: list[Callable[[], None]] = []
        self._workers = workers or ProcessPool()
        self._registry = StatusRegistry()
        self._registry.set_streams(self.config.streams)
        self._stop_requested = False  # not an Event, whose lock is unsafe in a signal handler
        self._stopped = threading.Event()
        self._reload_requested = threading.Event()
        self._logged_errors: dict[str, str] = {}
        self._pending_configs = deque([self.config], maxlen=1)  # passed to the main loop's thread
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock_directory(self.data_directory))
            self._dispatcher = HitDispatcher(
                self.data_directory,
                self.config,
                on_message=self._notify_message,
                on_clip_saved=self._notify_clip_saved,
                is_replay=self._workers.is_replay,
            )
            stack.callback(self._dispatcher.close)
            stack.callback(self._workers.kill)
            self._resources = stack.pop_all()

    @property
    def config(self) -> ResolvedConfig:
        return self._reloader.config

    def run(self) -> None:
        """Run until `stop` is called, then end open events and publish `ended` for each stream."""
        threading.Thread(
            target=self._reloader.watch, args=(self._stopped, self._reload_requested), daemon=True
        ).start()
        self._dispatcher.end_interrupted_events()
        supervise_at = 0.0
        prune_at = 0.0
        while not self._stop_requested:
            now = time.monotonic()
            if now >= supervise_at:
                supervise_at = now + _SUPERVISION_INTERVAL_S
                self._supervise()
            if now >= prune_at:
                prune_at = now + self._dispatcher.prune()
            self._process_inbox(deadline=min(supervise_at, prune_at))
        self._shut_down()

    def stop(self) -> None:
        """Make `run` return. Safe in a signal handler or another thread."""
        self._stop_requested = True

    def reload(self) -> str | None:
        """Read the configuration and the models now. Return the error, if they are rejected."""
        self._reloader.reload()
        return self._reloader.error

    def request_reload(self) -> None:
        """Reload in the background."""
        self._reload_requested.set()

    def get_snapshot(self) -> MonitorSnapshot:
        """Return the current state. Safe in any thread."""
        return MonitorSnapshot(
            streams=self._registry.get_snapshots(),
            destinations=self._dispatcher.get_destination_states(),
            problems=_format_problems(self._collect_errors()),
            hit_counts=self._dispatcher.get_hit_counts(),
            worker_restart_count=self._workers.restart_count,
            worker_dropped_count=self._workers.dropped_count,
        )

    def wait_until_drained(self, max_pending: int = 0) -> None:
        """Block another thread until no queue holds more than `max_pending` items.

        A failing output is not waited for. The wait also ends when the monitor stops.
        """
        while not self._stopped.is_set() and self._get_longest_queue_length() > max_pending:
            time.sleep(POLL_INTERVAL_S)

    def close(self) -> None:
        self._stopped.set()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _apply_config(self, config: ResolvedConfig) -> None:
        self._dispatcher.configure(config)
        self._pending_configs.append(config)

    def _supervise(self) -> None:
        if self._pending_configs:
            config = self._pending_configs.pop()
            self._registry.set_streams(config.streams)
            self._workers.assign(config)
        self._workers.supervise()
        self._dispatcher.flush_outbox()
        self._log_error_changes()
        self._publish_statuses(self._registry.create_overdue_statuses(), from_worker=False)

    def _process_inbox(self, *, deadline: float) -> None:
        """Store all queued reports in one transaction, so that a slow disk builds no backlog."""
        inbox = self._workers.inbox
        reports: list[StreamReport] = []
        worker_exit = None
        item_count = 0
        timeout_s = max(deadline - time.monotonic(), 0)
        with contextlib.suppress(queue.Empty):
            while not worker_exit and len(reports) <= _MAX_REPORTS_PER_BATCH:
                item = inbox.get(timeout=0 if item_count else timeout_s)
                item_count += 1
                if isinstance(item, WorkerExited):
                    worker_exit = item
                else:
                    reports += item
        self._dispatch_reports(reports)
        if worker_exit:
            self._end_streams(worker_exit.streams, error="its worker process exited")
        for _ in range(item_count):
            inbox.task_done()

    def _dispatch_reports(self, reports: list[StreamReport]) -> None:
        """Dispatch hits first, since they are urgent and a status carries the last `seq`."""
        hits = [report.hit for report in reports if isinstance(report, HitReport)]
        self._dispatcher.dispatch_hits(hits)
        near_misses = []
        for report in reports:
            match report:
                case ClipData():
                    self._dispatcher.save_clip(report)
                case StatusReport(status=status):
                    self._publish_statuses([status])
                case NearMiss(hit=hit):
                    near_misses.append(hit)
        self._dispatcher.store_near_misses(near_misses)

    def _shut_down(self) -> None:
        self._stopped.set()
        workers = self._workers
        workers.finish()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        while (workers.is_running and time.monotonic() < deadline) or not workers.inbox.empty():
            self._process_inbox(deadline=time.monotonic() + 0.05)
        statuses = [stream.status for stream in self._registry.get_snapshots()]
        self._dispatcher.end_open_events({status.stream for status in statuses})
        self._end_streams([status.stream for status in statuses if status.state != "ended"], None)

    def _end_streams(self, names: list[str], error: str | None) -> None:
        """End the open events of streams that have no worker, and publish their last status."""
        names = [name for name in names if name in self._registry]
        self._dispatcher.end_open_events(names)
        self._publish_statuses(self._registry.create_stopped_status(name, error) for name in names)

    def _publish_statuses(self, statuses: Iterable[Status], *, from_worker: bool = True) -> None:
        problems = _format_problems(self._logged_errors)
        for status in statuses:
            self._registry.record(status, from_worker=from_worker)
            self._dispatcher.dispatch_status(replace(status, problems=problems))

    def _collect_errors(self) -> dict[str, str]:
        """Return the error of each failing component, by its name."""
        errors: dict[str, str | None] = {
            state.name: "; ".join(filter(None, (state.error, *state.warnings)))
            for state in self._dispatcher.get_destination_states()
        }
        errors["configuration"] = self._reloader.error
        keyword_errors = {*self.config.models.keyword_errors, *self._workers.keyword_errors}
        errors["skipped keywords"] = "; ".join(sorted(keyword_errors))
        return {name: error for name, error in errors.items() if error}

    def _log_error_changes(self) -> None:
        errors = self._collect_errors()
        for name, error in errors.items():
            if error != self._logged_errors.get(name):
                _log.warning("%s: %s", name, error)
        for name in self._logged_errors.keys() - errors.keys():
            _log.warning("%s: working again", name)
        self._logged_errors = errors

    def _get_longest_queue_length(self) -> int:
        inbox_length = self._workers.inbox.unfinished_tasks  # read first: it feeds the other queues
        states = self._dispatcher.get_destination_states()
        return max([inbox_length, *(state.pending_count for state in states if not state.error)])

    def _notify_message(self, message: Message) -> None:
        for callback in self.on_message:
            callback(message)

    def _notify_clip_saved(self) -> None:
        for callback in self.on_clip_saved:
            callback()


def _format_problems(errors: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"{name}: {error}" for name, error in errors.items())
