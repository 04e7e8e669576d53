"""Receives a publisher's messages in order, fetches missed hits, and watches its heartbeats."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Self

import msgspec
import zmq

from streamspot.messages import Hit, Message, Status, decode_message
from streamspot.outputs.base import StatusChangeDetector
from streamspot.outputs.publisher import CatchUpHeader, CatchUpRequest, get_catch_up_endpoint
from streamspot.outputs.sockets import Socket, SocketFactory
from streamspot.settings import DEFAULT_ENDPOINT, ZeromqSettings
from streamspot.util.errors import MessageError, StreamspotError

_CATCH_UP_TIMEOUT_S = 3.0  # for a heartbeat that gives the catch-up port, and again for the reply
_MAX_CATCH_UP_ATTEMPTS = 3  # limited, because newer hits wait meanwhile
_HEARTBEAT_TIMEOUT_S = 5.0
RECONNECT_AFTER_S = 15.0
_log = logging.getLogger(__name__)


class _CatchUpError(MessageError):
    """A catch-up request failed, and a later one may succeed."""


class Subscriber:
    """Receives each hit once and in order. It connects and reconnects automatically.

    `after` is the last `seq` that an earlier run received.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        *,
        after: int | None = None,
        settings: ZeromqSettings | None = None,
    ) -> None:
        self.seq = after
        self.lost_count = 0  # hits that were missed and could not be fetched
        self._endpoint = endpoint
        self._failed_attempt_count = 0
        self._sockets = SocketFactory(settings or ZeromqSettings())
        try:
            self._socket = self._connect()
        except StreamspotError:
            self._sockets.close()
            raise
        self._reconnect_at: float | None = None  # set once the publisher has sent a heartbeat
        self._live_messages: deque[Message] = deque()
        self._fetched_hits: deque[Hit] = deque()

    def receive(self, timeout_s: float | None = None) -> Message | None:
        """Return the next message, or None if none arrives within `timeout_s`."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while self._fetched_hits or self._live_messages or self._read_socket(deadline):
            if message := self._pop_message():
                return message
        return None

    def close(self) -> None:
        self._sockets.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> Socket:
        socket = self._sockets.connect(zmq.SUB, self._endpoint)
        socket.subscribe("")  # with a topic filter, gaps in `seq` would mean nothing
        return socket

    def _read_socket(self, deadline: float | None) -> bool:
        """Queue one live message. Return False if none arrives before `deadline`."""
        reconnect_at = self._reconnect_at
        is_due = reconnect_at is not None and (deadline is None or reconnect_at <= deadline)
        if is_due and not self._poll_socket(reconnect_at):
            # TCP keepalive does not detect a dead connection behind a proxy or a tunnel.
            self._socket.close()
            self._socket = self._connect()
            self._reconnect_at = None
        if not self._poll_socket(deadline):
            return False
        if message := decode_message(self._socket.recv_multipart()[-1]):
            self._live_messages.append(message)
        if isinstance(message, Status) or self._reconnect_at is not None:
            self._reconnect_at = time.monotonic() + RECONNECT_AFTER_S
        return True

    def _poll_socket(self, deadline: float | None) -> bool:
        timeout_ms = None
        if deadline is not None:
            timeout_ms = max(round(1000 * (deadline - time.monotonic())), 0)
        return bool(self._socket.poll(timeout_ms))

    def _pop_message(self) -> Message | None:
        """Return the next message in order. At a gap in `seq`, fetch one page and return None."""
        if self._fetched_hits:
            return self._fetched_hits.popleft()
        if not self._live_messages:
            return None
        message = self._live_messages[0]
        previous_seq = message.seq - 1 if isinstance(message, Hit) else message.seq
        if self.seq is not None and self.seq < previous_seq:
            self.seq = self._fetch_page(self.seq, previous_seq)
            return None
        self.seq = message.seq
        return self._live_messages.popleft()

    def _fetch_page(self, after: int, until: int) -> int:
        """Queue a page of the hits from `after` + 1 to `until`. Return the last `seq` handled."""
        try:
            header, frames = self._request_page(after)
            self._failed_attempt_count = 0
        except _CatchUpError as error:
            self._failed_attempt_count += 1
            if self._failed_attempt_count < _MAX_CATCH_UP_ATTEMPTS:
                self._discard_heartbeats()
                return after
            _log.warning("cannot fetch the hits with seq %d to %d: %s", after + 1, until, error)
            self.lost_count += until - after
            return until
        through = min(header.through, until)
        if through <= after:  # no journal holds these hits
            self.lost_count += until - after
            return until
        self.lost_count += min(header.missing, through - after)
        for message in map(decode_message, frames):
            if isinstance(message, Hit) and message.seq <= through:
                self._fetched_hits.append(message)
        return through

    def _request_page(self, after: int) -> tuple[CatchUpHeader, list[bytes]]:
        """Return the header and the hit frames of a page, which is empty without a journal."""
        port = self._wait_for_heartbeat().catch_up_port
        if port is None:
            return CatchUpHeader(through=after), []
        with self._sockets.connect(zmq.REQ, get_catch_up_endpoint(self._endpoint, port)) as socket:
            socket.send(msgspec.json.encode(CatchUpRequest(after)))
            if not socket.poll(round(1000 * _CATCH_UP_TIMEOUT_S)):
                raise _CatchUpError(f"no reply from catch_up_port {port}")
            header_frame, *hit_frames = socket.recv_multipart()
        header = msgspec.json.decode(header_frame, type=CatchUpHeader)
        if header.error is not None:
            raise _CatchUpError(header.error)
        return header, hit_frames

    def _wait_for_heartbeat(self) -> Status:
        deadline = time.monotonic() + _CATCH_UP_TIMEOUT_S
        while True:
            for message in self._live_messages:
                if isinstance(message, Status):
                    return message
            if time.monotonic() > deadline or not self._read_socket(deadline):
                raise _CatchUpError("no heartbeat gave the catch_up_port")

    def _discard_heartbeats(self) -> None:
        """Make the next attempt wait for a new heartbeat: a restarted monitor has a new port."""
        while self._read_socket(deadline=time.monotonic()):
            pass
        self._live_messages = deque(
            message for message in self._live_messages if isinstance(message, Hit)
        )


class HeartbeatTracker:
    """Describes status changes, lost hits and missing heartbeats for a person to read."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._received_at: float | None = clock()  # None once the timeout has been reported
        self._lost_count = 0
        self._problems: tuple[str, ...] = ()
        self._status_changes = StatusChangeDetector()

    def update(self, message: Message | None, lost_count: int) -> Iterator[str]:
        """Yield the lines to print for a result of `Subscriber.receive` and its `lost_count`."""
        now = self._clock()
        if message is None:
            if self._received_at is not None and now - self._received_at > _HEARTBEAT_TIMEOUT_S:
                self._received_at = None
                self._status_changes.reset()
                yield f"No heartbeat for {_HEARTBEAT_TIMEOUT_S:.0f} s: no hits can be received."
            return
        self._received_at = now
        if lost_count > self._lost_count:
            yield f"Hits lost in transit: {lost_count - self._lost_count}."
        self._lost_count = lost_count
        if isinstance(message, Status):
            yield from (problem for problem in message.problems if problem not in self._problems)
            self._problems = message.problems
            if self._status_changes.update(message):
                details = filter(None, (message.state, *message.warnings, message.error))
                yield f"{message.stream}: {', '.join(details)}"
