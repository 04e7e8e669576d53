"""Starts worker processes, assigns streams to them, and restarts those that exit or hang."""

import contextlib
import math
import os
import queue
import socket
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from typing import NamedTuple, override

import numpy as np
from msgspec.structs import replace

from streamspot.audio.units import RATE_HZ
from streamspot.live.stream import StreamReport
from streamspot.monitor.config import ResolvedConfig
from streamspot.monitor.protocol import Assignment, ReportBatch, WorkerChannel
from streamspot.spotter import Spotter
from streamspot.util.processes import start_module

_MAX_STREAMS_UNMEASURED = 8  # any core can process this many
_TARGET_LOAD = 0.35  # the fraction of a core for detection; the rest is for decoding and bursts
_STARTUP_TIMEOUT_S = 300.0  # the first start compiles
_HANG_TIMEOUT_S = 20.0
_MIN_RESTART_INTERVAL_S = 2.0


class WorkerExited(NamedTuple):
    streams: list[str]


type Inbox = queue.Queue[list[StreamReport] | WorkerExited]


class Workers(ABC):
    """Runs detection for a monitor's streams, and puts the reports in `inbox`."""

    inbox: Inbox
    is_replay = False  # whether the reports come from recordings
    restart_count = 0

    @property
    def dropped_count(self) -> int:
        """The number of report batches that could not be sent."""
        return 0

    @property
    def keyword_errors(self) -> list[str]:
        """The errors of the keyword files that the workers could not load."""
        return []

    @property
    @abstractmethod
    def is_running(self) -> bool: ...

    @abstractmethod
    def assign(self, config: ResolvedConfig) -> None:
        """Start, reconfigure and stop streams to match `config`."""

    def supervise(self) -> None:  # noqa: B027
        """Do periodic work. The monitor calls this four times a second."""

    @abstractmethod
    def finish(self) -> None:
        """Ask all streams to send their last reports and stop."""

    @abstractmethod
    def kill(self) -> None: ...


class _WorkerProcess:
    """A worker process, and the thread that forwards its reports to `inbox`."""

    def __init__(self, inbox: Inbox, streams: list[str]) -> None:
        self.streams = streams
        self.dropped_count = 0
        self.keyword_errors: tuple[str, ...] = ()
        self.started_at = time.monotonic()
        self.deadline = self.started_at + _STARTUP_TIMEOUT_S
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = start_module(
                "streamspot.monitor.worker",
                str(child_socket.fileno()),
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self._channel = WorkerChannel[Assignment, ReportBatch](parent_socket.detach(), ReportBatch)
        self._thread = threading.Thread(target=self._forward_reports, args=(inbox,), daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def send_assignment(self, config: ResolvedConfig) -> None:
        stream_configs = {name: config.streams[name] for name in self.streams}
        self._channel.send(Assignment(replace(config.settings, streams={}), stream_configs))

    def kill(self) -> None:
        self._process.kill()

    def _forward_reports(self, inbox: Inbox) -> None:
        for batch in self._channel:
            self.deadline = math.inf  # a full inbox does not mean that the worker hangs
            inbox.put(batch.reports)
            self.deadline = time.monotonic() + _HANG_TIMEOUT_S
            self.dropped_count = batch.dropped_count
            self.keyword_errors = batch.keyword_errors
        self._process.kill()
        self._process.wait()
        self._channel.disconnect()
        inbox.put(WorkerExited(self.streams))


class ProcessPool(Workers):
    _config: ResolvedConfig  # set by `assign`, before any worker exists

    def __init__(self) -> None:
        self.inbox = queue.Queue(1000)
        self._workers: list[_WorkerProcess] = []
        self._exiting_workers: list[_WorkerProcess] = []

    @property
    @override
    def dropped_count(self) -> int:
        return sum(worker.dropped_count for worker in self._workers)

    @property
    @override
    def keyword_errors(self) -> list[str]:
        return [error for worker in self._workers for error in worker.keyword_errors]

    @property
    @override
    def is_running(self) -> bool:
        return any(worker.is_alive for worker in self._workers + self._exiting_workers)

    @override
    def assign(self, config: ResolvedConfig) -> None:
        """Keep each stream on its worker, and give a new one to the worker that has the fewest."""
        self._config = config
        for worker in self._workers:
            worker.streams = [name for name in worker.streams if name in config.streams]
        assigned_streams = {name for worker in self._workers for name in worker.streams}
        new_streams = [name for name in config.streams if name not in assigned_streams]
        worker_count = _choose_worker_count(config) if new_streams else 0
        for name in new_streams:
            if len(self._workers) < worker_count:
                self._workers.append(_WorkerProcess(self.inbox, []))
            min(self._workers, key=lambda worker: len(worker.streams)).streams.append(name)
        self._send_assignments()

    @override
    def supervise(self) -> None:
        now = time.monotonic()
        self._exiting_workers = [worker for worker in self._exiting_workers if worker.is_alive]
        for index, worker in enumerate(self._workers):
            if now > worker.deadline:
                worker.kill()
            if not worker.is_alive and now > worker.started_at + _MIN_RESTART_INTERVAL_S:
                with contextlib.suppress(OSError):  # out of memory, perhaps: retry at the next call
                    self._workers[index] = _WorkerProcess(self.inbox, worker.streams)
                    self._workers[index].send_assignment(self._config)
                    self.restart_count += 1

    @override
    def finish(self) -> None:
        for worker in self._workers:
            worker.streams = []
        self._send_assignments()

    @override
    def kill(self) -> None:
        for worker in self._workers + self._exiting_workers:
            worker.kill()

    def _send_assignments(self) -> None:
        for worker in self._workers:
            worker.send_assignment(self._config)
        self._exiting_workers += (worker for worker in self._workers if not worker.streams)
        self._workers = [worker for worker in self._workers if worker.streams]


def _choose_worker_count(config: ResolvedConfig) -> int:
    """Return the fewest workers that keep up, since each holds its own copy of the models."""
    if config.settings.workers:
        return config.settings.workers
    if len(config.streams) <= _MAX_STREAMS_UNMEASURED:
        return 1
    total_load = len(config.streams) * _measure_stream_load(Spotter.from_models(config.models))
    return min(math.ceil(total_load / _TARGET_LOAD), os.process_cpu_count() or 1)


def _measure_stream_load(spotter: Spotter) -> float:
    """Return the fraction of a core that `spotter` uses on three seconds of noise."""
    blocks = np.random.default_rng(0).standard_normal((30, RATE_HZ // 10), np.float32) / 100
    spotter.warm_up()
    started_at = time.thread_time()
    for block in blocks:
        spotter.push(block)
    return (time.thread_time() - started_at) / spotter.audio_s
