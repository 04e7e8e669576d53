"""Reads a source on its own thread, so that a stalled source blocks nothing else."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from streamspot.audio.blocks import Block
from streamspot.audio.sources.base import Source
from streamspot.audio.units import RATE_HZ
from streamspot.settings import read_secret
from streamspot.util.errors import AudioError, AuthenticationError, SettingsError, StreamspotError
from streamspot.util.net import ExponentialBackoff

BACKOFF_RESET_S = 60.0  # a connection that delivers this much audio resets the backoff
MAX_QUEUE_DELAY_S = 10.0  # older audio is dropped, to return to real time
_INITIAL_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
# Cameras lock an account after about five failed logins, typically for 30 minutes.
_INITIAL_LOGIN_BACKOFF_S = 300.0
_MAX_LOGIN_BACKOFF_S = 1800.0
_LOGIN_RETRY_MESSAGE = "retrying in 5 to 30 minutes, or when the credentials change"
_PASSWORD_POLL_INTERVAL_S = 1.0
_MAX_QUEUED_SAMPLES = 20 * RATE_HZ  # then reading pauses, for a source that is ahead of real time


class Disconnect(NamedTuple):
    """The end of one connection."""

    error: StreamspotError | None
    is_final: bool  # no reconnection follows


class _Repeat(NamedTuple):
    """Precedes the blocks of a connection that starts with the end of the previous one."""

    duration_s: float


class _Progress(NamedTuple):
    """Both fields are replaced together, because another thread reads them."""

    sample_count: int
    received_at: float


class SourceReader:
    """Queues a source's blocks and disconnects. With `reconnect`, it retries with backoff."""

    def __init__(self, source: Source, *, reconnect: bool) -> None:
        self.source = source
        self.reconnection_count = 0
        self.dropped_s = 0.0
        self.queue_delay_s = 0.0  # of the item read last
        self._repeated_s = 0.0
        self._should_reconnect = reconnect
        # Each item has its time of arrival.
        self._queue: deque[tuple[Block | Disconnect | _Repeat, float]] = deque()
        self._received = _Progress(0, time.monotonic())
        self._consumed_sample_count = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def has_pending(self) -> bool:
        return bool(self._queue)

    @property
    def lost_s(self) -> float:
        return self.source.lost_s + self.dropped_s

    @property
    def sample_age_s(self) -> float:
        """The age of the sample read last, counted back from the newest: audio comes in bursts."""
        sample_count, received_at = self._received
        queued_s = (sample_count - self._consumed_sample_count) / RATE_HZ
        return time.monotonic() - received_at + queued_s

    def read_pending(self) -> Iterator[Block | Disconnect]:
        """Yield queued items, up to about a second of audio so that no source starves another."""
        now = time.monotonic()
        sample_limit = self._consumed_sample_count + RATE_HZ
        while self._queue and self._consumed_sample_count < sample_limit:
            item, received_at = self._queue.popleft()
            self.queue_delay_s = now - received_at
            if isinstance(item, _Repeat):
                self._repeated_s = item.duration_s
                continue
            if isinstance(item, Block):
                self._consumed_sample_count += len(item.samples)
                if self.queue_delay_s > MAX_QUEUE_DELAY_S and not self.source.finite:
                    self.dropped_s += len(item.samples) / RATE_HZ
                    sample_limit += len(item.samples)
                    self._repeated_s = max(self._repeated_s - len(item.samples) / RATE_HZ, 0)
                    continue
            yield item

    def pop_repeated_s(self) -> float:
        """Return once how much of a new connection's audio was already read before it."""
        repeated_s = self._repeated_s
        self._repeated_s = 0.0
        return repeated_s

    def close(self, timeout_s: float = 0) -> None:
        """Stop the thread at its next block or source timeout, and wait up to `timeout_s`."""
        self._closed.set()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        backoff = ExponentialBackoff(initial_s=_INITIAL_BACKOFF_S, max_s=_MAX_BACKOFF_S)
        login_backoff = ExponentialBackoff(
            initial_s=_INITIAL_LOGIN_BACKOFF_S, max_s=_MAX_LOGIN_BACKOFF_S
        )
        while True:
            password = self._read_password()
            previous_sample_count = self._received.sample_count
            started_at = time.monotonic()
            error = self._read_connection()
            sample_count = self._received.sample_count - previous_sample_count
            # A recording is not played again, even if it was truncated: its alarms would repeat.
            was_played = self.source.finite and (error is None or sample_count > 0)
            is_final = was_played or not self._should_reconnect
            if error is None and not is_final:
                error = AudioError(f"{self.source.name}: the stream ended")
            # Mid-stream, a refusal means that a session expired, and a new one may be accepted.
            is_login_refused = isinstance(error, AuthenticationError) and not sample_count
            if is_login_refused and not is_final:
                error = AuthenticationError(f"{error}; {_LOGIN_RETRY_MESSAGE}")
            self._queue.append((Disconnect(error, is_final), time.monotonic()))
            if is_final:
                return
            if sample_count >= BACKOFF_RESET_S * RATE_HZ:
                backoff.reset()
            delay_s = backoff.next_delay_s()
            if time.monotonic() - started_at >= self.source.stall_timeout_s:
                # A long attempt was itself a pause, and packets sent to a closed port are lost.
                delay_s = _INITIAL_BACKOFF_S
            if sample_count:
                login_backoff.reset()
            if is_login_refused:
                is_closed = self._wait_for_new_password(password, login_backoff.next_delay_s())
            else:
                is_closed = self._closed.wait(delay_s)
            if is_closed:
                return
            self.reconnection_count += 1

    def _read_password(self) -> str | None:
        """Return the `password` setting, or None if it is unreadable. Only a file can change it."""
        try:
            return read_secret(self.source.settings.password or "")
        except SettingsError:
            return None

    def _wait_for_new_password(self, refused_password: str | None, timeout_s: float) -> bool:
        """Wait until the password changes, or for `timeout_s`. Return whether `close` ended it."""
        for _ in range(round(timeout_s / _PASSWORD_POLL_INTERVAL_S)):
            if self._closed.wait(_PASSWORD_POLL_INTERVAL_S):
                return True
            password = self._read_password()
            if password and password != refused_password:  # a file is empty while it is rewritten
                break
        return False

    def _read_connection(self) -> StreamspotError | None:
        """Connect and queue blocks until the connection ends. Return its error, if any."""
        connect = self.source.resume if self.reconnection_count else self.source.blocks
        try:
            with contextlib.closing(connect()) as blocks:
                for index, block in enumerate(blocks):
                    if index == 0 and self.source.repeated_s:
                        self._queue.append((_Repeat(self.source.repeated_s), time.monotonic()))
                    self._enqueue_block(block)
                    if self._closed.is_set():
                        break
        except StreamspotError as error:
            return error.with_traceback(None)
        except Exception as error:  # its text may contain a password
            return AudioError(f"{self.source.name} failed ({type(error).__name__})")
        return None

    def _enqueue_block(self, block: Block) -> None:
        for short_block in block.split(RATE_HZ):
            while self._received.sample_count - self._consumed_sample_count > _MAX_QUEUED_SAMPLES:
                if self._closed.wait(0.01):
                    return
            now = time.monotonic()
            self._received = _Progress(self._received.sample_count + len(short_block.samples), now)
            self._queue.append((short_block, now))
