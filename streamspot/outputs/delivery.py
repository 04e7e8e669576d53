"""Delivers the outbox to one destination: at least once, in order, and across restarts."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from typing import Self

from msgspec.structs import replace

from streamspot.journal.outbox import Cursor, Record, is_late
from streamspot.messages import Message, Status
from streamspot.outputs.base import matches_filter
from streamspot.settings import RetriedOutputSettings
from streamspot.util.errors import MessageError, StreamspotError
from streamspot.util.net import ExponentialBackoff

INITIAL_BACKOFF_S = 1.0
PROBE_PAST_STATUSES_AFTER_S = 30.0
PROBE_PAST_ALARMS_AFTER_S = 600.0
_MAX_BACKOFF_S = 30.0
_MAX_PROBES = 10
_EXPIRY_MARGIN_S = 60.0  # so that with a short `retry_s` each message still gets an attempt
_DROP_WARNING_S = 900.0
_IDLE_INTERVAL_S = 0.5
_log = logging.getLogger(__name__)


class DeliveryError(MessageError):
    """The destination is unavailable. The next attempt waits at least `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class AmbiguousDeliveryError(DeliveryError):
    """The destination failed, either for all messages or only for this one."""


class PermanentDeliveryError(DeliveryError):
    """The destination rejected the content of this message. Not retryable."""


class CursorOutput(ABC):
    """Sends the records after `cursor` from its own thread, which the constructor starts.

    The cursor passes a record when `_send` has returned. A record is dropped when it is older than
    `retry_s` and the destination has failed for that long, so neither a stopped monitor nor a
    clock step expires it.
    """

    def __init__(self, name: str, settings: RetriedOutputSettings, cursor: Cursor) -> None:
        self.name = name
        self.error: str | None = None  # why the latest attempt failed
        self._output_settings = settings
        self._cursor = cursor
        self._backoff = ExponentialBackoff(initial_s=INITIAL_BACKOFF_S, max_s=_MAX_BACKOFF_S)
        self._failing_since: float | None = None
        self._current_record: Record | None = None
        self._probed_position = 0  # of a record that was delivered ahead of the cursor
        self._closing = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def pending_count(self) -> int:
        return self._cursor.pending_count

    @property
    def dropped_count(self) -> int:
        return self._cursor.state.dropped_count

    @property
    def warnings(self) -> tuple[str, ...]:
        """Descriptions of a current delay and of recent drops."""
        warnings = []
        record = self._current_record
        if record and not self.error and is_late(record.queued_at):
            warnings.append("delivery is late")
        state = self._cursor.state
        if abs(time.time() - state.dropped_at) < _DROP_WARNING_S:
            warnings.append(f"messages were dropped ({state.dropped_count} in total)")
        return tuple(warnings)

    def close(self, timeout_s: float = 2) -> None:
        """Deliver for up to `timeout_s`, and stop. The remaining records stay in the outbox."""
        self._closing.set()
        self._cursor.wakeup.set()
        self._thread.join(timeout_s)
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _send(self, message: Message, *, is_update: bool) -> None:
        """Return when the destination has acknowledged `message`, or raise a DeliveryError."""

    @abstractmethod
    def _on_stop(self) -> None:
        """Release the connection. Runs on the output's thread."""

    def _accepts(self, message: Message) -> bool:
        return matches_filter(message, self._output_settings)

    def _maintain_connection(self) -> bool:
        """Open or service a persistent connection. Return whether there is one, or raise."""
        return False

    def _run(self) -> None:
        while not self._is_closed:
            try:
                self._cursor.wakeup.clear()
                is_closing = self._closing.is_set()
                if self._deliver_page():
                    continue
                if is_closing:
                    break
                self._cursor.wakeup.wait(_IDLE_INTERVAL_S)
            except Exception as error:  # the thread must survive
                if self._closing.wait(self._handle_failure(error)):
                    break
        self._on_stop()

    def _deliver_page(self) -> bool:
        """Deliver the next records. Return False if there are none."""
        self._current_record = None
        is_connected = self._maintain_connection()
        records = self._cursor.read_page()
        if is_connected and not records:
            self._clear_failure()
        for record in records:
            if self._is_closed:
                break
            if record.position == self._probed_position or not self._accepts(record.message):
                self._cursor.skip(record)
            elif record.position > self._cursor.state.position:  # the journal's limits may drop it
                self._deliver_record(record)
        return bool(records)

    def _deliver_record(self, record: Record) -> None:
        self._current_record = record
        try:
            self._send_record(record)
        except PermanentDeliveryError as error:
            self.error = str(error)
            self._drop_rejected(record, error)
        except AmbiguousDeliveryError as error:
            if record.position > self._probed_position:
                raise
            self._drop_rejected(record, error)
        else:
            self._cursor.acknowledge(record)

    def _send_record(self, record: Record) -> None:
        message = replace(record.message, late=is_late(record.queued_at))
        self._send(message, is_update=record.is_update)
        self._clear_failure()

    def _clear_failure(self) -> None:
        self.error = None
        self._failing_since = None
        self._backoff.reset()

    def _drop_rejected(self, record: Record, error: DeliveryError) -> None:
        message = record.message
        _log.warning(
            "%s: dropped the %s message with seq %d: %s",
            self.name,
            message.kind,
            message.seq,
            error,
        )
        self._cursor.drop_through(record.position)

    def _handle_failure(self, error: Exception) -> float:
        """Report `error`, drop the expired records, and return the delay until the next attempt."""
        if isinstance(error, StreamspotError):
            self.error = str(error)
        else:
            self.error = f"failed ({type(error).__name__})"  # its text may contain a password
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        failing_s = time.monotonic() - self._failing_since
        retry_after_s = error.retry_after_s if isinstance(error, DeliveryError) else 0.0
        needs_probe = isinstance(error, AmbiguousDeliveryError)
        try:
            if failing_s >= self._output_settings.retry_s:
                self._drop_expired()
            elif needs_probe and self._probe_later_records(failing_s):
                return 0.0
        except StreamspotError as other_error:
            self.error = str(other_error)
        return max(self._backoff.next_delay_s(), retry_after_s)

    def _drop_expired(self) -> None:
        max_age_s = self._output_settings.retry_s
        while records := self._cursor.read_page():
            for record in records:
                is_current = record == self._current_record
                margin_s = 0 if is_current else _EXPIRY_MARGIN_S
                if record.position == self._probed_position or not self._accepts(record.message):
                    self._cursor.skip(record)
                elif abs(time.time() - record.queued_at) >= max_age_s + margin_s:
                    self._cursor.drop_through(record.position)
                else:
                    return

    def _probe_later_records(self, failing_s: float) -> bool:
        """Send records after the failing one, in order. Return whether one was accepted.

        If so, each record before it gets a last attempt. A receiver that fails on one message
        would otherwise block all alarms for `retry_s`. A status is never a probe, since a receiver
        that ignores statuses accepts them while it fails on alarms.
        """
        if failing_s < PROBE_PAST_STATUSES_AFTER_S:
            return False
        alarms = [
            record
            for record in self._cursor.read_page()
            if not isinstance(record.message, Status) and self._accepts(record.message)
        ]
        probe_count = _MAX_PROBES if failing_s >= PROBE_PAST_ALARMS_AFTER_S else 1
        for record in alarms[:probe_count]:
            if record == self._current_record:
                continue
            try:
                self._send_record(record)
            except AmbiguousDeliveryError, PermanentDeliveryError:
                continue
            self._probed_position = record.position
            return True
        return False
